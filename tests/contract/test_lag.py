"""`dagwatch lag` and `dagwatch subscriptions`, with bare connections for members that misbehave."""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trio
from click.testing import CliRunner

import dagwatch
from dagwatch._admin.rates import History
from dagwatch._admin.samples import take_sample
from dagwatch._cli import main
from dagwatch._model.names import TopicName
from dagwatch._protocol import schema
from dagwatch._protocol.codes import InitialPosition, KeySharedMode, MemberType, SubType
from dagwatch._protocol.default_names import owner
from tests.support.raw import open_raw
from tests.support.raw_consuming import open_line
from tests.support.traffic import KEYS
from tests.support.waiting import PATIENCE, take

TIMES = "connected_since", "last_ack"
NOBODY = "no consumer is connected"


class Commands:
    """Run in a thread, since a process for each would take most of these tests' time."""

    def __init__(self, admin_url):
        self._admin_url = admin_url

    async def _run(self, arguments):
        if arguments[0] == "lag" and "--interval" not in arguments:
            arguments = [*arguments, "--interval", "0"]
        arguments = [*arguments, "--admin-url", self._admin_url]
        invoke = partial(CliRunner().invoke, main, arguments, catch_exceptions=False, color=True)
        return await trio.to_thread.run_sync(invoke)

    async def text(self, *arguments):
        done = await self._run(arguments)
        assert done.exit_code == 0, done.stderr
        # On a slow machine a consumer falls silent for long enough to be mentioned.
        return re.sub(r'; no ack[^"\n]*', "", done.output)

    async def objects(self, *arguments):
        return [json.loads(line) for line in (await self.text(*arguments, "--json")).splitlines()]

    async def error(self, *arguments, status=1):
        done = await self._run(arguments)
        assert (done.exit_code, done.stdout) == (status, "")
        return done.stderr

    async def stalls(self, topic, subscription="s"):
        return [row["waiting_for"] for row in await self.objects("lag", topic, subscription)]

    async def wait_for_stalls(self, topic, expected):
        with trio.move_on_after(PATIENCE):
            while (stalls := await self.stalls(topic)) != expected:  # noqa: ASYNC110
                await trio.sleep(0.02)
        assert stalls == expected


@pytest.fixture
def cli(backend):
    return Commands(backend.admin_url)


async def send(client, topic, count, keys=("k",)):
    """One entry for each message."""
    async with client.open_producer(topic, linger=0) as producer:
        for n in range(count):
            await producer.send(b"x", key=keys[n % len(keys)])


async def join(raw, topic, name, kind=MemberType.STREAM):
    command = schema.ScalableTopicSubscribe(
        request_id=1,
        topic=f"topic://public/default/{topic}",
        subscription="s",
        consumer_name=name,
        consumer_id=1,
        consumer_type=kind,
    )
    return (await raw.ask(command)).assignment.segments


async def attach(raw, topic, name, kind, *, subscription="s", **fields):
    command = schema.Subscribe(
        topic=f"segment://public/default/{topic}/0000-ffff-0",
        subscription=subscription,
        subType=kind,
        consumer_name=f"{name}-seg-0",
        consumer_id=1,
        request_id=1,
        initialPosition=InitialPosition.EARLIEST,
        **fields,
    )
    assert isinstance(await raw.attach(command), schema.Success)


async def receive(raw, count, *, spare_permits=0):
    await raw.send(schema.Flow(consumer_id=1, messagePermits=count + spare_permits))
    return [(await raw.receive()).message_id for _ in range(count)]


