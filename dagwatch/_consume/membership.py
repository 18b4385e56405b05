"""A stream consumer's session with the topic's controller, which deals segments to members."""

from collections.abc import Callable
from functools import partial

from .._model.errors import DagwatchError, ProtocolError
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import MemberType
from .._protocol.frames import Frame
from .._protocol.refusals import (
    is_busy,
    is_denied_without_reason,
    is_from_a_follower,
    is_unexplained,
)
from .._session.reconnect import Route
from .._session.session import Session, Verdict
from .._topic.dag_watch import DagWatch
from .controller_search import find_controller
from .denials import raise_true_cause
from .options import SubscriptionOptions

# When an older connection of ours closes, the controller takes the name for disconnected and
# later evicts it, unannounced. Joining again repairs that, and causes no rebalance.
_REJOIN_SECONDS = 3.0
# Pulsar's default grace period, after which the share of an absent member has gone to others.
_LAPSE_SECONDS = 60.0


class Membership(Session):
    """`on_assignment` gets None once the last one is too old to go by."""

    def __init__(
        self,
        watch: DagWatch,
        options: SubscriptionOptions,
        on_assignment: Callable[[schema.Assignment | None], None],
    ) -> None:
        about = f"the membership of {options.subscription!r} in {watch.status.topic}"
        super().__init__(watch.pool, watch.status, about)
        self.is_member = self.is_leaving = False
        self._watch, self._options, self._on_assignment = watch, options, on_assignment
        # Random, because a leave by an earlier holder of our name would remove us if it matched.
        self._id = self.pool.settings.backoff.rng.randrange(2**32, 2**62)
        self._untried: list[Route] | None = None  # until this attempt has asked the way
        self._lookup_refusal: DagwatchError | None = None
        self._pushes = 0
        self._rejoin_timer, self._lapse_timer = Timer(), Timer()

    def join(self) -> None:
        self.is_member = True
        self.start()

    def leave(self, then: Callable[[], None] | None = None) -> None:
        """Without a connection, the controller finds out after its grace period."""

        def on_left() -> None:
            self.is_leaving = False
            if then:
                then()

        connection, self.is_member = self.connection, False
        self.stop()
        self._lapse_timer.cancel()
        if connection is not None:
            self.is_leaving = True
            goodbye = schema.ScalableTopicUnsubscribe(consumer_id=self._id)
            self.send_close(connection, goodbye, on_left)

    def begin_attempt(self) -> None:
        self._untried = None
        super().begin_attempt()

    def link_failed(self, cause: DagwatchError) -> None:
        if self._untried:  # a candidate that is down must not end the search
            self._go_to_one_of(self._untried)
        else:
            super().link_failed(cause)

    def classify(self, error: DagwatchError) -> Verdict:
        # As for a segment's own lookup, even an open waits for a busy broker or proxy.
        if is_busy(error) and error is self._lookup_refusal:
            return Verdict.RETRY
        return super().classify(error)

    def attach(self, connection: Connection) -> None:
        connection.listen(self._id, self._on_push)
        self._send_join(connection)

    def detach(self, connection: Connection) -> None:
        connection.stop_listening(self._id)
        self._rejoin_timer.cancel()
        if not self._lapse_timer.pending:
            lapse = partial(self._on_assignment, None)
            self._lapse_timer = self.pool.timers.call_later(_LAPSE_SECONDS, lapse)

    def _send_join(self, connection: Connection) -> None:
        join = schema.ScalableTopicSubscribe(
            topic=self.status.topic,
            subscription=self._options.subscription,
            consumer_name=self._options.name,
            consumer_id=self._id,
            consumer_type=MemberType.STREAM,
        )
        on_reply = partial(self._on_joined, connection, self._pushes)
        on_error = partial(self._on_refusal, connection)
        self.request(connection, join, schema.ScalableTopicSubscribeResponse, on_reply, on_error)

    def _on_joined(
        self, connection: Connection, pushes: int, reply: schema.ScalableTopicSubscribeResponse
    ) -> None:
        self._lapse_timer.cancel()
        if self._untried:
            self._untried = []
        rejoin = partial(self._send_join, connection)
        self._rejoin_timer = self.pool.timers.call_later(_REJOIN_SECONDS, rejoin)
        # A push that has overtaken the reply may be the newer. If not, the next reply mends it.
        if pushes == self._pushes:
            self._on_assignment(reply.assignment)
        self.served()

    def _on_push(self, frame: Frame) -> None:
        if isinstance(frame.command, schema.ScalableTopicAssignmentUpdate):
            self._pushes += 1
            self._on_assignment(frame.command.assignment)

    def _on_refusal(self, connection: Connection, error: DagwatchError) -> None:
        if is_denied_without_reason(error):
            layout, subscription = self._watch.layout, self._options.subscription
            assert layout is not None
            self.run_in_attempt(
                partial(raise_true_cause, self, connection, layout, subscription, error)
            )
        # That is all that a broker says when another one is the controller.
        elif not is_unexplained(error):
            self.refused(error)
        elif self._untried is None:
            self.run_in_attempt(partial(self._ask_the_way, connection, error))
        else:
            self._try_next_route(error)

    async def _ask_the_way(self, connection: Connection, refusal: DagwatchError) -> None:
        assert self._watch.layout is not None
        try:
            self._untried = await find_controller(self, connection, self._watch.layout)
        except ValueError as error:
            raise ProtocolError(f"{connection.address} named no controller: {error}") from None
        except DagwatchError as error:
            self._lookup_refusal = error
            raise
        self._try_next_route(refusal)

    def _go_to_one_of(self, untried: list[Route]) -> None:
        # A candidate that has just failed comes last, since we would have to wait out its backoff.
        untried.sort(key=self.pool.is_down)
        self.redirect(untried.pop(0))

    def _try_next_route(self, refusal: DagwatchError) -> None:
        if self._untried:
            self._go_to_one_of(self._untried)
            return
        self._watch.refresh(str(refusal))  # a broker says the same when the topic is gone
        settings = self.pool.settings
        if is_from_a_follower(refusal) and (settings.security.requires_tls or settings.listener):
            unnamed = "address on that listener" if settings.listener else "TLS port"
            remedy = f"Pulsar does not name the controller's {unnamed}, so list every broker in url"
            refusal.args = (f"{refusal}; {remedy}",)
        self.refused(refusal)
