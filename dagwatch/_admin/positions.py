"""Where a subscription stands in each segment by the admin service's figures, to check a seek.

Those figures name no position. They have the backlog in entries, an estimate of it in bytes, and
the bytes stored. A seek has failed in a segment if they show one of these afterwards:

    to any place   a consumer is still attached, although a seek closes them all
    to latest      there is a backlog, and it cannot be of messages that were sent meanwhile
    to earliest    the backlog is less than what is stored, and no consumer can have lessened it

A time is "earliest" for a segment that was created after it. In any other segment it can leave any
backlog, so only the first of these can refute it.
"""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeAlias

from .._model.names import TopicName
from .._model.times import time_to_ms
from .client import Admin
from .requests import SCALABLE, read_json
from .stats import Cursor, TopicStats, decode_cursors, partitions_in

Target: TypeAlias = Literal["earliest", "latest"] | datetime


@dataclass(frozen=True, slots=True)
class Position:
    """A subscription's figures in one segment. Without a `cursor`, a seek moves nothing there."""

    stored_bytes: int
    cursor: Cursor | None = None
    backlog_bytes: int = 0

    @property
    def backlog(self) -> int | None:
        return None if self.cursor is None else self.cursor.backlog

    @property
    def attachments(self) -> set[tuple[str, datetime | None]]:
        attached = self.cursor.attached if self.cursor else ()
        return {(consumer.name, consumer.connected_since) for consumer in attached}


async def read_positions(admin: Admin, stats: TopicStats, subscription: str) -> dict[int, Position]:
    """Fetch the position in each of those segments that a broker serves just now."""
    topic = TopicName.parse(stats.topic)

    def decode(segment_id: int, document: Any) -> Position:
        cursor = decode_cursors(segment_id, document).get(subscription)
        size = document["subscriptions"][subscription]["backlogSize"] if cursor else 0
        return Position(int(document["storageSize"]), cursor, int(size))

    def decode_partitions(document: Any) -> dict[int, Position]:
        return {n: decode(n, about) for n, about in partitions_in(document).items()}

    if stats.classic:
        response = await admin._classic_stats(topic)
        return read_json(response, decode_partitions) if response else {}
    positions = {}
    for n in stats.segments:
        response = await admin._request("GET", f"{SCALABLE}/{topic.path}/segments/{n}/stats")
        if response.status == 200:
            positions[n] = read_json(response, partial(decode, n))
    return positions


async def targets_by_segment(admin: Admin, stats: TopicStats, to: Target) -> dict[int, Target]:
    """What a seek comes to in each segment, which for a time may be its beginning."""
    targets = dict.fromkeys(stats.segments, to)
    if isinstance(to, str):
        return targets
    time_ms = time_to_ms("to", to)
    if not stats.classic:
        for n, segment in (await admin.layout(stats.topic)).segments.items():
            if (segment._created_ms or 0) > time_ms:
                targets[n] = "earliest"
    return targets


def why_not_moved(to: Target, before: Position, after: Position) -> str | None:
    """What shows that a seek has not taken effect in a segment, if anything does."""
    if not after.stored_bytes:
        return None
    if after.cursor is None or before.cursor is None:
        return None if to == "earliest" else "it had no cursor"
    if to == "latest":
        has_advanced = _passed_bytes(after) > _passed_bytes(before) or not before.backlog
        is_new = after.stored_bytes != before.stored_bytes and has_advanced
        return "it still has a backlog" if after.backlog and not is_new else None
    # A segment that was sealed before the time is only cleared, which closes nobody.
    if before.attachments & after.attachments and (after.backlog or to == "earliest"):
        return "its consumers were not closed"
    is_read = before.attachments or after.attachments
    if to == "earliest" and _passed_bytes(after) > 0 and not is_read:
        return "its backlog does not reach its beginning"
    return None


def _passed_bytes(position: Position) -> int:
    return position.stored_bytes - position.backlog_bytes
