"""How a resource opens and closes. The client, watches, producers and consumers are resources.

    OPENING --> OPEN --> CLOSING --> CLOSED        (a fatal error leads straight to CLOSED)

`opened` is the `async with` block around each of them. Opening starts the resource's sessions and
waits for them to attach; with `fail_fast=False` that happens in the background (`reconnect.py`).

Closing has four steps, of which the second and the last share one deadline:

    1. refuse new work                     `_begin_close`
    2. wait for sends and acks under way   `_flush`
    3. stop every session                  `_stop`, which calls `_release`
    4. wait for the brokers to answer the closing commands

The deadline is `close_timeout`. A *quick* close has less than a second, and is shielded. It follows
a cancellation, Ctrl-C or a failed open. No error is lost: if no call has raised it, the close does,
or logs it if the block is already being left with an exception.
"""

import math
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import trio

from .._model.errors import DagwatchError, RequestTimeoutError
from .._model.log import log
from .._model.statistics import Statistics
from .pool import ConnectionPool
from .session import Session
from .settings import EventHandler, Settings
from .status import State, Status, Wait

# A call made for every message lets other tasks run this often, and not each time.
YIELD_INTERVAL_SECONDS = 0.001
# How long a close may take once its caller is cancelled or interrupted; the promise is 1 s.
_QUICK_CLOSE_SECONDS = 0.8
# The limit once such a close has just run out of time, so that nested blocks do not add up.
_REPEATED_QUICK_CLOSE_SECONDS = 0.01

ResourceT = TypeVar("ResourceT", bound="Resource")


class Resource:
    """The base of the client, the watches, the producer and the consumers."""

    # The session on the service connection. A producer's or a consumer's is its DAG watch.
    _session: Session
    # True while its open waits for another client to leave. That is no stall, but needs explaining.
    _is_standing_by = False

    def __init__(
        self,
        pool: ConnectionPool,
        source: str,
        topic: str | None,
        on_event: EventHandler | None = None,
    ) -> None:
        self._pool = pool
        self._status = Status(source, topic, on_event or pool.settings.on_event, self._on_failure)
        self._failed_at: float | None = None  # from a fatal error until the application closes it
        self._client_is_closed = False  # if so, no answer to a closing command can come
        # An error for the close to raise, such as for sends or acks that were never confirmed.
        self._unreported: DagwatchError | None = None
        self._background_open: trio.CancelScope | None = None

    def statistics(self) -> Statistics:
        """Return a snapshot of this object's state, as for a health check.

        It never raises, and also works after a fatal error or a close.

        Returns:
            A frozen `Statistics`. `connected` is true if the object is open and in no outage,
            `reconnects` counts the outages that have ended, `error` is the fatal error if there was
            one, and `waiting_for` says in a sentence what holds the object up, if anything does.

        Example:
            Report why a watch is not working::

                state = watch.statistics()
                if not state.connected:
                    print(state.error or state.waiting_for)
        """
        return Statistics(**self._basic_statistics())

    @trio.lowlevel.enable_ki_protection
    async def aclose(self) -> None:
        """Close this object, as leaving its block does.

        It first waits up to `close_timeout` for sends and acks that are under way, or less than a
        second if it is cancelled. It acknowledges nothing by itself. It may be repeated, and called
        from any task. Afterwards iteration ends, and other calls raise `ClosedError`.

        Raises:
            SendError: A producer's message was not confirmed, and no call has said so.
            CommitError: A consumer's acknowledgements were not confirmed.
            DagwatchError: The fatal error that stopped the object, if no call has raised it.

        Example:
            End another task's `async for layout in watch`::

                await watch.aclose()
        """
        await self._close(quick=False)
        self._raise_unreported()
        await trio.lowlevel.checkpoint()

    # What each kind of resource may supply.

    async def _open(self) -> None:
        """Start the sessions and wait for them. A subclass adds its own steps after these."""
        self._session.start()
        await self._wait_for_sessions()

    async def _open_with_retries(self) -> None:
        """Open with `fail_fast=False`: return at once, and run `_open` in the background."""

        @trio.lowlevel.enable_ki_protection
        async def open_in_background() -> None:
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
        scope = self._background_open = trio.CancelScope()
        if not self._status.is_closed:
            self._pool.start_soon(open_in_background)

    async def _flush(self) -> None:
        """Wait until the brokers have confirmed all the sends or acks that the application made."""

    def _release(self, cause: DagwatchError) -> None:
        """Stop every session apart from `_session`, and give up whatever is still unconfirmed."""

    def _waits(self) -> Iterator[Wait]:
        """All that holds it up. A subclass adds what its sessions do not show."""
        return self._status.waits()

    def _explain_opening(self) -> str:
        """A sentence for `waiting_for` while it is opening and no session is held up."""
        return "it is still opening"

    # The common part.

    async def _wait_for_sessions(self) -> None:
        """Wait for the sessions started so far, and raise if the resource has stopped meanwhile."""
        await wait_for_sessions(self._pool.settings, self._status)
        await self._abort_open_if_stopped()

    async def _abort_open_if_stopped(self) -> None:
        """Between two steps of `_open`, raise if the resource has been closed or has failed."""
        if self._background_open is None:
            self._status.check_open()
        else:  # `_stop` has cancelled the task, and the error is left for the application's calls
            await trio.lowlevel.checkpoint_if_cancelled()

    def _basic_statistics(self) -> dict[str, Any]:
        """The fields of `Statistics`, which the producer's and the consumers' statistics extend."""
        status = self._status
        is_opening = not (status.has_opened or status.is_closed)
        return {
            "connected": status.is_connected,
            "reconnects": status.reconnects,
            "error": status.error,
            "dropped_events": status.dropped_events,
            "waiting_for": status.waiting_for or (self._explain_opening() if is_opening else None),
            "stalled_for": 0.0 if status.is_closed else age_of_the_oldest(self._waits()),
        }

    def _raise_unreported(self) -> None:
        """Raise, once, an error that the application has not seen. A fatal one comes first."""
        error, self._unreported = self._unreported, None
        if self._status.error is not None and not self._status.error_was_raised:
            self._status.error_was_raised = True
            error = self._status.error
        if error is not None:
            raise error.with_traceback(None)

    def _begin_close(self) -> None:
        self._status.advance(State.CLOSING)
        self._status.wake()

    async def _close(self, *, quick: bool) -> None:
        """Run the four steps of a close. If it is cancelled, it goes on as a quick close."""
        self._begin_close()
        try:
            with closing_limit(self._pool, quick=quick):
                await self._flush_and_stop()
        except (trio.Cancelled, KeyboardInterrupt):
            if not quick:
                await self._close(quick=True)
            raise
        finally:
            self._stop(self._status.closed_error())
            self._failed_at = None

    async def _flush_and_stop(self) -> None:
        if not self._status.is_closed:
            await self._flush()
            self._stop(self._status.closed_error())
            await self._status.wait_until(
                lambda: not self._status.unanswered_closes or self._client_is_closed
            )

    def _on_failure(self, error: DagwatchError) -> None:
        if not self._status.is_closed:
            self._failed_at = trio.current_time()
        self._stop(error)

    def _stop(self, cause: DagwatchError) -> None:
        """Stop at once, without waiting for anything. Unconfirmed work fails with `cause`."""
        if not self._status.is_closed:
            self._status.advance(State.CLOSED)
            if self._background_open is not None:
                self._background_open.cancel()
            self._status.forget_outage()
            self._release(cause)
            self._session.stop()


