"""The REST client for scalable topics."""

import json
import re
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Literal, TypeVar
from urllib.parse import quote, urlencode
from weakref import WeakValueDictionary

import trio

from .._model.addresses import parse_admin_url
from .._model.arguments import require_filters, require_int, require_properties, require_seconds
from .._model.errors import (
    AdminError,
    AuthError,
    ClosedError,
    DagwatchError,
    ProtocolError,
    TopicExistsError,
    TopicNotFoundError,
    first_error,
)
from .._model.layout import Layout
from .._model.names import TopicName, parse_namespace, parse_subscription
from .._net.auth.security import Security
from .._net.auth.tokens import TokenOption
from .._net.http import HttpClient, Response
from .._protocol.layouts import decode_rest_layout
from .._protocol.refusals import ASK_FOR_PERMISSION
from .._session.lifecycle import require_trio
from .documents import decode_cursors, decode_topic_stats, segments_in_doubt
from .stats import TopicStats

T = TypeVar("T")

_SCALABLE = "/admin/v2/scalable"
_PARALLEL_REQUESTS = 8
_DELETE_ATTEMPTS, _DELETE_PAUSE_SECONDS = 3, 0.2
_NO_REASON = "no reason given"


def open_admin(
    url: str,
    *,
    token: TokenOption | None = None,
    ssl_context: ssl.SSLContext | None = None,
    connect_timeout: float = 10,
    request_timeout: float = 30,
) -> AbstractAsyncContextManager["Admin"]:
    """Open a broker's admin service, such as `http://localhost:8080`. It dials on each call.

    Args:
        url: It may list several addresses, and have a path: `https://gateway/broker-admin`.
        token: A string, an `OAuth2`, or a function that is asked for one at each request.
        ssl_context: For `https://`. By default the system's authorities are trusted.
    """
    require_trio("open_admin")
    addresses = parse_admin_url(url)
    http = HttpClient(
        addresses,
        require_seconds("connect_timeout", connect_timeout),
        require_seconds("request_timeout", request_timeout),
        Security(addresses[0], token, ssl_context),
    )
    return _opened(Admin(http))


@asynccontextmanager
async def _opened(admin: "Admin") -> AsyncIterator["Admin"]:
    try:
        yield admin
    finally:
        admin._closed = True


