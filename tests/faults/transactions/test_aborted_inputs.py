"""Which messages come again after an abort, and in which order."""

import pytest
import trio

from dagwatch import TransactionAbortedError
from dagwatch._protocol import schema
from dagwatch._protocol.codes import SubType
from tests.support.raw_consuming import first_segment, open_line
from tests.support.raw_transactions import begin
from tests.support.transactional_acks import (
    abort,
    both_kinds,
    commit,
    gets_nothing,
    open_consumer,
    publish,
    receive,
)
from tests.support.waiting import buffered, values


@pytest.fixture
async def stream(client):
    async with open_consumer(client, "stream") as consumer:
        yield consumer


async def test_on_a_stream_they_come_before_what_is_in_the_inbox(client, tap, stream):
    sent = await publish(client, 4, 4)
    messages, subscribes = await receive(stream, 2), len(tap.requests(schema.Subscribe))
    await abort(client, stream, messages)
    assert stream.statistics().unacked == 0
    again = await receive(stream, 8)
    assert values(again) == sent
    assert [message.redelivery_count for message in again] == [1, 1, 0, 0, 0, 0, 0, 0]
    assert len(tap.requests(schema.Subscribe)) == subscribes
    assert (stream.statistics().received, stream.statistics().unacked) == (10, 8)


async def test_on_a_queue_they_starve_no_others(client, consumer):
    sent, seen = await publish(client, 1, 1, 1), set()
    await trio.sleep(1)
    for _ in sent:
        await abort(client, consumer, messages := await receive(consumer, 1))
        seen.add(messages[0].value)
    assert len(seen) > 1


async def test_they_come_as_they_were_sent(client, producer, consumer):
    await producer.send(b"a", properties={"hops": "1"})
    [message] = await receive(consumer, 1)
    message.properties["hops"] = "2"
    await abort(client, consumer, [message])
    assert (await receive(consumer, 1))[0].properties == {"hops": "1"}


