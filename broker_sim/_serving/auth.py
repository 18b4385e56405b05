"""Token authentication: which tokens are valid, and what happens when one expires.

A client presents its token in CONNECT, and a bad one closes the connection with
AuthenticationError. When an accepted token expires, the broker sends AUTH_CHALLENGE and waits for a
fresh one. It closes the connection if the client has not said that it can refresh, or does not
answer in time.
"""

import base64
import json
import math
from collections.abc import Mapping
from typing import Protocol

import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import NO_REQUEST_ID, PROTOCOL_VERSION, ServerError
from dagwatch._protocol.frames import Command

# How often expiry is checked, and how long an answer may take. Pulsar has one setting for both, of
# 60 s by default, but a test should not have to wait that long for a challenge.
_CHECK_SECONDS, _ANSWER_SECONDS = 1, 60


class Tokens:
    """The tokens that the cluster accepts, each until its expiry.

    With `lifetimes` of None, authentication is off and anyone is let in.
    """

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
    """One connection's token, from the handshake through each refresh."""

    def __init__(self, peer: _Peer, tokens: Tokens) -> None:
        self._peer, self._tokens = peer, tokens
        self._token: bytes | None = None
        self._can_refresh = False
        self._answered = trio.Event()

    def begin(self, command: schema.Connect) -> bool:
        """Check the token of a CONNECT. If it is bad, close the connection and return False."""
        self._can_refresh = command.feature_flags.supports_auth_refresh
        return self._authenticate(token_in(command))

    def refresh(self, command: schema.AuthResponse) -> None:
        """Check the answer to a challenge. As on Pulsar, a good one gets no reply."""
        self._answered.set()
        self._authenticate(token_in(command.response))

    async def watch_expiry(self) -> None:
        """Challenge the client at each expiry. Raises EOFError to close the connection."""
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
    """The role that a token stands for, or None if the token is empty.

    That is a JWT's `sub`, whatever its signature, or else the token's own text.
    """
    try:
        _, claims, _ = token.split(b".")
        return str(json.loads(base64.urlsafe_b64decode(claims + b"=="))["sub"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return token.decode(errors="replace") or None
