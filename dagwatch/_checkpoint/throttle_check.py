"""Finds out that a broker has entries for a reader, and sends none although it has permits.

A broker that applies a dispatch rate says nothing of it, and the topic's subscriptions can use all
of that rate up. So a reader that has had nothing for a while asks for the segment's last entry. A
broker may name too early a one, but never too late a one, so an idle reader is not called stalled.
"""

from typing import TYPE_CHECKING

from .._net.timers import Timer
from .._protocol import schema
from .._topic.readers import LastMessageId

if TYPE_CHECKING:
    from .position import ReadPosition
    from .reader_session import ReaderSession

_INTERVAL_SECONDS = 30.0


class ReaderThrottleCheck:
    """Asks whenever its reader has been waiting at the same position for a whole interval."""

    def __init__(self, reader: "ReaderSession") -> None:
        self._reader = reader
        self._last_seen_at: ReadPosition | None = None
        self._held_back_at: ReadPosition | None = None
        self._timer = Timer()

    @property
    def is_held_back(self) -> bool:
        """Whether the broker has told of later entries, and none has come since."""
        return self._reader.awaits_entries and self._held_back_at == self._reader.progress.fetched

    def start(self) -> None:
        self._timer.cancel()
        self._last_seen_at = self._reader.progress.fetched
        self._timer = self._reader.pool.timers.call_later(_INTERVAL_SECONDS, self._check)

    def stop(self) -> None:
        self._timer.cancel()
        self._held_back_at = None

    def _check(self) -> None:
        reader, connection = self._reader, self._reader.connection
        has_moved = reader.progress.fetched != self._last_seen_at
        self.start()
        if connection is not None and reader.awaits_entries and not has_moved:
            question = schema.GetLastMessageId(consumer_id=reader.consumer_id)
            answer = schema.GetLastMessageIdResponse
            # An explanation is not worth the attachment, which an error would end by default.
            reader.request(connection, question, answer, self._on_reply, lambda _: None)

    def _on_reply(self, reply: schema.GetLastMessageIdResponse) -> None:
        (mark, last), fetched = LastMessageId.from_reply(reply), self._reader.progress.fetched
        # The mark passes what a broker leaves out, such as the entries of an aborted transaction.
        has_more = last[1] >= 0 and last > mark and not fetched.covers(last)
        self._held_back_at = fetched if has_more and fetched == self._last_seen_at else None
        if self._held_back_at is not None:
            self._reader.status.wake()
