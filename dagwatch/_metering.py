"""A client's statistics as metrics, which `prometheus.py` and `otel.py` export.

Those libraries ask from a thread of their own. Each reading is therefore a call on the client's
loop, for which the asking thread waits.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from operator import add
from typing import NamedTuple, TypeAlias

import trio

from . import aio, blocking
from ._checkpoint.call import TopicCall
from ._client import Client
from ._consume.consumer import Consumer
from ._consume.handler_statistics import HANDLER_SECONDS_BOUNDS
from ._consume.namespace_topics import NamespaceTopics
from ._consume.subscription import Subscriber
from ._model.sources import Namespace
from ._model.statistics import Statistics
from ._session.lifecycle import Resource
from ._threads.future import Future

AnyClient: TypeAlias = Client | aio.Client | blocking.Client

_TIMEOUT_SECONDS = 5


class Metric(NamedTuple):
    """One field of the statistics as a metric. `combine` joins objects with the same labels."""

    name: str
    field: str  # of the statistics
    unit: str
    is_counter: bool
    meaning: str
    combine: Callable[[float, float], float] = add


def _counter(name: str, field: str, meaning: str, unit: str = "") -> Metric:
    return Metric(name, field, unit, True, meaning)


METRICS = (
    Metric("connected", "connected", "", False, "1 if every connection is up", min),
    Metric("failed", "error", "", False, "1 after a fatal error", max),
    _counter("reconnects", "reconnects", "Outages that have ended"),
    Metric("stalled_for", "stalled_for", "seconds", False, "The age of the oldest wait", max),
    _counter("dropped_events", "dropped_events", "Events that a slow on_event has missed"),
    _counter("sent_messages", "sent", "Messages that were stored"),
    _counter("failed_messages", "failed", "Sends that ended in an error"),
    _counter("possible_duplicates", "possible_duplicates", "Messages that may be stored twice"),
    _counter("deduplicated_messages", "deduplicated", "Sequence ids that were stored already"),
    Metric("pending", "pending_bytes", "bytes", False, "Sends without an outcome"),
    _counter("received_messages", "received", "Messages handed to the application"),
    _counter("received", "bytes_received", "Values handed to the application", "bytes"),
    _counter("read", "bytes_read", "Entries fetched from brokers", "bytes"),
    Metric("buffered", "buffered_bytes", "bytes", False, "Fetched and not yet handed out"),
    Metric("unacked_messages", "unacked", "", False, "Handed out and not acknowledged"),
    _counter("gaps", "gaps", "Places where messages are or may be lost"),
    _counter("corrupt_entries", "corrupt_entries", "Entries that could not be read"),
    _counter("storage_errors", "storage_errors", "Reads that the broker's storage failed"),
    Metric(
        "last_publish_time",
        "last_publish_time",
        "seconds",
        False,
        "When the last received message was published, in Unix time",
        max,
    ),
    _counter("handled", "handled", "Attempts in which a handler returned"),
    _counter("handler_failures", "handler_failures", "Attempts that raised or timed out"),
    Metric("handlers_running", "handlers_running", "", False, "Handlers that are running now"),
    _counter("dead_letters", "dead_letters", "Dead letters that were stored"),
    _counter("evictions", "evictions", "Times that max_poll_interval made a consumer let go"),
)

# The histogram of handler time. It is read as counters: its sum, and one for each bucket.
HANDLER_DURATION = _counter("handler_duration", "", "How long each attempt took", "seconds")
HANDLER_BUCKETS = {
    bound: _counter(f"handler_duration up to {bound}", "", "")
    for bound in (*HANDLER_SECONDS_BOUNDS, math.inf)
}

_STATISTICS_COUNTERS = [metric for metric in METRICS if metric.is_counter]
# These fall when messages are put back, and that one only when a topic is made anew.
_MAY_FALL = [metric for metric in METRICS if metric.field in ("received", "bytes_received")]
(_NEVER_FALLS,) = (metric for metric in METRICS if metric.field == "bytes_read")


class Labels(NamedTuple):
    """What tells the series of one metric apart."""

    source: str
    topic: str
    subscription: str


Readings: TypeAlias = dict[Metric, dict[Labels, float]]


class Meter:
    """Objects with the same labels are summed, and counters outlive the objects that they count.

    But topics may come and go in a namespace for ever, so the series of one that has left end.
    """

    def __init__(self) -> None:
        self._clients: list[_ClientMeter] = []

    def add(self, client: AnyClient) -> Client | None:
        """Begin to read a client. Returns its core, or None if it is being read already."""
        if not isinstance(client, AnyClient):
            raise TypeError(f"client must be an open client, not {type(client).__name__}")
        core = client if isinstance(client, Client) else client._core
        if any(meter.client is core for meter in self._clients):
            return None
        self._clients.append(_ClientMeter(core))
        return core

    def read(self) -> Readings:
        total = _no_readings()
        for meter in list(self._clients):
            for metric, values in meter.read().items():
                for labels, value in values.items():
                    _merge(total, metric, labels, value)
        return total


class _ClientMeter:
    """Reads one client, on that client's thread."""

    def __init__(self, client: Client) -> None:
        self.client: Client | None = client  # until it is closed
        self._token, self._process_id = client._token, os.getpid()
        self._of_closed, self._last = _no_readings(), _no_readings()
        # By namespace and subscription, the topics whose counters its closed consumers have left.
        self._kept_topics: dict[tuple[Namespace, str], set[str]] = {}
        client._on_object_closed.append(self._keep_counters)

    def read(self) -> Readings:
        if os.getpid() != self._process_id:  # the client stayed with the parent
            return _no_readings()
        if self.client is None:
            return self._last
        token = self._token
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
            return self._read_here()
        answer: Future[Readings] = Future()
        try:
            token.run_sync_soon(lambda: answer.finish(self._read_here()))
        except trio.RunFinishedError:
            return self._read_here()
        if not answer.wait(_TIMEOUT_SECONDS):
            raise TimeoutError(f"the client's loop was blocked for {_TIMEOUT_SECONDS} s")
        return answer.result()

    def _read_here(self) -> Readings:
        if (client := self.client) is None:
            return self._last
        for resource in client._objects:
            self._end_series_of_deleted_topics(resource)
        readings = {metric: dict(values) for metric, values in self._of_closed.items()}
        for resource in [
            client,
            *(each for each in client._objects if not isinstance(each, TopicCall)),
        ]:
            # What is closed on purpose must not look disconnected.
            is_closed = resource._status.is_closing and resource._status.error is None
            _add(readings, resource, _STATISTICS_COUNTERS if is_closed else METRICS)
        # Messages that are put back count as not received, and a fall would pass for a restart.
        for labels, value in readings[_NEVER_FALLS].items():
            if value >= self._last[_NEVER_FALLS].get(labels, math.inf):
                for metric in _MAY_FALL:
                    values = readings[metric]
                    values[labels] = max(values[labels], self._last[metric][labels])
        self._last = readings
        if client._status.is_closed and not client._objects:
            self.client = None
        return readings

    def _keep_counters(self, resource: Resource) -> None:
        if isinstance(resource, TopicCall):  # it is one call, and has no series
            return
        self._end_series_of_deleted_topics(resource, is_closed=True)
        _add(self._of_closed, resource, _STATISTICS_COUNTERS)

    def _end_series_of_deleted_topics(self, resource: Resource, *, is_closed: bool = False) -> None:
        """Drop the kept counters of the topics that this consumer's namespace no longer lists."""
        if not isinstance(resource, Subscriber):
            return
        topic_set = resource._topic_set
        if not (isinstance(topic_set, NamespaceTopics) and topic_set.has_first_names):
            return
        reader = topic_set.namespace, resource._options.subscription
        kept, listed = self._kept_topics.get(reader, set()), topic_set.listed_names
        for name in kept - listed:
            for values in self._of_closed.values():
                values.pop(_labels_of(resource, name), None)
        self._kept_topics[reader] = listed if is_closed else kept & listed