@contextmanager
@trio.lowlevel.enable_ki_protection
def closing_limit(pool: ConnectionPool, *, quick: bool) -> Iterator[None]:
    """Move on after `close_timeout`, or with `quick` after less than a second, and shielded."""
    timeout = pool.settings.close_timeout
    if quick:
        timeout = min(timeout, _QUICK_CLOSE_SECONDS)
        if trio.current_time() - pool.quick_close_expired_at <= _REPEATED_QUICK_CLOSE_SECONDS:
            timeout = min(timeout, _REPEATED_QUICK_CLOSE_SECONDS)
    with trio.move_on_after(timeout, shield=quick) as limit:
        yield
    if quick and limit.cancelled_caught:
        pool.quick_close_expired_at = trio.current_time()


async def wait_for_sessions(
    settings: Settings, status: Status, *, with_parts: bool = False
) -> None:
    """While opening, wait until every session that has been started is attached or done.

    A fail-fast open times out, unless its replies are only queued behind arriving messages.
    """
    timeout = settings.connect_timeout + settings.request_timeout
    statuses = [status, *status.parts] if with_parts else [status]

    def is_done() -> bool:
        return status.is_closed or all(each.is_ready for each in statuses)

    while True:
        with trio.move_on_after(timeout if status.fails_fast else math.inf):
            await status.wait_until(is_done)
        if is_done():
            return
        if not any(each.is_catching_up for each in statuses):
            raise RequestTimeoutError(f"{status.name} did not open: {status.waiting_for}")


def age_of_the_oldest(waits: Iterable[Wait]) -> float:
    now = trio.current_time()
    return now - min((wait.since for wait in waits), default=now)


def status_of(resource: Resource) -> Status:
    """The status of a resource, for the layers that wrap it."""
    return resource._status


def settings_of(resource: Resource) -> Settings:
    """The options of the client that a resource belongs to."""
    return resource._pool.settings


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def opened(resource: ResourceT) -> AsyncIterator[ResourceT]:
    """Open a resource for the length of a block, and close it however the block ends.

    It holds no cancel scope over the body, so blocks may end in any order and in any task.
    """
    status = resource._status
    try:
        if resource._pool.settings.fail_fast:
            await resource._open()
        else:
            status.fails_fast = False
            await resource._open_with_retries()
        status.fails_fast = False
        if resource._background_open is None:
            status.advance(State.OPEN)
        yield resource
    except BaseException as error:
        # The body's exception wins. A cancellation that is dropped here is raised again later.
        with suppress(trio.Cancelled):
            await resource._close(quick=status.fails_fast or is_interruption(error))
        try:
            resource._raise_unreported()
        except DagwatchError as unreported:
            if unreported is not error:
                log.warning("while leaving %s: %s", status.name, unreported)
        raise
    await resource.aclose()


def is_interruption(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_interruption, error.exceptions))
    return isinstance(error, trio.Cancelled | KeyboardInterrupt)


# True while `aio` or `blocking` calls an opener. They do so on their caller's thread, to check the
# arguments, and enter the block on their trio thread. So an asyncio loop is then no mistake.
for_a_face = ContextVar("for_a_face", default=False)


def require_trio(function: str) -> None:
    """Raise RuntimeError for a call from asyncio, which would otherwise fail deep inside trio."""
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
