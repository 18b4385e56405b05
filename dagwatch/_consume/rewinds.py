"""Keeps a stream in key order when an operator's seek rewinds it into a drained segment.

A seek moves the subscription's cursor on every segment and closes their consumers, just as an
unload would. The controller takes no notice: it never assigns a drained parent again. So each time
a member attaches to a segment, it finds out for itself whether the parents are still drained:

- It attaches to a parent for a moment, and asks for the backlog there. If the parent is empty,
  or this member's acks of it may have followed a seek, its own parents are checked in turn.
- If there is a backlog, it reads that parent as though it were assigned.
- Meanwhile the child hands out nothing, unless its first entry shows that the cursor is past the
  child's beginning.

That is safe with several members. The broker lets one at a time hold the parent, and each starts
its own segments only once it has found the parent drained.

So an ancestor that a segment waits for goes one of these ways:

    awaited --> checked --+--> drained: it is no longer awaited
                          +--> empty: its own parents are awaited in its place
                          +--> rewound: it is read, and awaited until its end

An ancestor that this member holds anyway needs no check. The child's messages and acks are held
back meanwhile by its `SeekGuard`.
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
from .._session.reconnect import GracePeriod, Verdict
from .._session.status import State, Status
from .._topic.dag_watch import DagWatch
from .._topic.readers import get_last_message_id, has_backlog
from .._topic.segment import SegmentSession
from .options import SubscriptionOptions
from .seek_guard import SEEK_SECONDS, SLOW_SEEK_SECONDS
from .subscribed_segment import SubscribedSegment
from .subscription_type import EXCLUSIVE

# A parent whose storage is lost for good must not stop its children for good.
_CHECK_TIMEOUT_SECONDS = 60.0
# An operator's peek or skip is a Shared consumer for a few round trips, and classic clients stay.
_SHARED_FOR_GOOD_SECONDS = 1.0


class Rewinds:
    """One member's checks of its segments' ancestors. `on_change` hears when `rewound` changes."""

    def __init__(
        self,
        watch: DagWatch,
        options: SubscriptionOptions,
        segment_consumers: Mapping[int, SubscribedSegment],
        on_change: Callable[[], None],
    ) -> None:
        # The parents that have a backlog, which this member is to read.
        self.rewound: set[int] = set()
        self._watch, self._options, self._segment_consumers = watch, options, segment_consumers
        self._on_change = on_change
        # For each segment that this member holds, the ancestors not yet known to be drained.
        self._awaited: dict[int, set[int]] = {}
        self._checks: dict[int, _DrainCheck] = {}
        # They run after a broker's close. No check begins during the first, so that a seek has
        # time to reach the parents. The second checks again, for a seek that took longer.
        self._seek_timer, self._slow_seek_timer = Timer(), Timer()

    def note_close(self) -> None:
        """A broker has closed one of this member's segments, perhaps for a seek."""
        timers = self._watch.pool.timers
        self.stop()
        self._seek_timer = timers.call_later(SEEK_SECONDS, self.review)
        self._slow_seek_timer = timers.call_later(SLOW_SEEK_SECONDS, self._check_again)

    def note_attachment(self, subscribed: SubscribedSegment) -> None:
        """Hold back a segment's messages until its parents are known to be drained."""
        if parents := self._parents_of(subscribed.segment.id):
            self._awaited[subscribed.segment.id] = parents
            subscribed.seek_guard.holds_messages = True
            self.review()

    def review(self) -> None:
        """Act on what is known now. It is called whenever a segment consumer has changed."""
        if not (self._awaited or self._checks or self.rewound):
            return
        segment_consumers = self._segment_consumers
        for segment_id in sorted(self._awaited):  # parents first
            if (
                segment_id not in segment_consumers
                or segment_consumers[segment_id].subscription_type is None
            ):
                del self._awaited[segment_id]
        for segment_id in sorted(self._all_awaited(), reverse=True):
            ancestor = segment_consumers.get(segment_id)
            # An end that was seen before a close may be about to be undone by the same seek.
            if ancestor is None or (ancestor.is_drained and not self._seek_timer.pending):
                inherited = self._awaited.get(segment_id) or self._hidden_by(segment_id)
                self._note_drained(segment_id, inherited)
        for segment_id in [child for child, awaited in self._awaited.items() if not awaited]:
            del self._awaited[segment_id]
            segment_consumers[segment_id].seek_guard.note_drained_parents()
        awaited = self._all_awaited()
        if not self.rewound <= awaited:
            self.rewound &= awaited
            self._on_change()
        # A parent that this member holds will show its end, or its messages, by itself.
        self._run_checks(
            {n for n in awaited - self.rewound if segment_consumers[n].subscription_type is None}
        )

    def explain(self) -> str | None:
        """Why a segment is held back, for `waiting_for`."""
        for segment_id, awaited in self._awaited.items():
            if awaited and self._segment_consumers[segment_id].seek_guard.holds_messages:
                parent = min(awaited)
                check = self._checks.get(parent)
                if parent in self.rewound:
                    return f"segment {segment_id} waits for its parent {parent}, which was rewound"
                if check is not None and check.last_error is not None:
                    return (
                        f"segment {segment_id} waits for its parent {parent}, which may have been "
                        f"rewound and is with another consumer or not available: {check.last_error}"
                    )
        return None

    def stop(self) -> None:
        self._seek_timer.cancel()
        self._slow_seek_timer.cancel()
        self._run_checks(set())

    def _parents_of(self, segment_id: int) -> set[int]:
        assert self._watch.layout is not None
        segment = self._watch.layout.segments.get(segment_id)
        return set(segment.parents) & self._segment_consumers.keys() if segment else set()

    def _hidden_by(self, segment_id: int) -> set[int]:
        """Its parents, if it may be drained only by this member's acks from before a seek."""
        subscribed = self._segment_consumers.get(segment_id)
        may_hide = subscribed is not None and subscribed.seek_guard.may_hide_a_seek
        return self._parents_of(segment_id) if may_hide else set()

    def _all_awaited(self) -> set[int]:
        return set[int]().union(*self._awaited.values())

    def _note_drained(self, segment_id: int, still_awaited: set[int]) -> None:
        """That ancestor is drained, so those who waited for it now wait for what it waits for."""
        for awaited in self._awaited.values():
            if segment_id in awaited:
                awaited.remove(segment_id)
                awaited |= still_awaited

    def _run_checks(self, segment_ids: set[int]) -> None:
        """Have checks running on these segments, and on no others."""
        for segment_id in sorted(self._checks.keys() - segment_ids):
            self._checks.pop(segment_id).stop()
        if not self._seek_timer.pending:
            for segment_id in sorted(segment_ids - self._checks.keys()):
                self._checks[segment_id] = _DrainCheck(
                    self._watch,
                    self._segment_consumers[segment_id].segment,
                    self._options,
                    on_result=partial(self._on_result, segment_id),
                    on_unavailable=partial(self._on_unavailable, segment_id),
                )
                self._checks[segment_id].start()

    def _check_again(self) -> None:
        for segment_id, subscribed in self._segment_consumers.items():
            if subscribed.is_delivering and (parents := self._parents_of(segment_id)):
                self._awaited.setdefault(segment_id, parents)
        self.review()

    def _on_unavailable(self, segment_id: int, is_overdue: bool) -> None:
        for child, awaited in list(self._awaited.items()):
            if segment_id in awaited and not awaited & self.rewound:
                self._segment_consumers[child].seek_guard.note_unavailable_parent(
                    is_overdue=is_overdue
                )

    def _on_result(self, segment_id: int, is_rewound: bool, is_empty: bool) -> None:
        self._checks.pop(segment_id).stop()
        if is_rewound:
            log.warning(
                "the subscription %r was rewound into the drained segment %d of %s, "
                "which is read again",
                self._options.subscription,
                segment_id,
                self._watch.status.topic,
            )
            self.rewound.add(segment_id)
            self._segment_consumers[segment_id].was_drained = True
            for child, awaited in self._awaited.items():
                if segment_id in awaited:
                    self._segment_consumers[child].seek_guard.note_rewind()
            self._on_change()
        else:
            self._note_drained(
                segment_id,
                self._parents_of(segment_id) if is_empty else self._hidden_by(segment_id),
            )
        self.review()


