"""Makes a sample of every public value, and describes what a value holds and does.

The samples are made through the public interface alone, so that any release can make them.
"""

import copy
import inspect
from collections.abc import Mapping
from datetime import UTC, datetime
from random import Random

import broker_sim
import dagwatch
from tests.released.interface import public_members

TOPIC = "topic://public/default/orders"
KEYS = [f"customer-{n}" for n in range(12)]
# The sample checkpoint is taken after the first two, in the middle of their batch.
VALUES = [b"placed", b"paid", b"packed", b"shipped"]


def make_samples():
    """The samples by name. A name starts with that of the value's class."""
    errors = _make_errors()
    samples = {
        "Backoff with a seed": dagwatch.Backoff(initial=0.5, maximum=8, rng=Random(7)),
        "BeforeNewest": dagwatch.BeforeNewest(90.5),
        "DeadLetter": dagwatch.DeadLetter("orders-dead", subscription="repairs"),
        **_make_later_values(),
        **errors,
        **_make_layouts(),
        "Statistics after a failure": dagwatch.Statistics(False, 3, errors["AuthError"], "a token"),
    }

    async def scenario(sim):
        store_orders(sim)
        async with dagwatch.open_client(sim.url) as client:
            samples.update(await _read_orders(client))
            samples.update(await _send_and_receive(sim, client))

    broker_sim.simulate(scenario)
    samples.update(_make_events(errors, samples["MessageId"]))
    return dict(sorted(samples.items()))


def _make_later_values():
    """Those that release 0.1.0 lacks."""
    if not hasattr(dagwatch, "Namespace"):
        return {}
    return {
        "Namespace": dagwatch.Namespace("shop/live", properties={"team": "pay"}, pattern="o.*"),
        "Reject": dagwatch.Reject("no customer"),
        "Retention": dagwatch.Retention(3600, None),
        "RetryLater": dagwatch.RetryLater(2.5),
        "SchemaVersion": dagwatch.SchemaVersion(2, "STRING", "", {"owner": "pay"}),
    }


def store_orders(sim):
    """Create the topic that the sample checkpoints point into."""
    sim.create(TOPIC)
    sim.append(TOPIC, 0, VALUES, keys=KEYS[:4], publish_time=datetime(2026, 1, 1, tzinfo=UTC))


def _make_errors():
    arguments = {
        "AdminError": {"status": 503, "reason": "Service Unavailable"},
        "BrokerError": {"code": "ServiceNotReady", "reason": "unloading", "retryable": True},
        "CorruptError": {"segment_id": 2, "position": "7:9", "reason": "wrong checksum"},
        "GapError": {"segment_id": 3, "certain": True},
        "ProducerFencedError": {"code": "ProducerFenced", "reason": "held", "retryable": False},
        "SchemaError": {"code": "IncompatibleSchema", "reason": "a field", "retryable": False},
        "SendError": {"key": "k", "value": b"\x00\xff", "maybe_stored": True, "retryable": True},
        "TransactionAbortedError": {"reason": "its lifetime is over"},
    }
    return {
        name: cls(f"the text of {name}", **arguments.get(name, {}))
        for name, cls in vars(dagwatch).items()
        if inspect.isclass(cls) and issubclass(cls, dagwatch.DagwatchError)
    }


def _make_events(errors, message_id):
    fields = {
        "Assigned": {"segment_id": 1},
        "Corrupt": {"segment_id": 2, "position": "7:9", "reason": "wrong checksum"},
        "DeadLettered": {"message_id": message_id, "error": errors["ClosedError"]},
        "Disconnected": {"cause": errors["ConnectError"]},
        "Event": {},
        "Evicted": {"reason": "no receive for 300 s"},
        "Failed": {"error": errors["TopicNotFoundError"]},
        "Gap": {"segment_id": 3, "certain": False},
        "Reconnected": {},
        "Reconnecting": {"attempt": 4, "delay": 1.5, "cause": errors["BrokerError"]},
        "Revoked": {"segment_id": 5},
        "SendFailed": {"error": errors["SendError"]},
        "TopicAdded": {},
        "TopicRemoved": {"error": errors["AuthError"]},
    }
    return {
        name: getattr(dagwatch, name)(topic=TOPIC, source="consumer", **own)
        for name, own in fields.items()
        if hasattr(dagwatch, name)
    }


