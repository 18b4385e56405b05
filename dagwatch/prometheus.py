"""A client's statistics for Prometheus. It needs the extra `dagwatch[prometheus]`."""

from collections.abc import Iterator

from ._metering import METRICS, AnyClient, Labels, Meter, Metric

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
except ModuleNotFoundError as error:
    error.add_note("install it with the extra dagwatch[prometheus]")
    raise

__all__ = ["Collector"]

_Family = CounterMetricFamily | GaugeMetricFamily


class Collector(registry.Collector):
    """Pass it to `REGISTRY.register`. It reads at each scrape, and costs nothing per message."""

    def __init__(self, client: AnyClient, *more_clients: AnyClient) -> None:
        self._meter = Meter()
        for each in (client, *more_clients):
            self._meter.add(each)

    def describe(self) -> Iterator[_Family]:
        return map(_family, METRICS)

    def collect(self) -> Iterator[_Family]:
        for metric, values in self._meter.read().items():
            family = _family(metric)
            for labels, value in values.items():
                family.add_metric(labels, value)
            yield family


def _family(metric: Metric) -> _Family:
    kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
    return kind(f"dagwatch_{metric.name}", metric.meaning, labels=Labels._fields, unit=metric.unit)
