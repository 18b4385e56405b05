from functools import partial

import pytest
import trio

import dagwatch
from tests.support.waiting import ranges


def lineage(layout):
    return [
        (s.id, s.sealed, s.parents, s.children, s._bucket_splits) for s in layout.segments.values()
    ]


async def test_each_change_returns_the_new_layout(admin, topic):
    created = await admin.create(topic, 3)
    assert (created.epoch, ranges(created)) == (0, [(0, 21844), (21845, 43689), (43690, 65535)])
    split = await admin.split(topic, 0)
    assert ranges(split)[:2] == [(0, 10922), (10923, 21844)]
    await admin.merge(topic, 1, 4)
    layout = await admin.rebucket(topic, 2, 3)
    assert (layout.epoch, ranges(layout)) == (3, [(0, 10922), (10923, 43689), (43690, 65535)])
    assert lineage(layout) == [
        (0, True, (), (3, 4), ()),
        (1, True, (), (5,), ()),
        (2, True, (), (6,), ()),
        (3, False, (0,), (), ()),
        (4, True, (0,), (5,), ()),
        (5, False, (1, 4), (), (32768,)),
        (6, False, (2,), (), (21845, 43690)),
    ]


async def test_a_change_that_cannot_be_made_gives_the_brokers_reason(admin, topic):
    await admin.create(topic, 3)
    await admin.split(topic, 0)
    for change, status, reason in [
        (lambda: admin.split(topic, 0), 500, "Cannot split non-active segment: 0"),
        (lambda: admin.split(topic, 9), 500, "Segment not found: 9"),
        (lambda: admin.merge(topic, 3, 2), 500, "Segments are not adjacent"),
        (lambda: admin.rebucket(topic, 1, 1), 412, "Segment 1 already has the requested"),
    ]:
        with pytest.raises(dagwatch.AdminError) as caught:
            await change()
        assert (caught.value.status, caught.value.reason[: len(reason)]) == (status, reason)
    for change in (admin.create, admin.migrate):
        with pytest.raises(dagwatch.TopicExistsError):
            await change(topic)


async def test_every_call_names_a_missing_topic(admin, topic):
    for call, *arguments in [
        (admin.layout,),
        (admin.delete,),
        (admin.migrate,),
        (admin.backlog,),
        (admin.split, 0),
        (admin.merge, 0, 1),
        (admin.rebucket, 0, 2),
        (admin.create_subscription, "s"),
        (admin.delete_subscription, "s"),
        (admin.seek, "s", "earliest"),
        (admin.auto_scaling,),
        (partial(admin.set_auto_scaling, enabled=True),),
    ]:
        with pytest.raises(dagwatch.TopicNotFoundError, match=topic):
            await call(topic, *arguments)


async def test_changes_to_one_topic_run_one_at_a_time(admin, topic):
    await admin.create(topic, 4)
    epochs = []

    async def split(segment_id):
        epochs.append((await admin.split(topic, segment_id)).epoch)

    async with trio.open_nursery() as nursery:
        for segment_id in range(4):
            nursery.start_soon(split, segment_id)
    assert epochs == [1, 2, 3, 4]


async def test_topics_are_listed_by_their_properties(admin, topic):
    properties = {"team": f"{topic} & co=1"}
    name = (await admin.create(topic, properties=properties)).topic
    assert name in await admin.topics("public/default")
    assert await admin.topics("public/default", properties=properties) == [name]
    assert await admin.topics("public/default", properties={**properties, "a": "b"}) == []
    await admin.delete(topic)
    assert name not in await admin.topics("public/default")


async def test_a_registered_subscription_has_a_backlog_in_new_segments_too(client, admin, topic):
    await admin.create(topic)
    await admin.create_subscription(topic, "night shift")
    await admin.create_subscription(topic, "audit", mode="stream")
    async with client.open_producer(topic) as producer:
        await producer.send(b"1")
        await admin.split(topic, 0)
        await producer.send(b"2")
    assert await admin.backlog(topic) == {"night shift": 2, "audit": 2}
    await admin.delete_subscription(topic, "night shift")
    assert await admin.backlog(topic) == {"audit": 2}


async def test_a_consumer_registers_its_subscription(client, admin, topic):
    async with client.open_queue_consumer(topic, "work", create=True):
        pass
    await admin.split(topic, 0)
    async with client.open_producer(topic) as producer:
        await producer.send(b"")
    assert await admin.backlog(topic) == {"work": 1}
