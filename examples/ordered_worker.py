"""Handle a topic's keys in parallel and each key in order, until SIGTERM or Ctrl-C.

    python examples/ordered_worker.py pulsar://localhost:6650 http://localhost:8080 orders

Start several, and they share the keys. One that is stopped finishes its running handlers and
leaves the group, so the others take over at once and nothing is handled twice.
"""

import signal
import sys

import trio

import dagwatch


async def handle(message: dagwatch.Message) -> None:
    await trio.sleep(0.01)  # stands for a call to a database
    print(message.key, (message.value or b"").decode(errors="replace"), flush=True)


async def main(url: str, admin_url: str, topic: str) -> None:
    async with (
        dagwatch.open_client(url, admin_url=admin_url) as client,
        client.open_stream_consumer(topic, "workers", create=True) as consumer,
    ):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: consumer.stop())
        await consumer.process(handle, concurrency=16, attempts=3)
    print(f"stopped after {consumer.statistics().received} messages", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        trio.run(main, sys.argv[1], sys.argv[2], sys.argv[3])
    except (dagwatch.DagwatchError, ValueError) as error:
        sys.exit(str(error))
