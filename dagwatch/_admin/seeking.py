"""`Admin.seek`, which moves a subscription.

A scalable topic has a route that moves a subscription on all its segments. It skips each one that
was sealed by the time asked for, and searches the others. On Pulsar 5.0.1 that search has two
faults, both in a sealed segment that a broker has loaded anew, as after a restart:

- If the segment is empty, the search crashes and leaves the subscription fenced there. No consumer
  can attach until the next unload, so a stream stops.
- If it has one ledger, a search for a time within it fails.

Nothing shows whether a segment was loaded anew. So where there is an empty one, or once a search
has failed, the segments are moved one by one, through routes that only a superuser may call. The
command can have the brokers do that for any role that may consume (`_cursors/seek.py`).
"""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import trio

from .._model.arguments import require_bool
from .._model.errors import AdminError, AuthError, BrokerError, DagwatchError, TopicNotFoundError
from .._model.layout import Segment
from .._model.names import TopicName, parse_subscription
from .._model.times import time_from_ms, time_to_ms
from .._protocol.layouts import decode_rest_layout
from .._protocol.refusals import can_pass
from .requests import CLASSIC, SCALABLE, read_json
from .stalls import enumerate_briefly
from .stats import TopicStats
from .subscriptions import SubscriptionCalls, quote_subscription

_ATTEMPTS, _PAUSE_SECONDS = 3, 0.5
# The route for skipping everything closes no consumer, so they would still hand out what they have
# prefetched. A seek to a time in the far future has the same result, and closes them.
_NAMED_TIMES = {"earliest": 0, "latest": 2**62}
MOVED_IN_PART = "The subscription may have moved in part; repeat the seek."

# Moves the subscription in one segment to a time, or with None to the end.
SegmentMover: TypeAlias = Callable[[Segment, int | None], Awaitable[None]]


class _Seek(NamedTuple):
    topic: TopicName
    subscription: str
    time_ms: int

    def __str__(self) -> str:
        return f"a seek of {self.subscription!r} in {self.topic.path}"


class _Segments(NamedTuple):
    """The segments in which a subscription may have a position, by what a seek has to do there."""

    # Sealed by the time asked for, and not known to be without a backlog.
    past: list[Segment]
    # Sealed later, and with nothing to move over.
    empty: list[Segment]
    # The active ones come last, because a consumer that is closed there looks at their parents.
    to_search: list[Segment]
    sealed_ms: dict[int, int]


