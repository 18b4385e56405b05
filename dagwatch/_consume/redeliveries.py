"""What a segment consumer remembers of the entries that it has asked the broker to send again.

A broker redelivers a whole entry, and raises its redelivery count by one, whatever the reason. When
such an entry comes back to this consumer, two things are put right:

- The count. An entry that was dropped for lack of room has not failed, and a message that was
  retried from the inbox has failed more often than the broker knows.
- The messages. Those that the application still has, or has acknowledged, do not come again.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from .._topic.readers import EntryId
from .acks import DELIVERED, EntryAcks

# An entry that goes to another consumer is never heard of again, so the oldest are forgotten.
_MAX_ENTRIES = 20_000


@dataclass(slots=True)
class Redelivery:
    """One entry that has been asked for again."""

    drops: int = 0  # how often it was dropped, which the broker has counted as redeliveries
    least_count: int = 0
    # Its states, and the messages that stayed with the consumer when the rest went back.
    entry_acks: EntryAcks | None = None
    stayed: tuple[int, ...] = ()

    def count(self, brokers_count: int) -> int:
        return max(brokers_count - self.drops, self.least_count)

    def still_here(self, entry_acks: EntryAcks) -> list[int]:
        """The indexes of the messages of which the consumer has a copy already."""
        if entry_acks is not self.entry_acks:
            return []
        return [index for index in self.stayed if entry_acks.states[index] >= DELIVERED]


class Redeliveries(dict[EntryId, Redelivery]):
    """Those of one segment, until they are acknowledged."""

    def note_drop(self, entry_id: EntryId) -> None:
        self._find(entry_id).drops += 1

    def note_nacks(self, entry_acks: EntryAcks, least_count: int) -> None:
        """The nacked messages of an entry have been taken back, and go back to the broker now."""
        redelivery = self._find(entry_acks.entry_id)
        redelivery.least_count, redelivery.entry_acks = least_count, entry_acks
        states = enumerate(entry_acks.states)
        redelivery.stayed = tuple(index for index, state in states if state >= DELIVERED)

    def forget_acked(self, entries: Iterable[EntryAcks]) -> None:
        for entry_acks in entries:
            if entry_acks.entry_id in self and not any(entry_acks.states):
                del self[entry_acks.entry_id]

    def forget_messages(self) -> None:
        """Let every message come again, since the broker has taken back all that it had sent."""
        for redelivery in self.values():
            redelivery.entry_acks, redelivery.stayed = None, ()

    def _find(self, entry_id: EntryId) -> Redelivery:
        if entry_id not in self:
            if len(self) >= _MAX_ENTRIES:
                for oldest in list(self)[: _MAX_ENTRIES // 10]:
                    del self[oldest]
            self[entry_id] = Redelivery()
        return self[entry_id]
