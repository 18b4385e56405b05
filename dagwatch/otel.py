"""OpenTelemetry metrics and trace context. It needs the extra `dagwatch[otel]`."""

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
# A provider ignores the callbacks of a second instrument of the same name, so its clients share.
_sources: WeakKeyDictionary[object, Meter] = WeakKeyDictionary()


def observe(client: AnyClient, *, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Report a client's statistics at each export, which costs nothing per message."""
    provider = meter_provider or metrics.get_meter_provider()
    # What a stand-in for the global provider was given goes to the real one, once that is set.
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
    """These properties and the current trace context, to be sent with a message."""
    carrier = dict(properties or {})
    propagate.inject(carrier)
    return carrier


def consumer_span(
    message: Message, *, tracer_provider: trace.TracerProvider | None = None
) -> AbstractContextManager[trace.Span]:
    """A span for handling the message, as a child of the one that was current at `inject`."""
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
