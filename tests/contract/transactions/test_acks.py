"""Acks in transactions, against the simulator and a real broker.

No topic here holds aborted entries, so no abort can deadlock the real broker.
"""

import pytest
import trio

from dagwatch import TransactionAbortedError
from dagwatch._protocol import schema
from dagwatch._protocol.codes import SubType
from tests.support.raw_transactions import begin
from tests.support.transactional_acks import (
    abort,
    acks_in_transactions,
    both_kinds,
    commit,
    entry_of,
    left_in,
    open_consumer,
    publish,
    receive,
    take_the_first_two,
)
from tests.support.waiting import until, values


def losing_plain_acks(tap):
    """Without those that follow a commit, the transaction's own must do."""

    def answer(line, frame):
        if (ack := frame.command).HasField("txnid_most_bits"):
            line.to_broker(frame)
        else:
            line.to_client(
                schema.AckResponse(consumer_id=ack.consumer_id, request_id=ack.request_id)
            )

    return tap.on_request(schema.Ack, answer)


async def leave_pending(line, segment, *parts, committed=(), sub_type=SubType.EXCLUSIVE):
    """Be a consumer that dies in its commit. A part is an entry's number, with indexes or none."""
    consumer = await line.subscribe(segment, 100, subType=sub_type)
    ledger = (await consumer.entries(3))[0][0]
    for acks in committed, parts:
        transaction = await begin(line)
        for entry, *only in acks:
            assert await transaction.ack(consumer, (ledger, entry), only=only, of=4) is None
        if acks is committed:
            await transaction.commit()
    await consumer.close()
    return transaction


@both_kinds
async def test_a_commit_takes_whole_batches_and_parts_of_them(client, tap, topic, kind):
    sent = await publish(client, 1, 130, 64, 3, topic=topic)
    async with open_consumer(client, kind, topic) as consumer:
        messages = await receive(consumer, len(sent))
        consumer.ack(messages[1])
        await consumer.commit()
        with losing_plain_acks(tap):
            for part in [messages[0], *messages[2:70]], messages[70:195], messages[196:197]:
                await commit(client, consumer, part)
        assert consumer.statistics().unacked == 2
    assert [len(ack.message_id) for ack in acks_in_transactions(tap)] == [1] * 5
    assert await left_in(client, kind, topic) == [sent[195], sent[197]]


@both_kinds
async def test_two_transactions_may_share_a_batch(client, tap, topic, kind):
    sent = await publish(client, 6, topic=topic)
    async with open_consumer(client, kind, topic) as consumer:
        messages = await receive(consumer, 6)
        consumer.ack(messages[0])
        await consumer.commit()
        async with trio.open_nursery() as nursery:
            for part in messages[1:3], messages[3:5]:
                nursery.start_soon(commit, client, consumer, part)
    assert await left_in(client, kind, topic) == sent[5:]


@both_kinds
async def test_the_messages_of_an_aborted_transaction_come_again(client, tap, topic, kind):
    sent = await publish(client, 5, 5, topic=topic)
    async with open_consumer(client, kind, topic) as consumer:
        messages, subscribes = await receive(consumer, 10), len(tap.requests(schema.Subscribe))
        await abort(client, consumer, messages)
        again = await receive(consumer, 10)
        assert values(again) == sent
        assert {message.redelivery_count for message in again} == {1}
        assert (len(tap.requests(schema.Subscribe)), tap.requests(schema.Ack)) == (subscribes, [])
        await commit(client, consumer, again)
    assert await left_in(client, kind, topic) == []


@both_kinds
async def test_a_conflict_aborts_and_the_other_messages_come_again(client, tap, topic, kind):
    sent = await publish(client, 2, 2, 2, topic=topic)
    async with open_consumer(client, kind, topic) as consumer:
        messages = await receive(consumer, 6)

        def acknowledge_the_second_entry_first(line, frame):
            if frame.command.message_id[0].entryId == 1:
                ack = frame.command
                line.to_broker(
                    schema.Ack(consumer_id=ack.consumer_id, ack_type=0, message_id=ack.message_id)
                )
            line.to_broker(frame)

        with (
            tap.on_request(schema.Ack, acknowledge_the_second_entry_first),
            pytest.raises(TransactionAbortedError, match="an ack has failed"),
        ):
            await commit(client, consumer, messages)
        again = await receive(consumer, 4)
        assert sorted(values(again)) == sent[:2] + sent[4:]
        assert kind == "queue" or values(again) == sent[:2] + sent[4:]
        await commit(client, consumer, again)
    assert await left_in(client, kind, topic) == []


