"""The consumers and readers of one connection."""

from functools import partial
from typing import NamedTuple

from dagwatch._protocol import schema
from dagwatch._protocol.ack_sets import from_words
from dagwatch._protocol.codes import (
    MANAGED_MARKER,
    NO_REQUEST,
    AckType,
    InitialPosition,
    ServerError,
)

from .._model.consumer import Consumer
from .._model.cursor import Cursor
from .._model.errors import RefusalError
from .._model.log import Log
from .peer import Peer


class _Attachment(NamedTuple):
    log: Log
    subscription: str
    cursor: Cursor
    consumer: Consumer


class Consumers:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._attached: dict[int, _Attachment] = {}

    def subscribe(self, command: schema.Subscribe) -> None:
        if command.consumer_id not in self._attached:
            log = self._peer.owned_log(command.topic, create_classic=command.force_topic_creation)
            if command.subscription in log.hung_subscriptions:
                return
            cursor = _cursor_for(log, command)
            evict = partial(self._evict, command.consumer_id)
            consumer = Consumer(self._peer, command.consumer_id, command.consumer_name, evict)
            if command.HasField("consumer_epoch"):
                consumer.epoch = command.consumer_epoch
            try:
                cursor.add(consumer, command)
            finally:
                _drop_if_unused(log, command.subscription)
            if schema.KeyValue(**MANAGED_MARKER) not in command.metadata:
                log.unmarked.add(consumer)
            self._attached[consumer.id] = _Attachment(log, command.subscription, cursor, consumer)
        self._peer.send(schema.Success(request_id=command.request_id))

    def flow(self, command: schema.Flow) -> None:
        if attached := self._attached.get(command.consumer_id):
            attached.cursor.flow(attached.consumer, command.messagePermits)

    def acknowledge(self, command: schema.Ack) -> None:
        attached = self._attached.get(command.consumer_id)
        if attached is None:
            return  # not even a receipt
        log, _, cursor, _ = attached
        receipt = schema.AckResponse(consumer_id=command.consumer_id, request_id=command.request_id)
        cumulative = command.ack_type == AckType.CUMULATIVE
        if cumulative and cursor.is_shared:
            self._peer.site.report("a cumulative ack on a shared subscription does nothing")
        elif cumulative and len(command.message_id) != 1:
            self._peer.site.report("a cumulative ack does nothing unless it names one entry")
        else:
            for position in command.message_id:
                if log.is_beyond_end(position):
                    receipt.error = ServerError.UnknownError
                    receipt.message = "Invalid mark deleted position"
                    break
                if cumulative:
                    cursor.acknowledge_before(log.index_from(position))
                if (index := log.index_of(position)) is not None:
                    cursor.acknowledge(index, from_words(position.ack_set))
        if command.HasField("request_id"):
            self._peer.send(receipt)
        cursor.settle()

    def redeliver(self, command: schema.Redeliver) -> None:
        if command.consumer_id not in self._attached:
            return
        log, _, cursor, consumer = self._attached[command.consumer_id]
        if command.HasField("consumer_epoch"):
            consumer.epoch = max(consumer.epoch or 0, command.consumer_epoch)
        indexes = [index for index in map(log.index_of, command.message_ids) if index is not None]
        cursor.redeliver(consumer, indexes if command.message_ids else None)

    def tell_last_message_id(self, command: schema.GetLastMessageId) -> None:
        if command.consumer_id not in self._attached:
            raise RefusalError(ServerError.MetadataError, "Consumer not found")
        log, _, cursor, _ = self._attached[command.consumer_id]
        nothing = schema.MessageIdData(ledgerId=-1, entryId=-1)
        self._peer.send(
            schema.GetLastMessageIdResponse(
                request_id=command.request_id,
                last_message_id=log.entries[-1].id if log.entries else nothing,
                consumer_mark_delete_position=log.position_before(cursor.progress.first_open),
            )
        )

    def close(self, command: schema.CloseConsumer) -> None:
        self._detach(command.consumer_id)
        self._peer.send(schema.Success(request_id=command.request_id))

    def close_all(self) -> None:
        for attached in self._attached.values():
            attached.consumer.permits = 0
        for consumer_id in list(self._attached):
            self._detach(consumer_id)

    def _evict(self, consumer_id: int) -> None:
        self._detach(consumer_id)
        self._peer.send(schema.CloseConsumer(consumer_id=consumer_id, request_id=NO_REQUEST))

    def _detach(self, consumer_id: int) -> None:
        if consumer_id in self._attached:
            log, subscription, cursor, consumer = self._attached.pop(consumer_id)
            cursor.remove(consumer)
            log.unmarked.discard(consumer)
            _drop_if_unused(log, subscription)


def _drop_if_unused(log: Log, subscription: str) -> None:
    cursor = log.cursors[subscription]
    if not cursor.durable and not cursor.consumers:
        del log.cursors[subscription]


def _cursor_for(log: Log, command: schema.Subscribe) -> Cursor:
    cursor = log.cursors.get(command.subscription)
    if cursor is None:
        cursor = log.add_cursor(command.subscription, _start(log, command), durable=command.durable)
    elif cursor.durable != command.durable:
        kind = "Durable" if cursor.durable else "NonDurable"
        reason = f"{kind} subscription with the same name already exists."
        raise RefusalError(ServerError.NotAllowedError, reason)
    return cursor


def _start(log: Log, command: schema.Subscribe) -> int:
    if not command.durable and command.HasField("start_message_id"):
        earliest = command.start_message_id.ledgerId < 0
        start = log.index_from(command.start_message_id)
    else:
        earliest = command.initialPosition == InitialPosition.EARLIEST
        start = 0 if earliest else len(log.entries)
    if earliest and log.lacks_a_beginning:
        if command.durable:
            log.hung_subscriptions.add(command.subscription)
        raise RefusalError(ServerError.UnknownError, "")
    return start
