"""What a consumer waits for, and since when: its `stalled_for` and its `waiting_for`.

The status of its sessions and `process` know the ages of their own waits. All else happens without
a reading of the clock, and some of it on other threads, so it is sampled. Each look collects the
*blockers* of that moment. A blocker is as old as the first look that found it with its present
progress, so an age is short by up to one interval, and never too long.

    what waits                                          its progress
    the first message that is handed out and unacked    which message that is
    or else, messages that nobody asks for              how many were taken, or started
    an eviction                                         the application's acks and nacks
    a segment's unconfirmed acks                        their receipts
    a segment that a policy throttles                   its entries, and the application's acks
    a segment behind a frame that has partly arrived    the entries of its connection
    a segment that waits for a transaction to end       which transaction that is
    a held entry, or an open in the background          none
    a stream's or a reader's segments                   see their `blockers`

Only the first unacknowledged message counts. So an application that works through a large batch
in order is as old as its last ack, while a message that hangs becomes the first, and stays so.

There is a look at each `statistics()`, and one a second for as long as anything waits. Otherwise
the task sleeps until the status is woken, as it is by each entry that comes.
"""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import trio

from .._model.log import log
from .._net.connection import Connection
from .._session.status import EXPLAIN_AFTER_SECONDS, Wait
from .blockers import Blocker
from .releasable_segment import Phase
from .stream_assignment import StreamAssignment
from .subscribed_topic import EVICTED, SubscribedTopic
from .topic_consumer import TopicState

if TYPE_CHECKING:
    from .consumer import Consumer
    from .process import Processing

_INTERVAL_SECONDS = 1.0
_WARN_AFTER_SECONDS = 60.0
# How long after a reconnect a blocker may take to show again, and still be the same one.
_RETURN_SECONDS = 2.0

_APPLICATION = "the application"


class _Reader(Protocol):
    """The topic of a checkpoint consumer."""

    def blockers(self) -> Iterator[Blocker]: ...


class _Sighting(NamedTuple):
    """A blocker, with the first and the last time at which it was found."""

    blocker: Blocker
    topic: str | None
    since: float
    last_seen: float


class _Eviction(NamedTuple):
    """An eviction from which the application has not recovered."""

    what: str
    since: float
    progress: int
    last_seen: float


class _Finding(NamedTuple):
    """A wait, and whether the log has told of it already."""

    wait: Wait
    is_logged: bool


