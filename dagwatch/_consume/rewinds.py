"""Keeps a stream in key order when an operator's seek rewinds it into a drained segment.

A seek moves the subscription's cursor on every segment and closes their consumers, just as an
unload would. The controller takes no notice: it never assigns a drained parent again. So each time
a member attaches to a segment, it finds out for itself whether the parents are still drained:

- It attaches to a parent for a moment, and asks for the backlog there. If the parent is empty,
  its own parents are checked in turn.
- If there is a backlog, it reads that parent as though it were assigned.
- Meanwhile the child hands out nothing, unless its first entry shows that the cursor is past the
  child's beginning.

That is safe with several members. The broker lets one at a time hold the parent, and each starts
its own segments only once it has found the parent drained.
"""

from collections.abc import Callable, Mapping
from functools import partial

import trio

from .._model.errors import ConnectError, DagwatchError
from .._model.layout import Segment
from .._model.log import log
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import InitialPosition
from .._protocol.refusals import is_forbidden, is_held_by_another, is_of_another_type
from .._session.session import Verdict
from .._session.status import State, Status
from .._topic.dag_watch import DagWatch
from .._topic.readers import get_last_message_id, has_backlog
from .._topic.segment import SegmentSession
from .options import SubscriptionOptions
from .seek_guard import SEEK_SECONDS, SLOW_SEEK_SECONDS
from .subscribed_segment import SubscribedSegment
from .subscription_type import EXCLUSIVE

# A parent whose storage is lost for good must not stop its children for good.
_PATIENCE_SECONDS = 60.0


class Rewinds:
    def __init__(
        self,
        watch: DagWatch,
        options: SubscriptionOptions,
        feeds: Mapping[int, SubscribedSegment],
        on_change: Callable[[], None],
    ) -> None:
        # The parents that have a backlog, which this member is to read.
        self.rewound: set[int] = set()
        self._watch, self._options, self._feeds = watch, options, feeds
        self._on_change = on_change
        # For each segment that this member holds, the ancestors not yet known to be drained.
        self._awaited: dict[int, set[int]] = {}
        self._checks: dict[int, _DrainCheck] = {}
        self._seek_timer, self._slow_seek_timer = Timer(), Timer()

    def note_close(self) -> None:
        """A broker has closed one of this member's segments, perhaps for a seek."""
        timers = self._watch.pool.timers
        self.stop()
        self._seek_timer = timers.call_later(SEEK_SECONDS, self.review)
        self._slow_seek_timer = timers.call_later(SLOW_SEEK_SECONDS, self._check_again)

    def note_attachment(self, feed: SubscribedSegment) -> None:
        if parents := self._parents_of(feed.segment.id):
            self._awaited[feed.segment.id] = parents
            feed.seek_guard.holds_messages = True
            self.review()

    def review(self) -> None:
        """Act on what is known now. It is called whenever a feed or the layout has changed."""
        if not (self._awaited or self._checks or self.rewound):
            return
        feeds = self._feeds
        for number in sorted(self._awaited):  # parents first
            if number not in feeds or feeds[number].claim is None:
                del self._awaited[number]
        for number in sorted(self._all_awaited(), reverse=True):
            # An end that was seen before a close may be about to be undone by the same seek.
            if number not in feeds or (feeds[number].is_drained and not self._seek_timer.pending):
                self._pass(number, self._awaited.get(number, set()))
        for number in [number for number, awaited in self._awaited.items() if not awaited]:
            del self._awaited[number]
            feeds[number].seek_guard.note_drained_parents()
        awaited = self._all_awaited()
        if not self.rewound <= awaited:
            self.rewound &= awaited
            self._on_change()
        # A parent that this member holds will show its end, or its messages, by itself.
        self._check({number for number in awaited - self.rewound if feeds[number].claim is None})

    def explain(self) -> str | None:
        for number, awaited in self._awaited.items():
            if awaited and self._feeds[number].seek_guard.holds_messages:
                parent = min(awaited)
                check = self._checks.get(parent)
                if parent in self.rewound:
                    return f"segment {number} waits for its parent {parent}, which was rewound"
                if check is not None and check.obstacle is not None:
                    return (
                        f"segment {number} waits for its parent {parent}, which may have been "
                        f"rewound and is with another consumer or not available: {check.obstacle}"
                    )
        return None

    def stop(self) -> None:
        self._seek_timer.cancel()
        self._slow_seek_timer.cancel()
        self._check(set())

    def _parents_of(self, number: int) -> set[int]:
        assert self._watch.layout is not None
        segment = self._watch.layout.segments.get(number)
        return set(segment.parents) & self._feeds.keys() if segment else set()

    def _all_awaited(self) -> set[int]:
        return set[int]().union(*self._awaited.values())

    def _pass(self, number: int, still_awaited: set[int]) -> None:
        """That ancestor is drained, so those who waited for it now wait for what it waits for."""
        for awaited in self._awaited.values():
            if number in awaited:
                awaited.remove(number)
                awaited |= still_awaited

    def _check(self, numbers: set[int]) -> None:
        for number in sorted(self._checks.keys() - numbers):
            self._checks.pop(number).stop()
        if not self._seek_timer.pending:
            for number in sorted(numbers - self._checks.keys()):
                self._checks[number] = _DrainCheck(
                    self._watch,
                    self._feeds[number].segment,
                    self._options,
                    on_result=partial(self._on_result, number),
                    on_unavailable=partial(self._on_unavailable, number),
                )
                self._checks[number].start()

    def _check_again(self) -> None:
        for number, feed in self._feeds.items():
            if feed.is_delivering and (parents := self._parents_of(number)):
                self._awaited.setdefault(number, parents)
        self.review()

    def _on_unavailable(self, number: int, is_overdue: bool) -> None:
        for child, awaited in list(self._awaited.items()):
            if number in awaited and not awaited & self.rewound:
                self._feeds[child].seek_guard.note_unavailable_parent(is_overdue=is_overdue)

    def _on_result(self, number: int, is_rewound: bool, is_empty: bool) -> None:
        self._checks.pop(number).stop()
        if is_rewound:
            log.warning(
                "the subscription %r was rewound into the drained segment %d of %s, "
                "which is read again",
                self._options.subscription,
                number,
                self._watch.status.topic,
            )
            self.rewound.add(number)
            self._feeds[number].was_drained = True
            for child, awaited in self._awaited.items():
                if number in awaited:
                    self._feeds[child].seek_guard.note_rewind()
            self._on_change()
        else:
            self._pass(number, self._parents_of(number) if is_empty else set())
        self.review()


