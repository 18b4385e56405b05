"""The operations that disturb brokers and connections, and leave what is stored alone."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import get_args

from dagwatch._protocol.codes import ServerError

from ._history import History
from ._model.log import Log
from ._model.names import is_namespace, split_name
from ._operations import Operable, block_operation, operation, unrecorded_operation
from ._serving.broker import Broker
from ._serving.command_faults import PushOrReceipt, RequestKind
from ._serving.connection import Connection
from ._serving.deployment import Deployment
from ._serving.proxy import Proxy


class Faults(Operable):
    """The part of `Simulator` that injects faults. Brokers are numbered from 0."""

    def __init__(
        self, deployment: Deployment, brokers: list[Broker], proxy: Proxy | None, history: History
    ) -> None:
        self._deployment, self._cluster, self._brokers = deployment, deployment.cluster, brokers
        self._proxy, self._history = proxy, history

    @block_operation
    def outage(self, broker: int | None = None) -> Iterator[None]:
        """Crash brokers until the `with` block ends.

        Their connections end, and new ones fail. Data and ports are kept. The segments of a crashed
        broker move to any broker that is still up.

        Args:
            broker: The number of one broker, from 0. By default all of them crash.

        Raises:
            ValueError: There is no such broker.

        Example:
            with sim.outage():
                sim.split("orders", 0)
        """
        with ExitStack() as outages:
            for each in self._one_or_all(broker):
                outages.enter_context(each.down())
            yield

    @block_operation
    def proxy_outage(self) -> Iterator[None]:
        """Crash the proxy until the `with` block ends. All connections end, and brokers stay up.

        Raises:
            ValueError: The simulator was opened without `proxy=True`.
        """
        if self._proxy is None:
            raise ValueError("There is no proxy; ask for one with open_simulator(proxy=True)")
        with self._proxy.down():
            yield

    @operation
    def kill(self, broker: int) -> None:
        """Crash one broker as `outage` does, until `restart` is called for it.

        Raises:
            ValueError: There is no broker of that number. They count from 0.
        """
        self._broker(broker).kill()

    @operation
    def restart(self, broker: int) -> None:
        """Start a broker that was killed. One that is running is killed first.

        A broker within an `outage` block stays down until the block ends.

        Raises:
            ValueError: There is no broker of that number. They count from 0.
        """
        self._broker(broker).restart()

    @operation
    def cut(self, broker: int | None = None) -> None:
        """Close the present connections of clients. New ones are accepted at once.

        Requests to the admin service are not affected.

        Args:
            broker: The number of one broker, from 0. By default all connections are closed.

        Raises:
            ValueError: There is no such broker.
        """
        for connection in self._connections(broker):
            connection.cut()

    @operation
    def silence(self, broker: int | None = None) -> None:
        """Let nothing more pass on the present connections, as if the network dropped it all.

        Not even a close passes, so the broker keeps their producers and consumers for a minute. New
        connections work.

        Args:
            broker: The number of one broker, from 0. By default all connections fall silent.

        Raises:
            ValueError: There is no such broker.
        """
        for connection in self._connections(broker):
            connection.silence()

    @block_operation
    def latency(self, seconds: float) -> Iterator[None]:
        """Hold up each read and write of every connection, until the `with` block ends.

        Args:
            seconds: The longest wait. Each is drawn at random, and nothing is reordered.

        Raises:
            ValueError: `seconds` is negative or not a finite number.
        """
        if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
            raise ValueError(f"seconds must be a number from 0 up, not {seconds!r}")
        self._deployment.command_faults.latencies.append(seconds)
        try:
            yield
        finally:
            self._deployment.command_faults.latencies.remove(seconds)

    @block_operation
    def bandwidth(self, *, up: float | None = None, down: float | None = None) -> Iterator[None]:
        """Slow the link between the clients and the cluster, until the `with` block ends.

        All connections share the limit. A client that sends faster fills a buffer, and then waits.

        Args:
            up: The bytes a second from clients, or None for no limit.
            down: The bytes a second to clients, or None for no limit.

        Raises:
            ValueError: Neither limit is given, or one is below 1.
        """
        if up is None and down is None:
            raise ValueError("bandwidth needs up, down or both, in bytes a second")
        link = self._deployment.bandwidth
        with ExitStack() as limits:
            for name, rate, direction in (("up", up, link.up), ("down", down, link.down)):
                if rate is not None:
                    _require_rate(name, rate, "bytes")
                    limits.enter_context(direction.limited_to(rate))
            yield

    @block_operation
    def publish_rate(self, where: str, rate: float) -> Iterator[None]:
        """Apply Pulsar's `publishRate` until the `with` block ends.

        Nothing is refused. Over the rate, the broker stops reading the producer's whole connection.

        Args:
            where: A topic that exists, or a namespace written "tenant/namespace".
            rate: The messages a second that each segment or partition takes.

        Raises:
            ValueError: There is no such topic, or `rate` is below 1.
        """
        if not isinstance(where, str):
            raise ValueError(f'where must be a topic or "tenant/namespace", not {where!r}')
        _require_rate("rate", rate, "messages")
        if not is_namespace(where):
            # This raises if there is no such topic.
            self._cluster.logs_of(where := path_of(where))
        with self._deployment.publish_rates.limiting(where, rate):
            yield

    @block_operation
    def delay(self, what: PushOrReceipt) -> Iterator[None]:
        """Hold back one kind of push or receipt, and send them all when the `with` block ends.

        Everything else overtakes them. The first layout of a new watch is not held back.

        Args:
            what: "layouts", "assignments", "send_receipts", "ack_receipts", "new_txn_receipts",
                "end_txn_receipts", or "schemas" for the answers to GET_SCHEMA.

        Raises:
            ValueError: `what` is none of these.
        """
        require_one_of("what", what, get_args(PushOrReceipt))
        with self._deployment.command_faults.delaying(what):
            yield

    @block_operation
    def drop(self, what: PushOrReceipt) -> Iterator[None]:
        """Lose one kind of push or receipt, until the `with` block ends.

        The broker acts as if it had sent them. The first layout of a new watch is not lost.

        Args:
            what: "layouts", "assignments", "send_receipts", "ack_receipts", "new_txn_receipts",
                "end_txn_receipts", or "schemas" for the answers to GET_SCHEMA.

        Raises:
            ValueError: `what` is none of these.
        """
        require_one_of("what", what, get_args(PushOrReceipt))
        with self._deployment.command_faults.dropping(what):
            yield

    @operation
    def refuse_next(self, request: RequestKind, error: str = "ServiceNotReady") -> None:
        """Refuse the next request of one kind, from whichever client. Each call refuses one more.

        After a refused send the producer must attach again, as on Pulsar, unless the error is
        "ChecksumError" or "NotAllowedError".

        Args:
            request: "connect", "lookup", "watch", "producer", "send", "subscribe", "join", "ack",
                "get_schema", "get_or_create_schema", "new_txn" or "end_txn".
            error: The name of one of Pulsar's `ServerError` codes.

        Raises:
            ValueError: The request or the error is unknown.
        """
        require_one_of("request", request, get_args(RequestKind))
        require_one_of("error", error, tuple(ServerError.__members__))
        self._deployment.command_faults.refuse_next(request, ServerError[error])

    @operation
    def expire_transactions(self) -> int:
        """Abort the open transactions of all clients, as the sweep does after their timeouts.

        No client is told. Returns how many there were.
        """
        coordinator = self._cluster.coordinator
        for transaction in (expired := coordinator.open_transactions):
            coordinator.sweep(transaction)
        return len(expired)

    @unrecorded_operation
    def expire_token(self, token: str) -> None:
        """Make a token expire now. The connections that use it are challenged within a second.

        Raises:
            ValueError: The token is not among the `tokens` given to `open_simulator`.
        """
        self._deployment.tokens.expire(token)
        self._history.note("expire_token(...)")

    @operation
    def unload(self, topic: str, segment_id: int | None = None) -> None:
        """Unload a topic's segments, which closes their producers and consumers.

        This is what a broker does when it sheds load. The next lookup finds each segment an owner.

        Args:
            topic: A scalable or a classic topic.
            segment_id: One segment or partition. By default all are unloaded.

        Raises:
            ValueError: There is no such topic or segment.
        """
        logs = self._cluster.logs_of(path_of(topic))
        for log in logs.values() if segment_id is None else [self._log(topic, segment_id)]:
            log.unload()

    @operation
    def move_segment(self, topic: str, segment_id: int, *, to: int) -> None:
        """Unload a segment, and make the broker numbered `to` its owner.

        Raises:
            ValueError: There is no such topic, segment or broker, or that broker is down.
        """
        log = self._log(topic, segment_id)
        self._require_up(to)
        log.unload()
        log.owner = to

    @operation
    def move_controller(self, topic: str, *, to: int) -> None:
        """Make the broker numbered `to` the topic's controller.

        Members stay connected to the old controller, and are not told. The new one does not know
        which segments were drained.

        Raises:
            ValueError: There is no such topic or broker, or that broker is down.
        """
        self._require_up(to)
        self._cluster.move_controller(path_of(topic), to)

    @block_operation
    def storage_failure(self, topic: str, segment_id: int) -> Iterator[None]:
        """Make one segment's storage unavailable until the `with` block ends.

        Its producers and consumers are closed, and new ones are refused with PersistenceError.

        Raises:
            ValueError: There is no such topic or segment.
        """
        log = self._log(topic, segment_id)
        log.unload()
        log.storage_failures += 1
        try:
            yield
        finally:
            log.storage_failures -= 1

    def _log(self, topic: str, segment_id: int) -> Log:
        return self._cluster.log_of(path_of(topic), segment_id)

    def _broker(self, number: int) -> Broker:
        if not isinstance(number, int) or number not in range(len(self._brokers)):
            raise ValueError(f"broker must be from 0 to {len(self._brokers) - 1}, not {number!r}")
        return self._brokers[number]

    def _one_or_all(self, broker: int | None) -> list[Broker]:
        return self._brokers if broker is None else [self._broker(broker)]

    def _connections(self, broker: int | None = None) -> list[Connection]:
        # The proxy also has connections for lookups, which lead to no broker.
        if broker is None and self._proxy is not None:
            return list(self._proxy.connections)
        return [connection for each in self._one_or_all(broker) for connection in each.connections]

    def _require_up(self, broker: int) -> None:
        if not self._broker(broker).is_up:
            raise ValueError(f"Broker {broker} is down")


def path_of(topic: str) -> str:
    return split_name(topic)[1]


def _require_rate(name: str, rate: object, unit: str) -> None:
    if isinstance(rate, bool) or not (isinstance(rate, int | float) and 1 <= rate < math.inf):
        raise ValueError(f"{name} must be a number of {unit} a second from 1 up, not {rate!r}")


def require_one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
