"""Sends three greetings and reads the topic back, with no async code.

python examples/blocking_script.py pulsar://localhost:6650 greetings
"""

import sys

from dagwatch import blocking


def main(url: str, topic: str) -> None:
    with blocking.open_client(url) as client:
        with client.open_producer(topic, create=True) as producer:
            for name in ("Ada", "Grace", "Edsger"):
                producer.enqueue(f"hello, {name}".encode(), key=name)
        # Leaving the block has waited until all three were stored.
        with client.open_checkpoint_consumer(topic, stop_at_end=True) as reader:
            for message in reader:
                print(message.key, message.value)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
