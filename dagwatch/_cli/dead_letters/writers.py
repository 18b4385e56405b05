"""Finds the schema that a letter's message was written with.

A value that is read by another version can be wrong with no error, so none is guessed:

    the letter                                       its schema is
    names a version of the dead-letter topic         that one
    is dagwatch's, with ORIGIN_SCHEMA_VERSION        that version of its origin
    is dagwatch's otherwise, or its origin has none  none
    is another client's                              the only version that its origin has had, or
                                                     that of the message, if that is still stored
"""

import re
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeAlias, TypeVar

import trio

from ..._dead_letters.properties import Origin
from ..._model.entry_info import version_number
from ..._model.errors import (
    AuthError,
    BrokerError,
    CorruptError,
    MessageNotFoundError,
    RequestTimeoutError,
    TopicNotFoundError,
)
from ..._model.message import Message
from ..._model.message_id import MessageId
from ..._model.names import TopicName
from ..._schemas.base import SchemaInfo
from ..._session.lifecycle import settings_of
from .waiting import Letters

T = TypeVar("T")
_Version: TypeAlias = tuple[SchemaInfo, bytes] | None

# The ledger, the entry, the partition and perhaps the index in a batch. It names no segment.
_JAVA_ID = re.compile(r"([0-9]{1,18}):([0-9]{1,18}):-?[0-9]+(?::-?[0-9]+)?")


class UnknownSchemaError(Exception):
    """The message had a schema, or may have had one, and it cannot be found."""


class LetterSchemas:
    """Finds letters' schemas. `fallback` is the origin's version for those that leave a doubt."""

    def __init__(self, letters: Letters, fallback: int | None) -> None:
        self._client, self._writers = letters.client, letters.backlog.writers
        self._fallback = fallback
        self._versions: dict[tuple[TopicName, int | None], _Version | str] = {}  # or a refusal
        self._segments: dict[TopicName, list[int]] = {}  # that of the latest message comes first
        self._latest: tuple[object, Message[object] | None] = None, None  # an entry, its message

    async def find(self, letter: Message[object], origin: Origin) -> SchemaInfo | None:
        """The schema, or None for bare bytes."""
        topic, number = origin.topic_name, origin.schema_version
        names_one = letter.schema_version is not None
        if names_one and (schema := await self._schema_of(letter)) is not None:
            return schema
        if topic is not None:
            if number is None and not (names_one or origin.is_from_dagwatch):
                return await self._find_for_another_client(origin, topic)
            if number is not None and (found := await self._fetch(topic, number)):
                return found[0]
        if number is None and not names_one:
            return None
        return await self._fall_back(topic, "the schema that it was written with has been deleted")

    async def _find_for_another_client(self, origin: Origin, topic: TopicName) -> SchemaInfo | None:
        if (latest := await self._fetch(topic, None)) is None:
            return None
        if version_number(latest[1]) == 0:
            return latest[0]
        if (message := await self._fetch_message(origin, topic)) is not None:
            schema = await self._schema_of(message)
            if schema is not None or message.schema_version is None:
                return schema
        why = f"it names no schema, {topic} has had several, and the message is gone from there"
        return await self._fall_back(topic, why)

    async def _fall_back(self, topic: TopicName | None, why: str) -> SchemaInfo:
        if topic is None or self._fallback is None:
            raise UnknownSchemaError(f"{why}; name the origin's version with --schema-version")
        if (found := await self._fetch(topic, self._fallback)) is None:
            raise UnknownSchemaError(f"{topic} has no schema version {self._fallback}")
        return found[0]

    async def _fetch(self, topic: TopicName, number: int | None) -> _Version:
        if (topic, number) not in self._versions:
            try:
                found = await self._in_time(self._writers.fetch(str(topic), number))
            except (AuthError, BrokerError) as error:  # which need not hold up other origins
                self._versions[topic, number] = f"its origin's schema cannot be had: {error}"
            else:
                self._versions[topic, number] = found
        if isinstance(answer := self._versions[topic, number], str):
            raise UnknownSchemaError(answer)
        return answer

    async def _schema_of(self, message: Message[object]) -> SchemaInfo | None:
        return self._writers.known(message) or await self._in_time(self._writers.schema_of(message))

    async def _in_time(self, fetching: Awaitable[T]) -> T:
        """Give a deadline to a call of `Writers`, which would wait out any outage."""
        timeout = settings_of(self._client).request_timeout
        with trio.move_on_after(timeout):
            return await fetching
        raise RequestTimeoutError(f"the broker has not sent a letter's schema in {timeout:g} s")

    async def _fetch_message(self, origin: Origin, topic: TopicName) -> Message[object] | None:
        """The first message of the original's entry, all of whose messages have one schema."""
        if (match := _JAVA_ID.fullmatch(origin.message_id or "")) is None:
            return None
        entry = topic, int(match[1]), int(match[2])
        if self._latest[0] != entry:  # the letters of one batch tend to come together
            self._latest = entry, await self._fetch_entry(*entry)
        return self._latest[1]

    async def _fetch_entry(
        self, topic: TopicName, ledger: int, entry: int
    ) -> Message[object] | None:
        if topic not in self._segments:
            self._segments[topic] = []
            with suppress(TopicNotFoundError, AuthError):
                async with self._client.open_watch(str(topic)) as watch:
                    self._segments[topic] = list(watch.layout.segments)
        segments = self._segments[topic]
        for segment_id in segments:  # a ledger's id is unique in its cluster
            with suppress(MessageNotFoundError, CorruptError, AuthError):
                message_id = MessageId(segment_id, ledger, entry, 0)
                message = await self._client.fetch(str(topic), message_id)
                segments.sort(key=segment_id.__ne__)
                return message
        return None
