"""Just enough HTTP for the admin service, over the same dialling as the other connections."""

from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import h11
import trio

from .._model.addresses import Address, parse_admin_url
from .._model.errors import ConnectError, DagwatchError, ProtocolError
from .._model.version import __version__
from .link import summarize_failures
from .requests import timeout_error
from .streams import describe, dial

MAX_RESPONSE_BYTES = 64 * 1024 * 1024
_MAX_REDIRECTS = 20


class Response(NamedTuple):
    address: Address
    status: int
    body: bytes
    location: str


class HttpClient:
    """One connection for each request, so that none can go stale and none is ever repeated."""

    def __init__(
        self, addresses: tuple[Address, ...], connect_timeout: float, request_timeout: float
    ) -> None:
        self._addresses = addresses
        self._connect_timeout, self._request_timeout = connect_timeout, request_timeout

    async def request(self, method: str, target: str, json_body: bytes = b"") -> Response:
        addresses = self._addresses
        for _ in range(_MAX_REDIRECTS):
            response = await self._exchange(addresses, method, target, json_body)
            # A broker redirects what only a topic's controller can do.
            if response.status not in (307, 308):
                return response
            addresses, target = _follow(response, target)
        raise ProtocolError(f"{response.address} redirected {method} {target} too many times")

    async def _exchange(
        self, addresses: tuple[Address, ...], method: str, target: str, body: bytes
    ) -> Response:
        address, stream = await self._connect(addresses)
        async with stream:
            try:
                with trio.fail_after(self._request_timeout):
                    return await _converse(stream, address, method, target, body)
            except trio.TooSlowError:
                raise timeout_error(address, f"{method} {target}", self._request_timeout) from None
            except trio.BrokenResourceError as error:
                raise ConnectError(f"lost the connection to {address}: {describe(error)}") from None
            except h11.RemoteProtocolError as error:
                raise ProtocolError(f"{address} sent no valid HTTP response: {error}") from None

    async def _connect(self, addresses: tuple[Address, ...]) -> tuple[Address, trio.abc.Stream]:
        failures: list[DagwatchError] = []
        patience = self._connect_timeout / len(addresses)
        for address in addresses:
            try:
                with trio.fail_after(patience):
                    return address, await dial(address)
            except trio.TooSlowError:
                failures.append(ConnectError(f"{address} stayed silent for {patience:.3g} s"))
            except ConnectError as error:
                failures.append(error)
        raise summarize_failures(failures)


async def _converse(
    stream: trio.abc.Stream, address: Address, method: str, target: str, body: bytes
) -> Response:
    http = h11.Connection(h11.CLIENT)
    headers = [
        ("Host", address.authority),
        ("User-Agent", f"dagwatch/{__version__}"),
        ("Accept", "application/json"),
        ("Content-Type", "application/json"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    head = http.send(h11.Request(method=method, target=target, headers=headers))
    await stream.send_all(head + http.send(h11.Data(body)) + http.send(h11.EndOfMessage()))

    status, location, received = 0, "", bytearray()
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Response):
            status = event.status_code
            location = dict(event.headers).get(b"location", b"").decode("latin-1")
        elif isinstance(event, h11.Data):
            received += event.data
            if len(received) > MAX_RESPONSE_BYTES:
                raise ProtocolError(f"{address} sent more than {MAX_RESPONSE_BYTES:,} bytes")
        elif event is h11.NEED_DATA:
            data = await stream.receive_some()
            if not data and not status:
                raise ConnectError(
                    f"{address} closed the connection without an answer; "
                    "check that it is the broker's HTTP port"
                )
            http.receive_data(bytes(data))
    return Response(address, status, bytes(received), location)


def _follow(redirect: Response, target: str) -> tuple[tuple[Address, ...], str]:
    try:
        url = urlsplit(urljoin(f"{redirect.address}{target}", redirect.location))
        target = f"{url.path}?{url.query}" if url.query else url.path
        h11.Request(method="GET", target=target, headers=[("Host", "")])  # validates the target
        return parse_admin_url(f"{url.scheme}://{url.netloc}"), target
    except (ValueError, h11.LocalProtocolError) as error:
        raise ProtocolError(f"{redirect.address} sent an unusable redirect: {error}") from None
