"""`dagwatch dead-letters list` and `replay`."""

import json
from datetime import UTC, datetime

import pytest

from dagwatch import schemas
from tests.support.command_line import invoke
from tests.support.dead_letters import fail, says, stored
from tests.support.poison import noise

pytestmark = pytest.mark.parametrize(
    "backend_choice", ["sim-pulsar", pytest.param("real", marks=pytest.mark.pulsar)], indirect=True
)


@pytest.fixture
def command(backend, topic):
    async def run(verb, *words, status=0):
        urls = "--url", backend.url, "--admin-url", backend.admin_url
        done = await invoke(["dead-letters", verb, f"{topic}-dead", *words, *urls], status)
        return [*map(json.loads, done.stdout.splitlines())] if "--json" in words else done.output

    return run


def by_key(messages):
    return [
        [
            m.data and hash(m.data),
            m.key,
            m.key_bytes,
            m.ordering_key,
            m.properties,
            m.event_time,
            m.schema_version,
        ]
        for m in sorted(messages, key=lambda each: each.key)
    ]


async def test_a_replay_restores_every_field_once(admin, client, topic, command):
    await admin.create(topic)
    async with client.open_producer(topic, chunking=True) as producer:
        moment = datetime(2026, 1, 2, tzinfo=UTC)
        await producer.send(b"paid", key="k", properties={"a": "b"}, event_time=moment)
        await producer.send(None, key=b"\xff", ordering_key=b"\x00")
        await producer.send(b"", key="")
        await producer.send(noise(5_500_000), key="k")
    async with client.open_producer(topic, schema=schemas.String()) as producer:
        await producer.send("é", key="k")
    originals = await stored(client, topic)
    await fail(client, topic, 5)

    listed = await command("list", "--json")
    assert {each["origin_id"] for each in listed} == {str(each.id) for each in originals}
    assert {(each["origin_subscription"], each["error"][:15]) for each in listed} == {
        ("work", "ValueError('why")
    }
    assert "would send 5 letters" in await command("replay", "--dry-run")
    plan, done = await command("replay", "--json")
    assert (plan["letters"], plan["subscriptions"], done["letters"]) == (5, ["work"], 5)

    by_id = {str(each.id): each for each in originals}
    replayed = (await stored(client, topic))[5:]
    assert by_key(replayed) == by_key(by_id[each["origin_id"]] for each in listed)
    assert await admin.backlog(f"{topic}-dead") == {"dead-letters": 0}
    assert "no letters wait" in await command("replay")
    assert await admin.backlog(topic) != {"work": 0}


async def test_letters_with_no_subscription_go_back_in_order_and_by_parts_of_batches(
    admin, client, topic, command
):
    dead = f"{topic}-dead"
    for name in topic, dead:
        await admin.create(name)
    await admin.create_subscription(topic, "work")
    values = [b"%d" % n for n in range(150)]
    async with client.open_producer(dead) as producer:
        for part in values[:75], values[75:]:
            await producer.enqueue_many(part, keys=["k"] * 75, properties=[says(topic)] * 75)
            await producer.flush()
            if part[0] == b"0":
                await admin.split(dead, 0)
    listed = await command("list", "--json")
    assert [each["value"].encode() for each in listed] == values
    await command("replay", "--dry-run")
    assert await admin.backlog(dead) == {}

    assert "which it will create" in await command("replay", listed[70]["id"])
    assert "no longer waits" in await command("replay", listed[70]["id"])
    await command("replay")
    replayed = [each.value for each in await stored(client, topic)]
    assert replayed == [values[70], *values[:70], *values[71:]]
    assert await admin.backlog(dead) == {"dead-letters": 0}


async def test_classic_letters_reach_other_subscriptions_only_if_asked(
    backend, admin, client, topic, command
):
    await backend.create_classic(topic, 2)
    async with (
        client.open_queue_consumer(topic, "proofreader-eu"),
        client.open_producer(topic) as producer,
    ):
        await producer.send(b"paid", key="k")
    await fail(client, topic, 1)
    assert "'proofreader-eu' of" in await command("replay", status=1)
    async with client.open_queue_consumer(f"{topic}-dead", "dead-letters", name="on-call"):
        assert "in use by on-call" in await command("replay", "--all-subscriptions", status=1)
    assert len(await stored(client, topic)) == 1
    await command("replay", "--all-subscriptions")
    assert [each.value for each in await stored(client, topic)] == [b"paid", b"paid"]
    assert await admin.backlog(f"{topic}-dead") == {"dead-letters": 0}
