"""Interrupts a blocking call at each of its lines in turn, as Ctrl-C or a signal handler could."""

import itertools
import linecache
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import dagwatch

_PACKAGE = str(Path(dagwatch.__file__).parent)


def ctrl_c():
    raise KeyboardInterrupt


class Interrupt:
    """Runs `handler` on this thread before the nth line of dagwatch that its block executes."""

    def __init__(self, number, handler):
        self.number, self.handler = number, handler
        self.where = None  # the file and line, once it has come
        self._entered = set()

    @contextmanager
    def armed(self):
        """A KeyboardInterrupt ends the block quietly, as if the caller had caught it."""
        earlier = sys.gettrace()
        with suppress(KeyboardInterrupt):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(earlier)

    def _on_call(self, frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(_PACKAGE)
        return self._on_line if is_ours and self.where is None else None

    def _on_line(self, frame, event, argument):
        if event == "line" and self.where is None and not self._is_leaving_with(frame):
            self.number -= 1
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


def at_every_line(handler=ctrl_c):
    """Yields an Interrupt for each line in turn, until the block ends before its line comes.

    for interrupt in at_every_line():
        with interrupt.armed():
            producer.flush()
        assert producer.send(b"", timeout=PATIENCE), interrupt.where
    """
    for number in itertools.count():
        yield (interrupt := Interrupt(number, handler))
        if interrupt.where is None:
            assert number, "the block ran no line of dagwatch"
            return
