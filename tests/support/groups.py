"""Members of one subscription under traffic, with a record of who handled what and when."""

import itertools
from typing import NamedTuple

import trio

import dagwatch
from tests.support.tap import open_tap
from tests.support.traffic import KEYS
from tests.support.waiting import until


class Handling(NamedTuple):
    start: float
    end: float
    member: str
    key: str
    number: int


class Group:
    def __init__(self, nursery, url, admin_url, topic, producer, *, kind="stream", clock=None):
        self.handlings = []
        self.taps = {}
        self.sent = dict.fromkeys(KEYS, 0)
        self.clock = clock or trio.current_time
        self._nursery, self._url, self._admin_url = nursery, url, admin_url
        self._topic, self._producer, self._kind = topic, producer, kind
        self._members = {}
        self._cuts = []
        self._handled = set()
        self._sending, self._all_sent = True, trio.Event()
        nursery.start_soon(self._send)

    async def join(self, name):
        self._members[name] = await self._nursery.start(self._run_member, name)

    async def leave(self, name):
        consumer, _, gone = self._members.pop(name)
        consumer.stop()
        await gone.wait()

    async def kill(self, name):
        """As a crash would: its connections end, and it says nothing more."""
        _, scope, gone = self._members.pop(name)
        self.note_cut(name)
        with self.taps[name].outage():
            scope.cancel()
            await gone.wait()

    def cut(self, name):
        self.note_cut(name)
        self.taps[name].cut()

    def note_cut(self, name):
        self._cuts.append((name, self.clock()))

    def note(self, handling):
        self.handlings.append(handling)
        self._handled.add((handling.key, handling.number))

    async def flows(self):
        """Wait until every key has had a message handled that is newer than this call."""
        newer = [(key, count + 2) for key, count in self.sent.items()]
        await until(lambda: self._handled.issuperset(newer))

    async def finish(self):
        self._sending = False
        await self._all_sent.wait()
        await until(lambda: not self._lost())
        for name in list(self._members):
            await self.leave(name)

    def audit(self):
        by_key = {key: [] for key in KEYS}
        for handling in sorted(self.handlings):
            by_key[handling.key].append(handling)
        out_of_order = overlaps = 0
        for handlings in by_key.values():
            firsts = list(dict.fromkeys(handling.number for handling in handlings))
            out_of_order += sum(a > b for a, b in itertools.pairwise(firsts))
            overlaps += sum(self._overlap(a, b) for a, b in itertools.pairwise(handlings))
        return {
            "lost": self._lost(),
            "repeated": len(self.handlings) - len(self._handled),
            "out_of_order": out_of_order,
            "overlaps": overlaps,
        }

    def _overlap(self, earlier, later):
        # A member that is cut off cannot stop a handler, nor know at once that it should.
        was_cut = any(
            name == earlier.member and earlier.start - 1 <= time <= earlier.end
            for name, time in self._cuts
        )
        return later.start < earlier.end and not was_cut

    def _lost(self):
        return sum(self.sent.values()) - len(self._handled)

    async def _send(self):
        while self._sending:
            for key, number in self.sent.items():
                self.sent[key] += 1
                await self._producer.enqueue(b"%d" % number, key=key)
            await trio.sleep(0.05)
        await self._producer.flush()
        self._all_sent.set()

    async def _run_member(self, name, task_status):
        async def handle(message):
            start = self.clock()
            await trio.sleep(0.02)
            self.note(Handling(start, self.clock(), name, message.key, int(message.value)))

        gone, backoff = trio.Event(), dagwatch.Backoff(maximum=1)
        async with open_tap(self._url) as self.taps[name]:
            with trio.CancelScope() as scope:
                async with (
                    dagwatch.open_client(
                        self.taps[name].url, admin_url=self._admin_url, backoff=backoff
                    ) as client,
                    getattr(client, f"open_{self._kind}_consumer")(
                        self._topic, "work", name=name
                    ) as consumer,
                ):
                    task_status.started((consumer, scope, gone))
                    await consumer.process(handle, concurrency=len(KEYS))
        gone.set()
