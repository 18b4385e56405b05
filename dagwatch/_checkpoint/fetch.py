"""Finds one message by its id, with a temporary reader."""

from typing import Generic

from .._consume.options import ConsumerOptions
from .._consume.received_entry import ReadStatistics, ReceivedEntry
from .._model.errors import CorruptError, MessageNotFoundError
from .._model.generics import ValueT_co
from .._model.layout import Segment
from .._model.message import Message
from .._model.message_id import MessageId, names_a_message
from .._model.names import TopicName
from .._net.connection import Connection
from .._protocol.entries import UnreadableEntryError
from .._session.pool import ConnectionPool
from .._topic.readers import find_end
from .._topic.segment import SegmentSession
from .call import TopicCall
from .chunks import is_last_chunk
from .look_back import NoMessage, find_message, read_through


class MessageCall(TopicCall):
    """A call about one message. Opening it reads that message's entry, or raises.

    Attributes:
        segment, entry: Where the message is. The index of its id has not been checked.
    """

    segment: Segment
    entry: ReceivedEntry

    def __init__(
        self,
        pool: ConnectionPool,
        source: str,
        topic: TopicName,
        message_id: MessageId,
        options: ConsumerOptions,
    ) -> None:
        if not isinstance(message_id, MessageId):
            readers = {str: "; use MessageId.parse()", bytes: "; use MessageId.from_java()"}
            kind = type(message_id)
            raise TypeError(
                f"message_id must be a MessageId, not {kind.__name__}{readers.get(kind, '')}"
            )
        super().__init__(pool, source, topic, options)
        self._id = message_id

    async def _open(self) -> None:
        if not names_a_message(self._id):
            raise self._not_found(
                "that is Java's earliest or latest, or its receipt for a dropped duplicate"
            )
        await super()._open()
        segment = self.layout.segments.get(self._id._segment_id)
        if segment is None:
            raise self._not_found("it has no such segment, or has pruned it")
        found = await self.run_on_segments([segment], self._read)
        entry = found.get(segment.id, "its segment has been pruned")
        if isinstance(entry, str):
            raise self._not_found(entry)
        self.segment, self.entry = segment, entry

    async def _read(self, session: SegmentSession, connection: Connection) -> ReceivedEntry | str:
        """The entry, or else why there is none."""
        entry_id = self._id._ledger, self._id._entry
        # A reader would wait for an entry beyond the end.
        if entry_id > (await find_end(session, connection)).mark:
            return "its segment ends before that entry"
        found: list[ReceivedEntry] = []
        await read_through(session, connection, entry_id, entry_id, found.append)
        if not found:
            return "that entry has been trimmed, was aborted, or is not of this topic"
        return found[0]

    def _require_index_below(self, count: int) -> None:
        if self._id._index >= count:
            raise self._not_found(f"the last index in that entry is {count - 1}")

    def _not_found(self, why: str) -> MessageNotFoundError:
        return MessageNotFoundError(f"{self._status.topic} has no message {self._id}: {why}")


class Fetch(MessageCall, Generic[ValueT_co]):
    """One call of `Client.fetch`. Opening it does all the work, and sets `message`."""

    message: Message[ValueT_co]

    async def _open(self) -> None:
        await super()._open()
        try:
            messages = await self.decode(self.segment, self.entry)
        except UnreadableEntryError as error:
            raise CorruptError(
                f"the message {self._id} of {self._status.topic} cannot be read: {error}",
                topic=self._status.topic,
                segment_id=self._id._segment_id,
                position="{}:{}".format(*self.entry.reported_id),
                reason=str(error),
            ) from None
        self._require_index_below(len(messages))
        self.message = messages[self._id._index]

    async def _read(self, session: SegmentSession, connection: Connection) -> ReceivedEntry | str:
        """The entry, with all its chunks if it has any, or else why there is none."""
        entry = await super()._read(session, connection)
        if isinstance(entry, str) or entry.is_damaged or not entry.is_chunk:
            return entry
        if not is_last_chunk(entry):
            return "that entry is a chunk, and a chunked message has the id of its last one"
        limit = self._options.max_message_bytes
        joined = await find_message(entry, None, limit, ReadStatistics(), session, connection)
        if joined is NoMessage.REPEAT:
            return "that entry only repeats the last chunk of an earlier message"
        return "its first chunks have been trimmed" if joined is NoMessage.GONE else joined
