"""The doctor's findings. Each is printed as soon as it is known."""

from collections import Counter
from collections.abc import Awaitable, Sequence
from enum import Enum
from typing import NamedTuple, TypeVar

import click
import trio

from ..._model.errors import RequestTimeoutError
from ..output import one_line, print_line, reword, warn

T = TypeVar("T")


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
        text = f"{status.value:<11}  {check:<13}  {one_line(words)}"
        facts = {"check": check, "status": status.name.lower(), "message": words, "cure": cure}
        print_line(f"{text}\n    {one_line(cure)}" if cure else text, facts, as_json=self._as_json)

    def skip(self, checks: Sequence[str], why: str) -> None:
        """Report checks that were not made for one reason, which people get on one line."""
        if self._as_json or len(checks) < 2:
            for check in checks:
                self.add(check, Status.UNCHECKED, why)
        else:
            self._counts[Status.UNCHECKED] += len(checks)
            click.echo(f"{Status.UNCHECKED.value}  {', '.join(checks)}: {one_line(why)}")

    def summarize(self) -> None:
        shown = {
            Status.BROKEN: "broken",
            Status.RISK: "at risk",
            Status.UNCHECKED: "not checked",
            Status.OK: "ok",
        }
        warn(", ".join(f"{self._counts[status]} {words}" for status, words in shown.items()))


async def within(seconds: float, step: Awaitable[T], fault: str, remedy: str) -> T:
    """Await a step, or raise an error that has the time between `fault` and `remedy`."""
    with trio.move_on_after(seconds):
        return await step
    raise RequestTimeoutError(f"{fault} within {seconds:g} s; {remedy}")
