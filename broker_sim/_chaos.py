"""Chaos: random faults, drawn from the simulator's seed. None of them destroys a message.

A timer draws one fault at a time, with its segment, broker and other arguments, and calls the
operation of that name. So each shows in the history like a call of the test's own.

- The waits between faults are exponential, and average about one interval. A share of them are very
  short instead, because the worst moment for a fault is during the recovery from another.
- A fault that needs a `with` block lasts for a random time of up to ten intervals, so they overlap.
- A fault that cannot be done just now, such as a merge with one active segment, is skipped.

Users record seeds. Any change to the order or the number of draws here, or to the faults that are
drawn by default, gives those seeds other runs.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from random import Random
from typing import Literal, TypeAlias, get_args

from ._administration import Administration
from ._faults import path_of
from ._model.environment import Timer
from ._model.lineage import Segment
from ._serving.command_faults import PushOrReceipt, RequestKind
from ._serving.connection import Connection

Fault: TypeAlias = Literal[
    "split",
    "merge",
    "rebucket",
    "rollover",
    "unload",
    "move_segment",
    "move_controller",
    "storage_failure",
    "outage",
    "restart",
    "cut",
    "silence",
    "latency",
    "delay",
    "drop",
    "refuse_next",
    "proxy_outage",
    "bandwidth",
    "publish_rate",
    "expire_transactions",
]

_MAX_ACTIVE_SEGMENTS = 6
_MAX_DRAWS = 200
# This share of the faults follow the previous one at once, within about `_BURST_SECONDS`.
_CHANCE_OF_A_BURST = 0.3
_BURST_SECONDS = 0.02
# The longest that a `with` block may last, in intervals. One of these is drawn for each.
_DURATIONS = (0.1, 1, 1, 3, 10)
_BYTES_A_SECOND = (2_000, 20_000, 200_000)
_MESSAGES_A_SECOND = (1, 10, 100)
_TRANSIENT_ERRORS = ("ServiceNotReady", "TooManyRequests", "MetadataError", "PersistenceError")


def default_faults(sim: Administration) -> list[Fault]:
    """The faults that `chaos` draws from unless it is given a list."""
    if sim._proxy is not None:
        left_out = []
    elif sim._deployment.listeners:
        left_out = ["proxy_outage"]
    else:
        # Seeds that users have recorded for a plain cluster must keep drawing the same faults.
        left_out = ["proxy_outage", "bandwidth", "publish_rate"]
    return [fault for fault in get_args(Fault) if fault not in (*left_out, "expire_transactions")]


class Chaos:
    """Injects faults into one topic and its cluster, from `start` until `stop`."""

    def __init__(
        self, sim: Administration, topic: str, faults: Sequence[Fault], interval: float
    ) -> None:
        self._sim, self._topic, self._faults, self._interval = sim, topic, faults, interval
        self._env = sim._cluster.env
        self._rng = Random(self._env.rng.getrandbits(64))
        self._timer = Timer(self._env)
        self._lasting: dict[ExitStack, None] = {}

    def start(self) -> None:
        """Set the timer for the next fault."""
        mean = self._interval / (1 - _CHANCE_OF_A_BURST)
        if self._rng.random() < _CHANCE_OF_A_BURST:
            mean = min(_BURST_SECONDS, self._interval) * self._rng.random() ** 2
        self._timer.start(mean * self._rng.expovariate(1), self._inject_and_reschedule)

    def stop(self) -> None:
        """Cancel the timer, end the faults in force, and call off the refusals that still wait."""
        self._timer.cancel()
        for fault in list(self._lasting):
            self._end(fault)
        if "refuse_next" in self._faults:
            self._sim._deployment.command_faults.forget_refusals()

    def inject_one(self) -> None:
        """Draw one fault, and inject it if that can be done now."""
        # An operation raises for what cannot be done, such as a move to a broker that is down.
        with suppress(ValueError):
            self._inject(self._rng.choice(self._faults))

    def inject_first(self) -> None:
        """Draw until a fault has been injected. Raises ValueError if none of them can be."""
        moments = self._sim._history.moments
        before = len(moments)
        for _ in range(_MAX_DRAWS):
            self.inject_one()
            if len(moments) > before:
                return
        raise ValueError(f"None of {', '.join(self._faults)} can be done to {self._topic} now")

    def _inject_and_reschedule(self) -> None:
        self.inject_one()
        self.start()

    def _inject(self, fault: Fault) -> None:
        sim, topic, rng = self._sim, self._topic, self._rng
        segments = list(sim._cluster.lineage_for_classic_name(path_of(topic)).segments.values())
        active = sorted((each for each in segments if not each.sealed), key=_start)
        index, broker = rng.randrange(len(active)), rng.randrange(len(sim._brokers))
        chosen = active[index].id
        # Unlike `chosen`, this segment may be a sealed one.
        recent = rng.choice(segments[-2 * len(active) :]).id
        replies, requests = self._commands()
        match fault:
            case "split" if len(active) < _MAX_ACTIVE_SEGMENTS:
                sim.split(topic, chosen)
            case "merge" if len(active) > 1:
                low = max(index - 1, 0)
                sim.merge(topic, active[low].id, active[low + 1].id)
            case "rebucket":
                sim.rebucket(topic, chosen, rng.randint(1, 6))
            case "rollover":
                sim.rollover(topic, chosen)
            case "unload":
                sim.unload(topic, rng.choice([recent, recent, None]))
            case "move_segment":
                sim.move_segment(topic, recent, to=broker)
            case "move_controller":
                sim.move_controller(topic, to=broker)
            case "storage_failure":
                self._for_a_while(sim.storage_failure(topic, recent))
            case "outage":
                self._for_a_while(sim.outage(rng.choice([broker, broker, None])))
            # A broker that the test has killed must stay down.
            case "restart" if sim._brokers[broker].is_up:
                sim.restart(broker)
            case "cut":
                self._break_connections(sim.cut, Connection.cut, broker)
            case "silence":
                self._break_connections(sim.silence, Connection.silence, broker)
            case "latency":
                self._for_a_while(sim.latency(rng.choice([0.01, 0.1, 0.5]) * self._interval))
            case "delay":
                self._for_a_while(sim.delay(rng.choice(replies)))
            case "drop":
                self._for_a_while(sim.drop(rng.choice(replies)))
            case "refuse_next":
                sim.refuse_next(rng.choice(requests), rng.choice(_TRANSIENT_ERRORS))
            case "proxy_outage":
                self._for_a_while(sim.proxy_outage())
            case "bandwidth":
                rate = rng.choice(_BYTES_A_SECOND)
                up, down = rng.choice([(rate, None), (None, rate), (rate, rate)])
                self._for_a_while(sim.bandwidth(up=up, down=down))
            case "publish_rate":
                self._for_a_while(sim.publish_rate(topic, rng.choice(_MESSAGES_A_SECOND)))
            case "expire_transactions":
                sim.expire_transactions()

    def _commands(self) -> tuple[list[PushOrReceipt], list[RequestKind]]:
        """What can be delayed or dropped, and what refused."""
        return (
            [kind for kind in get_args(PushOrReceipt) if self._is_in_use(kind)],
            [kind for kind in get_args(RequestKind) if self._is_in_use(kind)],
        )

    def _is_in_use(self, kind: str) -> bool:
        """Schemas count if the topic has one, and transactions once a client has begun one."""
        cluster = self._sim._cluster
        if "schema" in kind:
            return bool(cluster.schemas.of(self._topic).versions)
        return "txn" not in kind or cluster.coordinator.has_been_used

    def _break_connections(
        self,
        break_all: Callable[[int | None], None],
        break_one: Callable[[Connection], None],
        broker: int | None,
    ) -> None:
        """Cut or silence connections. Mostly it is one alone, while its client's others work on."""
        if self._sim._proxy is not None and self._rng.random() < 0.3:
            # Without a broker's number, the proxy's connections for lookups are included.
            broker = None
        connections = self._sim._connections(broker)
        if connections and self._rng.random() < 0.7:
            break_one(self._rng.choice(connections))
            self._sim._history.note(f"{break_one.__name__}({broker}), of one connection")
        else:
            break_all(broker)

    def _for_a_while(self, fault: AbstractContextManager[None]) -> None:
        """Enter a fault's `with` block now, and leave it after a random time."""
        ending = ExitStack()
        ending.enter_context(fault)
        self._lasting[ending] = None
        seconds = self._interval * self._rng.choice(_DURATIONS) * self._rng.random()
        self._env.call_later(seconds, lambda: self._end(ending))

    def _end(self, fault: ExitStack) -> None:
        self._lasting.pop(fault, None)
        fault.close()


def _start(segment: Segment) -> int:
    return segment.start
