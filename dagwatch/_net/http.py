"""A small HTTP/1.1 client for the admin service, on h11 and the same dialling as brokers get.

It follows redirects, and moves on to the next address when one cannot be reached. It never repeats
a request that may have been carried out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import h11
import trio

from .._model.addresses import ADMIN_ROOT, Address, parse_admin_url
from .._model.errors import ConnectError, DagwatchError, ProtocolError
from .._model.version import __version__
from .auth.security import Security, require_no_downgrade
from .auth.tokens import Token
from .dial import describe, dial, summarize_failures, with_port_advice
from .requests import timeout_error

MAX_RESPONSE_BYTES = 64 * 1024 * 1024
_MAX_REDIRECTS = 20


class Response(NamedTuple):
    """An HTTP response, with the address that gave it."""

    address: Address
    status: int
    body: bytes
    location: str
    token: Token  # as sent, to be hidden in whatever is quoted from the body


class _Request(NamedTuple):
    """An HTTP request, which can be sent to any address."""

    method: str
    target: str  # after the address's own path
    body: bytes
    token: Token

    def __str__(self) -> str:
        return f"{self.method} {self.target}"


class _UnreachedError(Exception):
    """A request was not sent, so another address can be asked."""

    def __init__(self, cause: DagwatchError) -> None:
        self.cause = cause


class HttpClient:
    """Sends requests to the addresses of an admin URL.

    Each request has a connection of its own, so no connection can go stale and force a repeat.
    """

    def __init__(
        self,
        addresses: tuple[Address, ...],
        connect_timeout: float,
        request_timeout: float,
        security: Security | None = None,
    ) -> None:
        self.security = security or Security(addresses[0], None, None)
        self._addresses = addresses
        self._connect_timeout, self._request_timeout = connect_timeout, request_timeout

    async def request(self, method: str, target: str, json_body: bytes = b"") -> Response:
        """Return the response, whatever its status, or raise if none came."""
        token = await self.security.tokens.fetch(self._connect_timeout)
        try:
            return await self._ask_in_turn(_Request(method, target, json_body, token))
        except DagwatchError as error:
            error.args = (token.hide_in(str(error)),)
            raise

    async def _ask_in_turn(self, request: _Request) -> Response:
        """Ask the given addresses in turn, until one answers or its redirect can be followed.

        A broker redirects what only a topic's controller can do, and names its internal address.
        Where that cannot be reached, the controller may still be among the given addresses.
        """
        untried = list(self._addresses)
        unreachable: dict[Address, DagwatchError] = {}
        first_failure: DagwatchError | None = None
        while untried:
            try:
                response = await self._exchange(untried, request)
            except _UnreachedError as unreached:
                failure = first_failure or unreached.cause
                raise failure from failure.__cause__
            del untried[: untried.index(response.address) + 1]
            try:
                final = await self._follow_redirects(response, request, unreachable)
            except _UnreachedError as unreached:
                first_failure = first_failure or unreached.cause
                continue
            if first_failure:  # ask this one first from now on, since a failed dial can be slow
                self._addresses = tuple(dict.fromkeys([response.address, *self._addresses]))
            return final
        assert first_failure is not None
        raise first_failure

    async def _follow_redirects(
        self, response: Response, request: _Request, unreachable: dict[Address, DagwatchError]
    ) -> Response:
        for _ in range(_MAX_REDIRECTS):
            if response.status not in (307, 308):
                return response
            address, target = _redirect_target(response, request.target, self._addresses)
            request = request._replace(target=target)
            if address in unreachable:
                raise _UnreachedError(unreachable[address])
            try:
                response = await self._exchange([address], request)
            except _UnreachedError as unreached:
                unreached.cause.args = (
                    f"{response.address} redirected {request}, but {unreached.cause}; "
                    "if that address is an internal one, list every broker in the admin URL",
                )
                unreachable[address] = unreached.cause
                raise
        raise ProtocolError(f"{response.address} redirected {request} too many times")

    async def _exchange(self, addresses: Sequence[Address], request: _Request) -> Response:
        """Send the request to the first of the addresses that can be dialled."""
        address, stream = await self._connect(addresses)
        async with stream:
            with trio.move_on_after(self._request_timeout):
                return await _send_and_receive(stream, address, request)
        raise timeout_error(address, str(request), self._request_timeout)

    async def _connect(self, addresses: Sequence[Address]) -> tuple[Address, trio.abc.Stream]:
        failures: list[DagwatchError] = []
        timeout = self._connect_timeout / len(addresses)
        for address in addresses:
            try:
                with trio.fail_after(timeout):
                    return address, await dial(address, self.security.context_for(address))
            except trio.TooSlowError:
                failures.append(ConnectError(f"{address} stayed silent for {timeout:.3g} s"))
            except ConnectError as error:
                failures.append(error)
        raise _UnreachedError(summarize_failures(failures))


async def _send_and_receive(
    stream: trio.abc.Stream, address: Address, request: _Request
) -> Response:
    http = h11.Connection(h11.CLIENT)
    status, location, first_bytes, body = 0, "", b"", bytearray()
    try:
        await stream.send_all(_encode(http, address, request))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
                location = dict(event.headers).get(b"location", b"").decode("latin-1")
            elif isinstance(event, h11.Data):
                body += event.data
                if len(body) > MAX_RESPONSE_BYTES:
                    raise ProtocolError(f"{address} sent more than {MAX_RESPONSE_BYTES:,} bytes")
            elif event is h11.NEED_DATA:
                data = bytes(await stream.receive_some())
                first_bytes = first_bytes or data[:8]
                if not data and not status:
                    fault = f"{address} closed the connection without an answer"
                    raise ConnectError(with_port_advice(fault, address, first_bytes))
                http.receive_data(data)
    except trio.BrokenResourceError as error:
        fault = f"lost the connection to {address}: {describe(error)}"
        raise ConnectError(with_port_advice(fault, address, first_bytes)) from None
    except h11.RemoteProtocolError as error:
        fault = f"{address} sent no valid HTTP response: {error}"
        raise ProtocolError(with_port_advice(fault, address, first_bytes)) from None
    return Response(address, status, bytes(body), location, request.token)


def _encode(http: h11.Connection, address: Address, request: _Request) -> bytes:
    headers = [
        ("Host", address.authority),
        ("User-Agent", f"dagwatch/{__version__}"),
        ("Accept", "application/json"),
        ("Content-Type", "application/json"),
        ("Content-Length", str(len(request.body))),
        ("Connection", "close"),
    ]
    if request.token:
        headers.append(("Authorization", f"Bearer {request.token.reveal()}"))
    target = address.path + request.target
    head = http.send(h11.Request(method=request.method, target=target, headers=headers))
    return head + http.send(h11.Data(request.body)) + http.send(h11.EndOfMessage())


def _redirect_target(
    redirect: Response, target: str, given: Sequence[Address]
) -> tuple[Address, str]:
    """The address and the target that a redirect leads to."""
    try:
        url = urlsplit(urljoin(f"{redirect.address}{target}", redirect.location))
        target = f"{url.path}?{url.query}" if url.query else url.path
        h11.Request(method="GET", target=target, headers=[("Host", "")])  # validates the target
        address = parse_admin_url(f"{url.scheme}://{url.netloc}")[0]
        require_no_downgrade(redirect.address, address)
    except (ValueError, h11.LocalProtocolError) as error:
        unusable = ProtocolError(f"{redirect.address} sent an unusable redirect: {error}")
        raise _UnreachedError(unusable) from None
    if target.startswith(f"{ADMIN_ROOT}/"):
        # A broker knows nothing of the path that a gateway in front of it has taken off.
        for each in (redirect.address, *given):
            if each.path and replace(each, path="") == address:
                return each, target
    return address, target