async def test_subscriptions_are_created_listed_and_deleted(cli, admin, client, topic):
    full_name = (await admin.create(topic)).topic
    for command in (["subscriptions", "list"], ["lag"]):
        assert await cli.text(*command, topic) == f"{full_name} has no subscriptions\n"
    await send(client, topic, 3)
    for _ in range(2):
        created = await cli.text("subscriptions", "create", topic, "jobs")
        assert created == "registered jobs as a queue subscription\n"
    assert await cli.objects("subscriptions", "create", topic, "帳簿", "--mode", "stream") == [
        {"topic": full_name, "subscription": "帳簿", "mode": "stream", "backlog": 3, "members": []}
    ]
    assert (await cli.text("subscriptions", "list", topic)).splitlines() == [
        "SUBSCRIPTION  MODE    BACKLOG  MEMBERS",
        "jobs          queue         3  -",
        "帳簿          stream        3  -",
    ]
    assert await cli.text("subscriptions", "delete", topic, "帳簿") == "deleted 帳簿\n"
    listed = await cli.objects("subscriptions", "list", topic)
    assert [row["subscription"] for row in listed] == ["jobs"]


async def test_a_stream_is_not_registered_as_a_queue(cli, admin, topic):
    await admin.create(topic)
    await admin.create_subscription(topic, "s", mode="stream")
    error = await cli.error("subscriptions", "create", topic, "s")
    assert "'s' exists as a stream subscription" in error


async def test_a_change_of_mode_that_the_broker_ignores_is_an_error(cli, admin, topic):
    await admin.create(topic)
    await admin.create_subscription(topic, "s", mode="queue")
    error = await cli.error("subscriptions", "create", topic, "s", "--mode", "stream")
    assert "'s' exists as a queue subscription" in error


async def test_a_checkpoint_group_is_not_taken_for_a_stream(cli, backend, admin, topic):
    await admin.create(topic)
    async with open_raw(backend.url) as first, open_raw(backend.url) as second:
        await join(first, topic, "alice", MemberType.CHECKPOINT)
        await join(second, topic, "bob", MemberType.CHECKPOINT)
        assert (await cli.text("lag", topic)).splitlines() == [
            "s: checkpoint, no segment for bob",
            "SEGMENT  STATE   BACKLOG  MEMBERS  STATUS",
            "      0  active        -  alice    only the consumer knows its position",
        ]


async def test_a_subscription_in_use_is_not_deleted(cli, admin, client, topic):
    await admin.create(topic)
    async with client.open_queue_consumer(topic, "s", name="alice"):
        assert "in use by alice" in await cli.error("subscriptions", "delete", topic, "s")


async def test_a_wrong_name_is_answered_with_those_that_exist(cli, admin, topic):
    await admin.create(topic)
    assert "has no subscription 'biling'; it has none" in await cli.error("lag", topic, "biling")
    for name in ("audit", "billing"):
        await admin.create_subscription(topic, name)
    for command in (["lag"], ["subscriptions", "delete"]):
        assert "it has 'billing' and 'audit'" in await cli.error(*command, topic, "biling")
    for command in (["lag"], ["subscriptions", "delete"], ["subscriptions", "create"]):
        error = await cli.error(*command, f"{topic}x", "s")
        assert f"no topic://public/default/{topic}x; public/default has '{topic}'" in error
    assert "no/where has no scalable topics" in await cli.error("lag", "no/where/t")
    assert "without '/'" in await cli.error("subscriptions", "create", topic, "a/b", status=2)


