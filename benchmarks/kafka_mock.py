"""librdkafka's mock cluster, on loopback. It prints its address, and serves until input ends."""

import sys

from confluent_kafka import Producer

if __name__ == "__main__":
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics(timeout=10).brokers.values()
    print(f"{broker.host}:{broker.port}", flush=True)
    sys.stdin.read()
