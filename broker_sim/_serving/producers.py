"""The producers of one connection."""

from functools import partial

from dagwatch._protocol import schema
from dagwatch._protocol.codes import MANAGED_MARKER, NO_REQUEST, ServerError
from dagwatch._protocol.entries import UnreadableEntryError, decode_batch, unpack_entry

from .._model.errors import RefusalError, ViolationError
from .._model.log import Log, Producer
from .._model.placement import find_misplacement
from .peer import Peer

# A cursor keeps a bit for each message that an entry claims to hold.
_MAX_BELIEVED_COUNT = 2**20


class Producers:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._attached: dict[int, tuple[Log, Producer]] = {}
        # Closed by the broker. The client may not know yet, so their sends are just dropped.
        self._evicted: set[int] = set()

    def open(self, command: schema.Producer) -> None:
        producer_id = command.producer_id
        if producer_id not in self._attached:
            log = self._peer.owned_log(command.topic, create_classic=True)
            name = command.producer_name or f"sim-{self._peer.cluster.rng.getrandbits(32)}"
            if log.sealed:
                raise RefusalError(ServerError.TopicTerminatedError, "Topic was already terminated")
            if name in log.producers:
                reason = f"Producer with name '{name}' is already connected to topic"
                raise RefusalError(ServerError.ProducerBusy, reason)
            producer = log.producers[name] = Producer(name, partial(self._evict, producer_id))
            if schema.KeyValue(**MANAGED_MARKER) not in command.metadata:
                log.unmarked.add(producer)
            self._attached[producer_id] = log, producer
        name = self._attached[producer_id][1].name
        self._peer.send(schema.ProducerSuccess(request_id=command.request_id, producer_name=name))

    def store(self, command: schema.Send, entry: bytes) -> None:
        if command.producer_id in self._evicted:
            return
        if command.producer_id not in self._attached:
            raise ViolationError(f"a SEND names producer {command.producer_id}, which is not open")
        log, _ = self._attached[command.producer_id]
        about = {"producer_id": command.producer_id, "sequence_id": command.sequence_id}
        try:
            metadata, payload = unpack_entry(entry)
        except UnreadableEntryError as error:
            self._peer.site.report(f"an entry for {log.name} must be readable, but {error}")
            code, reason = ServerError.ChecksumError, "Checksum failed on the broker"
            self._peer.send(schema.SendError(error=code, message=reason, **about))
            return
        self._inspect(log, command, metadata, payload)
        claimed = min(max(metadata.num_messages_in_batch, 1), _MAX_BELIEVED_COUNT)
        stored = log.append(entry, claimed)
        self._peer.send(schema.SendReceipt(message_id=stored.id, **about))

    def close(self, command: schema.CloseProducer) -> None:
        self._evicted.discard(command.producer_id)
        self._detach(command.producer_id)
        self._peer.send(schema.Success(request_id=command.request_id))

    def close_all(self) -> None:
        for producer_id in list(self._attached):
            self._detach(producer_id)

    def _inspect(
        self, log: Log, command: schema.Send, metadata: schema.MessageMetadata, payload: bytes
    ) -> None:
        report = self._peer.site.report
        try:
            contents = decode_batch(metadata, payload)
        except UnreadableEntryError as error:
            report(f"an entry for {log.name} must be readable, but {error}")
            return
        if command.num_messages != len(contents.values):
            report(f"num_messages in a SEND to {log.name} must be the size of its batch")
        segment = log.segment
        if (
            segment
            and not segment.legacy_name
            and (rule := find_misplacement(segment, metadata, contents))
        ):
            report(f"{log.name}: {rule}")

    def _evict(self, producer_id: int) -> None:
        self._detach(producer_id)
        self._evicted.add(producer_id)
        self._peer.send(schema.CloseProducer(producer_id=producer_id, request_id=NO_REQUEST))

    def _detach(self, producer_id: int) -> None:
        if producer_id in self._attached:
            log, producer = self._attached.pop(producer_id)
            del log.producers[producer.name]
            log.unmarked.discard(producer)
