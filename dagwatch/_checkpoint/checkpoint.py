"""The public values that say where a checkpoint consumer starts."""

from dataclasses import dataclass
from typing import Any, Self

from .._model.arguments import require_seconds_or_zero
from . import java_format, stored_format
from .state import State


@dataclass(frozen=True, slots=True)
class BeforeNewest:
    """A start this long before the publish time of the topic's newest message."""

    seconds: float

    def __post_init__(self) -> None:
        require_seconds_or_zero("seconds", self.seconds)


class Checkpoint:
    """A position in a whole topic, exact to the message. Get one from `consumer.checkpoint()`."""

    __slots__ = ("_state",)

    def __init__(self, state: State) -> None:
        if not isinstance(state, State):
            raise TypeError(
                "get a Checkpoint from consumer.checkpoint() or Checkpoint.from_bytes()"
            )
        self._state = state

    def to_bytes(self) -> bytes:
        """Versioned and checksummed. Every later release of dagwatch reads them."""
        return stored_format.encode(self._state)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises CheckpointError if they are damaged, or of a newer version."""
        return cls(stored_format.decode(_require_bytes(data)))

    def to_java(self) -> bytes:
        """For the official client's `Checkpoint.fromByteArray`."""
        return java_format.encode(self._state)

    @classmethod
    def from_java(cls, data: bytes) -> Self:
        """From the official client's `toByteArray`, which does not say what topic it is of."""
        return cls(java_format.decode(_require_bytes(data)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self._state == other._state

    def __hash__(self) -> int:
        return hash(self.to_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        state = self._state
        return f"<Checkpoint of {state.topic or 'the Java client'}, {len(state.segments)} segments>"


def _require_bytes(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a checkpoint is bytes, not {type(data).__name__}")
    return bytes(data)
