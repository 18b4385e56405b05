"""Tokens expire, their sources fail, and brokers repeat them."""

import logging
import math
import traceback

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import NO_REQUEST_ID, ServerError
from tests.support.tap import open_listener
from tests.support.waiting import take, values

FIRST, SECOND = "first-secret-4d1f9a", "second-secret-77be02"


@pytest.fixture
async def sim():
    tokens = {FIRST: 100, SECOND: math.inf}
    async with broker_sim.open_simulator(in_memory=True, tokens=tokens) as sim:
        sim.create("orders")
        yield sim


class Supplier:
    def __init__(self, answer=FIRST):
        self.answer, self.calls = answer, 0

    def __call__(self):
        self.calls += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


async def enter(opening):
    async with opening:
        pass


def all_that_shows(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))


async def test_connections_survive_the_expiry_of_their_token(sim, tap, events):
    supplier = Supplier()
    async with (
        dagwatch.open_client(
            tap.url, admin_url=sim.admin_url, token=supplier, on_event=events
        ) as client,
        client.open_producer("orders") as producer,
    ):
        supplier.answer = SECOND
        await trio.sleep(1000)
        await producer.send(b"late")
        async with client.open_queue_consumer("orders", "work") as consumer:
            assert values(await take(consumer, 1)) == [b"late"]
    assert events == []
    # The consumer's connection, the third, was opened with the second token.
    assert (len(tap.requests(schema.AuthResponse)), len(tap.lines)) == (2, 3)


async def test_traffic_goes_on_while_a_slow_token_is_awaited(sim, url, events):
    asked_again = trio.Event()

    async def fetch():
        if trio.current_time() < start + 100:
            return FIRST
        asked_again.set()
        await trio.sleep(9)
        return SECOND

    start = trio.current_time()
    async with (
        dagwatch.open_client(url, token=fetch, on_event=events) as client,
        client.open_producer("orders") as producer,
    ):
        await asked_again.wait()
        await trio.sleep(2)
        with trio.fail_after(1):
            await producer.send(b"meanwhile")
        await trio.sleep(100)
    assert events == []


async def test_a_client_that_offers_no_refresh_is_disconnected_unasked(sim, tap, events):
    def hide_the_offer(line, frame):
        frame.command.feature_flags.supports_auth_refresh = False
        line.to_broker(frame)

    supplier = Supplier()
    with tap.on_request(schema.Connect, hide_the_offer):
        async with dagwatch.open_client(tap.url, token=supplier, on_event=events):
            supplier.answer = SECOND
            sim.expire_token(FIRST)
            await events.wait_for(dagwatch.Reconnected)
    assert tap.replies(schema.AuthChallenge) == []


async def test_an_unanswered_challenge_ends_the_connection(sim, tap, events):
    supplier = Supplier()
    async with dagwatch.open_client(tap.url, token=supplier, on_event=events):
        supplier.answer, start = SECOND, trio.current_time()
        with tap.on_request(schema.AuthResponse):
            sim.expire_token(FIRST)
            lost = await events.wait_for(dagwatch.Disconnected)
    assert events.time_of(lost) - start == pytest.approx(61, abs=1)


async def test_a_fixed_token_that_expires_is_fatal(url, events):
    with pytest.raises(dagwatch.AuthError, match="has not expired") as caught:
        async with dagwatch.open_client(url, token=FIRST, on_event=events):
            await trio.sleep(1000)
    assert not caught.value.retryable
    assert [type(event) for event in events] == [dagwatch.Failed]


FAULTS = pytest.mark.parametrize(
    ("answer", "words"),
    [
        (OSError("the vault is sealed"), r"raised OSError \(the vault is sealed\)"),
        (ValueError(f"cannot use {SECOND}"), r"raised ValueError \(cannot use <hidden>\)"),
        (None, "returned NoneType"),
        (SECOND.encode(), "returned bytes"),
        (" \n", "is empty"),
        (f"{SECOND}\r\nX-More: 1", "a line break"),
        ("unknown", "Failed to authenticate|HTTP 401"),
    ],
)


