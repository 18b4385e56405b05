"""The simulator's proxy and listeners, as a bare connection meets them."""

import json
from contextlib import asynccontextmanager

import pytest

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import LookupResult, MetadataResult, ServerError
from tests.support.credentials import Authority
from tests.support.gateways import (
    assert_behaves_as_a_proxy,
    authority_of,
    open_bare,
    request_once,
)
from tests.support.raw_consuming import first_segment
from tests.support.replay import SEED

TOPIC, SEGMENT = "topic://public/default/orders", first_segment("orders")
STATS = "/admin/v2/scalable/public/default/orders/stats"


@asynccontextmanager
async def open_cluster(brokers=2, **options):
    async with broker_sim.open_simulator(
        in_memory=True, seed=SEED, brokers=brokers, **options
    ) as sim:
        sim.create("orders")
        yield sim


@pytest.fixture
async def sim():
    async with open_cluster(proxy=True) as sim:
        yield sim


def url_of(sim, wire):
    return (sim.url if wire == "ws" else sim.pulsar_url).partition(",")[0]


def lookup(**fields):
    return schema.Lookup(topic=SEGMENT, request_id=1, **fields)


async def owner(url):
    async with open_bare(url) as bare:
        return authority_of((await bare.ask(lookup())).brokerServiceUrl)


async def test_it_serves_lookups_itself_and_bridges_all_else(sim, url):
    await assert_behaves_as_a_proxy(url, "orders")
    assert sim.violations == [
        "a proxy accepts no command of ScalableTopicLookup on a connection whose Connect had no "
        "proxy_to_broker_url"
    ]
    sim.violations.clear()


@pytest.mark.parametrize("brokers", [1, 2])
async def test_no_broker_can_be_reached_directly(wire, brokers):
    async with open_cluster(brokers, proxy=True) as sim:
        assert "," not in sim.url + sim.pulsar_url
        async with open_bare(url_of(sim, wire), bridge="") as bare:
            named = await bare.ask(lookup())
        assert not named.proxy_through_service_url
        with pytest.raises(ConnectionError):
            async with open_bare(named.brokerServiceUrl):
                pass


async def test_a_bridge_ends_without_a_word_when_its_broker_is_down(sim, url):
    sim.move_segment("orders", 0, to=1)
    target = await owner(url)
    async with open_bare(url) as lookups:
        async with open_bare(url, bridge=target) as bridged:
            sim.kill(0)
            assert isinstance(await bridged.ask(schema.Ping()), schema.Pong)
            sim.restart(0)
            sim.kill(1)
            assert await bridged.ends()
        async with open_bare(url, bridge=target) as bridged:
            assert bridged.greeting is None
        for _ in range(2):
            async with open_bare(url, bridge="") as bridged:
                assert bridged.greeting.feature_flags.supports_scalable_topics
        assert authority_of((await lookups.ask(lookup())).brokerServiceUrl) != target


async def test_it_stays_up_and_refuses_while_no_broker_is(sim, url):
    with sim.outage():
        async with open_bare(url) as bare:
            reply = await bare.ask(lookup())
            assert (reply.response, reply.error) == (
                LookupResult.FAILED,
                ServerError.ServiceNotReady,
            )
            reply = await bare.ask(schema.PartitionedMetadata(topic="any", request_id=2))
            assert reply.response == MetadataResult.FAILED
        async with open_bare(url, bridge="") as bare:
            assert bare.greeting is None
        assert (await request_once(sim.admin_url, STATS)).status == 502


async def test_its_outage_ends_every_connection_and_moves_no_segment(sim, url):
    before = await owner(url)
    async with open_bare(url) as lookups, open_bare(url, bridge="") as bridged:
        with sim.proxy_outage():
            assert (await lookups.ends(), await bridged.ends()) == (True, True)
            with pytest.raises(ConnectionError):
                await owner(url)
            with pytest.raises(ConnectionError):
                await request_once(sim.admin_url, STATS)
    assert await owner(url) == before