def _no_readings() -> Readings:
    return {metric: {} for metric in (*METRICS, HANDLER_DURATION, *HANDLER_BUCKETS.values())}


def _merge(readings: Readings, metric: Metric, labels: Labels, value: float) -> None:
    values = readings[metric]
    values[labels] = metric.combine(values[labels], value) if labels in values else value


def _labels_of(resource: Resource, topic: str) -> Labels:
    subscription = resource._options.subscription if isinstance(resource, Subscriber) else ""
    return Labels(resource._status.source, topic, subscription)


def _add(readings: Readings, resource: Resource, metrics: Iterable[Metric]) -> None:
    """Add these metrics and the histogram, for each of its topics."""
    by_topic: Mapping[str, Statistics]
    if isinstance(resource, Consumer):
        by_topic = resource._statistics_by_topic()
    else:
        by_topic = {resource._status.topic or "": resource.statistics()}
    for topic, statistics in by_topic.items():
        _add_statistics(readings, _labels_of(resource, topic), statistics, metrics)
    for each in resource._topics if isinstance(resource, Subscriber) else ():
        labels, handlers = _labels_of(resource, each.name), each.handlers
        _merge(readings, HANDLER_DURATION, labels, handlers.seconds)
        for bucket, count in zip(HANDLER_BUCKETS.values(), handlers.buckets, strict=True):
            _merge(readings, bucket, labels, count)


def _add_statistics(
    readings: Readings, labels: Labels, statistics: Statistics, metrics: Iterable[Metric]
) -> None:
    for metric in metrics:
        value = getattr(statistics, metric.field, None)
        if metric.field == "error":
            value = value is not None
        if value is not None:
            number = value.timestamp() if isinstance(value, datetime) else float(value)
            _merge(readings, metric, labels, number)
