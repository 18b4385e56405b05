"""The HTTP requests that all of `Admin`'s calls are made of, and the reading of their answers."""

import json
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import trio

from .._model.errors import ClosedError, DagwatchError, ProtocolError
from .._model.names import TopicName
from .._net.http import HttpClient, Response
from .._protocol.refusals import NO_REASON, admin_cause, admin_refusal, admin_rejects_credentials

T = TypeVar("T")

SCALABLE = "/admin/v2/scalable"
CLASSIC = "/admin/v2/persistent"
NAMESPACES = "/admin/v2/namespaces"


class AdminRequests:
    """The base of `Admin`, which makes its requests."""

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        self._closed = False
        self._locks: WeakValueDictionary[TopicName, trio.Lock] = WeakValueDictionary()

    def _lock(self, topic: TopicName) -> trio.Lock:
        # The broker does not serialise changes, and two at once can damage a topic.
        return self._locks.setdefault(topic, trio.Lock())

    async def _classic_partitions(self, topic: TopicName) -> int | None:
        """Count a classic topic's partitions: 0 if it has none, and None if it is missing."""
        response = await self._request("GET", f"{CLASSIC}/{topic.path}/partitions")
        if response.status == 404:
            return None
        if response.status != 200:
            raise refusal_of(response, f"looking for {topic.classic}")
        return read_json(response, lambda document: int(document["partitions"]))

    async def _classic_stats(self, topic: TopicName) -> Response | None:
        """Fetch a classic topic's statistics, with each partition's, or None if it is missing."""
        partitions = await self._classic_partitions(topic)
        if partitions is None:
            return None
        route = "partitioned-stats?perPartition=true" if partitions else "stats"
        action = f"the statistics of {topic.classic}"
        return await self._demand("GET", f"{CLASSIC}/{topic.path}/{route}", action)

    async def _call(
        self, topic: TopicName, method: str, path: str, action: str, body: bytes = b""
    ) -> Response:
        """Make a request under a topic's path, and raise unless it succeeds.

        `action` goes before the topic's name in an error, as in "refused a split in ...".
        """
        topic_path = f"{SCALABLE}/{topic.path}"
        response = await self._request(method, topic_path + path, body)
        if 200 <= response.status < 300:
            return response
        if response.status == 500:
            # Most routes also answer 500 for a missing topic, so find out whether that is why.
            probe = await self._request("GET", topic_path)
            response = probe if probe.status == 404 else response
        raise refusal_of(response, f"{action} {topic}")

    async def _demand(self, method: str, target: str, action: str, body: bytes = b"") -> Response:
        """Make a request, and raise unless it succeeds. `action` follows "refused" in an error."""
        response = await self._request(method, target, body)
        if not 200 <= response.status < 300:
            raise refusal_of(response, action)
        return response

    async def _request(self, method: str, target: str, body: bytes = b"") -> Response:
        """Make a request and return its response, unless the credentials are rejected."""
        if self._closed:
            raise ClosedError("the admin is closed; use it inside its `async with` block")
        response = await self._http.request(method, target, body)
        if response.status >= 400 and admin_rejects_credentials(
            response.status, reason_of(response)
        ):
            refusal = f"{response.address} refused the credentials (HTTP 401)"
            raise self._http.security.explain_rejection(refusal, response.token)
        return response


def read_json(response: Response, interpret: Callable[[Any], T]) -> T:
    """Interpret a JSON body, and raise ProtocolError if it has another shape than expected."""
    try:
        return interpret(json.loads(response.body))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        fault = response.token.hide_in(f"{type(error).__name__}: {error}")
        raise ProtocolError(
            f"{response.address} sent an unexpected answer ({fault}); "
            "check that it is the admin service of Pulsar 5"
        ) from None


def names_in(document: object) -> list[str]:
    if not isinstance(document, list) or not all(isinstance(name, str) for name in document):
        raise TypeError("not a list of names")
    return sorted(document)


def reason_of(response: Response) -> str:
    """Return the reason that the body of a refusal gives, with any token hidden."""
    try:
        reason = read_json(response, lambda document: str(document["reason"]))
    except ProtocolError:
        return NO_REASON
    return response.token.hide_in(admin_cause(reason))


def refusal_of(response: Response, action: str) -> DagwatchError:
    return admin_refusal(response.status, reason_of(response), by=response.address, of=action)
