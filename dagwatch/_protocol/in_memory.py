"""The registry through which a client reaches a simulator that has no sockets.

The simulator enters its brokers here, and the client looks here instead of dialling when a URL's
host ends in `HOST_SUFFIX`. It lives in this package because that is all that the two share.
"""

from collections.abc import Callable
from typing import Any

# Under a reserved top-level domain, so that such a name can never mean a real host.
HOST_SUFFIX = ".in-memory.invalid"

# For each host and port, a function that returns a new trio stream or raises OSError.
listeners: dict[tuple[str, int], Callable[[], Any]] = {}
