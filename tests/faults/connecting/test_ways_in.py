"""A client reaches a cluster through a proxy or an external listener as it does a bare broker."""

from contextlib import AsyncExitStack
from itertools import pairwise

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch import Disconnected, Reconnected, Reconnecting
from dagwatch._protocol import schema
from dagwatch._protocol.codes import LookupResult, ServerError
from dagwatch.testing import force_close
from tests.support.credentials import Authority
from tests.support.replay import SEED
from tests.support.tap import open_tap
from tests.support.waiting import epoch, first, take, values

AUTHORITY = Authority()
WAYS = {"proxy": ({"proxy": True}, {}), "listener": ({"listeners": True}, {"listener": "external"})}


def open_cluster(**options):
    return broker_sim.open_simulator(in_memory=True, seed=SEED, brokers=3, **options)


def url_of(sim, wire):
    return sim.url if wire == "ws" else sim.pulsar_url


def every_admin(sim):
    return sim.admin_url if sim._proxy else sim._url_of_all("http")


@pytest.fixture
async def sim():
    async with open_cluster(proxy=True) as sim:
        sim.create("orders")
        yield sim


async def enter(block):
    async with block:
        pass


async def send_one(client):
    async with client.open_producer("orders") as producer:
        await producer.send(b"one")


def refusing_connections(tap, condition, code, reason):
    def answer(line, frame):
        if condition(frame.command):
            line.to_client(schema.Error(request_id=2**64 - 1, error=code, message=reason))
            line.hang_up()
        else:
            line.to_broker(frame)

    return tap.on_request(schema.Connect, answer)


def is_bridged(connect):
    return connect.HasField("proxy_to_broker_url")


@pytest.mark.parametrize("secured", [False, True], ids=["plain", "secured"])
@pytest.mark.parametrize("controller", range(3))
@pytest.mark.parametrize("way", WAYS)
async def test_every_object_works_on_a_cluster(way, controller, secured, wire, events):
    cluster, options = WAYS[way]
    if secured:
        cluster = {**cluster, "ssl_context": AUTHORITY.server(), "tokens": {"the-token": 3600}}
        options = {**options, "ssl_context": AUTHORITY.client(), "token": "the-token"}
    sent = [b"%d" % n for n in range(20)]
    async with open_cluster(**cluster) as sim:
        sim.create("orders", 4)
        sim.move_controller("orders", to=controller)
        async with (
            dagwatch.open_client(
                url_of(sim, wire), admin_url=every_admin(sim), on_event=events, **options
            ) as client,
            client.open_namespace_watch("public/default") as names,
            client.open_watch("orders") as watch,
            client.open_producer("orders") as producer,
            client.open_queue_consumer("orders", "queue") as queue,
            client.open_stream_consumer("orders", "stream") as stream,
            client.open_checkpoint_consumer("orders", start="earliest") as reader,
        ):
            for number, value in enumerate(sent):
                await producer.send(value, key=f"key-{number}")
                if number == 10:
                    sim.split("orders", 0)
            await epoch(watch, 1)
            sim.create("refunds")
            await first(names, lambda topics: len(topics) == 2)
            for consumer in (queue, stream, reader):
                taken = [(await take(consumer, 1, ack=consumer is not reader))[0] for _ in sent]
                assert sorted(values(taken)) == sorted(sent)
    assert not events.of(Disconnected)


async def test_a_classic_topic_works_through_a_proxy(sim, client):
    sim.create_classic("legacy", 2)
    async with (
        client.open_producer("legacy") as producer,
        client.open_queue_consumer("legacy", "work") as consumer,
    ):
        await producer.send(b"old")
        assert values(await take(consumer, 1)) == [b"old"]


@pytest.mark.parametrize("controller", range(3))
async def test_only_lookups_use_a_connection_that_is_not_bridged(sim, tap, client, controller):
    sim.move_controller("orders", to=controller)
    await enter(client.open_stream_consumer("orders", "work"))
    for line in tap.lines:
        kinds = {type(command) for command in line.requests} - {schema.Connect, schema.Ping}
        assert (
            schema.Lookup not in kinds if is_bridged(line.requests[0]) else kinds <= {schema.Lookup}
        )
    assert tap.requests(schema.Lookup)


