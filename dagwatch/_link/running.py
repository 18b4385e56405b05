"""The event loop that the caller runs."""

import sys
from contextvars import ContextVar

import trio

# A face checks the arguments on its caller's thread, and enters the block on a thread of its own.
for_a_face = ContextVar("for_a_face", default=False)


def require_trio(function: str) -> None:
    """Explain a call from asyncio, which would otherwise fail deep inside trio."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or for_a_face.get() or trio.lowlevel.in_trio_task():
        return
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise RuntimeError(
        f"dagwatch.{function} needs trio; under asyncio, use dagwatch.aio.{function}"
    )
