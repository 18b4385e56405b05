"""An `async with` block of the core, held open on the portal's thread for a face."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

import trio

from .._model.log import log
from .._session.lifecycle import for_a_face
from .future import Future
from .portal import Portal

CoreT = TypeVar("CoreT", covariant=True)


class _BodyError(Exception):
    """Stands for the exception of the caller's own block, which outranks any from closing."""


class Handle(Generic[CoreT]):
    """Without a portal it makes one of its own, which ends with it."""

    def __init__(
        self, opening: AbstractAsyncContextManager[CoreT], portal: Portal | None = None
    ) -> None:
        self.portal = portal or Portal()
        self.opened: Future[CoreT] = Future()
        self._owns_portal = portal is None
        self._leaving = trio.Event()
        self._body_failed = self._is_reported = self._was_cut_short = False
        self._block = self.portal.start(lambda: self._hold(opening))
        self._block.when_done(lambda: self._on_end())
        self.closed: Future[None] = self.portal.ended if self._owns_portal else self._block
        if self._owns_portal:
            self.portal.on_exit = self._leave_at_exit

    def leave(self, body_error: BaseException | None) -> None:
        """Begin to close. `closed` is done when that is over."""
        if isinstance(body_error, KeyboardInterrupt | asyncio.CancelledError):
            self.hurry()
        else:
            self.portal.call_soon(self._let_go, body_error is not None)

    def hurry(self) -> None:
        self._is_reported = True  # the core logs what is unconfirmed
        self.portal.cancel(self._block)

    def finish(self) -> None:
        """Once it is closed: raise what closing has raised, but only the first time."""
        if self._owns_portal:
            self.portal.join()
        is_reported, self._is_reported = self._is_reported, True
        if not (is_reported or self._block.was_cut_short or self._was_cut_short):
            self._block.result()

    async def _hold(self, opening: AbstractAsyncContextManager[CoreT]) -> None:
        with suppress(_BodyError):
            async with opening as core:
                self.opened.finish(core)
                self._was_cut_short = True  # as when its client closes, which reports for it
                await self._leaving.wait()
                self._was_cut_short = False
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
    def __init__(self, handle: Handle[CoreT]) -> None:
        self._handle, self._portal, self._core = handle, handle.portal, handle.opened.result()


FaceT = TypeVar("FaceT")
MakeFace = Callable[[Handle[CoreT]], FaceT]


# Calls the core's `open_client` and `open_admin` for a face, whatever loop the caller runs.


T = TypeVar("T")


def build(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    token = for_a_face.set(True)
    try:
        return function(*arguments, **options)
    finally:
        for_a_face.reset(token)
