"""A member's session with the topic's controller, which assigns segments to a group's members.

    OUTSIDE --join--> MEMBER --leave--> LEAVING --the broker answers--> OUTSIDE
                         +--leave, with no connection-----------------> OUTSIDE

MEMBER means that it wants to be in the group; like any session, it reconnects until it is stopped.
The assignment comes in the reply to each join, and in pushes. Two timers guard it: the join is
repeated every few seconds, and a member that stays cut off drops its assignment by itself.

One broker is a topic's controller, and the others refuse a join without saying where to go. So an
attempt first joins at the service URL. If that is refused, it works out where the controller may
be (`find_controller`), and tries those brokers in turn until one accepts.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

import trio

from .._model.addresses import Address, parse_service_url
from .._model.errors import AuthError, DagwatchError, ProtocolError
from .._model.layout import Layout
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import MemberType, SubType
from .._protocol.frames import Frame
from .._protocol.refusals import (
    is_busy,
    is_denied_without_reason,
    is_from_a_follower,
    is_unexplained,
)
from .._session.link import borrow_connection
from .._session.lookup import Route
from .._session.reconnect import Verdict
from .._session.session import Session
from .._topic.dag_watch import DagWatch
from .._topic.readers import LATEST, message_id
from .options import SubscriptionOptions

# When an older connection of ours closes, the controller takes the name for disconnected and
# later evicts it, unannounced. Joining again repairs that, and causes no rebalance.
_REJOIN_SECONDS = 3.0
# Pulsar's default grace period, after which the share of an absent member has gone to others.
_LAPSE_SECONDS = 60.0
# Leaving only spares the other members the controller's grace period, so a close waits no longer
# than this for the chance to do so.
LEAVE_TIMEOUT_SECONDS = 0.5
_MAX_LOOKUPS = 32  # in one search for the controller


class MemberState(enum.Enum):
    """Where a consumer stands with its group. The module's docstring has the transitions."""

    OUTSIDE = enum.auto()
    MEMBER = enum.auto()
    LEAVING = enum.auto()


class Membership(Session):
    """Keeps a consumer in its group, and passes each assignment to `on_assignment`.

    That gets None when the member has been cut off for so long that its share has gone to others.
    """

    def __init__(
        self,
        watch: DagWatch,
        options: SubscriptionOptions,
        kind: MemberType,
        on_assignment: Callable[[schema.Assignment | None], None],
    ) -> None:
        about = f"the membership of {options.subscription!r} in {watch.status.topic}"
        super().__init__(watch.pool, watch.status, about)
        self.state = MemberState.OUTSIDE
        self._watch, self._options, self._on_assignment = watch, options, on_assignment
        self._kind = kind
        # Random, because a leave by an earlier holder of our name would remove us if it matched.
        self._id = self.pool.settings.backoff.rng.randrange(2**32, 2**62)
        # Where the controller may be. It is None until this attempt has searched for it.
        self._untried: list[Route] | None = None
        self._lookup_refusal: DagwatchError | None = None
        self._pushes = 0
        self._rejoin_timer, self._lapse_timer = Timer(), Timer()

    def join(self) -> None:
        self.state = MemberState.MEMBER
        self.start()

    def leave(self, then: Callable[[], None] | None = None) -> None:
        """Tell the controller that this member is gone, and call `then` when it has answered.

        Without a connection nothing is sent or called, and the controller finds out after its
        grace period.
        """

        def on_left() -> None:
            self.state = MemberState.OUTSIDE
            if then:
                then()

        connection = self.connection
        self.state = MemberState.OUTSIDE if connection is None else MemberState.LEAVING
        self.stop()
        self._lapse_timer.cancel()
        if connection is not None:
            unsubscribe = schema.ScalableTopicUnsubscribe(consumer_id=self._id)
            self.send_close(connection, unsubscribe, on_left)

    def begin_attempt(self) -> None:
        self._untried = None
        super().begin_attempt()

    def link_failed(self, cause: DagwatchError) -> None:
        if self._untried:  # a candidate that is down must not end the search
            self._redirect_to_one_of(self._untried)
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
            consumer_type=self._kind,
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
        # A push that has overtaken the reply may be the newer. If not, the next join mends it.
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
                partial(_raise_true_cause, self, connection, layout, subscription, error)
            )
        elif not is_unexplained(error):
            self.refused(error)
        # An unexplained refusal is all that a broker gives when another one is the controller.
        elif self._untried is None:
            self.run_in_attempt(partial(self._search_for_the_controller, connection, error))
        else:
            self._try_next_route(error)

    async def _search_for_the_controller(
        self, connection: Connection, refusal: DagwatchError
    ) -> None:
        assert self._watch.layout is not None
        try:
            self._untried = (await find_controller(self, connection, self._watch.layout)).routes
        except ValueError as error:
            raise ProtocolError(f"{connection.address} named no controller: {error}") from None
        except DagwatchError as error:
            self._lookup_refusal = error
            raise
        self._try_next_route(refusal)

    def _redirect_to_one_of(self, untried: list[Route]) -> None:
        # A candidate that has just failed comes last, since we would have to wait out its backoff.
        untried.sort(key=self.pool.is_down)
        self.redirect(untried.pop(0))

    def _try_next_route(self, refusal: DagwatchError) -> None:
        if self._untried:
            self._redirect_to_one_of(self._untried)
            return
        self._watch.refresh(str(refusal))  # a broker says the same when the topic is gone
        settings = self.pool.settings
        if is_from_a_follower(refusal) and (settings.security.requires_tls or settings.listener):
            unnamed = "address on that listener" if settings.listener else "TLS port"
            remedy = f"Pulsar does not name the controller's {unnamed}, so list every broker in url"
            refusal.args = (f"{refusal}; {remedy}",)
        self.refused(refusal)


