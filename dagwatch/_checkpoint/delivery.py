"""What a checkpoint needs to know of a message that is decoded and not yet handed out."""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, cast

from .._consume.inbox import Delivery, Inbox, MessageSource
from .._consume.received_entry import ReceivedEntry
from .._model.message import Message
from .position import ReadPosition, SegmentState


class ReaderDelivery(Delivery):
    """A delivery to a reader, from which the position before any of its messages follows."""

    __slots__ = ("after", "before")

    def __init__(
        self, reader: MessageSource, entry: ReceivedEntry, before: ReadPosition, after: ReadPosition
    ) -> None:
        Delivery.__init__(self, reader, entry, 0)
        self.before, self.after = before, after

    def position_before(self, index: int) -> ReadPosition:
        entry_id = self.ledger, self.entry
        if index == 0:
            return self.before._replace(next_entry_id=entry_id)
        return self.after._replace(last_index=index - 1, next_entry_id=entry_id)


def state_before(message: Message) -> SegmentState:
    """The state of a reader's segment just before one of its messages."""
    delivery = cast(ReaderDelivery, message._info)
    position = delivery.position_before(message._index)
    return SegmentState(position, False, delivery.source.segment._created_ms)


class InInbox(NamedTuple):
    """The messages of one reader that are decoded and not yet handed out."""

    first: Message
    messages: int


def count_in_inbox(inbox: Inbox) -> dict[object, InInbox]:
    """What the inbox holds at this moment, by reader."""
    found: dict[object, InInbox] = {}
    # It goes by a copy, since other threads may be taking some.
    for delivery, run in groupby(inbox.ready.copy(), attrgetter("_info")):
        messages = list(run)
        first, count = found.get(delivery.source, (messages[0], 0))
        found[delivery.source] = InInbox(first, count + len(messages))
    return found
