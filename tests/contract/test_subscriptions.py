"""How a segment deals entries to consumers, in single frames."""

import re
import time

import mmh3
import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import InitialPosition, ServerError, SubType
from tests.support.raw_consuming import QUARTERS, by_bucket

SHARED = {"subType": SubType.SHARED}
EXCLUSIVE = {"subType": SubType.EXCLUSIVE}
READER = EXCLUSIVE | {"durable": False}
TYPES = {"shared": SHARED, "exclusive": EXCLUSIVE, "by bucket": by_bucket(), "reader": READER}
END = schema.ReachedEndOfTopic


def for_types(*names):
    return pytest.mark.parametrize("kind", [TYPES[name] for name in names], ids=names)


async def one_in_each_bucket(line, segment):
    return [
        (await line.publish(segment, 2, entry_hash_min=start, entry_hash_max=start))[0]
        for start, _ in QUARTERS
    ]


@for_types(*TYPES)
async def test_a_batch_costs_a_permit_a_message_but_only_shared_stops_at_zero(line, segment, kind):
    ids = await line.publish(segment, *[10] * 5)
    sent = 1 if kind is SHARED else 3
    consumer = await line.subscribe(segment, permits=3, **kind)
    assert await consumer.entries(sent) == ids[:sent]
    await consumer.flow(10 * sent - 3)
    assert await consumer.entries(0) == []
    await consumer.flow(1)
    assert await consumer.entries(1) == [ids[sent]]


@for_types("shared", "exclusive", "by bucket")
async def test_a_batch_comes_again_with_the_bits_that_every_ack_left_set(line, segment, kind):
    batch, after = await line.publish(segment, 70, 1)
    first = await line.subscribe(segment, permits=100, **kind)
    await first.entries(2)
    await first.ack(batch, ack_set=[0b1110, 0b11])
    await first.ack(batch, ack_set=[0b0111])  # a word left out counts as acknowledged
    await first.close()
    second = await line.subscribe(segment, permits=1, **kind)
    assert [word for word in (await second.next()).ack_set if word] == [0b0110]
    await second.flow(2)  # it cost two permits, not seventy
    assert await second.entries(1) == [after]


async def test_an_ack_with_a_batch_index_and_no_set_finishes_the_batch(line, segment):
    batch, after = await line.publish(segment, 5, 1)
    first = await line.subscribe(segment, permits=10)
    await first.entries(2)
    await first.ack(batch, batch_index=0)
    await first.nack()
    assert await first.entries(1) == [after]


async def test_an_ack_beyond_the_end_fails_and_one_by_nobody_is_not_answered(line, segment):
    ((ledger, entry),) = await line.publish(segment, 1)
    consumer = await line.subscribe(segment)
    await line.send(schema.Ack(consumer_id=999, ack_type=0, request_id=999))
    assert not (await consumer.ack((ledger, entry))).HasField("error")
    receipt = await consumer.ack((ledger, entry + 1))
    assert (receipt.HasField("error"), receipt.error) == (True, ServerError.UnknownError)
    assert line.take_nowait(lambda command: isinstance(command, schema.AckResponse)) == []


async def test_a_cumulative_ack_may_end_inside_a_batch(line, segment):
    ids = await line.publish(segment, 4, 4, 4)
    first = await line.subscribe(segment, permits=20, **EXCLUSIVE)
    await first.entries(3)
    await first.ack(ids[1], cumulative=True, ack_set=[0b1100])
    await first.close()
    second = await line.subscribe(segment, permits=20, **EXCLUSIVE)
    assert (await second.next()).ack_set == [0b1100]
    assert await second.entries(1) == ids[2:]


@for_types("shared", "exclusive", "by bucket")
async def test_any_other_cumulative_ack_succeeds_and_does_nothing(backend, line, segment, kind):
    ids = await line.publish(segment, 1, 1)
    consumer = await line.subscribe(segment, permits=10, **kind)
    await consumer.entries(2)
    receipt = await consumer.ack(*(ids if kind is EXCLUSIVE else ids[1:]), cumulative=True)
    await consumer.nack()
    assert (receipt.HasField("error"), await consumer.entries(2)) == (False, ids)
    backend.violations.clear()


