"""The JSON in which the admin service reports on a topic's segments and subscriptions."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from .._model.cluster import Topic
from .._model.consumer import Consumer
from .._model.cursor import Cursor
from .._model.group import Group
from .._model.lineage import Segment
from .._model.log import Log
from .documents import state_name
from .site import Site

# The simulator measures no rates.
_RATES_OUT = {"msgRateOut": 0.0, "byteRateOut": 0.0}


def stats_document(site: Site, topic: Topic) -> dict[str, Any]:
    logs = site.cluster.logs_of(topic.lineage.path)
    for log in logs.values():
        if log.owner is None:  # asking for a segment's figures loads it
            log.owner = site.cluster.choose_broker()
    # Readers are listed too, as long as they are attached.
    names = {name for log in logs.values() for name in log.cursors}.union(
        topic.registered, topic.groups
    )
    segments = {str(n): _segment(site, topic.lineage.segments[n], log) for n, log in logs.items()}
    return {
        "controllerBroker": _web_address(site, topic.controller),
        "layout": {"epoch": topic.lineage.epoch, "segments": segments},
        "subscriptions": {name: _subscription(topic, name, logs) for name in sorted(names)},
    }


def _segment(site: Site, segment: Segment, log: Log) -> dict[str, Any]:
    left_out_if_empty = {
        "parentIds": segment.parents,
        "childIds": segment.children,
        "sealedAt": segment.sealed_ms and _instant(segment.sealed_ms),
    }
    return {
        "name": segment.name,
        "state": state_name(segment),
        "createdAt": _instant(segment.created_ms),
        "terminated": log.sealed,
        "entryBuckets": segment.buckets,
        "ownerBroker": _web_address(site, log.owner),
    } | {key: value for key, value in left_out_if_empty.items() if value}


def _subscription(topic: Topic, name: str, logs: dict[int, Log]) -> dict[str, Any]:
    group = topic.groups.get(name)
    cursors = {n: log.cursors[name] for n, log in logs.items() if name in log.cursors}
    blocked = group.blocked_segments() if group else set()
    segments = {str(n): _cursor(cursor, n in blocked) for n, cursor in cursors.items()}
    return {
        "type": topic.registered.get(name, "STREAM" if group else "QUEUE"),
        **{
            key: sum(about[key] for about in segments.values())
            for key in ("msgBacklog", "backlogSize", "unackedMessages")
        },
        **_RATES_OUT,
        "msgRateRedeliver": 0.0,
        "messageAckRate": 0.0,
        "uncoveredSegmentIds": [n for n in logs if n not in cursors],
        "segments": segments,
        "consumers": _consumers(group, cursors),
    }


def _cursor(cursor: Cursor, blocked: bool) -> dict[str, Any]:
    progress = cursor.progress
    return {
        "msgBacklog": progress.open_entries,
        "backlogSize": sum(len(entry.data) for entry in progress.entries[progress.first_open :]),
        "unackedMessages": sum(consumer.unacknowledged for consumer in cursor.consumers),
        **_RATES_OUT,
        "blocked": blocked,
        "drainingBuckets": cursor.moving_buckets,
        "consumerCount": len(cursor.consumers),
    }


def _consumers(group: Group | None, cursors: dict[int, Cursor]) -> list[dict[str, Any]]:
    """Members and the consumers on segments, of which `x-seg-3` on segment 3 counts as `x`."""
    segment_ids: dict[str, list[int]] = {}
    attached: dict[str, list[Consumer]] = {}
    for name, assignment in (group.assignments() if group else {}).items():
        segment_ids[name] = [segment.segment_id for segment in assignment.segments]
    for n, cursor in cursors.items():
        for consumer in cursor.consumers:
            name = consumer.name.removesuffix(f"-seg-{n}") or consumer.name
            segment_ids.setdefault(name, []).append(n)
            attached.setdefault(name, []).append(consumer)
    present = {name for name, member in group.members.items() if member.client} if group else set()
    return [
        _consumer(name, name in present, ids, attached.get(name, ()))
        for name, ids in segment_ids.items()
    ]


def _consumer(
    name: str, has_session: bool, segment_ids: list[int], attached: Sequence[Consumer]
) -> dict[str, Any]:
    return {
        "consumerName": name,
        "connected": has_session or bool(attached),
        "segmentIds": list(dict.fromkeys(segment_ids)),
        **_RATES_OUT,
        "unackedMessages": sum(consumer.unacknowledged for consumer in attached),
        "availablePermits": sum(consumer.permits for consumer in attached),
    }


def _instant(epoch_ms: int) -> str:
    moment = datetime.fromtimestamp(epoch_ms / 1000, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _web_address(site: Site, broker: int | None) -> str | None:
    return None if broker is None else site.urls[broker]["http"].removeprefix("http://")
