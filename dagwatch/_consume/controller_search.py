"""Where a topic's controller can be reached.

Pulsar 5.0.1 names the controller by the plaintext address of its internal listener. That will do
where lookups name brokers in the same way. Under TLS or another listener, the candidates are the
brokers that lookups or the user have named, and each is asked in turn until one accepts the join.
A port is never guessed, since the token would go there.
"""

import itertools
from collections.abc import Iterator

import trio

from .._model.addresses import Address, parse_service_url
from .._model.layout import Layout
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.frames import Frame
from .._session.pool import visit
from .._session.reconnect import Route
from .._session.session import Session

_MAX_LOOKUPS = 32


async def find_controller(session: Session, connection: Connection, layout: Layout) -> list[Route]:
    """The routes to try, of which there may be none. Raises ValueError for a bad URL."""
    dag = await _ask_for_layout(session, connection)
    settings = session.pool.settings
    if dag is None or not (dag.controller_broker_url or settings.security.requires_tls):
        return []
    # The layout's owners may be out of date, so they only say which candidate to ask first.
    at_controller = {
        layout.segments[each.segment_id]._name
        for each in dag.segment_brokers
        if each.broker_url == dag.controller_broker_url and each.segment_id in layout.segments
    }
    is_likely: dict[Route, bool] = {}
    async with visit(session.pool.lookups) as via:
        for name in itertools.islice(_names_to_look_up(layout), _MAX_LOOKUPS):
            owner = await via.call(session.lookup_of(name), session.about, schema.LookupResponse)
            if route := _certain_route(session, dag, owner):
                return [route]
            route = session.route_to_owner(owner)
            is_likely[route] = is_likely.get(route, False) or name in at_controller
    return _rank_candidates(session, dag, is_likely)


def _certain_route(session: Session, dag: schema.Dag, owner: schema.LookupResponse) -> Route | None:
    """The controller's route, if the answer to this lookup settles it."""
    route = session.route_to_owner(owner)
    if dag.controller_broker_url and owner.brokerServiceUrl == dag.controller_broker_url:
        return route
    # Behind a proxy, it is the proxy's own use of TLS that decides the port.
    is_tls = _broker_of(route).is_tls
    url = dag.controller_broker_url_tls if is_tls else dag.controller_broker_url
    is_same_listener = any(
        each.broker_url == owner.brokerServiceUrl for each in dag.segment_brokers
    )
    if url and (route.proxy_to or is_same_listener):
        return session.route_to(url, through_service_url=owner.proxy_through_service_url)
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
        routes.append(session.route_to(url, through_service_url=False))
    return list(dict.fromkeys(routes))


def _broker_of(route: Route) -> Address:
    return route.proxy_to or route.addresses[0]


def _names_to_look_up(layout: Layout) -> Iterator[str]:
    yield from (segment._name for segment in layout.active)
    # A made-up segment has an owner too, which reveals brokers that serve none of the real ones.
    stem = layout.active[0]._name.rpartition("-")[0]
    yield from (f"{stem}-{n}" for n in itertools.count(max(layout.segments) + 1))


async def _ask_for_layout(session: Session, connection: Connection) -> schema.Dag | None:
    """On a watch of its own, since a new controller is no change that a broker would push."""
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