@pytest.mark.parametrize("what", ["proxy_outage", "outage"])
async def test_an_outage_is_one_series_of_growing_delays(sim, tap, client, events, what):
    async with client.open_producer("orders", send_timeout=None) as producer:
        with getattr(sim, what)():
            await producer.enqueue(b"kept")
            await trio.sleep(600)
        await producer.flush()
    delays = [event.delay for event in events.of(Reconnecting)]
    assert 0.1 <= min(delays) <= 0.2
    assert all(15 <= delay <= 30 for delay in delays[-15:])
    assert len(delays) < 50
    assert len(tap.dial_times) < 60
    assert (len(events.of(Disconnected)), len(events.of(Reconnected))) == (1, 1)
    assert len({lookup.session_id for lookup in tap.requests(schema.ScalableTopicLookup)}) == 1
    assert values(sim.messages("orders")) == [b"kept"]


async def test_the_backoff_starts_afresh_after_each_outage_of_the_proxy(sim, producer):
    for _ in range(12):
        with sim.proxy_outage():
            start = trio.current_time()
        await producer.send(b"again")
        assert trio.current_time() - start < 1


async def test_a_stream_goes_on_as_the_brokers_behind_a_proxy_die_in_turn(sim, client, producer):
    async with client.open_stream_consumer("orders", "work") as consumer:
        for broker in range(3):
            with sim.outage(broker):
                await producer.send(b"%d" % broker)
                assert values(await take(consumer, 1)) == [b"%d" % broker]
                await consumer.commit()


async def test_force_close_ends_the_bridged_connection(sim, watch, events):
    await force_close(watch)
    sim.split("orders", 0)
    await epoch(watch, 1)
    assert len(events.of(Disconnected)) == 1


async def test_a_proxy_without_brokers_fails_the_open_at_once(sim, url):
    with sim.outage(), trio.fail_after(1), pytest.raises(dagwatch.ConnectError) as caught:
        await enter(dagwatch.open_client(url))
    assert "check that a broker is running behind that address" in str(caught.value)


@pytest.mark.parametrize(
    ("version", "code", "error", "words"),
    [
        ("4.0.8", "AuthenticationError", dagwatch.UnsupportedBrokerError, "proxy at .* too old"),
        ("5.0.1", "AuthenticationError", dagwatch.AuthError, "no token was given"),
        (
            "4.0.8",
            "ServiceNotReady",
            dagwatch.UnsupportedBrokerError,
            r"proxy at .*4\.0\.8\) is too old",
        ),
        ("5.0.1", "ServiceNotReady", dagwatch.ConnectError, "a broker is running behind"),
    ],
)
async def test_a_refused_bridge_is_blamed_on_an_old_proxy_only(tap, version, code, error, words):
    def name_the_version(line, frame):
        frame.command.server_version = f"Pulsar Server{version}"
        line.to_client(frame)

    with (
        tap.on_reply(schema.Connected, name_the_version),
        refusing_connections(tap, is_bridged, ServerError[code], "refused by the test"),
        trio.fail_after(1),
        pytest.raises(error, match=words),
    ):
        await enter(dagwatch.open_client(tap.url))


async def test_an_old_broker_behind_a_proxy_fails_the_open(tap):
    def withhold_the_feature(line, frame):
        frame.command.feature_flags.supports_scalable_topics = False
        line.to_client(frame)

    with (
        tap.on_reply(schema.Connected, withhold_the_feature),
        trio.fail_after(1),
        pytest.raises(dagwatch.UnsupportedBrokerError, match="no older proxy"),
    ):
        await enter(dagwatch.open_client(tap.url))


async def test_a_limit_on_connections_fails_an_open_and_is_an_outage_later(tap, producer, events):
    reason = "Reached the maximum number of connections"
    with refusing_connections(tap, lambda _: True, ServerError.NotAllowedError, reason):
        with pytest.raises(dagwatch.BrokerError, match="maxConcurrentInbound") as caught:
            await enter(dagwatch.open_client(tap.url))
        assert caught.value.retryable
        tap.cut()
        await events.wait_for(Reconnecting, 5)
    await producer.send(b"room again")