class Health:
    """Finds the waits of a consumer that its sessions' status does not show."""

    def __init__(self, consumer: "Consumer") -> None:
        self._consumer = consumer
        self._handed_out = consumer._shared.handed_out
        self._sightings: dict[tuple[str | None, Hashable], _Sighting] = {}
        self._eviction: _Eviction | None = None
        self._findings: list[_Finding] = []  # of the last look
        self._waits_of_the_application: list[Wait] = []  # those among them
        self._explanation: list[str | None] = []  # of the last look, once it is asked for
        self._has_warned = False
        self._scope = trio.CancelScope()

    def start(self) -> None:
        """Begin to watch. The consumer is opening, and may have no topic yet."""
        self._consumer._pool.start_soon(self._watch)

    def stop(self) -> None:
        """End its task. It may be repeated."""
        self._scope.cancel()
        self._handed_out.clear()

    def note_eviction(self, reason: str) -> None:
        """The consumer is about to give up what it holds."""
        self._look()
        now = trio.current_time()
        what, since = f"it was evicted, since {reason}", now
        if self._eviction:
            since = self._eviction.since
        if sighting := next(self._sightings_of_the_application(), None):
            since = min(since, sighting.since)
        if oldest := self._oldest_unacked():
            what += f"; {oldest[1].what}"
        self._eviction = _Eviction(what, since, self._handed_out.progress, now)
        self._handed_out.note_eviction()

    def waits(self) -> Iterator[Wait]:
        self._look()
        return (finding.wait for finding in self._findings)

    def explain(self) -> str | None:
        """The sentence for `waiting_for`, by the last look, which `waits` has just taken.

        It begins with the application's own wait, which is the likeliest cause of any other. The
        oldest wait follows, and then whatever else is held up in that one's topic.
        """
        if not self._explanation:
            self._explanation.append(self._explain())
        return self._explanation[0]

    def _explain(self) -> str | None:
        due = trio.current_time() - EXPLAIN_AFTER_SECONDS
        waits = [each.wait for each in self._findings if each.wait.since <= due]
        if not waits:
            return self._explain_topics(None)
        own = [wait for wait in self._waits_of_the_application if wait.since <= due]
        oldest = min(waits, key=_since)
        sentences = [
            self._sentence_of(wait) for wait in (min(own, key=_since, default=oldest), oldest)
        ]
        sentences.append(self._explain_topics(oldest.topic) or "")
        return "; ".join(filter(None, dict.fromkeys(sentences)))

    def _explain_topics(self, name: str | None) -> str | None:
        if self._consumer._is_paused:
            return "it is paused"
        topics = (topic for topic in self._consumer._topics if name in (None, topic.name))
        return next(filter(None, (topic.waiting_for for topic in topics)), None)

    def _sentence_of(self, wait: Wait) -> str:
        what = wait.what or "a message is unfinished"
        is_plain = wait.topic in (None, self._consumer._status.topic) or str(wait.topic) in what
        return what if is_plain else f"in {wait.topic}, {what}"

    # Looking.

    @trio.lowlevel.enable_ki_protection
    async def _watch(self) -> None:
        consumer = self._consumer
        with self._scope:
            while True:
                # Every wake is followed by a whole interval, so that traffic causes no more looks.
                self._look()
                while True:
                    await trio.sleep(_INTERVAL_SECONDS)
                    self._look()
                    self._warn_once()
                    if not (self._findings or self._sightings or self._has_messages_waiting()):
                        break
                await consumer._status.wait_for_change()

    def _look(self) -> None:
        now, earlier = trio.current_time(), self._sightings
        sightings = self._sightings = {}
        self._explanation.clear()
        processing = self._processing
        own = self._waits_of_the_application = list(processing.waits()) if processing else []
        findings = self._findings = [_Finding(wait, is_logged=False) for wait in own]
        has_demand = self._has_demand()
        for topic, blocker in self._blockers():
            if blocker.needs_demand and not has_demand:
                continue
            before = earlier.get((topic, blocker.subject))
            since = before.since if before and before.blocker.progress == blocker.progress else now
            sightings[topic, blocker.subject] = _Sighting(blocker, topic, since, now)
            wait = Wait(since, topic, blocker.what)
            if blocker.subject is _APPLICATION:
                own.append(wait := wait._replace(what=f"{blocker.what} for {now - since:,.0f} s"))
            findings.append(_Finding(wait, blocker.is_logged))
        self._remember([each for key, each in earlier.items() if key not in sightings], now)
        self._review_eviction(now)

    def _remember(self, vanished: list[_Sighting], now: float) -> None:
        """Keep the ages of the blockers that may only be hidden by a reconnect."""
        has_moved_on = self._is_asking() or any(self._sightings_of_the_application())
        for sighting in vanished:
            blocker, topic = sighting.blocker, sighting.topic
            if (
                not blocker.outlasts_a_reconnect
                or (blocker.needs_demand and not self._has_demand())
                or (blocker.subject is _APPLICATION and has_moved_on)
            ):
                continue
            if any(topic in (None, wait.topic) for wait in self._consumer._status.waits()):
                self._sightings[topic, blocker.subject] = sighting._replace(last_seen=now)
                if blocker.subject is not _APPLICATION:  # which may be waiting in a receive by now
                    wait = Wait(sighting.since, topic, blocker.what)
                    self._findings.append(_Finding(wait, is_logged=True))
            elif now - sighting.last_seen < _RETURN_SECONDS:
                self._sightings[topic, blocker.subject] = sighting

    def _review_eviction(self, now: float) -> None:
        """Carry an eviction's age on, until the application acks, or has rejoined and is idle."""
        if (eviction := self._eviction) is None:
            return
        if self._findings:
            eviction = eviction._replace(last_seen=now)
        is_idle = now - eviction.last_seen >= _RETURN_SECONDS
        if is_idle or eviction.progress != self._handed_out.progress or not self._has_demand():
            self._eviction = None
        else:
            self._eviction = eviction
            self._findings.insert(0, _Finding(Wait(eviction.since, None, eviction.what), True))

    def _warn_once(self) -> None:
        """Log a lasting stall, and then no other until the consumer has been free of them."""
        overdue = trio.current_time() - _WARN_AFTER_SECONDS
        waits = [wait for wait, is_logged in self._findings if not is_logged]
        oldest = min(waits, key=_since, default=None)
        is_stalled = oldest is not None and oldest.since <= overdue
        if oldest is not None and is_stalled and not self._has_warned:
            log.warning("%s is stalled: %s", self._consumer._status.name, self._sentence_of(oldest))
        self._has_warned = is_stalled

    # The application's part.

    @property
    def _processing(self) -> "Processing | None":
        return getattr(self._consumer, "_processing", None)  # a checkpoint consumer has none

    def _has_demand(self) -> bool:
        """Whether it is meant to hand out messages: it is not paused, stopped or closing."""
        return self._consumer._inbox.is_open

    def _is_asking(self) -> bool:
        return self._consumer._batches_waiting > 0

    def _has_messages_waiting(self) -> bool:
        processing = self._processing
        has_some = bool(self._consumer._inbox) or bool(processing and processing.messages())
        return has_some and self._has_demand()

    def _sightings_of_the_application(self) -> Iterator[_Sighting]:
        return (each for each in self._sightings.values() if each.blocker.subject is _APPLICATION)

    def _oldest_unacked(self) -> tuple[str, Blocker] | None:
        consumer, processing = self._consumer, self._processing
        if not self._handed_out:
            return None
        # The inbox comes first, so a message that a worker takes meanwhile is in one of the two.
        not_handed_out = [
            *consumer._inbox.waiting(),
            *(processing.messages() if processing else ()),
        ]
        if (oldest := self._handed_out.oldest(but=not_handed_out)) is None:
            return None
        state = "been in an open transaction" if oldest.is_in_transaction else "had no ack"
        what = f"{oldest.description} has {state}"
        return oldest.topic, Blocker(_APPLICATION, oldest.place, what)

    def _unasked(self) -> Blocker:
        inbox, processing = self._consumer._inbox, self._processing
        progress = inbox.taken, processing and processing.starts, next(iter(inbox.errors), None)
        what = "for `process` to start one" if processing else "with no receive"
        return Blocker(
            _APPLICATION,
            progress,
            f"messages have waited {what}",
            needs_demand=True,
            outlasts_a_reconnect=True,
        )

    # All blockers.

    def _blockers(self) -> Iterator[tuple[str | None, Blocker]]:
        """Each blocker with its topic, or with None if it concerns them all."""
        consumer, status = self._consumer, self._consumer._status
        if oldest := self._oldest_unacked():
            yield oldest
        elif self._has_messages_waiting() and not self._is_asking():
            yield None, self._unasked()
        if not status.has_opened and len(consumer._topics) <= 1:  # each of several has its own wait
            yield None, Blocker("opening", None, consumer._explain_opening(), is_logged=True)
        if any(topic.state is TopicState.EVICTED for topic in consumer._topics):
            progress = self._handed_out.progress
            yield None, Blocker("evicted", progress, EVICTED, needs_demand=True, is_logged=True)
        for topic in consumer._topics:
            if topic.status.is_closed:
                continue
            for segment_id, each in topic.segment_consumers.items():
                if held := each.held_at:
                    blocker = Blocker(("held", segment_id), held.position, str(held))
                    yield topic.name, blocker._replace(outlasts_a_reconnect=True, is_logged=True)
                elif (connection := each.connection) and connection.is_inside_a_frame:
                    yield topic.name, _behind_a_frame(segment_id, connection)
            if isinstance(topic, SubscribedTopic):
                blockers = self._blockers_of_a_subscription(topic)
            else:
                blockers = cast(_Reader, topic).blockers()
            for blocker in blockers:
                yield topic.name, blocker

    def _blockers_of_a_subscription(self, topic: SubscribedTopic) -> Iterator[Blocker]:
        progress = self._handed_out.progress
        for segment_id, subscribed in topic.segment_consumers.items():
            acks = subscribed.acks
            if not acks.all_confirmed:
                what = f"the acks of segment {segment_id} wait for their receipts"
                yield Blocker(("receipts", segment_id), acks.receipts, what)
            if reason := subscribed.transactions.explain():
                yield Blocker(("transaction", segment_id), reason, reason)
            if subscribed.is_delivering and (reason := subscribed.hidden.reason):
                yield Blocker(("hidden", segment_id), None, reason, needs_demand=True)
            if subscribed.phase is Phase.CLOSING:
                what = f"segment {segment_id} waits for the broker to answer its close"
                yield Blocker(("closing", segment_id), subscribed.consumer_id, what)
            if reason := subscribed.throttle_check.certain_reason:
                moved = subscribed.last_received, progress
                yield Blocker(("throttled", segment_id), moved, reason, needs_demand=True)
        if isinstance(topic.assignment, StreamAssignment):
            yield from topic.assignment.blockers()


def _behind_a_frame(segment_id: int, connection: Connection) -> Blocker:
    # If every connection ends before a large entry is through, no outage ever grows old.
    return Blocker(
        ("arriving", segment_id),
        connection.entries_received,
        f"segment {segment_id} waits for an entry that is still arriving from {connection.address}",
        needs_demand=True,
        outlasts_a_reconnect=True,
    )


def _since(wait: Wait) -> float:
    return wait.since