async def test_a_stream_is_followed_through_a_split(cli, backend, admin, client, topic):
    await admin.create(topic)
    await admin.create_subscription(topic, "s", mode="stream")
    await send(client, topic, 5)
    await admin.split(topic, 0)
    gate = ["waits for its parent 0 (5 unacknowledged)"] * 2
    assert await cli.stalls(topic) == [NOBODY, *gate]

    async with open_raw(backend.url) as session, open_raw(backend.url) as reader:
        await join(session, topic, "alice")
        assert await cli.stalls(topic) == ["waits for alice to attach", *gate]
        await attach(reader, topic, "alice", SubType.EXCLUSIVE)
        ids = await receive(reader, 2)
        assert (await cli.text("lag", topic)).splitlines()[:6] == [
            "s: stream, backlog 5",
            "SEGMENT  STATE   BACKLOG  MEMBERS  STATUS",
            "      0  sealed        5  alice    waits for alice (no permits)",
            "      1  active        0  -        waits for its parent 0 (5 unacknowledged)",
            "      2  active        0  -        waits for its parent 0 (5 unacknowledged)",
            "",
        ]
        ids += await receive(reader, 3, spare_permits=10)
        await cli.wait_for_stalls(topic, ["waits for alice to acknowledge what it was sent", *gate])

        await reader.send(schema.Ack(consumer_id=1, ack_type=0, message_id=ids))
        assert isinstance(await reader.receive(), schema.ReachedEndOfTopic)
        poll = "waits for the controller's next drain poll"
        # The poll may come at any moment, and then nothing waits.
        assert await cli.stalls(topic) in (
            [f"is drained, and {poll}", *[f"{poll}, as its ancestors are drained"] * 2],
            [None] * 3,
        )


async def test_an_unregistered_stream_waits_for_a_member_that_is_away(cli, backend, admin, topic):
    await admin.create(topic)
    await admin.split(topic, 0)
    await admin.rebucket(topic, 1, 1)
    async with open_raw(backend.url) as session:
        await join(session, topic, "alice")
    await cli.wait_for_stalls(
        topic,
        [
            "waits for alice to reconnect, or for the grace period to end",
            *["waits for its parent 0 (not yet subscribed to)"] * 2,
            "waits for its parent 1 (not yet subscribed to)",
        ],
    )
    assert [row["backlog"] for row in await cli.objects("lag", topic)] == [None] * 4
    assert (await cli.text("lag", topic)).startswith("s: stream, backlog 0+\n")


async def test_buckets_wait_for_their_old_owner(cli, backend, admin, client, topic):
    await admin.create(topic)
    await send(client, topic, len(KEYS), KEYS)
    async with (
        open_raw(backend.url) as first,
        open_raw(backend.url) as second,
        open_raw(backend.url) as alice,
        open_raw(backend.url) as bob,
    ):
        await join(first, topic, "alice")
        (segment,) = await join(second, topic, "bob")
        sharing = schema.KeySharedMeta(
            keySharedMode=KeySharedMode.STICKY,
            hashRanges=segment.bucket_ranges,
            entryBucketDispatch=True,
        )
        await attach(alice, topic, "alice", SubType.KEY_SHARED, keySharedMeta=sharing)
        await receive(alice, len(KEYS), spare_permits=10)
        await attach(bob, topic, "bob", SubType.KEY_SHARED, keySharedMeta=sharing)
        await receive(bob, 0, spare_permits=10)
        owed = f"waits for alice to acknowledge {len(KEYS)} messages"
        await cli.wait_for_stalls(topic, [f"{owed}, before 2 buckets can change owner"])
        assert (await cli.objects("lag", topic))[0]["members"] == ["alice", "bob"]


async def test_an_unregistered_queue_waits_for_a_full_consumer(cli, backend, admin, client, topic):
    full_name = (await admin.create(topic)).topic
    await send(client, topic, 5)
    async with open_raw(backend.url) as reader:
        await attach(reader, topic, "alice", SubType.SHARED)
        await receive(reader, 2)
        await cli.wait_for_stalls(topic, ["waits for alice (2 unacknowledged, no permits)"])
        (row,) = await cli.objects("lag", topic)
        assert [consumer["name"] for consumer in row.pop("attached")] == ["alice"]
        assert row == {
            "topic": full_name,
            "subscription": "s",
            "mode": "queue",
            "segment": 0,
            "sealed": False,
            "backlog": 5,
            "backlog_per_second": None,
            "bytes_per_second": None,
            "messages_per_second": None,
            "members": ["alice"],
            "waiting_for": "waits for alice (2 unacknowledged, no permits)",
        }