@pytest.mark.parametrize("controller", range(3))
async def test_an_open_waits_for_a_proxy_that_limits_lookups(sim, tap, client, controller):
    refused_at = []

    def limit(line, frame):
        if len(refused_at) == 4:
            line.to_broker(frame)
            return
        refused_at.append(trio.current_time())
        line.to_client(
            schema.LookupResponse(
                request_id=frame.command.request_id,
                response=LookupResult.FAILED,
                error=ServerError.TooManyRequests,
            )
        )

    sim.move_controller("orders", to=controller)
    with tap.on_request(schema.Lookup, limit):
        await enter(client.open_stream_consumer("orders", "work"))
    assert len(refused_at) == 4
    assert all(later - earlier >= 0.1 for earlier, later in pairwise(refused_at))


@pytest.mark.parametrize("fail_fast", [True, False])
async def test_an_unknown_listener_fails_the_open_by_name(fail_fast):
    async with open_cluster(listeners=True) as sim:
        sim.create("orders")
        sim.move_segment("orders", 0, to=1)
        async with dagwatch.open_client(sim.url, listener="outer", fail_fast=fail_fast) as client:
            with trio.fail_after(1), pytest.raises(dagwatch.BrokerError) as caught:
                await send_one(client)
    assert "'outer'" in str(caught.value)
    assert "listener=" in str(caught.value)
    assert not caught.value.retryable


async def test_an_unreachable_owner_suggests_a_listener():
    async with open_cluster(listeners=True) as sim, dagwatch.open_client(sim.url) as client:
        sim.create("orders")
        with pytest.raises(dagwatch.ConnectError, match="choose another with listener="):
            await enter(client.open_producer("orders"))


@pytest.mark.parametrize("controller", [1, 2])
async def test_the_controller_is_found_when_the_port_implies_the_listener(controller, monkeypatch):
    def as_a_bound_port_would(self, name, *, authoritative=False):
        return schema.Lookup(
            topic=name, authoritative=authoritative, advertised_listener_name="external"
        )

    monkeypatch.setattr("dagwatch._session.lookup.LookupService.command", as_a_bound_port_would)
    async with open_cluster(listeners=True) as sim, dagwatch.open_client(sim.url) as client:
        sim.create("orders")
        sim.move_segment("orders", 0, to=1)
        sim.move_controller("orders", to=controller)
        sim.append("orders", 0, [b"found"])
        async with client.open_stream_consumer("orders", "work") as consumer:
            assert values(await take(consumer, 1)) == [b"found"]


async def test_a_listed_broker_that_is_down_does_not_end_the_search_for_the_controller():
    async with open_cluster(listeners=True) as sim:
        sim.create("orders")
        sim.move_segment("orders", 0, to=0)
        sim.move_controller("orders", to=2)
        sim.kill(1)
        for number in range(8):  # the candidates come in a random order
            async with dagwatch.open_client(sim.url, listener="external") as client:
                await enter(client.open_stream_consumer("orders", f"work-{number}"))


async def test_members_do_not_wait_out_the_backoff_of_a_candidate_that_is_down(events):
    async with open_cluster(listeners=True) as sim, AsyncExitStack() as stack:
        sim.create("orders")
        sim.move_segment("orders", 0, to=0)
        sim.move_controller("orders", to=2)
        sim.kill(1)
        block = dagwatch.open_client(sim.url, listener="external", on_event=events)
        client = await stack.enter_async_context(block)
        for number in range(10):
            await stack.enter_async_context(client.open_stream_consumer("orders", f"work-{number}"))
        for _ in range(6):
            events.clear()
            sim.cut(2)
            await trio.sleep(2)
            assert len(events.of(dagwatch.Reconnected)) == 10


async def test_an_admin_call_finds_the_controller_among_the_given_addresses():
    async with open_cluster(listeners=True) as sim:
        sim.create("orders")
        sim.move_controller("orders", to=2)
        async with dagwatch.open_admin(every_admin(sim)) as admin:
            assert (await admin.split("orders", 0)).epoch == 1
        async with dagwatch.open_admin(sim.admin_url.split(",")[0]) as admin:
            with pytest.raises(dagwatch.ConnectError, match=r"redirected.*list every broker"):
                await admin.split("orders", 1)


async def test_a_bare_broker_costs_one_connection_for_watches_and_lookups():
    async with broker_sim.open_simulator(in_memory=True) as sim, open_tap(sim.url) as tap:
        async with dagwatch.open_client(tap.url) as client:
            await enter(client.open_producer("orders", create=True))
        assert [line.carries_data for line in tap.lines] == [False, True]
