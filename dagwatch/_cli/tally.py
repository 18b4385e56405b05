"""The demo's count, kept apart from the client so that it cannot share the client's mistakes."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Count:
    sent: int
    received: int
    lost: int
    duplicated: int
    # First deliveries that came after a later one of their key.
    out_of_order: int
    reconnects: int


class Tally:
    def __init__(self) -> None:
        self.received = 0
        self._sent: set[tuple[str | None, int]] = set()
        self._deliveries: Counter[tuple[str | None, int]] = Counter()
        self._highest: dict[str | None, int] = {}
        self._out_of_order = 0

    @property
    def sent(self) -> int:
        return len(self._sent)

    def note_sent(self, key: str, number: int) -> None:
        self._sent.add((key, number))

    def note_received(self, key: str | None, number: int) -> None:
        highest = self._highest.get(key, number)
        self._out_of_order += number < highest and (key, number) not in self._deliveries
        self._highest[key] = max(highest, number)
        self._deliveries[key, number] += 1
        self.received += 1

    def count(self, reconnects: int) -> Count:
        return Count(
            sent=self.sent,
            received=self.received,
            lost=len(self._sent - self._deliveries.keys()),
            duplicated=self.received - len(self._deliveries),
            out_of_order=self._out_of_order,
            reconnects=reconnects,
        )
