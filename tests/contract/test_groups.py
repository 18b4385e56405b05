"""How a topic's controller deals segments to members, in single frames."""

import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import MemberType, ServerError, SubType
from tests.support.raw_consuming import (
    QUARTERS,
    by_bucket,
    first_segment,
    open_line,
    read_stats,
    segment_ids,
    wait_for_stats,
)


def share(assignment):
    """Such as "0 2", or "1/4" for a part in segment 1, which has 4 buckets."""
    return " ".join(
        f"{s.segment_id}/{len(s.bucket_ranges)}" if s.bucket_ranges else str(s.segment_id)
        for s in assignment.segments
    )


def is_absent(name):
    return lambda about: any(
        each["consumerName"] == name and not each["connected"] for each in about["consumers"]
    )


@pytest.mark.parametrize(
    ("segments", "shares_after_each_join"),
    [
        (1, [["0"], ["0/4"] * 2, ["0/4"] * 3, ["0/4"] * 4, [*["0/4"] * 4, ""]]),
        (2, [["0 1"], ["0", "1"], ["0/2", "0/2", "1"], ["0/2", "0/2", "1/2", "1/2"]]),
        (3, [["0 1 2"], ["0 2", "1"], ["0", "1", "2"], ["0", "1", "2", ""]]),
    ],
    ids=["one", "two", "three"],
)
async def test_segments_are_dealt_by_name_and_shared_by_a_surplus(
    admin, line, topic, segments, shares_after_each_join
):
    await admin.create(topic, segments=segments)
    members = []
    for name, expected in zip("edcba", shares_after_each_join, strict=False):
        newcomer = await line.join(topic, name)
        assignments = [newcomer.reply.assignment] + [await member.push() for member in members]
        assert [share(each) for each in assignments] == expected
        assert {each.layout_epoch for each in assignments} == {0}
        assert await newcomer.unread() == []
        members.insert(0, newcomer)


async def test_each_sharer_is_given_all_buckets_and_a_leave_takes_effect_at_once(
    admin, line, topic
):
    await admin.create(topic)
    a, b = await line.join(topic, "a"), await line.join(topic, "b")
    assert await a.push() == b.reply.assignment
    (segment,) = b.reply.assignment.segments
    assert (segment.segment_topic, segment.hash_end) == (first_segment(topic), 0xFFFF)
    assert [(each.start, each.end) for each in segment.bucket_ranges] == QUARTERS
    for _ in range(2):  # the second time, nobody has that id
        assert isinstance(await b.leave(), schema.Success)
    assert (share(await a.push()), await a.unread(), await b.unread()) == ("0", [], [])


async def test_a_join_is_refused_in_its_own_reply(admin, line, topic):
    await admin.create(topic)
    await line.join(topic, "a")
    for name, member, error in [
        (f"topic://public/default/{topic}-missing", "b", ServerError.UnknownError),
        (f"topic://public/default/{topic}", "", ServerError.UnknownError),
        (topic, "b", ServerError.UnknownError),
        ("a/b", "b", ServerError.InvalidTopicName),
    ]:
        reply = await line.request(
            schema.ScalableTopicSubscribe(
                topic=name,
                subscription="work",
                consumer_name=member,
                consumer_id=1,
                consumer_type=0,
            )
        )
        assert (reply.HasField("error"), reply.error) == (True, error)


async def test_a_first_join_elects_a_controller_and_tells_the_watches(admin, line, topic):
    await admin.create(topic)
    watch = schema.ScalableTopicLookup(session_id=1, topic=f"topic://public/default/{topic}")
    await line.send(watch)
    update = await line.take(lambda command: isinstance(command, schema.ScalableTopicUpdate))
    assert not update.dag.controller_broker_url
    await line.join(topic, "a")
    assert await line.take(
        lambda command: (
            isinstance(command, schema.ScalableTopicUpdate) and command.dag.controller_broker_url
        )
    )


async def test_children_are_assigned_once_their_parent_is_drained(admin, line, topic):
    await admin.create(topic)
    member = await line.join(topic, "a")
    ids = await line.publish(first_segment(topic), 1)
    consumer = await line.subscribe(first_segment(topic), permits=1, subType=SubType.EXCLUSIVE)
    await consumer.entries(1)
    await admin.split(topic, 0)
    sealed = await member.push()
    assert (sealed.layout_epoch, share(sealed)) == (1, "0")
    # The segment itself checks no assignment.
    await line.subscribe(f"segment://public/default/{topic}/0000-7fff-1", **by_bucket())
    await consumer.ack(*ids)
    drained = await member.push()
    assert (drained.layout_epoch, share(drained)) == (1, "1 2")


async def test_a_new_subscription_is_given_one_generation_at_a_time(admin, line, topic):
    await admin.create(topic)
    await admin.rebucket(topic, 0, 2)
    await admin.split(topic, 1)
    member = await line.join(topic, "a")
    assignment, seen = member.reply.assignment, []
    for _ in range(2):
        seen.append(share(assignment))
        # It is empty, but counts as drained only once it has a cursor.
        await line.subscribe(assignment.segments[0].segment_topic)
        assignment = await member.push()
    assert [*seen, share(assignment)] == ["0", "1", "2 3"]
    await member.leave()  # with its last member, the group forgets what is drained
    assert share((await line.join(topic, "a")).reply.assignment) == "0"