class Admin:
    """Creates, changes and inspects scalable topics. Get one from `open_admin`."""

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        self._closed = False
        self._locks: WeakValueDictionary[TopicName, trio.Lock] = WeakValueDictionary()

    async def aclose(self) -> None:
        self._closed = True
        await trio.lowlevel.checkpoint()

    async def create(
        self, topic: str, segments: int = 1, *, properties: Mapping[str, str] | None = None
    ) -> Layout:
        """Create a scalable topic. Raises TopicExistsError if there is one of either kind."""
        name = TopicName.parse(topic, create=True)
        query = f"?numInitialSegments={require_int('segments', segments, 1, 65536)}"
        body = json.dumps(require_properties(properties)).encode()
        # The broker would create it over a classic topic, and so hide that topic's messages.
        classic = await self._request("GET", f"/admin/v2/persistent/{name.path}/partitions")
        if classic.status == 200:
            raise TopicExistsError(f"{name.classic} exists; `migrate` makes it a scalable topic")
        if classic.status != 404 or "Namespace not found" in _reason(classic):
            raise _error(classic, f"creating {name}")
        return await self._change(name, "PUT", query, "creating", body)

    async def delete(self, topic: str) -> None:
        """Delete a topic with all its messages, and disconnect its producers and consumers.

        If the broker fails with HTTP 500, it is asked twice more.
        """
        name = TopicName.parse(topic)
        async with self._lock(name):
            for attempt in range(1, _DELETE_ATTEMPTS + 1):
                try:
                    # Without force, segments in use would survive and go on confirming sends.
                    await self._call(name, "DELETE", "?force=true", "deleting")
                    return
                except TopicNotFoundError:
                    if attempt == 1:
                        raise
                    return
                except AdminError as error:
                    # A broker marks the topic as deleted first. If a later step fails, the topic
                    # is still there but has no controller, and only another delete ends that.
                    if error.status != 500 or attempt == _DELETE_ATTEMPTS:
                        raise
                await trio.sleep(_DELETE_PAUSE_SECONDS)

    async def topics(
        self, namespace: str, *, properties: Mapping[str, str] | None = None
    ) -> list[str]:
        """The full names of a namespace's scalable topics that have all `properties`, sorted."""
        path = f"{_SCALABLE}/{parse_namespace(namespace)}"
        filters = [("property", f"{k}={v}") for k, v in require_filters(properties).items()]
        response = await self._request("GET", f"{path}?{urlencode(filters)}" if filters else path)
        if response.status != 200:
            raise _error(response, f"listing {namespace}")
        return _read(response, _topic_names)

    async def layout(self, topic: str) -> Layout:
        name = TopicName.parse(topic)
        response = await self._call(name, "GET", "", "reading")
        return _read(response, lambda document: decode_rest_layout(name, document))

    async def split(self, topic: str, segment_id: int) -> Layout:
        """Seal a segment, and give each half of its range to a new one."""
        path = f"/split/{require_int('segment_id', segment_id, 0)}"
        return await self._change(TopicName.parse(topic), "POST", path, "a split in")

    async def merge(self, topic: str, a: int, b: int) -> Layout:
        """Seal two neighbouring segments, and give both ranges to a new one."""
        path = f"/merge/{require_int('a', a, 0)}/{require_int('b', b, 0)}"
        return await self._change(TopicName.parse(topic), "POST", path, "a merge in")

    async def rebucket(self, topic: str, segment_id: int, buckets: int) -> Layout:
        """Seal a segment, and give its range to a new one with another number of buckets."""
        path = (
            f"/rebucket/{require_int('segment_id', segment_id, 0)}"
            f"?bucketCount={require_int('buckets', buckets, 1, 1024)}"
        )
        return await self._change(TopicName.parse(topic), "POST", path, "a rebucket in")

    async def migrate(self, topic: str) -> Layout:
        """Turn a classic topic into a scalable one, whose first segments are its partitions."""
        return await self._change(TopicName.parse(topic), "POST", "/migrate", "migrating")

    async def create_subscription(
        self, topic: str, subscription: str, *, mode: Literal["queue", "stream"] = "queue"
    ) -> None:
        """Register a subscription, so that the broker keeps what it has not read. Repeatable."""
        if mode not in ("queue", "stream"):
            raise ValueError(f"mode must be 'queue' or 'stream', not {mode!r}")
        name, path = TopicName.parse(topic), _subscription_path(subscription)
        async with self._lock(name):
            await self._call(name, "PUT", f"{path}?type={mode.upper()}", "a subscription to")

    async def delete_subscription(self, topic: str, subscription: str) -> None:
        name, path = TopicName.parse(topic), _subscription_path(subscription)
        async with self._lock(name):
            await self._call(name, "DELETE", path, "deleting a subscription to")

    async def backlog(self, topic: str) -> dict[str, int]:
        """Unacknowledged entries by subscription. A batch of messages is one entry."""
        response = await self._call(TopicName.parse(topic), "GET", "/stats", "the statistics of")
        return _read(
            response,
            lambda stats: {
                name: int(about["msgBacklog"])
                for name, about in stats.get("subscriptions", {}).items()
            },
        )

    async def _stats(self, topic: TopicName) -> TopicStats:
        response = await self._call(topic, "GET", "/stats", "the statistics of")
        return _read(response, partial(decode_topic_stats, topic))

    async def _add_segment_stats(self, stats: TopicStats) -> TopicStats:
        """Ask single segments for what the topic's statistics leave open."""
        topic = TopicName.parse(stats.topic)
        todo = {n for each in stats.subscriptions.values() for n in segments_in_doubt(stats, each)}

        async def work() -> None:
            nonlocal stats
            while todo:
                n = todo.pop()
                response = await self._request(
                    "GET", f"{_SCALABLE}/{topic.path}/segments/{n}/stats"
                )
                # If it was pruned or moved meanwhile, the topic's coarser figures have to do.
                if response.status == 200:
                    stats = stats.with_cursors(n, _read(response, partial(decode_cursors, n)))

        try:
            async with trio.open_nursery() as nursery:
                for _ in range(_PARALLEL_REQUESTS):
                    nursery.start_soon(work)
        except BaseExceptionGroup as group:
            raise first_error(group.subgroup(KeyboardInterrupt) or group) from None
        return stats

    async def _classic_partitions(self, topic: TopicName) -> int | None:
        """0 for a classic topic without partitions, and None if there is no classic topic."""
        response = await self._request("GET", f"/admin/v2/persistent/{topic.path}/partitions")
        if response.status == 404:
            return None
        if response.status != 200:
            raise _error(response, f"looking for {topic.classic}")
        return _read(response, lambda document: int(document["partitions"]))

    def _lock(self, topic: TopicName) -> trio.Lock:
        # The broker does not serialise changes, and two at once can damage a topic.
        return self._locks.setdefault(topic, trio.Lock())

    async def _change(
        self, topic: TopicName, method: str, path: str, action: str, body: bytes = b""
    ) -> Layout:
        async with self._lock(topic):
            await self._call(topic, method, path, action, body)
            return await self.layout(str(topic))

    async def _call(
        self, topic: TopicName, method: str, path: str, action: str, body: bytes = b""
    ) -> Response:
        topic_path = f"{_SCALABLE}/{topic.path}"
        response = await self._request(method, topic_path + path, body)
        if 200 <= response.status < 300:
            return response
        if response.status == 500:
            # That is also the answer of most routes for a missing topic.
            probe = await self._request("GET", topic_path)
            response = probe if probe.status == 404 else response
        raise _error(response, f"{action} {topic}")

    async def _request(self, method: str, target: str, body: bytes = b"") -> Response:
        if self._closed:
            raise ClosedError("the admin is closed; use it inside its `async with` block")
        response = await self._http.request(method, target, body)
        # Some routes also answer 401 to a known role that lacks a permission, but give a reason.
        if response.status == 401 and _reason(response) == _NO_REASON:
            refusal = f"{response.address} refused the credentials (HTTP 401)"
            raise self._http.security.explain_rejection(refusal, response.token)
        return response


