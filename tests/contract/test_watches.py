"""What a layout watch and a namespace watch are told, and what they are not, in single frames."""

import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import MetadataResult, ServerError
from tests.support.raw_consuming import first_segment, open_line


def scalable(topic):
    return f"topic://public/default/{topic}"


def classic(topic):
    return f"persistent://public/default/{topic}"


async def test_each_form_of_a_name_gives_the_scalable_topic_and_its_full_name(admin, line, topic):
    await admin.create(topic, 2)
    for name in (scalable(topic), classic(topic), f"public/default/{topic}", topic):
        update = (await line.watch(name)).first
        assert update.resolved_topic_name == scalable(topic)
        assert [segment.legacy_topic_name for segment in update.dag.segments] == ["", ""]


async def test_a_partitions_name_and_a_non_persistent_one_are_refused(line, topic):
    for name, code in [
        (scalable(f"{topic}-partition-0"), ServerError.TopicNotFound),
        (f"non-persistent://public/default/{topic}", ServerError.NotAllowedError),
    ]:
        assert (await line.watch(name, create=True)).first.error == code


async def test_a_classic_topic_is_found_only_by_its_classic_name_with_a_segment_a_partition(
    backend, line, topic
):
    topic += "=a:b"
    await backend.create_classic(topic, 3)
    assert (await line.watch(scalable(topic))).first.error == ServerError.TopicNotFound
    dag = (await line.watch(classic(topic))).first.dag
    assert dag.epoch == 0
    assert {segment.segment_id: segment.legacy_topic_name for segment in dag.segments} == {
        n: classic(f"{topic}-partition-{n}") for n in range(3)
    }


@pytest.mark.parametrize("kind", ["missing", "scalable", "whole", "partitioned"])
async def test_asking_for_partitions_succeeds_exactly_for_a_classic_topic(
    backend, admin, line, topic, kind
):
    if kind == "scalable":
        await admin.create(topic)
    elif kind != "missing":
        await backend.create_classic(topic, 0 if kind == "whole" else 2)
    reply = await line.request(
        schema.PartitionedMetadata(topic=classic(topic), metadata_auto_creation_enabled=False)
    )
    if kind in ("whole", "partitioned"):
        assert reply.response == MetadataResult.SUCCESS
    else:
        assert (reply.response, reply.error) == (MetadataResult.FAILED, ServerError.TopicNotFound)


async def test_a_refused_watch_is_over_although_the_topic_comes_later(admin, line, topic):
    refused = await line.watch(scalable(topic))
    assert refused.first.error == ServerError.TopicNotFound
    await admin.create(topic)
    witness = await line.watch(scalable(topic))
    await admin.split(topic, 0)
    await witness.wait_for_epoch(1)
    assert await refused.unread() == []


async def test_an_id_belongs_to_its_connection_and_a_close_frees_it(backend, admin, line, topic):
    await admin.create(topic)
    await admin.create(f"{topic}-next")
    async with open_line(backend.url) as other_line:
        witness = await other_line.watch(scalable(topic), session_id=7)
        await line.watch(scalable(topic), session_id=7)
        await line.send(schema.ScalableTopicClose(session_id=7))
        reused = await line.watch(scalable(f"{topic}-next"), session_id=7)
        await admin.split(topic, 0)
        await witness.wait_for_epoch(1)
    await admin.split(f"{topic}-next", 0)
    updates = [reused.first, *await reused.wait_for_epoch(1), *await reused.unread()]
    assert {update.resolved_topic_name for update in updates} == {scalable(f"{topic}-next")}


async def test_every_push_is_the_whole_layout(admin, line, topic):
    await admin.create(topic)
    watch = await line.watch(scalable(topic))
    await admin.split(topic, 0)
    await admin.split(topic, 1)
    segments = (await watch.wait_for_epoch(2))[-1].dag.segments
    assert {s.segment_id: s.state for s in segments} == {0: 1, 1: 1, 2: 0, 3: 0, 4: 0}


async def test_an_unload_closes_a_producer_and_tells_the_watch_nothing(
    backend, admin, line, namespace
):
    layout = await admin.create(f"{namespace}/t")
    producer, _ = await line.try_to_produce(first_segment("t", namespace))
    watch = await line.watch(layout.topic)
    await backend.unload(namespace)
    await producer.wait_closed()
    assert await watch.unread() == []


async def test_a_forced_deletion_closes_a_producer_and_gives_the_watch_no_error(
    admin, line, topic, segment
):
    producer, _ = await line.try_to_produce(segment)
    watch = await line.watch(scalable(topic))
    await admin.delete(topic)
    await producer.wait_closed()
    assert (await line.try_to_produce(segment))[1].error == ServerError.TopicNotFound
    assert not any(update.HasField("error") for update in await watch.unread())


async def test_a_segment_in_use_survives_a_deletion_without_force(backend, line, topic, segment):
    producer, _ = await line.try_to_produce(segment)
    await backend.rest("DELETE", f"scalable/public/default/{topic}")
    assert (await line.watch(scalable(topic))).first.error == ServerError.TopicNotFound
    await producer.send(0)
    assert isinstance(await producer.next_reply(), schema.SendReceipt)


async def names_in(line, namespace):
    await line.send(schema.WatchScalableTopics(watch_id=1, namespace=namespace))
    return await line.take(is_about_names)


def is_about_names(command):
    return isinstance(command, schema.WatchScalableTopicsUpdate)


async def test_a_missing_namespace_is_empty_and_a_malformed_one_is_refused(line, topic):
    assert (await names_in(line, "no slash")).error == ServerError.InvalidTopicName
    update = await names_in(line, f"public/{topic}")
    assert (update.HasField("snapshot"), update.snapshot.topics) == (True, [])


async def test_a_namespace_lists_a_classic_topic_once_migrated_and_ignores_splits(
    backend, admin, line, namespace
):
    await admin.create(f"{namespace}/new")
    await backend.rest("PUT", f"persistent/{namespace}/old")
    assert (await names_in(line, namespace)).snapshot.topics == [f"topic://{namespace}/new"]
    await admin.split(f"{namespace}/new", 0)
    await admin.migrate(f"{namespace}/old")
    diff = (await line.take(is_about_names)).diff
    assert (diff.added, diff.removed) == ([f"topic://{namespace}/old"], [])
