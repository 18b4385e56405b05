"""The extras and the faces in one pass, short enough to run on every set of versions."""

import asyncio

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry

import broker_sim.blocking
from dagwatch import aio, blocking, otel, prometheus


def test_a_send_is_counted_by_both_libraries_and_its_trace_reaches_the_consumer():
    async def receive(url):
        async with aio.open_client(url) as client, client.open_checkpoint_consumer("t") as reader:
            return await reader.receive()

    registry, reader, tracing = CollectorRegistry(), InMemoryMetricReader(), TracerProvider()
    with (
        broker_sim.blocking.open_simulator() as sim,
        blocking.open_client(sim.url) as client,
        client.open_producer("t", create=True, compression="zstd") as producer,
    ):
        registry.register(prometheus.Collector(client))
        otel.observe(client, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
        with tracing.get_tracer("test").start_as_current_span("send") as sending:
            producer.send(b"paid", properties=otel.inject())
        scraped = {family.name: family.samples for family in registry.collect()}
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        message = asyncio.run(receive(sim.pulsar_url))

    exported = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert sum(sample.value for sample in scraped["dagwatch_sent_messages"]) == 1
    assert sum(point.value for point in exported["dagwatch.sent_messages"]) == 1
    with otel.consumer_span(message, tracer_provider=tracing) as handling:
        assert handling.parent.span_id == sending.get_span_context().span_id
