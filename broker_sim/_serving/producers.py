"""The producers of one connection: opening them, checking their sends, and closing them.

A producer's name is unique within a log. If another connection holds the name, the broker pings
that connection first. If it answers, the newcomer is refused with ProducerBusy. If it stays silent
it is dropped, and the newcomer gets the name. Access modes come before names, so nobody is pinged
for an exclusive producer, or on a log that one holds (`_model/exclusivity.py`).

A real broker checks little of an entry but its checksum. The simulator decodes each one, and
reports a violation if it breaks one of `entry_rules.py`. It still stores what Pulsar would.
"""

from collections.abc import Callable
from functools import partial

import google_crc32c

from dagwatch._protocol import schema
from dagwatch._protocol.codes import MANAGED_MARKER, NO_REQUEST_ID, ResourceType, ServerError
from dagwatch._protocol.entries import UnreadableEntryError, unpack_entry

from .._model.coordinator import State, Transaction, TxnId
from .._model.entries import NO_POSITION, Content, Entry
from .._model.errors import RefusalError, ViolationError, topic_migrated
from .._model.exclusivity import Waiter
from .._model.log import Log
from .._model.storage import Write
from .entry_rules import EntryRules
from .peer import Peer
from .policy_checks import check_entry, check_producer, is_at_producer_limit, open_log
from .schemas import admit_producer

_PING_TIMEOUT_SECONDS = 5
_CHECKSUM_MAGIC = b"\x0e\x01"
# What a receipt of Pulsar has for the highest sequence id, if the SEND had none.
_JUNK = 2**64 - 1


class _LivenessCheck:
    """Finds out whether a client is still there, when another wants its producer's name."""

    def __init__(self, peer: Peer, on_silence: Callable[[], None]) -> None:
        self._peer, self._on_silence = peer, on_silence
        self._waiting: list[Callable[[], None]] = []

    def check(self, then: Callable[[], None]) -> None:
        """Ping the client, and call back once it has answered, has left, or has been dropped."""
        if not self._waiting:
            waiting = self._waiting
            self._peer.send(schema.Ping())
            self._peer.cluster.env.call_later(_PING_TIMEOUT_SECONDS, lambda: self._expire(waiting))
        self._waiting.append(then)

    def note_departure(self) -> None:
        # The callbacks run later, because in a crash the waiting client's connection ends in this
        # same instant, and it must not be given the name.
        if self._waiting:
            self._peer.cluster.env.call_later(0, self.conclude)

    def conclude(self) -> None:
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            then()

    def _expire(self, waiting: list[Callable[[], None]]) -> None:
        if waiting is self._waiting:
            self._peer.send_and_close(schema.Ping())
            self._on_silence()


class _Producer:
    """The broker's record of one producer, through which its log's storage answers it."""

    def __init__(
        self, peer: Peer, command: schema.Producer, name: str, log: Log, liveness: _LivenessCheck
    ) -> None:
        self.name, self.log, self.liveness = name, log, liveness
        self.encrypts = command.encrypted
        self.schema_version, self.was_evicted = b"", False
        self.rules = EntryRules(name, log.routed_segment)
        self._peer, self._id = peer, command.producer_id

    @property
    def is_attached(self) -> bool:
        return self.log.producers.get(self.name) is self

    def confirm(self, write: Write, entry: Entry | None) -> None:
        self._peer.send(
            schema.SendReceipt(
                producer_id=self._id,
                sequence_id=write.sequence_id,
                highest_sequence_id=write.highest_sequence_id if write.names_highest_id else _JUNK,
                message_id=(entry.position if entry else NO_POSITION).id,
            )
        )

    def reject(self, write: Write, code: ServerError, reason: str) -> None:
        # Unlike a receipt, an error names the highest id of a batch.
        highest = write.highest_sequence_id
        self._peer.send(
            schema.SendError(producer_id=self._id, sequence_id=highest, error=code, message=reason)
        )

    def disconnect(self) -> None:
        self.detach()
        self._peer.send(schema.CloseProducer(producer_id=self._id, request_id=NO_REQUEST_ID))

    def evict(self) -> None:
        self.was_evicted = True
        self.log.storage.after_writes(self.detach)

    def detach(self) -> None:
        if self.is_attached:
            del self.log.producers[self.name]
            self.log.legacy_clients.discard(self)
            self.log.exclusivity.note_departure()


