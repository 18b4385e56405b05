"""How far each segment has been read, and whether retention has since passed that point.

A segment is stored as a series of ledgers, and an entry's id is its ledger and its number there.
Retention trims a segment by deleting its oldest ledgers whole. A reader whose next entry was
deleted just jumps to the oldest one left. Ledger ids are not consecutive, so from the ids alone
that jump looks like an ordinary change of ledger:

    stored:     [ledger 7: 0 .. 40]   [ledger 12: 0 .. 55]   [ledger 19: 0 ..
    delivered:   7:39  7:40                                   19:0      Was there a ledger 12?

So at a change of ledger, and at the segment's end, a reader may need a trim check. It opens another
reader at its position and asks for that one's mark-delete position, here called the mark. While
the position's ledger is still stored, the mark is in it or before it, and nothing is lost.
Otherwise the mark is at the start of the oldest ledger left, and `assess_loss` goes by what else is
known:

    the next entry had been seen          lost for certain if that entry's ledger is gone too
    the broker numbers its messages       lost for certain if a number is missing
    neither                               possibly lost: the position may have been the last entry
                                          that was trimmed

Nothing here does I/O. `reader_session.py` asks the broker.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from .._topic.readers import EARLIEST, EntryId

# As a `last_index`: every message of the entry.
WHOLE = 2**31 - 1


class Incomplete(NamedTuple):
    """A chunked message that begins before a position, and does not end before it."""

    first_chunk: EntryId
    publish_ms: int


class ReadPosition(NamedTuple):
    """The point in a segment just after one message.

    If the entry number in `entry_id` is -1, it is the point before all that is stored.
    """

    entry_id: EntryId
    # The index of the last message that is consumed in that entry.
    last_index: int = WHOLE
    # The broker's running number of that entry's last message, if it keeps one.
    broker_index: int | None = None
    # The entry of the next message, if that has been seen.
    next_entry_id: EntryId | None = None
    # In stored order. `chunks.py` says what they are for.
    incomplete: tuple[Incomplete, ...] = ()

    def covers(self, entry_id: EntryId) -> bool:
        """Whether all messages of that entry lie before this point."""
        return (self.entry_id, self.last_index) >= (entry_id, WHOLE)

    @property
    def can_detect_trim(self) -> bool:
        """Whether it names a real entry, whose absence would show a trim.

        The absence of a ledger alone shows nothing, since an empty ledger vanishes without a trim.
        """
        return self.entry_id[1] >= 0 or self.next_entry_id is not None


# Before the oldest entry that is left, whichever that is. An earlier trim is no loss.
OLDEST_LEFT = ReadPosition(EARLIEST)
# Before the first message that the segment ever had. This is the start on a segment that appears
# later, whose every message is due, so an earlier trim is a loss.
BEGINNING = ReadPosition(EARLIEST, broker_index=-1)


class SegmentState(NamedTuple):
    """What a checkpoint holds of one segment."""

    position: ReadPosition
    finished: bool = False  # it was read to its end, so its pruning is no gap
    # Tells this segment from the one of the same id in a topic that was created again.
    created_ms: int | None = None

    def is_beyond(self, other: "SegmentState | None") -> bool:
        """Whether more of the segment has been read than at the other state, if there is one."""
        if other is None:
            return True
        return (self.finished, *self.position[:2]) > (other.finished, *other.position[:2])


class CheckpointState(NamedTuple):
    """All that a checkpoint holds."""

    # None in one from the Java client, whose format names no topic and no times.
    topic: str | None
    segments: Mapping[int, SegmentState]
    # Segment ids are consecutive. If a later layout skips one above this, it came and went unread.
    highest_id: int
    # Java's "latest", which is resolved anew at each open.
    is_latest: bool = False


class ReadProgress:
    """A reader's two positions.

    `delivered` is after the last entry that was decoded for the inbox, and a checkpoint is made
    from it. `fetched` is ahead by what waits in the buffer, and a new attachment starts from it.
    """

    def __init__(self, start: ReadPosition) -> None:
        self.delivered = self.fetched = start

    def advance(self, position: ReadPosition) -> None:
        """Note that the messages up to this position have been delivered."""
        self.delivered = position

    def discard(self, first_discarded: EntryId) -> None:
        """Note that what was fetched and not delivered must be fetched again."""
        self.delivered = self.fetched = self.delivered._replace(next_entry_id=first_discarded)

    def restart_at(self, position: ReadPosition) -> None:
        """Note that a gap has been reported, and that delivery goes on from this position."""
        self.delivered = position


class NextEntry(NamedTuple):
    """The first entry that comes after a position, with its first message's number if known."""

    entry_id: EntryId
    first_broker_index: int | None

    def follows_directly(self, position: ReadPosition) -> bool:
        """Whether it is certain that nothing lay between the position and this entry."""
        if position.next_entry_id is not None:
            return self.entry_id == position.next_entry_id
        if position.broker_index is not None and self.first_broker_index is not None:
            return self.first_broker_index == position.broker_index + 1
        return False


class Loss(enum.Enum):
    """Whether a trim has deleted messages that a reader had not fetched."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()
    CERTAIN = enum.auto()


def needs_trim_check(position: ReadPosition, came: NextEntry | None) -> bool:
    """Whether a trim could hide between the position and what came next. None is the end."""
    if came is None:
        return position.can_detect_trim
    if came.entry_id[0] == position.entry_id[0] or came.follows_directly(position):
        return False
    return position.can_detect_trim or (position == BEGINNING and bool(came.first_broker_index))


def assess_loss(position: ReadPosition, mark: EntryId, came: NextEntry | None) -> Loss:
    """Decide a trim check.

    Args:
        position: How far the reader had fetched.
        mark: That of a new reader at the position: the stored entry before it, if there is one.
        came: The entry that the reader got next, or None if it has got none.
    """
    oldest_ledger = mark[0]
    if position.next_entry_id is not None:
        return Loss.CERTAIN if position.next_entry_id[0] < oldest_ledger else Loss.NONE
    if position.entry_id[1] < 0:
        # A first number above 0 is not proof by itself, since aborted messages use up numbers too.
        # But those would still be stored, so this entry would not be the oldest.
        is_oldest = came is not None and came.entry_id == (oldest_ledger, 0)
        return Loss.CERTAIN if is_oldest and position == BEGINNING else Loss.NONE
    if oldest_ledger <= position.entry_id[0]:
        return Loss.NONE
    if came is None or came.first_broker_index is None or position.broker_index is None:
        return Loss.POSSIBLE
    return Loss.NONE if came.follows_directly(position) else Loss.CERTAIN
