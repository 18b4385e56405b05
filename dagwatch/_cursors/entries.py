"""What an entry holds for an operator, who must be able to name even what cannot be read.

the entry                                          its ids
can be read                                        one for each message
is sound, but encrypted or too large to read here  one for each message that it claims
is corrupt                                         one, since nobody gets any of its messages
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._checkpoint.call import TopicCall
from .._consume.options import MAX_MESSAGE_BYTES, SubscriptionOptions
from .._consume.received_entry import ReceivedEntry
from .._model.layout import Segment
from .._model.message import Message
from .._model.message_id import MessageId
from .._protocol.entries import UnreadableEntryError, UnsupportedEntryError
from .._schemas.base import Schema

# No producer writes such a batch, and an ack has a bit for each message.
_MAX_CLAIMED_MESSAGES = 1_000_000


class StoredMessage(NamedTuple):
    """A message's id, with either the message or the reason why it cannot be read."""

    id: MessageId
    message: Message[Any] | None
    fault: str | None = None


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
        return [StoredMessage(message_id, None, contents.fault) for message_id in ids]
    messages = await call.decode(segment, entry)
    return [StoredMessage(messages[index].id, messages[index]) for index in indexes]
