"""The exported metrics of consumers that read several topics."""

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import broker_sim
import dagwatch
from dagwatch import Namespace, otel
from dagwatch._threads import callbacks
from tests.faces.test_observability import registry_of
from tests.support.faces import eventually
from tests.support.several_topics import short
from tests.support.waiting import take, until

ALL = Namespace("public/default")


def by_topic(registry, name):
    """The consumers' series of one metric. That of the whole namespace is called "default"."""
    samples = (each for family in registry.collect() for each in family.samples)
    return {
        short(each.labels["topic"]): each.value
        for each in samples
        if each.name == f"dagwatch_{name}" and each.labels["source"] == "consumer"
    }


def create_with(sim, name, count):
    sim.create(name)
    sim.append(name, 0, [b"12345"] * count)


def test_each_series_tells_of_its_own_topic():
    async def scenario(sim):
        create_with(sim, "stuck", 2)
        create_with(sim, "fine", 1)
        sim.create("refused")
        sim.set_policies("refused", subscription_types_enabled=["Failover"])
        async with dagwatch.open_client(sim.url) as client:
            registry = registry_of(client)
            provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
            otel.observe(client, meter_provider=provider)
            async with client.open_queue_consumer(ALL, "work") as consumer:
                messages = await take(consumer, 3, ack=False)
                consumer.ack_all([each for each in messages if short(each.topic) == "fine"])
                await trio.sleep(20)
                await until(lambda: by_topic(registry, "failed")["refused"])
                for name, expected in {
                    "received_messages_total": {"stuck": 2, "fine": 1},
                    "received_bytes_total": {"stuck": 10, "fine": 5},
                    "unacked_messages": {"stuck": 2},
                    "failed": {"refused": 1},
                    "connected": {"stuck": 1, "fine": 1, "default": 1},
                }.items():
                    zeros = dict.fromkeys(["stuck", "fine", "refused", "default"], 0)
                    assert by_topic(registry, name) == zeros | expected
                ages = by_topic(registry, "stalled_for_seconds")
                assert ages.pop("fine") == 0
                assert list(ages.values()) == pytest.approx([20] * 3, abs=1.5)
                (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
                (unacked,) = (each for each in scope.metrics if "unacked" in each.name)
                assert by_topic(registry, "unacked_messages") == {
                    short(each.attributes["topic"]): each.value for each in unacked.data.data_points
                }
                sim.cut()
                await until(lambda: by_topic(registry, "reconnects_total")["default"] == 1)

    broker_sim.simulate(scenario)


@pytest.mark.parametrize("topics", [["orders", "refunds"], ALL])
def test_dropped_events_are_counted_for_their_topics(sim, monkeypatch, topics):
    monkeypatch.setattr(callbacks, "_MAX_EVENT_BYTES", 0)
    sim.create("refunds")
    with (
        dagwatch.blocking.open_client(sim.url, on_event=print) as client,
        client.open_stream_consumer(topics, "work") as consumer,
    ):
        each = 2 if topics is ALL else 1  # Assigned, and TopicAdded
        eventually(lambda: consumer.statistics().dropped_events == 2 * each)
        dropped = by_topic(registry_of(client), "dropped_events_total")
        assert (dropped.pop("default", 0), dropped) == (0, {"orders": each, "refunds": each})


def test_the_counters_of_a_closed_consumer_end_with_their_topic_and_no_sooner():
    async def scenario(sim):
        def received():
            return by_topic(registry, "received_messages_total")

        create_with(sim, "orders", 3)
        create_with(sim, "refunds", 1)
        orders, refunds = (Namespace(ALL.name, pattern=each) for each in ("orders", "refunds"))
        async with dagwatch.open_client(sim.url) as client:
            registry = registry_of(client)
            for namespace, count in (orders, 3), (refunds, 1):
                async with client.open_queue_consumer(namespace, "work") as consumer:
                    await take(consumer, count)
            assert received() == {"orders": 3, "refunds": 1, "default": 0}
            with sim.outage(), pytest.raises(dagwatch.DagwatchError):
                async with client.open_queue_consumer(orders, "work"):
                    pass
            await until(lambda: client.statistics().connected)
            sim.append("orders", 0, [b""])
            async with client.open_queue_consumer(orders, "work") as consumer:
                await take(consumer, 1)
                assert received() == {"orders": 4, "refunds": 1, "default": 0}
                sim.delete("orders")
                await until(lambda: not consumer._topics)
                assert received() == {"refunds": 1, "default": 0}

    broker_sim.simulate(scenario)
