"""Where a topic's controller can be reached."""

import itertools
from collections.abc import Iterator

import trio

from .._link.connection import Connection
from .._link.link import Route
from .._link.session import Session
from .._model.addresses import Address, parse_service_url
from .._model.layout import Layout
from .._protocol import schema
from .._protocol.frames import Frame

_MAX_LOOKUPS = 32


async def find_controller(session: Session, connection: Connection, layout: Layout) -> list[Route]:
    """The routes to try, of which there may be none. Raises ValueError for a bad URL."""
    dag = await _ask_for_layout(session, connection)
    if dag is None:
        return []
    requires_tls = session.supervisor.settings.security.requires_tls
    url = dag.controller_broker_url_tls if requires_tls else dag.controller_broker_url
    if not url:
        return await _search(session, connection, layout, dag) if requires_tls else []
    # Only the lookup of a segment tells whether brokers are reached through a proxy.
    owner = await _look_up(session, connection, layout.active[0]._name)
    return [session.route_to(url, through_service_url=owner.proxy_through_service_url)]


async def _search(
    session: Session, connection: Connection, layout: Layout, dag: schema.Dag
) -> list[Route]:
    """Pulsar 5.0.1 gives only the controller's plaintext URL, but a lookup gives both of an owner.

    Failing a match, any broker that the user or a lookup has named may be the one. A port is never
    guessed, since the token would go there.
    """
    settings, plain_url = session.supervisor.settings, dag.controller_broker_url
    routes: dict[Route, None] = {}
    for name in itertools.islice(_names_to_look_up(layout), _MAX_LOOKUPS):
        owner = await _look_up(session, connection, name)
        route = session.route_to_owner(owner)
        if plain_url and owner.brokerServiceUrl == plain_url:
            return [route]
        if plain_url and route.proxy_to and not route.proxy_to.is_tls:
            return [session.route_to(plain_url, through_service_url=True)]  # as the proxy dials it
        routes[route] = None
    routes.update((Route((each,)), None) for each in settings.addresses)
    # In a new order each time, so that a broker that is down does not always end the round.
    shuffled = settings.backoff.rng.sample(list(routes), len(routes))
    host = parse_service_url(plain_url)[0].host if plain_url else None
    return sorted(shuffled, key=lambda route: _broker_of(route).host != host)


def _broker_of(route: Route) -> Address:
    return route.proxy_to or route.addresses[0]


def _names_to_look_up(layout: Layout) -> Iterator[str]:
    yield from (segment._name for segment in layout.active)
    # A made-up segment has an owner too, which reveals brokers that serve none of the real ones.
    stem = layout.active[0]._name.rpartition("-")[0]
    yield from (f"{stem}-{n}" for n in itertools.count(max(layout.segments) + 1))


async def _look_up(session: Session, connection: Connection, name: str) -> schema.LookupResponse:
    return await connection.call(schema.Lookup(topic=name), session.about, schema.LookupResponse)


async def _ask_for_layout(session: Session, connection: Connection) -> schema.Dag | None:
    """On a watch of its own, since a new controller is no change that a broker would push."""
    watch_id = session.supervisor.new_id()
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
            session_id=watch_id, topic=session.health.topic, create_if_missing=False
        )
    )
    try:
        with trio.move_on_after(session.supervisor.settings.request_timeout):
            await answered.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
    finally:
        connection.stop_listening(watch_id)
        connection.send(schema.ScalableTopicClose(session_id=watch_id))
    return answer
