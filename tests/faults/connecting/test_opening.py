"""The first attempt fails fast, and says where."""

from contextlib import asynccontextmanager

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.tap import open_listener
from tests.support.waiting import epoch


@asynccontextmanager
async def fails_after(seconds, error, match):
    start = trio.current_time()
    with pytest.raises(error, match=match):
        yield
    assert trio.current_time() - start == pytest.approx(seconds, abs=0.01)


async def enter(opening):
    async with opening:
        pass


async def stay_silent(stream):
    await trio.sleep_forever()


async def test_a_refused_connection_fails_at_once(sim, url, events):
    with sim.outage():
        async with fails_after(0, dagwatch.ConnectError, f"{url}: Connection refused"):
            await enter(dagwatch.open_client(url, on_event=events))
    assert events == []


async def test_a_peer_that_hangs_up_fails_at_once(tap):
    with tap.refusing():
        async with fails_after(0, dagwatch.ConnectError, tap.url):
            await enter(dagwatch.open_client(tap.url))
    assert len(tap.dial_times) == 1


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        b"\0\0\0\x05abcde",
        b"HTTP/1.1 101 x\r\nSec-WebSocket-Protocol: \xff\r\n\r\n",
    ],
)
async def test_a_peer_that_is_no_broker_fails_at_once_and_may_be_retried(wire, answer):
    async def serve(stream):
        async with stream:
            await stream.receive_some()
            await stream.send_all(answer)

    async with open_listener(serve, memory=True) as address:
        with trio.fail_after(1), pytest.raises(dagwatch.DagwatchError, match=address) as caught:
            await enter(dagwatch.open_client(f"{wire}://{address}"))
    assert caught.value.retryable


async def test_silent_peers_fail_within_the_connect_timeout_together(wire):
    async with (
        open_listener(stay_silent, memory=True) as one,
        open_listener(stay_silent, memory=True) as other,
        fails_after(3, dagwatch.ConnectError, f"(?s){one} stayed silent.*{other} stayed silent"),
    ):
        await enter(
            dagwatch.open_client(f"{wire}://{one},{other}", connect_timeout=3, keepalive=0.5)
        )


async def test_nothing_is_sent_before_the_handshake_is_answered(tap):
    with tap.on_request(schema.Connect):
        async with fails_after(10, dagwatch.ConnectError, "stayed silent"):
            await enter(dagwatch.open_client(tap.url, keepalive=1))
    assert len(tap.service.requests) == 1


async def test_one_working_address_is_enough(url, wire):
    async with open_listener(stay_silent, memory=True) as silent:
        addresses = f"{wire}://{silent},nothing.in-memory.invalid:1,{url}"
        async with dagwatch.open_client(addresses) as client:
            assert client.statistics().connected


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (schema.Connected(server_version="4.0"), dagwatch.UnsupportedBrokerError, "Pulsar 5.0"),
        (
            schema.Error(request_id=0, error=ServerError.AuthenticationError, message="who?"),
            dagwatch.AuthError,
            "who",
        ),
        (schema.Pong(), dagwatch.ProtocolError, "answered the handshake with Pong"),
    ],
)
async def test_a_refused_handshake_says_why(tap, answer, error, words):
    def refuse(line, frame):
        line.to_client(answer)
        line.hang_up()

    with tap.on_request(schema.Connect, refuse):
        async with fails_after(0, error, f"{tap.url}.*{words}"):
            await enter(dagwatch.open_client(tap.url))


async def test_the_admin_port_is_no_broker(sim, wire):
    url = sim.admin_url.replace("http", wire, 1)
    async with fails_after(0, dagwatch.ProtocolError, url):
        await enter(dagwatch.open_client(url))


OPENERS = {
    "watch": lambda client: client.open_watch("orders"),
    "producer": lambda client: client.open_producer("orders"),
    "consumer": lambda client: client.open_queue_consumer("orders", "work"),
}
each_object = pytest.mark.parametrize("open_it", OPENERS.values(), ids=OPENERS)


@each_object
async def test_opening_in_an_outage_dials_at_once_and_fails_fast(tap, client, open_it):
    with tap.outage():
        await trio.sleep(600)
        async with fails_after(0, dagwatch.ConnectError, tap.url):
            await enter(open_it(client))
    start = trio.current_time()
    await enter(open_it(client))
    assert trio.current_time() == start


