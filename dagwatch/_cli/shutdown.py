"""Runs a command's async work, and ends it in good order when a signal asks for that.

SIGINT, SIGTERM and SIGHUP all take a command through the same steps:

1. Stop. The command takes no more input, and has a grace period to finish what is under way: to
   get the receipts of its sends, or to print, acknowledge and save what it has received. A
   command that has set no `on_stop`, or is still connecting, skips this step.
2. Cancel, at the end of the grace period, which a second signal cuts short. The client closes
   within a second, and the command says what is left unconfirmed.
3. Exit, with 130 after Ctrl-C and otherwise by the signal itself, as a supervisor expects.

The handlers raise nothing, so no signal can fall between sending a line and counting it, or cut
the report short. In return they cannot interrupt a blocking call, such as a write to a pipe that
nobody reads, so a timer ends the process if it has not got through these steps in time.
"""

import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn, Self, TypeVar

import click
import trio

from .._model.errors import DagwatchError, first_error
from .output import explain, flush_or_discard, reword, warn

T = TypeVar("T")

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CTRL_C_GRACE_SECONDS = 1
# This is not 0, because `timeout` and a closing terminal each send their signal twice.
_REPEATED_SIGNAL_GRACE_SECONDS = 0.25
# Both of these are over before `docker stop` sends SIGKILL, which is after 10 s.
_GRACE_SECONDS = 5
_FORCED_EXIT_SECONDS = 9


def run(work: Callable[[], Awaitable[T]], *, if_stopped: str | None = None) -> T:
    """Run work that a signal may cancel at once. `if_stopped` then goes to standard error."""
    results: list[T] = []

    async def keep_result() -> None:
        results.append(await work())

    with Shutdown() as shutdown:
        shutdown.run(keep_result)
        if shutdown.signal and if_stopped:
            warn(if_stopped)
    return results[0]


class Shutdown:
    """Handles the signals inside its `with` block, and ends the process there if one has come.

    With `sigterm_is_success`, a command that has set `on_stop` leaves the block after SIGTERM
    as if it had finished by itself, and so chooses its own exit status.

    Attributes:
        signal: The first signal that came, if any.
        on_stop: What makes the running command take no more input. It is called in the event loop.
    """

    def __init__(self, *, sigterm_is_success: bool = False) -> None:
        self.signal: int | None = None
        self.on_stop: Callable[[], None] | None = None
        self._sigterm_is_success = sigterm_is_success
        self._earlier_handlers: dict[int, Any] = {}
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._is_stopping = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in _SIGNALS:
                # A signal that is ignored, as under nohup or in a background job, stays ignored.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._earlier_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self.signal is None:
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)
        # After a signal our handlers stay, so that another one cannot disturb the exit.
        if self.signal is None or self._is_normal_end():
            return
        if isinstance(error, click.ClickException):
            warn(f"Error: {reword(error).message}")
        elif isinstance(error, OSError):
            if not isinstance(error, BrokenPipeError):
                warn(f"Error: {error}")
        elif isinstance(error, Exception):
            return  # a bug keeps its traceback
        _exit_by(self.signal)

    def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` under trio until it ends or is cancelled. Its errors become click's."""
        try:
            try:
                trio.run(self._run_in_scope, work)
            except BaseExceptionGroup as group:
                raise first_error(group) from None
        except DagwatchError as error:
            raise click.ClickException(explain(error)) from None
        except ValueError as error:
            raise click.UsageError(str(error)) from None

    async def _run_in_scope(self, work: Callable[[], Awaitable[None]]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        if self.signal is not None:  # it came before there was a loop to tell
            self._scope.cancel()
        with self._scope:
            await work()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal = number
            timer = threading.Timer(_FORCED_EXIT_SECONDS, os._exit, [128 + number])
            timer.daemon = True
            timer.start()
        if self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._stop_or_cancel)

    def _stop_or_cancel(self) -> None:
        if self.on_stop is None:
            self._scope.cancel()
            return
        if self._is_stopping:
            grace = _REPEATED_SIGNAL_GRACE_SECONDS
        else:
            grace = _CTRL_C_GRACE_SECONDS if self.signal == signal.SIGINT else _GRACE_SECONDS
        self._is_stopping = True
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + grace)
        self.on_stop()

    def _is_normal_end(self) -> bool:
        return self._sigterm_is_success and self.signal == signal.SIGTERM and bool(self.on_stop)


def _exit_by(number: int) -> NoReturn:
    flush_or_discard()
    if number != signal.SIGINT:
        # To systemd, death by the signal is a clean stop, and the status 143 is a failure.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(128 + number)  # also for a container's first process, which such a signal spares
