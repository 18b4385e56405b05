"""What an entry holds for an operator, who must be able to name even what cannot be read.

the entry                                          its ids
can be read                                        one for each message
is sound, but encrypted or too large to read here  one for each message that it claims
is corrupt                                         one, since nobody gets any of its messages
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._checkpoint.call import TopicCall
from .._consume.assembly import Assembly
from .._consume.options import MAX_MESSAGE_BYTES, SubscriptionOptions
from .._consume.received_entry import ReceivedEntry
from .._model.layout import Segment
from .._model.message import Message
from .._model.message_id import MessageId
from .._protocol import schema
from .._protocol.entries import UnreadableEntryError, UnsupportedEntryError
from .._schemas.base import Schema

# No producer writes such a batch, and an ack has a bit for each message.
_MAX_CLAIMED_MESSAGES = 1_000_000


class StoredMessage(NamedTuple):
    """A message's id, with either the message or the reason why it cannot be read.

    Attributes:
        entry_key: For a message that is sound but cannot be read, any routing key of its entry.
    """

    id: MessageId
    message: Message[Any] | None
    fault: str | None = None
    entry_key: bytes | None = None


class Contents(NamedTuple):
    """How many ids an entry has, and why it cannot be read, if so."""

    size: int
    fault: str | None = None
    is_corrupt: bool = False


def options_for(
    subscription: str,
    name: str,
    schema: Schema[Any] | None = None,
    decrypt: dict[str, str] | None = None,
) -> SubscriptionOptions:
    """The options of a call on a subscription, whose consumers the broker lists under `name`."""
    return SubscriptionOptions(
        subscription=subscription,
        name=name,
        schema=schema,
        decrypt=decrypt,
        start="earliest",
        max_poll_interval=None,
        max_buffer_bytes=1,
        max_message_bytes=MAX_MESSAGE_BYTES,
        on_gap="continue",
        on_corrupt="hold",
    )


def examine(entry: ReceivedEntry, options: SubscriptionOptions) -> Contents:
    try:
        return Contents(len(entry.decode(options.decryptor, options.max_message_bytes).values))
    except UnreadableEntryError as error:
        metadata = entry.metadata
        claimed = 1 if metadata.num_chunks_from_msg > 1 else metadata.num_messages_in_batch
        if isinstance(error, UnsupportedEntryError) and 0 < claimed <= _MAX_CLAIMED_MESSAGES:
            return Contents(claimed, str(error))
        return Contents(1, str(error), is_corrupt=True)


def unacknowledged_indexes(entry: ReceivedEntry, contents: Contents) -> Iterator[int]:
    bits = -1 if entry.unacked_bits is None or contents.is_corrupt else entry.unacked_bits
    return (index for index in range(contents.size) if bits >> index & 1)


async def stored_messages(
    call: TopicCall, segment: Segment, entry: ReceivedEntry, contents: Contents, indexes: list[int]
) -> list[StoredMessage]:
    """The messages of an entry that have these indexes."""
    if contents.fault is not None:
        ids = (MessageId(segment.id, *entry.reported_id, index) for index in indexes)
        key = None if contents.is_corrupt else _routing_key(entry.metadata)
        return [StoredMessage(message_id, None, contents.fault, key) for message_id in ids]
    messages = await call.decode(segment, entry)
    return [StoredMessage(messages[index].id, messages[index]) for index in indexes]


def incomplete_messages(segment: Segment, assembly: Assembly) -> Iterator[StoredMessage]:
    """Once all of a segment's entries have been added, the messages that lack chunks."""
    for each in assembly:
        message_id = MessageId(segment.id, *each.first_entry_id, 0)
        yield StoredMessage(message_id, None, f"it is only {each}")


def _routing_key(metadata: schema.MessageMetadata) -> bytes | None:
    if metadata.HasField("ordering_key"):
        return metadata.ordering_key
    if not metadata.HasField("partition_key"):
        return None
    key: str | bytes = metadata.partition_key  # bytes if it is not UTF-8
    if metadata.partition_key_b64_encoded:
        with suppress(ValueError):
            return base64.b64decode(key, validate=True)
    return key.encode() if isinstance(key, str) else key
