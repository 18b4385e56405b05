"""Loops of transactions: what follows an abort or a doubt, and what they leave behind."""

import contextlib
import gc
import weakref

import pytest
import trio

import dagwatch
from dagwatch import TransactionAbortedError, TransactionUnknownError
from dagwatch._protocol import schema
from tests.support.transactional_acks import (
    abort,
    both_kinds,
    commit,
    gets_nothing,
    open_consumer,
    publish,
    receive,
)
from tests.support.waiting import until, values


async def retry(client, consumer, batch):
    for _ in range(4):
        with contextlib.suppress(TransactionAbortedError):
            return await commit(client, consumer, batch)
    pytest.fail("it would be retried for ever")


@both_kinds
async def test_the_same_batch_can_be_retried_while_the_consumer_still_has_it(sim, client, kind):
    await publish(client, 2, 2)
    async with open_consumer(client, kind) as consumer:
        batch = await receive(consumer, 4)
        for _ in range(2):
            await abort(client, consumer, batch)
        await commit(client, consumer, batch)
        assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 0


@both_kinds
@pytest.mark.parametrize("cause", ["cut", "ack", "commit"])
async def test_retrying_a_batch_that_can_never_commit_fails(client, tap, kind, cause):
    await publish(client, 3)
    async with open_consumer(client, kind) as consumer:
        batch = await receive(consumer, 3)
        if cause == "cut":
            tap.cut()
        elif cause == "ack":
            consumer.ack(batch[1])
        else:
            await commit(client, consumer, batch)
        with pytest.raises(ValueError, match="can never commit"):
            await retry(client, consumer, batch)


async def test_on_a_stream_a_retry_cannot_leave_an_earlier_message_behind(client):
    sent = await publish(client, 2)
    async with open_consumer(client, "stream") as consumer:
        await abort(client, consumer, batch := await receive(consumer, 2))
        await abort(client, consumer, batch[:1])
        with pytest.raises(TransactionAbortedError, match="earlier message"):
            await commit(client, consumer, batch[1:])
        assert values(await receive(consumer, 2)) == sent


@pytest.mark.parametrize("has_arrived", [True, False])
async def test_on_a_stream_no_commit_overtakes_one_whose_outcome_is_unknown(
    client, tap, has_arrived
):
    sent, doubted = await publish(client, 1, 1), []

    def lose_those_of_the_first(line, frame):
        doubted.append((frame.command.txnid_most_bits, frame.command.txnid_least_bits))
        if doubted[-1] != doubted[0]:
            line.to_broker(frame)
        elif has_arrived:
            frame.command.request_id += 10**6  # so that its answer counts for nothing
            line.to_broker(frame)

    async def commit_the_second():
        with contextlib.suppress(TransactionAbortedError):
            await commit(client, consumer, second)
            committed.extend(second)

    async with open_consumer(client, "stream") as consumer, trio.open_nursery() as nursery:
        first, second, committed = await receive(consumer, 1), await receive(consumer, 1), []
        with tap.on_request(schema.EndTxn, lose_those_of_the_first):
            with pytest.raises(TransactionUnknownError):
                await commit(client, consumer, first)
            nursery.start_soon(commit_the_second)
            await trio.sleep(5)
            assert not committed
        await trio.sleep(50)
        if has_arrived:
            assert committed == second
        else:
            assert (committed, values(await receive(consumer, 2))) == ([], sent)


@both_kinds
@pytest.mark.parametrize("when", ["before", schema.Ack, schema.EndTxn])
async def test_a_topic_that_is_deleted_leaves_the_others_their_messages(
    sim, client, tap, kind, when
):
    await publish(client, 2, topic="doomed", first=7)
    sent = await publish(client, 2)

    async def delete_it():
        await until(lambda: held or when == "before")
        sim.delete("doomed")
        await trio.sleep(5)

    async def copy(batch):
        with contextlib.suppress(TransactionAbortedError):
            await commit(client, consumer, batch)
            copied.extend(each.value for each in batch if each.topic.endswith("orders"))

    async with open_consumer(client, kind, dagwatch.Namespace("public/default")) as consumer:
        batch, held, copied = await receive(consumer, 4), [], []
        if when == "before":
            await delete_it()
            await copy(batch)
        else:
            async with trio.open_nursery() as nursery:
                with tap.on_request(when, lambda *request: held.append(request)):
                    nursery.start_soon(copy, batch)
                    await delete_it()
                for line, frame in held:
                    line.to_broker(frame)
        if not copied:
            await copy(await receive(consumer, 2))
        assert copied == sent
        assert await gets_nothing(consumer)
        await consumer.commit()
        assert (consumer.statistics().unacked, consumer.statistics().stalled_for) == (0, 0)
    assert sim.backlog("orders", "work") == 0


async def test_nothing_is_kept_of_transactions_that_have_ended(sim, client, producer):
    sim.append("orders", 0, [b""] * 40)
    ended, timers = weakref.WeakSet(), client._pool.timers._heap
    async with open_consumer(client, "stream") as consumer:
        before = len(timers)
        for number in range(40):
            async with client.open_transaction(lifetime=3600) as transaction:
                consumer.ack(await consumer.receive(), transaction=transaction)
                await producer.enqueue(b"", transaction=transaction)
                if number % 2:
                    transaction.abort()
            ended.add(transaction)
        await trio.sleep(120)
        gc.collect()
        assert len(ended) <= 2
        assert len(timers) < before + 20


async def test_a_look_for_hidden_messages_repeats_none_to_a_plain_consumer(sim, client, tap):
    sim.append("orders", 0, [b"a"], transaction="open")
    held = []
    async with open_consumer(client, "stream") as consumer:
        with tap.on_request(schema.Redeliver, lambda *request: held.append(request)):
            await until(lambda: held)
            sim.end_transactions("orders", commit=True)
            message = await consumer.receive()
        for line, frame in held:
            line.to_broker(frame)
        assert await gets_nothing(consumer)
        consumer.ack(message)
        sim.append("orders", 0, [b"b"])
        assert values(await receive(consumer, 1)) == [b"b"]
        assert len(tap.requests(schema.Subscribe)) == 1


@both_kinds
@pytest.mark.parametrize("is_paused", [False, True])
async def test_as_many_messages_again_are_decoded_while_a_commit_waits(
    sim, client, kind, is_paused
):
    sent = await publish(client, *[3] * 6)
    async with open_consumer(client, kind) as consumer:
        batch = await receive(consumer, 6)
        if is_paused:
            consumer.pause()
        with sim.latency(0.02):
            await commit(client, consumer, batch)
        assert values(consumer._inbox.ready) == ([] if is_paused else sent[6:12])
        assert consumer.statistics().received == 6
        consumer.resume()
        assert values(await receive(consumer, 12)) == sent[6:]
