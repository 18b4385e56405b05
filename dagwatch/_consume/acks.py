"""One segment's unacknowledged messages, and its acks until the broker has confirmed them."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from .._protocol import schema
from .._protocol.ack_sets import to_words

_MAX_IDS_PER_COMMAND = 1000
_MAX_REFUSALS = 5
# Those that another consumer finishes would otherwise pile up in one that never commits.
_MAX_PARTIAL_BATCHES = 10_000

# The state of a message. Above OUT it counts further copies, which a reconnect can bring.
ACKED, UNDELIVERED, DELIVERED = 0, 1, 2
_MOST_COPIES = 255
_STATE_AS_DIGIT = b"0" + b"1" * _MOST_COPIES
_ONE_MORE_COPY = bytes([ACKED, *range(DELIVERED, _MOST_COPIES + 1), _MOST_COPIES])


class EntryAcks:
    """The states of one entry's messages, shared by all its deliveries."""

    __slots__ = ("entry_id", "refusals", "retried_locally", "states")

    def __init__(self, entry_id: tuple[int, int], count: int) -> None:
        self.entry_id = entry_id
        self.states = bytearray([UNDELIVERED]) * count
        self.retried_locally = False
        self.refusals = 0  # of its acks

    @property
    def is_out(self) -> bool:
        return self.states.count(ACKED) + self.states.count(UNDELIVERED) < len(self.states)

    @property
    def is_partly_done(self) -> bool:
        return 0 < self.states.count(ACKED) < len(self.states)

    def message_id(self) -> schema.MessageIdData:
        return schema.MessageIdData(ledgerId=self.entry_id[0], entryId=self.entry_id[1])

    def ack_id(self) -> schema.MessageIdData:
        ack_id = self.message_id()
        # Without the set, the broker takes the whole batch as acknowledged.
        if self.states.count(ACKED) < len(self.states):
            open_bits = int(self.states.translate(_STATE_AS_DIGIT)[::-1], 2)
            ack_id.ack_set.extend(to_words(open_bits, len(self.states)))
        return ack_id


class AckRequest(NamedTuple):
    """The acks of one command, and the round of the oldest of them."""

    records: list[EntryAcks]
    round: int


