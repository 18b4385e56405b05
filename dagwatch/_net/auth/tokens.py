"""Tokens: where they come from, and how they are kept out of everything that people read."""

import base64
import inspect
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import trio

from ..._model.errors import AuthError
from .. import worker_threads

HIDDEN = "<hidden>"
# Visible ASCII, which is safe in an HTTP header. A quote or a backslash is a slip in copying.
_WELL_FORMED = re.compile(r"[!#-\[\]-~]+")
_MAX_CHARACTERS = 64 * 1024
# A shorter token could be a part of any word, so it is hidden only where it stands alone.
_DISTINCTIVE_CHARACTERS = 8
_COULD_BE_SECRET = re.compile(r"eyJ[\w.-]+|[\w+=-]{20,}")
# Token functions have a limit of their own, so that calls that hang cannot use up trio's threads.
_MAX_THREADS = 16


class Token:
    """A token or another secret, which only `reveal` shows. An empty one means none."""

    __slots__ = ("_text",)

    def __init__(self, text: str = "") -> None:
        self._text = text

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Strip and check a token's text.

        Raises:
            ValueError: Its text goes on from the name of the token's source, as in "is empty".
        """
        text = text.strip()
        if not text:
            raise ValueError("is empty")
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"is longer than {_MAX_CHARACTERS:,} characters")
        if not _WELL_FORMED.fullmatch(text):
            raise ValueError(
                "holds a space, a line break, a quote or another character that no token has"
            )
        return cls(text)

    def __bool__(self) -> bool:
        return bool(self._text)

    def __repr__(self) -> str:
        return f"Token({HIDDEN if self else ''})"

    def reveal(self) -> str:
        return self._text

    def hide_in(self, text: str) -> str:
        """The text, with this token and its longer parts replaced by `HIDDEN`."""
        if not self:
            return text
        if len(self._text) < _DISTINCTIVE_CHARACTERS:
            return re.sub(rf"(?<!\w){re.escape(self._text)}(?!\w)", HIDDEN, text)
        text = text.replace(self._text, HIDDEN)
        for part in self._text.split("."):  # such as the signature of a JWT alone
            if len(part) >= 2 * _DISTINCTIVE_CHARACTERS:
                text = text.replace(part, HIDDEN)
        return text

    def expires_at(self) -> datetime | None:
        """The time in its `exp` claim, if it is a JWT that has one."""
        try:
            claims = json.loads(base64.urlsafe_b64decode(self._text.split(".")[1] + "=="))
            return datetime.fromtimestamp(claims["exp"], UTC)
        except (ValueError, LookupError, TypeError, OverflowError, OSError, RecursionError):
            return None

    def expired_at(self) -> datetime | None:
        """When it expired, if it is a JWT that has. A broker never names that as the cause."""
        expiry = self.expires_at()
        return expiry if expiry and expiry <= datetime.now(UTC) else None


NO_TOKEN = Token()


class TokenCache(ABC):
    """A source that keeps its token between calls, and is told when a broker rejects that."""

    @abstractmethod
    async def _fetch(self, seconds: float) -> Token:
        """Return a token within that time, or raise AuthError."""

    @abstractmethod
    def _discard(self, token: Token) -> None:
        """Do not serve this token again."""

    @abstractmethod
    def _rejection_remedy(self) -> str:
        """What to check when a broker rejects a token that has not expired."""


TokenOption = str | TokenCache | Callable[[], str] | Callable[[], Awaitable[str]]


class TokenSource:
    """Gives each connection and admin request its token, from whatever `token=` was.

    A string is used as it is, and a `TokenCache` is asked. A function is called each time: a plain
    one in a thread, since it may block, and an async one in the caller's task.
    """

    def __init__(self, option: TokenOption | None) -> None:
        self._latest = NO_TOKEN
        self._cache = option if isinstance(option, TokenCache) else None
        self._function = option if callable(option) else None
        self._threads = trio.CapacityLimiter(_MAX_THREADS)
        if isinstance(option, str):
            try:
                self._latest = Token.parse(option)
            except ValueError as fault:
                raise ValueError(f"token {fault}; give the bare token, or None") from None
        elif option is not None and not self.can_renew:
            kind = type(option).__name__
            raise TypeError(f"token must be an OAuth2, a str or a function, not {kind}")

    @property
    def can_renew(self) -> bool:
        return self._function is not None or self._cache is not None

    @property
    def rejection_remedy(self) -> str:
        if self._cache is not None:
            return self._cache._rejection_remedy()
        return "check that the token is whole, has not expired and is for this cluster"

    def discard(self, token: Token) -> None:
        """A broker has rejected or challenged this token, so `fetch` must not reuse it."""
        if self._cache is not None:
            self._cache._discard(token)

    async def fetch(self, seconds: float) -> Token:
        """Return the token to present now, which is `NO_TOKEN` if none was given.

        Raises:
            AuthError: There was none within `seconds`. It is retryable, unless an issuer has
                refused the client.
        """
        if self._cache is not None:
            return await self._cache._fetch(seconds)
        if self._function is None:
            return self._latest
        fault = f"gave no answer within {seconds:g} s"
        with trio.move_on_after(seconds):
            try:
                answer = await self._call(self._function)
            except AuthError as explained:
                raise retryable_error(self._latest.hide_in(str(explained))) from None
            except Exception as error:
                # Not chained, since its words may hold a token that we have not been given yet.
                words = hide_possible_tokens(self._latest.hide_in(str(error)))
                fault = f"raised {type(error).__name__}" + (f" ({words})" if words else "")
            else:
                fault = self._accept(answer)
        if fault:
            raise retryable_error(f"the token function {fault}; it must return the token as a str")
        return self._latest

    async def _call(self, function: Callable[[], object]) -> object:
        if inspect.iscoroutinefunction(function) or clock_jumps():
            answer = function()
        else:
            # In a list, because trio refuses a coroutine, which a lambda may well return.
            (answer,) = await worker_threads.run(lambda: [function()], self._threads)
        return await answer if inspect.isawaitable(answer) else answer

    def _accept(self, answer: object) -> str:
        """Keep a function's answer as the latest token, or return what is wrong with it."""
        if not isinstance(answer, str):
            return f"returned {type(answer).__name__}"
        try:
            self._latest = Token.parse(answer)
        except ValueError as fault:
            return f"returned text that {fault}"
        return ""


def hide_possible_tokens(text: str) -> str:
    """Hide whatever looks like a secret, in a text that may hold one that we have not seen."""
    return _COULD_BE_SECRET.sub(HIDDEN, text)


def retryable_error(message: str) -> AuthError:
    error = AuthError(message)
    error.retryable = True
    return error


def clock_jumps() -> bool:
    """Whether trio runs on a test's mock clock, which jumps ahead whenever all tasks wait.

    It would jump to the deadline while we wait for a thread, so the callers block instead.
    """
    return getattr(trio.lowlevel.current_clock(), "autojump_threshold", math.inf) != math.inf
