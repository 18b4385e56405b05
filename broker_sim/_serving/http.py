"""One HTTP request and its JSON response."""

import json
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

_MAX_BODY_BYTES = 1024 * 1024
_TIMEOUT_SECONDS = 30


class Request(NamedTuple):
    method: str
    target: str
    content_type: str
    authorization: bytes
    body: bytes


class Response(NamedTuple):
    status: int
    document: object = None
    location: str | None = None


def failure(status: int, reason: str) -> Response:
    return Response(status, {"reason": reason})


async def serve_http(stream: trio.abc.Stream, respond: Callable[[Request], Response]) -> None:
    http = h11.Connection(h11.SERVER)
    with trio.move_on_after(_TIMEOUT_SECONDS), suppress(trio.BrokenResourceError, EOFError):
        try:
            response = respond(await _read(stream, http))
        except h11.RemoteProtocolError as error:
            response = failure(error.error_status_hint, str(error))
        await stream.send_all(_encode(response))


async def _read(stream: trio.abc.Stream, http: h11.Connection) -> Request:
    request, body = Request("", "", "", b"", b""), bytearray()
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Request):
            headers = dict(event.headers)
            request = Request(
                event.method.decode(),
                event.target.decode("latin-1"),
                headers.get(b"content-type", b"").decode("latin-1"),
                headers.get(b"authorization", b""),
                b"",
            )
        elif isinstance(event, h11.Data):
            body += event.data
            if len(body) > _MAX_BODY_BYTES:
                raise h11.RemoteProtocolError("the body is too large", error_status_hint=413)
        elif event is h11.NEED_DATA:
            http.receive_data(bytes(await stream.receive_some()))
        else:
            raise EOFError
    return request._replace(body=bytes(body))


def _encode(response: Response) -> bytes:
    body = b"" if response.document is None else json.dumps(response.document).encode()
    lines = [
        f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}",
        "Connection: close",
    ]
    if response.status != 204:
        lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    if response.location:
        lines.append(f"Location: {response.location}")
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body