class _DrainCheck(SegmentSession):
    """Attaches to a sealed segment to find out whether the subscription has a backlog there.

    It calls `on_result(is_rewound, is_empty)` once it knows. Until then it retries, and calls
    `on_unavailable(is_overdue)` at each failure but that of another consumer being in the way.
    """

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
        self.last_error: DagwatchError | None = None
        self._options, self._on_result, self._on_unavailable = options, on_result, on_unavailable
        self._consumer_id = 0
        self._refused_since: float | None = None
        self._of_another_type = GracePeriod()

    def attach(self, connection: Connection) -> None:
        self._consumer_id = self.pool.new_id()
        self.run_in_attempt(partial(self._ask_for_backlog, connection))

    def detach(self, connection: Connection) -> None:
        connection.stop_listening(self._consumer_id)
        self.send_close(connection, schema.CloseConsumer(consumer_id=self._consumer_id))

    def classify(self, error: DagwatchError) -> Verdict:
        # Members may share a rewound segment, but they hold a rewound partition Exclusive.
        is_with_classic_clients = (
            is_of_another_type(error)
            and self.segment._is_partition
            and self._of_another_type.has_lasted(_SHARED_FOR_GOOD_SECONDS)
        )
        if (is_forbidden(error) and not error.retryable) or is_with_classic_clients:
            log.info("%s is taken to be drained, since it cannot be checked: %s", self.about, error)
            self._on_result(False, False)
            return Verdict.FINISHED
        self.last_error = error
        if is_held_by_another(error):
            self._refused_since = None
            return Verdict.WAIT
        now = trio.current_time()
        if self._refused_since is None or isinstance(error, ConnectError):
            self._refused_since = now
        self._on_unavailable(now - self._refused_since >= _CHECK_TIMEOUT_SECONDS)
        # A limit on consumers may be filled by the very member that reads the parent again.
        return Verdict.WAIT if is_forbidden(error) else super().classify(error)

    async def _ask_for_backlog(self, connection: Connection) -> None:
        self.listen(connection, self._consumer_id)
        # If the cursor has expired, the new one must start at the end, or all would come again.
        command = EXCLUSIVE.subscribe(
            self, self._consumer_id, self._options, InitialPosition.LATEST
        )
        await connection.call(command, self.about, schema.Success)
        if await has_backlog(self, connection, self._consumer_id):
            self._on_result(True, False)
        else:
            # This is safe only because the segment is sealed. On an active one, the question can
            # freeze the answer that others get.
            mark = (await get_last_message_id(self, connection, self._consumer_id)).mark
            self._on_result(False, mark[1] < 0)
