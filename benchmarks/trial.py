"""What is measured, and the job that tells a worker process to measure it once."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, Self, TypeAlias

Client: TypeAlias = Literal["trio", "aio", "blocking", "pulsar", "pulsar.asyncio", "kafka"]
Server: TypeAlias = Literal[
    "broker", "transactional broker", "simulator", "simulator ws", "kafka mock"
]
Figures: TypeAlias = dict[str, float]

# The line by which a worker says that its consumer is subscribed.
SUBSCRIBED = "subscribed"

_PEERS = {"pulsar": "pulsar-client", "pulsar.asyncio": "pulsar-client", "kafka": "confluent-kafka"}


@dataclass(frozen=True)
class Trial:
    """One side of a row. Rows that name the same trial share its runs."""

    client: Client
    role: Literal["produce", "consume", "read", "copy", "watches", "layout", "idle", "import"]
    workload: str  # module.function, in benchmarks.workloads
    calls: str = field(compare=False)
    count: int = 300_000  # messages, or watches, segments or idle milliseconds
    size: int = 100
    mode: Literal["queue", "stream"] = "stream"
    segments: int = 1
    concurrency: int = 1  # of handlers
    rate: int | None = None  # messages a second; None is flat out
    batched: bool = True
    # Who writes a consumer's backlog: dagwatch, plainly or with properties, or pulsar-client.
    backlog: Literal["plain", "properties", "foreign"] = "plain"
    # With a schema, each value is the order of `traffic.order_of`, as this kind of model.
    schema: Literal["Json", "Avro"] | None = None
    model: Literal["pydantic", "dataclass"] = "pydantic"
    server: Server = "broker"
    max_rounds: int | None = None
    checkout: str | None = None  # a folder with another dagwatch, to run in place of this one

    @property
    def distribution(self) -> str:
        return _PEERS.get(self.client, "dagwatch")

    @property
    def is_ours(self) -> bool:
        return self.client not in _PEERS

    @property
    def needs_broker(self) -> bool:
        return self.server in ("broker", "transactional broker")

    @property
    def description(self) -> str:
        return self.calls.format(count=self.count)

    @property
    def warm_up_count(self) -> int:
        return max(1, min(self.count // 5, 5000))

    def scaled(self, factor: float) -> Self:
        return replace(self, count=max(1, round(self.count * factor)))


@dataclass(frozen=True)
class Job:
    trial: Trial
    url: str
    admin_url: str = ""
    topic: str = ""
    warm_up_topic: str = ""  # a consumer's, which it reads under another subscription
    subscription: str = ""
    sink: str = ""  # the topic that a copy is written to
    profile_entries: int = 0

    @property
    def warm_up_subscription(self) -> str:
        return f"{self.subscription}-warm-up"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(Trial(**fields.pop("trial")), **fields)


class TrialError(Exception):
    """A run failed or did not deliver every message, so it has no figures."""
