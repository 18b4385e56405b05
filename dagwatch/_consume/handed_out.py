"""The messages that the application has and has not acknowledged, in the order of handing out.

Handing out a message records nothing, so that it stays one `popleft` on any thread. But the inbox
is a queue, and so messages leave it in the order in which they were decoded. Each delivery gets a
number as it is decoded, which with the index in its entry is a message's *place* in that order:

    delivery 7     delivery 8     delivery 9     delivery 10
    a a - a        x x x          a - -  |  i i  i i i i
                                         ^ the front of the inbox

    a  acknowledged      x  given back: withdrawn from the inbox, or nacked
    -  handed out        i  in the inbox

A delivery's `_Run` knows which of its messages were given back. Which are acknowledged it reads
from the entry's `EntryAcks`, so an ack costs nothing here either. A run keeps the keys, to name a
message that is overdue, and never a value. It is forgotten soon after the last of its messages is
acknowledged or given back.
"""

import itertools
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from .._model.entry_info import Extras
from .._model.message import Message
from .._model.message_id import MessageId
from .._protocol.entries import LONGEST_USUAL_KEY
from .acks import DELIVERED, IN_TRANSACTION, EntryAcks, indexes_of
from .inbox import Delivery, Inbox, place_of

if TYPE_CHECKING:
    from .ackable_delivery import AckableDelivery
    from .subscribed_segment import SubscribedSegment

# A delivery's number, and the index of a message in its entry.
Place: TypeAlias = tuple[int, int]
Keys: TypeAlias = Sequence[str | None] | Mapping[int, str | None]

FIRST_PLACE: Place = -1, 0
LAST_PLACE: Place = sys.maxsize, 0

_MAX_KEY_CHARACTERS = 60
# Settled runs are swept out whenever the runs have doubled, and grown by this many.
_SWEEP_SLACK = 8
# The application may never acknowledge what an eviction took from it, so that would pile up.
_MAX_EVICTED_RUNS = 10_000
_NONE: frozenset[int] = frozenset()


def describe(message_id: MessageId, key: str | None) -> str:
    """Words for a message in a sentence. A key is anybody's text, so it is cut and escaped."""
    if key is None:
        return f"message {message_id}"
    cut = "..." if len(key) > _MAX_KEY_CHARACTERS else ""
    return f"message {message_id} with the key {key[:_MAX_KEY_CHARACTERS]!r}{cut}"


def keys_to_keep(keys: list[str | None], extras: Mapping[int, Extras]) -> list[str | None]:
    """Keys are kept only to name a message, and outside the budget. A long one has `extras`."""
    if extras and max(map(len, filter(None, keys)), default=0) > LONGEST_USUAL_KEY:
        return [key and key[:LONGEST_USUAL_KEY] for key in keys]
    return keys


class Unacked(NamedTuple):
    """A message that the application has."""

    place: Place
    topic: str
    description: str
    is_in_transaction: bool


class Copies(NamedTuple):
    """Some of the messages of one delivery."""

    number: int
    segment: "SubscribedSegment"
    entry_acks: EntryAcks
    indexes: list[int]


class _Run:
    """The messages of one delivery. All before `start` are acknowledged or given back."""

    __slots__ = ("end", "entry_acks", "given_back", "keys", "source", "start")

    def __init__(self, delivery: "AckableDelivery", keys: Keys, start: int, end: int) -> None:
        self.source, self.entry_acks = delivery.source, delivery.entry_acks
        self.keys, self.start, self.end = keys, start, end
        self.given_back: set[int] | frozenset[int] = _NONE

    def settle(self) -> bool:
        """Move `start` to the first message that still needs an ack. Returns whether none does."""
        states, given_back = self.entry_acks.states, self.given_back
        if states.count(0) == len(states):  # a false state is ACKED
            return True
        index = self.start
        while index < self.end and (not states[index] or index in given_back):
            index += 1
        self.start = index
        return index >= self.end

    def shed_keys(self) -> None:
        """Keep only the keys that may still be named, once most of the batch is settled."""
        settled = self.entry_acks.states.count(0) + len(self.given_back)
        if 2 * settled > self.end and isinstance(self.keys, Sequence):
            self.keys = {index: self.keys[index] for index in self.unacked(self.end, _NONE)}

    def is_held(self, index: int) -> bool:
        """Whether that message is still to be acknowledged, and is in no transaction."""
        is_free = 0 < self.entry_acks.states[index] < IN_TRANSACTION
        return is_free and self.start <= index < self.end and index not in self.given_back

    def held_among(self, indexes: Iterable[int], but: Container[int]) -> list[int]:
        if type(indexes) is range and not (but or self.given_back):
            start, end = max(indexes.start, self.start), min(indexes.stop, self.end)
            if self.entry_acks.states.count(DELIVERED, start, end) == end - start:
                return list(range(start, end))
        return [index for index in sorted(indexes) if self.is_held(index) and index not in but]

    def unacked(self, end: int, but: Container[int]) -> Iterable[int]:
        """The indexes before `end` that still need an ack."""
        states, given_back = self.entry_acks.states, self.given_back
        indexes = range(self.start, min(end, self.end))
        return (n for n in indexes if states[n] and n not in given_back and n not in but)


