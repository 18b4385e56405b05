"""What is measured, and the job that tells a worker process to measure it once."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, Self, TypeAlias

Client: TypeAlias = Literal["trio", "aio", "blocking", "pulsar", "pulsar.asyncio", "kafka", "java"]
# What the runner prepares for a worker, and checks after it. The last three are empty topics.
Role: TypeAlias = Literal[
    "produce", "consume", "read", "copy", "import", "one topic", "many segments", "many topics"
]
Server: TypeAlias = Literal[
    "broker", "transactional broker", "simulator", "simulator ws", "kafka mock"
]
Figures: TypeAlias = dict[str, float]

# The line by which a worker says that its consumer is subscribed.
SUBSCRIBED = "subscribed"

# Each peer's distribution. The Java client comes with the broker's jars.
_PEERS = {
    "pulsar": "pulsar-client",
    "pulsar.asyncio": "pulsar-client",
    "kafka": "confluent-kafka",
    "java": None,
}


@dataclass(frozen=True)
class Trial:
    """One side of a row. Rows that name the same trial share its runs."""

    client: Client
    role: Role
    workload: str  # module.function, in benchmarks.workloads
    calls: str = field(compare=False)
    count: int = 300_000  # messages, or topics, segments or idle milliseconds
    size: int = 100
    mode: Literal["queue", "stream"] = "stream"
    segments: int = 1
    concurrency: int = 1  # of handlers, or of tasks that send
    rate: int | None = None  # messages a second; None is flat out
    batch_messages: int | None = None  # in each entry; None is as many as fit
    traced: bool = False  # the messages have two properties, and keys of mixed length
    compression: Literal["lz4"] | None = None  # of a backlog, whose values are then text
    backlog: Literal["ours", "foreign"] = "ours"  # whether dagwatch or pulsar-client writes it
    # With a schema, each value is the order of `traffic.order_of`, as this kind of model.
    schema: Literal["Json", "Avro"] | None = None
    model: Literal["pydantic", "dataclass"] = "pydantic"
    server: Server = "broker"
    max_rounds: int | None = None
    checkout: str | None = None  # a folder with another dagwatch, to run in place of this one

    @property
    def distribution(self) -> str | None:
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
