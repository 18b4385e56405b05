"""Keyed messages whose delivery can be checked."""

from contextlib import asynccontextmanager

import trio

from tests.support.waiting import until

KEYS = [f"key-{n}" for n in range(32)]


async def send_to_all_keys(producer, value):
    async with trio.open_nursery() as nursery:
        for key in KEYS:
            nursery.start_soon(lambda key=key: producer.send(value, key=key))


def assert_keys_in_order(stored):
    """`stored` is in the order of storage. Repeats may come at any time."""
    by_key = {}
    for message in stored:
        by_key.setdefault(message.key, {})[int(message.value)] = None
    assert by_key
    for key, numbers in by_key.items():
        assert list(numbers) == list(range(len(numbers))), key


def segment_of(message_id):
    return int(str(message_id).partition(":")[0])


def in_order_of_storage(messages):
    return sorted(messages, key=lambda message: tuple(map(int, str(message.id).split(":"))))


class Traffic:
    def __init__(self):
        self.sent = set()
        self.received = []
        self.sending = True

    async def flows(self):
        """Wait until every key has had a message confirmed that is newer than this call."""
        newer = {key: sum(sent_key == key for sent_key, _ in self.sent) + 4 for key in KEYS}
        await until(lambda: self.sent.issuperset(newer.items()))

    def _missing(self):
        return self.sent - {(message.key, int(message.value)) for message in self.received}


@asynccontextmanager
async def traffic_between(producer, consumer):
    """Keeps several sends of each key under way, then checks that none was lost or reordered."""
    traffic = Traffic()
    next_number = dict.fromkeys(KEYS, 0)

    async def send(key):
        while traffic.sending:
            number = next_number[key]
            next_number[key] += 1
            await producer.send(b"%d" % number, key=key)
            traffic.sent.add((key, number))
            await trio.sleep(0.05)

    async def receive():
        async for message in consumer:
            traffic.received.append(message)
            consumer.ack(message)

    async with trio.open_nursery() as receivers:
        receivers.start_soon(receive)
        async with trio.open_nursery() as senders:
            for key in KEYS * 3:
                senders.start_soon(send, key)
            await traffic.flows()
            yield traffic
            await traffic.flows()
            traffic.sending = False
        await until(lambda: not traffic._missing())
        receivers.cancel_scope.cancel()
    assert_keys_in_order(in_order_of_storage(traffic.received))


def stored_values(sim):
    return [message.value for message in sim.messages("orders")]
