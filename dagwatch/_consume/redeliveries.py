"""What a segment consumer remembers of the entries that it has asked the broker to send again.

A broker redelivers a whole entry, and raises its redelivery count by one, whatever the reason. When
such an entry comes back to this consumer, two things are put right:

- The counts. An entry that was dropped for lack of room has not failed, and the messages of one
  batch may have been nacked different numbers of times.
- The messages. Only those that were given back come again. The application still has the others,
  or has acknowledged them.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field

from .._model.message import Message
from .._topic.readers import EntryId
from .acks import EntryAcks

# An entry that goes to another consumer is never heard of again, so the oldest are forgotten.
_MAX_ENTRIES = 20_000


@dataclass(slots=True)
class Redelivery:
    """One entry whose redelivery count at the broker is not that of its messages."""

    surplus: int = 0  # the requests that the broker has counted, and that were not for all of it
    nacks: dict[int, int] = field(default_factory=dict)  # those that it has not counted, by index
    entry_acks: EntryAcks | None = None
    given_back: tuple[int, ...] = ()  # the indexes for which it is on its way back

    def count_nack(self, index: int) -> None:
        self.nacks[index] = self.nacks.get(index, 0) + 1

    def correct(self, messages: list[Message]) -> tuple[list[Message], list[Message]]:
        """Correct the counts of a new delivery's messages. Returns those to keep, and the rest."""
        wanted, self.given_back = set(self.given_back), ()
        if not messages:
            return [], []
        delivery = messages[0]._info
        # A broker forgets its counts when the segment is unloaded, or has no consumer.
        self.surplus = min(self.surplus, delivery.redelivery_count)
        delivery.redelivery_count -= self.surplus
        deliveries = {0: delivery}
        for nacks in set(self.nacks.values()):
            deliveries[nacks] = copy(delivery)
            deliveries[nacks].redelivery_count += nacks
        kept: list[Message] = []
        rest: list[Message] = []
        for message in messages:
            message._info = deliveries[self.nacks.get(message._index, 0)]
            (kept if not wanted or message._index in wanted else rest).append(message)
        return kept, rest


class Redeliveries(dict[EntryId, Redelivery]):
    """Those of one segment, until they are acknowledged."""

    has_nacked = False  # the broker has counted a nack of this attachment, which a close may undo

    def note_drop(self, entry_id: EntryId) -> None:
        self._find(entry_id).surplus += 1

    def note_local_retry(self, entry_id: EntryId, index: int) -> None:
        self._find(entry_id).count_nack(index)

    def is_under_way(self, entry_id: EntryId) -> bool:
        """Whether a part of it was given back, and has not come again here.

        To ask for it once more could bring it twice.
        """
        return entry_id in self and bool(self[entry_id].given_back)

    def note_given_back(self, entry_acks: EntryAcks, indexes: list[int]) -> None:
        """These nacked messages are to come again from the broker, and no others of their entry."""
        redelivery = self._find(entry_acks.entry_id)
        redelivery.surplus += not redelivery.given_back
        redelivery.entry_acks = entry_acks
        redelivery.given_back += tuple(indexes)
        for index in indexes:
            redelivery.count_nack(index)

    def forget_acked(self, entries: Iterable[EntryAcks]) -> None:
        for entry_acks in entries:
            if entry_acks.entry_id in self and not any(entry_acks.states):
                del self[entry_acks.entry_id]

    def forget_messages(self) -> None:
        """Let every message come again, since the broker has taken back all that it had sent."""
        self.has_nacked = False
        for redelivery in self.values():
            redelivery.entry_acks, redelivery.given_back = None, ()

    def _find(self, entry_id: EntryId) -> Redelivery:
        if entry_id not in self:
            if len(self) >= _MAX_ENTRIES:
                for oldest in list(self)[: _MAX_ENTRIES // 10]:
                    del self[oldest]
            self[entry_id] = Redelivery()
        return self[entry_id]