async def test_anyone_may_ack_any_entry_and_the_holes_outlast_a_change_of_type(line, segment):
    ids = await line.publish(segment, 1, 1, 1, 1)
    holder, other = await line.subscribe(segment, permits=2), await line.subscribe(segment)
    await holder.entries(2)
    await other.ack(ids[1], ids[3])
    await holder.close()
    await other.close()
    exclusive = await line.subscribe(segment, permits=10, **EXCLUSIVE)
    assert await exclusive.entries(2) == [ids[0], ids[2]]


@pytest.mark.unloads
async def test_an_unload_closes_a_consumer_and_its_entries_come_again(backend, line, segment):
    ids = await line.publish(segment, 1, 1)
    closed = await line.subscribe(segment, permits=10)
    await closed.entries(2)
    await closed.ack(ids[0])
    await backend.unload()
    await closed.wait_closed()
    await closed.flow(10)
    reply = await line.request(schema.GetLastMessageId(consumer_id=closed.id))
    assert reply.error == ServerError.MetadataError
    assert await (await line.subscribe(segment, permits=10)).entries(1) == ids[1:]
    assert await closed.unread() == []


@for_types(*TYPES)
async def test_the_end_comes_once_all_is_acknowledged(admin, topic, line, segment, kind):
    ids = await line.publish(segment, 1, 1)
    consumer = await line.subscribe(segment, permits=2, **kind)
    await consumer.entries(2)
    await admin.split(topic, 0)
    await consumer.ack(ids[1])
    assert await consumer.unread(END) == []
    await consumer.ack(ids[0])
    assert await consumer.next(END)


async def test_the_end_goes_to_all_but_a_latecomer_must_flow_for_it(admin, topic, line, segment):
    ids = await line.publish(segment, 1)
    holder, bystander = await line.subscribe(segment, permits=1), await line.subscribe(segment)
    await holder.entries(1)
    await admin.split(topic, 0)
    await holder.ack(*ids)
    assert await bystander.next(END)
    await holder.close()
    await bystander.close()
    latecomer = await line.subscribe(segment)
    assert await latecomer.unread(END) == []
    await latecomer.flow(1)
    assert await latecomer.next(END)


async def test_a_reader_of_the_same_name_tells_whether_a_subscription_exists(line, segment):
    async def reason(**fields):
        command = schema.Subscribe(topic=segment, subscription="work", consumer_id=99, **fields)
        reply = await line.request(command)
        assert reply.error == ServerError.NotAllowedError
        return reply.message

    # Only the words tell these two refusals from others of their code.
    probe = await line.subscribe(segment, **READER)
    assert "NonDurable sub" in await reason(subType=SubType.SHARED)
    await probe.close()
    # The broker removes a reader's subscription only after it has answered the close.
    await (await line.resubscribe(segment, refused=ServerError.NotAllowedError)).close()
    assert re.search(r"\bDurable sub", await reason(**READER))


async def test_the_initial_position_counts_only_for_a_new_cursor(line, segment):
    await line.publish(segment, 1)
    await (await line.subscribe(segment, initialPosition=InitialPosition.LATEST)).close()
    later = await line.publish(segment, 1)
    assert await (await line.subscribe(segment, permits=10)).entries(1) == later


@for_types("shared", "by bucket")
async def test_a_nack_raises_the_count_of_the_entries_it_names_or_of_all(line, segment, kind):
    ids = await line.publish(segment, 1, 1)
    consumer = await line.subscribe(segment, permits=10, consumer_epoch=0, **kind)
    await consumer.entries(2)
    await consumer.nack(ids[1])
    again = await consumer.next()
    assert (again.message_id.entryId, again.redelivery_count) == (ids[1][1], 1)
    assert not again.HasField("consumer_epoch")
    await consumer.nack()
    assert [(await consumer.next()).redelivery_count for _ in ids] == [1, 2]


async def test_a_close_keeps_the_count_until_the_last_consumer_leaves(line, segment):
    await line.publish(segment, 1)
    first = await line.subscribe(segment, permits=10)
    await first.next()
    await first.nack()
    await first.next()
    second = await line.subscribe(segment, permits=10)
    await first.close()
    assert (await second.next()).redelivery_count == 1
    await second.close()
    third = await line.subscribe(segment, permits=10)
    assert (await third.next()).redelivery_count == 0


async def test_any_nack_rewinds_an_exclusive_consumer(line, segment):
    ids = await line.publish(segment, 1, 1, 1)
    consumer = await line.subscribe(segment, permits=10, consumer_epoch=0, **EXCLUSIVE)
    await consumer.entries(3)
    await consumer.ack(ids[1])
    await consumer.nack(ids[2], consumer_epoch=1)
    again = [await consumer.next() for _ in range(2)]
    assert [(m.message_id.entryId, m.redelivery_count, m.consumer_epoch) for m in again] == [
        (ids[0][1], 0, 1),
        (ids[2][1], 0, 1),
    ]


