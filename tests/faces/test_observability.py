"""Prometheus and OpenTelemetry, through their own libraries."""

import gc
import subprocess
import sys
import weakref

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client import CollectorRegistry, generate_latest

import dagwatch
from dagwatch import otel, prometheus
from tests.support.faces import eventually, until

TOPIC = "topic://public/default/orders"
PRODUCER = {"source": "producer", "topic": TOPIC, "subscription": ""}
CONSUMER = {"source": "consumer", "topic": TOPIC, "subscription": "work"}


def unwrapped(client):
    return getattr(client, "_target", client)


def registry_of(client):
    registry = CollectorRegistry()
    registry.register(prometheus.Collector(unwrapped(client)))
    return registry


def test_prometheus_follows_sends_receives_and_an_outage(client, sim):
    sample = registry_of(client).get_sample_value
    with client.open_producer("orders") as producer:
        with client.open_queue_consumer("orders", "work") as consumer:
            producer.send(b"12345")
            message = consumer.receive()
            assert sample("dagwatch_sent_messages_total", PRODUCER) == 1
            assert sample("dagwatch_received_bytes_total", CONSUMER) == 5
            assert sample("dagwatch_unacked_messages", CONSUMER) == 1
            published = sample("dagwatch_last_publish_time_seconds", CONSUMER)
            assert published == message.publish_time.timestamp()
        with sim.outage():
            eventually(lambda: sample("dagwatch_connected", PRODUCER) == 0)
        eventually(lambda: sample("dagwatch_connected", PRODUCER) == 1)
        assert sample("dagwatch_reconnects_total", PRODUCER) == 1
        assert sample("dagwatch_failed", PRODUCER) == 0


def test_objects_with_the_same_labels_are_summed_and_counters_outlive_them(client):
    sample = registry_of(client).get_sample_value
    with client.open_producer("orders") as one, client.open_producer("orders") as other:
        one.send(b"")
        other.send(b"")
        assert sample("dagwatch_sent_messages_total", PRODUCER) == 2
        assert sample("dagwatch_connected", PRODUCER) == 1
    client.close()
    assert sample("dagwatch_sent_messages_total", PRODUCER) == 2
    assert sample("dagwatch_connected", PRODUCER) is None


async def test_a_trio_client_is_scraped_from_its_own_loop_or_another_thread(sim):
    async with dagwatch.open_client(sim.url) as client, client.open_producer("orders") as producer:
        await producer.send(b"")
        registry = registry_of(client)
        text = generate_latest(registry)
        assert await trio.to_thread.run_sync(generate_latest, registry) == text
    assert (
        f'dagwatch_sent_messages_total{{source="producer",subscription="",topic="{TOPIC}"}} 1.0'
        in (text.decode())
    )


def test_opentelemetry_reports_the_same_statistics(client):
    provider = MeterProvider([reader := InMemoryMetricReader()])
    otel.observe(unwrapped(client), meter_provider=provider)
    with client.open_producer("orders") as producer:
        producer.send(b"")
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    provider.shutdown()
    metrics = {metric.name: metric for metric in scope.metrics}
    sent = metrics["dagwatch.sent_messages"].data
    assert [(dict(point.attributes), point.value) for point in sent.data_points] == [(PRODUCER, 1)]
    assert (sent.is_monotonic, metrics["dagwatch.pending"].unit) == (True, "By")


def test_every_client_that_is_observed_is_reported(face, sim):
    provider = MeterProvider([reader := InMemoryMetricReader()])
    for _ in range(2):
        with face.open_client(sim.url) as client, client.open_producer("orders") as producer:
            otel.observe(unwrapped(client), meter_provider=provider)
            producer.send(b"")
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    provider.shutdown()
    (sent,) = [each.data for each in scope.metrics if each.name == "dagwatch.sent_messages"]
    assert [point.value for point in sent.data_points] == [2]


def test_one_collector_reports_several_clients(face, sim):
    registry = CollectorRegistry()
    with face.open_client(sim.url) as one, face.open_client(sim.url) as other:
        registry.register(prometheus.Collector(unwrapped(one), unwrapped(other)))
        for client in (one, other):
            with client.open_producer("orders") as producer:
                producer.send(b"")
    assert registry.get_sample_value("dagwatch_sent_messages_total", PRODUCER) == 2


def test_a_trace_goes_from_the_producer_to_the_consumer(client):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with client.open_producer("orders") as producer:
        with provider.get_tracer("shop").start_as_current_span("checkout") as checkout:
            producer.send(b"traced", properties=otel.inject({"mine": "kept"}))
        producer.send(b"garbled", properties={"traceparent": "nonsense"})
    with client.open_queue_consumer("orders", "work") as consumer:
        with pytest.raises(KeyError):
            with otel.consumer_span(message := consumer.receive(), tracer_provider=provider):
                raise KeyError
        with otel.consumer_span(consumer.receive(), tracer_provider=provider):
            pass
    _, traced, garbled = exporter.get_finished_spans()
    assert message.properties["mine"] == "kept"
    assert traced.parent.span_id == checkout.get_span_context().span_id
    assert traced.context.trace_id == checkout.get_span_context().trace_id
    assert (traced.kind, traced.status.status_code) == (SpanKind.CONSUMER, StatusCode.ERROR)
    assert traced.attributes["messaging.message.id"] == str(message.id)
    assert garbled.parent is None


def test_something_that_is_no_client_is_refused():
    with pytest.raises(TypeError, match="open client"):
        prometheus.Collector("pulsar://localhost")


@pytest.mark.parametrize(
    ("module", "library"), [("prometheus", "prometheus_client"), ("otel", "opentelemetry")]
)
def test_a_missing_library_names_its_extra(module, library):
    code = f"import sys; sys.modules['{library}'] = None; import dagwatch; dagwatch.{module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"dagwatch[{module}]" in done.stderr


def test_a_counter_does_not_fall_when_messages_are_put_back(face, client, sim):
    def has_all():
        return sample("dagwatch_received_messages_total", CONSUMER) == 50

    def handle_on_a_thread(message):
        eventually(has_all)
        consumer.stop()

    async def handle_in_a_task(message):
        await until(has_all)
        consumer.stop()

    handle = handle_on_a_thread if face is dagwatch.blocking else handle_in_a_task
    sample = registry_of(client).get_sample_value
    sim.append("orders", 0, [b""] * 50, keys=["k"] * 50)
    with client.open_stream_consumer("orders", "work") as consumer:
        consumer.process(handle, concurrency=2)
        assert consumer.statistics().received == 1
        assert sample("dagwatch_received_messages_total", CONSUMER) == 50


def test_a_closed_client_is_let_go(sim):
    with dagwatch.blocking.open_client(sim.url) as client:
        registry, core = registry_of(client), weakref.ref(client._core)
        client.open_producer("orders").send(b"")
    del client
    generate_latest(registry)
    gc.collect()
    assert (core(), registry.get_sample_value("dagwatch_sent_messages_total", PRODUCER)) == (
        None,
        1,
    )


def test_clients_observed_before_and_after_the_global_provider_is_set_are_both_reported(sim):
    code = f"""if True:
        import dagwatch
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export

        early, late = (dagwatch.blocking.open_client("{sim.url}") for _ in range(2))
        dagwatch.otel.observe(early)
        metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        dagwatch.otel.observe(late)
        early.open_watch("early", create=True), late.open_watch("late", create=True)
        print(reader.get_metrics_data().to_json())
    """
    report = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert ("default/early" in report, "default/late" in report) == (True, True)
