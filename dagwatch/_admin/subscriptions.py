"""`Admin`'s calls for a topic's subscriptions: registering, counting, moving and deleting them."""

from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

import trio

from .._model.arguments import require_bool
from .._model.errors import AdminError, DagwatchError, TopicNotFoundError, first_error
from .._model.names import TopicName, parse_subscription
from .._model.times import time_to_ms
from .._protocol.refusals import can_pass
from .requests import CLASSIC, SCALABLE, AdminRequests, names_in, read_json
from .stalls import enumerate_briefly
from .stats import TopicStats, decode_cursors, decode_topic_stats, segments_to_ask

_PARALLEL_REQUESTS = 8
_SEEK_ATTEMPTS, _SEEK_PAUSE_SECONDS = 3, 0.5
# The route for skipping everything closes no consumer, so they would still hand out what they have
# prefetched. A seek to a time in the far future has the same result, and closes them.
_NAMED_TIMES = {"earliest": 0, "latest": 2**62}


class SubscriptionCalls(AdminRequests):
    """The part of `Admin` that manages subscriptions."""

    async def create_subscription(
        self, topic: str, subscription: str, *, mode: Literal["queue", "stream"] = "queue"
    ) -> None:
        """Register a subscription, so that the broker keeps the segments that it has not read.

        It moves no position, so it may be repeated. The broker ignores another `mode` for a
        subscription that is registered already.

        Args:
            topic: The topic's name.
            subscription: The subscription's name.
            mode: The kind of consumer that will use it, "queue" or "stream".

        Raises:
            TopicNotFoundError: There is no such scalable topic.
        """
        if mode not in ("queue", "stream"):
            raise ValueError(f"mode must be 'queue' or 'stream', not {mode!r}")
        name, path = TopicName.parse(topic), f"/subscriptions/{_quoted(subscription)}"
        async with self._lock(name):
            await self._call(name, "PUT", f"{path}?type={mode.upper()}", "a subscription to")

    async def delete_subscription(self, topic: str, subscription: str) -> None:
        """Delete a subscription with its positions.

        Stop its consumers first. The broker reports success either way, but keeps the positions
        that a consumer is attached to.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
        """
        name, path = TopicName.parse(topic), f"/subscriptions/{_quoted(subscription)}"
        async with self._lock(name):
            await self._call(name, "DELETE", path, "deleting a subscription to")

    async def backlog(self, topic: str) -> dict[str, int]:
        """Fetch the backlog of each subscription of a scalable or a classic topic.

        Returns:
            The number of unacknowledged entries, by subscription name. A batch of messages is one
            entry.

        Raises:
            TopicNotFoundError: There is no such topic.
        """
        name = TopicName.parse(topic)
        try:
            response = await self._call(name, "GET", "/stats", "the statistics of")
        except TopicNotFoundError:
            if (classic := await self._classic_stats(name)) is None:
                raise
            response = classic
        return read_json(response, _backlogs)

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
        the segments that its consumers have never read.

        The broker moves each segment on its own, so a failure can leave some moved. If it may pass,
        the broker is asked up to twice more. After an error, repeat the call.

        Args:
            topic: The topic's name.
            subscription: The subscription's name.
            to: "earliest", "latest", or a publish time as a datetime with a time zone.
            force: Whether to move a stream that has members. Until they have all left, they are not
                given again the sealed segments that they had finished.

        Raises:
            TopicNotFoundError: There is no such topic.
            AdminError: With `status` 404, there is no such subscription. With 409, it is a stream
                with members, or a checkpoint group.

        Example:
            await admin.seek("orders", "billing", datetime.now(UTC) - timedelta(hours=1))
        """
        name, quoted, time_ms = TopicName.parse(topic), _quoted(subscription), _seek_time(to)
        require_bool("force", force)
        async with self._lock(name):
            try:
                require_seekable(await self._stats(name), subscription, force=force)
                target = f"{SCALABLE}/{name.path}/subscriptions/{quoted}/seek?timestamp={time_ms}"
            except TopicNotFoundError:
                if await self._classic_partitions(name) is None:
                    raise
                known = await self._subscriptions(name, classic=True)
                if subscription not in known:
                    raise _no_subscription(name.classic, subscription, known) from None
                target = f"{CLASSIC}/{name.path}/subscription/{quoted}/resetcursor/{time_ms}"
            await self._repeat_seek(target, f"a seek of {subscription!r} in {name.path}")

    async def _repeat_seek(self, target: str, action: str) -> None:
        for attempt in range(1, _SEEK_ATTEMPTS + 1):
            try:
                await self._demand("POST", target, action)
                return
            except DagwatchError as error:
                if attempt == _SEEK_ATTEMPTS or not can_pass(error):
                    raise
            await trio.sleep(_SEEK_PAUSE_SECONDS)

    async def _stats(self, topic: TopicName) -> TopicStats:
        response = await self._call(topic, "GET", "/stats", "the statistics of")
        return read_json(response, partial(decode_topic_stats, topic))

    async def _subscriptions(self, topic: TopicName, *, classic: bool) -> set[str]:
        """The names of the subscriptions that keep a topic's messages, which readers do not."""
        if classic:
            target = f"{CLASSIC}/{topic.path}/subscriptions"
            response = await self._demand("GET", target, f"the subscriptions of {topic.classic}")
            names = read_json(response, names_in)
        else:
            subscriptions = (await self._stats(topic)).subscriptions.values()
            names = [each.name for each in subscriptions if each.mode != "checkpoint"]
        # The broker does not say which are durable, but every client names its readers so.
        return {name for name in names if "reader-" not in name.lower()}

    async def _add_segment_stats(self, stats: TopicStats) -> TopicStats:
        """Replace estimates in a topic's statistics with the exact figures of single segments."""
        topic = TopicName.parse(stats.topic)
        todo = {n for each in stats.subscriptions.values() for n in segments_to_ask(stats, each)}

        async def work() -> None:
            nonlocal stats
            while todo:
                n = todo.pop()
                response = await self._request("GET", f"{SCALABLE}/{topic.path}/segments/{n}/stats")
                # If it was pruned or moved meanwhile, the topic's coarser figures have to do.
                if response.status == 200:
                    stats = stats.with_cursors(n, read_json(response, partial(decode_cursors, n)))

        try:
            async with trio.open_nursery() as nursery:
                for _ in range(_PARALLEL_REQUESTS):
                    nursery.start_soon(work)
        except BaseExceptionGroup as group:
            raise first_error(group.subgroup(KeyboardInterrupt) or group) from None
        return stats


def _quoted(subscription: str) -> str:
    return quote(parse_subscription(subscription), safe="")


def _backlogs(stats: Any) -> dict[str, int]:
    return {
        name: int(about["msgBacklog"]) for name, about in stats.get("subscriptions", {}).items()
    }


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
            f"{reason}. They would not be given again the sealed segments that they have finished; "
            "stop them all, seek, and start them again, or pass force=True",
            status=409,
            reason=reason,
        )
