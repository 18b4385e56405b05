import importlib.util
import json
import re
import secrets
import sqlite3
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

import broker_sim
import dagwatch
from dagwatch import blocking
from tests.support.faces import eventually
from tests.support.processes import ROOT, running
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("broker", ["sim", pytest.param("standalone", marks=pytest.mark.pulsar)])
def test_the_blocking_script_reads_back_what_it_sent(request, broker):
    url, topic = request.getfixturevalue(broker).url, f"greetings-{secrets.token_hex(6)}"
    with running(sys.executable, ROOT / "examples/blocking_script.py", url, topic) as script:
        output, errors = script.communicate(timeout=PATIENCE)
    names = ("Ada", "Edsger", "Grace")
    assert sorted(output.splitlines()) == [f"{name} b'hello, {name}'" for name in names]
    assert (errors, script.returncode) == ("", 0)


@contextmanager
def serving(sim, *arguments, variables=()):
    """Runs Python with those arguments, and yields a function that calls its web server."""

    def call(path, method="GET", **fields):
        body = json.dumps(fields).encode() if fields else None
        headers = {"Content-Type": "application/json"} if fields else {}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(
                urllib.request.Request(base + path, body, headers, method=method)
            )
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    urls = f"DAGWATCH_URL={sim.pulsar_url}", f"DAGWATCH_ADMIN_URL={sim.admin_url}"
    with running("env", *urls, *variables, sys.executable, *arguments) as service:
        base = next(
            found[0] for line in service.stderr if (found := re.search(r"http://\S+", line))
        )
        yield call
        service.terminate()
        assert "Traceback" not in service.communicate(timeout=PATIENCE)[1]


NOT_STORED = '{"detail":{"maybe_stored":false}}'


def test_the_fastapi_service_starts_in_an_outage_recovers_and_stops_cleanly(sim):
    app = "--app-dir", ROOT / "examples", "fastapi_service:app", "--port", "0", "--no-access-log"
    outage = sim.outage()
    outage.__enter__()
    with serving(sim, "-m", "uvicorn", *app) as call:
        assert call("/health")[0] == 503
        assert call("/orders", "POST", customer="ada", amount=1) == (503, NOT_STORED)
        outage.__exit__(None, None, None)
        eventually(lambda: call("/health")[0] == 200)
        for amount in (2, 3):
            assert call("/orders", "POST", customer="ada", amount=amount)[0] == 201
        eventually(lambda: json.loads(call("/totals")[1]) == {"ada": 5})
        assert re.search(r'dagwatch_sent_messages_total\{.*/orders"} 2.0', call("/metrics")[1])
    assert sim.backlog("orders", "totals") == 0


WITH_A_DATABASE_THAT_HANGS = """
import asyncio, sys, uvicorn
sys.path.insert(0, sys.argv[1])
import fastapi_service as service

async def save(customer, amount, true_save=service.save):
    if customer == "stuck":
        await freed.wait()
    await true_save(customer, amount)

@service.app.post("/free")
async def free():
    freed.set()

freed, service.save = asyncio.Event(), save
uvicorn.run(service.app, port=0, access_log=False)
"""


def test_the_fastapi_service_rejects_a_bad_order_and_is_unhealthy_while_a_handler_hangs(sim):
    program = "-c", WITH_A_DATABASE_THAT_HANGS, ROOT / "examples"
    with serving(sim, *program, variables=["STALL_SECONDS=1"]) as call:
        eventually(lambda: call("/health")[0] == 200)
        sent = [("ada", "five"), ("stuck", 1), ("ada", 2)]
        orders = [json.dumps({"customer": key, "amount": amount}).encode() for key, amount in sent]
        sim.append("orders", 0, orders, keys=[key for key, _ in sent])
        eventually(lambda: "with the key 'stuck' has run for" in call("/health")[1])
        assert (call("/health")[0], json.loads(call("/totals")[1])) == (503, {"ada": 2})
        call("/free", "POST")
        eventually(lambda: call("/health")[0] == 200)
    (letter,) = sim.messages("orders-dead")
    assert (letter.value, sim.backlog("orders-dead", "dead-letters")) == (orders[0], 1)
    assert sim.backlog("orders", "totals") == 0


def test_a_mirror_that_was_cut_off_with_a_batch_in_hand_stores_no_row_twice(tmp_path):
    """A group alone would let it save, after its successor has stored the same messages."""

    def run(client, name):
        with closing(sqlite3.connect(tmp_path / "db")) as db, suppress(dagwatch.ClosedError):
            db.executescript(mirror.SCHEMA)
            mirror.mirror_in_group(client, db, "orders", "mirror", name)

    def insert_but_stall_at_first(db, batch):
        if not has_stalled.is_set():
            has_stalled.set()
            thaw.wait(PATIENCE)
        insert(db, batch)

    spec = importlib.util.spec_from_file_location("mirror", ROOT / "examples/sqlite_mirror.py")
    spec.loader.exec_module(mirror := importlib.util.module_from_spec(spec))
    insert, mirror.insert = mirror.insert, insert_but_stall_at_first
    has_stalled, thaw, printed = threading.Event(), threading.Event(), []
    mirror.print = lambda text, **_: printed.append(text)
    with (
        broker_sim.blocking.open_simulator(grace_period=0.05) as sim,
        ThreadPoolExecutor(2) as pool,
        blocking.open_client(sim.pulsar_url) as frozen,
    ):
        sim.create("orders")
        sim.append("orders", 0, [b"a", b"b"])
        members = [pool.submit(run, frozen, "frozen")]
        assert has_stalled.wait(PATIENCE)
        frozen._portal.call_soon(thaw.wait, PATIENCE)
        sim.cut()
        with blocking.open_client(sim.pulsar_url) as successor:
            members.append(pool.submit(run, successor, "successor"))
            eventually(lambda: printed or members[1].done())
            thaw.set()
            eventually(lambda: len(printed) > 1 or members[0].done())
    assert [member.result() for member in members] == [None, None]
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT value FROM messages").fetchall() == [(b"a",), (b"b",)]
    assert printed[:2] == ["stored 2", "another member was ahead; joining again"]
