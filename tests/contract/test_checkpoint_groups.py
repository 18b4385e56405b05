"""Checkpoint groups: the fence, and positions and order across members."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import dagwatch
from tests.support.checkpoint_groups import AsyncStore, Store, has_handled, open_member, working
from tests.support.traffic import KEYS, assert_keys_in_order, segment_of
from tests.support.waiting import PATIENCE, take, until, values


class Rounds:
    """Sends the next number under every key."""

    def __init__(self, producer):
        self._producer, self.sent = producer, 0

    async def send(self, count=2):
        for _ in range(count):
            value = b"%d" % (self.sent // len(KEYS))
            await self._producer.enqueue_many([value] * len(KEYS), keys=KEYS)
            await self._producer.flush()
            self.sent += len(KEYS)


async def test_members_come_and_go_through_splits_and_merges_and_get_each_message_once_in_order(
    client, admin, topic
):
    await admin.create(topic)
    store, by_all = AsyncStore(), []
    async with client.open_producer(topic) as producer:
        rounds = Rounds(producer)
        await rounds.send()
        await admin.split(topic, 0)
        await rounds.send()
        await admin.merge(topic, 1, 2)  # Segment 3 stays empty.
        await admin.split(topic, 3)
        await rounds.send()
        async with working(client, store, "b", by_all, topic) as b:
            async with working(client, store, "a", by_all, topic) as a:
                async with working(client, store, "c", by_all, topic) as c:
                    await admin.split(topic, 4)
                    await rounds.send()
                    await has_handled(by_all, rounds.sent)
                await rounds.send()
                await admin.merge(topic, 7, 5)
                await rounds.send()
            await rounds.send()
            await has_handled(by_all, rounds.sent)
    assert len(by_all) == rounds.sent
    assert_keys_in_order(by_all)
    assert sum(each.statistics().received > 0 for each in (a, b, c)) > 1
    finished = [n for n in range(9) if store.state(n, topic).finished]
    assert finished == [0, 1, 2, 3, 4, 5, 7]


async def test_the_next_owner_is_fenced_out_until_the_receive_after_a_save(
    client, admin, topic, events
):
    await admin.create(topic)
    store, by_a = Store(), []
    async with client.open_producer(topic) as producer:
        await producer.enqueue_many([b"1", b"2", b"3"])
    async with open_member(client, store, "b", topic) as b:
        assert values(await take(b, 1, ack=False)) == [b"1"]
        async with working(client, store, "a", by_a, topic) as a:
            await events.wait_for(dagwatch.Revoked)
            await until(lambda: "another member to release" in (a.statistics().waiting_for or ""))
            assert "the hand-over of segment 0 waits for save()" in b.statistics().waiting_for
            await b.save()
            assert "waits for the receive after save()" in b.statistics().waiting_for
            assert store.loads.count(0) == 2  # both are b's
            assert b.receive_nowait() is None
            await has_handled(by_a, 2)
    assert values(by_a) == [b"2", b"3"]


async def test_the_fence_shows_no_backlog_once_all_is_saved(client, admin, topic):
    await admin.create(topic)
    async with open_member(client, Store(), "a", topic) as a:
        async with client.open_producer(topic) as producer:
            await producer.send(b"1")
        await a.receive()
        assert (await admin.backlog(topic))["mirror-reader-fence"] == 1
        await a.save()
        with trio.fail_after(PATIENCE):
            while (await admin.backlog(topic))["mirror-reader-fence"]:  # noqa: ASYNC110
                await trio.sleep(0.01)


async def test_cuts_and_unloads_alone_repeat_nothing(backend, tap, client, admin, namespace):
    topic = f"{namespace}/orders"
    await admin.create(topic, segments=2)
    store, by_all = Store(), []
    async with (
        dagwatch.open_client(backend.url) as direct,
        direct.open_producer(topic) as producer,
        working(client, store, "a", by_all, topic),
        working(client, store, "b", by_all, topic),
    ):
        rounds = Rounds(producer)
        await rounds.send()
        await has_handled(by_all, 1)
        tap.cut()
        await rounds.send()
        await admin.split(topic, 0)
        await rounds.send()
        await has_handled(by_all, rounds.sent)
        await backend.unload(namespace)
        await rounds.send()
        await has_handled(by_all, rounds.sent)
    assert len(by_all) == rounds.sent
    assert_keys_in_order(by_all)


@pytest.mark.parametrize("partitions", [0, 2])
async def test_on_a_classic_topic_a_second_member_stands_by_and_takes_over(
    backend, client, topic, partitions
):
    await backend.create_classic(topic, partitions)
    store, by_all = Store(), []
    async with client.open_producer(topic) as producer:
        rounds = Rounds(producer)
        await rounds.send()
        async with open_member(client, store, "a", topic) as a:
            by_all += await take(a, rounds.sent, ack=False)
            await a.save()
            async with working(client, store, "b", by_all, topic) as b:
                await until(lambda: "stands by" in (b.statistics().waiting_for or ""))
                await a.aclose()
                await rounds.send()
                await has_handled(by_all, rounds.sent)
    assert len(by_all) == rounds.sent == 2 * b.statistics().received
    assert {segment_of(message.id) for message in by_all} == set(range(partitions or 1))
    assert_keys_in_order(by_all)


async def test_a_start_at_a_time_is_saved_even_for_an_empty_segment(client, admin, topic):
    await admin.create(topic)
    store = Store()
    async with working(client, store, "a", [], topic, start=timedelta(0)):
        await until(lambda: store)
    async with client.open_producer(topic) as producer:
        await producer.send(b"meanwhile")
    later = datetime.now(UTC) + timedelta(hours=1)
    async with open_member(client, store, "a", topic, start=later) as a:
        assert values(await take(a, 1, ack=False)) == [b"meanwhile"]


async def test_the_records_of_a_topic_that_was_created_again_are_refused(client, admin, topic):
    await admin.create(topic)
    store = Store()
    async with client.open_producer(topic) as producer:
        await producer.send(b"old")
    async with open_member(client, store, "a", topic) as a:
        await a.receive()
        await a.save()
    await admin.delete(topic)
    await admin.create(topic)
    async with open_member(client, store, "a", topic) as a:
        with pytest.raises(dagwatch.CheckpointError, match="created again"), trio.fail_after(30):
            await a.receive()
