"""Tells a producer's own dead connection from a successor of the same name, by waiting.

With `sequence_ids` a successor must have the same name, so a refusal does not say which of the two
holds a segment. Evicting is no option then. But a dead connection goes away, and a successor stays.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..._model.errors import BrokerError
from ..._net.connection import Connection
from ..._session.reconnect import GracePeriod
from ..._topic.dag_watch import DagWatch

# How long a broker may count a dead connection: two of its keep-alive intervals, and a margin.
_DEAD_CONNECTION_SECONDS = 75.0
# The same for a connection that the broker itself seems to have closed.
_CLOSED_CONNECTION_SECONDS = 1.0


class Namesake:
    """Knows on which connection a broker may still have one segment's producer."""

    def __init__(self, watch: DagWatch) -> None:
        self._watch = watch
        self._counted_on: Connection | None = None
        self._watch_connection: Connection | None = None  # when the producer last attached
        self._ended_at_a_send: bool | None = None  # None until that attachment has ended
        self._refusals = GracePeriod()

    @contextmanager
    def asking(self, connection: Connection) -> Iterator[None]:
        """Around a PRODUCER, which may have attached even if its answer never comes."""
        before, self._counted_on = self._counted_on, connection
        try:
            yield
        except BrokerError:
            self._counted_on = before
            raise

    def note_attached(self) -> None:
        self._watch_connection, self._ended_at_a_send = self._watch.connection, None
        self._refusals.reset()

    def note_end(self, connection: Connection, *, was_sending: bool) -> None:
        if self._ended_at_a_send is None:
            self._ended_at_a_send = was_sending and not connection.pings.are_late

    def note_gone(self) -> None:
        """The broker has said that it no longer has the producer."""
        self._counted_on = None

    def may_be_us(self, connection: Connection) -> bool:
        """Whether a holder of our name, who has had us refused on this connection, may be we."""
        if self._counted_on in (None, connection):
            return False
        # A broker closes the connection at a fenced producer's send, and no other. A fault of the
        # network is silent, or takes the watch's connection too.
        looks_fenced = self._ended_at_a_send and self._watch.connection is self._watch_connection
        limit = _CLOSED_CONNECTION_SECONDS if looks_fenced else _DEAD_CONNECTION_SECONDS
        return not self._refusals.has_lasted(limit)
