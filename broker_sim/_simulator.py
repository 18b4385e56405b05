"""The simulator's public face."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from random import Random

import trio

from dagwatch._protocol.entries import decode_batch, unpack_entry

from ._model.cluster import Cluster
from ._model.names import split_name
from ._model.world import World
from ._serving.broker import Broker
from ._serving.networks import Loopback, Memory
from ._serving.site import Site

_SCHEMES = ("pulsar", "ws", "http")
_MAX_BROKERS = 100


@dataclass(frozen=True, slots=True)
class StoredMessage:
    key: str | None
    value: bytes | None
    properties: Mapping[str, str]
    segment_id: int


class Simulator:
    """A Pulsar cluster in memory. Get one from `open_simulator`.

    Its verbs act at once, during an outage too, and raise ValueError for what cannot be done.
    """

    def __init__(self, site: Site, brokers: list[Broker]) -> None:
        self._site, self._cluster, self._brokers = site, site.cluster, brokers

    @property
    def url(self) -> str:
        """The `ws://` URL of all brokers."""
        return self._url_of_all("ws")

    @property
    def pulsar_url(self) -> str:
        """The `pulsar://` URL of all brokers."""
        return self._url_of_all("pulsar")

    @property
    def admin_url(self) -> str:
        """The `http://` URL of the first broker."""
        return self._site.urls[0]["http"]

    @property
    def violations(self) -> list[str]:
        """The rules that clients have broken. Clear it to forgive them."""
        return self._site.violations

    def create(
        self, topic: str, segments: int = 1, *, properties: Mapping[str, str] | None = None
    ) -> None:
        self._cluster.create(_path(topic), segments, properties or {})

    def create_classic(self, topic: str, partitions: int = 0) -> None:
        """Create a classic topic; with 0 partitions, one that is not partitioned."""
        self._cluster.create_classic(_path(topic), partitions)

    def migrate(self, topic: str) -> None:
        self._cluster.migrate(_path(topic))

    def split(self, topic: str, segment_id: int) -> None:
        self._cluster.change(_path(topic), lambda lineage: lineage.split(segment_id))

    def merge(self, topic: str, a: int, b: int) -> None:
        self._cluster.change(_path(topic), lambda lineage: lineage.merge(a, b))

    def rebucket(self, topic: str, segment_id: int, buckets: int) -> None:
        self._cluster.change(_path(topic), lambda lineage: lineage.rebucket(segment_id, buckets))

    def prune(self, topic: str, segment_id: int) -> None:
        """Delete a sealed segment that has no parents left, whether or not it has been read."""
        self._cluster.prune(_path(topic), segment_id)

    def prune_drained(self, topic: str) -> list[int]:
        """Prune as a broker with no retention does once a minute, and return the segments' ids.

        Only a subscription that the admin service created, or that has a member now, holds a
        sealed segment back.
        """
        return self._cluster.prune_drained(_path(topic))

    def unload(self, topic: str, segment_id: int | None = None) -> None:
        """Close the producers and consumers of a topic or one segment, as when segments move."""
        logs = self._cluster.logs_of(_path(topic))
        if segment_id is not None and segment_id not in logs:
            raise ValueError(f"Segment not found: {segment_id}")
        for log in logs.values() if segment_id is None else [logs[segment_id]]:
            log.unload()

    def delete(self, topic: str) -> None:
        """Delete a scalable topic and disconnect its clients. Its watches are told nothing."""
        self._cluster.delete(_path(topic), force=True)

    @contextmanager
    def outage(self, broker: int | None = None) -> Iterator[None]:
        """Crash all brokers, or the one of that number (from 0), until the block ends.

        Data and ports are kept. Segments of a crashed broker move to any that is still up.
        """
        if broker is not None and broker not in range(len(self._brokers)):
            raise ValueError(f"broker must be from 0 to {len(self._brokers) - 1}, not {broker!r}")
        with ExitStack() as outages:
            for each in self._brokers if broker is None else [self._brokers[broker]]:
                outages.enter_context(each.down())
            yield

    def messages(self, topic: str) -> list[StoredMessage]:
        """All that a topic holds, segment by segment, parents first."""
        stored = []
        for segment_id, log in self._cluster.logs_of(_path(topic)).items():
            for entry in log.entries:
                keys, values, extras = decode_batch(*unpack_entry(entry.data))
                for index, (key, value) in enumerate(zip(keys, values, strict=True)):
                    properties = extras[index].properties if index in extras else {}
                    stored.append(StoredMessage(key, value, properties, segment_id))
        return stored

    def backlog(self, topic: str, subscription: str) -> int:
        """How many messages a subscription has yet to acknowledge, whether delivered or not.

        A segment on which it has no cursor counts whole.
        """
        logs = self._cluster.logs_of(_path(topic)).values()
        if not any(subscription in log.cursors for log in logs):
            raise ValueError(f"Subscription not found: {subscription}")
        return sum(log.backlog(subscription) for log in logs)

    def _url_of_all(self, scheme: str) -> str:
        prefix = f"{scheme}://"
        return prefix + ",".join(urls[scheme].removeprefix(prefix) for urls in self._site.urls)


@asynccontextmanager
async def open_simulator(
    *,
    brokers: int = 1,
    seed: int = 0,
    port: int = 0,
    in_memory: bool = False,
    strict: bool = True,
    deduplication: bool = False,
    storage_delay: float = 0.001,
    push_delay: float = 0.005,
    grace_period: float = 5,
    drain_poll: float = 2,
) -> AsyncIterator[Simulator]:
    """Run a simulated cluster for the length of the block.

    Args:
        seed: For the simulator's own choices, such as the order in which it lists segments.
        port: The first of three for each broker on 127.0.0.1 (pulsar, ws, http); 0 picks free ones.
        in_memory: Use no sockets, which suits a mock clock. Only dagwatch clients in the same
            `trio.run` can then connect.
        strict: Raise AssertionError at the end if a client broke the protocol or misrouted a key.
        deduplication: As Pulsar's `brokerDeduplicationEnabled`.
        storage_delay: How many seconds a send is under way, where a fault can catch it.
        push_delay: How many seconds lie between a seal and the push of its layout.
        grace_period: How many seconds a disconnected member keeps its segments.
        drain_poll: How many seconds the controller waits before it first looks whether sealed
            segments are drained. The wait doubles each time that none is.
    """
    if brokers not in range(1, _MAX_BROKERS + 1):
        raise ValueError(f"brokers must be from 1 to {_MAX_BROKERS}, not {brokers!r}")
    if port not in range(last := 65537 - len(_SCHEMES) * brokers):
        raise ValueError(f"port must be from 0 to {last - 1}, not {port!r}")
    if not (storage_delay >= 0 and push_delay >= 0 and grace_period >= 0):
        raise ValueError("storage_delay, push_delay and grace_period must not be negative")
    if not drain_poll > 0:
        raise ValueError(f"drain_poll must be above 0, not {drain_poll!r}")

    async def call_after(delay: float, callback: Callable[[], None]) -> None:
        await trio.sleep(delay)
        callback()

    world = World(
        rng=Random(seed),
        clock_ms=lambda: time.time_ns() // 1_000_000,
        call_later=lambda delay, callback: nursery.start_soon(call_after, delay, callback),
        storage_delay=storage_delay,
        push_delay=push_delay,
        grace_period=grace_period,
        drain_poll=drain_poll,
        deduplication=deduplication,
    )
    site = Site(Cluster(brokers, world))
    nodes = [Broker(site, number) for number in range(brokers)]
    # Carried past the nursery by hand, which would otherwise wrap it in an ExceptionGroup.
    raised: BaseException | None = None
    with ExitStack() as cleanup:
        async with trio.open_nursery() as nursery:
            network = Memory(nursery, cleanup) if in_memory else Loopback(nursery, cleanup, port)
            try:
                for node in nodes:
                    site.urls.append(
                        {s: f"{s}://{await network.listen(node, s)}" for s in _SCHEMES}
                    )
                yield Simulator(site, nodes)
            except BaseException as error:
                raised = error
            nursery.cancel_scope.cancel()
    broken = "a client broke a rule: " + "; ".join(dict.fromkeys(site.violations))
    if raised is not None:
        if site.violations:
            raised.add_note(broken)
        raise raised
    if strict and site.violations:
        raise AssertionError(broken)


def _path(topic: str) -> str:
    return split_name(topic)[1]
