"""`Admin`'s calls for a topic's subscriptions: registering, counting and deleting them."""

import re
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

from .._model.errors import TopicNotFoundError
from .._model.names import TopicName, parse_subscription
from .requests import CLASSIC, AdminRequests, names_in, read_json
from .stats import TopicStats, decode_topic_stats

# How clients name their readers. That of Go takes five letters, and the others hex digits.
_READER = re.compile(r"reader-(?:[0-9a-f]{8,}|fence)|\breader-[a-z]{5}$", re.IGNORECASE)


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
        name, path = TopicName.parse(topic), f"/subscriptions/{quote_subscription(subscription)}"
        async with self._lock(name):
            await self._call(name, "PUT", f"{path}?type={mode.upper()}", "a subscription to")

    async def delete_subscription(self, topic: str, subscription: str) -> None:
        """Delete a subscription with its positions.

        Stop its consumers first. The broker reports success either way, but keeps the positions
        that a consumer is attached to.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
        """
        name, path = TopicName.parse(topic), f"/subscriptions/{quote_subscription(subscription)}"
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

    async def _stats(self, topic: TopicName) -> TopicStats:
        response = await self._call(topic, "GET", "/stats", "the statistics of")
        return read_json(response, partial(decode_topic_stats, topic))

    async def _subscriptions(self, topic: TopicName, *, classic: bool) -> set[str]:
        """The names of the subscriptions that keep a topic's messages, which readers do not."""
        if classic:
            names = await self._classic_subscriptions(topic)
        else:
            subscriptions = (await self._stats(topic)).subscriptions.values()
            names = [each.name for each in subscriptions if each.mode != "checkpoint"]
        return {name for name in names if not is_reader_name(name)}

    async def _classic_subscriptions(self, topic: TopicName) -> list[str]:
        target = f"{CLASSIC}/{topic.path}/subscriptions"
        response = await self._demand("GET", target, f"the subscriptions of {topic.classic}")
        return read_json(response, names_in)


def quote_subscription(subscription: str) -> str:
    return quote(parse_subscription(subscription), safe="")


def _backlogs(stats: Any) -> dict[str, int]:
    return {
        name: int(about["msgBacklog"]) for name, about in stats.get("subscriptions", {}).items()
    }


def is_reader_name(name: str) -> bool:
    """Whether a subscription is a temporary reader. The broker does not say, but its name does."""
    return _READER.search(name) is not None