class _DrainCheck(SegmentSession):
    """Finds out whether a sealed segment has a backlog, or else whether it is empty."""

    def __init__(
        self,
        watch: DagWatch,
        segment: Segment,
        options: SubscriptionOptions,
        on_result: Callable[[bool, bool], None],
        on_unavailable: Callable[[bool], None],
    ) -> None:
        super().__init__(watch, segment)
        # Its trouble is no outage of the consumer, whose own segments may be in good order.
        self.status = Status("check", watch.status.topic, None, watch.status.fail)
        self.status.fails_fast = False
        self.status.advance(State.OPEN)
        self.obstacle: DagwatchError | None = None
        self._options, self._on_result, self._on_unavailable = options, on_result, on_unavailable
        self._consumer_id = 0
        self._refused_since: float | None = None

    def attach(self, connection: Connection) -> None:
        self._consumer_id = self.pool.new_id()
        self.run_in_attempt(partial(self._look, connection))

    def detach(self, connection: Connection) -> None:
        connection.stop_listening(self._consumer_id)
        self.send_close(connection, schema.CloseConsumer(consumer_id=self._consumer_id))

    def classify(self, error: DagwatchError) -> Verdict:
        # Members may share a rewound segment, but they hold a rewound partition Exclusive.
        is_with_classic_clients = is_of_another_type(error) and self.segment._is_partition
        if (is_forbidden(error) and not error.retryable) or is_with_classic_clients:
            log.info("%s is taken to be drained, since it cannot be checked: %s", self.about, error)
            self._on_result(False, False)
            return Verdict.FINISHED
        self.obstacle = error
        if is_held_by_another(error):
            self._refused_since = None
            return Verdict.WAIT
        now = trio.current_time()
        if self._refused_since is None or isinstance(error, ConnectError):
            self._refused_since = now
        self._on_unavailable(now - self._refused_since >= _PATIENCE_SECONDS)
        # A limit on consumers may be filled by the very member that reads the parent again.
        return Verdict.WAIT if is_forbidden(error) else super().classify(error)

    async def _look(self, connection: Connection) -> None:
        self.listen(connection, self._consumer_id)
        # At the end, since a cursor that has expired must not bring the segment again.
        command = EXCLUSIVE.subscribe(
            self, self._consumer_id, self._options, InitialPosition.LATEST
        )
        await connection.call(command, self.about, schema.Success)
        if await has_backlog(self, connection, self._consumer_id):
            self._on_result(True, False)
        else:
            # Asked only here: on an active segment, it can freeze the answer that others get.
            mark = (await get_last_message_id(self, connection, self._consumer_id)).mark
            self._on_result(False, mark[1] < 0)
