"""A busy caller's messages, which wait a moment so that they can be routed together."""

from .batch import EXTRAS_OVERHEAD_BYTES, MESSAGE_OVERHEAD_BYTES, Draft
from .places import Places

_MOST_OVERHEAD_BYTES = MESSAGE_OVERHEAD_BYTES + EXTRAS_OVERHEAD_BYTES


class Burst:
    """It ends before any other message is queued, and at the latest when its caller waits."""

    __slots__ = ("_room", "deadline", "drafts", "places")

    def __init__(self, room: int, deadline: float) -> None:
        self.drafts: list[Draft] = []
        self.places = Places()
        self.deadline = deadline
        self._room = room

    @property
    def memory(self) -> int:
        return sum(draft[4] + MESSAGE_OVERHEAD_BYTES for draft in self.drafts)

    def takes(self, draft: Draft) -> bool:
        self._room -= draft[4] + _MOST_OVERHEAD_BYTES
        if self._room < 0:
            return False
        self.drafts.append(draft)
        return True