@pytest.mark.parametrize("partitions", [None, 0, 1], ids=["scalable", "classic", "partitioned"])
async def test_a_member_has_a_host_and_times_and_a_segment_has_rates(
    cli, backend, admin, client, topic, partitions
):
    await (admin.create(topic) if partitions is None else backend.create_classic(topic, partitions))
    name, history = TopicName.parse(topic), History()
    sample = partial(take_sample, admin, name, classic=partitions is not None, exact=False)
    began = datetime.now(UTC) - timedelta(milliseconds=1)
    async with client.open_stream_consumer(topic, "s") as consumer:
        history.add(await sample())
        await send(client, topic, 3)
        rates = history.add(await sample())
        entries_per_second = rates.backlog_changes["s"][0]
        assert 30 < rates.bytes_in[0] / entries_per_second < 300  # the size of an entry
        if partitions is not None:
            assert rates.messages_in[0] == pytest.approx(entries_per_second)

        (row,) = await cli.objects("lag", topic)
        (before,) = row["attached"]
        assert (row["mode"], row["backlog"]) == ("stream", 3)
        assert (before["host"], before["last_ack"]) == ("127.0.0.1", None)
        assert before["name"].startswith(f"{owner()}-")
        assert before["client_version"] == f"dagwatch-{dagwatch.__version__}"
        await take(consumer, 1)
        await consumer.commit()
        (row,) = await cli.objects("lag", topic, "--interval", "0.01")
        assert (row["backlog"], row["backlog_per_second"], row["bytes_per_second"]) == (2, 0, 0)
        times = [datetime.fromisoformat(row["attached"][0][k]) for k in TIMES]
        assert began <= times[0] <= times[1] <= datetime.now(UTC)


async def test_a_failover_consumer_that_stands_by_is_not_waited_for(cli, backend, client, topic):
    await backend.create_classic(topic, 1)
    partition = f"persistent://public/default/{topic}-partition-0"  # it goes to the first by name
    async with open_line(backend.url) as line:
        for name in ("bob", "alice"):
            await line.subscribe(
                partition, subscription="s", subType=SubType.FAILOVER, consumer_name=name
            )
        await send(client, topic, 1)
        assert (await cli.text("lag", topic)).splitlines()[:3] == [
            "s: stream, backlog 1, no partition for bob",
            "PARTITION  BACKLOG  MEMBERS  STATUS",
            "        0        1  alice    waits for alice (no permits)",
        ]


async def test_a_classic_topic_is_followed_through_its_migration(
    cli, backend, admin, client, topic
):
    await backend.create_classic(topic, 1)
    assert "has no subscriptions" in await cli.text("lag", topic)
    async with client.open_queue_consumer(topic, "s", name="alice") as consumer:
        await send(client, topic, 2)
        messages = await take(consumer, 2, ack=False)
        await cli.wait_for_stalls(topic, ["waits for alice to acknowledge 2 messages"])
        await admin.migrate(topic)
        await cli.wait_for_stalls(topic, ["waits for alice to acknowledge 2 messages", None])
        consumer.ack_all(messages)
        await cli.wait_for_stalls(topic, [None, None])
        rows = (await cli.text("lag", topic)).splitlines()[2:]
        assert rows[0].endswith("drained")
        assert rows[1].endswith("up to date")


async def test_names_cannot_drive_the_terminal_or_forge_a_line(cli, backend, admin, client, topic):
    await admin.create(topic)
    await send(client, topic, 1)
    name = "a\x1b[2J\n\x9b\u202eb"
    async with open_raw(backend.url) as reader:
        await attach(reader, topic, name, SubType.SHARED, subscription=name)
        outputs = [
            (await cli.text("lag", topic), 6),
            (await cli.text("subscriptions", "list", topic), 2),
            (await cli.error("lag", topic, "other"), 1),
        ]
        assert (await cli.objects("lag", topic))[0]["members"] == [name]
    for output, lines in outputs:
        assert r"a\x1b[2J\n\x9b\u202eb" in output
        assert [line.isprintable() for line in output.split("\n")[:-1]] == [True] * lines
