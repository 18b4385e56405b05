"""The simulator on a thread of its own, for plain code and for asyncio.

That thread runs trio and serves the cluster on loopback. An operation that is called from any other
thread is handed over to it, and the caller waits for the result.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Any, ParamSpec, Self, TypeVar

import trio

import broker_sim

__all__ = ["Simulator", "open_simulator"]

P = ParamSpec("P")
T = TypeVar("T")

_Opening = AbstractAsyncContextManager[broker_sim.Simulator]


class Simulator(broker_sim.Simulator):
    """A `broker_sim.Simulator` that serves on its own thread. Get one from `open_simulator`.

    Its operations may be called from any thread or event loop, and return once they have acted.
    After `close`, `messages` and `backlog` still show what was stored.
    """

    def __init__(self, opening: _Opening) -> None:
        self._closing = trio.Event()
        self._error: BaseException | None = None
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(opening, started), name="broker-sim", daemon=True
        )
        self._thread.start()
        started.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except AssertionError as violation:
            if error is None:
                raise
            error.add_note(str(violation))

    def close(self) -> None:
        """Stop serving, and wait for the thread to end. Calling it again does nothing.

        Raises:
            AssertionError: A client has broken a rule of the protocol, unless `strict` is False.
        """
        if self._thread.is_alive():
            self._call(self._closing.set)
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _call(self, action: Callable[[], T]) -> T:
        def answer() -> None:
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        if threading.current_thread() is self._thread or not self._thread.is_alive():
            return action()
        outcome: Future[T] = Future()
        try:
            # trio.from_thread would refuse a caller that runs trio itself.
            self._token.run_sync_soon(answer)
        except trio.RunFinishedError:
            return action()
        return outcome.result()

    def _require_running(self) -> None:
        if not self._thread.is_alive():
            raise ValueError("The simulator is closed")

    def _run(self, opening: _Opening, started: Future[None]) -> None:
        try:
            trio.run(self._serve, opening, started)
        except BaseException as error:
            if started.done():
                self._error = error
            else:
                started.set_exception(error)

    async def _serve(self, opening: _Opening, started: Future[None]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with opening as simulator:
            # Share the opened simulator's state, so that the inherited operations act on it.
            vars(self).update(vars(simulator))
            started.set_result(None)
            await self._closing.wait()


def _with_options_of(
    original: Callable[P, _Opening],
) -> Callable[[Callable[..., Simulator]], Callable[P, Simulator]]:
    """Give a function the parameters of `original`, for type checkers and for `inspect`."""
    return wraps(original, assigned=("__annotations__",))


@_with_options_of(broker_sim.open_simulator)
def open_simulator(**options: Any) -> Simulator:
    """Start a simulated cluster on a thread of its own, and return once its ports are open.

    Use the result in a `with` statement, or call its `close`.

    Args:
        **options: Those of `broker_sim.open_simulator`, except `in_memory`.

    Raises:
        ValueError: An option is invalid.
        OSError: A port is taken.

    Example:
        with broker_sim.blocking.open_simulator(brokers=3) as sim:
            sim.create("orders")
            run_my_service(sim.pulsar_url)
    """
    if options.get("in_memory"):
        raise ValueError("in_memory needs the clients' own trio.run: use broker_sim.open_simulator")
    return Simulator(broker_sim.open_simulator(**options))