@both_kinds
async def test_a_reload_that_forgets_the_acks_brings_nothing_again(
    backend, client, tap, namespace, kind
):
    topic = f"{namespace}/orders"
    await publish(client, 3, 3, topic=topic)
    async with open_consumer(client, kind, topic) as consumer:
        messages, held = await receive(consumer, 5), []
        async with trio.open_nursery() as nursery:
            with tap.on_request(schema.EndTxn, lambda *args: held.append(args)):
                nursery.start_soon(commit, client, consumer, messages)
                await until(lambda: held)
                await backend.unload(namespace)
                await until(lambda: tap.replies(schema.CloseConsumer))
            held[0][0].to_broker(held[0][1])
        last = await receive(consumer, 1)
        assert values(last) == [b"5"]
        await commit(client, consumer, last)
    assert await left_in(client, kind, topic) == []


@both_kinds
async def test_a_commit_takes_every_chunk_of_a_message(client, tap, topic, kind):
    async with client.open_producer(topic, create=True, chunking=True) as producer:
        await producer.send(bytes(6 * 2**20))
    async with open_consumer(client, kind, topic) as consumer:
        await abort(client, consumer, await receive(consumer, 1))
        with losing_plain_acks(tap):
            await commit(client, consumer, await receive(consumer, 1))
    assert [len(ack.message_id) for ack in acks_in_transactions(tap)] == [1, 1]
    assert await left_in(client, kind, topic) == []


@pytest.mark.parametrize(
    ("committed", "pending", "left"),
    [
        ([], [[0]], range(12)),
        ([[0, 0], [1]], [[0, 1, 2]], [1, 2, 3, 8, 9, 10, 11]),
        ([[1, 0]], [[1, 1, 2, 3]], [0, 1, 2, 3, *range(5, 12)]),
        ([[0], [1], [2, 0, 2]], [[2, 1]], [9, 11]),
    ],
    ids=["the first entry", "part of it", "the rest of a later one", "between committed ones"],
)
async def test_a_successor_commits_nothing_before_what_a_dead_consumer_has_left_pending(
    client, line, topic, segment, committed, pending, left
):
    sent = await publish(client, 4, 4, 4, topic=topic)
    dead = await leave_pending(line, segment, *pending, committed=committed)
    visible = len(left) - sum(len(each[1:]) or 4 for each in pending)
    async with open_consumer(client, "stream", topic) as consumer:
        with pytest.raises(TransactionAbortedError, match="another consumer's transaction"):
            await commit(client, consumer, await receive(consumer, visible))
        assert "another consumer's transaction" in consumer.statistics().waiting_for
        await dead.abort()
        messages = await receive(consumer, len(left))
        assert values(messages) == [sent[n] for n in left]
        await commit(client, consumer, messages)


async def test_a_successor_s_look_leaves_the_other_transaction_its_acks(
    client, line, topic, segment
):
    sent = await publish(client, 4, 4, 4, topic=topic)
    slow = await leave_pending(line, segment, [0, 1], [1])
    async with open_consumer(client, "stream", topic) as consumer:
        with pytest.raises(TransactionAbortedError, match="another consumer's transaction"):
            await commit(client, consumer, await receive(consumer, 7))
        await slow.commit()
        messages = await receive(consumer, 7)
        assert values(messages) == [sent[0], *sent[2:4], *sent[8:]]
        await commit(client, consumer, messages)
    assert await left_in(client, "stream", topic) == []


async def test_a_successor_goes_on_after_a_part_of_a_batch_that_is_committed(
    client, line, topic, segment
):
    sent = await publish(client, 4, 4, 4, topic=topic)
    await leave_pending(line, segment, committed=[[0, 0, 1], [1], [2, 0]])
    async with open_consumer(client, "stream", topic) as consumer:
        messages = await receive(consumer, 5)
        assert values(messages) == sent[2:4] + sent[9:]
        await commit(client, consumer, messages)


