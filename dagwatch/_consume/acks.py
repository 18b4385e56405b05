"""The acks of one segment: which messages still need one, and which the broker has confirmed.

A broker keeps acks by entry, with a bit set for a batch that is acknowledged in part. So the state
here is kept by entry too, in an `EntryAcks` with one byte for each message:

                 deliver                  acknowledge
    UNDELIVERED ---------> DELIVERED -------------------> ACKED
                <---------
                take_back

A DELIVERED message is called outstanding: it is in the inbox, or with the application. A reconnect
can bring a second copy of it while the application still has the first. The byte then counts on
above DELIVERED, one for each further copy. Taking back a copy counts down, and an ack of any copy
makes the message ACKED. While a transaction has it, the byte also has the mark IN_TRANSACTION, and
the message stays outstanding (`transactional/participant.py`).

An ack changes only that byte, and queues its entry. From there:

              AckSender, within 0.1 s              ACK_RESPONSE
    unsent ---------------------------> in flight --------------> confirmed
           <---------------------------
                the attachment ends

A chunked message counts as its last chunk's entry. The ids of its other chunks go with that one,
in an ACK command of their own.

Each ACK command states all that is acknowledged of its entries, so sending one twice does no harm.
One that the broker refuses ends the attachment and is sent again, until its fifth refusal.

A commit must wait for the acks that were made before it, and not for later ones, or it might never
return under steady traffic. So acks belong to numbered rounds. A commit ends the current round, and
waits until nothing of that round or an earlier one is unsent or in flight.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse
from operator import attrgetter
from typing import NamedTuple

from .._protocol import schema
from .._protocol.batches import all_bits, to_words
from .._topic.readers import EntryId, message_id

MAX_IDS_PER_COMMAND = 1000
_MAX_REFUSALS = 5
# Only a commit clears the list of partly acknowledged batches. Without a limit, those that another
# consumer finishes would pile up in a consumer that never commits.
_MAX_PARTIAL_BATCHES = 10_000
# The same holds for the entries that an eviction has given up.
_MAX_EVICTED_ENTRIES = 10_000

# The states of a message. They are plain numbers so that a whole batch changes in one call.
ACKED, UNDELIVERED, DELIVERED = 0, 1, 2
IN_TRANSACTION = 128  # added to one of the others
_MAX_STATE = IN_TRANSACTION - 1
_MARKED_STATES = bytes(range(IN_TRANSACTION, 256))
_ONE_OF = [bytearray([state]) for state in (ACKED, UNDELIVERED, DELIVERED)]
# Tables for `bytearray.translate`.
_STATE_AS_DIGIT = b"0" + b"1" * 255
_ONE_MORE_COPY = bytes([ACKED, *range(DELIVERED, _MAX_STATE + 1), _MAX_STATE]) + _MARKED_STATES
_NO_COPY = bytes(state & IN_TRANSACTION | min(state, UNDELIVERED) for state in range(256))
_TO_HAND_OUT = bytes(range(IN_TRANSACTION)) + bytes(IN_TRANSACTION)

_entry_id, _other_chunks = attrgetter("entry_id"), attrgetter("other_chunks")


def bits_of(indexes: list[int]) -> int:
    """The bit set of some indexes."""
    first, count = indexes[0], len(indexes)
    if count == 1 or indexes == list(range(first, first + count)):
        return all_bits(count) << first
    return sum(1 << index for index in set(indexes))


def indexes_of(bits: int) -> list[int]:
    """The indexes in a bit set, in order."""
    lowest = bits & -bits
    if not bits & (bits + lowest):  # they are neighbours
        return list(range(lowest.bit_length() - 1, bits.bit_length())) if bits else []
    return [index for index, digit in enumerate(reversed(f"{bits:b}")) if digit == "1"]


class EntryAcks:
    """The states of one entry's messages, shared by all deliveries of that entry."""

    __slots__ = ("entry_id", "left_out", "other_chunks", "refusals", "retried_locally", "states")

    def __init__(self, entry_id: EntryId, count: int, state: int = UNDELIVERED) -> None:
        """With a `count` of 0, it stands for an ack of the whole entry, whatever that holds."""
        self.entry_id = entry_id
        self.states = _ONE_OF[state] * count
        self.other_chunks: tuple[EntryId, ...] = ()  # the entries that share its ack or nack
        # The messages that are ACKED only since the broker has left them out of a delivery. They
        # may just be pending in another consumer's transaction, so no ack of ours must cover them.
        self.left_out = 0
        self.retried_locally = False  # a nacked message of it came again from the inbox
        self.refusals = 0  # how often the broker has refused its acks

    @property
    def has_outstanding(self) -> bool:
        return self.states.count(ACKED) + self.states.count(UNDELIVERED) < len(self.states)

    def add_chunks(self, entry_ids: Iterable[EntryId]) -> None:
        self.other_chunks = tuple(sorted({*self.other_chunks, *entry_ids}))

    def chunk_ids(self) -> Iterator[schema.MessageIdData]:
        return map(message_id, self.other_chunks)

    def unacked_bits(self) -> int:
        """The messages that this consumer has not acknowledged."""
        return int(self.states.translate(_STATE_AS_DIGIT)[::-1], 2) | self.left_out

    def to_hand_out(self) -> bytearray:
        """For each message, whether it is neither acknowledged nor in a transaction."""
        return self.states.translate(_TO_HAND_OUT)

    def explain_conflict(self, indexes: list[int]) -> str:
        """Why a transaction cannot take some of these messages, as the end of a sentence."""
        states = [self.states[index] for index in indexes]
        if ACKED in states:
            return "is acknowledged already"
        return "is in another transaction" if max(states) >= IN_TRANSACTION else "was given back"


