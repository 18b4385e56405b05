"""A stream consumer's session with the topic's controller, which deals segments to members."""

from collections.abc import Callable
from functools import partial

import trio

from .._link.connection import Connection
from .._link.session import Session
from .._link.timers import Timer
from .._model.errors import DagwatchError, ProtocolError
from .._protocol import schema
from .._protocol.codes import MemberType, ServerError
from .._protocol.frames import Frame
from .._protocol.refusals import has_code
from .._watch.layout_session import LayoutSession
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
        watch: LayoutSession,
        options: SubscriptionOptions,
        on_assignment: Callable[[schema.Assignment | None], None],
    ) -> None:
        about = f"the membership of {options.subscription!r} in {watch.health.topic}"
        super().__init__(watch.supervisor, watch.health, about)
        self.is_member = self.is_leaving = False
        self._watch, self._options, self._on_assignment = watch, options, on_assignment
        # Random, because a leave by an earlier holder of our name would remove us if it matched.
        self._id = self.supervisor.settings.backoff.rng.randrange(2**32, 2**62)
        self._asked_the_way = False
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
            self.say_farewell(connection, goodbye, on_left)

    def begin_attempt(self) -> None:
        self._asked_the_way = False
        super().begin_attempt()

    def attach(self, connection: Connection) -> None:
        connection.listen(self._id, self._on_push)
        self._send_join(connection)

    def detach(self, connection: Connection) -> None:
        connection.stop_listening(self._id)
        self._rejoin_timer.cancel()
        if not self._lapse_timer.pending:
            lapse = partial(self._on_assignment, None)
            self._lapse_timer = self.supervisor.timers.call_later(_LAPSE_SECONDS, lapse)

    def _send_join(self, connection: Connection) -> None:
        join = schema.ScalableTopicSubscribe(
            topic=self.health.topic,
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
        rejoin = partial(self._send_join, connection)
        self._rejoin_timer = self.supervisor.timers.call_later(_REJOIN_SECONDS, rejoin)
        # A push that has overtaken the reply may be the newer. If not, the next reply mends it.
        if pushes == self._pushes:
            self._on_assignment(reply.assignment)
        self.served()

    def _on_push(self, frame: Frame) -> None:
        if isinstance(frame.command, schema.ScalableTopicAssignmentUpdate):
            self._pushes += 1
            self._on_assignment(frame.command.assignment)

    def _on_refusal(self, connection: Connection, error: DagwatchError) -> None:
        # That is all that a broker says when another one is the controller.
        if has_code(error, ServerError.UnknownError) and not self._asked_the_way:
            self._asked_the_way = True
            self.converse(partial(self._go_to_controller, connection, error))
            return
        if has_code(error, ServerError.UnknownError):  # and also when the topic is gone
            self._watch.refresh(str(error))
        self.refused(error)

    async def _go_to_controller(self, connection: Connection, refusal: DagwatchError) -> None:
        assert self._watch.layout is not None
        url = await self._ask_for_controller(connection)
        if not url:
            self._watch.refresh(str(refusal))
            raise refusal
        # Only the lookup of a segment tells whether brokers are reached through a proxy.
        lookup = schema.Lookup(topic=self._watch.layout.active[0]._name)
        owner = await connection.call(lookup, self.about, schema.LookupResponse)
        try:
            self.redirect(url, through_service_url=owner.proxy_through_service_url)
        except ValueError as error:
            raise ProtocolError(f"{connection.address} named no controller: {error}") from None

    async def _ask_for_controller(self, connection: Connection) -> str:
        """On a watch of its own, since a new controller is no change that a broker would push."""
        watch_id = self.supervisor.new_id()
        answer, answered = "", trio.Event()

        def on_frame(frame: Frame) -> None:
            nonlocal answer
            if isinstance(frame.command, schema.ScalableTopicUpdate):
                answer = frame.command.dag.controller_broker_url
                answered.set()

        connection.listen(watch_id, on_frame)
        connection.send(
            schema.ScalableTopicLookup(
                session_id=watch_id, topic=self.health.topic, create_if_missing=False
            )
        )
        try:
            with trio.move_on_after(self.supervisor.settings.request_timeout):
                await answered.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            connection.stop_listening(watch_id)
            connection.send(schema.ScalableTopicClose(session_id=watch_id))
        return answer