@both_kinds
async def test_a_plain_ack_does_not_cover_what_is_pending_in_the_same_batch(
    client, line, topic, segment, kind
):
    sent = await publish(client, 4, 1, 1, topic=topic)
    sub_type = SubType.SHARED if kind == "queue" else SubType.EXCLUSIVE
    dead = await leave_pending(line, segment, [0, 0, 1], sub_type=sub_type)
    async with open_consumer(client, kind, topic) as consumer:
        messages = await receive(consumer, 4)
        assert values(messages) == sent[2:]
        consumer.ack_all(messages)
        await consumer.commit()
        await dead.abort()
        messages = await receive(consumer, 2)
        assert values(messages) == sent[:2]
        consumer.ack_all(messages)
    assert await left_in(client, kind, topic) == []


async def test_a_batch_that_comes_in_part_and_then_whole_is_handed_out_once(
    client, tap, line, topic, segment
):
    sent = await publish(client, 4, 1, 1, topic=topic)
    dead = await leave_pending(line, segment, [0, 0, 1], sub_type=SubType.SHARED)
    async with open_consumer(client, "queue", topic) as consumer:
        await until(lambda: len(tap.replies(schema.Message)) == 3)
        await dead.abort()
        await until(lambda: len(tap.replies(schema.Message)) == 4)
        for expected in sent[2:4], sent[4:], sent[:2]:
            messages = await receive(consumer, 2)
            assert values(messages) == expected
            await commit(client, consumer, messages)
            await consumer.commit()
        assert consumer.receive_nowait() is None
    assert await left_in(client, "queue", topic) == []


@pytest.mark.parametrize("size", [4, 64, 65])
async def test_the_rest_of_a_refused_batch_comes_again_although_a_peer_stays(
    client, line, topic, segment, size
):
    sent = await publish(client, size, topic=topic)
    peer = await line.subscribe(segment)
    async with open_consumer(client, "queue", topic) as consumer:
        messages = await receive(consumer, size)
        await take_the_first_two(line, peer, messages)
        with pytest.raises(TransactionAbortedError, match="pending ack status"):
            await commit(client, consumer, messages)
        rest = await receive(consumer, size - 2)
        assert values(rest) == sent[2:]
        await commit(client, consumer, rest)
    await peer.wait_for_backlog(0)


@pytest.mark.parametrize("commits", [True, False], ids=["commits", "aborts"])
async def test_a_refused_batch_that_is_pending_whole_is_left_to_its_transaction(
    client, line, topic, segment, commits
):
    sent = await publish(client, 2, 4, topic=topic)
    peer = await line.subscribe(segment)
    async with open_consumer(client, "queue", topic) as consumer:
        messages, other = await receive(consumer, 6), await begin(line)
        await take_the_first_two(line, peer, messages[2:])
        assert await other.ack(peer, entry_of(messages[0])) is None
        with pytest.raises(TransactionAbortedError, match="pending ack status"):
            await commit(client, consumer, messages)
        again = await receive(consumer, 2)
        assert values(again) == sent[4:]
        await commit(client, consumer, again)
        if commits:
            await other.commit()
        else:
            await peer.close()
            await other.abort()
            released = await receive(consumer, 2)
            assert values(released) == sent[:2]
            await commit(client, consumer, released)
    await (await line.subscribe(segment)).wait_for_backlog(0)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("hidden", [0, 1], ids=["the first entry", "a later one"])
async def test_a_successor_gets_what_a_dead_consumer_has_acknowledged_after_its_abort(
    client, line, topic, segment, hidden, size
):
    sent = await publish(client, size, size, size, topic=topic)
    dead, transaction = (
        await line.subscribe(segment, 100, subType=SubType.EXCLUSIVE),
        await begin(line),
    )
    await transaction.abort()
    assert await transaction.ack(dead, (await dead.entries(3))[hidden]) is None
    await dead.close()
    async with open_consumer(client, "stream", topic) as consumer:
        with pytest.raises(TransactionAbortedError, match="another consumer's transaction"):
            await commit(client, consumer, await receive(consumer, 2 * size))
        messages = await receive(consumer, len(sent))
        assert values(messages) == sent
        await commit(client, consumer, messages)
    assert await left_in(client, "stream", topic) == []
