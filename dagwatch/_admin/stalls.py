"""Says what a subscription waits for on each segment, from the admin service's statistics alone.

A message has to get past a series of conditions, and the explanation is the first that fails:

1. A broker serves the segment.
2. On a stream, the segment's ancestors are drained, which means that they have no backlog.
3. On a stream, the controller has noticed that. It finds out by polling.
4. There is a backlog. Without one, nothing waits.
5. A consumer is connected, and has attached to the segment.
6. That consumer has permits, and is under the broker's limit on unacknowledged messages.
7. It has acknowledged what it was sent.

If all hold, the broker itself is holding messages back. A busy consumer gets the same explanation
as a stuck one, except that for a stuck one it adds how long ago its last ack was.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime

from .stats import (
    AttachedConsumer,
    ConsumerStats,
    Cursor,
    SubscriptionStats,
    SubscriptionType,
    TopicStats,
)

_MOST_LISTED = 3
# A shorter time without an ack is not worth a mention.
_SILENT_SECONDS = 10
_NO_CONSUMER = "no consumer is connected"
_DRAIN_POLL = "waits for the controller's next drain poll"


def explain_stalls(
    stats: TopicStats, subscription: SubscriptionStats, now: datetime | None = None
) -> dict[int, str | None]:
    """Return a sentence for each segment id, or None where nothing waits.

    Given the time, a sentence also says for how long a consumer has acknowledged nothing.
    """
    explainer = _Explainer(stats, subscription, now)
    return {segment_id: explainer.explain(segment_id) for segment_id in stats.segments}


def enumerate_briefly(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    """Join items as in "a, b, c and 7 more"."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def describe_duration(seconds: float) -> str:
    """Round down to the largest unit of which there are at least two, as in "90 s" or "3 min"."""
    for unit, length in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:,.0f} {unit}"
    return f"{max(int(seconds), 0)} s"  # the broker's clock can be ahead of ours


class _Explainer:
    """Goes through the conditions above for the segments of one subscription."""

    def __init__(
        self, stats: TopicStats, subscription: SubscriptionStats, now: datetime | None
    ) -> None:
        self._segments, self._subscription, self._now = stats.segments, subscription, now
        self._anyone_connected = any(consumer.connected for consumer in subscription.consumers)
        self._waits_for_ancestors = subscription.mode == "stream" or self._has_stream_members()
        self._awaiting_poll = {n for n in stats.segments if self._awaits_only_the_poll(n)}

    def explain(self, segment_id: int) -> str | None:
        subscription = self._subscription
        assigned = subscription.consumers_of(segment_id)
        cursor = subscription.cursors.get(segment_id)
        if subscription.mode == "checkpoint":
            # A checkpoint group reads through cursors of its own, so only an absence shows.
            return _explain_absence([consumer for consumer in assigned if not consumer.connected])
        if cursor is None and not self._segments[segment_id].served:
            return "waits for a broker to serve it"
        if self._is_blocked(segment_id) and (undrained := self._undrained_ancestors(segment_id)):
            return self._explain_ancestors(segment_id, undrained)
        if segment_id in self._awaiting_poll:
            return f"{_DRAIN_POLL}, as its ancestors are drained"
        if cursor is not None and not cursor.backlog:
            children = (self._segments[n] for n in self._awaiting_poll)
            if assigned and any(segment_id in child.parents for child in children):
                return f"is drained, and {_DRAIN_POLL}"
            return None
        if cursor is not None and cursor.attached:
            sentence, awaited = _explain_attached(cursor, assigned)
            return sentence + (_describe_silence(awaited, self._now) if self._now else "")
        if assigned:
            return _explain_absence(assigned)
        if self._anyone_connected:
            return "no connected consumer has attached to it"
        return _NO_CONSUMER if cursor else f"{_NO_CONSUMER}, and none has subscribed here yet"

    def _has_stream_members(self) -> bool:
        """Whether a subscription that is labelled as a queue has been joined as a stream.

        The broker keeps the label that it was registered with.
        """
        subscription = self._subscription
        if subscription.mode != "queue":
            return False
        if any(not subscription.attached_to(n) for c in subscription.consumers for n in c.segments):
            return True
        # A checkpoint consumer's reader is exclusive too, but has a cursor on one segment only.
        cursors = subscription.cursors
        return all(s.sealed or s.id in cursors for s in self._segments.values()) and any(
            cursor.type in (SubscriptionType.EXCLUSIVE, SubscriptionType.KEY_SHARED)
            for cursor in cursors.values()
        )

    def _is_blocked(self, segment_id: int) -> bool:
        """Whether the controller assigns the segment to nobody because of its ancestors."""
        subscription, segment = self._subscription, self._segments[segment_id]
        if segment_id in subscription.blocked:
            return True
        # The controller marks no segment as blocked before the first member joins, nor when the
        # subscription is registered as a queue. Then it has to be inferred.
        finished = segment.sealed and subscription.backlog_of(segment_id) == 0
        unassigned = not subscription.consumers_of(segment_id)
        return self._waits_for_ancestors and bool(segment.parents) and unassigned and not finished

    def _awaits_only_the_poll(self, segment_id: int) -> bool:
        return (
            self._anyone_connected
            and self._is_blocked(segment_id)
            and not self._subscription.attached_to(segment_id)  # a member may attach early
            and not self._undrained_ancestors(segment_id)
        )

    def _undrained_ancestors(self, segment_id: int) -> list[int]:
        """Return the nearest undrained ancestor on each path up the DAG.

        A segment in which the subscription has no cursor never counts as drained.
        """
        undrained: list[int] = []
        seen, todo = {segment_id}, [segment_id]
        while todo:
            for parent in set(self._segments[todo.pop()].parents) - seen:
                seen.add(parent)
                (todo if self._subscription.backlog_of(parent) == 0 else undrained).append(parent)
        return sorted(undrained)

    def _explain_ancestors(self, segment_id: int, ancestors: list[int]) -> str:
        def describe(ancestor: int) -> str:
            if backlog := self._subscription.backlog_of(ancestor):
                return f"{ancestor} ({backlog:,} unacknowledged)"
            served = self._segments[ancestor].served
            return f"{ancestor} ({'not yet subscribed to' if served else 'served by no broker'})"

        parents = self._segments[segment_id].parents
        relation = "parent" if set(ancestors) <= set(parents) else "ancestor"
        listed = enumerate_briefly([describe(ancestor) for ancestor in ancestors])
        return f"waits for its {_plural(relation, len(ancestors))} {listed}"


