"""The doctor's findings. Each is printed as soon as it is known."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Awaitable, Sequence
from enum import Enum
from typing import NamedTuple, TypeVar

import click
import trio

from ..._model.errors import RequestTimeoutError
from ..output import explain, one_line, print_line, reword, warn

T = TypeVar("T")

# In a narrower terminal, a message that goes on under its own beginning would have no room.
_LEAST_WIDTH_FOR_COLUMNS = 70


class Status(Enum):
    """What became of a check. The values are for people, and the names for `--json`."""

    OK = "ok"
    BROKEN = "BROKEN"
    RISK = "RISK"
    UNCHECKED = "not checked"
    UNUSED = "not used"


class Finding(NamedTuple):
    """What a check has seen, with a command or a line of broker.conf that cures it."""

    status: Status
    message: str
    cure: str | None = None


class Report:
    """Prints findings, and counts them."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._counts: Counter[Status] = Counter()

    @property
    def has_failed(self) -> bool:
        return bool(self._counts[Status.BROKEN] or self._counts[Status.RISK])

    def add(self, check: str, status: Status, message: object, cure: str | None = None) -> None:
        self._counts[status] += 1
        # A finding may quote a broker or an argument, as an error does.
        words = reword(click.ClickException(str(message))).message
        if words != explain(message):  # a token was given as a name, so the cure would show it
            cure = None
        text = _wrap(f"{status.value:<11}  {check:<13}  ", words)
        facts = {"check": check, "status": status.name.lower(), "message": words, "cure": cure}
        print_line(f"{text}\n    {one_line(cure)}" if cure else text, facts, as_json=self._as_json)

    def skip(self, checks: Sequence[str], why: str) -> None:
        """Report checks that were not made for one reason, which people get on one line."""
        if self._as_json or len(checks) < 2:
            for check in checks:
                self.add(check, Status.UNCHECKED, why)
        else:
            self._counts[Status.UNCHECKED] += len(checks)
            click.echo(_wrap(f"{Status.UNCHECKED.value}  ", f"{', '.join(checks)}: {why}"))

    def summarize(self) -> None:
        shown = {
            Status.BROKEN: "broken",
            Status.RISK: "at risk",
            Status.UNCHECKED: "not checked",
            Status.OK: "ok",
        }
        warn(", ".join(f"{self._counts[status]} {words}" for status, words in shown.items()))


def _wrap(head: str, message: str) -> str:
    """Break a finding between its words for a terminal. A cure is left whole, to be pasted."""
    line = head + one_line(message)
    if not sys.stdout.isatty():
        return line
    width = shutil.get_terminal_size().columns
    indent = " " * (len(head) if width >= _LEAST_WIDTH_FOR_COLUMNS else 2)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


async def within(seconds: float, step: Awaitable[T], fault: str, remedy: str) -> T:
    """Await a step, or raise an error that has the time between `fault` and `remedy`."""
    with trio.move_on_after(seconds):
        return await step
    raise RequestTimeoutError(f"{fault} within {seconds:g} s; {remedy}")
