"""Rounds of one message for each key, and any number of consumers that follow them."""

from contextlib import asynccontextmanager

import trio

from tests.support.traffic import KEYS, segment_of
from tests.support.waiting import until

ROUND = KEYS[:16]


class Rounds:
    """A message's value is the number of its round."""

    def __init__(self):
        self.begun = self.confirmed = 0
        self.is_sending = True

    @property
    def sent(self):
        return {key: list(range(self.begun)) for key in ROUND}

    async def wait_for_more(self, count=2):
        goal = self.begun + count
        await until(lambda: self.confirmed >= goal)


@asynccontextmanager
async def sending_rounds(producer):
    """Up to fifty rounds are under way at once. Any failed send is raised."""

    async def send():
        while rounds.is_sending:
            await window.acquire()
            value, rounds.begun = b"%d" % rounds.begun, rounds.begun + 1
            nursery.start_soon(confirm, [await producer.enqueue(value, key=key) for key in ROUND])
            await trio.sleep(0.02)

    async def confirm(receipts):
        for receipt in receipts:
            await receipt.wait()
        rounds.confirmed += 1
        window.release()

    rounds, window = Rounds(), trio.Semaphore(50)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await rounds.wait_for_more()
        yield rounds
        await rounds.wait_for_more()
        rounds.is_sending = False


class Received(list):
    @property
    def segments(self):
        return {segment_of(message.id) for message in self}

    @property
    def in_order_of_arrival(self):
        return numbers_by_key((message.key, message.value) for message in self)

    @property
    def first_copies(self):
        return {key: list(dict.fromkeys(each)) for key, each in self.in_order_of_arrival.items()}

    @property
    def in_any_order(self):
        return {key: sorted(each) for key, each in self.in_order_of_arrival.items()}

    async def wait_for(self, count):
        """That many different messages."""
        await until(lambda: len({(message.key, message.value) for message in self}) >= count)


@asynccontextmanager
async def receiving(opening):
    """Opens a consumer, and keeps all that it receives."""

    async def receive():
        async for message in consumer:
            received.append(message)
            if hasattr(consumer, "ack"):
                consumer.ack(message)

    received = Received()
    async with opening as consumer, trio.open_nursery() as nursery:
        nursery.start_soon(receive)
        yield received
        consumer.stop()


@asynccontextmanager
async def all_clients_at_work(client, topic):
    """On leaving, each consumer must have had every message. Repeats are allowed."""
    async with (
        receiving(client.open_queue_consumer(topic, "queue")) as queue,
        receiving(client.open_stream_consumer(topic, "stream")) as stream,
        receiving(client.open_checkpoint_consumer(topic)) as checkpoint,
    ):
        async with (
            client.open_producer(topic, send_timeout=None) as producer,
            sending_rounds(producer) as rounds,
        ):
            yield
        for consumer in (queue, stream, checkpoint):
            await consumer.wait_for(rounds.begun * len(ROUND))
    assert {key: sorted(each) for key, each in queue.first_copies.items()} == rounds.sent
    assert stream.first_copies == checkpoint.first_copies == rounds.sent


def numbers_by_key(pairs):
    by_key = {}
    for key, value in pairs:
        by_key.setdefault(key, []).append(int(value))
    return by_key
