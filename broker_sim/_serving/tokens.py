"""Which tokens the brokers accept."""

import math
from collections.abc import Mapping

import trio

from dagwatch._protocol import schema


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
