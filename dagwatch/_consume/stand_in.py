"""Exclusive as a stand-in for Key_Shared, for as long as a policy forbids that type.

One member then reads the segment that they were to share, and the others stand by. No broker tells
of a policy that ends. A member that joins afterwards asks for Key_Shared, and would be refused for
ever beside the stand-in. So each member looks out for a refusal that blames the *type* of those
who are attached, which a broker gives only once the policy has passed:

    the one that reads    asks for Key_Shared once a minute, and at that refusal hands over
    one that stands by    gets that refusal when the others have begun to share
"""

from collections.abc import Callable
from functools import partial

from .._model.errors import BrokerError, DagwatchError
from .._model.log import log
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.refusals import forbids_key_shared, is_of_another_type
from .._topic.segment import SegmentSession

_CHECK_SECONDS = 60.0


class StandIn:
    """Whether one segment needs the stand-in. `on_lifted` is to end one that is attached."""

    def __init__(self, session: SegmentSession, on_lifted: Callable[[], None]) -> None:
        self.is_needed = self._has_warned = False
        self._session, self._on_lifted = session, on_lifted
        self._timer = Timer()

    def takes_over_after(self, refusal: DagwatchError) -> bool:
        """Note the refusal of a member that is to share. Returns whether the stand-in begins."""
        if self.is_needed:
            self.is_needed = not is_of_another_type(refusal)
            return False
        self.is_needed = forbids_key_shared(refusal)
        if self.is_needed and not self._has_warned:
            self._has_warned = True
            about = self._session.about
            log.warning("members cannot share %s, so one of them reads it: %s", about, refusal)
        return self.is_needed

    def start_checks(self, connection: Connection, key_shared: schema.Subscribe) -> None:
        """The stand-in has attached. `key_shared` is the command that it stands in for."""
        check = partial(self._check, connection, key_shared)
        self._timer = self._session.pool.timers.call_later(_CHECK_SECONDS, check)

    def stop_checks(self) -> None:
        self._timer.cancel()

    def _check(self, connection: Connection, key_shared: schema.Subscribe) -> None:
        session = self._session
        self.start_checks(connection, key_shared)
        next_check = self._timer
        consumer_id = key_shared.consumer_id = session.pool.new_id()

        def on_outcome(outcome: schema.Success | DagwatchError) -> None:
            # It can get in if the broker has just closed the stand-in, and must not stay.
            if not isinstance(outcome, BrokerError):
                session.send_close(connection, schema.CloseConsumer(consumer_id=consumer_id))
            elif next_check.pending and is_of_another_type(outcome):
                log.info("members may share %s again", session.about)
                self.is_needed = False
                self.stop_checks()
                self._on_lifted()

        connection.request(key_shared, session.about, schema.Success, on_outcome)