# Finding the controller.


class Candidates(NamedTuple):
    """The routes on which the controller may be, likeliest first. There may be none."""

    routes: list[Route]
    # Whether there is one route, and it is known to be the controller's without a join.
    is_certain: bool = False


async def find_controller(session: Session, connection: Connection, layout: Layout) -> Candidates:
    """Work out where the controller may be, from a new layout and from lookups.

    Pulsar 5.0.1 names the controller by the plaintext address of its internal listener. That will
    do where lookups name brokers in the same way. Under TLS or another listener, the candidates are
    the brokers that lookups or the user have named. A port is never guessed, since the token would
    go there. Raises ValueError for a bad URL.
    """
    dag = await _ask_for_layout(session, connection)
    settings = session.pool.settings
    if dag is None or not (dag.controller_broker_url or settings.security.requires_tls):
        return Candidates([])
    # The layout's owners may be out of date, so they only say which candidate to ask first.
    at_controller = {
        layout.segments[each.segment_id]._name
        for each in dag.segment_brokers
        if each.broker_url == dag.controller_broker_url and each.segment_id in layout.segments
    }
    is_likely: dict[Route, bool] = {}
    async with borrow_connection(session.pool.lookups) as via:
        for name in itertools.islice(_names_to_look_up(layout), _MAX_LOOKUPS):
            owner = await via.call(
                session.pool.lookup_service.command(name), session.about, schema.LookupResponse
            )
            if route := _certain_route(session, dag, owner):
                return Candidates([route], is_certain=True)
            route = session.pool.lookup_service.route_to_owner(owner)
            is_likely[route] = is_likely.get(route, False) or name in at_controller
    return Candidates(_rank_candidates(session, dag, is_likely))


