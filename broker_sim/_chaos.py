"""Faults drawn from the simulator's seed. None of them destroys a message."""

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
]

_MAX_ACTIVE_SEGMENTS = 6
_MAX_DRAWS = 200
# The worst moment for a fault is just after another, so this share of them follow at once.
_CHANCE_OF_A_BURST = 0.3
_BURST_SECONDS = 0.02
# How long a lasting fault may take, in intervals.
_DURATIONS = (0.1, 1, 1, 3, 10)
_BYTES_A_SECOND = (2_000, 20_000, 200_000)
_MESSAGES_A_SECOND = (1, 10, 100)
_TRANSIENT_ERRORS = ("ServiceNotReady", "TooManyRequests", "MetadataError", "PersistenceError")


def default_faults(sim: Administration) -> list[Fault]:
    """What `chaos` draws from unless it is told."""
    if sim._proxy is not None:
        left_out = []
    elif sim._deployment.listeners:
        left_out = ["proxy_outage"]
    else:  # so that the seeds that users have recorded for a bare cluster draw the same faults
        left_out = ["proxy_outage", "bandwidth", "publish_rate"]
    return [fault for fault in get_args(Fault) if fault not in left_out]


class Chaos:
    def __init__(
        self, sim: Administration, topic: str, faults: Sequence[Fault], interval: float
    ) -> None:
        self._sim, self._topic, self._faults, self._interval = sim, topic, faults, interval
        self._env = sim._cluster.env
        self._rng = Random(self._env.rng.getrandbits(64))
        self._timer = Timer(self._env)
        self._lasting: dict[ExitStack, None] = {}

    def start(self) -> None:
        mean = self._interval / (1 - _CHANCE_OF_A_BURST)
        if self._rng.random() < _CHANCE_OF_A_BURST:
            mean = min(_BURST_SECONDS, self._interval) * self._rng.random() ** 2
        self._timer.start(mean * self._rng.expovariate(1), self._inject_and_reschedule)

    def stop(self) -> None:
        self._timer.cancel()
        for fault in list(self._lasting):
            self._end(fault)
        if "refuse_next" in self._faults:
            self._sim._deployment.command_faults.forget_refusals()

    def inject_one(self) -> None:
        with suppress(ValueError):  # it cannot be done just now, as a move to a broker that is down
            self._inject(self._rng.choice(self._faults))

    def inject_first(self) -> None:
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
        recent = rng.choice(segments[-2 * len(active) :]).id  # which may be sealed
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
            case "restart" if sim._brokers[broker].is_up:  # one that the test has killed stays so
                sim.restart(broker)
            case "cut":
                self._break_connections(sim.cut, Connection.cut, broker)
            case "silence":
                self._break_connections(sim.silence, Connection.silence, broker)
            case "latency":
                self._for_a_while(sim.latency(rng.choice([0.01, 0.1, 0.5]) * self._interval))
            case "delay":
                self._for_a_while(sim.delay(rng.choice(get_args(PushOrReceipt))))
            case "drop":
                self._for_a_while(sim.drop(rng.choice(get_args(PushOrReceipt))))
            case "refuse_next":
                sim.refuse_next(rng.choice(get_args(RequestKind)), rng.choice(_TRANSIENT_ERRORS))
            case "proxy_outage":
                self._for_a_while(sim.proxy_outage())
            case "bandwidth":
                rate = rng.choice(_BYTES_A_SECOND)
                up, down = rng.choice([(rate, None), (None, rate), (rate, rate)])
                self._for_a_while(sim.bandwidth(up=up, down=down))
            case "publish_rate":
                self._for_a_while(sim.publish_rate(topic, rng.choice(_MESSAGES_A_SECOND)))

    def _break_connections(
        self,
        break_all: Callable[[int | None], None],
        break_one: Callable[[Connection], None],
        broker: int | None,
    ) -> None:
        """Mostly one alone, which leaves its client with half a view."""
        if self._sim._proxy is not None and self._rng.random() < 0.3:
            broker = None  # which includes the connections for lookups
        connections = self._sim._connections(broker)
        if connections and self._rng.random() < 0.7:
            break_one(self._rng.choice(connections))
            self._sim._history.note(f"{break_one.__name__}({broker}), of one connection")
        else:
            break_all(broker)

    def _for_a_while(self, fault: AbstractContextManager[None]) -> None:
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
