"""A set of message ids that is small enough to hold those of a whole backlog."""

from collections import defaultdict

from ..._model.message_id import MessageId

_ENTRIES = 4096  # that share one number


class IdSet:
    """Takes a bit for each id, where the ids are of neighbouring entries."""

    def __init__(self) -> None:
        self._bits: defaultdict[tuple[int, ...], int] = defaultdict(int)

    def add(self, message_id: MessageId) -> None:
        self._bits[_stretch_of(message_id)] |= 1 << message_id._entry % _ENTRIES

    def __contains__(self, message_id: MessageId) -> bool:
        return bool(self._bits.get(_stretch_of(message_id), 0) >> message_id._entry % _ENTRIES & 1)


def _stretch_of(each: MessageId) -> tuple[int, ...]:
    return each._segment_id, each._ledger, each._entry // _ENTRIES, each._index
