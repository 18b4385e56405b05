"""OAuth 2 client credentials: the public object, and its cache of one token.

One object may serve many clients, on any threads and event loops. So its state is under a thread
lock, and a request to the issuer runs in a thread of its own, which everyone who needs a token
waits for and nobody's cancellation ends. A token passes through three stages:

    fresh     It is served at once.
    ageing    In the last quarter of its life a new one is requested. If that fails or is slow, the
              old one is served.
    expired   Callers wait for the issuer, and get its failure. A token that a broker has rejected
              or challenged comes here at once.
"""

import _thread
import os
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Self

import trio

from ..._model.errors import AuthError
from ..._model.log import log
from .. import worker_threads
from .key_file import Credentials, KeyFile, require_text
from .tokens import NO_TOKEN, Token, TokenCache, clock_jumps

if TYPE_CHECKING:
    from .issuer import Failure


# A token is fresh, and then usable, for these shares of its lifetime. The last 2% are left for its
# way to the broker.
_FRESH_SHARE, _USABLE_SHARE = 0.75, 0.98
# How long an early renewal may hold callers up, and the pause after one that failed.
_EARLY_WAIT_SECONDS, _EARLY_PAUSE_SECONDS = 1, 5


class _Request:
    """One request to the issuer, for which tasks on any number of event loops may wait.

    It takes no lock, since under gevent a lock would make an I/O thread wait for a greenlet.
    """

    def __init__(self, started_at: float, seconds: float) -> None:
        self.started_at, self.seconds = started_at, seconds  # by `monotonic`
        self._process = os.getpid()
        self._outcome: Token | Failure | None = None
        self._wakers: list[Callable[[], object]] = []

    def is_lost(self, now: float) -> bool:
        """Whether it is overdue, or its thread was left behind in the parent of a fork."""
        return now > self.started_at + self.seconds or self._process != os.getpid()

    def finish(self, outcome: "Token | Failure") -> None:
        self._outcome = outcome
        for wake in self._wakers.copy():
            with suppress(trio.RunFinishedError):
                wake()

    async def wait(self, seconds: float) -> "Token | Failure | None":
        """The outcome, or None if there is none in that time."""
        # Each waker is added before the outcome is read, so `finish` cannot come in between.
        if clock_jumps():
            self._wakers.append((finished := threading.Event()).set)
            if self._outcome is None:
                finished.wait(seconds)
        else:
            loop, done = trio.lowlevel.current_trio_token(), trio.Event()
            self._wakers.append(partial(loop.run_sync_soon, done.set))
            if self._outcome is None:
                with trio.move_on_after(seconds):
                    await done.wait()
        return self._outcome