async def test_a_migrated_topics_partitions_are_drained_first(backend, admin, line, topic):
    await backend.create_classic(topic, 2)
    partitions = [f"persistent://public/default/{topic}-partition-{n}" for n in range(2)]
    consumers = [await line.subscribe(partition, permits=1) for partition in partitions]
    ids = await line.publish(partitions[1], 1)
    await backend.rest("POST", f"scalable/public/default/{topic}/migrate")
    member = await line.join(topic, "a")
    assert [s.segment_topic for s in member.reply.assignment.segments] == partitions
    assert share(await member.push()) == "1"
    await consumers[1].ack(*ids)
    assert share(await member.push()) == "2 3"


async def test_a_checkpoint_group_has_no_gate_and_shares_nothing(admin, line, topic):
    await admin.create(topic)
    await admin.split(topic, 0)
    members = [await line.join(topic, n, consumer_type=MemberType.CHECKPOINT) for n in "abcd"]
    assert [share(await member.repeat()) for member in members] == ["1", "0", "2", ""]


async def test_only_a_subscription_with_a_member_gets_cursors_on_children(
    backend, admin, line, topic
):
    await admin.create(topic)
    for subscription in ("joined", "left", "attached"):
        await line.subscribe(first_segment(topic), subscription=subscription)
    await line.join(topic, "a", subscription="joined")
    await (await line.join(topic, "a", subscription="left")).leave()
    await admin.split(topic, 0)
    stats = (await read_stats(backend.admin_url, topic))["subscriptions"]
    assert {name: (about["type"], sorted(about["segments"])) for name, about in stats.items()} == {
        "joined": ("STREAM", ["0", "1", "2"]),
        "left": ("QUEUE", ["0"]),
        "attached": ("QUEUE", ["0"]),
    }


async def test_a_member_that_returns_within_its_grace_disturbs_nobody(backend, admin, line, topic):
    await admin.create(topic, segments=2)
    async with open_line(backend.url) as lost:
        await lost.join(topic, "a")
        peer = await line.join(topic, "b")
    await wait_for_stats(backend.admin_url, topic, "work", is_absent("a"))
    returned = await line.join(topic, "a")
    assert (share(returned.reply.assignment), await peer.unread()) == ("0", [])


async def test_an_old_connections_end_evicts_the_live_member_unless_it_repeats_its_join(
    backend, admin, line, topic
):
    await admin.create(topic, segments=3)
    async with open_line(backend.url) as old_line:
        old = await old_line.join(topic, "careful")
        await old_line.join(topic, "careless")
        await old.push()
        careful, careless = await line.join(topic, "careful"), await line.join(topic, "careless")
        peer = await line.join(topic, "peer")
        assert (share(await careful.push()), share(await careless.push())) == ("0", "1")
        assert await old.unread() == []
    for name in ("careful", "careless"):
        await wait_for_stats(backend.admin_url, topic, "work", is_absent(name))
    await careful.repeat()
    fence = await line.subscribe(careless.reply.assignment.segments[0].segment_topic)
    assert (share(await careful.push()), share(await peer.push())) == ("0 2", "1")
    assert (await careless.unread(), await fence.unread(schema.CloseConsumer)) == ([], [])


@pytest.mark.parametrize("new_id", [1, 2], ids=["the same id", "another id"])
async def test_an_old_holders_leave_removes_a_namesake_with_its_id(
    backend, admin, line, topic, new_id
):
    await admin.create(topic, segments=2)
    async with open_line(backend.url) as old_line:
        old = await old_line.join(topic, "a", consumer_id=1)
        await line.join(topic, "a", consumer_id=new_id)
        peer = await line.join(topic, "b")
        await old.leave()
        assert segment_ids(await peer.repeat()) == ([0, 1] if new_id == 1 else [1])


@pytest.mark.unloads
async def test_an_unload_leaves_the_members_alone(backend, admin, line, topic):
    await admin.create(topic)
    member = await line.join(topic, "a")
    consumer = await line.subscribe(first_segment(topic))
    await backend.unload()
    await consumer.wait_closed()
    await line.join(topic, "b")
    assert [share(each) for each in [await member.push(), *await member.unread()]] == ["0/4"]


async def test_deleting_a_subscription_drops_its_members_but_no_cursor_in_use(
    backend, admin, line, topic
):
    await admin.create(topic, segments=2)
    member = await line.join(topic, "a")
    kept, closed = [await line.subscribe(s.segment_topic) for s in member.reply.assignment.segments]
    await closed.close()
    await admin.delete_subscription(topic, "work")
    about = (await read_stats(backend.admin_url, topic))["subscriptions"]["work"]
    assert list(about["segments"]) == ["0"]
    assert share((await line.join(topic, "b")).reply.assignment) == "0 1"
    assert (await member.unread(), await kept.unread(schema.CloseConsumer)) == ([], [])


async def test_a_child_can_be_read_before_it_is_assigned(admin, line, topic, segment):
    await line.publish(segment, 1)
    member = await line.join(topic, "a")
    await line.subscribe(segment, subType=SubType.EXCLUSIVE)
    child = (await admin.split(topic, 0)).segments[1]._name
    stored = await line.publish(child, 1)
    early = await line.subscribe(child, permits=1, subType=SubType.EXCLUSIVE)
    assert await early.entries(1) == stored
    assert segment_ids(await member.repeat()) == [0]
