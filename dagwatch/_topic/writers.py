"""Finds the schema that a message was written with, so that its copy can have it too."""

import trio

from .._model.entry_info import SCHEMA_VERSION_BYTES
from .._model.errors import DagwatchError
from .._model.log import log
from .._model.message import Message
from .._protocol.refusals import can_pass
from .._schemas.base import SchemaInfo
from .._session.reconnect import Delays
from .dag_watch import DagWatch
from .schemas import get_schema

_MAX_KNOWN_SCHEMAS = 256


class Writers:
    """Fetches writers' schemas over the connection of a watch, which may be of any topic.

    It waits out an outage. A refusal is raised, or with `may_drop` logged and taken for no schema.
    """

    def __init__(self, watch: DagWatch, *, may_drop: bool = False) -> None:
        self._watch, self._may_drop = watch, may_drop
        # By topic, ledger and version. A topic that is created again reuses versions, not ledgers.
        self._known: dict[tuple[str, int, bytes], SchemaInfo | None] = {}
        self._fetching = trio.Lock()  # so that the messages of one version ask once
        self._waiting_for: str | None = None

    async def schema_of(self, message: Message[object]) -> SchemaInfo | None:
        """The writer's schema, or None if the message names none, or one that is deleted."""
        if message.schema_version is None:
            return None
        if (schema := self.known(message)) is not None:
            return schema
        key = _key_of(message)
        async with self._fetching:
            if key not in self._known:
                if len(self._known) >= _MAX_KNOWN_SCHEMAS:
                    del self._known[next(iter(self._known))]
                found = await self.fetch(message.topic, message.schema_version)
                self._known[key] = None if found is None else found[0]
            return self._known[key]

    def known(self, message: Message[object]) -> SchemaInfo | None:
        """The writer's schema, if it has been fetched already."""
        decoder = message._info.decoder
        if decoder is not None and isinstance(decoder.writer, tuple):
            return SchemaInfo(*decoder.writer)  # by the consumer
        return self._known.get(_key_of(message))

    def explain(self) -> str | None:
        return self._waiting_for

    async def fetch(self, topic: str, number: int | None) -> tuple[SchemaInfo, bytes] | None:
        """Like `get_schema`, for the version of that number, or the latest."""
        version = None if number is None else number.to_bytes(SCHEMA_VERSION_BYTES)
        about = f"the schema of {topic}"
        about = about if number is None else f"version {number} of {about}"
        delays = Delays(self._watch.pool.settings.backoff)
        self._waiting_for = f"{about} is being fetched"
        try:
            while True:
                self._watch.status.check_open()
                try:
                    if (connection := self._watch.connection) is not None:
                        return await get_schema(connection, topic, version)
                except DagwatchError as error:
                    if can_pass(error):
                        self._waiting_for = f"{about} cannot be fetched yet: {error}"
                    elif self._may_drop:
                        log.warning("dead letters are stored without %s: %s", about, error)
                        return None
                    else:
                        raise
                await trio.sleep(delays.take())
        finally:
            self._waiting_for = None


def _key_of(message: Message[object]) -> tuple[str, int, bytes]:
    info = message._info
    return info.topic, info.ledger, info.schema_version
