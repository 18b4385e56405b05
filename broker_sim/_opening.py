"""`open_simulator`, which builds a cluster, serves it, and reports violations at the end."""

import heapq
import itertools
import math
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from random import Random

import trio

from dagwatch._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES

from ._history import History
from ._model.cluster import Cluster
from ._model.environment import Environment
from ._serving.auth import Tokens
from ._serving.broker import Broker
from ._serving.deployment import Deployment
from ._serving.networks import LoopbackNetwork, MemoryNetwork, unreachable_host
from ._serving.proxy import Proxy
from ._simulator import Simulator

_SCHEMES = ("pulsar", "ws", "http")
_MAX_BROKERS = 100
_MESSAGE_SIZES = range(1024, DEFAULT_MAX_MESSAGE_BYTES + 1)


@asynccontextmanager
async def open_simulator(
    *,
    brokers: int = 1,
    seed: int = 0,
    port: int = 0,
    in_memory: bool = False,
    strict: bool = True,
    proxy: bool = False,
    listeners: bool = False,
    ssl_context: ssl.SSLContext | None = None,
    tokens: Mapping[str, float] | None = None,
    deduplication: bool = False,
    entry_index: bool = False,
    max_message_size: int = DEFAULT_MAX_MESSAGE_BYTES,
    storage_delay: float = 0.001,
    push_delay: float = 0.005,
    grace_period: float = 5,
    drain_poll: float = 2,
    transactions: bool = True,
    transaction_sweep: float = 60,
) -> AsyncIterator[Simulator]:
    """Run a simulated Pulsar cluster for the length of an `async with` block, under trio.

    For plain code and asyncio, use `broker_sim.blocking.open_simulator`.

    Args:
        brokers: How many brokers to run, from 1 to 100. Segments and controllers go to them in
            turn.
        seed: Decides the simulator's own random choices, such as the order in which it lists
            segments and the faults of `chaos`.
        port: The first of three for each broker on 127.0.0.1 (pulsar, ws, http); 0 picks free ones.
        in_memory: Use no sockets, which suits a mock clock. Only dagwatch clients in the same
            `trio.run` can then connect.
        strict: Raise AssertionError at the end if a client broke the protocol or misrouted a key.
        proxy: Put a Pulsar Proxy in front. The URLs and the three ports are then the proxy's, and
            no broker can be reached directly.
        listeners: Give each broker two advertised listeners. Lookups name "internal", which cannot
            be reached, unless they ask for "external". Layouts and redirects always name
            "internal".
        ssl_context: A server's context. With it, every port speaks only TLS.
        tokens: Let in only these tokens, each for that many seconds from now, or for `math.inf`.
        deduplication: Drop a send whose sequence id its producer has used before, as Pulsar does
            with `brokerDeduplicationEnabled`.
        entry_index: Number each segment's messages for clients that ask, as Pulsar does with its
            `AppendIndexMetadataInterceptor`.
        max_message_size: The limit in bytes that brokers announce, as Pulsar's `maxMessageSize`,
            from 1 KiB to 5 MiB. A low one makes producers cut small values into chunks.
        storage_delay: How many seconds a send is under way, where a fault can catch it.
        push_delay: How many seconds lie between a seal and the push of its layout.
        grace_period: How many seconds a disconnected member keeps its segments.
        drain_poll: How many seconds the controller waits before it first looks whether sealed
            segments are drained. The wait doubles each time that none is.
        transactions: Run the transaction coordinators, as Pulsar does with
            `transactionCoordinatorEnabled`.
        transaction_sweep: How many seconds after its timeout an open transaction is aborted. Until
            then it can still commit.

    Yields:
        The `Simulator`, whose ports are open.

    Raises:
        ValueError: An option is invalid.
        OSError: A port is taken.
        AssertionError: With `strict`, a client has broken a rule. If the block raises an exception
            of its own, the rule is added to that as a note instead.

    Example:
        async with (
            broker_sim.open_simulator(brokers=3) as sim,
            dagwatch.open_client(sim.url) as client,
        ):
            sim.create("orders")
    """
    if brokers not in range(1, _MAX_BROKERS + 1):
        raise ValueError(f"brokers must be from 1 to {_MAX_BROKERS}, not {brokers!r}")
    for name, value in (("proxy", proxy), ("listeners", listeners), ("transactions", transactions)):
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}")
    if proxy and listeners:
        raise ValueError("proxy and listeners are two ways to reach a cluster; choose one")
    if port not in range(last := 65537 - len(_SCHEMES) * (1 if proxy else brokers)):
        raise ValueError(f"port must be from 0 to {last - 1}, not {port!r}")
    if not (storage_delay >= 0 and push_delay >= 0 and grace_period >= 0):
        raise ValueError("storage_delay, push_delay and grace_period must not be negative")
    if type(max_message_size) is not int or max_message_size not in _MESSAGE_SIZES:
        raise ValueError(
            f"max_message_size must be a number of bytes from {_MESSAGE_SIZES[0]:,} to "
            f"{_MESSAGE_SIZES[-1]:,}, not {max_message_size!r}"
        )
    if not drain_poll > 0:
        raise ValueError(f"drain_poll must be above 0, not {drain_poll!r}")
    if not (isinstance(transaction_sweep, int | float) and transaction_sweep >= 0):
        raise ValueError(
            f"transaction_sweep must be a number of seconds from 0 up, not {transaction_sweep!r}"
        )
    if ssl_context is not None and (
        not isinstance(ssl_context, ssl.SSLContext)
        or ssl_context.protocol == ssl.PROTOCOL_TLS_CLIENT
    ):
        raise ValueError(
            "ssl_context must be a server's, from ssl.create_default_context(Purpose.CLIENT_AUTH)"
        )

    scheduler = Scheduler()
    env = Environment(
        rng=Random(seed),
        clock_ms=lambda: time.time_ns() // 1_000_000,
        call_later=scheduler.call_later,
        storage_delay=storage_delay,
        push_delay=push_delay,
        grace_period=grace_period,
        drain_poll=drain_poll,
        deduplication=deduplication,
        entry_index=entry_index,
        max_message_size=max_message_size,
        transactions=transactions,
        transaction_sweep=transaction_sweep,
    )
    deployment = Deployment(Cluster(brokers, env), Tokens(tokens), ssl_context)
    nodes = [Broker(deployment, number) for number in range(brokers)]
    front = Proxy(deployment, nodes) if proxy else None
    # The block's exception is carried past the nursery, which would wrap it in an ExceptionGroup.
    raised: BaseException | None = None
    with ExitStack() as cleanup:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(scheduler.run)
            network = (
                MemoryNetwork(nursery, cleanup, deployment)
                if in_memory
                else LoopbackNetwork(nursery, cleanup, port)
            )
            try:
                for node in [front] if front else nodes:
                    deployment.urls.append(
                        {s: deployment.url(s, await network.listen(node, s)) for s in _SCHEMES}
                    )
                _advertise(deployment, brokers, proxy=proxy, listeners=listeners)
                history = History(trio.lowlevel.current_clock().current_time)
                yield Simulator(deployment, nodes, front, history)
            except BaseException as error:
                raised = error
            nursery.cancel_scope.cancel()
    broken = "a client broke a rule: " + "; ".join(dict.fromkeys(deployment.violations))
    if raised is not None:
        if deployment.violations:
            raised.add_note(broken)
        raise raised
    if strict and deployment.violations:
        raise AssertionError(broken)


def _advertise(deployment: Deployment, brokers: int, *, proxy: bool, listeners: bool) -> None:
    """Decide which addresses the brokers give for each other."""
    if not (proxy or listeners):
        deployment.internal_urls = deployment.urls
        return
    for host in map(unreachable_host, range(brokers)):
        authorities = {s: f"{host}:{port}" for port, s in enumerate(_SCHEMES, 6650)}
        # TLS ends at a proxy, which speaks plaintext to the brokers.
        deployment.internal_urls.append(
            {s: f"{s}://{a}" if proxy else deployment.url(s, a) for s, a in authorities.items()}
        )
    if listeners:
        deployment.listeners = {"internal": deployment.internal_urls, "external": deployment.urls}


class Scheduler:
    """Makes the model's delayed calls, in the order of their times and then of their requests.

    One task makes them all, which is far cheaper than a task for each.
    """

    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        when = trio.current_time() + delay
        heapq.heappush(self._due, (when, next(self._order), callback))
        if when < self._sleep.deadline:
            self._sleep.deadline = when

    async def run(self) -> None:
        due = self._due
        while True:
            with trio.move_on_at(due[0][0] if due else math.inf) as self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            while due and due[0][0] <= now:
                heapq.heappop(due)[2]()
