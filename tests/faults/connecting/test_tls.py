"""A client that starts with TLS verifies each peer, and never goes on without it."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest
import trio

import broker_sim
import dagwatch
from broker_sim._serving.peer import Peer
from tests.support.credentials import Authority
from tests.support.tap import open_listener
from tests.support.waiting import take, values

AUTHORITY = Authority()
TRUSTING = {"token": "the-one-token", "ssl_context": AUTHORITY.client()}


def open_secured(context=None, **options):
    return broker_sim.open_simulator(
        in_memory=True,
        ssl_context=context or AUTHORITY.server(),
        tokens={TRUSTING["token"]: 3600},
        **options,
    )


def url_of(sim, wire):
    return sim.url if wire == "ws" else sim.pulsar_url


async def connect(url, **options):
    async with dagwatch.open_client(url, **options):
        pass


async def ask_admin(url, **options):
    async with dagwatch.open_admin(url, **options) as admin:
        await admin.topics("public/default")


@pytest.fixture(params=["url", "pulsar_url", "admin_url"])
def reach(request):
    """Use one of a simulator's three ports, perhaps under another URL."""
    attempt = ask_admin if request.param == "admin_url" else connect
    return lambda sim, change=str, **options: attempt(
        change(getattr(sim, request.param)), **options
    )


@asynccontextmanager
async def plaintext_bystander():
    """Yields an address, and fails if anyone dials it."""
    dialled = []

    async def serve(stream):
        dialled.append(stream)
        await stream.aclose()

    async with open_listener(serve, memory=True) as address:
        yield address
    assert dialled == []


async def test_everything_works_on_a_cluster_that_names_its_controllers_in_plaintext(wire):
    async with open_secured(brokers=3) as sim:
        first_broker = url_of(sim, wire).partition(",")[0]
        async with (
            dagwatch.open_admin(sim.admin_url, **TRUSTING) as admin,
            dagwatch.open_client(first_broker, admin_url=sim.admin_url, **TRUSTING) as client,
        ):
            for topic in "abc":  # controllers go to the brokers in turn
                await admin.create(topic, 3)
                async with (
                    client.open_producer(topic) as producer,
                    client.open_stream_consumer(topic, "s") as consumer,
                ):
                    await producer.send(topic.encode())
                    assert values(await take(consumer, 1)) == [topic.encode()]


async def test_a_controller_that_owns_no_segment_is_found_among_the_listed_brokers(wire):
    async with (
        open_secured(brokers=5) as sim,
        dagwatch.open_client(url_of(sim, wire), admin_url=sim.admin_url, **TRUSTING) as client,
    ):
        for topic in "abcde":
            async with client.open_stream_consumer(topic, "s", create=True) as consumer:
                sim.append(topic, 0, [b"found"])
                assert values(await take(consumer, 1)) == [b"found"]


async def test_a_controller_that_nobody_has_named_is_not_guessed(wire):
    async with open_secured(brokers=5) as sim:
        first_broker = url_of(sim, wire).partition(",")[0]
        async with dagwatch.open_client(
            first_broker, admin_url=sim.admin_url, **TRUSTING
        ) as client:
            with pytest.raises(dagwatch.BrokerError, match="list every broker in url"):  # noqa: PT012
                for topic in "abcde":
                    async with client.open_stream_consumer(topic, "s", create=True):
                        pass


async def test_a_lookup_that_offers_only_plaintext_is_refused(wire, monkeypatch):
    async with plaintext_bystander() as bystander, open_secured(brokers=2) as sim:
        monkeypatch.setattr(Peer, "url_of", lambda *_: f"{wire}://{bystander}")
        monkeypatch.setattr(Peer, "tls_url_of", lambda *_: None)
        async with dagwatch.open_client(url_of(sim, wire), **TRUSTING) as client:
            with pytest.raises(dagwatch.ProtocolError, match=f"{bystander} is not encrypted"):
                async with client.open_producer("orders", create=True):
                    pass


async def test_an_admin_redirect_to_plaintext_is_refused():
    async def redirect(stream):
        context = AUTHORITY.server()
        async with trio.SSLStream(stream, context, server_side=True, https_compatible=True) as tls:
            await tls.receive_some()
            await tls.send_all(f"HTTP/1.1 307 X\r\nLocation: http://{bystander}/\r\n".encode())
            await tls.send_all(b"Content-Length: 0\r\n\r\n")

    async with plaintext_bystander() as bystander, open_listener(redirect, memory=True) as address:
        with pytest.raises(dagwatch.ProtocolError, match=f"{bystander} is not encrypted"):
            await ask_admin(f"https://{address}", **TRUSTING)


async def test_options_that_would_go_plaintext_in_silence_are_refused(wire):
    tls = "wss" if wire == "ws" else "pulsar+ssl"
    async with plaintext_bystander() as bystander:
        with pytest.raises(ValueError, match="not encrypted"):
            await connect(f"{wire}://{bystander}", **TRUSTING)
        with pytest.raises(ValueError, match="not encrypted"):
            await ask_admin(f"http://{bystander}", **TRUSTING)
        with pytest.raises(ValueError, match=f"http://{bystander} is not encrypted"):
            await connect(f"{tls}://{bystander}", admin_url=f"http://{bystander}", **TRUSTING)


@pytest.mark.parametrize(
    ("server", "client", "words"),
    [
        (AUTHORITY.server(), None, "not trusted.*name the authority"),
        (Authority().server(), AUTHORITY.client(), "not trusted.*name the authority"),
        (AUTHORITY.server("other.invalid"), AUTHORITY.client(), "mismatch.*use a host name"),
        (
            AUTHORITY.server(not_after=datetime(2020, 1, 1, tzinfo=UTC)),
            AUTHORITY.client(),
            "has expired; renew it",
        ),
        (AUTHORITY.server(verify_clients=True), AUTHORITY.client(), "wants a client certificate"),
    ],
)
async def test_a_failed_verification_names_its_remedy(reach, server, client, words):
    async with open_secured(server) as sim:
        with pytest.raises(dagwatch.ConnectError, match=words):
            await reach(sim, token=TRUSTING["token"], ssl_context=client)


async def test_a_client_certificate_is_presented(reach):
    async with open_secured(AUTHORITY.server(verify_clients=True)) as sim:
        with pytest.raises(dagwatch.AuthError, match="no token"):  # so it got past TLS
            await reach(sim, ssl_context=AUTHORITY.client("app"))


async def test_plaintext_against_a_tls_port_suggests_tls(reach):
    def without_tls(url):
        return url.replace("+ssl:", ":").replace("s://", "://")

    async with open_secured() as sim:
        with pytest.raises(dagwatch.DagwatchError, match="expects TLS"):
            await reach(sim, without_tls)


async def test_tls_against_a_plaintext_port_suggests_plaintext(reach):
    def with_tls(url):
        return url.replace("://", "+ssl://" if url.startswith("pulsar") else "s://")

    async with broker_sim.open_simulator(in_memory=True, strict=False) as sim:
        with pytest.raises(dagwatch.ConnectError, match="did not answer in TLS"):
            await reach(sim, with_tls, **TRUSTING)


async def test_an_idle_connection_lasts_and_a_lost_one_comes_back(wire, events):
    async with (
        open_secured() as sim,
        dagwatch.open_client(url_of(sim, wire), on_event=events, **TRUSTING) as client,
        client.open_producer("orders", create=True) as producer,
    ):
        await trio.sleep(300)
        assert events == []
        with sim.outage():
            await events.wait_for(dagwatch.Reconnecting)
        await producer.send(b"again")
        assert values(sim.messages("orders")) == [b"again"]
