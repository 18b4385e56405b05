"""Lets code within a handler tell a cancellation by `handler_timeout` from any other."""

from collections.abc import Callable
from contextvars import ContextVar

# While `process` awaits a handler that has a timeout, this tests whether the timeout has expired.
has_timed_out: ContextVar[Callable[[], bool]] = ContextVar("has_timed_out", default=lambda: False)