class Producers:
    """Handles PRODUCER, SEND and CLOSE_PRODUCER for one connection."""

    def __init__(self, peer: Peer) -> None:
        self._peer, self._cluster = peer, peer.cluster
        self._open: dict[int, _Producer] = {}
        # By producer id, the requests that wait: for their turn, or while the holder of their name
        # is pinged.
        self._contending: dict[int, schema.Producer] = {}
        # A silent connection's names are freed at once, even if it cannot be written to.
        self._liveness = _LivenessCheck(peer, on_silence=self.close_all)

    def note_pong(self, _: schema.Pong) -> None:
        self._liveness.conclude()

    def open(self, command: schema.Producer) -> None:
        log = self._cluster.logs.get(command.topic)
        # At the limit of producers, the request is refused without any ping.
        has_room = log and not is_at_producer_limit(log)
        shares = log and not command.producer_access_mode and log.exclusivity.holder is None
        holder = log.producers.get(command.producer_name) if log and has_room and shares else None
        if isinstance(holder, _Producer) and holder.liveness is not self._liveness:
            self._contending[command.producer_id] = command
            holder.liveness.check(partial(self._end_contention, command))
        else:
            self._answer(command)

    def store(self, command: schema.Send, entry: bytes) -> None:
        producer = self._open.get(command.producer_id)
        if producer is None:
            raise ViolationError(f"a SEND names producer {command.producer_id}, which is not open")
        if producer.was_evicted:  # no violation, since the client could not know
            raise EOFError
        if not producer.is_attached:
            return  # the broker closed it, which the client may not know yet
        log, highest = producer.log, max(command.sequence_id, command.highest_sequence_id)
        write = Write(producer, command.sequence_id, highest, Content(entry, is_parsable=False))
        write.names_highest_id = command.HasField("highest_sequence_id")
        try:
            metadata, payload = unpack_entry(entry)
        except UnreadableEntryError as error:
            self._peer.deployment.report(f"an entry for {log.name} must be readable, but {error}")
            # A wrong checksum is the only damage for which Pulsar refuses an entry.
            if _fails_its_checksum(entry):
                producer.reject(write, ServerError.ChecksumError, "Checksum failed on the broker")
                return
        else:
            if rule := producer.rules.find_broken(command, metadata, payload):
                self._peer.deployment.report(f"{log.name}: {rule}")
            try:
                check_entry(log, command, len(entry), metadata)
                write.transaction = self._transaction_of(command, log)
            except RefusalError as refusal:
                producer.reject(write, refusal.code, str(refusal))
                return
            write.content = Content.of(entry, metadata)
            write.is_early_chunk = command.is_chunk and not write.content.is_last_chunk
        log.storage.submit(write, deduplicate=self._cluster.deduplicates(log))

    def close(self, command: schema.CloseProducer) -> None:
        """Close a producer. The reply waits until the log's writes under way are answered."""
        self._contending.pop(command.producer_id, None)
        producer = self._open.pop(command.producer_id, None)

        def finish() -> None:
            if producer:
                producer.detach()
            self._peer.send(schema.Success(request_id=command.request_id))

        if producer and producer.is_attached:
            producer.log.storage.after_writes(finish)
        else:
            finish()

    def close_all(self) -> None:
        """Detach every producer. Writes under way are still stored, but nobody hears of it."""
        self._contending.clear()
        while self._open:
            self._open.popitem()[1].detach()
        self._liveness.note_departure()

    def _transaction_of(self, command: schema.Send, log: Log) -> Transaction | None:
        """The transaction that holds a send back. Raises RefusalError if it has ended."""
        if (txn_id := TxnId.of(command)) is None:
            return None
        if log.is_classic:
            self._peer.deployment.report(
                f"a send in a transaction blocks {log.name}, since a classic topic never hears of "
                "the transaction's end"
            )
            return Transaction()
        transaction = self._cluster.coordinator.find(txn_id)
        if transaction.state is not State.OPEN:
            reason = f"Transaction {txn_id} is already {transaction.state.name}"
            raise RefusalError(ServerError.NotAllowedError, reason)
        return transaction

    def _end_contention(self, command: schema.Producer) -> None:
        self._answer_late(command, partial(self._answer, command))

    def _answer_late(self, command: schema.Producer, answer: Callable[[], None]) -> None:
        if self._contending.pop(command.producer_id, None) is None:
            return  # it was closed meanwhile
        try:
            answer()
        except RefusalError as refusal:
            self._peer.send(
                schema.Error(
                    request_id=command.request_id, error=refusal.code, message=str(refusal)
                )
            )

    def _answer(self, command: schema.Producer) -> None:
        if (producer := self._open.get(command.producer_id)) and producer.is_attached:
            self._confirm(command, producer, epoch=None)
            return
        log = open_log(self._peer, command)
        if log.migrated_to:
            producer_id = command.producer_id
            self._peer.send(topic_migrated(log.migrated_to, ResourceType.PRODUCER, producer_id))
            self._peer.send(schema.CloseProducer(producer_id=producer_id, request_id=NO_REQUEST_ID))
            return
        check_producer(log, command)
        schema_version = admit_producer(self._cluster, log, command)
        name = command.producer_name or f"sim-{self._cluster.env.rng.getrandbits(32)}"
        command.producer_name = name
        producer = _Producer(self._peer, command, name, log, self._liveness)
        producer.schema_version = schema_version
        if log.exclusivity.must_wait(command):
            self._queue(command, producer)
        else:
            log.exclusivity.admit(command)
            self._attach(command, producer)

    def _queue(self, command: schema.Producer, producer: _Producer) -> None:
        """Let a request wait for its turn. It is answered now, and again then."""

        def take_turn(refusal: RefusalError | None) -> None:
            if refusal is not None:
                raise refusal
            self._attach(command, producer)

        self._contending[command.producer_id] = command
        producer.log.exclusivity.waiters.append(
            Waiter(
                command,
                has_left=lambda: self._contending.get(command.producer_id) is not command,
                on_turn=lambda refusal: self._answer_late(command, partial(take_turn, refusal)),
            )
        )
        self._confirm(command, producer, epoch=None)

    def _attach(self, command: schema.Producer, producer: _Producer) -> None:
        log = producer.log
        if log.sealed:
            raise RefusalError(ServerError.TopicTerminatedError, "Topic was already terminated")
        if producer.name in log.producers:
            reason = f"Producer with name '{producer.name}' is already connected to topic"
            raise RefusalError(ServerError.ProducerBusy, reason)
        log.producers[producer.name] = self._open[command.producer_id] = producer
        if schema.KeyValue(**MANAGED_MARKER) not in command.metadata:
            log.legacy_clients.add(producer)
        self._confirm(command, producer, epoch=log.exclusivity.epoch)

    def _confirm(self, command: schema.Producer, producer: _Producer, epoch: int | None) -> None:
        success = schema.ProducerSuccess(
            request_id=command.request_id,
            producer_name=producer.name,
            schema_version=producer.schema_version,
            topic_epoch=epoch,
            producer_ready=None if producer.is_attached else False,
        )
        if self._cluster.deduplicates(producer.log):
            success.last_sequence_id = producer.log.storage.last_sequence_id(producer.name)
        self._peer.send(success)


def _fails_its_checksum(entry: bytes) -> bool:
    magic, checksum, checked = entry[:2], entry[2:6], entry[6:]
    return magic == _CHECKSUM_MAGIC and int.from_bytes(checksum) != google_crc32c.value(checked)
