"""Each face has every call and option of the core, and hands each option on."""

import inspect
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest

import dagwatch
from dagwatch import aio, blocking, schemas
from dagwatch._consume.process import Processing
from tests.support.checkpoint_groups import Store
from tests.support.keys import key_pair
from tests.support.processes import ROOT

CORE = {name: getattr(dagwatch, name) for name in dagwatch.__all__}
OPENERS = [name for name in CORE if name.startswith("open_")]
CLASSES = [name for name in CORE if hasattr(CORE[name], "aclose")] + ["Receipt", "Transaction"]
SPELLINGS = {"aclose": "close", "__aiter__": "__iter__", "__anext__": "__next__"}


def members(kind):
    return {name for name in dir(kind) if not name.startswith("_") or name in SPELLINGS}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def calls():
    yield from ((dagwatch, None, name) for name in OPENERS)
    for kind in CLASSES:
        yield from ((CORE[kind], kind, name) for name in sorted(members(CORE[kind])))


@pytest.mark.parametrize("face", [aio, blocking])
def test_a_face_has_every_opener_and_every_class_that_does_io(face):
    assert sorted(face.__all__) == sorted(OPENERS + CLASSES)


@pytest.mark.parametrize("kind", CLASSES)
def test_a_class_has_the_same_members_on_each_face(kind):
    assert members(getattr(aio, kind)) == members(CORE[kind])
    plain = getattr(blocking, kind)
    offered = members(plain) | {name for name in SPELLINGS.values() if hasattr(plain, name)}
    assert offered == {SPELLINGS.get(name, name) for name in members(CORE[kind])}


def test_each_call_has_the_same_parameters_and_in_blocking_a_timeout_if_it_waits():
    for owner, kind, name in calls():
        if not callable(original := getattr(owner, name)):
            continue
        twin = getattr(getattr(aio, kind) if kind else aio, name)
        assert parameters(twin) == parameters(original), (kind, name)
        assert inspect.iscoroutinefunction(twin) == inspect.iscoroutinefunction(original)
        waits = inspect.iscoroutinefunction(original) or name.startswith("open_")
        has_timeout = waits and name not in ("__anext__", "open_admin")
        timeout = [("timeout", inspect.Parameter.KEYWORD_ONLY, None)] * has_timeout
        plain = getattr(getattr(blocking, kind) if kind else blocking, SPELLINGS.get(name, name))
        assert parameters(plain) == parameters(original) + timeout, (kind, name)


@contextmanager
def recording(function):
    """Yields the arguments of the function's first call, in any thread that starts afterwards."""
    code, seen = inspect.unwrap(function).__code__, {}

    def note(frame, event, _):
        if event == "call" and frame.f_code is code and not seen:
            seen.update(frame.f_locals)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        yield seen
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


UNUSUAL = {
    "a": 5,
    "access": "exclusive",
    "attempts": 3,
    "b": 6,
    "backoff": dagwatch.Backoff(initial=1, maximum=2),
    "buckets": 8,
    "classic_batch_by_key": False,
    "classic_hashing": "boost",
    "classic_mode": "failover",
    "chunking": True,
    "close_timeout": 0.01,
    "compression": "zstd",
    "concurrency": 4,
    "connect_timeout": 7,
    "create": True,
    "dead_letter": dagwatch.DeadLetter("dead", encrypt={"ops": key_pair("p256").public}),
    "decrypt": {"ops": key_pair("p256").private},
    "enabled": False,
    "encrypt": {"ops": key_pair("p256").public},
    "fail_fast": False,
    "force": True,
    "group": "mirror",
    "keepalive": 9,
    "lifetime": 45,
    "linger": 0.5,
    "listener": "external",
    "max_buffer_bytes": 12345,
    "max_bytes": 2**30,
    "max_message_bytes": 54321,
    "max_poll_interval": 17,
    "max_prefetch": 21,
    "mode": "stream",
    "name": "mine",
    "namespace": "a/b",
    "on_corrupt": "skip",
    "on_gap": "raise",
    "properties": {"a": "b"},
    "reader_prefix": "billing",
    "request_timeout": 8,
    "schema": schemas.String(),
    "seconds": 600,
    "segment_id": 4,
    "segments": 2,
    "send_timeout": 11,
    "sequence_ids": True,
    "ssl_context": ssl.create_default_context(),
    "start": "latest",
    "stop_at_end": True,
    "store": Store(),
    "subscription": "work",
    "to": "latest",
    "token": "secret",
    "topic": "orders",
    "until": timedelta(seconds=3),
}


