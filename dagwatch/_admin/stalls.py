"""Says what a subscription waits for on each segment, from the broker's figures alone."""

from collections.abc import Iterable, Sequence

from .stats import Cursor, Dispatch, Member, Reader, SubscriptionStats, TopicStats

_MOST_LISTED = 3
_NO_CONSUMER = "no consumer is connected"
_DRAIN_POLL = "waits for the controller's next drain poll"


def explain_stalls(stats: TopicStats, subscription: SubscriptionStats) -> dict[int, str | None]:
    """One sentence for each segment, or None where nothing waits."""
    explainer = _Explainer(stats, subscription)
    return {segment_id: explainer.explain(segment_id) for segment_id in stats.segments}


def enumerate_briefly(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    """Such as "a, b, c and 7 more"."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


class _Explainer:
    def __init__(self, stats: TopicStats, subscription: SubscriptionStats) -> None:
        self._segments, self._subscription = stats.segments, subscription
        self._anyone_connected = any(member.connected for member in subscription.members)
        self._gated = subscription.mode == "stream" or self._has_stream_members()
        self._awaiting_poll = {n for n in stats.segments if self._awaits_only_the_poll(n)}

    def explain(self, segment_id: int) -> str | None:
        subscription = self._subscription
        holders, cursor = subscription.holders_of(segment_id), subscription.cursors.get(segment_id)
        if subscription.mode == "checkpoint":
            # Its readers have cursors of their own, so only a missing member shows.
            return _explain_absence([member for member in holders if not member.connected])
        if cursor is None and not self._segments[segment_id].served:
            return "waits for a broker to serve it"
        if self._is_withheld(segment_id) and (undrained := self._undrained_ancestors(segment_id)):
            return self._explain_ancestors(segment_id, undrained)
        if segment_id in self._awaiting_poll:
            return f"{_DRAIN_POLL}, as its ancestors are drained"
        if cursor is not None and not cursor.backlog:
            children = (self._segments[n] for n in self._awaiting_poll)
            if holders and any(segment_id in child.parents for child in children):
                return f"is drained, and {_DRAIN_POLL}"
            return None
        if cursor is not None and cursor.readers:
            return _explain_readers(cursor, holders)
        if holders:
            return _explain_absence(holders)
        if self._anyone_connected:
            return "no connected consumer has attached to it"
        return _NO_CONSUMER if cursor else f"{_NO_CONSUMER}, and none has subscribed here yet"

    def _has_stream_members(self) -> bool:
        """A subscription registered as a queue may be joined as a stream, and keeps its label."""
        subscription = self._subscription
        if subscription.mode != "queue":
            return False
        if any(not subscription.readers_of(n) for m in subscription.members for n in m.segments):
            return True
        # A checkpoint consumer's reader is exclusive too, but has a cursor on one segment only.
        cursors = subscription.cursors
        return all(s.sealed or s.id in cursors for s in self._segments.values()) and any(
            cursor.dispatch in (Dispatch.EXCLUSIVE, Dispatch.BY_KEY) for cursor in cursors.values()
        )

    def _is_withheld(self, segment_id: int) -> bool:
        subscription, segment = self._subscription, self._segments[segment_id]
        if segment_id in subscription.withheld:
            return True
        # The controller marks nothing before the first member joins, nor under a queue's label.
        finished = segment.sealed and subscription.backlog_of(segment_id) == 0
        unassigned = not subscription.holders_of(segment_id)
        return self._gated and bool(segment.parents) and unassigned and not finished

    def _awaits_only_the_poll(self, segment_id: int) -> bool:
        return (
            self._anyone_connected
            and self._is_withheld(segment_id)
            and not self._subscription.readers_of(segment_id)  # a member may attach early
            and not self._undrained_ancestors(segment_id)
        )

    def _undrained_ancestors(self, segment_id: int) -> list[int]:
        """The nearest on each line of descent. One without a cursor never counts as drained."""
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

        kin = "parent" if set(ancestors) <= set(self._segments[segment_id].parents) else "ancestor"
        listed = enumerate_briefly([describe(ancestor) for ancestor in ancestors])
        return f"waits for its {_plural(kin, len(ancestors))} {listed}"


def _explain_absence(absent: list[Member]) -> str | None:
    if away := [member for member in absent if not member.connected]:
        return f"waits for {_names(away)} to reconnect, or for the grace period to end"
    return f"waits for {_names(absent)} to attach" if absent else None


def _explain_readers(cursor: Cursor, holders: list[Member]) -> str:
    readers = cursor.readers
    attached = {reader.name for reader in readers}
    absent = [member for member in holders if member.name not in attached]
    if cursor.dispatch is Dispatch.EXCLUSIVE and any(member.connected for member in absent):
        return f"waits for {_names(readers)} to release it to {_names(absent)}"
    # The buckets of an absent sharer go to the others, so its absence stalls nothing.
    if cursor.at_unacked_limit:
        return "waits for acknowledgements, as the subscription is at the broker's limit for them"
    stuck = [reader for reader in readers if reader.at_unacked_limit or not reader.has_permits]
    # On a queue any one reader can take a message; a key has to go to its own.
    if len(stuck) == len(readers) or (stuck and cursor.dispatch is Dispatch.BY_KEY):
        return f"waits for {enumerate_briefly([_describe_stuck(reader) for reader in stuck])}"
    owing = [reader for reader in readers if reader.unacked]
    if not owing and cursor.dispatch is Dispatch.EXCLUSIVE:
        return f"waits for {_names(readers)} to acknowledge what it was sent"
    if not owing:
        return "waits for the broker to deliver: a delay, an open transaction or a rate limit"
    total = sum(reader.unacked for reader in owing)
    sentence = f"waits for {_names(owing)} to acknowledge {total:,} {_plural('message', total)}"
    if moving := cursor.moving_buckets:
        return f"{sentence}, before {moving:,} {_plural('bucket', moving)} can change owner"
    return sentence


def _describe_stuck(reader: Reader) -> str:
    held = f"{reader.unacked:,} unacknowledged, " if reader.unacked else ""
    why = "the broker's limit" if reader.at_unacked_limit else "no permits"
    return f"{reader.name} ({held}{why})"


def _names(consumers: Iterable[Member | Reader]) -> str:
    return enumerate_briefly([consumer.name for consumer in consumers])


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
