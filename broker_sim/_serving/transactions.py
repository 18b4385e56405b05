"""The commands that one connection sends to the transaction coordinators.

The coordinators have leaders, which clients can watch, but any broker serves any of them. Sends and
acks in a transaction are handled with all others, in `producers.py` and `consumers.py`.
"""

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, TxnAction

from .._model.coordinator import COORDINATORS, State, TxnId
from .._model.errors import RefusalError
from .peer import Peer

_OFF = "Transactions are not enabled."
# A command without `scalable` is for the coordinators of classic topics.
_NO_CLASSIC_COORDINATOR = (
    ServerError.TransactionCoordinatorNotFound,
    "Transaction coordinator not found!",
)


class Transactions:
    """Handles NEW_TXN, END_TXN and the other commands of the coordinators for one connection."""

    def __init__(self, peer: Peer) -> None:
        self._peer, self._cluster = peer, peer.cluster

    def list_leaders(self, command: schema.WatchTcAssignments) -> None:
        """Answer a watch on the leaders. Unlike Pulsar, it pushes nothing after an election."""
        update = schema.WatchTcAssignmentsUpdate(watch_id=command.watch_id)
        if self._cluster.env.transactions:
            update.snapshot.parallelism = COORDINATORS
            brokers = sorted(self._cluster.up)
            for number in range(COORDINATORS):
                leader = brokers[number % len(brokers)]
                update.snapshot.assignments.add(
                    tc_id=number,
                    broker_service_url=self._peer.url_of(leader),
                    broker_service_url_tls=self._peer.tls_url_of(leader),
                )
        else:
            update.error, update.message = ServerError.ServiceNotReady, _OFF
        self._peer.send(update)

    def connect(self, command: schema.TcClientConnectRequest) -> None:
        self._require_transactions()
        self._peer.send(schema.TcClientConnectResponse(request_id=command.request_id))

    def add(self, command: schema.AddPartitionToTxn | schema.AddSubscriptionToTxn) -> None:
        """Confirm that a segment or a subscription takes part. Pulsar records nothing of it."""
        self._require_transactions()
        is_partition = isinstance(command, schema.AddPartitionToTxn)
        reply = (
            schema.AddPartitionToTxnResponse
            if is_partition
            else schema.AddSubscriptionToTxnResponse
        )(request_id=command.request_id)
        reply.txnid_most_bits = command.txnid_most_bits
        reply.txnid_least_bits = command.txnid_least_bits
        self._peer.send(reply)

    def begin(self, command: schema.NewTxn) -> None:
        self._require_transactions()
        reply = schema.NewTxnResponse(request_id=command.request_id)
        if command.scalable:
            txn_id = self._cluster.coordinator.begin(command.tc_id, command.txn_ttl_millis / 1000)
            reply.txnid_most_bits, reply.txnid_least_bits = txn_id
        else:
            reply.error, reply.message = _NO_CLASSIC_COORDINATOR
        self._peer.send(reply)

    def end(self, command: schema.EndTxn) -> None:
        self._require_transactions()
        txn_id = TxnId(command.txnid_most_bits, command.txnid_least_bits)
        state = State.COMMITTED if command.txn_action == TxnAction.COMMIT else State.ABORTED
        reply = schema.EndTxnResponse(request_id=command.request_id)
        reply.txnid_most_bits, reply.txnid_least_bits = txn_id
        try:
            if not command.scalable:
                raise RefusalError(*_NO_CLASSIC_COORDINATOR)
            transaction = self._cluster.coordinator.require_endable(txn_id, state)
        except RefusalError as refusal:
            reply.error, reply.message = refusal.code, str(refusal)
            self._peer.send(reply)
            return
        if state is State.ABORTED:
            for check in transaction.abort_checks.values():
                if rule := check():
                    self._peer.deployment.report(rule)
        # The reply goes first, as on Pulsar, where consumers see the effect just after it.
        self._peer.send(reply)
        self._cluster.coordinator.end(transaction, state)

    def _require_transactions(self) -> None:
        if not self._cluster.env.transactions:
            raise RefusalError(ServerError.NotAllowedError, _OFF)
