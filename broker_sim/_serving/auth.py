"""Which tokens the brokers accept."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Protocol

import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import NO_REQUEST_ID, PROTOCOL_VERSION, ServerError
from dagwatch._protocol.frames import Command

# Pulsar has one interval for both, of 60 s by default. A test should not have to wait that long.
_CHECK_SECONDS, _ANSWER_SECONDS = 1, 60


class Tokens:
    """With no mapping, authentication is off and anyone is let in."""

    def __init__(self, lifetimes: Mapping[str, float] | None) -> None:
        self.are_required = lifetimes is not None
        if lifetimes is not None and not (
            isinstance(lifetimes, Mapping)
            and all(isinstance(token, str) and token for token in lifetimes)
            and all(isinstance(s, int | float) and s >= 0 for s in lifetimes.values())
        ):
            raise ValueError("tokens must map each token to its lifetime: seconds, or math.inf")
        now = trio.current_time()
        self._expiry = {token.encode(): now + s for token, s in (lifetimes or {}).items()}

    def accept(self, token: bytes) -> bool:
        return not self.are_required or trio.current_time() < self._expiry.get(token, -math.inf)

    def expire(self, token: str) -> None:
        if token.encode() not in self._expiry:
            raise ValueError("That token is not among those given to open_simulator")
        self._expiry[token.encode()] = -math.inf


def token_in(command: schema.Connect | schema.AuthData) -> bytes:
    return command.auth_data if command.auth_method_name == "token" else b""


class _Peer(Protocol):
    """What authentication needs of a `Peer`."""

    is_closing: bool

    def send(self, command: Command) -> None: ...

    def send_and_close(self, command: Command) -> None: ...


class Authentication:
    def __init__(self, peer: _Peer, tokens: Tokens) -> None:
        self._peer, self._tokens = peer, tokens
        self._token: bytes | None = None
        self._can_refresh = False
        self._answered = trio.Event()

    def begin(self, command: schema.Connect) -> bool:
        self._can_refresh = command.feature_flags.supports_auth_refresh
        return self._authenticate(token_in(command))

    def refresh(self, command: schema.AuthResponse) -> None:
        """A good answer gets no reply."""
        self._answered.set()
        self._authenticate(token_in(command.response))

    async def watch_expiry(self) -> None:
        while self._tokens.are_required and not self._peer.is_closing:
            await trio.sleep(_CHECK_SECONDS)
            expired = self._token is not None and not self._tokens.accept(self._token)
            if expired and not (self._can_refresh and await self._challenge()):
                raise EOFError

    async def _challenge(self) -> bool:
        self._answered = trio.Event()
        challenge = schema.AuthData(auth_method_name="token", auth_data=b"PulsarAuthRefresh")
        self._peer.send(
            schema.AuthChallenge(challenge=challenge, protocol_version=PROTOCOL_VERSION)
        )
        with trio.move_on_after(_ANSWER_SECONDS):
            await self._answered.wait()
        return self._answered.is_set()

    def _authenticate(self, token: bytes) -> bool:
        if self._tokens.accept(token):
            self._token = token
            return True
        code, reason = ServerError.AuthenticationError, "Failed to authenticate"
        self._peer.send_and_close(
            schema.Error(request_id=NO_REQUEST_ID, error=code, message=reason)
        )
        return False


def role_of(token: bytes) -> str | None:
    """A JWT's `sub`, whatever its signature, or else the token's own text. None without a token."""
    try:
        _, claims, _ = token.split(b".")
        return str(json.loads(base64.urlsafe_b64decode(claims + b"=="))["sub"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return token.decode(errors="replace") or None
