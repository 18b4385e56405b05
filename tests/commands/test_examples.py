import json
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from tests.support.processes import ROOT, read_line, started
from tests.support.traffic import KEYS
from tests.support.waiting import until


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        yield sim


def example(name, *arguments):
    return started(sys.executable, ROOT / "examples" / f"{name}.py", *arguments)


async def send_rounds_around_a_split(sim, rounds):
    async with dagwatch.open_client(sim.url) as client, client.open_producer("t") as producer:
        for number in range(rounds):
            await producer.enqueue_many([b"%d" % number] * len(KEYS), keys=KEYS)
            await producer.flush()
            if number == rounds // 2:
                sim.split("t", 0)


def by_key(pairs):
    return {key: [int(value) for its_key, value in pairs if its_key == key] for key in KEYS}


async def test_the_ordered_worker_stops_on_sigterm_and_its_successor_repeats_nothing(sim):
    await send_rounds_around_a_split(sim, 20)
    lines = []
    for stop_at in (100, 20 * len(KEYS)):
        async with example("ordered_worker", sim.pulsar_url, sim.admin_url, "t") as worker:
            while len(lines) < stop_at:
                lines.append(await read_line(worker.stdout))
            worker.send_signal(signal.SIGTERM)
            while line := await read_line(worker.stdout):
                lines.append(line)
            assert await worker.wait() == 0
        assert sim.backlog("t", "workers") == 20 * len(KEYS) - len(lines)
    assert by_key([line.split() for line in lines]) == {key: [*range(20)] for key in KEYS}


async def test_the_work_queue_sets_bad_jobs_aside(sim):
    sim.append("t", 0, [b'{"divide": 1, "by": 0}', b"not json", b'{"divide": 6, "by": 3}'])
    async with example("work_queue", sim.pulsar_url, sim.admin_url, "t") as worker:
        assert await read_line(worker.stdout) == "6 / 3 = 2.0"
        await until(lambda: sim.backlog("t", "workers") == 0)
        worker.send_signal(signal.SIGTERM)
        assert await worker.wait() == 0
    errors = sorted(letter.properties["ERROR"].split("(")[0] for letter in sim.messages("t-dead"))
    assert errors == ["JSONDecodeError", "ZeroDivisionError"]


async def test_the_mirror_stores_each_message_once_however_it_is_killed(sim, tmp_path):
    await send_rounds_around_a_split(sim, 300)
    rng, arguments = Random(6), (sim.pulsar_url, "t", tmp_path / "db")
    for _ in range(6):
        async with example("sqlite_mirror", *arguments) as mirror:
            for _ in range(rng.randrange(1, 5)):
                assert await read_line(mirror.stdout)
            await trio.sleep(rng.uniform(0, 0.004))  # somewhere in the next batch
    async with example("sqlite_mirror", *arguments, "--stop-at-end") as mirror:
        assert await mirror.wait() == 0
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        rows = db.execute("SELECT key, value FROM messages ORDER BY rowid").fetchall()
    assert by_key(rows) == {key: [*range(300)] for key in KEYS}


async def test_the_windowed_count_restores_from_the_window_alone(sim):
    def append(minute):
        time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)
        sim.append("t", 0, [b""], keys=["ab"[minute % 2]], publish_time=time)

    for minute in range(100):
        append(minute)
    async with example("windowed_count", sim.pulsar_url, "t", 120) as first:
        assert json.loads(await read_line(first.stdout))["counts"] == {"a": 1, "b": 2}
        append(100)
        counts = json.loads(await read_line(first.stdout))["counts"]
    async with example("windowed_count", sim.pulsar_url, "t", 120) as second:
        restored = json.loads(await read_line(second.stdout))
    assert restored == {"restored_from": 3, "counts": counts}
    assert counts == {"a": 2, "b": 1}
