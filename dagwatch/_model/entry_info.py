"""What a message holds beside its value and key: what its entry's messages share, and the rare."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

SCHEMA_VERSION_BYTES = 8


class Extras(NamedTuple):
    """The fields that most messages lack.

    An `event_ms` of 0 means that there is no event time. `size` is the memory that they took as
    they were decoded, with that of an unusually long key. Once the application has asked for
    `properties`, they are a copy that it may change, and `sent_properties` has the original.
    `key_bytes` is set if the key's bytes are not the UTF-8 of its text: if it is a `binary_key`,
    whose text is base64, or if its writer has put other bytes where text belongs.
    `raw_properties` has the bytes of any property that is not UTF-8, which `properties` escapes.
    """

    properties: Mapping[str, str]
    event_ms: int
    size: int = 0
    sent_properties: Mapping[str, str] | None = None
    ordering_key: bytes | None = None
    key_bytes: bytes | None = None
    binary_key: bool = False
    raw_properties: Mapping[bytes, bytes] | None = None


class EntryFields(NamedTuple):
    """What a producer has set for a whole entry, and only a copy of its messages needs."""

    deliver_at_ms: int | None = None
    replicate_to: tuple[str, ...] = ()
    schema_id: bytes | None = None  # in the registry of an EXTERNAL schema


class ValueDecoder:
    """How the values of one writer are read, and what a pickle needs to make that function again.

    `writer` is the writer's schema as a plain tuple, or None if the message names none, or the
    sentence that says why it cannot be had. `schema` is the consumer's `Schema`.

    `decode` takes a `Message`. Its first call builds the function that then takes its place, so
    that a definition is parsed on the caller's side, and never holds up the connections. If two
    threads both build it, either result will do.
    """

    __slots__ = ("_build", "decode", "schema", "writer")

    def __init__(
        self,
        build: Callable[[], Callable[[Any], Any]],
        schema: Any,
        writer: tuple[Any, ...] | str | None,
    ) -> None:
        self._build, self.schema, self.writer = build, schema, writer
        self.decode: Callable[[Any], Any] = self._build_and_decode

    def _build_and_decode(self, message: Any) -> Any:
        self.decode = self._build()
        return self.decode(message)


class IdsByIndex(Protocol):
    """The sequence ids of a batch whose messages each have their own."""

    def __getitem__(self, index: int, /) -> int: ...


@dataclass(slots=True, eq=False)
class EntryInfo:
    """What the messages of one entry share.

    A message that a consumer handed out has a subclass, `Delivery`, which leads back to that
    consumer. One that was unpickled or deep-copied has this class itself.
    """

    topic: str
    segment_id: int
    ledger: int
    entry: int
    publish_ms: int
    redelivery_count: int
    id_form: int = 0  # what only the Java client's ids tell apart; see `message_id.id_form`
    # The next two are bytes if their writer has put anything but UTF-8 there.
    producer_name: str | bytes = ""
    replicated_from: str | bytes = ""
    sequence_ids: IdsByIndex | int = 0  # one for each message, or the entry's own
    schema_version: bytes = b""
    decoder: ValueDecoder | None = None  # None without `schema=`
    entry_fields: EntryFields | None = None  # None unless `Inbox.keeps_entry_fields`


def version_number(schema_version: bytes) -> int | None:
    """The number of a schema version, or None for bytes that no broker gives out as one."""
    number = int.from_bytes(schema_version, signed=True)
    return number if len(schema_version) == SCHEMA_VERSION_BYTES and number >= 0 else None
