"""One broker of the cluster, and how it routes each command of a connection to its handler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dagwatch._protocol import schema
from dagwatch._protocol.codes import PROTOCOL_VERSION, ServerError
from dagwatch._protocol.frames import Command, Frame

from .._model.errors import RefusalError, ViolationError
from .admin import AdminCall
from .auth import Authentication, role_of, token_in
from .command_faults import refusal_of
from .connection import Connection
from .consumers import Consumers
from .deployment import Deployment
from .http import Request, Response
from .lookups import Watches, count_partitions, look_up
from .members import Members
from .peer import Peer
from .policy_checks import authorize_consumer, refusal_of_member
from .producers import Producers
from .schemas import get_or_create_schema, get_schema
from .server import Server
from .transactions import Transactions

# These errors concern one entry only. After any other failed send, Pulsar stores nothing more from
# that producer until it attaches again, which keeps its messages in order.
_ABOUT_ONE_ENTRY = (ServerError.ChecksumError, ServerError.NotAllowedError)


class Broker(Server):
    """A broker's ports and connections. Its data is in the `Cluster`, and survives a crash."""

    def __init__(self, deployment: Deployment, number: int) -> None:
        super().__init__(deployment)
        self.number = number
        self._killed = ExitStack()

    @contextmanager
    def down(self) -> Iterator[None]:
        try:
            with super().down():
                self._deployment.cluster.lose_broker(self.number)
                yield
        finally:
            if self.is_up:
                self._deployment.cluster.up.add(self.number)

    def kill(self) -> None:
        self._killed.enter_context(self.down())

    def restart(self) -> None:
        self.kill()
        self._killed.close()

    def respond(self, request: Request) -> Response:
        return AdminCall(self._deployment, self.number, request).respond()

    def _new_connection(self, scheme: str) -> Connection:
        peer = Peer(self._deployment, self.number, scheme)
        return Connection(peer, BrokerHandler(peer))


class BrokerHandler:
    """Handles the commands of one connection to a broker, as Pulsar's `ServerCnx` does.

    The first must be CONNECT. A handler refuses a command by raising RefusalError, which is
    answered with ERROR. A command that no handler takes is a violation, and closes the connection.
    """

    def __init__(self, peer: Peer) -> None:
        self.connected = False
        self.authentication = Authentication(peer, peer.deployment.tokens)
        self._peer = peer
        self._role: str | None = None
        self._fenced_producers: set[int] = set()
        self._watches = watches = Watches(peer)
        self._producers = producers = Producers(peer)
        self._consumers = consumers = Consumers(peer)
        self._members = members = Members(peer)
        transactions = Transactions(peer)
        self._handlers: dict[type[Command], Callable[[Any], None]] = {
            schema.Ping: lambda _: peer.send(schema.Pong()),
            schema.Pong: producers.note_pong,
            schema.AuthResponse: self.authentication.refresh,
            schema.Lookup: lambda command: look_up(peer, command),
            schema.PartitionedMetadata: lambda command: count_partitions(peer, command),
            schema.ScalableTopicLookup: watches.watch_layout,
            schema.ScalableTopicClose: watches.close_layout,
            schema.WatchScalableTopics: watches.watch_namespace,
            schema.WatchScalableTopicsClose: watches.close_namespace,
            schema.GetSchema: lambda command: get_schema(peer, command),
            schema.GetOrCreateSchema: lambda command: get_or_create_schema(peer, command),
            schema.Producer: producers.open,
            schema.CloseProducer: producers.close,
            schema.Subscribe: self._subscribe,
            schema.ConsumerStats: consumers.get_stats,
            schema.Flow: consumers.flow,
            schema.Ack: consumers.acknowledge,
            schema.Redeliver: consumers.redeliver,
            schema.Seek: consumers.seek,
            schema.GetLastMessageId: consumers.get_last_message_id,
            schema.CloseConsumer: consumers.close,
            schema.ScalableTopicSubscribe: self._join,
            schema.ScalableTopicUnsubscribe: members.leave,
            schema.WatchTcAssignments: transactions.list_leaders,
            schema.WatchTcAssignmentsClose: lambda _: None,
            schema.TcClientConnectRequest: transactions.connect,
            schema.AddPartitionToTxn: transactions.add,
            schema.AddSubscriptionToTxn: transactions.add,
            schema.NewTxn: transactions.begin,
            schema.EndTxn: transactions.end,
        }

    def handle(self, frame: Frame) -> None:
        command = frame.command
        if self._peer.is_closing:
            return
        self._peer.is_opening_a_watch = isinstance(command, schema.ScalableTopicLookup)
        try:
            if not self._refuse_if_asked(command):
                self._execute(frame)
        finally:
            self._peer.is_opening_a_watch = False

    def _refuse_if_asked(self, command: Command) -> bool:
        """Apply a waiting `refuse_next`, and return whether the command is to go no further."""
        if isinstance(command, schema.Producer):
            self._fenced_producers.discard(command.producer_id)
        elif isinstance(command, schema.Send) and command.producer_id in self._fenced_producers:
            return True
        if (error := self._peer.deployment.command_faults.take_refusal(command)) is None:
            return False
        if isinstance(command, schema.Send) and error not in _ABOUT_ONE_ENTRY:
            self._fenced_producers.add(command.producer_id)
        answer = self._peer.send if self.connected else self._peer.send_and_close
        answer(refusal_of(command, error))
        return True

    def _execute(self, frame: Frame) -> None:
        command: Any = frame.command
        if not self.connected:
            self._handshake(command)
        elif isinstance(command, schema.Send):
            self._producers.store(command, frame.entry)
        elif handler := self._handlers.get(type(command)):
            try:
                handler(command)
            except RefusalError as refusal:
                request_id, reason = command.request_id, str(refusal)
                self._peer.send(
                    schema.Error(request_id=request_id, error=refusal.code, message=reason)
                )
        else:
            kind = (
                f"type {command.type}"
                if isinstance(command, schema.Envelope)
                else type(command).__name__
            )
            raise ViolationError(f"the simulator accepts no command of {kind} here")

    def _subscribe(self, command: schema.Subscribe) -> None:
        authorize_consumer(self._peer, self._role, command)
        self._consumers.subscribe(command)

    def _join(self, command: schema.ScalableTopicSubscribe) -> None:
        if refusal := refusal_of_member(self._peer, self._role, command):
            self._peer.send(refusal)
        else:
            self._members.join(command)

    def release(self) -> None:
        self._watches.close_all()
        self._producers.close_all()
        self._consumers.close_all()
        self._members.close_all()

    def _handshake(self, command: Command) -> None:
        if not isinstance(command, schema.Connect):
            raise ViolationError(f"the first command must be Connect, not {type(command).__name__}")
        if not self.authentication.begin(command):
            return
        self.connected = True
        self._role = role_of(token_in(command))
        self._peer.version = command.client_version
        self._peer.accepts_entry_metadata = command.feature_flags.supports_broker_entry_metadata
        flags = schema.FeatureFlags(
            supports_scalable_topics=True,
            supports_tc_metadata_discovery=True,
            supports_get_partitioned_metadata_without_auto_creation=True,
        )
        self._peer.send(
            schema.Connected(
                server_version="broker_sim",
                protocol_version=min(command.protocol_version, PROTOCOL_VERSION),
                max_message_size=self._peer.cluster.env.max_message_size,
                feature_flags=flags,
            )
        )
