"""What one seed of the copier does, and what is promised under that."""

from dataclasses import dataclass
from random import Random

from ..fleet import plan as fleet
from ..fleet.plan import (
    BROKER_CRASHES,
    CHANGES,
    DEATHS,
    OF_HOSTS,
    OF_PROCESSES,
    OF_THE_NETWORK,
    RELOADS,
)

# Each befalls one transaction, at some point of its block or of its commit.
MISHAPS = ("abort", "exception", "timeout", "overrun")
_ENDING_A_PROCESS = (*DEATHS, "cancel", "leave")


@dataclass(frozen=True)
class Plan(fleet.Plan):
    kind: str
    way: str  # "loop" or "process"
    concurrency: int  # of `process`
    output_segments: int
    reloads_input: bool

    @property
    def features(self):
        traits = {
            "exact": self.is_exact,
            "ordered": self.is_ordered,
            "slow_storage": self.simulator["storage_delay"] > 0.1,
            "one_segment": self.segments == 1,
            "no_deduplication": not self.simulator["deduplication"],
            "no_latency": not self.latency and "latency" not in self.faults,
            "ambush": self.ambush > 0.1,
        }
        return super().features | {self.kind, self.way, *filter(traits.get, traits)}

    @property
    def aimed_faults(self):
        return super().aimed_faults + self.among(["unload_input"])

    @property
    def is_exact(self):
        """A reload forgets pending acks, which only the process that sent them can make up for."""
        return not self.reloads_input or (self.is_alone and not self.among(_ENDING_A_PROCESS))

    @property
    def is_ordered(self):
        """Whether no message can overtake one that a lost worker's pending ack hides."""
        if self.kind != "stream" or not self.is_exact:
            return False
        if not self.is_alone:  # on a segment that members share, even an abort can reorder
            return set(self.faults) <= {*fleet.GENTLE, "abort", "exception"}
        # Under another name it would share segments with its predecessor, for the grace period.
        is_succeeded_in_order = self.keeps_names and self.concurrency == 1
        return is_succeeded_in_order or not self.among(_ENDING_A_PROCESS)


def draw_plan(seed):
    rng = Random(f"copier {seed}")
    of_brokers = (*OF_THE_NETWORK, *RELOADS, "rollover", "expire_transactions")
    if (kind := rng.random()) < 0.02:
        faults = [*CHANGES, *of_brokers, *OF_PROCESSES, *MISHAPS]
    elif kind < 0.15:
        faults = [*fleet.draw_gentle_faults(rng), *rng.sample(MISHAPS, rng.randint(0, 2))]
    else:
        faults = [
            *rng.sample(CHANGES, rng.choice([0, 1, 2, 2])),
            *rng.sample(of_brokers, rng.randint(1, 3)),
            *rng.sample(OF_HOSTS, rng.randint(0, 1)),
            *rng.sample(OF_PROCESSES, rng.randint(0, 2)),
            *rng.sample(MISHAPS, rng.randint(0, 2)),
        ]
    if reloads_input := kind >= 0.75:
        faults += [rng.choice((*RELOADS, *BROKER_CRASHES)), *["unload_input"] * rng.randint(0, 1)]
    way = rng.choice(["loop", "loop", "process"])
    return Plan(
        tuple(faults),
        kind=rng.choice(["queue", "stream"]),
        way=way,
        concurrency=rng.choice([1, 4]) if way == "process" else 1,
        output_segments=rng.choice([1, 1, 2]),
        reloads_input=reloads_input,
        **fleet.draw_settings(rng, transactions=True, transaction_sweep=rng.choice([1, 1, 60])),
    )
