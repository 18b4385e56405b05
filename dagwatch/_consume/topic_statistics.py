"""The statistics of a consumer of several topics: its `waiting_for`, and each topic apart."""

from collections import Counter, defaultdict
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .._model.statistics import ConsumerStatistics
from .._model.times import time_from_ms
from .._session.lifecycle import age_of_the_oldest
from .._session.status import Status, Wait
from .ackable_delivery import is_only_copy
from .inbox import InboxCounts
from .topic_counts import TopicCounts, Totals

if TYPE_CHECKING:
    from .subscription import Subscriber

_NOTHING = InboxCounts(0, 0, 0)


def explain_all_topics(consumer: "Subscriber", first: str | None) -> str | None:
    """Add to `first`, the sentence that a consumer of one topic would give.

    One topic may be out for long while the others work, so it must not hide what holds those up.
    """
    unread = min(consumer._topic_set.waits(), key=attrgetter("since"), default=None)
    sentences: list[str] = []
    for sentence in (unread.what if unread else None, first, consumer._health.explain()):
        if sentence and not any(sentence in earlier for earlier in sentences):
            sentences.append(sentence)
    return "; ".join(sentences) or None


def statistics_by_topic(consumer: "Subscriber") -> dict[str, ConsumerStatistics]:
    """One snapshot for each topic that the consumer has now.

    A namespace has one more under its own name, with the state of the whole consumer and no
    messages. So it has metrics while it is empty, and when its watch is cut off.
    """
    whole, inbox, processing = consumer._status, consumer._inbox, consumer._processing
    waits: defaultdict[str | None, list[Wait]] = defaultdict(list)
    for wait in () if whole.is_closed else consumer._waits():
        waits[wait.topic].append(wait)
    inbox_counts = inbox.counts_by_topic()
    running = Counter(message.topic for message in (processing.running() if processing else ()))
    in_inbox = Counter(message.topic for message in inbox.waiting() if is_only_copy(message))

    def snapshot(status: Status, counts: TopicCounts, **state: Any) -> ConsumerStatistics:
        name = status.topic or ""
        of_inbox = inbox_counts.get(name, _NOTHING)
        published = of_inbox.last_publish_ms
        return ConsumerStatistics(
            **Totals().with_those_of([counts]),
            received=of_inbox.received,
            bytes_received=of_inbox.bytes_received,
            buffered_bytes=of_inbox.buffered_bytes,
            last_publish_time=None if published is None else time_from_ms(published),
            handlers_running=running[name],
            evictions=counts.evictions,
            connected=status.is_connected,
            reconnects=status.own_counts.reconnects,
            dropped_events=status.own_counts.dropped_events,
            error=status.error or whole.error,
            **state,
        )

    snapshots = {}
    for topic in consumer._topics:
        status = topic.status
        snapshots[topic.name] = snapshot(
            status,
            topic.counts,
            waiting_for=status.waiting_for or topic.waiting_for,
            stalled_for=age_of_the_oldest([*waits[topic.name], *waits[None]]),
            unacked=max(topic.unacked - in_inbox[topic.name], 0),
        )
    if whole.topic is not None:
        snapshots[whole.topic] = snapshot(
            whole,
            TopicCounts(),
            waiting_for=whole.waiting_for,
            stalled_for=age_of_the_oldest(wait for each in waits.values() for wait in each),
            unacked=0,
        )
    return snapshots
