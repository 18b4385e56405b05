"""One `OAuth2` on every face at once, and its key file and arguments."""

import json
import math
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch import OAuth2, blocking
from dagwatch._net.auth import oauth2
from tests.support.faces import awaited_aio, eventually, our_threads
from tests.support.issuer import CLIENT_ID, SECRET, TOKENS, Issuer
from tests.support.waiting import PATIENCE, until


@pytest.fixture
def sim():
    with broker_sim.blocking.open_simulator(tokens=dict.fromkeys(TOKENS, math.inf)) as sim:
        sim.create("orders")
        yield sim


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer
    eventually(lambda: all("oauth2" not in thread.name for thread in our_threads()))


@pytest.fixture
def waiters(monkeypatch):
    """Grows by one for each caller that waits for the issuer."""
    waiters, wait = [], oauth2._Request.wait

    def counted(request, seconds):
        waiters.append(request)
        return wait(request, seconds)

    monkeypatch.setattr(oauth2._Request, "wait", counted)
    return waiters


def test_clients_on_every_face_cause_one_request(sim, issuer, waiters):
    options = {"token": issuer.login(), "connect_timeout": PATIENCE}
    issuer.on_post = lambda _: eventually(lambda: len(waiters) >= 14)

    def produce(face):
        with face.open_client(sim.url, **options) as client, client.open_producer("orders") as p:
            p.send(b"paid")

    def ask(face):
        with face.open_admin(sim.admin_url, **options) as admin:
            admin.layout("orders")

    async def on_trio():
        async with (
            dagwatch.open_admin(sim.admin_url, **options) as admin,
            trio.open_nursery() as nursery,
        ):
            for _ in range(5):
                nursery.start_soon(admin.layout, "orders")

    with awaited_aio() as aio, ThreadPoolExecutor(6) as pool:
        work = [pool.submit(job, face) for job in (produce, ask) for face in (aio, blocking)]
        work += [pool.submit(trio.run, on_trio) for _ in range(2)]
        for each in work:
            each.result()
    assert (len(issuer.gets), len(issuer.posts)) == (1, 1)


async def test_a_caller_that_is_cancelled_takes_the_request_from_nobody(issuer, waiters):
    login, release = issuer.login(), threading.Event()
    issuer.on_post = lambda _: release.wait(PATIENCE) and None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(login._fetch, PATIENCE)
        await until(lambda: waiters)
        nursery.cancel_scope.cancel()
    release.set()
    assert (await login._fetch(PATIENCE)).reveal() == TOKENS[0]
    assert len(issuer.posts) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_a_key_file_is_read_as_people_save_it(issuer, tmp_path, encoding):
    text = issuer.key(client_secret=f"{SECRET}\n", audience="a", scope="s").replace("\n", "\r\n")
    (tmp_path / "key.json").write_bytes(f" {text}\r\n\r\n".encode(encoding))
    await OAuth2.from_file(tmp_path / "key.json", audience="b")._fetch(PATIENCE)
    assert {"audience": "b", "scope": "s"}.items() < issuer.posts[0].form.items()


def test_a_bad_key_file_is_named_and_not_quoted(issuer, tmp_path):
    good = issuer.key()
    for content, words in [
        ("", "is empty"),
        (good[:-3], "not valid JSON.*line 6"),
        (good.replace('"', "'"), "double quotes"),
        (good.encode("cp1252"), "save it as UTF-8"),
        (json.dumps(good), "one JSON object"),
        (good + " " * 2**20, "is it the right file"),
        (issuer.key(client_secret=None), 'has no "client_secret"'),
        (issuer.key(client_id=7), '"client_id" in the key file .* must be a string'),
        (issuer.key(issuer_url=None), 'has no "issuer_url"'),
    ]:
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "key.json").write_bytes(data)
        with pytest.raises(ValueError, match=words) as caught:
            OAuth2.from_file(tmp_path / "key.json")
        assert "key.json" in str(caught.value)
        assert "s3cret" not in str(caught.value)
        assert caught.value.__context__ is None
    with pytest.raises(ValueError, match="not hold its contents"):
        OAuth2.from_file(good)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"issuer_url": "issuer.invalid"}, ValueError, "must be https://"),
        ({"issuer_url": "https://issuer.invalid:port"}, ValueError, "must be https://"),
        ({"issuer_url": "https://a:s3cret@issuer.invalid"}, ValueError, "no credentials"),
        ({"client_secret": SECRET.encode()}, TypeError, "client_secret must be a str"),
        ({"client_secret": " "}, ValueError, "client_secret is empty"),
        ({"client_id": None}, TypeError, "client_id must be a str"),
        ({"scope": ["a"]}, TypeError, "scope must be a str"),
        ({"ssl_context": "ca.pem"}, TypeError, "must be an SSLContext"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, ValueError, "no effect"),
    ],
)
def test_a_wrong_argument_is_refused_at_the_call_and_not_quoted(options, error, words):
    good = {"issuer_url": "http://issuer.invalid", "client_id": CLIENT_ID, "client_secret": SECRET}
    with pytest.raises(error, match=words) as caught:
        OAuth2(**good | options)
    assert "s3cret" not in str(caught.value)


def test_only_an_oauth2_needs_the_extra_and_says_which():
    code = (
        "import sys, dagwatch._cli; assert 'authlib' not in sys.modules;"
        "sys.modules['authlib'] = None;"
        "dagwatch.OAuth2('https://issuer.invalid', client_id='a', client_secret='b')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("install it with the extra dagwatch[oauth2]\n")
