"""What one seed does. Most runs are small and leave most faults out, which finds more than all at
once does: a rare fault is then not drowned by the common ones. A few are large, and have it all.
"""

from dataclasses import dataclass
from random import Random
from typing import get_args

from broker_sim._chaos import Fault

TOPIC = "t"
KINDS = ("queue", "stream", "checkpoint")

CHAOS = get_args(Fault)
CHANGES = ("split", "merge", "rebucket")
DESTRUCTIVE = ("trim", "prune", "prune_drained", "corrupt")
OF_CLIENTS = ("join", "leave", "pause", "crash", "stall", "fail", "force_close")
_LEAVING_DOUBT = ("cut", "restart", "unload", "outage")
# Under these alone, nothing may come twice, and no key may be with two members at once.
_GENTLE = (*CHANGES, "rollover", "latency", "join", "leave", "pause")

_CHANCE_OF_A_LARGE_RUN = 0.01


@dataclass(frozen=True)
class Plan:
    faults: tuple[str, ...]
    kinds: tuple[str, ...]
    producers: int
    visitor: str | None
    steps: int
    interval: float
    ambush: float  # the chance that faults follow right upon a send
    latency: float
    keys: int
    segments: int
    is_classic: bool
    wire: str
    simulator: dict
    is_busy: bool  # producers treat a few messages as they would treat many

    @property
    def is_gentle(self):
        return set(self.faults) <= set(_GENTLE)

    def among(self, faults):
        return [fault for fault in self.faults if fault in faults]


def draw_plan(seed):
    rng = Random(f"plan {seed}")
    is_large = rng.random() < _CHANCE_OF_A_LARGE_RUN
    if is_large:
        faults = [*CHAOS, *OF_CLIENTS, *DESTRUCTIVE]
    elif rng.random() < 0.12:
        faults = [*rng.sample(CHANGES, 2), "join", *rng.sample(_GENTLE, 3)]
    else:
        faults = [
            *rng.sample(CHANGES, rng.choice([0, 1, 2, 2])),
            *rng.sample(CHAOS, rng.randint(1, 3)),
            *rng.sample(_LEAVING_DOUBT, rng.randint(0, 1)),
            *rng.sample(OF_CLIENTS, rng.randint(0, 3)),
            *rng.sample(DESTRUCTIVE, rng.choice([0, 0, 0, 1, 2])),
        ]
    if "trim" in faults:  # which takes only whole ledgers
        faults.append("rollover")
    kinds = rng.sample(KINDS, 3 if is_large else rng.choice([1] * 12 + [2, 3]))
    return Plan(
        faults=tuple(faults),
        kinds=tuple(kinds),
        producers=2 if is_large else rng.choice([1] * 6 + [2]),
        steps=30 if is_large else rng.choice([3, 4, 4, 6, 10]),
        interval=rng.choice([0.02, 0.1, 0.1, 0.5, 2]),
        ambush=rng.choice([0, 0.2, 0.5]),
        latency=rng.choice([0, 0, 0, 0.003, 0.03]),
        keys=rng.choice([2, 4, 8]),
        segments=rng.choice([1, 1, 1, 1, 2, 2, 3]),
        is_classic=rng.random() < 0.05,
        wire="ws" if rng.random() < 0.03 else "pulsar",
        visitor=rng.choice([*KINDS, "bounded"]) if is_large or rng.random() < 0.15 else None,
        simulator={
            "brokers": 3,
            "deduplication": rng.random() < 0.5,
            "entry_index": rng.random() < 0.5,
            "storage_delay": rng.choice([0.001, 0.02, 0.2]),
            "push_delay": rng.choice([0, 0.005, 0.005, 0.3, 2]),
            "grace_period": rng.choice([0.5, 5]),
            "drain_poll": rng.choice([0.2, 2]),
        },
        is_busy=rng.random() < 0.5,
    )
