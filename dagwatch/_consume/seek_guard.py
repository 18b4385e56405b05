"""Keeps one segment's messages and acks from spoiling an operator's seek.

A consumer cannot tell a seek from an unload, since both just close it. Until it knows, two things
wait. The segment's messages wait while a parent may have been rewound, which `rewinds` finds out.
And the acks of earlier deliveries wait, since each would take its message out of the replay.
"""

from collections.abc import Callable

from .._model.log import log
from .._net.timers import Timer
from .._topic.readers import EntryId
from .acking_segment import AckingSegment

# A seek goes to all segments at once, and may reach a parent after its child, above all one that
# must first be loaded. So a look at the parents waits a moment, and is repeated later.
SEEK_SECONDS, SLOW_SEEK_SECONDS = 1.0, 30.0
_LONGEST_ACK_WAIT_SECONDS = 2 * SEEK_SECONDS


class SeekGuard:
    def __init__(self, feed: AckingSegment, on_acks_lost: Callable[[str], None]) -> None:
        self.holds_messages = False
        self._feed, self._on_acks_lost = feed, on_acks_lost
        # While acks wait: the first entry that was still open when the broker closed the consumer.
        self._first_open: EntryId | None = None
        self._earliest_seen: EntryId | None = None  # the start of the oldest ledger that has come
        # Until the parents are checked: the first entry whose ack may have come after a seek.
        self._first_late_ack: EntryId | None = None
        self._seems_under_way = self._is_parent_unavailable = False
        self._timer = Timer()

    @property
    def holds_acks(self) -> bool:
        return self._first_open is not None

    def note_close(self) -> None:
        """Only for a segment that is not shared, where an entry that comes again was ours."""
        feed = self._feed
        if feed.last_arrival and (first_entry_id := feed.acks.first_entry_id):
            first_fetched = feed.prefetch.first.entry_id if feed.prefetch else feed.last_arrival
            self._first_open = min(first_entry_id, first_fetched)
            self._timer.cancel()
            timers = feed.pool.timers
            self._timer = timers.call_later(_LONGEST_ACK_WAIT_SECONDS, self.release_acks)

    def note_attachment(self) -> None:
        self._seems_under_way = self._is_parent_unavailable = False
        entry_ids = self._feed.acks.first_entry_id, self._first_late_ack
        self._first_late_ack = min(filter(None, entry_ids), default=None)

    def note_drained_parents(self) -> None:
        self._first_late_ack = None
        self._release_messages()

    def note_unavailable_parent(self, *, is_overdue: bool) -> None:
        """It cannot be checked for now, which must not stop a segment that is under way."""
        self._is_parent_unavailable = True
        if is_overdue and self.holds_messages:
            log.warning("%s goes on, although its parent could not be checked", self._feed.about)
        if self._seems_under_way or is_overdue:
            self._release_messages()

    def note_first_entry(self, entry_id: EntryId, *, is_shared: bool) -> None:
        """It shows where the cursor is, unless other consumers may have been sent earlier ones."""
        ledger_start, late = (entry_id[0], 0), self._first_late_ack
        has_read_before = self._earliest_seen is not None
        earliest = self._earliest_seen = min(self._earliest_seen or entry_id, ledger_start)
        # A seek into a parent would have put the cursor before this segment's very first entry.
        self._seems_under_way = entry_id > earliest and not (
            is_shared or (late and late <= earliest)
        )
        # But an earlier ledger may have been trimmed, and an earlier owner may have acked late.
        is_sure = (
            has_read_before and entry_id > ledger_start and not (late and late <= ledger_start)
        )
        if self._seems_under_way and (is_sure or self._is_parent_unavailable):
            self.holds_messages = False
        if self._first_open is not None and entry_id < self._first_open:
            self.note_rewind()
        elif not self.holds_messages:
            self.release_acks()

    def note_rewind(self) -> None:
        """The broker's last close was a seek, so what was handed out before it comes again."""
        if self.holds_acks:
            if not self._feed.acks.all_confirmed:
                self._on_acks_lost("an operator has rewound the subscription")
            self._feed.forget_deliveries()
            self.release_acks()

    def release_acks(self) -> None:
        self._timer.cancel()
        if self.holds_acks:
            self._first_open = None
            self._feed.send_acks()

    def _release_messages(self) -> None:
        if self.holds_messages:
            self.holds_messages = False
            if self._feed.prefetch:
                self._feed.context.inbox.announce(self._feed)
                self.release_acks()
