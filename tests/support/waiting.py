"""Waiting on a state. The limits only turn a hang into a failure."""

import trio

PATIENCE = 90


class Events(list):
    """An `on_event` that keeps what it is told, and when."""

    def __init__(self):
        super().__init__()
        self._times = {}

    def __call__(self, event):
        self.append(event)
        self._times[id(event)] = trio.current_time()

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    def time_of(self, event):
        return self._times[id(event)]

    async def wait_for(self, kind, count=1):
        await until(lambda: len(self.of(kind)) >= count)
        return self.of(kind)[count - 1]


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


async def first(values, condition):
    with trio.fail_after(PATIENCE):
        async for value in values:
            if condition(value):
                return value
    raise AssertionError("the iteration ended first")


async def epoch(watch, number):
    return await first(watch, lambda layout: layout.epoch == number)


async def take(consumer, count, *, ack=True):
    with trio.fail_after(PATIENCE):
        messages = [await consumer.receive() for _ in range(count)]
    if ack:
        consumer.ack_all(messages)
    return messages


def lower_request_timeout(opened, seconds):
    """For all of its client. Given from the start, it would fail an open that is merely slow."""
    object.__setattr__(opened._pool.settings, "request_timeout", seconds)


def ranges(layout):
    return [(segment.start, segment.end) for segment in layout.active]


async def buffered(consumer):
    await until(lambda: consumer.statistics().buffered_bytes)


def values(messages):
    return [message.value for message in messages]