@for_types(*TYPES)
async def test_only_sharing_consumers_wait_for_a_delayed_message(line, segment, kind):
    tomorrow = int(time.time() + 86400) * 1000
    ids = await line.publish(segment, None, key="k", deliver_at_time=tomorrow)
    ids += await line.publish(segment, None, key="k")
    expected = ids[1:] if kind["subType"] != SubType.EXCLUSIVE else ids
    consumer = await line.subscribe(segment, permits=10, **kind)
    assert await consumer.entries(len(expected)) == expected


async def test_a_delayed_message_is_delivered_from_a_sealed_segment(admin, topic, line, segment):
    consumer = await line.subscribe(segment, permits=10)
    ids = await line.publish(segment, None, deliver_at_time=int(time.time() * 1000) + 1500)
    await admin.split(topic, 0)
    assert await consumer.entries(1) == ids
    assert await consumer.unread(END) == []
    await consumer.ack(*ids)
    assert await consumer.next(END)


async def test_a_consumer_at_its_limit_gets_nothing_until_it_is_down_to_half(line, segment):
    consumer = await line.subscribe(segment, permits=100_000)
    ids = await line.publish(segment, *[12_500] * 4)
    await consumer.entries(4)
    withheld = await line.publish(segment, 1)
    await consumer.ack(ids[0])
    assert await consumer.entries(0) == []
    await consumer.ack(ids[1])
    assert await consumer.entries(1) == withheld


async def test_a_consumer_fences_out_those_of_another_mode(line, segment):
    exclusive = await line.subscribe(segment, **EXCLUSIVE)
    for kind in (EXCLUSIVE, SHARED, by_bucket()):
        assert await line.refusal(segment, **kind) == ServerError.ConsumerBusy
    await exclusive.close()
    await line.subscribe(segment, **by_bucket())
    for kind in (EXCLUSIVE, SHARED, by_bucket(flag=False)):
        assert await line.refusal(segment, **kind) == ServerError.ConsumerBusy


async def test_sharers_must_all_declare_the_whole_list_of_buckets(line, segment):
    assert await line.refusal(segment, **by_bucket(QUARTERS[:2])) == ServerError.UnknownError
    await line.subscribe(segment, **by_bucket())
    for ranges in (QUARTERS[:2], [(0, 0xFFFF)], []):
        assert await line.refusal(segment, **by_bucket(ranges)) == ServerError.ConsumerAssignError


async def test_buckets_are_spread_by_name_and_the_last_name_gets_the_spare(line, segment):
    sharers = {
        name: await line.subscribe(segment, permits=100, consumer_name=name, **by_bucket())
        for name in "cab"
    }
    ids = await one_in_each_bucket(line, segment)
    assert await sharers["a"].entries(1) == ids[:1]
    assert await sharers["b"].entries(1) == ids[1:2]
    assert await sharers["c"].entries(2) == ids[2:]


async def test_an_entry_without_a_stamp_goes_by_its_key(line, segment):
    sharers = [
        await line.subscribe(segment, permits=100, consumer_name=name, **by_bucket())
        for name in "abcd"
    ]
    for key in ("north", "south", "east", "west"):
        ids = await line.publish(segment, None, key=key)
        bucket = mmh3.hash(key, signed=False) % 0x10000 // 0x4000
        assert await sharers[bucket].entries(1) == ids


@pytest.mark.parametrize("release", ["ack", "nack", "close"])
async def test_a_moving_bucket_waits_for_its_old_owner(line, segment, release):
    old = await line.subscribe(segment, permits=100, consumer_name="a", **by_bucket())
    before = await one_in_each_bucket(line, segment)
    await old.entries(4)
    await old.ack(*before[:3])
    new = await line.subscribe(segment, permits=100, consumer_name="b", **by_bucket())
    after = await one_in_each_bucket(line, segment)
    assert await old.entries(2) == after[:2]
    assert await new.entries(1) == [after[2]]
    await old.ack(*after[:2])
    if release == "ack":
        await old.ack(before[3])
        assert await new.entries(1) == [after[3]]
    else:
        await (old.nack(before[3]) if release == "nack" else old.close())
        assert await new.entries(2) == [before[3], after[3]]
