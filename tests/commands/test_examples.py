import json
import signal
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch.schemas import Json
from tests.support.changes import change_layout
from tests.support.processes import ROOT, read_line, started
from tests.support.traffic import KEYS
from tests.support.waiting import until


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(grace_period=0.2, drain_poll=0.02) as sim:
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
    assert by_key(rows_of(tmp_path / "db")) == {key: [*range(300)] for key in KEYS}
    async with example("sqlite_mirror", *arguments, "--group", "mirror") as mirror:
        assert "would repeat its rows" in await read_line(mirror.stderr)
        assert await mirror.wait() == 1


@pytest.mark.parametrize("arguments", ["url t", "url t db --name a"])
async def test_the_mirror_answers_wrong_arguments_with_its_usage(arguments):
    async with example("sqlite_mirror", *arguments.split()) as mirror:
        assert (await read_line(mirror.stderr)).startswith("Copy a topic into SQLite")
        assert await mirror.wait() == 1


def rows_of(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT key, value FROM messages ORDER BY rowid").fetchall()


class Churn:
    """Sends numbered rounds to "t", and changes layouts, until `stop`.

    Its plain sends may be stored twice at a change, so a copy is compared with the topic itself.
    """

    def __init__(self, sim, rng):
        self.sim, self.rng, self.rounds, self.changes = sim, rng, 0, 0
        self._is_stopped = False

    async def run(self, make_value, topics, schema=None):
        async with (
            dagwatch.open_admin(self.sim.admin_url) as admin,
            dagwatch.open_client(self.sim.pulsar_url) as client,
            client.open_producer("t", schema=schema) as producer,
        ):
            while not self._is_stopped:
                await producer.enqueue_many([make_value(self.rounds)] * len(KEYS), keys=KEYS)
                await producer.flush()
                self.rounds += 1
                if self.rounds % 5 == 0 and self.changes < 12:
                    await change_layout(admin, self.rng.choice(topics), self.rng)
                    self.changes += 1
                await trio.sleep(0.08)

    async def stop(self):
        await until(lambda: self.changes >= 6)
        self._is_stopped = True


async def kill_at_random(rng, name, *arguments):
    async with example(name, *arguments) as process:
        for _ in range(rng.randrange(1, 4)):
            assert await read_line(process.stdout), await process.stderr.receive_some()
        await trio.sleep(rng.uniform(0, 0.01))  # somewhere in the next batches


async def test_a_group_of_mirrors_stores_each_message_once_however_they_are_killed(sim, tmp_path):
    async def live_and_die(rng, name):
        for _ in range(2):
            await kill_at_random(rng, *command, "--name", name)

    sim.split("t", 0)
    churn = Churn(sim, Random(1))
    command = ("sqlite_mirror", sim.pulsar_url, "t", path := tmp_path / "db", "--group", "mirror")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(churn.run, lambda number: b"%d" % number, ["t"])
        async with trio.open_nursery() as members:
            members.start_soon(live_and_die, Random(2), "a")
            members.start_soon(live_and_die, Random(3), "b")
        await churn.stop()
    stored, sent = len(rows_of(path)), sim.messages("t")
    async with example(*command) as last:
        while stored < len(sent):
            stored += int((await read_line(last.stdout)).removeprefix("stored "))
    assert by_key(rows_of(path)) == by_key([(each.key, each.value) for each in sent])


@dataclass
class Order:
    quantity: int
    cents: int


async def test_the_pipeline_writes_each_invoice_once_however_it_is_killed(sim):
    sim.create("out")
    rng, churn = Random(4), Churn(sim, Random(5))
    command = ("exactly_once", sim.pulsar_url, sim.admin_url, "t", "out")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(churn.run, lambda number: Order(number, 3), ["t", "out"], Json(Order))
        for _ in range(4):
            await kill_at_random(rng, *command)
            sim.expire_transactions()  # spares the wait for its lifetime and the sweep
        await churn.stop()
    async with example(*command) as last:
        await read_line(last.stdout)
        await until(lambda: sim.backlog("t", "invoicing") == 0)
        last.send_signal(signal.SIGTERM)
        assert await last.wait() == 0
    due = [(each.key, 3 * json.loads(each.value)["quantity"]) for each in sim.messages("t")]
    totals = [(each.key, json.loads(each.value)["total_cents"]) for each in sim.messages("out")]
    assert len(due) >= churn.rounds * len(KEYS)
    assert by_key(totals) == by_key(due)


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


@dataclass
class Sale:
    total: int


@dataclass
class TaxedSale(Sale):
    tax: float | None = None


async def test_the_data_frame_has_a_time_range_and_the_fields_of_every_version(sim):
    async def send(sale, count):
        """Returns a time that is after these messages, and not after the next."""
        async with client.open_producer("t", schema=Json(type(sale))) as producer:
            await producer.enqueue_many([sale] * count, keys=["k"] * count)
        later = datetime.now(UTC) + timedelta(milliseconds=2)
        await until(lambda: datetime.now(UTC) > later)
        return later.isoformat(timespec="milliseconds")

    async with dagwatch.open_client(sim.url) as client:
        start = await send(Sale(1), 1)
        await send(Sale(2), 200)
        end = await send(TaxedSale(3, 0.25), 1)
        await send(TaxedSale(4), 1)
    async with example("data_frame", sim.pulsar_url, "t", start, end) as program:
        shown = b"".join([piece async for piece in program.stdout]).decode()
        assert await program.wait() == 0
    assert shown.startswith("shape: (201, 4)")
    assert shown.splitlines()[-2].split()[-6::2] == ["k", "3", "0.25"]
