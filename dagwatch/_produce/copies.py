"""Sends stored messages again, each as its producer wrote it and under its writer's schema.

A dead letter, its replay and an imported message are all such copies. Whatever a topic took must
pass, so a copy is not checked as the arguments of a `send` are.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self

import trio

from .._model.entry_info import EntryFields
from .._model.message import Message
from .._model.names import TopicName
from .._model.text import text_of
from .._protocol.batches import encode_raw_properties
from .._schemas.base import Decoder, Encoder, Schema, SchemaInfo, failing_decoder
from .._session.lifecycle import opened
from .._session.pool import ConnectionPool
from .._topic.writers import Writers
from .keys import Keys
from .messages import (
    ANY_CHUNK_BYTES,
    EntryOptions,
    OutgoingMessage,
    outgoing_message,
    require_value,
    with_options,
)
from .options import ClassicHashing, CompressionName, ProducerOptions
from .producer import Producer, Receipt

_NO_ENTRY_FIELDS = EntryFields()
# No size limit counts these fields, so they must fit well within the padding of a frame.
_MOST_ENTRY_FIELDS_BYTES = 4096
_MOST_SHARED_OPTIONS = 256


class Copy(NamedTuple):
    """All that a producer has set in a message, and that can be set again."""

    value: bytes | None
    key: str | bytes | None = None  # bytes for a binary key
    ordering_key: bytes | None = None
    properties: Mapping[str, str] = {}
    event_ms: int | None = None
    deliver_at_ms: int | None = None
    schema: SchemaInfo | None = None
    raw_properties: Mapping[bytes, bytes] = {}  # those that are not UTF-8
    replicate_to: tuple[str, ...] = ()
    schema_id: bytes | None = None

    @classmethod
    def of(cls, message: Message[object], schema: SchemaInfo | None = None) -> Self:
        """The copy of a received message, without any changes that the application has made.

        It has the `EntryFields` only if the message's consumer keeps them.
        """
        deliver_at_ms, replicate_to, schema_id = message._info.entry_fields or _NO_ENTRY_FIELDS
        if message._extras is None:
            value, key = message._payload, message._key
            return cls(
                value, key, None, {}, None, deliver_at_ms, schema, {}, replicate_to, schema_id
            )
        sent = message._extras_as_sent()
        properties = sent.properties
        if raw := sent.raw_properties:
            escaped = set(map(text_of, raw))
            properties = {name: text for name, text in properties.items() if name not in escaped}
        return cls(
            message._payload,
            # A key that is not UTF-8 keeps its bytes only as a binary key.
            message._key if sent.key_bytes is None else sent.key_bytes,
            sent.ordering_key,
            properties,
            sent.event_ms or None,
            deliver_at_ms,
            schema,
            raw or {},
            replicate_to,
            schema_id,
        )

    def to_outgoing(self, options: EntryOptions | None = None) -> OutgoingMessage:
        """The message for a producer. Its schema and `EntryFields` are for `options` to bring."""
        value, key, ordering_key, properties, event_ms, _, _, raw, _, _ = self
        if type(key) is str and not (properties or event_ms or raw) and ordering_key is None:
            text = key.encode()  # the usual message, which this way takes half the time
            return outgoing_message(value, text, text, b"", options)
        keys = Keys.of(key, ordering_key)
        extras = keys.encode_with(properties, event_ms)
        if raw:
            extras = encode_raw_properties(raw) + extras
        return outgoing_message(value, keys.text, keys.routing_key, extras, options)


class Copier(Producer):
    """A producer of copies. It batches them, and cuts into chunks what is too large.

    It has no limit on its memory, so its caller must wait for receipts now and then. A copy whose
    schema the topic refuses fails, and is never stored as bare bytes.

    Attributes:
        writers: Finds the schemas of received messages.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        *,
        name: str,
        create: bool,
        compression: CompressionName | None,
        classic_hashing: ClassicHashing,
        encrypt: Mapping[str, str | bytes] | None,
    ) -> None:
        options = ProducerOptions(
            name=name,
            compression=compression,
            linger=0.01,
            max_buffer_bytes=sys.maxsize,
            send_timeout=30,
            classic_batch_by_key=True,
            classic_hashing=classic_hashing,
            chunking=True,
            encrypt=encrypt,
            avoids_duplicates=True,
            relays_schemas=True,
        )
        super().__init__(pool, topic, options, create=create)
        self._topic = topic
        self.writers = Writers(self._session)
        # Messages share a batch only if their options are the very same object.
        self._shared_options = lru_cache(_MOST_SHARED_OPTIONS)(_options_of_copies)

    @trio.lowlevel.enable_ki_protection
    def add(self, copy: Copy) -> Receipt:
        """Queue a copy.

        Raises:
            ValueError: Its other fields than the value are too large, or are not Unicode.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        self._status.check_open()
        options = None
        if copy.schema or copy.replicate_to or copy.schema_id is not None:
            options = self._shared_options(copy.schema, copy.replicate_to, copy.schema_id)
        if copy.deliver_at_ms is not None:
            options = (options or EntryOptions())._replace(deliver_at_ms=copy.deliver_at_ms)
        message = copy.to_outgoing(options)
        if self._checker.needs_chunks(message):
            options = (options or EntryOptions())._replace(chunk_bytes=ANY_CHUNK_BYTES)
            message = with_options(message, options)
        batch = self._buffer.add_if_room(message)
        assert batch is not None
        return Receipt(self._buffer, batch, len(batch.values) - 1)

    async def register(self, schema: SchemaInfo) -> None:
        """Store a schema for the topic now, unless it has it. Raises SchemaError if it is refused.

        A copy does that by itself, but its refusal then comes after later copies have been sent.
        """
        ours = self._context.options
        options = replace(
            ours, name=f"{ours.name}-schema", schema=StoredSchema(schema), relays_schemas=False
        )
        async with opened(Producer(self._pool, self._topic, options, create=False)):
            pass


def _options_of_copies(
    writer: SchemaInfo | None, replicate_to: tuple[str, ...], schema_id: bytes | None
) -> EntryOptions:
    size = len(schema_id or b"") + sum(len(name.encode()) + 3 for name in replicate_to)
    if size > _MOST_ENTRY_FIELDS_BYTES:
        raise ValueError(
            f"its schema id and clusters to replicate to take {size:,} bytes, over the limit of "
            f"{_MOST_ENTRY_FIELDS_BYTES:,}"
        )
    return EntryOptions(writer=writer, replicate_to=replicate_to, schema_id=schema_id)


class StoredSchema(Schema[bytes | None]):
    """A schema as a broker had stored it, for values that are encoded already."""

    def __init__(self, info: SchemaInfo) -> None:
        self._info = info

    def _encoder(self) -> Encoder:
        return require_value

    def _decoder(self, writer: SchemaInfo | None) -> Decoder:
        return failing_decoder("this schema only writes")
