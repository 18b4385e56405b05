"""Fetches a topic's statistics together with the totals that its rates are worked out from.

A classic topic counts the messages and bytes that come in. A scalable topic has no counters, and
its own rates are those of the last full minute, so they read 0 at first and then trail behind. The
size of a segment's storage stands in for a counter, and only the segment's own document has it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from .._model.errors import TopicNotFoundError, first_error
from .._model.names import TopicName
from .client import Admin
from .requests import SCALABLE, read_json
from .stats import (
    TopicStats,
    decode_classic_stats,
    decode_cursors,
    partitions_in,
    require_count,
    segments_to_ask,
)

_PARALLEL_REQUESTS = 8


@dataclass(frozen=True, slots=True)
class Reading:
    """One segment's totals at a time on trio's clock. A total is None if it is not known."""

    time: float
    bytes_in: int | None = None
    messages_in: int | None = None
    # The broker's average over its last full minute, or 0.
    message_bytes: float = 0


@dataclass(frozen=True, slots=True)
class Sample:
    """A topic's statistics, and a reading for each of its segments."""

    stats: TopicStats
    readings: Mapping[int, Reading]
    # When the topic's own document came, which lists the segments.
    time: float


async def take_sample(admin: Admin, topic: TopicName, *, classic: bool, exact: bool) -> Sample:
    """Sample a topic of that kind. With `exact`, sealed segments' cursors are no estimates either.

    Raises:
        TopicNotFoundError: There is no topic of that kind.
    """
    if classic:
        if (response := await admin._classic_stats(topic)) is None:
            raise TopicNotFoundError(f"there is no {topic.classic}")
        return read_json(response, partial(_decode_classic, topic, trio.current_time()))

    stats, time = await admin._stats(topic), trio.current_time()
    readings = dict.fromkeys(stats.segments, Reading(time))
    todo = {n for n, segment in stats.segments.items() if segment.served and not segment.sealed}
    if exact:
        todo.update(*(segments_to_ask(stats, each) for each in stats.subscriptions.values()))

    async def work() -> None:
        nonlocal stats
        while todo:
            n = todo.pop()
            response = await admin._request("GET", f"{SCALABLE}/{topic.path}/segments/{n}/stats")
            # If it was pruned or moved meanwhile, the topic's coarser figures have to do.
            if response.status == 200:
                stats = stats.with_cursors(n, read_json(response, partial(decode_cursors, n)))
                readings[n] = read_json(response, partial(_read_segment, trio.current_time()))

    try:
        async with trio.open_nursery() as nursery:
            for _ in range(_PARALLEL_REQUESTS):
                nursery.start_soon(work)
    except BaseExceptionGroup as group:
        raise first_error(group.subgroup(KeyboardInterrupt) or group) from None
    return Sample(stats, readings, time)


def _read_segment(time: float, document: Any) -> Reading:
    size = document.get("averageMsgSize", 0)
    stored = _total(document, "storageSize")
    return Reading(time, stored, message_bytes=size if 1 <= size < 2**63 else 0)


def _decode_classic(topic: TopicName, time: float, document: Any) -> Sample:
    stats = decode_classic_stats(topic, document)
    readings = dict.fromkeys(stats.segments, Reading(time)) | {
        n: Reading(time, _total(about, "bytesInCounter"), _total(about, "msgInCounter"))
        for n, about in partitions_in(document).items()
    }
    return Sample(stats, readings, time)


def _total(document: Any, key: str) -> int | None:
    return require_count(document[key]) if key in document else None
