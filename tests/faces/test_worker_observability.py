"""The metrics and the spans of a worker."""

import asyncio
import copy
import threading

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import broker_sim
import dagwatch
from dagwatch import aio, otel
from dagwatch.testing import make_message
from tests.faces.test_observability import CONSUMER, TOPIC, registry_of, unwrapped
from tests.support.faces import eventually, on_asyncio
from tests.support.waiting import take, until

REFUNDS = CONSUMER | {"topic": "topic://public/default/refunds"}


def exported(reader):
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {metric.name: metric.data.data_points for metric in scope.metrics}


def point_of(points, labels):
    (point,) = (each for each in points if dict(each.attributes) == labels)
    return point


def test_both_libraries_count_the_handlers_of_each_topic(client, sim, monkeypatch):
    def handle(message):
        if message.value == b"poison":
            raise ValueError
        if message.value == b"last":
            assert sample("dagwatch_handlers_running", REFUNDS) == 1
            assert sample("dagwatch_handlers_running", CONSUMER) == 0
            eventually(lambda: sample("dagwatch_dead_letters_total", CONSUMER) == 1)
            consumer.stop()
        elif message.value == b"good":
            sim.append("refunds", 0, [b"last"])

    def record(self, *arguments, true_record=otel._Instruments.record_attempt):
        threads.append(threading.current_thread())
        true_record(self, *arguments)

    threads = []
    monkeypatch.setattr(otel._Instruments, "record_attempt", record)
    sample = registry_of(client).get_sample_value
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    for _ in range(2):  # which must not count anything twice
        otel.observe(unwrapped(client), meter_provider=provider)
    sim.create("refunds")
    sim.append("orders", 0, [b"poison", b"good"])
    dead = dagwatch.DeadLetter("dead")
    with client.open_stream_consumer(["orders", "refunds"], "work", dead_letter=dead) as consumer:
        consumer.process(handle)
        io_thread = consumer._portal.call(threading.current_thread)
    points = exported(reader)
    counters = {"handled": (1, 1), "handler_failures": (1, 0), "dead_letters": (1, 0)}
    for name, expected in (counters | {"evictions": (0, 0), "dropped_events": (0, 0)}).items():
        for labels, value in zip((CONSUMER, REFUNDS), expected, strict=True):
            assert sample(f"dagwatch_{name}_total", labels) == value
            assert point_of(points[f"dagwatch.{name}"], labels).value == value
    histogram = point_of(points["dagwatch.handler_duration"], CONSUMER)
    assert histogram.count == sample("dagwatch_handler_duration_seconds_count", CONSUMER) == 2
    assert histogram.sum == pytest.approx(sample("dagwatch_handler_duration_seconds_sum", CONSUMER))
    assert (len(threads), io_thread in threads) == (3, False)


def test_the_buckets_add_up_and_a_stall_shows():
    async def scenario(sim):
        async def handle(message):
            await trio.sleep(float(message.value))
            if message.value == b"100":
                assert sample("dagwatch_stalled_for_seconds", CONSUMER) >= 100
                consumer.stop()

        sim.create("orders")
        sim.append("orders", 0, [b"0.2", b"0.2", b"4", b"100"])
        async with dagwatch.open_client(sim.url) as client:
            sample = registry_of(client).get_sample_value
            async with client.open_stream_consumer("orders", "work") as consumer:
                await consumer.process(handle)
            bucket = "dagwatch_handler_duration_seconds_bucket"
            bounds = ["0.1", "0.25", "5.0", "60.0", "300.0", "+Inf"]
            assert [sample(bucket, CONSUMER | {"le": le}) for le in bounds] == [0, 2, 3, 3, 4, 4]
            assert sample("dagwatch_stalled_for_seconds", CONSUMER) is None

    broker_sim.simulate(scenario)


def test_the_series_of_a_topic_end_when_it_leaves_and_begin_anew_when_it_returns():
    async def scenario(sim):
        def topics():
            samples = [each for family in registry.collect() for each in family.samples]
            return {each.labels["topic"] for each in samples} - {"", "public/default"}

        async def come(name, count):
            sim.create(name)
            sim.append(name, 0, [b""] * count)
            await take(consumer, count)

        async def go(name):
            sim.delete(name)
            await until(lambda: not consumer._topics)

        namespace, received = (
            dagwatch.Namespace("public/default"),
            "dagwatch_received_messages_total",
        )
        async with dagwatch.open_client(sim.url) as client:
            registry = registry_of(client)
            async with client.open_queue_consumer(namespace, "work") as consumer:
                await come("orders", 5)
                assert registry.get_sample_value(received, CONSUMER) == 5
                await go("orders")
                await come("orders", 1)
                assert registry.get_sample_value(received, CONSUMER) == 1
                await go("orders")
                await come("refunds", 1)
                assert topics() == {REFUNDS["topic"]}
            assert registry.get_sample_value(received, REFUNDS) == 1
            sim.delete("refunds")
            async with client.open_queue_consumer(namespace, "work") as consumer:
                await come("orders", 1)
            assert topics() == {TOPIC}

    broker_sim.simulate(scenario)


