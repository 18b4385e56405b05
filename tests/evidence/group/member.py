"""A member of the group. It saves only what it has processed, and before it closes."""

import math
from contextlib import suppress

import trio

import dagwatch

from ..fleet.feed import INPUT
from ..fleet.process import Process
from .books import GROUP
from .store import AsyncStore, Store, StoreError

_LAZY_SECONDS = 0.5


class Member(Process):
    def __init__(self, run, name):
        super().__init__(run, name)
        self.store = (AsyncStore if run.plan.store_seconds else Store)(self)
        self.began_at = {}  # by segment, when the record was loaded from which it reads
        self._unsaved = []
        self._chance_to_save = self.rng.choice([1, 1, 0.3])

    def open(self, client):
        on_gap = self.rng.choice(["raise", "continue"])
        return client.open_checkpoint_consumer(
            INPUT, group=GROUP, store=self.store, on_gap=on_gap, **self._options()
        )

    def on_event(self, event):
        super().on_event(event)
        if isinstance(event, dagwatch.Assigned):
            self.began_at[event.segment_id] = self.store.loaded_at.get(event.segment_id, math.inf)
        elif isinstance(event, dagwatch.Gap) and not self.host.is_dead:
            self.run.books.note_gap(event.segment_id)

    async def work(self):
        size = self.rng.choice([None, 1, 3, 50])
        while not self.is_finishing:
            batch = []
            # A hand-over waits for the save, so one that is put off must not wait for a message.
            patience = _LAZY_SECONDS if self._unsaved else math.inf
            expected = suppress(dagwatch.GapError, dagwatch.EndOfStream, StoreError)
            with trio.move_on_after(patience), expected:
                batch = await self._receive(size)
            await self._process([int(message.value) for message in batch])
            if not batch or self.rng.random() < self._chance_to_save:
                await self._save()
        await self._save()

    async def _receive(self, size):
        if size:
            return await self.object.receive_batch(size, max_wait=self.rng.choice([0, 0, 0.05]))
        return [self.object.receive_nowait() or await self.object.receive()]

    async def _process(self, numbers):
        if numbers and not self.host.is_dead:
            self.run.trace(self.name, "got", numbers)
            self.run.books.note_handed_out(self, numbers)
            self.run.ambush(self)
            await self._labour()
        if not self.host.is_dead:
            self.run.books.processed.update(numbers)
            self._unsaved += numbers

    async def _save(self):
        while self._unsaved:
            with suppress(StoreError):
                await self.object.save()
                if not self.host.is_dead:
                    self.run.trace(self.name, "saved")
                    self.run.books.note_saved(self._unsaved)
                self._unsaved = []
