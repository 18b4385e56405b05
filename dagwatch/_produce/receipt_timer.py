"""Notices that a broker has stopped confirming a segment's sends."""

from collections.abc import Callable
from functools import partial

import trio

from .._net.pings import LATE_PONG_SECONDS
from .._net.requests import timeout_error
from .._net.timers import Timer
from .._session.session import Session


class ReceiptTimer:
    """Ends a session's attempt once its oldest send has had no receipt for `request_timeout`.

    The time that the broker takes to read the send does not count. While sends are unconfirmed it
    checks about once a second, with a ping that tells `waiting_for` whether the broker is reading.
    """

    def __init__(self, session: Session, has_unconfirmed: Callable[[], bool]) -> None:
        self._session, self._has_unconfirmed = session, has_unconfirmed
        self._last_progress = 0.0
        self._now = trio.lowlevel.current_clock().current_time  # cheaper than trio.current_time
        self._next_check, self._deadline = Timer(), Timer()
        self._deadline_counts_from = 0.0

    def note_progress(self) -> None:
        """Restart the clock: the oldest send was confirmed, or a send has become the oldest."""
        self._last_progress = self._now()

    def expect_receipt(self) -> None:
        if not self._next_check.pending:
            self.note_progress()
            self._check_soon()

    def cancel(self) -> None:
        self._next_check.cancel()
        self._deadline.cancel()
        self._session.status.sending.pop(self._session, None)

    def _check_soon(self) -> None:
        pool = self._session.pool
        delay = min(LATE_PONG_SECONDS, pool.settings.request_timeout / 2)
        self._next_check = pool.timers.call_later(delay, self._check)

    def _check(self) -> None:
        session, connection = self._session, self._session.connection
        if connection is None or not self._has_unconfirmed():
            self.cancel()
            return
        session.status.sending[session] = self._has_unconfirmed
        connection.pings.probe(max_age=LATE_PONG_SECONDS / 2)
        if not self._deadline.pending or self._deadline_counts_from != self._last_progress:
            self._deadline.cancel()
            start = self._deadline_counts_from = self._last_progress
            timeout = session.pool.settings.request_timeout
            # At least half of it is left, unless the application has blocked the loop.
            left = max(timeout / 2, start + timeout - trio.current_time())
            self._deadline = connection.set_deadline(left, partial(self._expire, timeout))
        self._check_soon()

    def _expire(self, timeout: float) -> None:
        session = self._session
        is_stalled = self._deadline_counts_from == self._last_progress and self._has_unconfirmed()
        if is_stalled and session.connection is not None:
            about = f"a send to {session.about}"
            session.refused(timeout_error(session.connection.address, about, timeout))
