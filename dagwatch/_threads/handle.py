"""An `async with` block of the core, held open on the I/O thread for an object of a face."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from typing import Any, Generic, TypeVar

import trio

from .._model.log import log
from .._session.lifecycle import for_a_face
from .callbacks import LAST_RECORDS_SECONDS
from .future import Future
from .host import is_interrupt
from .portal import Portal

T = TypeVar("T")
CoreT = TypeVar("CoreT", covariant=True)
FaceT = TypeVar("FaceT")

_ABORT_SECONDS = 0.9  # the promise is 1 s


class _BodyError(Exception):
    """Stands for the exception of the caller's own block, which outranks any from closing."""


class Handle(Generic[CoreT]):
    """A task that enters the core's block, waits there until `leave` is called, and leaves it.

        open() -> `opened` is done -> leave() or abort() -> `closed` is done -> finish()

    A client or an admin is given no portal, and gets one of its own that ends with it.
    """

    def __init__(
        self,
        opener: Callable[[], AbstractAsyncContextManager[CoreT]],
        portal: Portal | None = None,
    ) -> None:
        self.portal = portal or Portal()
        self.opened: Future[CoreT] = Future()
        self._opener, self._owns_portal = opener, portal is None
        self._block: Future[None] = Future()
        self.closed = self.portal.ended if self._owns_portal else self._block
        self._leaving = trio.Event()
        self._body_failed = self._is_reported = self._was_closed_by_client = False
        self._aborted_at = math.inf
        self._block.when_done(self._on_end)

    def open(self) -> None:
        """Begin to open. Wherever this is interrupted, `abort` undoes it."""
        self.portal.launch(self._block, self._hold)
        if self._owns_portal:
            self.portal.begin_exit = self._leave_at_exit
            self.portal.start_thread()

    def leave(self, body_error: BaseException | None) -> None:
        """Begin to close, as the core's block would with this exception."""
        if is_interrupt(body_error) or isinstance(body_error, asyncio.CancelledError):
            self.abort()
        else:
            self.portal.call_soon(self._let_go, body_error is not None)

    def abort(self) -> None:
        """Begin to close as after a cancellation: within a second, logging what is unconfirmed."""
        self._is_reported = True
        self._aborted_at = min(self._aborted_at, time.monotonic())
        self.portal.cancel(self._block)

    def time_for_callbacks(self, usual: float) -> float:
        """How long a close may wait for the last events or log records: after `abort`, hardly."""
        return min(usual, max(self._aborted_at + _ABORT_SECONDS - time.monotonic(), 0))

    @property
    def last_records(self) -> Future[None] | None:
        """For a client or admin that is closed: done when its log records are handled."""
        logs = self.portal.logs
        return logs.ended if self._owns_portal and logs.has_started else None

    def finish(self, timeout: float = math.inf) -> None:
        """After the close, raise what closing has raised, but only the first time.

        First it blocks for the last log records, for a moment and at most for `timeout`.
        """
        if self._owns_portal:
            self.portal.join(self.time_for_callbacks(min(timeout, LAST_RECORDS_SECONDS)))
        is_quiet = self._is_reported or self._block.was_cancelled or self._was_closed_by_client
        self._is_reported = True
        if not is_quiet:
            self._block.result()

    async def _hold(self) -> None:
        with suppress(_BodyError):
            async with self._opener() as core:
                self.opened.finish(core)
                # If the wait is cancelled, the client is closing, and reports for this object.
                self._was_closed_by_client = True
                await self._leaving.wait()
                self._was_closed_by_client = False
                if self._body_failed:
                    raise _BodyError

    def _let_go(self, body_failed: bool) -> None:
        if not (self._leaving.is_set() or self._block.is_done):
            self._body_failed = body_failed
            self._leaving.set()

    def _on_end(self) -> None:
        if not self.opened.is_done:
            self.opened.finish(error=self._block.error)
        if self._owns_portal:
            self.portal.end()

    def _leave_at_exit(self) -> None:
        def report() -> None:
            if self._block.error is not None and not self._is_reported:
                log.error("while closing at exit: %s", self._block.error)

        self._block.when_done(report)
        self.leave(None)


class Face(Generic[CoreT]):
    """The base of every object of `aio` and `blocking` that stands for one of the core."""

    def __init__(self, handle: Handle[CoreT]) -> None:
        self._handle, self._portal, self._core = handle, handle.portal, handle.opened.result()


MakeFace = Callable[[Handle[CoreT]], FaceT]


def check_and_prepare(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call the core's `open_client` or `open_admin` right here, whatever loop this thread runs.

    That checks the arguments, and returns a block for the I/O thread to enter.
    """
    context = copy_context()  # a copy, in which no interrupt can leave the flag set for the caller
    context.run(for_a_face.set, True)
    return context.run(function, *arguments, **options)