async def _read_orders(client):
    async with client.open_checkpoint_consumer(TOPIC) as consumer:
        await consumer.receive()
        message = await consumer.receive()
        checkpoint = consumer.checkpoint()
        return {
            "Checkpoint": checkpoint,
            "Checkpoint from Java": dagwatch.Checkpoint.from_java(checkpoint.to_java()),
            "ConsumerStatistics": consumer.statistics(),
            "MessageId": message.id,
            "Statistics": client.statistics(),
        }


async def _send_and_receive(sim, client):
    async with client.open_producer("refunds", create=True) as producer:
        await producer.send(
            b"refunded",
            key="customer-7",
            properties={"team": "pay"},
            event_time=datetime(2025, 6, 1, tzinfo=UTC),
        )
        samples = {"ProducerStatistics": producer.statistics()}
    consumers = {
        "checkpoint": client.open_checkpoint_consumer("refunds"),
        "queue": client.open_queue_consumer("refunds", "billing"),
        "stream": client.open_stream_consumer("refunds", "ledger"),
    }
    for kind, opening in consumers.items():
        async with opening as consumer:
            samples[f"Message of a {kind} consumer"] = await consumer.receive()
    [samples["StoredMessage"]] = sim.messages("refunds")
    return samples


def _make_layouts():
    def split(sim):
        sim.create(TOPIC, 2)
        sim.split(TOPIC, 0)
        sim.rebucket(TOPIC, 1, 8)

    def migrate(sim):
        sim.create_classic(TOPIC, 3)
        sim.migrate(TOPIC)

    first, later = _layout_after(lambda sim: sim.create(TOPIC, 2)), _layout_after(split)
    return {
        "Layout": first,
        "Layout after a split": later,
        "Layout of a classic topic": _layout_after(lambda sim: sim.create_classic(TOPIC, 3)),
        "Layout of a migrated topic": _layout_after(migrate),
        "LayoutChange": later.changes_since(first),
        "Segment": later.active[-1],
        "Segment that is sealed": later.segments[0],
    }


def _layout_after(prepare):
    layouts = []

    async def scenario(sim):
        # Before the mock clock moves, so that every release sees the same times of creation.
        prepare(sim)
        async with dagwatch.open_client(sim.url) as client, client.open_watch(TOPIC) as watch:
            layouts.append(watch.layout)

    broker_sim.simulate(scenario)
    return layouts[0]


def describe_value(value):
    """What a caller can see of a value, as plain data: every public attribute, at any depth."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes | datetime):
        return repr(value)
    if isinstance(value, Random):
        return {"next": copy.copy(value).random()}
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {"length": len(value)} | {str(key): describe_value(item) for key, item in items}
    names = sorted({*public_members(type(value)), *getattr(value, "__dict__", ())})
    attributes = {name: getattr(value, name) for name in names if not name.startswith("_")}
    facts = {name: describe_value(each) for name, each in attributes.items() if not callable(each)}
    return {"kind": type(value).__name__} | facts | _describe_behaviour(value)


def _describe_behaviour(value):
    if isinstance(value, dagwatch.DagwatchError | dagwatch.MessageId):
        return {"str()": str(value)}
    if isinstance(value, dagwatch.Layout):
        return {"segment_for()": {key: value.segment_for(key).id for key in KEYS}}
    if isinstance(value, dagwatch.Checkpoint):
        return {"to_java()": value.to_java().hex()}
    return {}