class OAuth2(TokenCache):
    """Gets tokens from an OAuth 2 issuer by the client credentials grant. Pass it as `token=`.

    It needs the extra `dagwatch[oauth2]`. It dials nothing until a token is needed, and any number
    of clients, threads and event loops may share it. It keeps one token, and asks for another when
    that is needed in the last quarter of its life, or has been rejected by a broker. If there is
    none to be had, the client that needs it gets an `AuthError`.

    Args:
        issuer_url: Such as `https://login.example.com/realms/prod`. Its discovery document names
            the token endpoint.
        client_id: The application's name at the issuer.
        client_secret: Its secret, which no error, log line or `repr` shows.
        audience: The cluster's name at the issuer, if the issuer wants one.
        scope: Scopes, separated by spaces.
        ssl_context: For the issuer alone. By default the system's authorities are trusted.

    Raises:
        ValueError: An argument is empty or malformed.
        ModuleNotFoundError: The extra is not installed.

    Example:
        login = dagwatch.OAuth2(
            "https://login.example.com/realms/prod", client_id="billing", client_secret=secret
        )
        async with dagwatch.open_client("pulsar+ssl://broker:6651", token=login) as client:
            ...
    """

    def __init__(
        self,
        issuer_url: str,
        *,
        client_id: str,
        client_secret: str,
        audience: str | None = None,
        scope: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        from .issuer import Issuer  # only now, since it needs the extra

        self._credentials = Credentials.parse(client_id, client_secret)
        self._key_file: Path | None = None
        self._issuer = Issuer(
            require_text("issuer_url", issuer_url),
            None if audience is None else require_text("audience", audience),
            None if scope is None else require_text("scope", scope),
            ssl_context,
        )
        self._lock = _thread.RLock()  # a real one, which gevent does not replace
        self._token = NO_TOKEN
        self._renew_at = self._usable_until = 0.0
        self._request: _Request | None = None
        self._has_had_token = False

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        issuer_url: str | None = None,
        audience: str | None = None,
        scope: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> Self:
        """Make an `OAuth2` from Pulsar's JSON key file, with its `client_id` and `client_secret`.

        The id and the secret are read again for each new token, so a replaced file is taken up.

        Args:
            path: The key file.
            issuer_url: As for `OAuth2`. By default it is the file's, which must then have one.
            audience: As for `OAuth2`. By default it is the file's, if that has one.
            scope: Likewise.
            ssl_context: For the issuer alone. By default the system's authorities are trusted.

        Raises:
            OSError: The file cannot be read.
            ValueError: It is no key file, no issuer is named, or an argument is malformed.
            ModuleNotFoundError: The extra `dagwatch[oauth2]` is not installed.

        Example:
            login = dagwatch.OAuth2.from_file("key.json", audience="urn:pulsar:prod")
        """
        if os.fspath(path).lstrip().startswith(("{", "data:")):  # an OSError would quote the secret
            raise ValueError("path must name the key file, and not hold its contents")
        file = Path(path).absolute()
        return cls._from_key(KeyFile.read(file), file, issuer_url, audience, scope, ssl_context)

    @classmethod
    def _from_key(
        cls,
        key: KeyFile,
        file: Path | None,
        issuer_url: str | None,
        audience: str | None,
        scope: str | None,
        ssl_context: ssl.SSLContext | None,
    ) -> Self:
        if (issuer_url := key.issuer_url if issuer_url is None else issuer_url) is None:
            raise ValueError(f'{key.name} has no "issuer_url"; add it, or name it with issuer_url=')
        oauth2 = cls(
            issuer_url,
            client_id=key.credentials.client_id,
            client_secret=key.credentials.secret.reveal(),
            audience=key.audience if audience is None else audience,
            scope=key.scope if scope is None else scope,
            ssl_context=ssl_context,
        )
        if file is not None and file.is_file():  # a pipe can be read only once
            oauth2._key_file = file
        return oauth2

    def __repr__(self) -> str:
        return f"OAuth2({self._issuer.url!r}, client_id={self._credentials.client_id!r})"

    async def _fetch(self, seconds: float) -> Token:
        await trio.lowlevel.checkpoint()
        with self._lock:
            now = monotonic()
            if now < self._renew_at and (token := self._usable_token()):
                return token
            request = under_way = self._request
            if request is None or request.is_lost(now):
                request = self._request = _Request(now, seconds)
        if request is not under_way:
            self._start(request)

        outcome, early_wait = None, 0.0
        if self._usable_token():
            early_wait = max(0, min(seconds, request.started_at + _EARLY_WAIT_SECONDS - now))
            outcome = await request.wait(early_wait)
            if not isinstance(outcome, Token) and (token := self._usable_token()):
                return token
        outcome = outcome or await request.wait(seconds - early_wait)
        if isinstance(outcome, Token):
            return outcome
        failure = outcome or self._issuer.no_answer(seconds)
        error = AuthError(failure.message)
        # A key file that has worked may be in the middle of a rotation.
        may_be_replaced = self._key_file is not None and self._has_had_token
        error.retryable = not failure.is_refusal or may_be_replaced
        raise error

    def _discard(self, token: Token) -> None:
        with self._lock:
            if token.reveal() == self._token.reveal():  # it may have been renewed meanwhile
                self._token = NO_TOKEN

    def _rejection_remedy(self) -> str:
        return (
            f"the token came from {self._issuer.url}, so check that the cluster trusts that "
            "issuer, and that the audience and the scope are the ones it wants"
        )

    def _usable_token(self) -> Token:
        return self._token if monotonic() < self._usable_until else NO_TOKEN

    def _start(self, request: _Request) -> None:
        try:
            worker_threads.start(partial(self._run, request), "dagwatch-oauth2")
        except RuntimeError as error:  # the process is at its limit of threads
            self._fail(request, self._issuer.not_asked(error))

    def _run(self, request: _Request) -> None:
        """On the request's own thread: ask the issuer, and keep the token that it gives."""
        from .issuer import Failure

        try:
            if self._key_file is not None:
                self._credentials = KeyFile.read(self._key_file).credentials
        except (OSError, ValueError) as error:
            self._fail(request, self._issuer.not_asked(error))
            return
        answer = self._issuer.request_token(self._credentials, request.seconds)
        if isinstance(answer, Failure):
            self._fail(request, answer)
            return
        with self._lock:
            self._token, self._has_had_token = answer.token, True
            self._renew_at = request.started_at + answer.lifetime * _FRESH_SHARE
            self._usable_until = request.started_at + answer.lifetime * _USABLE_SHARE
            self._forget(request)
        log.debug("got a token for %g s from %s", answer.lifetime, self._issuer.url)
        request.finish(answer.token)

    def _fail(self, request: _Request, failure: "Failure") -> None:
        with self._lock:
            self._renew_at = max(self._renew_at, monotonic() + _EARLY_PAUSE_SECONDS)
            self._forget(request)
        if self._usable_token():  # no caller gets an error then, so it is logged
            log.warning("the token is still valid, but was not renewed: %s", failure.message)
        request.finish(failure)

    def _forget(self, request: _Request) -> None:
        if self._request is request:  # one that is overdue may have been replaced
            self._request = None