class SeekCalls(SubscriptionCalls):
    """The part of `Admin` that moves subscriptions."""

    async def seek(
        self,
        topic: str,
        subscription: str,
        to: Literal["earliest", "latest"] | datetime,
        *,
        force: bool = False,
    ) -> None:
        """Move a subscription of a scalable or a classic topic, back or forward.

        What comes before the new position counts as acknowledged, and the rest is delivered again,
        as far as the broker still stores it. Attached consumers are closed, and reconnect. An
        acknowledgement of a message that they had received before still counts.

        Only positions that exist are moved, and a subscription that is not registered has none in
        the segments that its consumers have never read. In a sealed segment, a seek to a time may
        go back further than that.

        The broker moves each segment on its own, so a failure can leave some moved. If it may pass,
        the broker is asked up to twice more. After an error, repeat the call.

        Args:
            topic: The topic's name.
            subscription: The subscription's name.
            to: "earliest", "latest", or a publish time as a datetime with a time zone.
            force: Whether to move a stream that has members. Those of dagwatch follow, but Java's
                drop all that they have acknowledged before, so for them a rewind is lost.

        Raises:
            TopicNotFoundError: There is no such topic.
            AdminError: With `status` 404, there is no such subscription. With 409, it is a stream
                with members, or a checkpoint group.
            AuthError: A sealed segment that the broker cannot search is in the way, and only a
                superuser may move the segments one by one.

        Example:
            await admin.seek("orders", "billing", datetime.now(UTC) - timedelta(hours=1))
        """
        await self._seek(topic, subscription, to, force=force)

    async def _seek(
        self,
        topic: str,
        subscription: str,
        to: str | datetime,
        *,
        force: bool,
        mover: SegmentMover | None = None,
    ) -> None:
        """Like `seek`. The `mover` takes over if the role may not move single segments."""
        seek = _Seek(TopicName.parse(topic), parse_subscription(subscription), _seek_time(to))
        require_bool("force", force)
        async with self._lock(seek.topic):
            try:
                stats = await self._stats(seek.topic)
            except TopicNotFoundError:
                if await self._classic_partitions(seek.topic) is None:
                    raise
                await self._seek_classic(seek)
            else:
                require_seekable(stats, subscription, force=force)
                await self._seek_scalable(seek, stats, mover)

    async def _seek_classic(self, seek: _Seek) -> None:
        known = await self._classic_subscriptions(seek.topic)
        if seek.subscription not in known:
            raise _no_subscription(seek.topic.classic, seek.subscription, known)
        await self._move(seek, _route(seek.topic.classic, seek.subscription, seek.time_ms))

    async def _seek_scalable(
        self, seek: _Seek, stats: TopicStats, mover: SegmentMover | None
    ) -> None:
        segments = await self._sort_segments(seek, stats)
        if segments.empty:
            last = max(segments.sealed_ms[segment.id] for segment in segments.empty)
            obstacle = (
                f"{seek.topic} has an empty sealed segment, in which a seek to before "
                f"{time_from_ms(last).isoformat(timespec='milliseconds')} can make the broker lock "
                "the subscription. Nothing was moved; seek to that time or later"
            )
        else:
            path = f"{seek.topic.path}/subscriptions/{quote_subscription(seek.subscription)}"
            try:
                return await self._move(seek, f"{SCALABLE}/{path}/seek?timestamp={seek.time_ms}")
            except AdminError as error:
                if not _is_failed_search(error):
                    raise
            obstacle = (
                f"the broker cannot find that time in a sealed segment of {seek.topic}, and moved "
                "only the others; seek to 'earliest', or to a time outside that segment"
            )
        try:
            return await _seek_each(seek, segments, partial(self._move_in, seek))
        except AuthError as error:
            if mover is None:
                raise AuthError(
                    f"{obstacle}. Or repeat this seek as a superuser, or by `dagwatch "
                    "subscriptions seek` with --url, once a stream's members have been stopped"
                ) from error
        try:
            await _seek_each(seek, segments, mover)
        except DagwatchError as error:
            error.add_note(MOVED_IN_PART)
            raise

    async def _sort_segments(self, seek: _Seek, stats: TopicStats) -> _Segments:
        response = await self._call(seek.topic, "GET", "", "reading")
        layout = read_json(response, partial(decode_rest_layout, seek.topic))
        segments = _Segments([], [], [], read_json(response, _seal_times))
        subscription = stats.subscriptions[seek.subscription]
        # The statistics say nothing of a segment that is newer, or that no broker served just then.
        unread = {n for n, each in stats.segments.items() if each.served} - {*subscription.cursors}
        for segment in sorted(layout.segments.values(), key=lambda each: not each.sealed):
            if segment.id in unread:
                continue
            if not segment.sealed:
                segments.to_search.append(segment)
            elif segments.sealed_ms[segment.id] <= seek.time_ms:
                if subscription.backlog_of(segment.id) != 0:
                    segments.past.append(segment)
            elif subscription.backlog_of(segment.id) or await self._has_entries(seek, segment):
                segments.to_search.append(segment)
            else:
                segments.empty.append(segment)
        return segments

    async def _has_entries(self, seek: _Seek, segment: Segment) -> bool:
        target = f"{SCALABLE}/{seek.topic.path}/segments/{segment.id}/stats"
        response = await self._demand("GET", target, f"the statistics of {segment._name}")
        return read_json(
            response, lambda stats: bool(stats["storageSize"] or stats.get("offloadedStorageSize"))
        )

    async def _move_in(self, seek: _Seek, segment: Segment, time_ms: int | None) -> None:
        try:
            await self._move(seek, _route(segment._name, seek.subscription, time_ms))
        except AdminError as error:
            if not (error.status == 404 and error.reason.startswith("Subscription")):
                raise  # unless it has no position there

    async def _move(self, seek: _Seek, target: str) -> None:
        """Ask for a move, and again after a failure that may pass. Moving twice does no harm."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                await self._demand("POST", target, str(seek))
                return
            except DagwatchError as error:
                if attempt == _ATTEMPTS or not _may_pass(error):
                    error.add_note(MOVED_IN_PART)
                    raise
            await trio.sleep(_PAUSE_SECONDS)


async def _seek_each(seek: _Seek, segments: _Segments, move: SegmentMover) -> None:
    """Do what the topic's route does, but leave out the searches that would fail."""
    for segment in segments.past:
        await move(segment, None)
    for segment in segments.to_search:
        # A younger segment is read whole, even if a producer's clock was behind.
        is_younger = segment._created_ms is not None and segment._created_ms >= seek.time_ms
        try:
            await move(segment, 0 if is_younger else seek.time_ms)
        except DagwatchError as error:
            if not _is_failed_search(error):
                raise
            await move(segment, 0)  # repeats some messages, and loses none


