"""What a run does, and the order of its faults."""

import enum
import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .relay import Moment


class Kind(enum.Enum):
    INPUT_CHANGE = "layout changes of the input"
    OUTPUT_CHANGE = "layout changes of the output"
    CUT = "cuts"
    KILL = "kills of a worker"
    UNLOAD = "unloads"
    BROKER_KILL = "kills of a broker"


class Fault(NamedTuple):
    kind: Kind
    moment: Moment


# Each kind of fault takes these in turn. At the commit the acks are pending and the sends stored,
# so that moment comes first, and most often.
_MOMENTS = [
    Moment.COMMIT,
    Moment.RECEIPT,
    Moment.COMMIT_RESPONSE,
    Moment.ACK_RESPONSE,
    Moment.SEND,
    Moment.COMMIT,
    Moment.ACK,
]

FAULTS = {
    "promised": {Kind.INPUT_CHANGE: 30, Kind.OUTPUT_CHANGE: 30, Kind.CUT: 20, Kind.KILL: 10},
    "unloads": {Kind.UNLOAD: 7},
    "broker-kills": {Kind.BROKER_KILL: 2},
}


@dataclass(frozen=True)
class Plan:
    client: Literal["dagwatch", "java"]
    mode: Literal["queue", "stream"]
    workers: int
    messages: int
    counts: dict[Kind, int]
    seed: int = 1
    lifetime: int = 10  # of a transaction, in seconds
    abort_one_in: int = 20

    @property
    def name(self):
        return f"{self.client}-{self.workers}-{self.mode}"

    @property
    def share(self):
        """How many messages are copied from one fault to the next."""
        return self.messages // (sum(self.counts.values()) + 2)

    @property
    def batch(self):
        """The most messages in a transaction. A share takes two or more, so each moment comes."""
        return max(1, self.share // 2)

    @property
    def keeps_order(self):
        return (self.workers, self.mode) == (1, "stream")

    def faults(self, rng):
        faults = [
            Fault(kind, moment)
            for kind, count in self.counts.items()
            for moment in itertools.islice(itertools.cycle(_MOMENTS), count)
        ]
        rng.shuffle(faults)
        return faults
