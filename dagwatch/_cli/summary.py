"""Exactly which lines `dagwatch produce` has sent."""

import sys
from itertools import groupby

from .common import print_line, printable


class Summary:
    def __init__(self) -> None:
        self.has_begun = self.reached_the_end = False
        self.sent = self.last_line = 0
        self._not_sent: list[int] = []
        self._maybe_sent: list[int] = []

    @property
    def failed(self) -> int:
        return len(self._not_sent) + len(self._maybe_sent)

    def note_bad(self, number: int, why: object) -> None:
        self._not_sent.append(number)
        # Through sys.stderr, which the progress bar takes over so that it is not drawn over.
        print(f"line {number}: {printable(why)}", file=sys.stderr)

    def note_failed(self, number: int, *, maybe_stored: bool) -> None:
        (self._maybe_sent if maybe_stored else self._not_sent).append(number)

    def print(self, *, as_json: bool) -> None:
        if not self.has_begun:
            return
        not_sent, maybe_sent = _runs(self._not_sent), _runs(self._maybe_sent)
        clauses = [f"{self.sent:,} sent, {self.failed:,} failed"]
        for what, runs in (("lines not sent", not_sent), ("lines that may be stored", maybe_sent)):
            if runs:
                listed = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
                clauses.append(f"{what}: {listed}")
        if not self.reached_the_end:
            clauses.append(f"stopped, and sent nothing after line {self.last_line}")
        facts = {
            "sent": self.sent,
            "failed": self.failed,
            "not_sent": not_sent,
            "maybe_sent": maybe_sent,
            "last_line": self.last_line,
            "complete": self.reached_the_end,
        }
        print_line("; ".join(clauses), facts, as_json=as_json)


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    groups = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [(run[0], run[-1]) for run in runs]
