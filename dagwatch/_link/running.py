"""The event loop that the caller runs."""

import sys

import trio


def require_trio(function: str) -> None:
    """Explain a call from asyncio, which would otherwise fail deep inside trio."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or trio.lowlevel.in_trio_task():
        return
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise RuntimeError(
        f"dagwatch.{function} needs trio: call it under trio.run(). "
        "dagwatch.aio, for asyncio, is not available yet"
    )
