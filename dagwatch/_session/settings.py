"""The options of `open_client`, checked once and then shared by all that the client opens."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

from .._model.addresses import Address
from .._model.arguments import require_bool, require_seconds
from .._model.events import Event
from .._model.names import parse_label
from .._net.connection import ConnectionSettings
from .reconnect import Backoff

EventHandler = Callable[[Event], object]


def is_plain_function(value: object) -> TypeGuard[Callable[..., Any]]:
    """Whether a value can be called and is not an `async def`, whose body a call would not run."""
    return callable(value) and not inspect.iscoroutinefunction(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings(ConnectionSettings):
    """A client's options. `open_client` explains each. A connection sees only the base class."""

    addresses: tuple[Address, ...]
    listener: str | None
    reader_prefix: str | None
    close_timeout: float
    backoff: Backoff
    fail_fast: bool
    on_event: EventHandler | None

    def __post_init__(self) -> None:
        for name in ("connect_timeout", "request_timeout", "keepalive", "close_timeout"):
            require_seconds(name, getattr(self, name))
        for name in ("listener", "reader_prefix"):
            if getattr(self, name) is not None:
                parse_label(name, getattr(self, name))
        if not isinstance(self.backoff, Backoff):
            raise TypeError(f"backoff must be a Backoff, not {type(self.backoff).__name__}")
        require_bool("fail_fast", self.fail_fast)
        if self.on_event is not None and not is_plain_function(self.on_event):
            raise TypeError("on_event must be a plain function, not an async one or another value")
