"""The commands of the consumers and readers on one connection.

Each consumer here is attached to one log, so an application's consumer of a scalable topic has one
for each segment that it reads. A reader is a consumer whose subscription is not durable. These
handlers translate ids into the model's indexes, and `_model/cursor.py` does the rest.
"""

from functools import partial
from typing import NamedTuple

from dagwatch._protocol import schema
from dagwatch._protocol.batches import from_words
from dagwatch._protocol.codes import (
    MANAGED_MARKER,
    NO_REQUEST_ID,
    AckType,
    InitialPosition,
    ResourceType,
    ServerError,
    SubType,
)

from .._model.coordinator import Transaction, TxnId
from .._model.cursor import Cursor
from .._model.dispatchers import Consumer
from .._model.entries import NO_POSITION, Position
from .._model.errors import MigratedError, RefusalError, ViolationError, topic_migrated
from .._model.ledgers import ReadPosition
from .._model.log import Log
from .._model.pending_acks import Ack
from .peer import Peer
from .policy_checks import check_consumer, open_log
from .schemas import admit_consumer


class _Attachment(NamedTuple):
    """A consumer, and the log and cursor that it is attached to."""

    log: Log
    subscription: str
    cursor: Cursor
    consumer: Consumer


class Consumers:
    """Handles SUBSCRIBE, FLOW, ACK and the other consumer commands for one connection."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._attached: dict[int, _Attachment] = {}

    def subscribe(self, command: schema.Subscribe) -> None:
        consumer_id = command.consumer_id
        if consumer_id not in self._attached:
            log = open_log(self._peer, command)
            if command.subscription in log.hung_subscriptions:
                return
            try:
                self._attach(log, command)
            except MigratedError as moved:
                self._peer.send(topic_migrated(moved.url, ResourceType.CONSUMER, consumer_id))
                self._disconnect(consumer_id)
                return
        self._peer.send(schema.Success(request_id=command.request_id))

    def flow(self, command: schema.Flow) -> None:
        if attached := self._attached.get(command.consumer_id):
            attached.cursor.flow(attached.consumer, command.messagePermits)

    def acknowledge(self, command: schema.Ack) -> None:
        attached = self._attached.get(command.consumer_id)
        if attached is None:
            # Pulsar ignores the ack of a consumer that it does not have, and sends no receipt.
            return
        log, _, cursor, consumer = attached
        consumer.last_ack_ms = self._peer.cluster.env.clock_ms()
        receipt = schema.AckResponse(consumer_id=command.consumer_id, request_id=command.request_id)
        cumulative = command.ack_type == AckType.CUMULATIVE
        takes_batch_indexes = log.policies.acknowledgment_at_batch_index_level_enabled
        if cumulative and cursor.is_shared:
            self._peer.deployment.report("a cumulative ack on a shared subscription does nothing")
        elif cumulative and len(command.message_id) != 1:
            self._peer.deployment.report("a cumulative ack does nothing unless it names one entry")
        elif (txn_id := TxnId.of(command)) is not None:
            self._acknowledge_in(txn_id, attached, command, receipt)
            return
        else:
            for message_id in command.message_id:
                position = Position.of(message_id)
                if position > log.ledgers.last_confirmed:
                    receipt.error = ServerError.UnknownError
                    receipt.message = "Invalid mark deleted position"
                    break
                if cumulative and position < cursor.acks.mark_delete_position:
                    receipt.error = ServerError.UnknownError
                    receipt.message = "Mark deleting an already mark-deleted position"
                    break
                if cumulative:
                    cursor.acknowledge_before(log.ledgers.index_from(position))
                if message_id.ack_set and not takes_batch_indexes:
                    # Pulsar drops such an ack, even if it completes the batch, and still confirms
                    # it.
                    continue
                if (index := log.ledgers.index_of(position)) is not None:
                    cursor.acknowledge(index, from_words(message_id.ack_set))
                    if message_id.ack_set and cursor.fails_on_plain_part(index):
                        raise EOFError  # no violation, since the pending ack may be a peer's
        if command.HasField("request_id"):
            self._peer.send(receipt)
        cursor.dispatch_and_notify()

    def redeliver(self, command: schema.Redeliver) -> None:
        if command.consumer_id not in self._attached:
            return
        log, _, cursor, consumer = self._attached[command.consumer_id]
        if command.HasField("consumer_epoch"):
            consumer.epoch = max(consumer.epoch or 0, command.consumer_epoch)
        found = (log.ledgers.index_of(Position.of(each)) for each in command.message_ids)
        indexes = [index for index in found if index is not None]
        cursor.redeliver(consumer, indexes if command.message_ids else None)

    def seek(self, command: schema.Seek) -> None:
        log, subscription, _, _ = self._require(command.consumer_id)
        is_to_latest = Position.of(command.message_id) == Position(2**63 - 1, 2**63 - 1)
        if not (is_to_latest or command.HasField("message_publish_time")):
            reason = "Message id and message publish time were not present"
            raise RefusalError(ServerError.MetadataError, reason)
        if log.ledgers.has_no_ledger:
            raise ViolationError(
                f"a seek on {log.name}, which is sealed, empty and loaded anew, "
                "makes Pulsar 5.0.1 close the connection"
            )
        log.seek(subscription, None if is_to_latest else command.message_publish_time)
        self._peer.send(schema.Success(request_id=command.request_id))

    def get_last_message_id(self, command: schema.GetLastMessageId) -> None:
        log, _, cursor, _ = self._require(command.consumer_id)
        last = log.ledgers.reported_last()
        last_id = (last.position if last else NO_POSITION).id
        if last and last.content.is_batch:
            last_id.batch_index = max(last.content.claimed_count - 1, -1)
        self._peer.send(
            schema.GetLastMessageIdResponse(
                request_id=command.request_id,
                last_message_id=last_id,
                consumer_mark_delete_position=cursor.acks.mark_delete_position.id,
            )
        )

    def get_stats(self, command: schema.ConsumerStats) -> None:
        if command.consumer_id not in self._attached:
            # Pulsar 5.0.1 fails on this and drops the connection. That is no violation, since the
            # broker may have closed the consumer while the request was on its way.
            self._peer.send_and_close(schema.Ping())
            return
        _, _, cursor, consumer = self._attached[command.consumer_id]
        self._peer.send(
            schema.ConsumerStatsResponse(
                request_id=command.request_id,
                availablePermits=consumer.permits,
                unackedMessages=consumer.unacknowledged,
                blockedConsumerOnUnackedMsgs=consumer.blocked,
                msgBacklog=cursor.acks.backlog_entries,
            )
        )

    def close(self, command: schema.CloseConsumer) -> None:
        self._detach(command.consumer_id)
        self._peer.send(schema.Success(request_id=command.request_id))

    def close_all(self) -> None:
        # Permits go first, or each consumer would be sent what the one before it gives back.
        for attached in self._attached.values():
            attached.consumer.permits = 0
        for consumer_id in list(self._attached):
            self._detach(consumer_id)

    def _acknowledge_in(
        self, txn_id: TxnId, attached: _Attachment, command: schema.Ack, receipt: schema.AckResponse
    ) -> None:
        log, _, cursor, _ = attached
        transaction = self._peer.cluster.coordinator.find(txn_id)
        if log.is_classic:
            self._peer.deployment.report(
                f"an ack in a transaction stays pending on {log.name}, since a classic topic never "
                "hears of the transaction's end"
            )
            transaction = Transaction()
        acks = [
            Ack(
                index,
                from_words(each.ack_set) if each.ack_set else None,
                each.HasField("batch_size"),
                command.ack_type == AckType.CUMULATIVE,
            )
            for each in command.message_id
            if (index := log.ledgers.index_of(Position.of(each))) is not None
        ]
        if any(cursor.pending_acks.goes_unanswered(ack, cursor.acks) for ack in acks):
            return
        try:
            cursor.acknowledge_in(transaction, acks)
        except RefusalError as refusal:
            receipt.error, receipt.message = refusal.code, str(refusal)
        else:
            check = partial(self._find_deadlock, transaction, attached)
            transaction.abort_checks.setdefault(attached.consumer, check)
        if command.HasField("request_id"):
            self._peer.send(receipt)
        cursor.dispatch()

    def _find_deadlock(self, transaction: Transaction, acker: _Attachment) -> str | None:
        """The rule that the client would break by an ABORT now, if it has left this consumer open.

        Any consumer of the subscription can bring the deadlock about. But a client can close only
        its own, and only if the network carries the close, so it is blamed for no other.
        """
        log, subscription, cursor, consumer = acker
        deployment = self._peer.deployment
        if (
            transaction in cursor.pending_acks
            and consumer in cursor.consumers
            and consumer.has_had_permits  # or the broker reads nothing for it
            and cursor.last_type == SubType.SHARED
            and not (
                self._peer.is_silent or deployment.is_slowed or deployment.command_faults.latencies
            )
        ):
            return (
                f"an abort with pending acks on the Shared subscription {subscription} of "
                f"{log.name} can deadlock Pulsar 5.0.1, so their consumer must be closed first"
            )
        return None

    def _attach(self, log: Log, command: schema.Subscribe) -> None:
        if log.migrated_to and not log.serves_backlog:
            raise MigratedError(log.migrated_to)
        admit_consumer(self._peer.cluster, log, command)
        check_consumer(log, command)
        cursor = _cursor_for(log, command)
        disconnect = partial(self._disconnect, command.consumer_id)
        consumer = Consumer(self._peer, command.consumer_id, command.consumer_name, disconnect)
        consumer.priority = command.priority_level
        consumer.attached_ms = self._peer.cluster.env.clock_ms()
        if command.HasField("consumer_epoch"):
            consumer.epoch = command.consumer_epoch
        consumer.gets_entry_index = (
            self._peer.cluster.env.entry_index and self._peer.accepts_entry_metadata
        )
        try:
            if log.migrated_to and not cursor.acks.backlog_entries:
                raise MigratedError(log.migrated_to)
            cursor.add(consumer, command)
        finally:
            log.note_consumers_changed(command.subscription)
        if schema.KeyValue(**MANAGED_MARKER) not in command.metadata:
            log.legacy_clients.add(consumer)
        self._attached[consumer.id] = _Attachment(log, command.subscription, cursor, consumer)

    def _require(self, consumer_id: int) -> _Attachment:
        if consumer_id not in self._attached:
            raise RefusalError(ServerError.MetadataError, "Consumer not found")
        return self._attached[consumer_id]

    def _disconnect(self, consumer_id: int) -> None:
        self._detach(consumer_id)
        self._peer.send(schema.CloseConsumer(consumer_id=consumer_id, request_id=NO_REQUEST_ID))

    def _detach(self, consumer_id: int) -> None:
        if consumer_id in self._attached:
            log, subscription, cursor, consumer = self._attached.pop(consumer_id)
            cursor.remove(consumer)
            log.legacy_clients.discard(consumer)
            log.note_consumers_changed(subscription)


def _cursor_for(log: Log, command: schema.Subscribe) -> Cursor:
    """Find or create the cursor that a SUBSCRIBE names, or raise RefusalError."""
    cursor = log.cursors.get(command.subscription)
    if cursor is None:
        cursor = log.add_cursor(command.subscription, _start(log, command), durable=command.durable)
    elif cursor.fenced:
        cursor.fenced = False
        raise RefusalError(ServerError.ServiceNotReady, "Subscription is fenced")
    elif cursor.durable != command.durable:
        kind = "Durable" if cursor.durable else "NonDurable"
        reason = f"{kind} subscription with the same name already exists."
        raise RefusalError(ServerError.NotAllowedError, reason)
    return cursor


def _start(log: Log, command: schema.Subscribe) -> ReadPosition:
    """Where a new cursor starts.

    A reader's `start_message_id` counts if it is at most one entry past the end. Otherwise, and for
    a durable subscription, `initialPosition` decides.
    """
    ledgers, earliest = log.ledgers, command.initialPosition == InitialPosition.EARLIEST
    if not command.durable and command.HasField("start_message_id"):
        start = Position.of(command.start_message_id)
        if start.ledger < 0:
            earliest = True
        elif Position(start.ledger, max(start.number - 1, -1)) <= ledgers.last_confirmed:
            return ledgers.read_position_at(ledgers.index_from(start))
    if earliest and ledgers.has_no_ledger:
        if command.durable:
            log.hung_subscriptions.add(command.subscription)
        raise RefusalError(ServerError.UnknownError, "")
    return ledgers.earliest if earliest else ledgers.latest
