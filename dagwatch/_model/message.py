"""A received message.

A broker stores and delivers entries, and an entry holds one message or a batch of them. A consumer
makes a `Message` for each, so a message is kept small: it holds its value, its key, its index in
the entry and any `Extras`. All else is in one `EntryInfo` that the entry's messages share, and is
derived from that on request. So a message that is kept keeps nothing of its neighbours alive.

`value` is a plain slot, since a property would slow every consumer down. With a schema it has to be
decoded at its first use, so such a message begins as an `_UndecodedMessage`, where `value` is a
property, and turns into a `Message` once the slot is filled.
"""

import copyreg
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import repeat, starmap
from typing import Any, Generic, Self

from .entry_info import EntryInfo, Extras, version_number
from .generics import ValueT_co
from .message_id import MessageId
from .text import text_of
from .times import time_from_ms

_PICKLE_VERSION = 2
_NO_EXTRAS = Extras({}, 0)


class Message(Generic[ValueT_co]):
    """A message that a consumer has received.

    `pickle` and `copy.deepcopy` give a message with the same contents and no consumer, which suits
    a process pool or a task queue. Acknowledge the original, since such a copy cannot be
    acknowledged. The result of `copy.copy` keeps its consumer, and can stand in for the original.

    Example:
        async for message in consumer:
            print(message.key, message.value, message.publish_time)
            consumer.ack(message)
    """

    __slots__ = ("_attempt", "_extras", "_index", "_info", "_key", "_payload", "key", "value")

    value: ValueT_co
    """The bytes that were sent, or None for a null message; or with `schema=`, what they decode to.

    They are decoded at the first use, on the caller's thread, and bytes that do not fit raise
    `DecodeError` from here. You may assign to it. Statistics, nacks and dead letters still go by
    the bytes that were sent, and each attempt of `process` decodes them anew.
    """

    key: str | None
    """The key that it was sent with, or None. For a binary key this is its base64."""

    _attempt: int  # left unset until a retry, which spares each message a store

    def __init__(
        self,
        value: bytes | None,
        key: str | None,
        info: EntryInfo,
        index: int,
        extras: Extras | None = None,
    ) -> None:
        # `value` and `key` are the application's to change, so dagwatch reads its own names.
        self._payload = value
        if info.decoder is None:
            _set_value(self, value)
        else:
            self.__class__ = _UndecodedMessage
        self.key = self._key = key
        self._info = info
        self._index = index
        self._extras = extras

    @property
    def id(self) -> MessageId:
        """Its id, which is unique in its topic and the same on every redelivery."""
        info = self._info
        return MessageId(info.segment_id, info.ledger, info.entry, self._index, info.id_form)

    @property
    def data(self) -> bytes | None:
        """The bytes that were sent, whatever the schema, or None for a null message."""
        return self._payload

    @property
    def key_bytes(self) -> bytes | None:
        """The bytes of a binary key, or the UTF-8 of any other, or None."""
        if self._extras is not None and self._extras.key_bytes is not None:
            return self._extras.key_bytes
        return None if self._key is None else self._key.encode()

    @property
    def ordering_key(self) -> bytes | None:
        """The ordering key that it was sent with, or None. It routes in place of the key."""
        return self._extras.ordering_key if self._extras else None

    @property
    def topic(self) -> str:
        """The full name of its topic, such as `topic://public/default/orders`."""
        return self._info.topic

    @property
    def properties(self) -> Mapping[str, str]:
        """The properties that it was sent with, or an empty mapping."""
        if (extras := self._extras) is None:
            return {}
        if extras.sent_properties is None:  # a dead letter must not get the application's changes
            sent, event_ms, size, _, ordering_key, key_bytes, binary_key, raw = extras
            fields = {**sent}, event_ms, size, sent, ordering_key, key_bytes, binary_key, raw
            extras = self._extras = tuple.__new__(Extras, fields)  # the class's call costs double
        return extras.properties

    @property
    def publish_time(self) -> datetime:
        """When its batch was published, in UTC, by the producer's clock."""
        return time_from_ms(self._info.publish_ms)

    @property
    def event_time(self) -> datetime | None:
        """The `event_time` that it was sent with, in UTC, or None."""
        extras = self._extras
        return time_from_ms(extras.event_ms) if extras and extras.event_ms else None

    @property
    def producer_name(self) -> str:
        """The name under which its producer was attached to the segment."""
        return text_of(self._info.producer_name)

    @property
    def sequence_id(self) -> int:
        """The number that its producer gave it.

        Where a producer numbers only its entries, as dagwatch's does, a batch shares one number.
        """
        ids = self._info.sequence_ids
        return ids if isinstance(ids, int) else ids[self._index]

    @property
    def schema_version(self) -> int | None:
        """The version of the topic's schema that it was written with, or None if it names none."""
        return version_number(self._info.schema_version)

    @property
    def replicated_from(self) -> str | None:
        """The cluster from which geo-replication has copied it, or None."""
        return text_of(self._info.replicated_from) or None

    @property
    def redelivery_count(self) -> int:
        """How often it has come again after a nack or an eviction; 0 at first.

        A broker does not count a redelivery that follows a lost consumer, so this cannot catch a
        message that crashes the process. On a checkpoint consumer it is always 0.
        """
        return self._info.redelivery_count

    @property
    def attempt(self) -> int:
        """Which attempt of `process` this is, from 1. Other consumers' attempts do not count."""
        return getattr(self, "_attempt", 1)

    def as_dict(self) -> dict[str, Any]:
        """Return its attributes by name, as a row for a data frame. `id` is given as text.

        Raises:
            DecodeError: As `value` does.

        Example:
            frame = pandas.DataFrame(each.as_dict() for each in await consumer.receive_batch())
        """
        return {
            "topic": self.topic,
            "id": str(self.id),
            "key": self.key,
            "value": self.value,
            "properties": dict(self.properties),
            "publish_time": self.publish_time,
            "event_time": self.event_time,
            "ordering_key": self.ordering_key,
            "producer_name": self.producer_name,
            "sequence_id": self.sequence_id,
            "schema_version": self.schema_version,
            "replicated_from": self.replicated_from,
            "redelivery_count": self.redelivery_count,
        }

    def _forget_decoded_value(self) -> None:
        """Have a typed value decoded anew, since a failed handler may have changed it halfway."""
        if self._info.decoder is not None:
            self.__class__ = _UndecodedMessage
            _set_value(self, None)

    def _extras_as_sent(self) -> Extras:
        extras = self._extras or Extras({}, 0)
        sent = extras.sent_properties
        return extras if sent is None else extras._replace(properties=sent, sent_properties=None)

    def __repr__(self) -> str:
        size = "null" if self._payload is None else f"{len(self._payload)} bytes"
        return f"<Message {self.id} key={self.key!r}, {size}>"

    def __copy__(self) -> Self:
        # Without this, `copy.copy` would go through `__getstate__` and lose the consumer.
        twin = type(self)(self._payload, self._key, self._info, self._index, self._extras)
        twin.key, twin._attempt = self.key, self.attempt
        if not isinstance(self, _UndecodedMessage):
            twin.value = self.value
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The contents for `pickle` and `deepcopy`.

        This is a stored format, which every later release must read. Apart from the value and the
        schema it holds only built-in types, so that a pickle names no private module. Version 2
        adds optional keys alone, and a message that needs none of them is written as version 1.
        """
        info, extras = self._info, self._extras or _NO_EXTRAS
        state = {
            "version": 1,
            "topic": info.topic,
            "id": (info.segment_id, info.ledger, info.entry, self._index),
            "key": self.key,
            "payload": self._payload,
            "properties": dict(self.properties),
            "publish_ms": info.publish_ms,
            "event_ms": extras.event_ms,
            "redelivery_count": info.redelivery_count,
        }
        if self.attempt != 1:
            state["attempt"] = self.attempt
        optional: dict[str, Any] = {
            "id_form": info.id_form or None,
            "producer_name": self.producer_name or None,
            "sequence_id": self.sequence_id or None,
            "schema_version": info.schema_version or None,
            "replicated_from": self.replicated_from,
            "ordering_key": extras.ordering_key,
            "key_bytes": extras.key_bytes,
        }
        if isinstance(self, _UndecodedMessage) and (decoder := info.decoder):
            optional |= {"schema": decoder.schema, "writer": decoder.writer}
        elif self.value is not self._payload:
            state["value"] = self.value
        if present := {name: each for name, each in optional.items() if each is not None}:
            state |= present | {"version": _PICKLE_VERSION}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"the pickled message is of the newer version {state['version']}, and this "
                f"dagwatch reads up to version {_PICKLE_VERSION}; upgrade dagwatch"
            )
        segment_id, ledger, entry, index = state["id"]
        schema = state.get("schema")
        info = EntryInfo(
            topic=state["topic"],
            segment_id=segment_id,
            ledger=ledger,
            entry=entry,
            publish_ms=state["publish_ms"],
            redelivery_count=state["redelivery_count"],
            id_form=state.get("id_form", 0),
            producer_name=state.get("producer_name", ""),
            replicated_from=state.get("replicated_from", ""),
            sequence_ids=state.get("sequence_id", 0),
            schema_version=state.get("schema_version", b""),
            decoder=None if schema is None else schema._value_decoder(state.get("writer")),
        )
        extras = Extras(
            state["properties"],
            state["event_ms"],
            ordering_key=state.get("ordering_key"),
            key_bytes=state.get("key_bytes"),
        )
        Message.__init__(self, state["payload"], state["key"], info, index, extras)
        self._attempt = state.get("attempt", 1)
        if "value" in state:
            self.value = state["value"]


_set_value = vars(Message)["value"].__set__


class _UndecodedMessage(Message[Any]):
    """A message with a schema, until its value is first read or assigned."""

    __slots__ = ()

    @property
    def value(self) -> Any:
        decoder = self._info.decoder
        assert decoder is not None
        value = decoder.decode(self)
        if type(self) is Message:  # another thread has decoded or assigned it meanwhile
            return self.value
        _set_value(self, value)  # first, since another thread may read the slot after the next line
        self.__class__ = Message  # type: ignore[assignment]
        return value

    @value.setter
    def value(self, value: Any) -> None:
        _set_value(self, value)
        self.__class__ = Message  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle must name the public class. Its state makes it one of these again.
        return copyreg._reconstructor, (Message, object, None), self.__getstate__()  # type: ignore[attr-defined]


def make_messages(
    payloads: Sequence[bytes | None],
    keys: Sequence[str | None],
    extras: Mapping[int, Extras],
    info: EntryInfo,
) -> list[Message]:
    """Make all the messages of one entry.

    This is a consumer's hottest loop. It does the work of `Message.__init__` in place, which
    spares a call for each message.
    """
    kind = Message if info.decoder is None else _UndecodedMessage
    messages: list[Message] = list(starmap(object.__new__, repeat((kind,), len(payloads))))
    if kind is Message:
        for index, message in enumerate(messages):
            message.value = message._payload = payloads[index]
            message.key = message._key = keys[index]
            message._info = info
            message._index = index
            message._extras = None
    else:
        for index, message in enumerate(messages):
            message._payload = payloads[index]
            message.key = message._key = keys[index]
            message._info = info
            message._index = index
            message._extras = None
    for index, each in extras.items():
        messages[index]._extras = each
    return messages
