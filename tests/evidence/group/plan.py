"""What one seed of the group does."""

from dataclasses import dataclass
from random import Random

from ..fleet import plan as fleet
from ..fleet.plan import BROKER_CRASHES, CHANGES, DEATHS, OF_PROCESSES, OF_THE_NETWORK, RELOADS

OF_THE_GROUP = ("prune", "prune_finished", "store_failure")
# Under these alone, no member reads on, or saves, once another has its segment.
_KEEPING_FENCES = (*fleet.GENTLE, *DEATHS, "cancel", "prune_finished", "store_failure")


@dataclass(frozen=True)
class Plan(fleet.Plan):
    store_seconds: float | None  # the longest that a call takes, or None for a plain store

    @property
    def keeps_fences(self):
        return set(self.faults) <= set(_KEEPING_FENCES)


def draw_plan(seed):
    rng = Random(f"group {seed}")
    of_brokers = (*OF_THE_NETWORK, *RELOADS, *BROKER_CRASHES, "rollover")
    if (kind := rng.random()) < 0.02:
        faults = [*CHANGES, *of_brokers, *OF_PROCESSES, *OF_THE_GROUP]
    elif kind < 0.2:
        faults = fleet.draw_gentle_faults(rng)
    elif kind < 0.35:
        faults = [*fleet.draw_gentle_faults(rng), *rng.sample(_KEEPING_FENCES[-5:], 2)]
    else:
        faults = [
            *rng.sample(CHANGES, rng.choice([0, 1, 2, 2])),
            *rng.sample(of_brokers, rng.randint(1, 3)),
            *rng.sample(OF_PROCESSES, rng.randint(0, 3)),
            *rng.sample(OF_THE_GROUP, rng.choice([0, 0, 1, 2])),
        ]
    store_seconds = rng.choice([None, None, 0.001, 0.05, 0.4])
    return Plan(tuple(faults), store_seconds=store_seconds, **fleet.draw_settings(rng))