class HandedOut:
    """Follows a queue or stream consumer's deliveries, in the order in which they were decoded."""

    def __init__(self, inbox: Inbox) -> None:
        # A sign that the application works. It rises with acks and nacks, though not with each.
        self.progress = 0
        self.has_transactions = False  # the consumer has been passed one; any thread may set it
        # Another consumer has acknowledged a message that is handed out here, whose run forgets it.
        self.has_lost_copies = False
        self._inbox = inbox
        self._numbers = itertools.count()
        self._runs: OrderedDict[int, _Run] = OrderedDict()
        # Those from before an eviction. Nothing waits for their acks, which are still sent.
        self._evicted: OrderedDict[int, _Run] = OrderedDict()
        self._sweep_at = _SWEEP_SLACK

    # What the consumer tells it.

    def note_delivery(self, delivery: "AckableDelivery", keys: Sequence[str | None]) -> None:
        """The messages of this entry that are not acknowledged are about to enter the inbox."""
        self._add(delivery, _Run(delivery, keys, 0, len(keys)))

    def note_deliveries(
        self, deliveries: "list[AckableDelivery]", counts: list[int], keys: list[str | None]
    ) -> None:
        """`note_delivery` for each of several entries, whose keys are all in a row."""
        self._sweep_if_due()
        runs, numbers, start = self._runs, self._numbers, 0
        for delivery, count in zip(deliveries, counts, strict=True):
            number = delivery.number = next(numbers)
            runs[number] = _Run(delivery, keys[start : start + count], 0, count)
            start += count

    def note_missing(self, delivery: "AckableDelivery", *, is_repeat: bool) -> None:
        """This delivery has no copies of messages that are in a transaction, or were left out.

        They may need an ack again later, and a delivery of their own then brings them. A copy from
        an earlier delivery counts no more either, once the broker has left its message out.
        """
        entry_acks = delivery.entry_acks
        if marked := [n for n, state in enumerate(entry_acks.states) if state >= IN_TRANSACTION]:
            self._give_back(delivery.number, marked)
        if left_out := indexes_of(entry_acks.left_out):
            runs = [*self._evicted.items(), *self._runs.items()] if is_repeat else []
            earlier = [number for number, run in runs if run.entry_acks is entry_acks]
            for number in {delivery.number, *earlier}:
                self._give_back(number, left_out)

    def note_redelivery(self, message: Message) -> None:
        """This nacked message, which has a delivery of its own, is about to enter the inbox."""
        delivery, index = cast("AckableDelivery", message._info), message._index
        self._add(delivery, _Run(delivery, {index: message.key}, index, index + 1))

    def note_take_back(self, message: Message) -> None:
        """This copy of a message will not be handled."""
        number, index = place_of(message)
        self._give_back(number, [index])

    def give_back(self, copies: Copies) -> list[int]:
        """These copies will not be handled. Returns those that were still outstanding."""
        run = self._runs.get(copies.number)
        indexes = [index for index in copies.indexes if run and run.is_held(index)]
        self._give_back(copies.number, copies.indexes)
        return indexes

    def _give_back(self, number: int, indexes: list[int]) -> None:
        runs = self._runs if number in self._runs else self._evicted
        if (run := runs.get(number)) is None or indexes[-1] < run.start:
            return
        if isinstance(run.given_back, frozenset):
            run.given_back = set()
        run.given_back.update(indexes)
        if run.settle():
            del runs[number]

    def note_put_back(self, messages: list[Message]) -> None:
        """These messages are about to go to the front of the inbox, in this order.

        They and all that is behind them get new places, as though they were decoded just now.
        """
        if messages and not self._inbox.held_back:  # which all get new places at their release
            self.renumber([*messages, *self._inbox.ready.copy()])

    def renumber(self, queued: list[Message]) -> None:
        """Give messages new places, after all others."""
        # Neighbours in one entry have the same distance between their position and their index.
        for _, pairs in itertools.groupby(enumerate(queued), _entry_and_offset):
            group = [message for _, message in pairs]
            delivery = copy(cast("AckableDelivery", group[0]._info))
            keys, first = {message._index: message.key for message in group}, group[0]._index
            self._add(delivery, _Run(delivery, keys, first, first + len(group)))
            for message in group:
                self.note_take_back(message)
                message._info = delivery

    def note_nack(self, message: Message) -> None:
        self.progress += 1
        self.note_take_back(message)

    def note_eviction(self) -> None:
        """Nothing waits any longer for the acks of what has been decoded so far."""
        self._evicted.update(self._runs)
        self._runs.clear()
        self._evicted = _unsettled(self._evicted)
        while len(self._evicted) > _MAX_EVICTED_RUNS:
            self._evicted.popitem(last=False)

    def clear(self) -> None:
        self._runs.clear()
        self._evicted.clear()

    def new_number(self) -> int:
        """A number above that of every delivery so far, and below that of every later one."""
        return next(self._numbers)

    def _add(self, delivery: Delivery, run: _Run) -> None:
        self._sweep_if_due()
        number = delivery.number = next(self._numbers)
        self._runs[number] = run

    def _sweep_if_due(self) -> None:
        if len(self._runs) >= self._sweep_at:
            self._runs = _unsettled(self._runs)
            self._sweep_at = 2 * len(self._runs) + _SWEEP_SLACK

    # What it knows.

    def __bool__(self) -> bool:
        """Whether any decoded message may need an ack."""
        return bool(self._runs)

    def oldest(self, but: Collection[Message]) -> Unacked | None:
        """The first message that is decoded and needs an ack, apart from those in `but`.

        It forgets the messages of topics that have stopped, whose acks can no longer be sent.
        """
        skipped, forgotten, oldest = _indexes_by_number(but), [], None
        for number, run in self._runs.items():
            if run.settle() or run.source.status.is_closed:
                forgotten.append(number)
                continue
            index = next(iter(run.unacked(run.end, skipped.get(number, _NONE))), None)
            if index is not None:
                message_id = MessageId(run.source.segment.id, *run.entry_acks.entry_id, index)
                description = describe(message_id, run.keys[index])
                is_marked = run.entry_acks.states[index] >= IN_TRANSACTION
                topic = run.source.status.topic or ""
                oldest = Unacked((number, index), topic, description, is_marked)
                break
        for number in forgotten:
            del self._runs[number]
        return oldest

    def holds(self, number: int, indexes: list[int]) -> bool:
        """Whether none of these copies has been given back, or taken by an eviction."""
        run = self._runs.get(number)
        if run is None or (run.start and min(indexes) < run.start):
            return False
        return not run.given_back or run.given_back.isdisjoint(indexes)

    def is_held(self, message: Message) -> bool:
        """Whether this copy is still to be acknowledged, and is in no transaction."""
        run = self._runs.get(message._info.number)  # type: ignore[attr-defined]
        return run is not None and run.is_held(message._index)

    def held_among(self, wanted: Mapping[int, Iterable[int]]) -> list[Copies]:
        """Those of these indexes, by delivery, that the application has and no transaction."""
        return self._held(sorted(wanted.items()), _indexes_by_number(self._inbox.waiting()))

    def held_between(self, first: Place, last: Place) -> list[Copies]:
        """All that the application has and no transaction, from one place through another."""
        return self._held(self._between(first, last), _indexes_by_number(self._inbox.waiting()))

    def covered_between(self, first: Place, last: Place) -> list[Copies]:
        """What an `ack_through` at `last` covers, from `first` on."""
        return self._held(self._between(first, last), self._put_back_before(last))

    def _between(self, first: Place, last: Place) -> Iterator[tuple[int, range]]:
        numbers: Iterable[int] = range(first[0], last[0] + 1)
        if last[0] - first[0] > len(self._runs):
            so_far = itertools.takewhile(last[0].__ge__, itertools.chain(self._evicted, self._runs))
            numbers = filter(first[0].__le__, so_far)
        for number in numbers:
            if run := self._runs.get(number) or self._evicted.get(number):
                start = first[1] if number == first[0] else run.start
                yield number, range(start, last[1] + 1 if number == last[0] else run.end)

    def _held(
        self, wanted: Iterable[tuple[int, Iterable[int]]], but: Mapping[int, Container[int]]
    ) -> list[Copies]:
        held = []
        for number, candidates in wanted:
            run = self._runs.get(number) or self._evicted.get(number)
            if run and (indexes := run.held_among(candidates, but.get(number, _NONE))):
                held.append(Copies(number, run.source, run.entry_acks, indexes))
        return held

    # Plain acks through a message.

    def acknowledge_through(self, message: Message) -> None:
        """Acknowledge a message, and each one that was handed out before it."""
        delivery: AckableDelivery = message._info  # type: ignore[assignment]  # a cast costs a call
        number, index, runs = delivery.number, message._index, self._runs
        run = runs.get(number)
        if self.has_transactions:  # whose messages must stay in their runs, in case they abort
            for copies in self.covered_between(FIRST_PLACE, (number, index)):
                copies.segment.acknowledge_all(copies.entry_acks, copies.indexes)
            self._forget_settled()
        elif run is None or run.start != index or self._evicted or next(iter(runs)) != number:
            self._acknowledge_up_to((number, index))
        elif index + 1 < run.end:  # nothing is before it, as when this is called for each message
            run.start = index + 1
        else:
            del runs[number]
        delivery.source.acknowledge(delivery.entry_acks, index)

    def _forget_settled(self) -> None:
        while self._runs and next(iter(self._runs.values())).settle():
            self._runs.popitem(last=False)

    def _acknowledge_up_to(self, place: Place) -> None:
        last_number, last_index = place
        put_back = self._put_back_before(place)
        # The acks are made afterwards, since one can emit an event, and `on_event` may do anything.
        acks: list[tuple[_Run, list[int]]] = []
        for runs in self._evicted, self._runs:
            finished = []
            for number, run in runs.items():
                if number > last_number:
                    break
                end = last_index + 1 if number == last_number else run.end
                skipped = put_back.get(number, _NONE)
                if indexes := list(run.unacked(end, skipped)):
                    acks.append((run, indexes))
                if not skipped:
                    run.start = max(run.start, end)
                    if run.start >= run.end:
                        finished.append(number)
            for number in finished:
                del runs[number]
        for run, indexes in acks:
            run.source.acknowledge_all(run.entry_acks, indexes)

    def _put_back_before(self, place: Place) -> Mapping[int, Container[int]]:
        """What is in the inbox although it comes before `place`, and so must not be covered.

        That is so if the message at `place` has itself been put back there by `process`, or if an
        abort has returned earlier ones. An ack of one of those is meant for all that are returned.
        """
        if held_back := self._inbox.held_back:
            waiting = _indexes_by_number(held_back)
            return {} if place[1] in waiting.get(place[0], _NONE) else waiting
        try:
            first = self._inbox.ready[0]
        except IndexError:
            return {}
        return _indexes_by_number(self._inbox.ready.copy()) if place_of(first) < place else {}


def _entry_and_offset(pair: tuple[int, Message]) -> tuple[object, int]:
    position, message = pair
    return message._info, position - message._index


def _unsettled(runs: OrderedDict[int, _Run]) -> OrderedDict[int, _Run]:
    left = OrderedDict([(number, run) for number, run in runs.items() if not run.settle()])
    for run in left.values():
        run.shed_keys()
    return left


def _indexes_by_number(messages: Iterable[Message]) -> Mapping[int, Container[int]]:
    indexes: defaultdict[int, set[int]] = defaultdict(set)
    for delivery, run in itertools.groupby(messages, attrgetter("_info")):
        indexes[delivery.number].update(map(attrgetter("_index"), run))
    return indexes
