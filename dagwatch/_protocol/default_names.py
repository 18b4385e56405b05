"""The name that a producer or consumer gives the broker, unless the application chooses one.

It is here because the simulator must replace `owner`: a broker hashes and stores these names, so a
seed would otherwise run differently in each process.
"""

import os
import platform
import re
import secrets

_MAX_HOST_LENGTH = 63


def default_name() -> str:
    """Make `<host>-<pid>-<random>`, so that an operator can find the name's owner.

    The random part alone makes it unique, since containers can share both of the others.
    """
    return f"{owner()}-{secrets.token_hex(8)}"


def owner() -> str:
    """Return `<host>-<pid>`, or the prefix that the environment gives to keep the host private.

    It is not cached, since a forked child has another pid.
    """
    if prefix := os.environ.get("DAGWATCH_NAME_PREFIX"):
        return _plain(prefix)
    host = platform.node()
    # A producer's name is stored with every entry, so a domain is left out. An IP address has none.
    if not host.replace(".", "").isdecimal():
        host = host.partition(".")[0]
    return f"{_plain(host)}-{os.getpid()}"


def _plain(text: str) -> str:
    """Shorten text, and keep only characters that need no quoting in a URL or a shell."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:_MAX_HOST_LENGTH].strip("-") or "unknown"
