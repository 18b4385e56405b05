import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.traffic import KEYS, send_to_all_keys
from tests.support.waiting import take, until


async def test_a_consumer_that_learns_late_of_a_split_gets_what_reached_the_children(sim, tap, url):
    async with (
        dagwatch.open_client(tap.url) as client,
        client.open_queue_consumer("orders", "unregistered") as consumer,
        dagwatch.open_client(url) as other,
        other.open_producer("orders") as producer,
    ):
        with tap.outage():
            sim.split("orders", 0)
            sim.split("orders", 1)
            await send_to_all_keys(producer, b"")
        assert {message.key for message in await take(consumer, len(KEYS))} == set(KEYS)


async def test_a_close_by_the_broker_and_a_lost_connection_lead_to_one_subscribe(
    tap, producer, consumer
):
    await producer.send(b"prefetched")
    await until(lambda: consumer.statistics().buffered_bytes)
    consumer_id = tap.requests(schema.Subscribe)[0].consumer_id
    tap.data.to_client(schema.CloseConsumer(consumer_id=consumer_id, request_id=2**64 - 1))
    tap.data.hang_up()
    await wait_all_tasks_blocked()
    assert consumer.receive_nowait() is None
    await trio.sleep(60)
    assert len(tap.requests(schema.Subscribe)) == 2
    assert [message.value for message in iter(consumer.receive_nowait, None)] == [b"prefetched"]


async def test_an_ack_whose_receipt_never_comes_is_sent_again(sim, tap, producer, consumer):
    await producer.send(b"")
    with tap.on_request(schema.Ack):
        await take(consumer, 1)
        await until(lambda: tap.requests(schema.Ack))
    await until(lambda: tap.replies(schema.AckResponse))
    await trio.sleep(60)
    assert consumer.receive_nowait() is None


def flip_a_bit(entry):
    return entry[:-1] + bytes([entry[-1] ^ 1])


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda entry: entry[:9]], ids=["payload", "metadata"]
)
async def test_a_damaged_batch_does_not_starve_its_segment_of_permits(
    tap, producer, consumer, damage
):
    with tap.on_reply(
        schema.Message, lambda line, f: line.to_client(f._replace(entry=damage(f.entry)))
    ):
        await producer.enqueue_many([b""] * 500)
        await until(lambda: consumer.receive_nowait() or consumer.statistics().corrupt_entries)
    await producer.send(b"next")
    assert (await take(consumer, 1))[0].value == b"next"


async def test_a_subscription_is_registered_once_its_topic_is_migrated(sim, client):
    sim.create_classic("old", 1)
    async with client.open_queue_consumer("old", "work"):
        sim.migrate("old")
        await trio.sleep(1)
    sim.split("old", 1)
    async with client.open_producer("old") as producer, dagwatch.open_admin(sim.admin_url) as admin:
        await producer.send(b"")
        assert await admin.backlog("old") == {"work": 1}


async def test_a_segment_pruned_unread_is_a_gap_and_one_pruned_after_its_end_is_not(
    sim, tap, producer, consumer, events
):
    sim.split("orders", 0)
    await trio.sleep(1)
    sim.prune("orders", 0)
    await send_to_all_keys(producer, b"unread")
    with tap.outage():
        sim.rebucket("orders", 1, 5)
        sim.rebucket("orders", 3, 6)
        sim.prune("orders", 1)
        sim.prune("orders", 3)
    await until(lambda: consumer.statistics().gaps == 2)
    assert {(gap.segment_id, gap.certain) for gap in events.of(dagwatch.Gap)} == {
        (1, False),
        (3, False),
    }
    await producer.send(b"next", key="a")
    await until(lambda: (message := consumer.receive_nowait()) and message.value == b"next")


async def test_a_sealed_segment_with_messages_is_never_taken_for_empty(sim, tap, client, producer):
    def fail_at_earliest_once(line, frame):
        if frame.command.start_message_id.ledgerId == -1 and not failed:
            failed.append(frame.command.request_id)
            line.to_client(
                schema.Error(request_id=failed[0], error=ServerError.UnknownError, message="")
            )
        else:
            line.to_broker(frame)

    failed = []
    await producer.send(b"v")
    sim.split("orders", 0)
    await trio.sleep(0.05)  # past the push
    with tap.on_request(schema.Subscribe, fail_at_earliest_once):
        async with client.open_queue_consumer("orders", "new") as consumer:
            assert (await take(consumer, 1))[0].value == b"v"
    assert failed


async def test_a_queue_drains_a_sealed_segment_whose_last_acks_a_crash_has_undone(sim, client):
    sim.append("orders", 0, [b"a"])
    sim.split("orders", 0)
    async with client.open_queue_consumer("orders", "work") as consumer:
        await take(consumer, 1)
        await trio.sleep(1)
        with sim.outage():
            log = sim._log("orders", 0)
            log.cursors["work"].move_to(log.cursors["work"].acks._start)
        with trio.move_on_after(400):
            async for message in consumer:
                consumer.ack(message)
        assert sim.backlog("orders", "work") == 0


@pytest.mark.parametrize(
    "order", [[0, 1, 2], [2, 1], [0, 0, 1], [0, 3, 1, 4], [1, 2, 3], [4, 3], [3, 3], []]
)
async def test_ack_all_acks_exactly_its_messages(sim, consumer, order):
    sim.append("orders", 0, [b"0", b"1", b"2"])
    sim.append("orders", 0, [b"3", b"4"])
    messages = await take(consumer, 5, ack=False)
    consumer.ack(messages[1])
    consumer.ack_all([messages[index] for index in order])
    await consumer.commit()
    left = 5 - len({1, *order})
    assert (consumer.statistics().unacked, sim.backlog("orders", "work")) == (left, left)


async def test_ack_all_names_a_bad_item_and_has_acked_those_before_it(sim, client, consumer):
    sim.append("orders", 0, [b"0", b"1"])
    async with client.open_queue_consumer("orders", "other") as other:
        (foreign,), mine = await take(other, 1, ack=False), await take(consumer, 2, ack=False)
    for first, bad, error in ((mine[0], b"text", TypeError), (mine[1], foreign, ValueError)):
        with pytest.raises(error):
            consumer.ack_all([first, bad])
    await consumer.commit()
    assert sim.backlog("orders", "work") == 0
    await consumer.aclose()
    for call in (lambda: consumer.ack(mine[1]), lambda: consumer.ack_all(mine)):
        with pytest.raises(dagwatch.ClosedError):
            call()
