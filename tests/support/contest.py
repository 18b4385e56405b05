"""Exclusive producers that keep taking one topic from each other, and the check of what it stores.

A *reign* is one producer's time between its open and its end. They are numbered as they open.
"""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass

import trio

import dagwatch
from tests.support.traffic import KEYS


@dataclass
class Send:
    reign: int
    is_late: bool  # whether a successor had opened before it was called
    is_stored: bool | None = None  # None if its caller was left in doubt


class Contest:
    """Four processes whose clocks differ by up to two hours.

    `pace` is the usual number of seconds between two sends, and scales all other times. Whoever
    runs a contest must put `time.time_ns` back afterwards.
    """

    def __init__(self, url, topic, rng, pace):
        self.sends, self.reigns, self.fenced, self.is_over = {}, 0, 0, False
        self._url, self._topic, self._rng, self._pace = url, topic, rng, pace
        self._true_clock, self._numbers = time.time_ns, itertools.count()

    def start(self, nursery):
        for accesses in (["wait"], ["wait", "exclusive"], ["fence"], ["fence", "exclusive"]):
            nursery.start_soon(self._contend, accesses)

    async def _contend(self, accesses):
        """Be one process, which opens a producer again and again."""
        rng = self._rng
        async with dagwatch.open_client(self._url) as client:
            while not self.is_over:
                self._set_the_clock(rng.randint(-3600, 3600))
                access = rng.choice(accesses)
                # A fault can fail an open, and a send that it leaves unconfirmed fails the close.
                with suppress(
                    dagwatch.ConnectError, dagwatch.TopicNotFoundError, dagwatch.SendError
                ):
                    try:
                        async with client.open_producer(
                            self._topic, name="billing", access=access
                        ) as producer:
                            await self._reign(producer)
                    except dagwatch.ProducerFencedError:
                        self.fenced += 1
                await trio.sleep(rng.uniform(0, 100 * self._pace))

    def check(self, values):
        """`values` are those that the topic has stored."""
        stored = set(values)
        assert stored <= self.sends.keys()
        for value, send in self.sends.items():
            assert send.is_stored in (None, value in stored), (value, send)
            assert not (send.is_late and value in stored), (value, send)

    def _set_the_clock(self, seconds):
        time.time_ns = lambda: self._true_clock() + seconds * 10**9

    async def _reign(self, producer):
        rng = self._rng
        self.reigns = reign = self.reigns + 1
        for _ in range(rng.randrange(10, 100)):
            if self.is_over:
                return
            value = b"%d of reign %d" % (next(self._numbers), reign)
            send = self.sends[value] = Send(reign, is_late=self.reigns > reign)
            try:
                await producer.send(value, key=rng.choice(KEYS))
            except dagwatch.SendError as error:
                send.is_stored = None if error.maybe_stored else False
            except dagwatch.ProducerFencedError:
                send.is_stored = False
                raise
            else:
                send.is_stored = True
            is_idle = rng.random() < 0.05  # so that it is fenced without noticing
            await trio.sleep(rng.uniform(0, self._pace * (60 if is_idle else 2)))