@each_object
async def test_a_refused_first_watch_is_not_retried(tap, client, open_it):
    with tap.answering_watches(error=ServerError.ServiceNotReady, message="starting"):
        async with fails_after(0, dagwatch.BrokerError, f"{tap.url} refused.*starting"):
            await enter(open_it(client))
        await trio.sleep(60)
    assert len(tap.requests(schema.ScalableTopicLookup)) == 1


@each_object
async def test_an_unanswered_first_watch_times_out(tap, client, open_it):
    with tap.on_request(schema.ScalableTopicLookup):
        async with fails_after(30, dagwatch.RequestTimeoutError, tap.url):
            await enter(open_it(client))


async def test_a_refused_subscription_fails_the_open(tap, client):
    with tap.refusing_requests(schema.Subscribe, ServerError.AuthorizationError):
        async with fails_after(0, dagwatch.AuthError, "segment 0"):
            await enter(OPENERS["consumer"](client))


async def test_a_segment_that_stays_unready_fails_the_open_with_the_reason(tap, client):
    with tap.refusing_requests(schema.Lookup, ServerError.ServiceNotReady, "still loading"):
        async with fails_after(40, dagwatch.RequestTimeoutError, "segment 0.*still loading"):
            await enter(OPENERS["producer"](client))


async def test_endless_redirects_are_bounded(tap, client):
    def redirect(line, frame):
        reply = schema.LookupResponse(request_id=frame.command.request_id, brokerServiceUrl=tap.url)
        line.to_client(reply)

    with tap.on_request(schema.Lookup, redirect):
        async with fails_after(0, dagwatch.ProtocolError, "redirected 20 times"):
            await enter(OPENERS["producer"](client))
    assert len(tap.requests(schema.Lookup)) == 21


async def test_a_subscription_that_cannot_be_registered_fails_the_open(url):
    admin_url = "http://nothing.in-memory.invalid:1"
    async with dagwatch.open_client(url, admin_url=admin_url) as client:
        async with fails_after(0, dagwatch.ConnectError, admin_url):
            await enter(OPENERS["consumer"](client))


async def test_a_consumer_without_an_admin_url_warns_of_pruning(url, caplog):
    async with dagwatch.open_client(url) as client:
        await enter(OPENERS["consumer"](client))
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "admin_url" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        *[
            "",
            " ",
            "a/b",
            "a/b/c/d",
            "a//c",
            "a b/c/d",
            "topic://orders",
            "é",
            "a%20b",
            "..",
            "x\n",
        ],
        *["non-persistent://a/b/c", "segment://a/b/c", "orders-partition-0", "x" * 256],
    ],
)
async def test_a_malformed_name_is_refused_before_anything_is_sent(tap, client, name):
    for open_it in (client.open_watch, client.open_producer):
        with pytest.raises(ValueError, match="topic"):
            open_it(name)
    await trio.sleep(1)
    assert len(tap.service.requests) == 1


async def test_other_wrong_arguments_are_refused_at_the_call(client):
    for call, error, words in [
        (lambda: client.open_watch(b"orders"), TypeError, "topic must be a str"),
        (lambda: client.open_watch("a=b", create=True), ValueError, "cannot be created"),
        (lambda: client.open_watch("a", create="no"), TypeError, "create"),
        (lambda: client.open_namespace_watch("public"), ValueError, "tenant/namespace"),
        (lambda: client.open_namespace_watch("a/b", properties={"n": 1}), TypeError, "'n'"),
        (lambda: client.open_producer("a", send_timeout=0), ValueError, "send_timeout"),
        (lambda: client.open_producer("a", name=""), ValueError, "name"),
        (lambda: client.open_queue_consumer("a", "x/y"), ValueError, "subscription"),
        (lambda: client.open_queue_consumer("a", "x;y"), ValueError, "subscription"),
        (lambda: client.open_queue_consumer("a", "x%41"), ValueError, "subscription"),
        (
            lambda: client.open_queue_consumer("a", "s", max_buffer_bytes=0),
            ValueError,
            "max_buffer",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


async def test_a_watch_moves_to_whichever_broker_is_left(wire):
    async with broker_sim.open_simulator(brokers=3, in_memory=True) as sim:
        url = sim.url if wire == "ws" else sim.pulsar_url
        async with (
            dagwatch.open_client(url) as client,
            client.open_watch("t", create=True) as watch,
        ):
            with sim.outage(0), sim.outage(1):
                sim.split("t", 0)
                with trio.fail_after(0.21):
                    await epoch(watch, 1)
