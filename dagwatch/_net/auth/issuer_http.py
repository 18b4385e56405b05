"""HTTP to an OAuth 2 issuer: bounded in time and size, and careful where a secret goes.

It uses urllib and not the admin service's client, because an issuer is often outside the network,
behind the proxy that `https_proxy` names.
"""

import http.client
import socket
import ssl
import string
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urljoin, urlsplit

from ..._model.version import __version__
from ..dial import describe
from .security import require_client_context

_MAX_ANSWER_BYTES = 1024 * 1024
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}


class ExchangeError(Exception):
    """A request to the issuer has failed. Its text goes on from "the issuer <url>".

    That text may quote the issuer, and so must be cleared of secrets before it is shown.
    """


class Answer(NamedTuple):
    """An HTTP response that has been read whole, and the URL that gave it."""

    url: str
    status: int
    location: str | None
    body: bytes


def parse_issuer_url(url: str, context: object) -> str:
    """Check the options `issuer_url` and `ssl_context`."""
    example = "write it like https://login.example.com/realms/prod"
    # It is not quoted, since a secret may have been put in it or in its place.
    if any(mark in url for mark in "@?#"):
        raise ValueError(f"issuer_url must hold no credentials, query or fragment; {example}")
    if not (origin := origin_of(url)):
        raise ValueError(f"issuer_url must be https:// or http:// and a host; {example}")
    if context is not None:
        require_client_context(context)
        if not origin.startswith("https:"):
            raise ValueError(f"{origin} is not encrypted, so ssl_context= would have no effect")
    return url


def origin_of(url: str) -> str:
    """`scheme://host:port`, or nothing if this is no HTTP URL."""
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        port = _PORTS[parts.scheme] if parts.port is None else parts.port
        if parts.scheme in _PORTS and parts.hostname and not {"@", " "} & set(parts.netloc):
            host = parts.hostname.encode("idna").decode()
            return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    return ""


def follow(origin: str, reference: str) -> str:
    """The URL to which an answer from `origin` points, if it is safe to go there."""
    url = ""
    with suppress(ValueError):
        url = urljoin(origin, reference)
    if not (destination := origin_of(url)):
        raise ExchangeError("points to an address that is no HTTP URL")
    if origin_of(origin).startswith("https:") and not destination.startswith("https:"):
        raise ExchangeError(
            f"points to {destination}, which is not encrypted; have it name its https:// address"
        )
    return url


class Exchange(urllib.request.AbstractHTTPHandler):
    """The blocking HTTP requests for one token, which share a deadline. Use it in `with`.

    It is also urllib's handler for those requests. That lets it see their sockets, which a timer
    shuts down at the deadline.
    """

    def __init__(self, context: ssl.SSLContext | None, seconds: float) -> None:
        super().__init__()
        self._context, self._deadline = context, monotonic() + seconds
        self._sockets: list[socket.socket] = []
        # A socket's timeout is for each read, so an answer that trickles would never reach it.
        self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._hang_up)
        self._timer.daemon = True
        # With no other handlers, it follows no redirect and opens no other kind of URL.
        self._opener = urllib.request.OpenerDirector()
        self._opener.addheaders = [
            ("User-Agent", f"dagwatch/{__version__}"),
            ("Accept", "application/json"),
        ]
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(self)

    def __enter__(self) -> Self:
        try:
            self._timer.start()
        except RuntimeError as error:  # the process is at its limit of threads
            raise ExchangeError(f"cannot be asked: {error}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    @property
    def is_overdue(self) -> bool:
        return monotonic() >= self._deadline

    def get(self, url: str) -> Answer:
        return self._send_with_redirects(url, {}, None)

    def post(self, url: str, headers: dict[str, str], form: str) -> Answer:
        return self._send_with_redirects(url, headers, form.encode())

    def _send_with_redirects(self, url: str, headers: dict[str, str], form: bytes | None) -> Answer:
        for _ in range(_MAX_REDIRECTS + 1):
            answer = self._send(url, headers, form)
            if answer.status not in _REDIRECTS or answer.location is None:
                return answer
            url = follow(url, answer.location)
            if form is not None and origin_of(url) != origin_of(answer.url):
                raise ExchangeError(
                    f"redirects the token request to {origin_of(url)}, and the secret goes only "
                    "to the host that discovery names; have it name that one as token_endpoint"
                )
        raise ExchangeError("redirects too many times")

    def _send(self, url: str, headers: dict[str, str], form: bytes | None) -> Answer:
        try:
            parts = urlsplit(url)
            host = parts.netloc.encode("idna").decode()
            encoded = quote(parts._replace(netloc=host).geturl(), safe=string.punctuation)
            request = urllib.request.Request(encoded, form, headers)
            seconds = min(max(self._deadline - monotonic(), 0.001), threading.TIMEOUT_MAX)
            with self._opener.open(request, timeout=seconds) as response:
                body = response.read(_MAX_ANSWER_BYTES + 1)
                if len(body) > _MAX_ANSWER_BYTES:
                    raise ExchangeError(f"sent more than {_MAX_ANSWER_BYTES:,} bytes")
                if response.length or self.is_overdue:
                    raise ExchangeError("broke off its answer")
                return Answer(url, response.status, response.headers["Location"], body)
        except OSError as error:
            raise ExchangeError(_explain(error, origin_of(url))) from None
        except (http.client.HTTPException, ValueError):  # their words quote the answer
            raise ExchangeError(f"gave no valid HTTP answer at {origin_of(url)}") from None

    def _hang_up(self) -> None:
        for each in self._sockets:
            with suppress(OSError):
                # Not the method of an SSLSocket, which would drop its TLS state under the reader.
                socket.socket.shutdown(each, socket.SHUT_RDWR)

    # What urllib calls.

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(self._watched(http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        context: Any = self._context or ssl.create_default_context()
        if not issubclass(context.sslsocket_class, socket.socket):
            context = _ContextFromBeforeGevent(context)
        return self.do_open(self._watched(http.client.HTTPSConnection), request, context=context)

    def unknown_open(self, request: urllib.request.Request) -> None:
        raise ExchangeError(f"cannot be reached through a {request.type} proxy; use an HTTP one")

    def _watched(self, kind: Any) -> Any:
        """A kind of connection whose socket `_hang_up` can reach."""

        def response_on(connected: socket.socket, *arguments: Any, **options: Any) -> Any:
            self._sockets.append(connected)
            if self.is_overdue:
                self._hang_up()
            return http.client.HTTPResponse(connected, *arguments, **options)

        def connection(*arguments: Any, **options: Any) -> Any:
            made = kind(*arguments, **options)
            made.response_class = response_on
            return made

        return connection


class _ContextFromBeforeGevent:
    """Lets a context that was made before gevent's patching wrap gevent's sockets."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def wrap_socket(self, sock: socket.socket, server_hostname: str) -> ssl.SSLSocket:
        return ssl.SSLSocket(sock, server_hostname=server_hostname, _context=self._context)


def _explain(error: OSError, origin: str) -> str:
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"has a certificate at {origin} that is not trusted: {cause.verify_message.rstrip('.')}"
            "; if its authority (CA) is private, name that with OAuth2's ssl_context="
        )
    words = describe(cause) if isinstance(cause, BaseException) else cause
    return f"cannot be reached at {origin}: {words}"