async def test_a_cut_of_one_broker_spares_the_connection_for_lookups(sim, url):
    sim.move_segment("orders", 0, to=1)
    async with open_bare(url) as lookups, open_bare(url, bridge=await owner(url)) as bridged:
        sim.cut(1)
        assert await bridged.ends()
        sim.refuse_next("lookup", "TooManyRequests")
        assert (await lookups.ask(lookup())).error == ServerError.TooManyRequests
        sim.cut()
        assert await lookups.ends()


async def test_its_admin_port_follows_redirects(sim):
    sim.move_controller("orders", to=1)
    for _ in range(2):  # once through each broker
        response = await request_once(sim.admin_url, STATS)
        assert json.loads(response.body)["controllerBroker"].startswith("broker-1.")


@pytest.mark.parametrize("bridge", [None, ""])
async def test_tls_ends_at_it_and_tokens_are_checked_and_renewed(wire, bridge):
    authority = Authority()
    options = {"ssl_context": authority.server(), "tokens": {"old": 10, "new": 100}}
    async with open_cluster(proxy=True, **options) as sim:
        url, how = url_of(sim, wire), {"bridge": bridge, "ssl_context": authority.client()}
        async with open_bare(url, token="wrong", **how) as bare:
            assert bare.greeting.error == ServerError.AuthenticationError
        async with open_bare(url, token="old", **how) as bare:
            assert isinstance(await bare.receive(), schema.AuthChallenge)
            renewed = schema.AuthData(auth_method_name="token", auth_data=b"new")
            await bare.send(schema.AuthResponse(response=renewed))
            reply = await bare.ask(lookup())
    assert reply.brokerServiceUrl.startswith(f"{wire}://broker-")
    assert reply.brokerServiceUrlTls == (reply.brokerServiceUrl if bridge is None else "")


@pytest.mark.parametrize("brokers", [1, 2])
async def test_only_a_lookup_for_the_external_listener_names_a_reachable_address(wire, brokers):
    async with open_cluster(brokers, listeners=True) as sim:
        sim.move_segment("orders", 0, to=0)
        sim.move_controller("orders", to=0)
        async with open_bare(url_of(sim, wire)) as bare:
            default, internal, external, unknown = [
                await bare.ask(lookup(advertised_listener_name=name))
                for name in (None, "internal", "external", "other")
            ]
            dag = (await bare.ask(schema.ScalableTopicLookup(session_id=1, topic=TOPIC))).dag
        assert external.brokerServiceUrl == url_of(sim, wire)
        assert not default.proxy_through_service_url
        assert default == internal
        assert dag.controller_broker_url == internal.brokerServiceUrl
        assert dag.segment_brokers[0].broker_url == internal.brokerServiceUrl
        assert unknown.error == ServerError.ServiceNotReady
        assert unknown.message.endswith("does not have 'other' listener configured.")
        with pytest.raises(ConnectionError):
            async with open_bare(internal.brokerServiceUrl):
                pass


async def test_a_redirect_to_the_controller_names_its_internal_listener():
    async with open_cluster(listeners=True) as sim:
        sim.move_controller("orders", to=1)
        response = await request_once(sim.admin_url.partition(",")[0], STATS)
    assert response.status == 307
    assert response.location.startswith("http://broker-1.internal.")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"proxy": True, "listeners": True}, "choose one"),
        ({"proxy": "localhost:6650"}, "proxy must be True or False"),
        ({"listeners": ["external"]}, "listeners must be True or False"),
    ],
)
async def test_a_mistake_in_the_options_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        async with open_cluster(**options):
            pass


async def test_an_outage_of_a_proxy_that_is_not_there_is_refused():
    async with open_cluster() as sim:
        with pytest.raises(ValueError, match=r"open_simulator\(proxy=True\)"), sim.proxy_outage():
            pass


async def test_a_transaction_is_served_on_a_bridged_connection(sim):
    async with dagwatch.open_client(sim.pulsar_url) as client, client.open_transaction():
        assert sim.open_transactions == 1
    assert sim.open_transactions == 0
