"""An `async with` block of the core, held open on the portal's thread for a face."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

import trio

from .portal import Call, Portal

log = logging.getLogger("dagwatch")

CoreT = TypeVar("CoreT", covariant=True)


class _BodyError(Exception):
    """Stands for the exception of the caller's own block, which outranks any from closing."""


class Holding(Generic[CoreT]):
    """Without a portal it makes one of its own, which ends with it."""

    def __init__(
        self, opening: AbstractAsyncContextManager[CoreT], portal: Portal | None = None
    ) -> None:
        self.portal = portal or Portal()
        self.opened: Call[CoreT] = Call()
        self._owns_portal = portal is None
        self._leaving = trio.Event()
        self._body_failed = self._is_reported = self._was_cut_short = False
        self._block = self.portal.start(lambda: self._hold(opening))
        self._block.done.add_done_callback(lambda _: self._on_end())
        self.closed: Call[None] = self.portal.ended if self._owns_portal else self._block
        if self._owns_portal:
            self.portal.on_exit = self._leave_at_exit

    def leave(self, body_error: BaseException | None) -> None:
        """Begin to close. `closed` is done when that is over."""
        if isinstance(body_error, KeyboardInterrupt | asyncio.CancelledError):
            self.hurry()
        else:
            self.portal.soon(self._let_go, body_error is not None)

    def hurry(self) -> None:
        self._is_reported = True  # the core logs what is unconfirmed
        self.portal.cancel(self._block)

    def finish(self) -> None:
        """Once it is closed: raise what closing has raised, but only the first time."""
        if self._owns_portal:
            self.portal.join()
        is_reported, self._is_reported = self._is_reported, True
        if not (is_reported or self._block.was_cancelled or self._was_cut_short):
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
        if not (self._leaving.is_set() or self._block.done.done()):
            self._body_failed = body_failed
            self._leaving.set()

    def _on_end(self) -> None:
        if not self.opened.done.done():
            self.opened.finish(error=self._block.error)
        if self._owns_portal:
            self.portal.end()

    def _leave_at_exit(self) -> None:
        def report(_: object) -> None:
            if self._block.error is not None and not self._is_reported:
                log.error("while closing at exit: %s", self._block.error)

        self._block.done.add_done_callback(report)
        self.leave(None)


class Face(Generic[CoreT]):
    def __init__(self, holding: Holding[CoreT]) -> None:
        self._holding, self._portal, self._core = holding, holding.portal, holding.opened.result()


FaceT = TypeVar("FaceT")
MakeFace = Callable[[Holding[CoreT]], FaceT]