@FAULTS
async def test_a_bad_token_function_fails_the_open_and_the_admin_call(sim, url, answer, words):
    with pytest.raises(dagwatch.AuthError, match=words) as at_open:
        await enter(dagwatch.open_client(url, token=Supplier(answer)))
    async with dagwatch.open_admin(sim.admin_url, token=Supplier(answer)) as admin:
        with pytest.raises(dagwatch.AuthError, match=words) as at_call:
            await admin.layout("orders")
    assert SECOND not in all_that_shows(at_open.value) + all_that_shows(at_call.value)


@FAULTS
async def test_later_it_is_an_outage_that_ends_with_a_good_token(url, events, answer, words):
    supplier = Supplier()
    async with (
        dagwatch.open_client(url, token=supplier, on_event=events) as client,
        client.open_producer("orders", send_timeout=None) as producer,
    ):
        supplier.answer = answer
        await trio.sleep(400)
        receipt = await producer.enqueue(b"kept")
        supplier.answer = SECOND
        await receipt.wait()
    with pytest.raises(dagwatch.AuthError, match=words):
        raise events.of(dagwatch.Disconnected)[0].cause
    assert 10 < supplier.calls < 100
    assert not events.of(dagwatch.Failed)


async def test_a_token_function_has_a_deadline(url):
    with pytest.raises(dagwatch.AuthError, match="no answer within 3 s"):
        await enter(dagwatch.open_client(url, token=trio.sleep_forever, connect_timeout=3))


async def test_each_admin_request_asks_for_a_token(sim):
    supplier = Supplier()
    async with dagwatch.open_admin(sim.admin_url, token=supplier) as admin:
        await admin.layout("orders")
        sim.expire_token(FIRST)
        supplier.answer = f"{SECOND}\n"
        await admin.layout("orders")
    assert supplier.calls == 2


async def test_a_missing_token_is_named(sim, url):
    with pytest.raises(dagwatch.AuthError, match="no token was given"):
        await enter(dagwatch.open_client(url))
    async with dagwatch.open_admin(sim.admin_url) as admin:
        with pytest.raises(dagwatch.AuthError, match="no token was given"):
            await admin.layout("orders")


async def test_a_token_that_a_broker_repeats_shows_nowhere(tap, caplog):
    def answering_the_handshake(answer):
        return tap.on_request(schema.Connect, lambda line, _: line.to_client(answer))

    async def produce():
        async with dagwatch.open_client(tap.url, token=SECOND) as client:
            assert SECOND not in repr(client._pool.settings)
            await enter(client.open_producer("orders"))

    caplog.set_level(logging.DEBUG)
    echo = f"not with {SECOND}!"
    code = ServerError.AuthenticationError
    for fault in [
        answering_the_handshake(schema.Error(request_id=NO_REQUEST_ID, error=code, message=echo)),
        answering_the_handshake(schema.Connected(server_version=echo)),
        tap.answering_watches(error=ServerError.NotAllowedError, message=echo),
        tap.refusing_requests(schema.Producer, ServerError.NotAllowedError, echo),
    ]:
        with fault, pytest.raises(dagwatch.DagwatchError, match="not with <hidden>!") as caught:
            await produce()
        assert SECOND not in all_that_shows(caught.value) + caplog.text


@pytest.mark.parametrize(
    "answer",
    [
        b'HTTP/1.1 403 X\r\n\r\n{"reason": "not with %b"}',
        b"HTTP/1.1 307 X\r\nLocation: ftp://%b/\r\n\r\n",
        b"%b\r\n\r\n",
    ],
)
async def test_nor_does_one_that_the_admin_service_repeats(answer):
    async def serve(stream):
        async with stream:
            await stream.receive_some()
            await stream.send_all(answer % SECOND.encode())

    async with (
        open_listener(serve, memory=True) as address,
        dagwatch.open_admin(f"http://{address}", token=SECOND) as admin,
    ):
        with pytest.raises(dagwatch.DagwatchError, match="<hidden>") as caught:
            await admin.layout("orders")
    assert SECOND not in all_that_shows(caught.value)
