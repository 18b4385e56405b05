"""A client's statistics for Prometheus. It needs the extra `dagwatch[prometheus]`."""

from collections.abc import Iterator
from itertools import accumulate

from ._metering import HANDLER_BUCKETS, HANDLER_DURATION, METRICS, AnyClient, Labels, Meter, Metric

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    error.add_note("install it with the extra dagwatch[prometheus]")
    raise

__all__ = ["Collector"]

_Family = CounterMetricFamily | GaugeMetricFamily


class Collector(registry.Collector):
    """Exports the statistics of clients, and of all that they open, as Prometheus metrics.

    They are read at each scrape, so they cost nothing per message. Their names begin with
    `dagwatch_`, and their labels are `source`, `topic` and `subscription`. Objects with the same
    labels are summed, and counters outlive the objects that they count. Each topic of a consumer
    has its own series, which end when the topic leaves a namespace.

    Args:
        client: An open client, from `dagwatch`, `dagwatch.aio` or `dagwatch.blocking`.
        more_clients: Any others. A registry takes only one collector of these metrics.

    Raises:
        TypeError: One of them is not a client.

    Example:
        prometheus_client.REGISTRY.register(dagwatch.prometheus.Collector(client))
    """

    def __init__(self, client: AnyClient, *more_clients: AnyClient) -> None:
        self._meter = Meter()
        for each in (client, *more_clients):
            self._meter.add(each)

    def describe(self) -> Iterator[_Family | HistogramMetricFamily]:
        """Yield each metric without samples. A registry calls this to learn their names."""
        yield from map(_family, METRICS)
        yield _histogram()

    def collect(self) -> Iterator[_Family | HistogramMetricFamily]:
        """Yield each metric with its present samples. A registry calls this at each scrape.

        It may be called from any thread.

        Raises:
            TimeoutError: A client's event loop is blocked, and did not answer within 5 seconds.
        """
        readings = self._meter.read()
        for metric in METRICS:
            family = _family(metric)
            for labels, value in readings[metric].items():
                family.add_metric(labels, value)
            yield family
        histogram, bounds = _histogram(), list(map(floatToGoString, HANDLER_BUCKETS))
        for labels, seconds in readings[HANDLER_DURATION].items():
            counts = accumulate(readings[bucket][labels] for bucket in HANDLER_BUCKETS.values())
            histogram.add_metric(labels, list(zip(bounds, counts, strict=True)), seconds)
        yield histogram


def _histogram() -> HistogramMetricFamily:
    name, _, unit, _, meaning, _ = HANDLER_DURATION
    return HistogramMetricFamily(f"dagwatch_{name}", meaning, labels=Labels._fields, unit=unit)


def _family(metric: Metric) -> _Family:
    kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
    return kind(f"dagwatch_{metric.name}", metric.meaning, labels=Labels._fields, unit=metric.unit)