async def test_a_later_message_that_is_handed_out_cannot_commit_first(client, stream):
    sent = await publish(client, 2, 2, 2)
    early, middle, late = [await receive(stream, 2) for _ in range(3)]
    with pytest.raises(TransactionAbortedError, match="earlier message"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            stream.ack_all(middle, transaction=transaction)
            await abort(client, stream, early)
    with pytest.raises(TransactionAbortedError, match="earlier message"):
        await commit(client, stream, late)
    assert values(await receive(stream, 6)) == sent
    assert await gets_nothing(stream)


async def test_nor_can_one_that_is_in_another_transaction_already(client, stream):
    sent = await publish(client, 4)
    early, late = [await receive(stream, 2) for _ in range(2)]
    with pytest.raises(TransactionAbortedError, match="earlier message"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            stream.ack_all(late, transaction=transaction)
            await abort(client, stream, early)
    assert values(await receive(stream, 4)) == sent


@both_kinds
async def test_an_ack_after_an_abort_in_the_background_brings_its_messages_again(client, kind):
    sent = await publish(client, 3)
    async with open_consumer(client, kind) as consumer:
        messages = await receive(consumer, 3)
        with pytest.raises(TransactionAbortedError, match="lifetime"):  # noqa: PT012
            async with client.open_transaction(lifetime=1) as transaction:
                await trio.sleep(5)
                with pytest.raises(TransactionAbortedError):
                    consumer.ack_all(messages, transaction=transaction)
                consumer.ack_all(messages, transaction=transaction)
        assert values(await receive(consumer, 3)) == sent
        assert await gets_nothing(consumer)


@both_kinds
async def test_the_rest_of_a_batch_that_was_aborted_halfway_comes_again(sim, client, kind):
    sim.create("wide", segments=4)
    sent = [
        value
        for n in range(8)
        for value in await publish(client, 1, topic="wide", first=n, key=str(n))
    ]
    async with open_consumer(client, kind, "wide") as consumer:
        batch = await consumer.receive_batch(8, max_wait=5)
        await abort(client, consumer, batch[:3])
        assert consumer.statistics().unacked == 0
        again = await receive(consumer, 8)
        assert sorted(values(again)) == sent
        assert await gets_nothing(consumer)
        await commit(client, consumer, again)
    assert sim.backlog("wide", "work") == 0


async def test_on_a_queue_an_abort_leaves_other_tasks_their_messages(client, consumer):
    sent = await publish(client, 3)
    first, second, third = await consumer.receive_batch()
    async with client.open_transaction() as transaction:
        consumer.ack(second, transaction=transaction)
        await abort(client, consumer, [first])
    await commit(client, consumer, [third])
    assert values(await receive(consumer, 1)) == sent[:1]
    assert await gets_nothing(consumer)


@both_kinds
async def test_one_that_is_settled_before_the_next_receive_does_not_come(sim, client, kind):
    sent = await publish(client, 3)
    async with open_consumer(client, kind) as consumer:
        await abort(client, consumer, messages := await receive(consumer, 3))
        consumer.ack(messages[0])
        await commit(client, consumer, messages[1:2])
        assert values(await receive(consumer, 1)) == sent[2:]
        assert await gets_nothing(consumer)
        assert consumer.statistics().received == 4


async def test_a_nack_after_an_abort_keeps_its_delay(client, consumer):
    await publish(client, 1)
    await abort(client, consumer, messages := await receive(consumer, 1))
    consumer.nack(messages[0], delay=30)
    assert await gets_nothing(consumer)
    await receive(consumer, 1)
    assert await gets_nothing(consumer)


async def test_a_transaction_keeps_only_a_part_of_the_budget(sim, client, tap):
    sim.append("orders", 0, sent := [bytes([n]) * 30_000 for n in range(4)])
    async with open_consumer(client, "stream", max_buffer_bytes=256 * 1024) as consumer:
        messages, subscribes = await receive(consumer, 4), len(tap.requests(schema.Subscribe))
        await abort(client, consumer, messages)
        assert consumer.statistics().buffered_bytes == 0
        await buffered(consumer)
        assert values(await receive(consumer, 4)) == sent
        assert len(tap.requests(schema.Subscribe)) == subscribes + 1


# `ack_through`.


async def test_an_ack_through_covers_what_was_handed_out_in_every_topic(sim, client):
    async with open_consumer(client, "stream", ["orders", "more"], create=True) as consumer:
        for topic in "orders", "more":
            await publish(client, 2, 2, topic=topic)
        messages = await receive(consumer, 7)
        async with client.open_transaction() as transaction:
            for message in messages[2], messages[0], messages[3], messages[5]:
                consumer.ack_through(message, transaction=transaction)
        assert consumer.statistics().unacked == 1
    assert sim.backlog("orders", "work") + sim.backlog("more", "work") == 2


async def test_an_ack_through_aborts_if_another_member_has_taken_a_message(client, tap, url):
    async with open_consumer(client, "stream") as consumer:
        await publish(client, 2)
        await receive(consumer, 1)
        with tap.outage():
            await trio.sleep(1)
            async with open_line(url) as line:
                other = await line.subscribe(first_segment("orders"), 9, subType=SubType.EXCLUSIVE)
                taking = await begin(line)
                await taking.ack(other, *await other.entries(1), only=[0], of=2)
                await taking.commit()
        [last] = await receive(consumer, 1)
        with pytest.raises(TransactionAbortedError, match="another consumer"):
            async with client.open_transaction() as transaction:
                consumer.ack_through(last, transaction=transaction)
        assert values(await receive(consumer, 1)) == [b"1"]


async def test_after_an_aborted_ack_through_nothing_is_skipped(sim, client, stream):
    sent = await publish(client, 3, 3)
    async with client.open_transaction() as transaction:
        stream.ack_through((await receive(stream, 5))[-1], transaction=transaction)
        transaction.abort()
    stream.ack_through((await receive(stream, 1))[0])
    await stream.commit()
    assert sim.backlog("orders", "work") == 5
    assert values(await receive(stream, 5)) == sent[1:]


async def test_a_plain_ack_through_does_not_skip_what_an_abort_has_returned(sim, client):
    async with open_consumer(client, "stream", ["orders", "more"], create=True) as consumer:
        sent, early = await publish(client, 2), await receive(consumer, 2)
        await publish(client, 1, topic="more", first=9)
        [late] = await receive(consumer, 1)
        await abort(client, consumer, early)
        consumer.ack_through(late)
        assert values(await receive(consumer, 2)) == sent