def _certain_route(session: Session, dag: schema.Dag, owner: schema.LookupResponse) -> Route | None:
    """The controller's route, if the answer to this lookup settles it."""
    route = session.pool.lookup_service.route_to_owner(owner)
    if dag.controller_broker_url and owner.brokerServiceUrl == dag.controller_broker_url:
        return route
    # Behind a proxy, it is the proxy's own use of TLS that decides the port.
    is_tls = _broker_of(route).is_tls
    url = dag.controller_broker_url_tls if is_tls else dag.controller_broker_url
    is_same_listener = any(
        each.broker_url == owner.brokerServiceUrl for each in dag.segment_brokers
    )
    if url and (route.proxy_to or is_same_listener):
        return session.pool.lookup_service.route_to(
            url, through_service_url=owner.proxy_through_service_url
        )
    return None


def _rank_candidates(
    session: Session, dag: schema.Dag, is_likely: dict[Route, bool]
) -> list[Route]:
    settings, plain_url = session.pool.settings, dag.controller_broker_url
    routes = list(dict.fromkeys([*is_likely, *(Route((each,)) for each in settings.addresses)]))
    # In a new order each time, so that a broker that hangs does not always end the round.
    settings.backoff.rng.shuffle(routes)
    host = parse_service_url(plain_url)[0].host if plain_url else None
    routes.sort(key=lambda route: (not is_likely.get(route), _broker_of(route).host != host))
    is_direct = not any(route.proxy_to for route in routes)
    url = dag.controller_broker_url_tls if settings.security.requires_tls else plain_url
    if url and is_direct and settings.listener is None:
        # There may be no other listener after all, and only a controller that owns no segment.
        routes.append(session.pool.lookup_service.route_to(url, through_service_url=False))
    return list(dict.fromkeys(routes))


def _broker_of(route: Route) -> Address:
    return route.proxy_to or route.addresses[0]


def _names_to_look_up(layout: Layout) -> Iterator[str]:
    yield from (segment._name for segment in layout.active)
    # A made-up segment has an owner too, which reveals brokers that serve none of the real ones.
    stem = layout.active[0]._name.rpartition("-")[0]
    yield from (f"{stem}-{n}" for n in itertools.count(max(layout.segments) + 1))


async def _ask_for_layout(session: Session, connection: Connection) -> schema.Dag | None:
    """Fetch the DAG anew, or return None if the broker gives none in time.

    This opens a watch of its own, since a broker pushes nothing when only the controller changes.
    """
    watch_id = session.pool.new_id()
    answer: schema.Dag | None = None
    answered = trio.Event()

    def on_frame(frame: Frame) -> None:
        nonlocal answer
        if isinstance(frame.command, schema.ScalableTopicUpdate):
            answer = frame.command.dag if frame.command.HasField("dag") else None
            answered.set()

    connection.listen(watch_id, on_frame)
    connection.send(
        schema.ScalableTopicLookup(
            session_id=watch_id, topic=session.status.topic, create_if_missing=False
        )
    )
    deadline = connection.set_deadline(session.pool.settings.request_timeout, answered.set)
    try:
        await answered.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
    finally:
        deadline.cancel()
        connection.stop_listening(watch_id)
        connection.send(schema.ScalableTopicClose(session_id=watch_id))
    return answer


# Finding out why a join was denied.


async def _raise_true_cause(
    session: Session, connection: Connection, layout: Layout, subscription: str, denial: Exception
) -> NoReturn:
    """Raise the AuthError that explains a denied join, or else the denial itself.

    Under `subscriptionAuthMode=Prefix`, the denial of a join reads like a transient fault. The
    denial of a reader whose name begins in the same way names the policy. Any broker gives that
    answer, since it checks the permission before it looks for the segment.
    """
    consumer_id = session.pool.new_id()
    probe = schema.Subscribe(
        topic=layout.active[0]._name,
        subscription=f"{subscription}-reader-{consumer_id}",
        subType=SubType.SHARED,
        consumer_id=consumer_id,
        durable=False,
        start_message_id=message_id(LATEST),
        force_topic_creation=False,
    )
    try:
        await connection.call(probe, session.about, schema.Success)
    except DagwatchError as error:
        if isinstance(error, AuthError):
            raise
    finally:
        session.send_close(connection, schema.CloseConsumer(consumer_id=consumer_id))
    raise denial