def _subscription_path(subscription: str) -> str:
    return f"/subscriptions/{quote(parse_subscription(subscription), safe='')}"


def _topic_names(document: object) -> list[str]:
    if not isinstance(document, list) or not all(isinstance(name, str) for name in document):
        raise TypeError("not a list of names")
    return sorted(document)


def _read(response: Response, interpret: Callable[[Any], T]) -> T:
    try:
        return interpret(json.loads(response.body))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        fault = response.token.hide_in(f"{type(error).__name__}: {error}")
        raise ProtocolError(
            f"{response.address} sent an unexpected answer ({fault}); "
            "check that it is the admin service of Pulsar 5"
        ) from None


def _reason(response: Response) -> str:
    try:
        reason = _read(response, lambda document: str(document["reason"]))
    except ProtocolError:
        return _NO_REASON
    # In a 500 the reason is a stack trace, with the cause on one of its lines.
    cause = re.search(r"^Message: (.*)", reason, re.MULTILINE)
    return response.token.hide_in(cause[1] if cause else reason)


def _error(response: Response, action: str) -> DagwatchError:
    status, reason = response.status, _reason(response)
    message = f"{response.address} refused {action}: {reason} (HTTP {status})"
    if status in (401, 403):
        return AuthError(f"{message}; {ASK_FOR_PERMISSION}")
    # The status alone could also mean a broker without these routes, or unmarked clients.
    if status == 404 and re.search(r"topic (not found|does not exist)", reason, re.IGNORECASE):
        return TopicNotFoundError(message)
    if status == 409 and "already" in reason:
        return TopicExistsError(message)
    if status == 409 and "still attached" in reason:
        # The broker counts a client once for each partition, and a forced migration strands them.
        message += "; close the classic clients first, while those of dagwatch can stay"
    return AdminError(message, status=status, reason=reason)