class AckRequest(NamedTuple):
    """The entries of one ACK command, and the round of the oldest ack among them."""

    entries: list[EntryAcks]
    round: int

    def add_ids_to(self, command: schema.Ack) -> None:
        """Name exactly what this consumer has acknowledged of the entries."""
        command.message_id.extend(self.entries[0].chunk_ids())
        add = command.message_id.add
        for each in self.entries:
            (ledger, number), states = each.entry_id, each.states
            ack_id = add(ledgerId=ledger, entryId=number)
            # Without the set, the broker takes the whole batch as acknowledged.
            if states.count(ACKED) < len(states) or each.left_out:
                ack_id.ack_set.extend(to_words(each.unacked_bits(), len(states)))


class AckTracker:
    """The bookkeeping of one segment's acks. It does no I/O, and outlasts every attachment."""

    def __init__(self) -> None:
        self.outstanding = 0  # how many messages are outstanding; copies of one count once
        self._ever_delivered = 0
        # How often the oldest request has had its receipt. Later ones would hide a lost one.
        self.receipts = 0
        self.unsent: dict[EntryAcks, None] = {}
        self._entries: dict[EntryId, EntryAcks] = {}
        # Those that an eviction took back. The application may still acknowledge their messages,
        # which must then count for the copies that the broker delivers again. Any number of those
        # may come and be taken back meanwhile, so an entry stays until all its acks are confirmed.
        self._evicted: dict[EntryId, EntryAcks] = {}
        self._in_flight: dict[int, AckRequest] = {}
        # The batches whose last confirmed ack covered only a part, since the last commit.
        self._partial: dict[EntryId, None] = {}
        self._round = 0
        self._unsent_round = 0  # that of the oldest unsent ack

    # What is known.

    @property
    def all_confirmed(self) -> bool:
        return not (self.unsent or self._in_flight)

    @property
    def resolved(self) -> int:
        """How many messages have ceased to be outstanding. Its rise is a sign of progress."""
        return self._ever_delivered - self.outstanding

    @property
    def has_evicted(self) -> bool:
        """Whether the application may still acknowledge messages that an eviction took back."""
        return bool(self._evicted)

    @property
    def entries(self) -> list[EntryAcks]:
        """Those with outstanding messages, or acks that are not confirmed."""
        return list(self._entries.values())

    @property
    def unsettled_entries(self) -> int:
        """How many entries have outstanding messages, or acks that are not confirmed."""
        return len(self._entries) + sum(map(len, map(_other_chunks, self._entries.values())))

    @property
    def entry_ids(self) -> Iterator[EntryId]:
        """The ids of the entries with outstanding messages, or acks that are not confirmed."""
        in_flight = (each for request in self._in_flight.values() for each in request.entries)
        entries = chain(self._entries.values(), self.unsent, in_flight)
        return (entry_id for each in entries for entry_id in (each.entry_id, *each.other_chunks))

    @property
    def first_entry_id(self) -> EntryId | None:
        return min(self.entry_ids, default=None)

    @property
    def partial_entry_id(self) -> EntryId | None:
        """The id of some batch whose confirmed acks cover only a part, since `forget_partial`."""
        return next(iter(self._partial), None)

    def forget_partial(self) -> None:
        self._partial.clear()

    def find(self, entry_id: EntryId) -> EntryAcks | None:
        return self._entries.get(entry_id) or self._evicted.get(entry_id)

    def finds_any(self, entry_ids: list[EntryId]) -> bool:
        return not (
            self._entries.keys().isdisjoint(entry_ids)
            and self._evicted.keys().isdisjoint(entry_ids)
        )

    def oldest_outstanding(self) -> tuple[EntryAcks, int] | None:
        """The entry and the index of the first outstanding message, in the order of delivery."""
        for entry_acks in self._entries.values():
            if entry_acks.has_outstanding:
                states = enumerate(entry_acks.states)
                return entry_acks, next(index for index, state in states if state >= DELIVERED)
        return None

    # Messages.

    def deliver(self, entry_acks: EntryAcks, unacked_bits: int | None) -> bool:
        """Count one more copy of each message that neither we nor the broker know to be acked.

        Returns whether another consumer has acknowledged one that was outstanding here.
        """
        states, is_taken = entry_acks.states, False
        if unacked_bits is not None or entry_acks.left_out:
            before = self.outstanding
            self._follow_the_broker(entry_acks, -1 if unacked_bits is None else unacked_bits)
            is_taken = self.outstanding < before
        fresh = states.count(UNDELIVERED)
        self.outstanding += fresh
        self._ever_delivered += fresh
        states[:] = states.translate(_ONE_MORE_COPY)
        self._entries[entry_acks.entry_id] = entry_acks
        return is_taken

    def deliver_new(self, entries: list[EntryAcks], messages: int) -> None:
        """`deliver` for entries that it does not know, and whose messages are DELIVERED already."""
        self.outstanding += messages
        self._ever_delivered += messages
        self._entries.update(zip(map(_entry_id, entries), entries, strict=True))

    def _follow_the_broker(self, entry_acks: EntryAcks, unacked_bits: int) -> None:
        states = entry_acks.states
        for index in indexes_of(entry_acks.left_out & unacked_bits):
            states[index] = UNDELIVERED
        entry_acks.left_out &= ~unacked_bits
        for index in indexes_of(all_bits(len(states)) & ~unacked_bits):
            if ACKED < states[index] < IN_TRANSACTION:
                self.outstanding -= states[index] >= DELIVERED
                states[index] = ACKED
                entry_acks.left_out |= 1 << index

    def take_back(self, entry_acks: EntryAcks, index: int) -> None:
        """Count one copy less of a message, since that copy will not be handled."""
        state = entry_acks.states[index]
        if state & _MAX_STATE >= DELIVERED:
            entry_acks.states[index] = state - 1
            self.outstanding -= state == DELIVERED

    def take_back_all(self) -> list[EntryAcks]:
        """Stop waiting for the acks of all outstanding messages, and return their entries.

        Those that are in a transaction stay outstanding until it ends.
        """
        entries = [each for each in self._entries.values() if each.has_outstanding]
        for entry_acks in entries:
            entry_acks.states[:] = entry_acks.states.translate(_NO_COPY)
            self._evicted[entry_acks.entry_id] = entry_acks
        self._evicted = dict(list(self._evicted.items())[-_MAX_EVICTED_ENTRIES:])
        self.outstanding = sum(each.states.count(IN_TRANSACTION + UNDELIVERED) for each in entries)
        return entries

    # Messages in transactions.

    def mark(self, entry_acks: EntryAcks, indexes: list[int]) -> bool:
        """Mark messages as IN_TRANSACTION, unless one is so already or is not outstanding."""
        states = entry_acks.states
        if _replace_run(states, indexes, DELIVERED, DELIVERED + IN_TRANSACTION):
            return True
        if not all(DELIVERED <= states[index] < IN_TRANSACTION for index in indexes):
            return False
        for index in indexes:
            states[index] += IN_TRANSACTION
        return True

    def unmark(self, entry_acks: EntryAcks, bits: int) -> None:
        states, indexes = entry_acks.states, indexes_of(bits)
        if not _replace_run(states, indexes, DELIVERED + IN_TRANSACTION, DELIVERED):
            for index in indexes:
                self.outstanding -= states[index] == UNDELIVERED + IN_TRANSACTION
                states[index] &= _MAX_STATE

    def has_marked_after(self, entry_id: EntryId, index: int) -> bool:
        """Whether a later message than that one is in a transaction."""
        return any(
            not each.states[index if each.entry_id == entry_id else 0 :].isascii()  # all are < 128
            for each in self._entries.values()
            if each.entry_id >= entry_id
        )

    # Acks on their way.

    def queue(self, entry_acks: EntryAcks) -> None:
        if not self.unsent:
            self._unsent_round = self._round
        self.unsent[entry_acks] = None

    def end_round(self) -> int:
        """Start a new round, and return the number of the old one, for `has_confirmed`."""
        self._round += 1
        return self._round - 1

    def has_confirmed(self, ended_round: int) -> bool:
        """Whether no ack of that round or an earlier one is unsent or in flight."""
        oldest = min((request.round for request in self._in_flight.values()), default=math.inf)
        return oldest > ended_round and not (self.unsent and self._unsent_round <= ended_round)

    def take_unsent(self) -> Iterator[AckRequest]:
        """Divide the unsent acks into requests, which from then on count as in flight."""
        unsent = list(self.unsent)
        self.unsent.clear()
        groups = [[chunked] for chunked in filter(_other_chunks, unsent)]
        if groups:
            unsent = list(filterfalse(_other_chunks, unsent))
        for start in range(0, len(unsent), MAX_IDS_PER_COMMAND):
            groups.append(unsent[start : start + MAX_IDS_PER_COMMAND])
        for group in groups:
            request = AckRequest(group, self._unsent_round)
            self._in_flight[id(request)] = request
            yield request

    def confirm(self, request: AckRequest) -> None:
        self.receipts += next(iter(self._in_flight), None) == id(request)
        self._in_flight.pop(id(request), None)
        for entry_acks in request.entries:
            entry_id, states = entry_acks.entry_id, entry_acks.states
            acked = states.count(ACKED)
            if 0 < acked < len(states):
                if len(self._partial) < _MAX_PARTIAL_BATCHES:
                    self._partial[entry_id] = None
            elif self._partial or self._evicted:
                self._evicted.pop(entry_id, None)
                self._partial.pop(entry_id, None)
            if acked < len(states) or entry_acks in self.unsent:
                self.forget_if_settled(entry_acks)
            elif self._entries.get(entry_id) is entry_acks:  # the same, in fewer steps
                del self._entries[entry_id]

    def refuse(self, request: AckRequest) -> bool:
        """Count a refusal, and return whether that made it give up some of these acks.

        Each refusal ends the attachment, so acks that were sent for ever would block their segment.
        """
        for entry_acks in request.entries:
            entry_acks.refusals += 1
        given_up = [each for each in request.entries if each.refusals >= _MAX_REFUSALS]
        request.entries[:] = [each for each in request.entries if each.refusals < _MAX_REFUSALS]
        for entry_acks in given_up:
            self.unsent.pop(entry_acks, None)
            self.forget_if_settled(entry_acks)
        return bool(given_up)

    def forget_if_settled(self, entry_acks: EntryAcks) -> None:
        """Stop tracking an entry that has no outstanding message and no unsent ack."""
        is_settled = not (entry_acks.has_outstanding or entry_acks in self.unsent)
        if is_settled and self._entries.get(entry_acks.entry_id) is entry_acks:
            del self._entries[entry_acks.entry_id]

    def requeue_in_flight(self) -> None:
        """Make the acks in flight unsent again, since their attachment has ended."""
        for request in self._in_flight.values():
            oldest = min(request.round, self._unsent_round) if self.unsent else request.round
            self.unsent.update(dict.fromkeys(request.entries))
            self._unsent_round = oldest
        self._in_flight.clear()
        for entry_acks in list(self._entries.values()):
            self.forget_if_settled(entry_acks)

    def forget_deliveries(self) -> None:
        """Void the acks of all deliveries so far, since a seek brings their messages again."""
        # An ack of a message that is ACKED does nothing, so this voids those still to come too.
        for entry_acks in [*self._entries.values(), *self._evicted.values(), *self.unsent]:
            entry_acks.states[:] = bytes([ACKED]) * len(entry_acks.states)
        self.outstanding = 0
        self._evicted.clear()
        self.forget_partial()
        self.abandon()

    def abandon(self) -> None:
        """Give up every ack that is not confirmed. Outstanding messages stay so."""
        self.unsent.clear()
        self._in_flight.clear()
        self._entries = {
            entry_id: each for entry_id, each in self._entries.items() if each.has_outstanding
        }


def _replace_run(states: bytearray, indexes: list[int], old: int, new: int) -> bool:
    """Change the states in one step, if the messages are neighbours and all have the old one."""
    first, count = indexes[0], len(indexes)
    end = first + count
    if states.count(old, first, end) < count or indexes != list(range(first, end)):
        return False
    states[first:end] = bytes([new]) * count
    return True