def unusual_arguments(function, **known):
    names = [name for name, _, _ in parameters(function) if name not in ("self", "on_event")]
    return {name: (UNUSUAL | known)[name] for name in names}


def on_its_side(face, function, *arguments):
    return function(*arguments) if face is blocking else face._call(function, *arguments)


@pytest.mark.parametrize("name", OPENERS)
def test_every_option_of_a_client_or_an_admin_reaches_the_core(face, sim, name):
    admin_url = sim.admin_url.replace("http", "https")
    url = sim.pulsar_url.replace("pulsar", "pulsar+ssl") if name == "open_client" else admin_url
    arguments = unusual_arguments(CORE[name], url=url, admin_url=admin_url)
    with sim.outage(), recording(CORE[name]) as seen:  # it would take TLS for a bad frame
        on_its_side(face, sys.setprofile, threading.getprofile())
        with getattr(face, name)(**arguments):
            assert {key: seen[key] for key in arguments} == arguments


# Options that exclude each other, so that no one call can have them all.
ALONE = {"group": None, "store": None, "name": None, "max_poll_interval": 300}
IN_A_GROUP = {"stop_at_end": False, "until": None, "start": timedelta(seconds=4)}
EXCLUDING = {
    "open_checkpoint_consumer": [ALONE, IN_A_GROUP],
    "open_producer": [{"chunking": False}, {"sequence_ids": False}],
}


@pytest.mark.parametrize(
    ("name", "known"),
    [
        (name, known)
        for name in sorted(members(dagwatch.Client))
        if name.startswith("open_")
        for known in EXCLUDING.get(name, [{}])
    ],
)
def test_every_option_of_an_opener_reaches_the_core(face, sim, name, known):
    arguments = unusual_arguments(opener := getattr(dagwatch.Client, name), **known)
    with recording(opener) as seen, face.open_client(sim.pulsar_url) as client:
        on_its_side(face, sys.setprofile, threading.getprofile())
        with getattr(client, name)(**arguments):
            assert {key: seen[key] for key in arguments} == arguments


def test_every_argument_of_a_fetch_reaches_the_core(face, sim):
    with recording(dagwatch.Client.fetch) as seen, face.open_client(sim.pulsar_url) as client:
        with client.open_producer("orders", schema=UNUSUAL["schema"]) as producer:
            sent = producer.send("paid")
        arguments = unusual_arguments(dagwatch.Client.fetch, message_id=sent)
        assert client.fetch(**arguments).value == "paid"
    assert {key: seen[key] for key in arguments} == arguments


def test_every_argument_of_a_skip_reaches_the_core(face, sim):
    with recording(dagwatch.Client.skip) as seen, face.open_client(sim.pulsar_url) as client:
        with (
            client.open_queue_consumer("orders", "work"),
            client.open_producer("orders") as producer,
        ):
            sent = producer.send(b"poison")
        arguments = unusual_arguments(dagwatch.Client.skip, message_id=sent)
        client.skip(**arguments)
    assert {key: seen[key] for key in arguments} == arguments
    assert sim.backlog("orders", "work") == 0


@pytest.mark.parametrize("name", sorted(members(dagwatch.Admin) - {"aclose"}))
def test_every_argument_of_an_admin_call_reaches_the_core(face, sim, name):
    arguments = unusual_arguments(call := getattr(dagwatch.Admin, name))
    with recording(call) as seen, face.open_admin(sim.admin_url) as admin:
        with suppress(dagwatch.DagwatchError):
            getattr(admin, name)(**arguments)
    assert {key: seen[key] for key in arguments} == arguments


def test_the_options_of_process_reach_the_core(face, sim):
    arguments = unusual_arguments(dagwatch.QueueConsumer.process, handler=print, handler_timeout=6)
    with recording(Processing.__init__) as seen, face.open_client(sim.url) as client:
        on_its_side(face, sys.setprofile, threading.getprofile())
        with client.open_queue_consumer("orders", "work") as consumer:
            consumer.stop()
            consumer.process(**arguments)
    assert vars(seen["options"]) == arguments


def test_importing_the_faces_starts_no_thread_and_the_core_alone_does_not_import_them():
    code = (
        "import sys, threading, dagwatch; print('dagwatch.aio' in sys.modules);"
        "dagwatch.aio, dagwatch.blocking; print(threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"False\n1\n"
