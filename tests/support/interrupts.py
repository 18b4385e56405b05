"""Interrupts a blocking call at each of its lines in turn, as Ctrl-C or a signal handler could."""

import dis
import gc
import itertools
import linecache
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

import dagwatch

# trio's lines too, since a lock that it takes for a caller is as bad as one of ours.
_PACKAGES = tuple(str(Path(package.__file__).parent) for package in (dagwatch, trio))


def ctrl_c():
    raise KeyboardInterrupt


def _is_leaving_except(frame):
    """CPython takes no signal there, and to raise there leaves the old exception set for good."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "POP_EXCEPT"


class Interrupt:
    """Runs `handler` on this thread before the block's nth line of dagwatch or trio.

    Lines count only while `once()` is true.
    """

    def __init__(self, number, handler, once):
        self.number, self.handler, self._once = number, handler, once
        self.where = None  # the file and line, once it has come
        self._entered = set()

    @contextmanager
    def armed(self):
        """A KeyboardInterrupt ends the block quietly, as if the caller had caught it."""
        earlier = sys.gettrace()
        with suppress(KeyboardInterrupt):
            # A finalizer's lines are not the call's, and raising in one can crash CPython 3.11.
            gc.disable()
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(earlier)
                gc.enable()

    def _on_call(self, frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(_PACKAGES)
        return self._on_line if is_ours and self.where is None else None

    def _on_line(self, frame, event, argument):
        if event != "line" or self.where is not None:
            return self._on_line
        if not (self._is_leaving_with(frame) or _is_leaving_except(frame)):
            self.number -= self._once()
            if self.number < 0:
                self.where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
                self.handler()
        return self._on_line

    def _is_leaving_with(self, frame):
        """CPython reports a `with` line again before `__exit__`, but takes no signal there."""
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if not line.lstrip().startswith("with "):
            return False
        self._entered ^= {place := (id(frame), frame.f_lineno)}
        return place not in self._entered


def at_every_line(handler=ctrl_c, once=lambda: True):
    """Yields an Interrupt for each line in turn, until the block ends before its line comes.

    A block that waits for another thread has fewer lines when that thread is quick, and such a run
    can end the series early. To be sure of the lines after a wait, count from there with `once`.

    for interrupt in at_every_line():
        with interrupt.armed():
            producer.flush()
        assert producer.send(b"", timeout=PATIENCE), interrupt.where
    """
    for number in itertools.count():
        yield (interrupt := Interrupt(number, handler, once))
        if interrupt.where is None:
            assert number, "the block ran no line of dagwatch"
            return
