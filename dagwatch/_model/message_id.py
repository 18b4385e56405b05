"""The id of a stored message."""

import re
import reprlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from .arguments import require_bytes, require_str
from .java_ids import JavaId, decode_java_id, encode_java_id, is_classic_id
from .layout import Segment

_PARTITION_SUFFIX = re.compile(r"-partition-([0-9]{1,9})$")
_TEXT = re.compile(r"[\s\ufeff]*([0-9]{1,19}):([0-9]{1,19}):([0-9]{1,19}):([0-9]{1,10})\s*")


@dataclass(frozen=True, order=True, init=False, repr=False)
class MessageId:
    """Identifies one stored message within its topic.

    A send returns one, and a received message has it as `message.id`. It is the same on every
    redelivery. Ids can be compared, sorted, hashed and pickled. The ids of one key rise in the
    order of its messages, through splits and merges too. Between keys the order means nothing.

    `str(id)` is stable and unique in the topic, so it can serve as a key for dropping repeats.

    Example:
        message = await client.fetch("orders", dagwatch.MessageId.parse("3:209:17:0"))
    """

    # `_form` has what only Java's ids tell; see `_pack_form`. `_java` is set only on an id from
    # Java's bytes that would otherwise give others. Neither takes part in equality or order.
    __slots__ = ("_entry", "_form", "_index", "_java", "_ledger", "_segment_id")

    _segment_id: int
    _ledger: int
    _entry: int
    _index: int
    if TYPE_CHECKING:
        _form: int = field(compare=False)

    def __init__(
        self, _segment_id: int, _ledger: int, _entry: int, _index: int, _form: int = 0
    ) -> None:
        set_slot = object.__setattr__
        set_slot(self, "_segment_id", _segment_id)
        set_slot(self, "_ledger", _ledger)
        set_slot(self, "_entry", _entry)
        set_slot(self, "_index", _index)
        set_slot(self, "_form", _form)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read what `str(id)` returned. Whitespace around it is ignored.

        Args:
            text: The segment, the ledger, the entry and the index in the batch, with colons
                between them.

        Returns:
            An id that equals the original.

        Raises:
            ValueError: The text is not a message id.
            TypeError: It is not a `str`.

        Example:
            assert dagwatch.MessageId.parse(str(message.id)) == message.id
        """
        problem = "it must be four whole numbers, segment:ledger:entry:index, such as 3:209:17:0"
        if match := _TEXT.fullmatch(require_str("a message id", text)):
            segment_id, ledger, entry, index = map(int, match.groups())
            if max(segment_id, ledger, entry) < 2**63 and index < 2**31:
                return cls(segment_id, ledger, entry, index)
            problem = "one of its numbers is too large"
        raise ValueError(f"{reprlib.repr(text)} is not a message id: {problem}")

    def to_java(self) -> bytes:
        """Encode it for the official Java client's `MessageId.fromByteArray`.

        Returns:
            The bytes of an id that equals the one which Java has for the same message. Java's ids
            also tell whether a message is in a batch, and in a partition of a classic topic. Text
            does not, so an id from `parse` is taken to be in a batch and in no partition. One from
            `from_java` gives the very bytes that it came from, unless those were a classic id.

        Example:
            await report(message.id.to_java())
        """
        if java := self._kept_java():
            return java
        partition, index = (self._form >> 1) - 1, -1 if self._form & 1 else self._index
        return encode_java_id(JavaId(self._segment_id, self._ledger, self._entry, partition, index))

    @classmethod
    def from_java(cls, data: bytes) -> Self:
        """Decode what the official Java client's `MessageId.toByteArray` returned.

        Args:
            data: Those bytes, or the id of a classic topic's message as a classic client writes
                it, such as with pulsar-client's `serialize()`.

        Returns:
            An id that equals the one which dagwatch has for the same message. Java's `earliest`
            and `latest` name no message, and so are good only for `to_java`.

        Raises:
            ValueError: The bytes are damaged.
            TypeError: `data` is not bytes, a bytearray or a memoryview.

        Example:
            message = await client.fetch("orders", dagwatch.MessageId.from_java(data))
        """
        data = require_bytes("a Java message id", data)
        java = decode_java_id(data)
        form = _pack_form(java.partition, is_batch=java.batch_index >= 0)
        message_id = cls(java.segment_id, java.ledger, java.entry, max(java.batch_index, 0), form)
        if not is_classic_id(data) and message_id.to_java() != data:
            object.__setattr__(message_id, "_java", data)
        return message_id

    def __str__(self) -> str:
        return f"{self._segment_id}:{self._ledger}:{self._entry}:{self._index}"

    def __repr__(self) -> str:
        return f"<MessageId {self}>"

    def __getstate__(self) -> list[Any]:
        # This is a stored format. The first release writes four numbers, and ignores what follows.
        numbers = [self._segment_id, self._ledger, self._entry, self._index]
        if java := self._kept_java():
            return [*numbers, self._form, java]
        return [*numbers, self._form] if self._form else numbers

    def __setstate__(self, state: list[Any]) -> None:
        MessageId.__init__(self, *state[:5])
        if len(state) > 5:
            object.__setattr__(self, "_java", state[5])

    def _kept_java(self) -> bytes | None:
        return getattr(self, "_java", None)


def names_a_message(message_id: MessageId) -> bool:
    """False for Java's `earliest` and `latest`, and for its receipt of a dropped duplicate."""
    ledger, entry = message_id._ledger, message_id._entry
    return min(message_id._segment_id, ledger, entry) >= 0 and not ledger == entry == 2**63 - 1


def id_form(segment: Segment, *, is_batch: bool) -> int:
    """The `_form` of the ids of one entry of that segment."""
    suffix = segment._is_partition and _PARTITION_SUFFIX.search(segment._name)
    return _pack_form(int(suffix[1]) if suffix else -1, is_batch=is_batch)


def _pack_form(partition: int, *, is_batch: bool) -> int:
    """One number, which pickles hold, and which is 0 for a batch in no partition (-1)."""
    return (partition + 1) << 1 | (not is_batch)
