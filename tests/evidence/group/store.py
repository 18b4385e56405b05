"""One member's way to the store that the group shares."""

import trio


class StoreError(Exception):
    pass


class Store:
    """A plain store. A save that fails may have written all the same."""

    def __init__(self, member):
        self.next_failures = 0
        self.loaded_at = {}  # by segment
        self._member, self._books = member, member.run.books

    def load(self, segment_id):
        self._fail_if_planned()
        self.loaded_at[segment_id] = trio.current_time()
        return self._books.records.get(segment_id)

    def save(self, positions):
        if self._member.rng.random() < 0.5:
            self._fail_if_planned()
        self._member.run.ambush(self._member)
        if not self._member.host.is_dead:
            for segment_id, record in positions.items():
                self._books.write_record(self._member, segment_id, record)
        self._fail_if_planned()

    def _fail_if_planned(self):
        if self.next_failures:
            self.next_failures -= 1
            raise StoreError


class AsyncStore(Store):
    """A load reads at its beginning and a save writes at its end, which invites races."""

    async def load(self, segment_id):
        record = super().load(segment_id)
        await self._take_time()
        return record

    async def save(self, positions):
        await self._take_time()
        super().save(positions)

    async def _take_time(self):
        await trio.sleep(self._member.rng.random() * self._member.run.plan.store_seconds)