class AckTracker:
    def __init__(self) -> None:
        self.out = 0  # messages in the inbox or with the application
        self._lent = 0
        self.unsent: dict[EntryAcks, None] = {}
        self._records: dict[tuple[int, int], EntryAcks] = {}
        self._in_flight: dict[int, AckRequest] = {}
        # The batches whose last confirmed ack covered only a part, since the last commit.
        self._partial: dict[tuple[int, int], None] = {}
        # A commit ends a round, and waits for that and earlier ones alone.
        self._round = self._unsent_round = 0

    @property
    def all_confirmed(self) -> bool:
        return not (self.unsent or self._in_flight)

    @property
    def returned(self) -> int:
        """How many messages have been out, and are no longer."""
        return self._lent - self.out

    @property
    def entries(self) -> int:
        """How many entries have messages that are out, or acks that are not confirmed."""
        return len(self._records)

    @property
    def first_entry_id(self) -> tuple[int, int] | None:
        """That of the first entry that is out, or whose ack is not confirmed."""
        in_flight = (record for group in self._in_flight.values() for record in group.records)
        unconfirmed = (record.entry_id for record in chain(self.unsent, in_flight))
        return min(chain(self._records, unconfirmed), default=None)

    @property
    def partial_entry_id(self) -> tuple[int, int] | None:
        """That of a batch that is acknowledged only in part, of those since `forget_partial`."""
        return next(iter(self._partial), None)

    def forget_partial(self) -> None:
        self._partial.clear()

    def known(self, entry_id: tuple[int, int]) -> EntryAcks | None:
        return self._records.get(entry_id)

    def oldest_out(self) -> tuple[EntryAcks, int] | None:
        for record in self._records.values():
            if record.is_out:
                return record, next(
                    i for i, state in enumerate(record.states) if state >= DELIVERED
                )
        return None

    def lend(self, record: EntryAcks, open_bits: int | None) -> None:
        """Every message of the record that neither side has seen acknowledged goes out."""
        states = record.states
        if open_bits is not None:
            for index, state in enumerate(states):
                if state and not open_bits >> index & 1:
                    self.out -= state >= DELIVERED
                    states[index] = ACKED
        fresh = states.count(UNDELIVERED)
        self.out += fresh
        self._lent += fresh
        states[:] = states.translate(_ONE_MORE_COPY)
        self._records[record.entry_id] = record

    def take_back(self, record: EntryAcks, index: int) -> None:
        state = record.states[index]
        if state >= DELIVERED:
            record.states[index] = state - 1
            self.out -= state == DELIVERED

    def recall_all(self) -> list[EntryAcks]:
        """Stop waiting for whatever is out. Returns the entries that it belongs to."""
        recalled = [record for record in self._records.values() if record.is_out]
        for record in recalled:
            record.states[:] = bytes(min(state, UNDELIVERED) for state in record.states)
        self.out = 0
        return recalled

    def queue(self, record: EntryAcks) -> None:
        if not self.unsent:
            self._unsent_round = self._round
        self.unsent[record] = None

    def end_round(self) -> int:
        self._round += 1
        return self._round - 1

    def has_confirmed(self, ended_round: int) -> bool:
        oldest = min((group.round for group in self._in_flight.values()), default=math.inf)
        return oldest > ended_round and not (self.unsent and self._unsent_round <= ended_round)

    def take_unsent(self) -> Iterator[AckRequest]:
        """Groups for one command each, in flight until they are confirmed or to be sent again."""
        unsent = list(self.unsent)
        self.unsent.clear()
        for start in range(0, len(unsent), _MAX_IDS_PER_COMMAND):
            group = AckRequest(unsent[start : start + _MAX_IDS_PER_COMMAND], self._unsent_round)
            self._in_flight[id(group)] = group
            yield group

    def confirm(self, group: AckRequest) -> None:
        self._in_flight.pop(id(group), None)
        for record in group.records:
            if record.is_partly_done:
                if len(self._partial) < _MAX_PARTIAL_BATCHES:
                    self._partial[record.entry_id] = None
            elif self._partial:
                self._partial.pop(record.entry_id, None)
            self.forget_if_settled(record)

    def refuse(self, group: AckRequest) -> bool:
        """Returns whether some were given up. Sent for ever, they would block their segment."""
        for record in group.records:
            record.refusals += 1
        hopeless = [record for record in group.records if record.refusals >= _MAX_REFUSALS]
        group.records[:] = [each for each in group.records if each.refusals < _MAX_REFUSALS]
        for record in hopeless:
            self.unsent.pop(record, None)
            self.forget_if_settled(record)
        return bool(hopeless)

    def forget_if_settled(self, record: EntryAcks) -> None:
        if not (record.is_out or record in self.unsent) and self.known(record.entry_id) is record:
            del self._records[record.entry_id]

    def expect_no_receipts(self) -> None:
        """The attachment has ended, so the acks in flight must be sent again."""
        for group in self._in_flight.values():
            oldest = min(group.round, self._unsent_round) if self.unsent else group.round
            self.unsent.update(dict.fromkeys(group.records))
            self._unsent_round = oldest
        self._in_flight.clear()
        for record in list(self._records.values()):
            self.forget_if_settled(record)

    def forget_deliveries(self) -> None:
        """All that was delivered comes again, and its acks so far, or still to come, are void."""
        for record in [*self._records.values(), *self.unsent]:
            record.states[:] = bytes([ACKED]) * len(record.states)
        self.out = 0
        self.forget_partial()
        self.abandon()

    def abandon(self) -> None:
        self.unsent.clear()
        self._in_flight.clear()
        self._records = {
            entry_id: record for entry_id, record in self._records.items() if record.is_out
        }
