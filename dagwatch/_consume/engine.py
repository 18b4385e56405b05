"""Keeps a feed on every segment that may still have messages for a subscription."""

import logging

from .._model.errors import TopicReplacedError
from .._model.events import Corrupt, Gap
from .._model.layout import Layout
from .._watch.layout_session import LayoutSession
from .feed import Feed
from .inbox import Inbox

log = logging.getLogger("dagwatch")

_MAX_UNSEEN_IDS = 65536


class Engine:
    def __init__(
        self, watch: LayoutSession, subscription: str, name: str, max_buffer_bytes: int
    ) -> None:
        self.subscription, self.name = subscription, name
        self.inbox = Inbox(watch.health.wake)
        self.gaps = self.corrupt_entries = 0
        self._watch, self._health, self._max_buffer_bytes = watch, watch.health, max_buffer_bytes
        self._layout: Layout | None = None
        self._feeds: dict[int, Feed] = {}
        self._held: dict[int, set[str]] = {}

    @property
    def budget_per_feed(self) -> int:
        return self._max_buffer_bytes // max(len(self._feeds), 1)

    @property
    def buffered_bytes(self) -> int:
        return self.inbox.cut_bytes + sum(feed.prefetch.bytes for feed in self._feeds.values())

    @property
    def acks_confirmed(self) -> bool:
        return all(feed.acks.all_confirmed for feed in self._feeds.values())

    def follow(self, layout: Layout) -> None:
        earlier, self._layout = self._layout, layout
        added = tuple(layout.segments.values())
        if earlier is not None:
            change = layout.changes_since(earlier)
            if change.replaced:
                message = f"{layout.topic} was deleted and created again; open a new consumer"
                self._health.fail(TopicReplacedError(message))
                return
            added = change.added
            self._report_unseen(earlier, layout)
        # Sealed segments too: they hold what was sent before a split.
        feeds = {segment.id: Feed(self._watch, segment, self) for segment in added}
        self._feeds |= feeds
        for feed in feeds.values():
            feed.start()
        for feed in [feed for n, feed in self._feeds.items() if n not in layout.segments]:
            self.finish(feed)
            self._report_gap(feed.segment.id)

    def finish(self, feed: Feed) -> None:
        """The segment is sealed and wholly acknowledged, or gone."""
        del self._feeds[feed.segment.id]
        self._held.pop(feed.segment.id, None)
        feed.stop()

    def hold(self, feed: Feed, position: str, reason: str) -> None:
        held = self._held.setdefault(feed.segment.id, set())
        if position not in held:  # it comes again after every reconnect
            held.add(position)
            self.corrupt_entries += 1
            log.warning("holding entry %s in %s: %s", position, feed.about, reason)
            self._health.emit(Corrupt, segment_id=feed.segment.id, position=position, reason=reason)

    def send_acks(self) -> None:
        for feed in self._feeds.values():
            feed.send_acks()

    def stop(self) -> None:
        for feed in list(self._feeds.values()):
            self.finish(feed)

    def _report_unseen(self, earlier: Layout, layout: Layout) -> None:
        # Ids are consecutive, so a hole is a segment that came and went while we were cut off.
        first = max(earlier.segments) + 1
        for segment_id in range(first, min(max(layout.segments), first + _MAX_UNSEEN_IDS)):
            if segment_id not in layout.segments:
                self._report_gap(segment_id)

    def _report_gap(self, segment_id: int) -> None:
        self.gaps += 1
        log.warning(
            "segment %d of %s was deleted before %r had seen its end; messages may be lost",
            segment_id,
            self._health.topic,
            self.subscription,
        )
        self._health.emit(Gap, segment_id=segment_id, certain=False)
