"""Tells the broker which schemas a producer writes with, and keeps the versions that it returns.

A broker never checks a payload. A consumer reads it by the version that its entry names, so a wrong
version gives wrong values and no error. Versions differ between topics, and start again when a
topic is created again. So they are asked for at each attach, and put in an entry as it is written.

An ordinary producer has one schema or none, and sends it in PRODUCER. A producer of copies
*relays* schemas: each message brings its own, which is registered just before it is first needed.
"""

import trio

from .._model.errors import DagwatchError, SchemaError
from .._model.log import log
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.refusals import is_forbidden, requires_a_schema
from .._schemas.base import SchemaInfo
from .._topic.schema_refusals import explaining_refusal
from .._topic.schemas import get_schema
from .._topic.segment import SegmentSession
from .batch import Batch
from .options import ProducerOptions

NO_VERSION = b""


class SchemaVersions:
    """The versions that one segment's producer has been given since it last attached."""

    def __init__(self, session: SegmentSession, options: ProducerOptions) -> None:
        self._session, self._relays = session, options.relays_schemas
        self._ours = None if options.schema is None else options.schema._info
        self._may_drop = options.may_drop_schemas
        self._own_version = NO_VERSION
        self._relayed: dict[SchemaInfo, bytes | DagwatchError] = {}  # a version, or its refusal
        self._enforcement: SchemaError | None = None  # the broker has refused bare bytes

    async def create_producer(
        self, connection: Connection, command: schema.Producer
    ) -> schema.ProducerSuccess:
        """Send PRODUCER with the producer's schema, and forget the versions of earlier ones."""
        self._relayed, self._enforcement = {}, None
        try:
            success = await self._attach_with(connection, command, self._ours)
        except SchemaError as error:
            if not (self._relays and requires_a_schema(error)):
                raise
            # The topic's own schema is always accepted, and commits no entry to its version.
            if not (latest := await get_schema(connection, self._session.status.topic or "", None)):
                raise
            success = await self._attach_with(connection, command, latest[0])
            self._enforcement = error
        self._own_version = NO_VERSION if self._ours is None else success.schema_version
        return success

    def lacks_version_for(self, batch: Batch) -> bool:
        return batch.writer is not None and batch.writer not in self._relayed

    async def register(self, connection: Connection, batch: Batch) -> None:
        """Ask for the version of the schema that a batch brings, unless the answer is known."""
        if (writer := batch.writer) is None or writer in self._relayed:
            return
        session = self._session
        command = schema.GetOrCreateSchema(topic=session.locate(), schema=writer.to_wire())
        about = f"a message's schema on {session.about}"
        try:
            with explaining_refusal(connection, about, writer):
                reply = await connection.call(command, about, schema.GetOrCreateSchemaResponse)
        except DagwatchError as error:
            if not (isinstance(error, SchemaError) or is_forbidden(error)):
                raise
            self._relayed[writer] = error
            if self._may_drop and self._enforcement is None:
                log.warning("dead letters are stored as bare bytes, since %s", error)
        else:
            self._relayed[writer] = reply.schema_version

    def version_for(self, batch: Batch) -> bytes | DagwatchError:
        """The version to put in a batch's entry, or the reason why it must not be written."""
        if not self._relays:
            return self._own_version
        answer = None if batch.writer is None else self._relayed[batch.writer]
        if isinstance(answer, bytes) or (answer is not None and not self._may_drop):
            return answer
        if (rule := self._enforcement) is None:
            return NO_VERSION
        lack = "the message has none" if answer is None else str(answer)
        text = f"the policy schemaValidationEnforced requires a schema, and {lack}"
        if self._may_drop:
            text += "; use a dead-letter topic of its own for each kind of message"
        return SchemaError(text, code=rule.code, reason=rule.reason, retryable=False)

    async def _attach_with(
        self, connection: Connection, command: schema.Producer, info: SchemaInfo | None
    ) -> schema.ProducerSuccess:
        about = self._session.about
        if info is not None:
            command.schema.CopyFrom(info.to_wire())
        with explaining_refusal(connection, about, info):
            return await connection.call(command, about, schema.ProducerSuccess)


@trio.lowlevel.enable_ki_protection
async def warn_if_typed(topic: str, connection: Connection) -> None:
    """Warn a producer without a schema if its topic has one. It never raises."""
    try:
        latest = await get_schema(connection, topic, None)
    except DagwatchError as error:
        log.debug("whether %s has a schema is unknown: %s", topic, error)
        return
    if latest is not None:
        log.warning(
            "%s has a schema, and this producer has none: its bytes are not checked and name no "
            "schema version, so consumers may misread them; open it with schema=",
            topic,
        )
