"""Fetches one message by its id, with a temporary reader."""

from dataclasses import fields
from typing import Any, Generic, cast

import trio

from .._consume.inbox import Delivery, MessageSource
from .._consume.options import ConsumerOptions
from .._consume.received_entry import ReadStatistics, ReceivedEntry
from .._consume.writer_schemas import WriterSchemas
from .._model.entry_info import EntryInfo
from .._model.errors import CorruptError, DagwatchError, MessageNotFoundError
from .._model.generics import ValueT_co
from .._model.message import Message, make_messages
from .._model.message_id import MessageId, names_a_message
from .._model.names import TopicName
from .._net.connection import Connection
from .._protocol.entries import UnreadableEntryError
from .._session.lifecycle import Resource
from .._session.pool import ConnectionPool
from .._topic.dag_watch import DagWatch
from .._topic.readers import find_end
from .._topic.segment import JobSession, SegmentSession
from .chunks import is_last_chunk
from .look_back import NoMessage, find_message, read_through


class Fetch(Resource, Generic[ValueT_co]):
    """One call of `Client.fetch`. Opening it does all the work, and sets `message`.

    It is a resource so that it is cancelled and closed as the others are, also with its client.
    """

    message: Message[ValueT_co]

    def __init__(
        self,
        pool: ConnectionPool,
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
        super().__init__(pool, "fetch", str(topic))
        self._id, self._options = message_id, options
        self._session = self._watch = DagWatch(
            pool, self._status, topic, create=False, on_layout=lambda _: None
        )
        self._schemas = (
            None if options.schema is None else WriterSchemas(self._watch, options.schema)
        )
        self._job: JobSession[ReceivedEntry | str] | None = None

    async def _open_with_retries(self) -> None:
        """Fail fast whatever the client's setting is, since a caller waits for the result."""
        await self._pool.started.wait()
        self._status.fails_fast = True
        await self._open()

    async def _open(self) -> None:
        if not names_a_message(self._id):
            raise self._not_found(
                "that is Java's earliest or latest, or its receipt for a dropped duplicate"
            )
        await super()._open()
        assert self._watch.layout is not None
        segment = self._watch.layout.segments.get(self._id._segment_id)
        if segment is None:
            raise self._not_found("it has no such segment, or has pruned it")
        job = self._job = JobSession(self._watch, segment, self._read)
        job.start()
        while not job.has_ended:
            # While the job is attached, it keeps its own time limits. Otherwise an open's apply.
            with trio.move_on_after(self._pool.settings.connect_timeout):
                await self._status.wait_until(lambda: job.has_ended or self._status.is_closed)
            await self._wait_for_sessions()
        entry = job.result or "its segment has been pruned"
        if isinstance(entry, str):
            raise self._not_found(entry)
        if self._schemas is not None and not entry.is_damaged:
            version = entry.metadata.schema_version
            while (decoder := self._schemas.decoder_for(version, segment, lambda: None)) is None:
                await self._wait_for_sessions()
            entry.decoder = decoder
        self.message = self._decode(job, entry)

    async def _read(self, session: SegmentSession, connection: Connection) -> ReceivedEntry | str:
        """The entry, with all its chunks if it has any, or else why there is none."""
        entry_id = self._id._ledger, self._id._entry
        # A reader would wait for an entry beyond the end.
        if entry_id > (await find_end(session, connection)).mark:
            return "its segment ends before that entry"
        found: list[ReceivedEntry] = []
        await read_through(session, connection, entry_id, entry_id, found.append)
        if not found:
            return "that entry has been trimmed, was aborted, or is not of this topic"
        if (entry := found[0]).is_damaged or not entry.is_chunk:
            return entry
        if not is_last_chunk(entry):
            return "that entry is a chunk, and a chunked message has the id of its last one"
        limit = self._options.max_message_bytes
        joined = await find_message(entry, None, limit, ReadStatistics(), session, connection)
        if joined is NoMessage.REPEAT:
            return "that entry only repeats the last chunk of an earlier message"
        return "its first chunks have been trimmed" if joined is NoMessage.GONE else joined

    def _decode(self, session: SegmentSession, entry: ReceivedEntry) -> Message[Any]:
        options, topic = self._options, self._status.topic
        try:
            keys, payloads, extras = entry.decode(options.decryptor, options.max_message_bytes)
        except UnreadableEntryError as error:
            raise CorruptError(
                f"the message {self._id} of {topic} cannot be read: {error}",
                topic=topic,
                segment_id=self._id._segment_id,
                position="{}:{}".format(*entry.reported_id),
                reason=str(error),
            ) from None
        if self._id._index >= len(payloads):
            raise self._not_found(f"the last index in that entry is {len(payloads) - 1}")
        # Only the plain part of a delivery is kept, so that the message leads back to no session.
        delivery = Delivery(cast(MessageSource, session), entry, 0)
        info = EntryInfo(*[getattr(delivery, field.name) for field in fields(EntryInfo)])
        return make_messages(payloads, keys, extras, info)[self._id._index]

    def _not_found(self, why: str) -> MessageNotFoundError:
        return MessageNotFoundError(f"{self._status.topic} has no message {self._id}: {why}")

    def _release(self, cause: DagwatchError) -> None:
        if self._job is not None:
            self._job.stop()
        if self._schemas is not None:
            self._schemas.stop()
        self._status.wake()
