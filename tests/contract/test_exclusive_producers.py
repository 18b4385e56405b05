"""Exclusive, waiting and fencing producers, as an application sees them."""

from contextlib import AsyncExitStack

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.rivals import assert_fenced, assert_taken, read_all
from tests.support.waiting import until


@pytest.fixture
async def rival(backend):
    async with dagwatch.open_client(backend.url) as client:
        yield client


async def test_a_holder_keeps_others_out_through_a_split_and_a_merge_while_idle(
    backend, admin, client, rival, tap, topic
):
    def attached():
        return sum(reply.topic_epoch > 0 for reply in tap.replies(schema.ProducerSuccess))

    await admin.create(topic)
    async with client.open_producer(topic, name="holder", access="exclusive") as holder:
        await admin.split(topic, 0)
        await until(lambda: attached() == 3)
        await assert_taken(backend.url, topic)
        await admin.merge(topic, 1, 2)
        await until(lambda: attached() == 4)
        with pytest.raises(dagwatch.BrokerError, match=r"holder.*no shared producer") as refusal:
            async with rival.open_producer(topic):
                pass
        assert (refusal.value.code, refusal.value.retryable) == ("ProducerBusy", True)
        await holder.send(b"mine")
    assert len({reply.topic_epoch for reply in tap.replies(schema.ProducerSuccess)} - {0}) == 1
    async with rival.open_producer(topic, access="exclusive") as successor:
        await successor.send(b"next")
    assert await read_all(rival, topic) == [b"mine", b"next"]


async def test_a_waiter_follows_a_split_and_takes_over_when_the_holder_closes(
    admin, client, rival, topic
):
    async def wait_and_send():
        async with rival.open_producer(topic, access="wait") as waiter:
            await waiter.send(b"waiter", key="a")

    await admin.create(topic)
    async with (
        trio.open_nursery() as nursery,
        client.open_producer(topic, name="holder", access="exclusive") as holder,
    ):
        nursery.start_soon(wait_and_send)
        await until(lambda: "exclusive producer 'holder" in (rival.statistics().waiting_for or ""))
        await admin.split(topic, 0)
        await holder.send(b"holder", key="a")
    assert await read_all(rival, topic) == [b"holder", b"waiter"]


@pytest.mark.parametrize("partitions", [None, 0, 3], ids=["scalable", "classic", "partitioned"])
async def test_a_fence_is_final_for_the_old_holder(backend, admin, client, topic, partitions):
    if partitions is None:
        await admin.create(topic, segments=2)
    else:
        await backend.create_classic(topic, partitions)
    async with client.open_producer(topic, name="billing", access="exclusive") as old:
        await old.send(b"old", key="a")
        async with client.open_producer(topic, name="billing", access="fence") as new:
            await assert_fenced(old)
            await new.send(b"new", key="a")
            assert new.statistics().reconnects == 0  # though the broker closed a connection
    assert await read_all(client, topic) == [b"old", b"new"]


async def test_shared_producers_stay_out_after_a_fence_in_the_middle_of_a_write(
    admin, client, rival, topic
):
    async def write_until_fenced():
        with pytest.raises(dagwatch.DagwatchError, match="this producer has lost"):  # noqa: PT012
            while True:
                await old.send(b"")

    await admin.create(topic)
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(client.open_producer(topic, access="exclusive"))
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(write_until_fenced)
            await stack.enter_async_context(rival.open_producer(topic, access="fence"))
        await assert_fenced(old)
        with pytest.raises(dagwatch.BrokerError, match="no shared producer"):
            await stack.enter_async_context(rival.open_producer(topic))


async def test_a_successor_with_sequence_ids_goes_on_from_the_marks_of_the_one_that_it_fences(
    backend, admin, client, rival, namespace
):
    topic, options = f"{namespace}/orders", {"name": "billing", "sequence_ids": True}
    await backend.rest("POST", f"namespaces/{namespace}/deduplication", b"true")
    await admin.create(topic)
    async with client.open_producer(topic, access="exclusive", **options) as old:
        await old.send(b"1", sequence_id=1)
        async with rival.open_producer(topic, access="fence", **options) as new:
            await assert_fenced(old, sequence_id=2)
            assert await new.send(b"1", sequence_id=1) is None
            await new.send(b"2", sequence_id=2)
    assert await read_all(client, topic) == [b"1", b"2"]


async def test_an_idle_producer_that_was_fenced_does_not_take_the_children(
    admin, client, rival, tap, topic
):
    await admin.create(topic)
    async with client.open_producer(topic, access="exclusive") as old:
        async with rival.open_producer(topic, access="fence"):
            pass
        await admin.split(topic, 0)
        await until(lambda: old.statistics().error)
        await assert_fenced(old)
    assert len({request.topic for request in tap.requests(schema.Producer)}) == 1


async def test_a_holder_keeps_the_topic_through_an_unload_and_past_its_own_stale_producer(
    backend, admin, client, tap, namespace
):
    def confirm(line, frame):
        line.to_client(schema.Success(request_id=frame.command.request_id))

    topic = f"{namespace}/orders"
    await admin.create(topic)
    async with client.open_producer(topic, access="exclusive") as holder:
        await backend.unload(namespace)
        await holder.send(b"after the unload")
        # The client is made to give its producer up, and the broker hears nothing of that.
        with tap.on_request(schema.CloseProducer, confirm):
            producer_id = tap.requests(schema.Producer)[-1].producer_id
            tap.data.to_client(schema.CloseProducer(producer_id=producer_id, request_id=0))
            await until(lambda: tap.requests(schema.Producer)[-1].producer_id != producer_id)
        await holder.send(b"after the loss")
        await assert_taken(backend.url, topic)


async def test_a_holder_keeps_a_classic_topic_through_its_migration(
    backend, admin, client, rival, topic
):
    await backend.create_classic(topic, 2)
    async with client.open_producer(topic, access="exclusive") as holder:
        await holder.send(b"classic", key="a")
        await admin.migrate(topic)
        await until(lambda: not holder._session.layout.classic)
        await holder.send(b"scalable", key="a")
        await assert_taken(backend.url, topic)
    assert await read_all(rival, topic) == [b"classic", b"scalable"]
