"""The verbs that disturb brokers and connections, and leave what is stored alone."""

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
    def __init__(
        self, deployment: Deployment, brokers: list[Broker], proxy: Proxy | None, history: History
    ) -> None:
        self._deployment, self._cluster, self._brokers = deployment, deployment.cluster, brokers
        self._proxy, self._history = proxy, history

    @block_operation
    def outage(self, broker: int | None = None) -> Iterator[None]:
        """Crash all brokers, or the one of that number (from 0), until the block ends.

        Data and ports are kept. Segments of a crashed broker move to any that is still up.
        """
        with ExitStack() as outages:
            for each in self._one_or_all(broker):
                outages.enter_context(each.down())
            yield

    @block_operation
    def proxy_outage(self) -> Iterator[None]:
        """Crash the proxy until the block ends. All connections end, and the brokers stay up."""
        if self._proxy is None:
            raise ValueError("There is no proxy; ask for one with open_simulator(proxy=True)")
        with self._proxy.down():
            yield

    @operation
    def kill(self, broker: int) -> None:
        """Crash a broker as `outage` does, until `restart`."""
        self._broker(broker).kill()

    @operation
    def restart(self, broker: int) -> None:
        """Start a broker that was killed. One that is running is killed first."""
        self._broker(broker).restart()

    @operation
    def cut(self, broker: int | None = None) -> None:
        """Close the connections of all brokers, or of one. New ones are accepted at once."""
        for connection in self._connections(broker):
            connection.cut()

    @operation
    def silence(self, broker: int | None = None) -> None:
        """Let nothing more pass on the present connections of all brokers, or of one.

        Not even a close does, so the broker keeps their producers and consumers for a minute.
        """
        for connection in self._connections(broker):
            connection.silence()

    @block_operation
    def latency(self, seconds: float) -> Iterator[None]:
        """Hold each read and write of every connection for a random time, up to that long."""
        if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
            raise ValueError(f"seconds must be a number from 0 up, not {seconds!r}")
        self._deployment.command_faults.latencies.append(seconds)
        try:
            yield
        finally:
            self._deployment.command_faults.latencies.remove(seconds)

    @block_operation
    def bandwidth(self, *, up: float | None = None, down: float | None = None) -> Iterator[None]:
        """Limit the bytes a second from clients (`up`), to them (`down`), or both.

        All connections share the limit. A client that sends faster fills a buffer, and then waits.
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
        """Limit each segment of a topic, or of a "tenant/namespace", to `rate` messages a second.

        Over it, the broker stops reading the producer's whole connection, as Pulsar does.
        """
        if not isinstance(where, str):
            raise ValueError(f'where must be a topic or "tenant/namespace", not {where!r}')
        _require_rate("rate", rate, "messages")
        if not is_namespace(where):
            self._cluster.logs_of(where := path_of(where))  # which raises if there is no such topic
        with self._deployment.publish_rates.limiting(where, rate):
            yield

    @block_operation
    def delay(self, what: PushOrReceipt) -> Iterator[None]:
        """Hold back these pushes or receipts until the block ends. All else overtakes them."""
        require_one_of("what", what, get_args(PushOrReceipt))
        with self._deployment.command_faults.delaying(what):
            yield

    @block_operation
    def drop(self, what: PushOrReceipt) -> Iterator[None]:
        """Lose these pushes or receipts until the block ends."""
        require_one_of("what", what, get_args(PushOrReceipt))
        with self._deployment.command_faults.dropping(what):
            yield

    @operation
    def refuse_next(self, request: RequestKind, error: str = "ServiceNotReady") -> None:
        """Refuse one request of that kind, from any client, with the error of that Pulsar name."""
        require_one_of("request", request, get_args(RequestKind))
        require_one_of("error", error, tuple(ServerError.__members__))
        self._deployment.command_faults.refuse_next(request, ServerError[error])

    @unrecorded_operation
    def expire_token(self, token: str) -> None:
        """End the life of one of `tokens` now. Its connections are challenged within a second."""
        self._deployment.tokens.expire(token)
        self._history.note("expire_token(...)")

    @operation
    def unload(self, topic: str, segment_id: int | None = None) -> None:
        """Close the producers and consumers of a topic or one segment, as when segments move."""
        logs = self._cluster.logs_of(path_of(topic))
        for log in logs.values() if segment_id is None else [self._log(topic, segment_id)]:
            log.unload()

    @operation
    def move_segment(self, topic: str, segment_id: int, *, to: int) -> None:
        """Unload a segment, and give it to the broker of that number."""
        log = self._log(topic, segment_id)
        self._require_up(to)
        log.unload()
        log.owner = to

    @operation
    def move_controller(self, topic: str, *, to: int) -> None:
        """Make that broker the topic's controller. Members stay connected, and are not told."""
        self._require_up(to)
        self._cluster.move_controller(path_of(topic), to)

    @block_operation
    def storage_failure(self, topic: str, segment_id: int) -> Iterator[None]:
        """Close one segment's producers and consumers, and refuse new ones until the block ends."""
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
        if broker is None and self._proxy is not None:  # some of which lead to no broker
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
