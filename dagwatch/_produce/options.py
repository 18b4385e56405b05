"""A producer's options, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from .._model.arguments import require_bool, require_choice, require_int, require_seconds
from .._model.routing import ClassicHashing as ClassicHashing
from .._protocol.codes import Compression
from .._protocol.encryption import Encryptor
from .._schemas.base import Schema, require_schema

Access: TypeAlias = Literal["shared", "exclusive", "wait", "fence"]
CompressionName: TypeAlias = Literal["lz4", "zstd", "snappy", "zlib"]

_COMPRESSIONS = {
    None: Compression.NONE,
    "lz4": Compression.LZ4,
    "zstd": Compression.ZSTD,
    "snappy": Compression.SNAPPY,
    "zlib": Compression.ZLIB,
}
_LEAST_BUFFER_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class ProducerOptions:
    """The options of `Client.open_producer`, which explains them."""

    name: str
    compression: CompressionName | None
    linger: float
    max_buffer_bytes: int
    send_timeout: float | None
    classic_batch_by_key: bool
    classic_hashing: ClassicHashing
    schema: Schema[Any] | None = None
    chunking: bool = False
    encrypt: Mapping[str, str | bytes] | None = field(default=None, repr=False)
    access: Access = "shared"
    sequence_ids: bool = False
    # Not public: it looks for an unconfirmed batch before resending it, and fails none for a quota.
    avoids_duplicates: bool = False
    # Not public: each message brings its own schema, if it has one.
    relays_schemas: bool = False
    # Not public: a message whose schema is refused does not fail, but is stored as bare bytes.
    may_drop_schemas: bool = False
    encryptor: Encryptor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.compression not in list(_COMPRESSIONS):
            raise ValueError(
                f"compression must be one of {list(_COMPRESSIONS)}, not {self.compression!r}"
            )
        require_int("max_buffer_bytes", self.max_buffer_bytes, _LEAST_BUFFER_BYTES)
        require_schema(self.schema)
        if self.schema is not None and self.schema._info is None:
            raise ValueError(
                f"schema={self.schema!r} only reads; "
                "give a producer the schema of its values, such as Json(Order)"
            )
        require_bool("chunking", self.chunking)
        require_choice("access", self.access, *get_args(Access))
        if require_bool("sequence_ids", self.sequence_ids) and self.chunking:
            raise ValueError(
                "sequence_ids=True cannot be combined with chunking=True, since a broker can take "
                "a message's first chunk for all of it, and then drops the message for good"
            )
        require_bool("classic_batch_by_key", self.classic_batch_by_key)
        require_choice("classic_hashing", self.classic_hashing, *get_args(ClassicHashing))
        if self.linger != 0:
            require_seconds("linger", self.linger)
        timeout = self.send_timeout
        if timeout is not None and require_seconds("send_timeout", timeout) <= self.linger:
            raise ValueError(f"send_timeout ({timeout}) must be longer than linger ({self.linger})")
        if self.encrypt is not None:
            object.__setattr__(self, "encryptor", Encryptor(self.encrypt))

    @property
    def encryption_overhead(self) -> int:
        """The most bytes that encryption adds to an entry."""
        return 0 if self.encryptor is None else self.encryptor.overhead

    @property
    def compression_code(self) -> Compression:
        return _COMPRESSIONS[self.compression]