def _explain_absence(absent: list[ConsumerStats]) -> str | None:
    if away := [consumer for consumer in absent if not consumer.connected]:
        return f"waits for {_names(away)} to reconnect, or for the grace period to end"
    return f"waits for {_names(absent)} to attach" if absent else None


def _explain_attached(
    cursor: Cursor, assigned: list[ConsumerStats]
) -> tuple[str, Sequence[AttachedConsumer]]:
    """Return the sentence, and the consumers that it waits for."""
    attached = cursor.attached
    names = {consumer.name for consumer in attached}
    absent = [consumer for consumer in assigned if consumer.name not in names]
    if cursor.type is SubscriptionType.EXCLUSIVE and any(consumer.connected for consumer in absent):
        return f"waits for {_names(attached)} to release it to {_names(absent)}", attached
    # If members share the segment, an absent one's buckets go to the others and nothing stalls.
    with_unacked = [consumer for consumer in attached if consumer.unacked]
    if cursor.at_unacked_limit:
        why = "as the subscription is at the broker's limit for them"
        return f"waits for acknowledgements, {why}", with_unacked
    stuck = [each for each in attached if each.at_unacked_limit or not each.has_permits]
    # On a queue any consumer can take a message, but under Key_Shared only its key's owner can.
    if len(stuck) == len(attached) or (stuck and cursor.type is SubscriptionType.KEY_SHARED):
        return f"waits for {enumerate_briefly([_describe_stuck(each) for each in stuck])}", stuck
    if not with_unacked and cursor.type is SubscriptionType.EXCLUSIVE:
        return f"waits for {_names(attached)} to acknowledge what it was sent", attached
    if not with_unacked:
        return "waits for the broker to deliver: a delay, an open transaction or a rate limit", ()
    total = sum(consumer.unacked for consumer in with_unacked)
    messages = f"{total:,} {_plural('message', total)}"
    sentence = f"waits for {_names(with_unacked)} to acknowledge {messages}"
    if draining := cursor.draining_buckets:
        sentence += f", before {draining:,} {_plural('bucket', draining)} can change owner"
    return sentence, with_unacked


def _describe_silence(awaited: Sequence[AttachedConsumer], now: datetime) -> str:
    """Return a clause about the consumer that has gone longest without an ack, if that is long."""
    silences = {
        consumer: (now - since).total_seconds()
        for consumer in awaited
        if (since := consumer.last_ack or consumer.connected_since)
    }
    quietest = max(silences, key=silences.__getitem__, default=None)
    if quietest is None or silences[quietest] < _SILENT_SECONDS:
        return ""
    by = f" from {quietest.name}" if len(awaited) > 1 else ""
    duration = describe_duration(silences[quietest])
    if quietest.last_ack:
        return f"; no ack{by} for {duration}"
    return f"; no ack{by} since it connected {duration} ago"


def _describe_stuck(consumer: AttachedConsumer) -> str:
    held = f"{consumer.unacked:,} unacknowledged, " if consumer.unacked else ""
    why = "the broker's limit" if consumer.at_unacked_limit else "no permits"
    return f"{consumer.name} ({held}{why})"


def _names(consumers: Iterable[ConsumerStats | AttachedConsumer]) -> str:
    return enumerate_briefly([consumer.name for consumer in consumers])


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
