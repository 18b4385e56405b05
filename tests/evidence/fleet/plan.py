"""What the plans of both scenarios draw. As in the traffic scenario, most leave most faults out."""

from dataclasses import dataclass

CHANGES = ("split", "merge", "rebucket")
# None of these takes a segment from its broker.
OF_THE_NETWORK = ("cut", "silence", "latency", "delay", "drop", "refuse_next", "move_controller")
RELOADS = ("unload", "move_segment", "storage_failure")
BROKER_CRASHES = ("outage", "restart")
DEATHS = ("sigkill", "power_loss")
OF_HOSTS = ("reset", "isolate", *DEATHS)
OF_PROCESSES = ("join", "leave", "cancel", "stall", "pause", "force_close", *OF_HOSTS)
GENTLE = (*CHANGES, "rollover", "latency", "join", "leave", "pause")


@dataclass(frozen=True)
class Plan:
    faults: tuple[str, ...]
    processes: int  # at the start
    steps: int
    interval: float
    ambush: float  # the chance that a fault comes at one of the moments that matter most
    latency: float
    keys: int
    segments: int
    has_aborted_input: bool
    simulator: dict
    is_busy: bool
    keeps_names: bool  # a process has the member name of the one that it replaces

    wire, role, is_typed = "pulsar", None, False

    @property
    def is_gentle(self):
        return set(self.faults) <= set(GENTLE)

    @property
    def is_alone(self):
        """Whether a process starts only when the one before has gone."""
        return self.processes == 1 and "join" not in self.faults

    @property
    def features(self):
        """The names of all that it draws."""
        names = {*self.faults, "alone" if self.is_alone else "several"}
        return names | ({"gentle"} if self.is_gentle else set())

    @property
    def aimed_faults(self):
        """Those that an ambush prefers, since they are sure to hit what is under way."""
        return self.among(OF_HOSTS)

    def may_repeat(self, _kind):
        return not self.is_gentle

    def among(self, faults):
        return [fault for fault in self.faults if fault in faults]


def draw_gentle_faults(rng):
    return [*rng.sample(CHANGES, 2), "join", *rng.sample(GENTLE, 3)]


def draw_settings(rng, **simulator):
    """All fields of a `Plan` but its faults."""
    way_in = rng.choice(["proxy", "listeners", *[None] * 8])
    return {
        "processes": rng.choice([1, 1, 2, 2, 3]),
        "steps": rng.choice([3, 3, 4, 4, 4, 6, 6, 12]),
        "interval": rng.choice([0.02, 0.1, 0.1, 0.5, 2]),
        "ambush": rng.choice([0, 0.1, 0.3]),
        "latency": rng.choice([0, 0, 0.003, 0.03]),
        "keys": rng.choice([2, 4, 8]),
        "segments": rng.choice([1, 1, 2, 3]),
        "has_aborted_input": rng.random() < 0.25,
        "is_busy": rng.random() < 0.5,
        "simulator": {
            "brokers": 3,
            "deduplication": rng.random() < 0.3,
            "entry_index": rng.random() < 0.5,
            "storage_delay": rng.choice([0.001, 0.02, 0.2]),
            "push_delay": rng.choice([0, 0.005, 0.005, 0.3, 2]),
            "grace_period": rng.choice([0.5, 5]),
            "drain_poll": rng.choice([0.2, 2]),
            "proxy": way_in == "proxy",
            "listeners": way_in == "listeners",
            **simulator,
        },
        "keeps_names": rng.random() < 0.6,
    }
