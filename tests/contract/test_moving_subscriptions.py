"""`dagwatch subscriptions peek`, `skip` and `seek`."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import trio

import dagwatch
from dagwatch._admin.seeking import SeekCalls
from dagwatch.schemas import Int32
from tests.support.command_line import invoke
from tests.support.raw_consuming import first_segment, open_line
from tests.support.traffic import KEYS
from tests.support.waiting import take, values


@pytest.fixture(params=["sim-pulsar", pytest.param("real", marks=pytest.mark.pulsar)])
def backend_choice(request):
    return request.getfixturevalue("standalone") if request.param == "real" else request.param


@pytest.fixture
def cli(backend):
    async def run(words, status=0):
        urls = {"DAGWATCH_URL": backend.url, "DAGWATCH_ADMIN_URL": backend.admin_url}
        return await invoke(f"subscriptions {words}", status, **urls)

    return run


def objects(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def backlogs(done):
    return [(each["backlog_before"], each["backlog_after"]) for each in objects(done)]


async def test_the_poison_message_goes_and_that_of_the_other_segment_stays(
    cli, client, admin, topic
):
    layout = await admin.create(topic, 2)
    keys = {layout.segment_for(key).id: key for key in KEYS}
    async with client.open_producer(topic, schema=Int32()) as producer:
        good, poison = await producer.send(7, key=keys[0]), await producer.send(13, key=keys[1])
    async with client.open_stream_consumer(topic, "work", name="worker-1") as consumer:
        await take(consumer, 2, ack=False)
        for command in f"peek {topic} work", f"skip {topic} work {poison}":
            error = (await cli(command, 1)).stderr
            assert "segment 1 is held by worker-1 at 127.0.0.1" in error
        assert "worker-1" in (await cli(f"seek {topic} work --to latest", 1)).stderr
    found = objects(await cli(f"peek {topic} work --json"))
    assert [(each["id"], each["decoded"]) for each in found] == [(str(good), 7), (str(poison), 13)]
    assert f"{poison}  13" in (await cli(f"skip {topic} work {poison} --dry-run")).stderr
    assert (await admin.backlog(topic))["work"] == 2
    assert (await cli(f"skip {topic} work {poison}")).stdout == f"{poison} is skipped\n"
    [again] = objects(await cli(f"skip {topic} work {poison} --json"))
    assert (again["skipped"], again["already_acknowledged"]) == (False, True)
    [_, row] = (await cli(f"peek {topic} work")).stdout.splitlines()
    assert (row.split()[0], row.split()[-1]) == (str(good), "7")
    for command in f"peek {topic} wrok", f"skip {topic} wrok {good}", f"seek {topic} wrok --to 1h":
        assert "no subscription 'wrok'; it has 'work'" in (await cli(command, 1)).stderr


@pytest.mark.parametrize("kind", ["scalable", "classic"])
async def test_a_seek_is_announced_and_checked(cli, backend, client, admin, namespace, kind):
    topic = f"{namespace}/t"
    await admin.set_retention(namespace, seconds=7200)
    if kind == "classic":
        await backend.rest("PUT", f"persistent/{topic}")
    async with client.open_producer(topic, create=True) as producer:
        await producer.send(b"old")
        await backend.unload(namespace)  # so that there are two ledgers
        await producer.send(b"older")
        between = datetime.now(UTC) + timedelta(milliseconds=2)
        await trio.sleep(0.005)
        await producer.send(b"new")
    async with client.open_queue_consumer(topic, "work", name="worker-1") as consumer:
        await take(consumer, 3)
        await consumer.commit()
        planned = await cli(f"seek {topic} work --to 1h --dry-run --json")
        assert backlogs(planned) == [(0, None)]
        assert "would disturb worker-1" in planned.stderr
        assert "keeps acknowledged messages for 2h" in planned.stderr
        done = await cli(f"seek {topic} work --to {between.isoformat()} --json")
        assert backlogs(done) == [(0, 1)]
        assert values(await take(consumer, 1, ack=False)) == [b"new"]
    assert backlogs(await cli(f"seek {topic} work --to 1h --json")) == [(1, 3)]
    assert backlogs(await cli(f"seek {topic} work --to earliest --json")) == [(3, 3)]
    done = await cli(f"seek {topic} work --to latest")
    assert "dropped unread (entries: 3)" in done.stderr
    assert done.stdout.splitlines()[1].split() == ["0", "3", "0", "3", "fewer"]


async def test_a_seek_fails_on_a_segment_without_a_cursor(cli, backend, admin, topic):
    await admin.create(topic)
    async with dagwatch.open_client(backend.url) as client:
        async with client.open_queue_consumer(topic, "work"):
            pass
        await admin.split(topic, 0)
        async with client.open_producer(topic) as producer:
            await producer.send(b"a")
    error = (await cli(f"seek {topic} work --to latest", 1)).stderr
    assert "It has no cursor to move on segment" in error
    assert "not confirmed on segment" in error
    await cli(f"seek {topic} work --to 1h")  # its consumers will start at the beginning anyway


async def test_a_role_that_may_not_move_single_segments_has_the_brokers_do_it(
    cli, backend, client, admin, namespace, monkeypatch
):
    async def denied(*_):
        raise dagwatch.AuthError("This operation requires super-user access")

    async def send(value):
        """Return a time just after it."""
        async with client.open_producer(topic) as producer:
            await producer.send(value, key="k")
        await trio.sleep(0.005)
        return (datetime.now(UTC) - timedelta(milliseconds=2)).isoformat()

    async def backlog_after(to):
        await cli(f"seek {topic} work --to {to}")
        return (await admin.backlog(topic))["work"]

    topic = f"{namespace}/t"
    await admin.create(topic)
    await admin.create_subscription(topic, "work")
    in_the_parent, _ = await send(b"a"), await send(b"b")
    (empty,) = {1, 2} - {(await admin.split(topic, 0)).segment_for("k").id}
    in_the_child, _ = await send(b"c"), await send(b"d")
    await admin.split(topic, empty)
    await backend.unload(namespace)
    monkeypatch.setattr(SeekCalls, "_move_in", denied)
    assert await backlog_after(in_the_child) == 1
    assert await backlog_after(in_the_parent) == 4  # the search fails, so the parent comes whole
    async with client.open_queue_consumer(topic, "work") as consumer:
        await take(consumer, 4)
        await consumer.commit()
        await cli(f"seek {topic} work --to earliest")
        assert sorted(values(await take(consumer, 4))) == [b"a", b"b", b"c", b"d"]
    assert backend.violations == []
    without_url = {"DAGWATCH_URL": None, "DAGWATCH_ADMIN_URL": backend.admin_url}
    refused = await invoke(f"subscriptions seek {topic} work --to 1h", 1, **without_url)
    assert "with --url" in refused.stderr


async def test_a_delete_fails_if_a_consumer_slips_in_and_keeps_a_cursor(
    cli, backend, admin, topic, monkeypatch
):
    async def delete_beside_a_consumer(self, *names):
        async with open_line(backend.url) as line:
            await line.subscribe(first_segment(topic), subscription="work")
            await delete(self, *names)

    delete = dagwatch.Admin.delete_subscription
    await admin.create(topic)
    await admin.create_subscription(topic, "work")
    with monkeypatch.context() as patched:
        patched.setattr(dagwatch.Admin, "delete_subscription", delete_beside_a_consumer)
        assert "kept a part of 'work'" in (await cli(f"delete {topic} work", 1)).stderr