def _route(name: str, subscription: str, time_ms: int | None) -> str:
    """Return the route that moves a subscription in one segment or classic topic, by its full name.

    With no time, the route skips everything.
    """
    scheme, _, path = name.partition("://")
    path += f"/subscription/{quote_subscription(subscription)}"
    if scheme == "segment":
        action = "skip-all" if time_ms is None else f"seek?timestamp={time_ms}"
        return f"/admin/v2/segments/{path}/{action}"
    return f"{CLASSIC}/{path}/{'skip_all' if time_ms is None else f'resetcursor/{time_ms}'}"


def _is_failed_search(error: DagwatchError) -> bool:
    return isinstance(error, AdminError | BrokerError) and "Incorrect parameter" in error.reason


def _may_pass(error: DagwatchError) -> bool:
    # A subscription is fenced while another seek runs, which a classic topic reports with 412.
    is_fenced = isinstance(error, AdminError) and "Failed to fence" in error.reason
    return is_fenced or (can_pass(error) and not _is_failed_search(error))


def _seal_times(document: Any) -> dict[int, int]:
    return {int(n): int(about["sealedAtMs"]) for n, about in document["segments"].items()}


def _seek_time(to: str | datetime) -> int:
    if not isinstance(to, str):
        return time_to_ms("to", to)
    if to not in _NAMED_TIMES:
        raise ValueError(f"to must be 'earliest', 'latest' or a datetime, not {to!r}")
    return _NAMED_TIMES[to]


def _no_subscription(topic: object, subscription: str, known: Iterable[str]) -> AdminError:
    listed = enumerate_briefly([repr(name) for name in sorted(known)]) or "none"
    reason = f"{topic} has no subscription {subscription!r}"
    return AdminError(f"{reason}; it has {listed}", status=404, reason=reason)


def require_seekable(stats: TopicStats, subscription: str, *, force: bool) -> None:
    """Refuse the seeks on a scalable topic that the broker would confirm, and not carry out."""
    found = stats.subscriptions.get(subscription)
    if found is None:
        raise _no_subscription(stats.topic, subscription, stats.subscriptions)
    if found.mode == "checkpoint":
        reason = f"{subscription!r} is a checkpoint group, whose positions the broker does not keep"
        raise AdminError(f"{reason}; change its checkpoints instead", status=409, reason=reason)
    if found.mode == "stream" and found.consumers and not force:
        members = enumerate_briefly([repr(member.name) for member in found.consumers])
        reason = f"the stream {subscription!r} has members: {members}"
        raise AdminError(
            f"{reason}. Java's would miss the replay, and any can undo it with their acks; "
            "stop them all, seek, and start them again, or pass force=True",
            status=409,
            reason=reason,
        )
