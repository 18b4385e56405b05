"""How every public object opens, reports and closes."""

import math
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import trio

from .._model.errors import DagwatchError, RequestTimeoutError
from .._model.log import log
from .._model.statistics import Statistics
from .pool import ConnectionPool
from .session import Session
from .settings import EventHandler, Settings
from .status import State, Status

# A call made for every message lets other tasks run this often, and not each time.
YIELD_INTERVAL_SECONDS = 0.001
# How long a close may take once its caller is cancelled or interrupted; the promise is 1 s.
_HURRIED_CLOSE_SECONDS = 0.8
# And once such a close has just run out of time, so that nested blocks do not add up.
_LAST_MOMENT_SECONDS = 0.01

ResourceT = TypeVar("ResourceT", bound="Resource")


class Resource:
    # The session on the service connection: for all but the client, a watch.
    _session: Session

    def __init__(
        self,
        pool: ConnectionPool,
        source: str,
        topic: str | None,
        on_event: EventHandler | None = None,
    ) -> None:
        self._pool = pool
        self._status = Status(source, topic, on_event or pool.settings.on_event, self._stop)
        self._orphaned = False  # its client is closed, so no answer can come
        self._unreported: DagwatchError | None = None
        self._late_open: trio.CancelScope | None = None

    def statistics(self) -> Statistics:
        """A snapshot of this object's state. It never raises."""
        return Statistics(**self._basic_statistics())

    @trio.lowlevel.enable_ki_protection
    async def aclose(self) -> None:
        """Finish what is under way, within `close_timeout`, and close. It may be repeated."""
        await self._close(hurried=False)
        self._raise_unreported()
        await trio.lowlevel.checkpoint()

    # What each kind of object may supply.

    async def _open(self) -> None:
        self._session.start()
        await self._settle()

    async def _open_patiently(self) -> None:
        """Without `fail_fast`: return at once, and go on opening in the background."""

        @trio.lowlevel.enable_ki_protection
        async def open_late() -> None:
            with scope:
                try:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    await self._open()
                except DagwatchError as error:
                    self._status.fail(error)
                else:
                    self._status.advance(State.OPEN)
                    self._status.wake()

        await self._pool.started.wait()
        scope = self._late_open = trio.CancelScope()
        if not self._status.is_closed:
            self._pool.start_soon(open_late)

    async def _flush(self) -> None:
        """Wait until all that the caller has handed over is confirmed."""

    def _release(self, cause: DagwatchError) -> None:
        """Let go of every other session, and of everything that is unconfirmed."""

    def _explain_opening(self) -> str:
        return "it is still opening"

    # The common part.

    async def _settle(self) -> None:
        """While opening, wait for every session that has been started."""
        settings, status = self._pool.settings, self._status
        timeout = settings.connect_timeout + settings.request_timeout
        while True:
            with trio.move_on_after(timeout if settings.fail_fast else math.inf):
                await status.wait_until(lambda: self._status.is_closed or status.is_ready)
            if self._status.is_closed or status.is_ready:
                break
            if not status.is_catching_up:
                raise RequestTimeoutError(f"{status.name} did not open: {status.waiting_for}")
        await self._abort_open_if_stopped()

    async def _abort_open_if_stopped(self) -> None:
        if self._late_open is None:
            self._status.check_open()
        else:  # a stop cancels it, and leaves the error for the caller
            await trio.lowlevel.checkpoint_if_cancelled()

    def _basic_statistics(self) -> dict[str, Any]:
        status = self._status
        is_opening = not (status.has_opened or self._status.is_closed)
        return {
            "connected": status.has_opened and not (self._status.is_closed or status.in_outage),
            "reconnects": status.reconnects,
            "error": status.error,
            "waiting_for": status.waiting_for or (self._explain_opening() if is_opening else None),
        }

    def _raise_unreported(self) -> None:
        error, self._unreported = self._unreported, None
        if self._status.error is not None and not self._status.error_was_raised:
            self._status.error_was_raised = True
            error = self._status.error
        if error is not None:
            raise error.with_traceback(None)

    def _begin_close(self) -> None:
        self._status.advance(State.CLOSING)
        self._status.wake()

    async def _close(self, *, hurried: bool) -> None:
        pool = self._pool
        timeout = pool.settings.close_timeout
        self._begin_close()
        if hurried:
            just_gave_up = trio.current_time() - pool.gave_up_at <= _LAST_MOMENT_SECONDS
            timeout = min(timeout, _LAST_MOMENT_SECONDS if just_gave_up else _HURRIED_CLOSE_SECONDS)
        try:
            with trio.move_on_after(timeout, shield=hurried) as limit:
                await self._wind_down()
            if hurried and limit.cancelled_caught:
                pool.gave_up_at = trio.current_time()
        except (trio.Cancelled, KeyboardInterrupt):
            if not hurried:
                await self._close(hurried=True)
            raise
        finally:
            self._stop(self._status.closed_error())

    async def _wind_down(self) -> None:
        if not self._status.is_closed:
            await self._flush()
            self._stop(self._status.closed_error())
            await self._status.wait_until(
                lambda: not self._status.unanswered_closes or self._orphaned
            )

    def _stop(self, cause: DagwatchError) -> None:
        if not self._status.is_closed:
            self._status.advance(State.CLOSED)
            if self._late_open is not None:
                self._late_open.cancel()
            self._status.forget_outage()
            self._release(cause)
            self._session.stop()


def status_of(resource: Resource) -> Status:
    """The status of a public object, for the layers that wrap it."""
    return resource._status


def settings_of(resource: Resource) -> Settings:
    """The options of the client that a public object belongs to."""
    return resource._pool.settings


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def opened(resource: ResourceT) -> AsyncIterator[ResourceT]:
    """Holds no cancel scope over the body, so blocks may end in any order and in any task."""
    try:
        status = resource._status
        if resource._pool.settings.fail_fast:
            await resource._open()
        else:
            status.fails_fast = False
            await resource._open_patiently()
        status.fails_fast = False
        if resource._late_open is None:
            status.advance(State.OPEN)
        yield resource
    except BaseException as error:
        # The body's exception wins. A cancellation that is dropped here is raised again later.
        with suppress(trio.Cancelled):
            await resource._close(hurried=resource._status.fails_fast or _is_interruption(error))
        try:
            resource._raise_unreported()
        except DagwatchError as outranked:
            if outranked is not error:
                log.warning("while leaving %s: %s", resource._status.name, outranked)
        raise
    await resource.aclose()


def _is_interruption(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_interruption, error.exceptions))
    return isinstance(error, trio.Cancelled | KeyboardInterrupt)


# The event loop that the caller runs.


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
