"""A busy caller's messages, which wait a moment so that they can be routed together."""

from .batch import BATCH_ROOM_BYTES, EXTRAS_OVERHEAD_BYTES, MESSAGE_OVERHEAD_BYTES, OutgoingMessage
from .places import Places

_OVERHEAD_WITH_EXTRAS_BYTES = MESSAGE_OVERHEAD_BYTES + EXTRAS_OVERHEAD_BYTES


class Burst:
    """It ends before any other message is queued, and at the latest when its caller waits."""

    __slots__ = ("_free_bytes", "_overhead_bytes", "deadline", "drafts", "places")

    def __init__(self, free_bytes: int, deadline: float, *, by_key: bool) -> None:
        self.drafts: list[OutgoingMessage] = []
        self.places = Places()
        self.deadline = deadline
        self._free_bytes = free_bytes
        # Where each key has batches of its own, any message may begin one.
        self._overhead_bytes = _OVERHEAD_WITH_EXTRAS_BYTES + (BATCH_ROOM_BYTES if by_key else 0)

    @property
    def least_memory(self) -> int:
        return sum(draft[4] + MESSAGE_OVERHEAD_BYTES for draft in self.drafts)

    def try_add(self, draft: OutgoingMessage) -> bool:
        left = self._free_bytes - draft[4] - self._overhead_bytes
        if left < 0:
            return False
        self._free_bytes = left
        self.drafts.append(draft)
        return True
