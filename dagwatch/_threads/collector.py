"""Has the I/O thread route what other threads have staged, once for each linger.

Waking the thread costs more than staging a hundred messages. So the first call wakes it only to set
a timer, and the messages linger where they are staged. While each look finds some, the timer is set
again, and no caller wakes the thread at all. A caller that waits does not wait for this.
"""

import trio

from .._net.timers import Timer
from .._produce.buffer import SendBuffer
from .._produce.staging import LONGEST_STAGING_SECONDS, StagedMessages


class Collector:
    """Keeps the promise that `StagedMessages.is_announced` makes. It is for the I/O thread."""

    def __init__(self, buffer: SendBuffer) -> None:
        self._buffer, self._context = buffer, buffer.context
        self._linger = buffer.context.options.linger
        self._timer = Timer()

    def note_staging(self) -> None:
        """A caller has added to messages that were not announced."""
        staged = self._buffer.staged
        if staged is None or not staged.size:  # they have been routed, or the producer is closed
            return
        if self._linger:
            self._collect_later(staged)
        else:
            self._buffer.advance()

    def _collect_later(self, staged: StagedMessages) -> None:
        staged.is_announced = True
        if staged.since is None:
            staged.since = trio.current_time()
        if not self._timer.pending:
            delay = min(self._linger, LONGEST_STAGING_SECONDS)
            self._timer = self._context.timers.call_later(delay, self._collect)

    def _collect(self) -> None:
        if (staged := self._buffer.staged) is None:
            return
        staged.is_announced = False  # before the size is read, or an `add` could go unnoticed
        if not staged.size:
            staged.since = None
            return
        self._context.without_delay(self._route)
        if self._buffer.staged is staged:  # they are behind an offer, whose end will route them
            staged.is_announced = True
        elif self._buffer.staged is not None:
            self._collect_later(self._buffer.staged)

    def _route(self) -> None:
        self._buffer.advance()
        if self._linger <= LONGEST_STAGING_SECONDS:
            self._context.end_lingering()
