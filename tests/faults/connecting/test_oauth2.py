"""OAuth 2 against an issuer that is slow, down, strict or careless."""

import itertools
import logging
import math
import select
import socket
import threading
import time
import traceback
from contextlib import suppress
from urllib.parse import urlsplit

import jwt
import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._net.auth import oauth2
from tests.support.credentials import Authority
from tests.support.faces import eventually
from tests.support.issuer import BASIC, OPENID, POST, SECRET, TOKENS, Issuer
from tests.support.waiting import PATIENCE, take, until, values

DOWN = 503, "<html><h1>Service Unavailable</h1></html>"


@pytest.fixture
async def sim():
    tokens = dict.fromkeys(TOKENS, math.inf)
    async with broker_sim.open_simulator(in_memory=True, tokens=tokens) as sim:
        sim.create("orders")
        yield sim


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The time by which a token ages. It moves only when a test sets it."""

    class Clock:
        now = 0

    monkeypatch.setattr(oauth2, "monotonic", lambda: Clock.now)
    monkeypatch.setattr(oauth2, "_EARLY_WAIT_SECONDS", PATIENCE)
    return Clock


async def fetch(login, seconds=PATIENCE):
    return (await login._fetch(seconds)).reveal()


async def failure(login, seconds=PATIENCE):
    with pytest.raises(dagwatch.AuthError) as caught:
        await fetch(login, seconds)
    return caught.value


def connect(url, login, **options):
    return dagwatch.open_client(url, token=login, connect_timeout=PATIENCE, **options)


async def test_one_token_serves_every_connection_and_the_next_follows_a_challenge(
    sim, url, issuer, events
):
    login = issuer.login(audience="urn:pulsar", scope="read write")
    async with (
        connect(url, login, admin_url=sim.admin_url, on_event=events) as client,
        client.open_producer("orders") as producer,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        assert issuer.issued == TOKENS[:1]
        sim.expire_token(TOKENS[0])
        await trio.sleep(200)
        await producer.send(b"late")
        assert values(await take(consumer, 1)) == [b"late"]
    assert (events, issuer.issued, len(issuer.gets)) == ([], TOKENS[:2], 1)
    assert {"audience": "urn:pulsar", "scope": "read write"}.items() < issuer.posts[0].form.items()


async def test_a_rejected_token_is_not_served_again(sim, url, issuer):
    login = issuer.login()
    sim.expire_token(TOKENS[0])
    sim.expire_token(TOKENS[1])
    with pytest.raises(dagwatch.AuthError, match=f"came from {issuer.url}.*audience"):
        async with connect(url, login):
            pass
    async with dagwatch.open_admin(sim.admin_url, token=login) as admin:
        with pytest.raises(dagwatch.AuthError, match="HTTP 401"):
            await admin.layout("orders")
        await admin.layout("orders")
    assert issuer.issued == TOKENS[:3]


async def test_an_issuer_that_is_down_is_an_outage_that_names_it(sim, url, issuer, events):
    async with (
        connect(url, issuer.login(), on_event=events) as client,
        client.open_producer("orders", send_timeout=None) as producer,
    ):
        issuer.on_get = issuer.on_post = lambda _: DOWN
        sim.expire_token(TOKENS[0])
        await trio.sleep(400)
        assert issuer.url in producer.statistics().waiting_for
        receipt = await producer.enqueue(b"kept")
        issuer.on_get = issuer.on_post = None
        await receipt.wait()
    assert 10 < len(issuer.gets) < 100
    assert not events.of(dagwatch.Failed)


@pytest.mark.parametrize("kind", [threading.Thread, threading.Timer])
async def test_a_lack_of_threads_is_an_outage(sim, url, issuer, events, monkeypatch, kind):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async with connect(url, issuer.login(), on_event=events) as client:
        with monkeypatch.context() as patch:
            patch.setattr(kind, "start", refuse)
            sim.expire_token(TOKENS[0])
            cause = (await events.wait_for(dagwatch.Disconnected)).cause
            assert "can't start new thread" in str(cause)
        await until(lambda: client.statistics().connected)


async def test_a_patient_client_waits_for_an_issuer_that_is_not_up_yet(url, issuer):
    issuer.on_get = lambda _: (404, "<html>no such backend</html>")
    async with connect(url, issuer.login(), fail_fast=False) as client:
        await until(lambda: issuer.url in client.statistics().waiting_for)
        issuer.on_get = None
        await until(lambda: client.statistics().connected)


@pytest.mark.parametrize("fail_fast", [True, False])
async def test_a_wrong_secret_is_final_at_once(url, issuer, tmp_path, events, fail_fast):
    (tmp_path / "key.json").write_text(issuer.key(client_secret="wrong"), "utf-8")
    from_file = dagwatch.OAuth2.from_file(tmp_path / "key.json")
    for login in (issuer.login(client_secret="wrong"), from_file):
        start = trio.current_time()
        events.clear()
        with pytest.raises(dagwatch.AuthError, match=r"invalid_client.*client secret") as caught:
            async with connect(url, login, fail_fast=fail_fast, on_event=events):
                await events.wait_for(dagwatch.Failed)
        assert not caught.value.retryable
        assert trio.current_time() - start < 0.1


async def test_a_secret_that_is_revoked_later_fails_the_client(sim, url, issuer, events):
    async def work():
        async with (
            connect(url, issuer.login(), on_event=events) as client,
            client.open_stream_consumer("orders", "work") as consumer,
        ):
            issuer.secret = "another"
            sim.expire_token(TOKENS[0])
            await take(consumer, 1)

    with pytest.raises(dagwatch.AuthError, match="invalid_client") as caught:
        await work()
    assert not caught.value.retryable


async def test_a_key_file_that_is_revoked_later_is_an_outage_until_it_is_replaced(
    sim, url, issuer, events, tmp_path
):
    (file := tmp_path / "key.json").write_text(issuer.key(), "utf-8")
    async with connect(url, dagwatch.OAuth2.from_file(file), on_event=events) as client:
        issuer.secret = "another"
        sim.expire_token(TOKENS[0])
        await until(lambda: "invalid_client" in (client.statistics().waiting_for or ""))
        file.unlink()
        await until(lambda: "No such file" in client.statistics().waiting_for)
        file.write_text(issuer.key(), "utf-8")
        await events.wait_for(dagwatch.Reconnected)


async def test_a_token_is_renewed_early_and_serves_on_if_that_fails(issuer, clock, caplog):
    login = issuer.login()
    for clock.now, token in [(0, 0), (740, 0), (760, 1)]:
        assert await fetch(login) == TOKENS[token]
    issuer.on_post = lambda _: DOWN
    clock.now = 1600
    assert [await fetch(login) for _ in range(5)] == [TOKENS[1]] * 5
    assert len(issuer.posts) == 3
    assert "still valid, but was not renewed" in caplog.text
    clock.now = 1760
    assert (await failure(login)).retryable


async def test_a_slow_early_renewal_holds_nobody_up_for_long(issuer, clock, monkeypatch):
    login, release = issuer.login(), threading.Event()
    await fetch(login)
    monkeypatch.setattr(oauth2, "_EARLY_WAIT_SECONDS", 0.01)
    issuer.on_post = lambda _: release.wait(PATIENCE) and None
    clock.now = 900
    assert await fetch(login) == TOKENS[0]
    release.set()
    clock.now = 985
    assert (await fetch(login), issuer.issued) == (TOKENS[1], TOKENS[:2])


@pytest.mark.parametrize(
    ("stated", "lifetime"),
    [("60", 60), (" 60.5", 60), (1, 1), (None, 300), ("soon", 300), (-1, 300), (10**400, 300)],
    ids=lambda value: str(value)[:8],
)
async def test_expires_in_may_be_short_a_string_or_of_no_use(issuer, clock, stated, lifetime):
    issuer.grant = {} if stated is None else {"expires_in": stated}
    login = issuer.login()
    for clock.now, token in [(0, 0), (lifetime * 0.7, 0), (lifetime * 0.8, 1)]:
        assert await fetch(login) == TOKENS[token]


async def test_a_token_with_no_lifetime_is_used_once(issuer):
    issuer.grant, login = {"expires_in": 0}, issuer.login()
    assert [await fetch(login), await fetch(login)] == TOKENS[:2]


async def test_without_expires_in_a_jwt_tells_its_own_lifetime(clock):
    with Issuer(mint=lambda: jwt.encode({"exp": int(time.time()) + 9000}, "k" * 32)) as issuer:
        issuer.grant, login = {}, issuer.login()
        for clock.now, requests in [(0, 1), (6000, 1), (7000, 2)]:
            await fetch(login)
            assert len(issuer.posts) == requests


@pytest.mark.parametrize(
    ("listed", "accepted", "wasted"),
    [(None, POST, 0), (None, BASIC, 1), ([BASIC], BASIC, 0), ([BASIC, POST], BASIC, 1)],
)
async def test_the_secret_goes_where_the_issuer_wants_it(issuer, clock, listed, accepted, wasted):
    issuer.accepts, login = {accepted}, issuer.login()
    issuer.metadata["token_endpoint_auth_methods_supported"] = listed
    await fetch(login)
    clock.now = 2000
    await fetch(login)
    assert len(issuer.posts) == 2 + wasted
    assert not any(each.authorization and "client_secret" in each.form for each in issuer.posts)


@pytest.mark.parametrize(
    ("given", "served"),
    [
        ("/", OPENID),
        ("/realms/prod", f"/realms/prod{OPENID}"),
        ("/realms/prod/", f"/realms/prod{OPENID}"),
        ("/realms/für uns", f"/realms/f%C3%BCr%20uns{OPENID}"),
        ("/prod", "/.well-known/oauth-authorization-server/prod"),
        (f"/prod{OPENID}", f"/prod{OPENID}"),
    ],
)
async def test_discovery_finds_an_issuer_however_its_url_is_written(issuer, given, served):
    issuer.discovery_path = served
    assert await fetch(issuer.login(issuer.origin + given)) == TOKENS[0]


async def test_a_private_authority_must_be_named():
    authority = Authority()
    with Issuer(ssl_context=authority.server()) as issuer:
        assert "OAuth2's ssl_context=" in str(await failure(issuer.login()))
        assert issuer.gets == []
        assert await fetch(issuer.login(ssl_context=authority.client())) == TOKENS[0]


@pytest.mark.parametrize("way", ["endpoint", "discovery redirect", "token redirect"])
async def test_nothing_leads_from_https_to_http(issuer, way):
    authority = Authority()
    with Issuer(ssl_context=authority.server()) as secure:
        if way == "endpoint":
            secure.metadata = issuer.metadata
        elif way == "discovery redirect":
            secure.on_get = lambda _: (302, "", {"Location": issuer.url + OPENID})
        else:
            secure.on_post = lambda _: (307, "", {"Location": f"{issuer.url}/token"})
        error = await failure(secure.login(ssl_context=authority.client()))
    assert f"{issuer.origin}, which is not encrypted" in str(error)
    assert issuer.gets == issuer.posts == []


async def test_a_redirect_takes_the_secret_to_no_other_host(issuer):
    with Issuer() as other:
        issuer.on_post = lambda _: (307, "", {"Location": f"{other.url}/token"})
        assert f"token request to {other.origin}" in str(await failure(issuer.login()))
        assert other.gets == other.posts == []
        issuer.on_post = lambda r: (308, "", {"Location": "/new"}) if r.path == "/token" else None
        other.on_get = lambda _: (301, "", {"Location": issuer.url + OPENID})
        assert await fetch(other.login()) == issuer.issued[0]


async def test_the_issuer_is_reached_through_the_proxy_that_the_environment_names(
    issuer, monkeypatch
):
    with Issuer() as proxy:
        proxy.on_get = lambda _: (200, issuer.metadata)
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        await fetch(issuer.login())
    assert [each.path for each in proxy.posts] == [f"{issuer.url}/token"]
    assert issuer.gets == issuer.posts == []


async def test_an_https_issuer_is_reached_through_a_tunnel(monkeypatch):
    def tunnel():
        with proxy.accept()[0] as client, socket.create_connection(target) as server:
            heads.append(client.recv(4096))
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with suppress(OSError):
                while data := (ready := select.select([client, server], [], [])[0][0]).recv(4096):
                    (server if ready is client else client).sendall(data)

    authority, heads = Authority(), []
    with (
        Issuer(ssl_context=authority.server()) as issuer,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        target = "127.0.0.1", urlsplit(issuer.url).port
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        for _ in range(2):  # one for discovery, and one for the token
            threading.Thread(target=tunnel, daemon=True).start()
        assert await fetch(issuer.login(ssl_context=authority.client())) == TOKENS[0]
    assert [head.split()[0] for head in heads] == [b"CONNECT"] * 2


@pytest.mark.parametrize(
    ("step", "answer", "words", "retryable"),
    [
        ("on_get", DOWN, "discovery with HTTP 503 and an HTML page", True),
        ("on_get", (200, "<html>Sign in</html>"), "names no token_endpoint", True),
        ("on_get", (200, {"token_endpoint": "file:///nothing"}), "no HTTP URL", True),
        ("on_get", (302, "", {"Location": "/again"}), "redirects too many times", True),
        ("on_get", b"SSH-2.0\r\n", "no valid HTTP answer", True),
        ("on_post", DOWN, "HTTP 503 and an HTML page", True),
        ("on_post", (403, "<html>Blocked</html>"), "HTTP 403 and an HTML page", True),
        ("on_post", (200, "[" * 100_000), "gave no token", True),
        ("on_post", (200, {"access_token": None}), "not a string", True),
        ("on_post", (200, {"access_token": "a\r\nb"}), "a line break", True),
        ("on_post", (200, " " * 2_000_000), "more than 1,048,576 bytes", True),
        ("on_post", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", "broke off", True),
        ("on_post", b"", "cannot be reached", True),
        ("on_post", (429, {"error": "too_many_requests"}), "too_many_requests", True),
        ("on_post", (400, {"error": "temporarily_unavailable"}), "temporarily_unavailable", True),
        ("on_post", (401, "<html>No</html>"), "check the client id and the client secret", False),
        ("on_post", (400, {"error": "invalid_scope"}), "check the scope", False),
        ("on_post", (403, {"error": "access_denied"}), "the audience", False),
    ],
    ids=itertools.count(),
)
async def test_each_bad_answer_is_named(issuer, step, answer, words, retryable):
    setattr(issuer, step, lambda _: answer)
    error = await failure(issuer.login())
    assert words in str(error)
    assert issuer.url in str(error)
    assert error.retryable == retryable


async def test_an_answer_that_trickles_is_given_up_and_keeps_no_thread(issuer):
    def trickle(_):
        yield b"HTTP/1.1 200 OK\r\nX-Slow: "
        while True:
            time.sleep(0.01)
            yield b"."

    issuer.on_get = trickle
    assert "no answer within 0.3 s" in str(await failure(issuer.login(), 0.3))
    eventually(lambda: all(each.name != "dagwatch-oauth2" for each in threading.enumerate()))


def echo(request):
    return f"{request.body} {request.authorization} {SECRET!r} {SECRET[:12]}... {TOKENS[0]}"


@pytest.mark.parametrize("method", [POST, BASIC])
@pytest.mark.parametrize(
    "answer",
    [
        lambda r: (401, {"error": "invalid_client", "error_description": echo(r)}),
        lambda r: (500, {"error": echo(r)}),
        lambda r: (500, f"<html>{echo(r)}</html>", {"X-Echo": echo(r)}),
        lambda r: (200, {"access_token": echo(r)}),
        lambda r: (200, f'{{"access_token": "{TOKENS[1]}", '),
        lambda r: (307, "", {"Location": f"ftp://issuer.invalid/?{echo(r)}"}),
        lambda r: f"{echo(r)}\r\n\r\n".encode(),
        lambda r: f"HTTP/1.1 400 {echo(r)}\r\n{echo(r)}\r\n\r\n".encode(),
    ],
    ids=itertools.count(),
)
async def test_what_an_issuer_repeats_shows_nowhere(issuer, clock, caplog, method, answer):
    caplog.set_level(logging.DEBUG)
    issuer.metadata["token_endpoint_auth_methods_supported"] = [method]
    await fetch(login := issuer.login())
    issuer.on_post, clock.now = answer, 900
    await fetch(login)
    clock.now = 2000
    error = await failure(login)
    assert (error.__cause__, error.__context__) == (None, None)
    with_locals = traceback.TracebackException.from_exception(error, capture_locals=True)
    shown = "".join(with_locals.format()) + caplog.text + repr(login) + repr(vars(login))
    basic = issuer.posts[0].authorization.removeprefix("Basic ")
    assert [each for each in ("s3cret", "Wm7", basic) if each and each in shown] == []
