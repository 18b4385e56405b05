"""Checks the arguments of a send, encodes its value, and makes an `OutgoingMessage` of them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import repeat
from operator import add
from typing import Any

from .._model.arguments import require_properties
from .._model.routing import hash_key
from .._model.times import time_to_ms
from .._protocol.batches import encode_extras
from .keys import Keys
from .memory_limit import MOST_OVERHEAD_BYTES
from .messages import (
    ANY_CHUNK_BYTES,
    EXTRAS,
    KEY,
    MESSAGE_HEADER_BYTES,
    OPTIONS,
    SIZE,
    VALUE,
    EntryOptions,
    MessageColumns,
    MessageList,
    MessageRows,
    OutgoingMessage,
    outgoing_message,
    require_value,
)
from .options import ProducerOptions

# More than an entry's checksum and metadata can take, with the longest producer name.
ENTRY_HEADER_BYTES = 2048
# A key up to this long fits in there too.
ENTRY_KEY_BYTES = 512
# A chunk states the size of the whole value in a signed field of 32 bits.
_MOST_CHUNKED_BYTES = 2**31 - 1
NO_TRANSACTIONS_ON_CLASSIC = (
    "a classic topic takes no sends in a transaction, since one would block it for its consumers; "
    "send without transaction=, or migrate the topic to a scalable one"
)

# Raises TypeError for anything but a str. It is called for every key, so it is looked up only once.
_encode: Callable[[Any], bytes] = str.encode


class MessageChecker:
    """Checks each message at its call, so that a bad one harms no other and no connection.

    A broker closes the whole connection on a frame that is too large. The checks change nothing,
    so any thread may make them. Only the I/O thread sets the limits.
    """

    def __init__(self, options: ProducerOptions) -> None:
        self.broker_limit = self._surely_fits = 0
        self._encode_value = None if options.schema is None else options.schema._encoder()
        self._buffer_limit = options.max_buffer_bytes - MOST_OVERHEAD_BYTES - MESSAGE_HEADER_BYTES
        self._encryption_overhead = options.encryption_overhead
        self._chunking, self._is_classic = options.chunking, False

    def learn_limit(self, max_message_bytes: int, *, classic: bool) -> None:
        """Adopt the size limit that a broker has announced."""
        header_bytes = min(ENTRY_HEADER_BYTES, max_message_bytes // 2) + self._encryption_overhead
        self.broker_limit = max(max_message_bytes - header_bytes, 1)
        # An entry of a classic topic names its key a second time, which can double its size.
        self._is_classic = classic
        self._surely_fits = min(self.broker_limit // (2 if classic else 1), self._buffer_limit)

    def check(
        self,
        value: object,
        key: object,
        properties: object = None,
        event_time: object = None,
        deliver_at: object = None,
        ordering_key: object = None,
        is_encoded: bool = False,
    ) -> OutgoingMessage:
        """Check the arguments of a `send` or `enqueue`. Raises TypeError or ValueError."""
        if self._encode_value is not None and not is_encoded:
            value = self._encode_value(value)
        if type(value) is bytes:
            size = len(value)
        else:
            value = require_value(value)
            size = len(value or b"")
        text = key_hash = None
        if key is not None and ordering_key is None:
            try:
                text = _encode(key)
            except (TypeError, UnicodeEncodeError):
                return self._check_fully(value, key, None, properties, event_time, deliver_at)
            key_hash = hash_key(text)
            size += len(text)
        extras = b""
        if properties is not None or event_time is not None:
            event_ms = None if event_time is None else time_to_ms("event_time", event_time)
            extras = encode_extras(require_properties(properties), event_ms)
            size += len(extras)
        if size > self._surely_fits or ordering_key is not None:
            return self._check_fully(value, key, ordering_key, properties, event_time, deliver_at)
        options = None if deliver_at is None else EntryOptions(time_to_ms("deliver_at", deliver_at))
        return value, text, text, key_hash, extras, size + MESSAGE_HEADER_BYTES, options

    def check_all(
        self,
        values: Iterable[object],
        keys: Iterable[object] | None,
        properties: Iterable[object] | None,
    ) -> MessageList:
        """Check the arguments of an `enqueue_many`. An error names the index of the bad message."""
        values = _as_list("values", values)
        keys = one_for_each("keys", keys, len(values))
        if self._encode_value is not None:
            values = map_by_index(self._encode_value, values)
        if properties is None and (usual := self._check_usual(values, keys)):
            return usual
        properties = one_for_each("properties", properties, len(values))
        messages = map_by_index(partial(self.check, is_encoded=True), values, keys, properties)
        return MessageColumns.of(messages) or MessageRows(messages)

    def needs_chunks(self, message: OutgoingMessage) -> bool:
        """Whether a message that was not checked here is too large for one entry.

        Raises ValueError if it cannot be sent at all.
        """
        if (size := message[SIZE] - MESSAGE_HEADER_BYTES) <= self._surely_fits:
            return False
        keys = Keys.in_extras(message[KEY], message[EXTRAS])
        return self._needs_chunks(size, message[VALUE], keys)

    def check_for_transaction(self, message: OutgoingMessage) -> None:
        """Raise ValueError if a checked message cannot be sent in a transaction."""
        if self._is_classic:
            raise ValueError(NO_TRANSACTIONS_ON_CLASSIC)
        if (options := message[OPTIONS]) is None:
            return
        if options.deliver_at_ms is not None:
            raise ValueError("deliver_at= cannot be combined with transaction=")
        raise ValueError(
            f"the message is over the limit of {self.broker_limit:,} bytes that the broker allows, "
            "and cannot go in chunks in a transaction"
        )

    def check_all_for_transaction(self, listed: MessageList) -> None:
        if isinstance(listed, MessageRows):
            map_by_index(self.check_for_transaction, list(listed.messages()))
        elif listed.sizes:
            self.check_for_transaction(listed.message(0))

    def _check_fully(
        self,
        value: bytes | None,
        key: object,
        ordering_key: object,
        properties: object,
        event_time: object,
        deliver_at: object,
    ) -> OutgoingMessage:
        """`check` for any message. That itself has a shorter way for the usual ones."""
        keys, options = Keys.of(key, ordering_key), None
        event_ms = None if event_time is None else time_to_ms("event_time", event_time)
        extras = keys.encode_with(require_properties(properties), event_ms)
        if deliver_at is not None:
            options = EntryOptions(time_to_ms("deliver_at", deliver_at))
        size = len(value or b"") + len(keys.text or b"") + len(extras)
        if size > self._surely_fits and self._needs_chunks(size, value, keys):
            options = (options or EntryOptions())._replace(chunk_bytes=ANY_CHUNK_BYTES)
        return outgoing_message(value, keys.text, keys.routing_key, extras, options)

    def _check_usual(self, values: list[Any], keys: list[Any]) -> MessageColumns | None:
        """Check all at once, if they are bytes that fit and all or none of them have a text key."""
        if set(map(type, values)) != {bytes}:
            return None
        sizes, hashes = map(add, map(len, values), repeat(MESSAGE_HEADER_BYTES)), keys
        if any(key is not None for key in keys):
            try:
                keys = list(map(_encode, keys))
            except (TypeError, UnicodeEncodeError):
                return None
            sizes, hashes = map(add, sizes, map(len, keys)), list(map(hash_key, keys))
        columns = MessageColumns(values, keys, hashes, list(sizes), list(range(len(values))))
        return columns if max(columns.sizes) - MESSAGE_HEADER_BYTES <= self._surely_fits else None

    def _needs_chunks(self, size: int, value: bytes | None, keys: Keys) -> bool:
        """Whether a message is too large for one entry. Raises ValueError if it cannot be sent."""
        has, limit = (
            f"the message has {size:,} bytes with its key and properties",
            self.broker_limit,
        )
        if size > self._buffer_limit and (self._chunking or self._buffer_limit < limit):
            raise ValueError(
                f"{has}, over the limit of {self._buffer_limit:,} that max_buffer_bytes allows"
            )
        # The allowance for an entry's header covers a key of ordinary length.
        again = keys.size if self._is_classic and keys.size > ENTRY_KEY_BYTES else 0
        if size + again <= limit:
            return False
        if size <= limit:
            twice = "since a classic topic stores its key twice"
            has = f"the message has {size + again:,} bytes, {twice}"
        too_large = f"{has}, over the limit of {limit:,} that the broker allows"
        if size - len(value or b"") > limit // 2:
            remedy = "; each chunk repeats the key and properties, so those may take half of that"
            raise ValueError(too_large + remedy if self._chunking else too_large)
        if size > _MOST_CHUNKED_BYTES:
            raise ValueError(f"{has}, over the limit of {_MOST_CHUNKED_BYTES:,} even for chunks")
        if not self._chunking:
            raise ValueError(f"{too_large}; open the producer with chunking=True to send it")
        return True


def _as_list(name: str, items: Iterable[object]) -> list[object]:
    is_one = isinstance(items, str | bytes | bytearray | memoryview | int)
    if is_one or (name == "properties" and isinstance(items, Mapping)):
        raise TypeError(f"{name} must be a list of them, not one {type(items).__name__}")
    return list(items)


def one_for_each(name: str, items: Iterable[object] | None, count: int) -> list[object]:
    listed: list[object] = [None] * count if items is None else _as_list(name, items)
    if len(listed) != count:
        raise ValueError(f"there are {count:,} values but {len(listed):,} {name}")
    return listed


def map_by_index(function: Callable[..., Any], *columns: list[object]) -> list[Any]:
    """Like `map`, but a TypeError or ValueError names the index at which it was raised."""
    results: list[Any] = []
    try:
        results.extend(map(function, *columns))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"at index {len(results)}: {error}") from None
    return results
