"""The forms in which checked messages are held until they are in a batch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from operator import iadd, itemgetter
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

from .._model.errors import SendError
from .._model.routing import hash_key
from .._schemas.base import SchemaInfo
from .packing import PackedMessage

if TYPE_CHECKING:
    from .transactional import TransactionalSends

# More than a message's header within a batch can take, beyond its key and extras.
MESSAGE_HEADER_BYTES = 18
ANY_CHUNK_BYTES = sys.maxsize


class EntryOptions(NamedTuple):
    """What a message asks of its whole entry.

    Messages share a batch only if they have the same object as their options, and it allows that.
    """

    deliver_at_ms: int | None = None
    packed: PackedMessage | None = None  # to write in place of a batch
    chunk_bytes: int | None = None  # if it goes in chunks, the most payload that each may have
    writer: SchemaInfo | None = None  # the schema that a copy's original was written with
    transaction: "TransactionalSends | None" = None
    sequence_id: int | None = None  # the application's, which its batch takes out of here
    replicate_to: tuple[str, ...] = ()  # this and the next are those of a copy's original
    schema_id: bytes | None = None

    @property
    def is_for_one_message(self) -> bool:
        """Whether it asks for anything that the messages of a batch cannot share."""
        return not (self.deliver_at_ms is None and self.packed is None and self.chunk_bytes is None)


# A checked message. It is a plain tuple, because one is made for every call and any class costs
# several times as much. Read it by unpacking, or by the indexes below.
OutgoingMessage: TypeAlias = tuple[
    bytes | None, bytes | None, bytes | None, int | None, bytes, int, EntryOptions | None
]
VALUE: Final = 0
KEY: Final = 1  # its text, as UTF-8
ROUTING_KEY: Final = 2  # usually the same; see keys.py
KEY_HASH: Final = 3  # of the routing key
EXTRAS: Final = 4  # its properties, event time and other keys, encoded; empty for most messages
SIZE: Final = 5  # the most bytes that it takes in a batch
OPTIONS: Final = 6
_FIELD_COUNT = 7


def outgoing_message(
    value: bytes | None,
    key: bytes | None,
    routing_key: bytes | None,
    extras: bytes,
    options: EntryOptions | None = None,
) -> OutgoingMessage:
    """Make a message, with its hash and size."""
    key_hash = None if routing_key is None else hash_key(routing_key)
    size = len(value or b"") + len(key or b"") + len(extras) + MESSAGE_HEADER_BYTES
    return value, key, routing_key, key_hash, extras, size, options


def with_options(message: OutgoingMessage, options: EntryOptions | None) -> OutgoingMessage:
    value, key, routing_key, key_hash, extras, size, _ = message  # faster than a slice
    return value, key, routing_key, key_hash, extras, size, options


class MessageColumns(NamedTuple):
    """Many checked messages without extras or options of their own, as one list for each field.

    The interpreter's own loops can check, slice and join whole lists, which is much cheaper than
    Python code for each message.
    """

    values: Sequence[bytes | None]
    keys: Sequence[bytes | None]
    hashes: Sequence[int | None]
    sizes: Sequence[int]
    numbers: Sequence[int]  # by which a receipt finds its message again after routing
    options: EntryOptions | None = None  # those of the transaction that they are all in

    @classmethod
    def of(
        cls, messages: Sequence[OutgoingMessage], first_number: int = 0
    ) -> "MessageColumns | None":
        """Turn messages into columns. Returns None if any has extras or options of its own."""
        fields: list[Any] = reduce(iadd, messages, [])  # all in a row, to be sliced apart
        options = fields[OPTIONS::_FIELD_COUNT]
        shared = options[0] if options and options[0] and options[0].transaction else None
        if any(fields[EXTRAS::_FIELD_COUNT]) or options.count(shared) < len(options):
            return None
        columns = (fields[field::_FIELD_COUNT] for field in (VALUE, KEY, KEY_HASH, SIZE))
        numbers = list(range(first_number, first_number + len(messages)))
        return cls._make([*columns, numbers, shared])

    def message(self, index: int) -> OutgoingMessage:
        value, key, key_hash = self.values[index], self.keys[index], self.hashes[index]
        return value, key, key, key_hash, b"", self.sizes[index], self.options

    def messages(self) -> Iterator[OutgoingMessage]:
        keys, extras, options = self.keys, repeat(b""), repeat(self.options)
        return zip(self.values, keys, keys, self.hashes, extras, self.sizes, options, strict=False)

    def count_keys(self) -> int:
        return len(set(self.keys))

    def between(self, start: int, stop: int) -> "MessageColumns":
        return MessageColumns._make([*(column[start:stop] for column in self[:-1]), self.options])

    def with_options(self, options: EntryOptions) -> "MessageColumns":
        return self._replace(options=options)

    def pick(self, indexes: list[int]) -> "MessageColumns":
        return MessageColumns._make([*map(picker(indexes), self[:-1]), self.options])


class MessageRows:
    """A list of checked messages of which some have extras or options, so each is routed alone."""

    def __init__(self, messages: list[OutgoingMessage]) -> None:
        self._messages = messages
        self.sizes = [message[SIZE] for message in messages]

    def messages(self) -> Iterator[OutgoingMessage]:
        return iter(self._messages)

    def count_keys(self) -> int:
        return len({(message[KEY], message[ROUTING_KEY]) for message in self._messages})

    def between(self, start: int, stop: int) -> "MessageRows":
        return MessageRows(self._messages[start:stop])

    def with_options(self, options: EntryOptions) -> "MessageRows":
        return MessageRows([with_options(message, options) for message in self._messages])


# The messages of an `enqueue_many`.
MessageList: TypeAlias = MessageColumns | MessageRows


def picker(indexes: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but its result is a sequence even for a single index."""
    if len(indexes) > 1:
        return itemgetter(*indexes)
    return lambda items: [items[index] for index in indexes]


def key_as_text(key: bytes | None) -> str | None:
    return None if key is None else key.decode()


def send_error(
    text: str, message: OutgoingMessage, *, maybe_stored: bool, retryable: bool
) -> SendError:
    key, value = key_as_text(message[KEY]), message[VALUE]
    return SendError(text, key=key, value=value, maybe_stored=maybe_stored, retryable=retryable)


def require_value(value: object) -> bytes | None:
    if isinstance(value, bytes) or value is None:
        return value
    if not isinstance(value, bytearray | memoryview):
        raise TypeError(
            f"value must be bytes or None, not {type(value).__name__}; "
            "encode it, or open the producer with schema="
        )
    return bytes(value)  # the caller may change its buffer afterwards
