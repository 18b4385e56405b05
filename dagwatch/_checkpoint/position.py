"""How far a segment has been read, and whether retention has since passed that point."""

import enum
from typing import NamedTuple

from .._topic.readers import EARLIEST, EntryId

WHOLE = 2**31 - 1


class ReadPosition(NamedTuple):
    """Just after a message. If the number in `entry_id` is -1, before all that is stored."""

    entry_id: EntryId
    # Of the last message that is consumed in that entry.
    last_index: int = WHOLE
    # The broker's running number of that entry's last message, where it keeps one.
    broker_index: int | None = None
    # The entry of the next message, if that has been seen.
    follower: EntryId | None = None

    def covers(self, entry: EntryId) -> bool:
        return (self.entry_id, self.last_index) >= (entry, WHOLE)

    @property
    def can_be_overtaken(self) -> bool:
        """Whether a trim past it could be noticed. An empty ledger vanishes without one."""
        return self.entry_id[1] >= 0 or self.follower is not None


OLDEST_LEFT = ReadPosition(EARLIEST)
# Of a segment that appears later, and whose every message is therefore due.
BEGINNING = ReadPosition(EARLIEST, broker_index=-1)


class Track:
    """One segment's two positions. `fetched` is ahead by what waits in the buffer."""

    def __init__(self, start: ReadPosition) -> None:
        self.delivered = self.fetched = start

    def advance(self, position: ReadPosition) -> None:
        """The messages up to here have been delivered."""
        self.delivered = position

    def discard(self, first_discarded: EntryId) -> None:
        """What was fetched and not delivered is to be fetched again."""
        self.delivered = self.fetched = self.delivered._replace(follower=first_discarded)

    def reseed(self, position: ReadPosition) -> None:
        """A gap has been reported, and reading goes on from here."""
        self.delivered = position


class Sequel(NamedTuple):
    """The first entry that arrives after a position. Where the end comes instead, it is None."""

    entry_id: EntryId
    first_broker_index: int | None

    def follows_directly(self, position: ReadPosition) -> bool:
        if position.follower is not None:
            return self.entry_id == position.follower
        if position.broker_index is not None and self.first_broker_index is not None:
            return self.first_broker_index == position.broker_index + 1
        return False


class Loss(enum.Enum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()
    CERTAIN = enum.auto()


def needs_a_look(position: ReadPosition, sequel: Sequel | None) -> bool:
    """Trims take whole ledgers, and from the ids alone one looks just like a rollover."""
    if sequel is None:
        return position.can_be_overtaken
    if sequel.entry_id[0] == position.entry_id[0] or sequel.follows_directly(position):
        return False
    return position.can_be_overtaken or (position == BEGINNING and bool(sequel.first_broker_index))


def judge(position: ReadPosition, mark: EntryId, sequel: Sequel | None) -> Loss:
    """`mark` is that of a new reader at the position: the stored entry before it, if any."""
    oldest_ledger = mark[0]
    if position.follower is not None:
        return Loss.CERTAIN if position.follower[0] < oldest_ledger else Loss.NONE
    if position.entry_id[1] < 0:
        # Aborted messages use up numbers too, but they would still be stored.
        is_oldest = sequel is not None and sequel.entry_id == (oldest_ledger, 0)
        return Loss.CERTAIN if is_oldest and position == BEGINNING else Loss.NONE
    if oldest_ledger <= position.entry_id[0]:
        return Loss.NONE
    if sequel is None or sequel.first_broker_index is None or position.broker_index is None:
        return Loss.POSSIBLE  # the position may have been the last entry that was trimmed
    return Loss.NONE if sequel.follows_directly(position) else Loss.CERTAIN
