"""A received message, and its id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import repeat
from typing import NamedTuple

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_LAST_MS = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MILLISECOND


def time_from_ms(milliseconds: int) -> datetime:
    # Producers set these times, and some write nanoseconds.
    return _EPOCH + min(milliseconds, _LAST_MS) * _MILLISECOND


def time_to_ms(name: str, time: object) -> int:
    if not isinstance(time, datetime):
        raise TypeError(f"{name} must be a datetime, not {type(time).__name__}")
    if time.utcoffset() is None:
        raise ValueError(f"{name} must have a time zone, as in datetime.now(UTC)")
    milliseconds = (time - _EPOCH) // _MILLISECOND
    if milliseconds <= 0:
        raise ValueError(f"{name} must be after the start of 1970, not {time}")
    return milliseconds


@dataclass(frozen=True, slots=True, repr=False)
class MessageId:
    """Opaque and hashable. Its `str()` is stable, and unique in its topic."""

    _segment_id: int
    _ledger: int
    _entry: int
    _index: int

    def __str__(self) -> str:
        return f"{self._segment_id}:{self._ledger}:{self._entry}:{self._index}"

    def __repr__(self) -> str:
        return f"<MessageId {self}>"


class Extras(NamedTuple):
    """The fields that most messages lack."""

    properties: Mapping[str, str]
    event_ms: int


@dataclass(slots=True, eq=False)
class EntryInfo:
    """What the messages of one stored entry share."""

    topic: str
    segment_id: int
    ledger: int
    entry: int
    publish_ms: int
    redelivery_count: int
    extras: Mapping[int, Extras]


class Message:
    """A received message. All but `value` and `key` is derived on request, which keeps it cheap."""

    __slots__ = ("_index", "_info", "key", "value")

    def __init__(self, value: bytes | None, key: str | None, info: EntryInfo, index: int) -> None:
        self.value = value
        self.key = key
        self._info = info
        self._index = index

    @property
    def id(self) -> MessageId:
        info = self._info
        return MessageId(info.segment_id, info.ledger, info.entry, self._index)

    @property
    def topic(self) -> str:
        return self._info.topic

    @property
    def properties(self) -> Mapping[str, str]:
        extras = self._info.extras.get(self._index)
        return extras.properties if extras else {}

    @property
    def publish_time(self) -> datetime:
        return time_from_ms(self._info.publish_ms)

    @property
    def event_time(self) -> datetime | None:
        extras = self._info.extras.get(self._index)
        return time_from_ms(extras.event_ms) if extras and extras.event_ms else None

    @property
    def redelivery_count(self) -> int:
        return self._info.redelivery_count

    def __repr__(self) -> str:
        size = "null" if self.value is None else f"{len(self.value)} bytes"
        return f"<Message {self.id} key={self.key!r}, {size}>"


def make_messages(
    values: Sequence[bytes | None], keys: Sequence[str | None], info: EntryInfo
) -> list[Message]:
    """All of an entry's, for a third less than calling the class would cost."""
    messages = list(map(object.__new__, repeat(Message, len(values))))
    for message, value, key, index in zip(messages, values, keys, range(len(keys)), strict=True):
        message.value = value
        message.key = key
        message._info = info
        message._index = index
    return messages
