"""A client's statistics as metrics, for any thread and any library to read."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import datetime
from operator import add
from typing import NamedTuple, TypeAlias

import trio

from . import aio, blocking
from ._client import Client
from ._consume.subscriber import Subscriber
from ._link.resource import Resource

AnyClient: TypeAlias = Client | aio.Client | blocking.Client

_PATIENCE_SECONDS = 5


class Metric(NamedTuple):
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
    _counter("sent_messages", "sent", "Messages that were stored"),
    _counter("failed_messages", "failed", "Sends that ended in an error"),
    _counter("possible_duplicates", "possible_duplicates", "Messages that may be stored twice"),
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
)


class Labels(NamedTuple):
    source: str
    topic: str
    subscription: str


Readings: TypeAlias = dict[Metric, dict[Labels, float]]


class Meter:
    """Objects with the same labels are summed, and counters outlive the objects that they count."""

    def __init__(self, client: AnyClient) -> None:
        if not isinstance(client, AnyClient):
            raise TypeError(f"client must be an open client, not {type(client).__name__}")
        self._client = client if isinstance(client, Client) else client._core
        self._process_id = os.getpid()
        self._of_closed: Readings = {metric: {} for metric in METRICS}
        self._client._on_object_closed.append(self._keep_counters)

    def read(self) -> Readings:
        if os.getpid() != self._process_id:  # the client stayed with the parent
            return {metric: {} for metric in METRICS}
        token = self._client._token
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
            return self._read_here()
        answer: Future[Readings] = Future()
        try:
            token.run_sync_soon(lambda: answer.set_result(self._read_here()))
        except trio.RunFinishedError:
            return self._read_here()
        try:
            return answer.result(_PATIENCE_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"the client's loop was blocked for {_PATIENCE_SECONDS} s") from None

    def _read_here(self) -> Readings:
        readings = {metric: dict(values) for metric, values in self._of_closed.items()}
        for resource in [self._client, *self._client._objects]:
            _add(readings, resource, METRICS)
        return readings

    def _keep_counters(self, resource: Resource) -> None:
        _add(self._of_closed, resource, [metric for metric in METRICS if metric.is_counter])


def _add(readings: Readings, resource: Resource, metrics: Iterable[Metric]) -> None:
    health, statistics = resource._health, resource.statistics()
    subscription = resource._engine.options.subscription if isinstance(resource, Subscriber) else ""
    labels = Labels(health.source, health.topic or "", subscription)
    for metric in metrics:
        value = getattr(statistics, metric.field, None)
        if metric.field == "error":
            value = value is not None
        if value is not None:
            number = value.timestamp() if isinstance(value, datetime) else float(value)
            values = readings[metric]
            values[labels] = metric.combine(values[labels], number) if labels in values else number
