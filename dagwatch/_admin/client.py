"""`Admin`, which manages scalable topics through a broker's REST API.

It holds no connection and runs no task: each call makes its own HTTP requests. `help` shows the
docstrings of its methods for `aio.Admin` too, and those of `blocking.Admin` refer to them.
"""

import json
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from urllib.parse import urlencode

import trio

from .._model.addresses import parse_admin_url
from .._model.arguments import require_filters, require_int, require_properties, require_seconds
from .._model.errors import (
    AdminError,
    TopicExistsError,
    TopicNotFoundError,
)
from .._model.layout import Layout
from .._model.names import PARTITION_SUFFIX, TopicName, parse_namespace
from .._model.openers import opener
from .._net.auth.security import Security
from .._net.auth.tokens import TokenOption
from .._net.http import HttpClient
from .._protocol.layouts import decode_rest_layout
from .._protocol.refusals import (
    admin_finds_no_topic,
)
from .._session.lifecycle import require_trio
from .policies import PolicyCalls
from .requests import CLASSIC, SCALABLE, names_in, read_json, reason_of, refusal_of
from .schemas import SchemaCalls
from .seeking import SeekCalls

_DELETE_ATTEMPTS, _DELETE_PAUSE_SECONDS = 3, 0.2


@opener
def open_admin(
    url: str,
    *,
    token: TokenOption | None = None,
    ssl_context: ssl.SSLContext | None = None,
    connect_timeout: float = 10,
    request_timeout: float = 30,
) -> AbstractAsyncContextManager["Admin"]:
    """Open an `Admin` for a cluster's admin service. Use it with `async with`.

    Opening dials nothing, so an unreachable service shows at the first call.

    Args:
        url: The service's URL, such as `http://localhost:8080`. It may list several addresses,
            as in `http://a:8080,b:8080`, and have a path, as in `https://gateway/broker-admin`.
        token: A token, an `OAuth2`, or a function that is asked for a token at each request.
        ssl_context: Whom to trust for `https://`. By default, the system's authorities.
        connect_timeout: The seconds allowed for connecting.
        request_timeout: The seconds allowed for the answer to one request.

    Raises:
        ValueError: The URL is malformed, or a timeout is not positive.

    Example:
        async with open_admin("http://localhost:8080") as admin:
            layout = await admin.create("orders", segments=4)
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


class Admin(SeekCalls, PolicyCalls, SchemaCalls):
    """Creates, changes and inspects scalable topics. Get one from `open_admin`.

    A topic is named as `orders`, `public/default/orders` or `topic://public/default/orders`.

    One `Admin` makes one change to a topic at a time. See that nothing else changes the topic
    meanwhile, because the broker does not. A change that times out or is cancelled may still be
    made. Only `delete` and `seek` are retried.

    Besides the errors that it lists, any call may raise ValueError or TypeError for a wrong
    argument, ConnectError, RequestTimeoutError, AuthError, ProtocolError, AdminError for any other
    refusal, and ClosedError after a close.
    """

    async def aclose(self) -> None:
        """Close the admin, so that later calls raise ClosedError. It may be repeated."""
        self._closed = True
        await trio.lowlevel.checkpoint()

    async def create(
        self, topic: str, segments: int = 1, *, properties: Mapping[str, str] | None = None
    ) -> Layout:
        """Create a scalable topic.

        Args:
            topic: The topic's name.
            segments: How many segments share the hash ring at the start, from 1 to 65,536.
            properties: Labels by which `topics` and a namespace watch can select the topic.

        Returns:
            The topic's layout.

        Raises:
            TopicExistsError: There is a topic of that name already, scalable or classic.
        """
        name = TopicName.parse(topic, create=True)
        query = f"?numInitialSegments={require_int('segments', segments, 1, 65536)}"
        body = json.dumps(require_properties(properties)).encode()
        # Look for a classic topic first: the broker would create over it, and hide its messages.
        classic = await self._request("GET", f"{CLASSIC}/{name.path}/partitions")
        if classic.status == 200:
            raise TopicExistsError(f"{name.classic} exists; `migrate` makes it a scalable topic")
        if not admin_finds_no_topic(classic.status, reason_of(classic)):
            raise refusal_of(classic, f"creating {name}")
        return await self._change(name, "PUT", query, "creating", body)

    async def delete(self, topic: str) -> None:
        """Delete a scalable topic with all its messages, and disconnect its clients.

        A delete that fails midway leaves a topic that cannot be used. So if the broker answers with
        HTTP 500, it is asked up to twice more.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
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
        """List the scalable topics of a namespace.

        Args:
            namespace: Such as `public/default`.
            properties: If given, only the topics that have all of these are listed.

        Returns:
            Their full names, such as `topic://public/default/orders`, sorted.
        """
        path = f"{SCALABLE}/{parse_namespace(namespace)}"
        filters = [("property", f"{k}={v}") for k, v in require_filters(properties).items()]
        target = f"{path}?{urlencode(filters)}" if filters else path
        response = await self._demand("GET", target, f"listing {namespace}")
        return read_json(response, names_in)

    async def _classic_topics(self, namespace: str) -> list[str]:
        """List a namespace's classic topics, each once however many partitions it has."""
        path, action = f"{CLASSIC}/{parse_namespace(namespace)}", f"listing {namespace}"
        # The first list has partitions in place of their topics, and only those that are stored.
        names = read_json(await self._demand("GET", path, action), names_in)
        names += read_json(await self._demand("GET", f"{path}/partitioned", action), names_in)
        return sorted({name for name in names if not PARTITION_SUFFIX.search(name)})

    async def layout(self, topic: str) -> Layout:
        """Fetch a scalable topic's present layout.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
        """
        name = TopicName.parse(topic)
        response = await self._call(name, "GET", "", "reading")
        return read_json(response, lambda document: decode_rest_layout(name, document))

    async def _properties(self, topic: TopicName) -> dict[str, str]:
        response = await self._call(topic, "GET", "", "reading")
        return read_json(response, lambda document: require_properties(document.get("properties")))

    async def split(self, topic: str, segment_id: int) -> Layout:
        """Seal a segment, and give each half of its hash range to a new segment.

        Args:
            topic: The topic's name.
            segment_id: The id of an active segment, as in `Layout.active`.

        Returns:
            The topic's layout after the split.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
            AdminError: The broker refuses, for example because the segment is sealed.
        """
        path = f"/split/{require_int('segment_id', segment_id, 0)}"
        return await self._change(TopicName.parse(topic), "POST", path, "a split in")

    async def merge(self, topic: str, a: int, b: int) -> Layout:
        """Seal two segments whose hash ranges touch, and give both ranges to one new segment.

        Args:
            topic: The topic's name.
            a: The id of an active segment.
            b: The id of its active neighbour on either side.

        Returns:
            The topic's layout after the merge.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
            AdminError: The broker refuses, for example because they are not neighbours.
        """
        path = f"/merge/{require_int('a', a, 0)}/{require_int('b', b, 0)}"
        return await self._change(TopicName.parse(topic), "POST", path, "a merge in")

    async def rebucket(self, topic: str, segment_id: int, buckets: int) -> Layout:
        """Seal a segment, and give its hash range to a new one with another number of buckets.

        Buckets are the shares of a segment's keys by which several stream members can read it.

        Args:
            topic: The topic's name.
            segment_id: The id of an active segment.
            buckets: How many buckets the new segment has, from 1 to 1,024.

        Returns:
            The topic's layout after the change.

        Raises:
            TopicNotFoundError: There is no such scalable topic.
            AdminError: The broker refuses, for example because the segment is sealed.
        """
        path = (
            f"/rebucket/{require_int('segment_id', segment_id, 0)}"
            f"?bucketCount={require_int('buckets', buckets, 1, 1024)}"
        )
        return await self._change(TopicName.parse(topic), "POST", path, "a rebucket in")

    async def migrate(self, topic: str) -> Layout:
        """Turn a classic topic into a scalable one, whose first segments are its partitions.

        Clients of dagwatch can stay attached. Classic clients must be closed first.

        Returns:
            The scalable topic's layout.

        Raises:
            TopicNotFoundError: There is no such classic topic.
            TopicExistsError: The topic is scalable already.
            AdminError: A classic client is still attached.
        """
        return await self._change(TopicName.parse(topic), "POST", "/migrate", "migrating")

    async def _change(
        self, topic: TopicName, method: str, path: str, action: str, body: bytes = b""
    ) -> Layout:
        """Make a change under the topic's lock, and fetch the layout that results."""
        async with self._lock(topic):
            await self._call(topic, method, path, action, body)
            return await self.layout(str(topic))