def test_opentelemetrys_histogram_has_a_limit_of_series(client, monkeypatch):
    monkeypatch.setattr(otel, "_MAX_HISTOGRAM_SERIES", 3)
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    otel.observe(unwrapped(client), meter_provider=provider)
    (record,) = client._core._pool.on_attempt
    for topic in "abcdefa":
        record(topic, "work", 1)
    points = exported(reader)["dagwatch.handler_duration"]
    counts = {each.attributes["topic"]: each.count for each in points}
    assert counts == {"a": 2, "b": 1, "c": 1, "": 3}


# Spans.


class Spans:
    def __init__(self):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self._exporter = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def around(self, message):
        return otel.consumer_span(message, tracer_provider=self.provider)

    def of(self, message):
        with self.around(message):
            pass
        return self.finished[-1]

    @property
    def finished(self):
        return self._exporter.get_finished_spans()

    @property
    def outcomes(self):
        return [
            (each.status.status_code, each.attributes.get("error.type")) for each in self.finished
        ]


@pytest.fixture
def spans():
    return Spans()


def test_a_span_has_what_is_known_of_each_kind_of_message(client, sim, spans):
    sim.append("orders", 0, [b""])
    with (
        client.open_queue_consumer("orders", "work", name="worker-1") as consumer,
        client.open_checkpoint_consumer("orders") as reader,
    ):
        message = consumer.receive()
        common = {
            "messaging.system": "pulsar",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": TOPIC,
            "messaging.destination.partition.id": "0",
            "messaging.message.id": str(message.id),
        }
        server = {"server.address": "127.0.0.1", "server.port": int(sim.pulsar_url.split(":")[-1])}
        subscription = {
            "messaging.destination.subscription.name": "work",
            "messaging.client.id": "worker-1",
        }
        assert spans.of(message).name == f"process {TOPIC}"
        assert spans.of(copy.copy(message)).attributes == common | server | subscription
        assert spans.of(reader.receive()).attributes == common | server
    assert spans.of(message).attributes == common | subscription
    assert spans.of(copy.deepcopy(message)).attributes == common
    assert spans.of(make_message(b"", topic="orders")).attributes.keys() == common.keys()


def test_a_span_links_to_the_senders_and_to_the_one_that_was_current(spans):
    tracer = spans.provider.get_tracer("shop")
    with tracer.start_as_current_span("checkout") as checkout:
        message = make_message(b"", properties=otel.inject())
    with tracer.start_as_current_span("loop") as loop:
        traced, untraced = spans.of(message), spans.of(make_message(b""))
    expected = [checkout.get_span_context().span_id, loop.get_span_context().span_id]
    assert [link.context.span_id for link in traced.links] == expected
    assert [traced.parent.span_id, untraced.parent.span_id] == expected
    assert untraced.links == ()


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyError("k"), (StatusCode.ERROR, "KeyError")),
        (dagwatch.Reject("no"), (StatusCode.ERROR, "dagwatch.Reject")),
        (dagwatch.RetryLater(1), (StatusCode.UNSET, None)),
        (ExceptionGroup("", [dagwatch.RetryLater(1)]), (StatusCode.UNSET, None)),
        (
            ExceptionGroup("", [dagwatch.RetryLater(1), KeyError()]),
            (StatusCode.ERROR, "ExceptionGroup"),
        ),
        (asyncio.CancelledError(), (StatusCode.UNSET, None)),
    ],
)
def test_only_a_failure_is_an_error(spans, error, outcome):
    with pytest.raises(type(error)), spans.around(make_message(b"")):
        raise error
    assert spans.outcomes == [outcome]
    assert len(spans.finished[0].events) == (outcome[1] is not None)


def test_a_span_passes_on_an_exception_that_has_no_text(spans):
    class MuteError(Exception):
        def __str__(self):
            raise AttributeError

    with pytest.raises(MuteError), spans.around(make_message(b"")):
        raise MuteError
    assert spans.outcomes[0][0] is StatusCode.ERROR


def test_on_trio_handler_timeout_is_an_error_and_a_shutdown_is_none(spans):
    async def scenario(sim):
        async def hang(message):
            with spans.around(message):
                await trio.sleep_forever()

        sim.create("orders")
        sim.append("orders", 0, [b""])
        async with (
            dagwatch.open_client(sim.url) as client,
            client.open_stream_consumer("orders", "work") as consumer,
        ):
            with trio.move_on_after(15):
                await consumer.process(hang, attempts=None, handler_timeout=10)

    broker_sim.simulate(scenario)
    assert spans.outcomes == [(StatusCode.ERROR, "TimeoutError"), (StatusCode.UNSET, None)]


@on_asyncio
async def test_on_asyncio_handler_timeout_is_an_error(sim, spans):
    async def hang(message):
        with spans.around(message):
            await asyncio.Future()

    sim.append("orders", 0, [b""])
    async with (
        aio.open_client(sim.url) as client,
        client.open_stream_consumer("orders", "work") as consumer,
    ):
        with pytest.raises(TimeoutError):
            await consumer.process(hang, handler_timeout=0.01)
    assert spans.outcomes == [(StatusCode.ERROR, "TimeoutError")]


def test_something_that_is_no_message_is_refused():
    with pytest.raises(TypeError, match="must be a Message, not bytes"):
        otel.consumer_span(b"value")
