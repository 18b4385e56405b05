"""`Admin`'s calls for a namespace's retention and a topic's automatic scaling."""

import json
import math
from typing import Any

from .._model.arguments import require_bool, require_int, require_seconds_or_zero
from .._model.names import TopicName, parse_namespace
from .._model.retention import Retention
from .requests import NAMESPACES, AdminRequests, read_json

# A broker counts retention in these units, and writes no limit as -1.
_MINUTE, _MEGABYTE = 60, 1024 * 1024
_MOST_SECONDS, _MOST_BYTES = (2**31 - 1) * _MINUTE, 2**63 - _MEGABYTE


class PolicyCalls(AdminRequests):
    """The part of `Admin` that reads and sets policies."""

    async def retention(self, namespace: str) -> Retention | None:
        """Fetch how long, and up to what size, a namespace keeps acknowledged messages.

        Returns:
            Its `seconds` and `max_bytes`, each None for no limit. Or None if the namespace has no
            such policy, which is not the same: the brokers' default then applies, and that keeps
            nothing unless it was changed.

        Raises:
            AdminError: There is no such namespace.
        """
        action = f"the retention of {namespace}"
        response = await self._demand("GET", _retention_path(namespace), action)
        return read_json(response, decode_retention) if response.body else None

    async def set_retention(
        self, namespace: str, *, seconds: float | None, max_bytes: int | None = None
    ) -> None:
        """Set how long, and up to what size, a namespace keeps acknowledged messages.

        It replaces both limits. The broker deletes what is over either, so lowering one deletes
        messages for good. Those that no subscription waits for count as acknowledged.

        Args:
            namespace: Such as `public/default`.
            seconds: The age to keep them to, rounded up to minutes. None is no limit, and 0 keeps
                nothing.
            max_bytes: The size to keep of each segment or partition, rounded up to MiB. None is no
                limit.

        Raises:
            AdminError: There is no such namespace, or a limit is not above its backlog quota.

        Example:
            await admin.set_retention("public/default", seconds=7 * 86400)
        """
        path = _retention_path(namespace)
        age, size = round_retention(seconds, max_bytes)
        policy = {
            "retentionTimeInMinutes": -1 if age is None else age // _MINUTE,
            "retentionSizeInMB": -1 if size is None else size // _MEGABYTE,
        }
        await self._demand(
            "POST", path, f"a retention for {namespace}", json.dumps(policy).encode()
        )

    async def _remove_retention(self, namespace: str) -> None:
        action = f"removing the retention of {namespace}"
        await self._demand("DELETE", _retention_path(namespace), action)

    async def auto_scaling(self, topic: str) -> bool:
        """Fetch whether the broker may split and merge a scalable topic's segments by their load.

        That is the topic's own setting if it has one, or else its namespace's or the brokers'.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
        """
        response = await self._call(TopicName.parse(topic), "GET", "/stats", "the statistics of")
        return read_json(
            response, lambda stats: require_bool("enabled", stats["autoScale"]["policy"]["enabled"])
        )

    async def set_auto_scaling(self, topic: str, *, enabled: bool | None) -> None:
        """Turn a scalable topic's automatic scaling on or off. Its thresholds and limits stay.

        Args:
            topic: The topic's name.
            enabled: None removes the topic's own setting, so that it follows its namespace again.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
        """
        name = TopicName.parse(topic)
        setting = {} if enabled is None else {"enabled": require_bool("enabled", enabled)}
        async with self._lock(name):
            # The broker replaces the whole policy, so its other fields have to be sent again.
            others = await self._scaling_policy(name)
            others.pop("enabled", None)
            action = "automatic scaling for"
            if policy := others | setting:
                body = json.dumps(policy).encode()
                await self._call(name, "POST", "/autoScalePolicy", action, body)
            else:
                await self._call(name, "DELETE", "/autoScalePolicy", action)

    async def _scaling_policy(self, topic: TopicName) -> dict[str, Any]:
        """Fetch the settings for automatic scaling that a topic has of its own."""
        response = await self._call(topic, "GET", "/autoScalePolicy", "the automatic scaling of")
        return read_json(response, dict) if response.body else {}


def round_retention(seconds: float | None, max_bytes: int | None) -> Retention:
    """Check the limits, and return them as a broker will store them."""
    if seconds is not None and require_seconds_or_zero("seconds", seconds) > _MOST_SECONDS:
        raise ValueError(f"seconds must be at most {_MOST_SECONDS}, or None for no limit")
    if max_bytes is not None:
        require_int("max_bytes", max_bytes, 0, _MOST_BYTES)
    if seconds == 0 and not max_bytes:
        return Retention(0, 0)
    # Whoever gives one limit and a zero means "no limit" by it, and must not lose every message.
    if seconds == 0 or max_bytes == 0:
        raise ValueError(
            "a limit of 0 keeps nothing, whatever the other one is; "
            "give None for no limit, or seconds=0 alone to keep nothing"
        )
    return Retention(
        None if seconds is None else max(math.ceil(seconds / _MINUTE), 1) * _MINUTE,
        None if max_bytes is None else max_bytes + -max_bytes % _MEGABYTE,
    )


def _retention_path(namespace: str) -> str:
    return f"{NAMESPACES}/{parse_namespace(namespace)}/retention"


def decode_retention(document: Any) -> Retention:
    minutes, megabytes = int(document["retentionTimeInMinutes"]), int(document["retentionSizeInMB"])
    if 0 in (minutes, megabytes):  # the other limit would suggest that something is kept
        return Retention(0, 0)
    return Retention(
        None if minutes < 0 else minutes * _MINUTE,
        None if megabytes < 0 else megabytes * _MEGABYTE,
    )
