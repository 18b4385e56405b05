"""One segment's acknowledgements, kept until the broker has confirmed them."""

from collections.abc import Iterator

from .delivery import Delivery

_MAX_IDS_PER_COMMAND = 1000


class Acks:
    def __init__(self) -> None:
        self._unsent: dict[Delivery, None] = {}
        self._in_flight: dict[int, list[Delivery]] = {}

    @property
    def all_confirmed(self) -> bool:
        return not (self._unsent or self._in_flight)

    def add(self, delivery: Delivery) -> None:
        self._unsent[delivery] = None

    def take_unsent(self) -> Iterator[list[Delivery]]:
        """Groups for one command each, in flight until they are confirmed or taken back."""
        unsent, self._unsent = list(self._unsent), {}
        for start in range(0, len(unsent), _MAX_IDS_PER_COMMAND):
            group = unsent[start : start + _MAX_IDS_PER_COMMAND]
            self._in_flight[id(group)] = group
            yield group

    def confirm(self, group: list[Delivery]) -> None:
        del self._in_flight[id(group)]

    def take_back(self) -> None:
        """The receipts will not come, so those acks must be sent again."""
        for group in self._in_flight.values():
            self._unsent.update(dict.fromkeys(group))
        self._in_flight.clear()
