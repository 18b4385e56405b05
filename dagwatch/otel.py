"""OpenTelemetry metrics and traces. It needs the extra `dagwatch[otel]`.

`observe` exports a client's statistics. `inject` and `consumer_span` carry a trace from a producer
to a consumer in a message's properties. dagwatch makes no span by itself.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from weakref import WeakKeyDictionary

from ._metering import METRICS, AnyClient, Meter, Metric
from ._model.message import Message
from ._model.version import __version__

try:
    from opentelemetry import context, metrics, propagate, trace
except ModuleNotFoundError as error:
    error.add_note("install it with the extra dagwatch[otel]")
    raise

__all__ = ["consumer_span", "inject", "observe"]

_UNITS = {"": "", "bytes": "By", "seconds": "s"}
# A provider ignores the callbacks of a second instrument of the same name. So all the clients of
# one provider share one meter, which is kept here.
_sources: WeakKeyDictionary[object, Meter] = WeakKeyDictionary()


def observe(client: AnyClient, *, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Export the statistics of a client, and of all that it opens, as OpenTelemetry metrics.

    They are read at each export, so they cost nothing per message. Their names begin with
    `dagwatch.`, and their attributes are `source`, `topic` and `subscription`. Call it once for
    each client.

    Args:
        client: An open client, from `dagwatch`, `dagwatch.aio` or `dagwatch.blocking`.
        meter_provider: Where to create the instruments. By default, the global provider.

    Raises:
        TypeError: `client` is not a client.
    """
    provider = meter_provider or metrics.get_meter_provider()
    # Until the global provider is set, a proxy stands in for it and later hands its instruments
    # over. Both must find the same meter, so it is also kept under the `metrics` module.
    is_global = provider is metrics.get_meter_provider()
    keys: list[object] = [provider, metrics] if is_global else [provider]
    known = [_sources[key] for key in keys if key in _sources]
    source = known[0] if known else Meter()
    source.add(client)
    _sources.update(dict.fromkeys(keys, source))
    if known:
        return
    meter = provider.get_meter("dagwatch", __version__)

    def read(metric: Metric, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for labels, value in source.read()[metric].items():
            yield metrics.Observation(value, labels._asdict())

    for metric in METRICS:
        name, unit = f"dagwatch.{metric.name}", _UNITS[metric.unit]
        if metric.is_counter:
            meter.create_observable_counter(name, [partial(read, metric)], unit, metric.meaning)
        else:
            meter.create_observable_gauge(name, [partial(read, metric)], unit, metric.meaning)


def inject(properties: Mapping[str, str] | None = None) -> dict[str, str]:
    """Add the current trace context to a message's properties, using the global propagator.

    Args:
        properties: The message's other properties. They are not changed.

    Returns:
        A new dict, to be sent as `properties`.

    Example:
        await producer.send(b"paid", properties=dagwatch.otel.inject({"shop": "north"}))
    """
    carrier = dict(properties or {})
    propagate.inject(carrier)
    return carrier


def consumer_span(
    message: Message, *, tracer_provider: trace.TracerProvider | None = None
) -> AbstractContextManager[trace.Span]:
    """Make a span for handling a message, as a child of the one that was current at `inject`.

    If the message carries no trace context, the parent is the current span, if there is one.

    Args:
        message: A received message.
        tracer_provider: Where to create the span. By default, the global provider.

    Returns:
        A context manager. The span is current inside it, and ends with it.

    Example:
        with dagwatch.otel.consumer_span(message):
            await handle(message)
    """
    tracer = trace.get_tracer("dagwatch", __version__, tracer_provider)
    return tracer.start_as_current_span(
        f"process {message.topic}",
        propagate.extract(message.properties, context.get_current()),
        trace.SpanKind.CONSUMER,
        {
            "messaging.system": "pulsar",
            "messaging.operation.type": "process",
            "messaging.destination.name": message.topic,
            "messaging.message.id": str(message.id),
        },
    )
