"""The options `token` and `ssl_context`, and token functions on a real clock."""

import math
import ssl
import threading

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._net.auth.tokens import Token

JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhcHAifQ.c2lnbmF0dXJlLXNlY3JldA"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"token": ""}, ValueError, "token is empty"),
        ({"token": f"Bearer {JWT}"}, ValueError, "bare token"),
        ({"token": JWT.encode()}, TypeError, "str or a function, not bytes"),
        ({"ssl_context": "ca.pem"}, TypeError, "SSLContext, not str"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)}, ValueError, "a server's"),
        ({"admin_url": JWT}, ValueError, "no credentials"),
        ({"admin_url": f"https://token:{JWT}@127.0.0.1:1"}, ValueError, "no credentials"),
    ],
)
def test_a_wrong_option_is_refused_at_the_call_and_not_quoted(options, error, words):
    with pytest.raises(error, match=words) as caught:
        dagwatch.open_client("pulsar+ssl://127.0.0.1:1", **options)
    assert "eyJ" not in str(caught.value)


def test_a_part_of_a_token_is_hidden_too_but_a_short_token_spoils_no_words():
    assert Token(JWT).hide_in(f"bad: {JWT.rpartition('.')[2]}") == "bad: <hidden>"
    assert Token("to").hide_in("topic refuses 'to'") == "topic refuses '<hidden>'"


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(tokens={JWT: math.inf}) as sim:
        yield sim


async def test_a_function_may_block_or_return_an_awaitable(sim):
    async def fetch():
        await trio.lowlevel.checkpoint()
        return JWT

    # The first needs the event loop to be running while it waits.
    for function in (lambda: trio.from_thread.run(fetch), lambda: fetch(), fetch):
        async with dagwatch.open_client(sim.url, token=function) as client:
            assert client.statistics().connected


async def test_a_function_that_hangs_is_left_behind(sim):
    released = threading.Event()
    try:
        with pytest.raises(dagwatch.AuthError, match="no answer within"):
            async with dagwatch.open_client(sim.url, token=released.wait, connect_timeout=0.05):
                pass
    finally:
        released.set()


@pytest.mark.parametrize(
    "options",
    [
        {"tokens": ["a"]},
        {"tokens": {"a": None}},
        {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
    ],
)
async def test_the_simulator_refuses_wrong_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        async with broker_sim.open_simulator(**options):
            pass
