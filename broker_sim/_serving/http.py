"""HTTP for the admin port: one request and one response on each connection, through h11."""

import html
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
    """The parts of an HTTP request that the admin service looks at."""

    method: str
    target: str
    content_type: str
    authorization: bytes
    body: bytes = b""
    accept: str = ""


class Response(NamedTuple):
    """An HTTP status, with a `document` to send as JSON, a `location`, or a `page` and its type."""

    status: int
    document: object = None
    location: str | None = None
    page: tuple[str, str] | None = None


def failure(status: int, reason: str) -> Response:
    """An error response, with the body that Pulsar gives one."""
    return Response(status, {"reason": reason})


def failure_page(request: Request, status: int, reason: str) -> Response:
    """An error response as Pulsar's web server makes it, for the routes that leave that to it.

    A client that accepts JSON gets what looks like it, but is escaped as HTML and keeps its
    newlines.
    """
    text = html.escape(reason)
    if request.accept.startswith("application/json"):
        fields = f'"message":"{text}",\n"url":"{html.escape(request.target)}",\n"status":"{status}"'
        return Response(status, page=(f"{{\n{fields}\n}}", "application/json"))
    page = (
        f"<html>\n<head>\n<title>Error {status} {text}</title>\n</head>\n<body>\n"
        f"<h2>HTTP ERROR {status} {text}</h2>\n<table>\n"
        f"<tr><th>STATUS:</th><td>{status}</td></tr>\n"
        f"<tr><th>MESSAGE:</th><td>{text}</td></tr>\n</table>\n</body>\n</html>\n"
    )
    return Response(status, page=(page, "text/html;charset=iso-8859-1"))


def internal_error(cause: str) -> Response:
    """The 500 with which Pulsar reports an exception that it has no status for."""
    heading = "--- An unexpected error occurred in the server ---"
    return failure(500, f"\n {heading}\n\nMessage: {cause}\n\nStacktrace:\n")


DONE = Response(204)
NO_ROUTE = failure(404, "HTTP 404 Not Found")


async def serve_http(stream: trio.abc.Stream, respond: Callable[[Request], Response]) -> None:
    """Read one request and write its response. The caller then closes the stream."""
    http, method = h11.Connection(h11.SERVER), ""
    with trio.move_on_after(_TIMEOUT_SECONDS), suppress(trio.BrokenResourceError, EOFError):
        try:
            request = await _read_head(stream, http)
            method = request.method
            response = respond(request._replace(body=await _read_body(stream, http)))
        except h11.RemoteProtocolError as error:
            response = failure(error.error_status_hint, str(error))
        await stream.send_all(_encode(http, response, with_body=method != "HEAD"))


async def _read_head(stream: trio.abc.Stream, http: h11.Connection) -> Request:
    event = await _next_event(stream, http)
    if not isinstance(event, h11.Request):
        raise EOFError  # the client left without a request
    headers = dict(event.headers)
    return Request(
        event.method.decode("latin-1"),
        event.target.decode("latin-1"),
        headers.get(b"content-type", b"").decode("latin-1"),
        headers.get(b"authorization", b""),
        accept=headers.get(b"accept", b"").decode("latin-1"),
    )


async def _read_body(stream: trio.abc.Stream, http: h11.Connection) -> bytes:
    body = bytearray()
    while isinstance(event := await _next_event(stream, http), h11.Data):
        body += event.data
        if len(body) > _MAX_BODY_BYTES:
            raise h11.RemoteProtocolError("the body is too large", error_status_hint=413)
    return bytes(body)


async def _next_event(stream: trio.abc.Stream, http: h11.Connection) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(bytes(await stream.receive_some()))
    return event


def _encode(http: h11.Connection, response: Response, *, with_body: bool) -> bytes:
    body = b"" if response.document is None else json.dumps(response.document).encode()
    content_type = "application/json"
    if response.page is not None:
        text, content_type = response.page
        body = text.encode("ascii", errors="xmlcharrefreplace")
    headers = [("Connection", "close")]
    if response.status != HTTPStatus.NO_CONTENT:
        headers += [("Content-Type", content_type), ("Content-Length", str(len(body)))]
    if response.location:
        headers.append(("Location", response.location))
    reason = HTTPStatus(response.status).phrase
    events = (
        h11.Response(status_code=response.status, reason=reason, headers=headers),
        h11.Data(body if with_body else b""),
        h11.EndOfMessage(),
    )
    return b"".join(http.send(event) for event in events)
