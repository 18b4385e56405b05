"""Where a client finds a simulator that has no sockets, from its URL alone."""

from collections.abc import Callable
from typing import Any

# Under a reserved top-level domain, so that such a name can never mean a real host.
HOST_SUFFIX = ".in-memory.invalid"

# For each host and port, a function that returns a new trio stream or raises OSError.
listeners: dict[tuple[str, int], Callable[[], Any]] = {}
