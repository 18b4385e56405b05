"""`process`, with handlers that acknowledge in transactions."""

import contextlib

import pytest
import trio

from dagwatch import ClosedError, DeadLetter, TransactionAbortedError, TransactionUnknownError
from dagwatch._protocol import schema
from tests.support.transactional_acks import (
    abort,
    both_kinds,
    commit,
    open_consumer,
    publish,
    receive,
)
from tests.support.waiting import until, values


async def process_until(condition, consumer, handler, **options):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: consumer.process(handler, **options))
        await until(condition)
        nursery.cancel_scope.cancel()


@both_kinds
@pytest.mark.parametrize("how", ["abort", "cut", "refusal"])
async def test_an_abort_is_a_failed_attempt_even_if_the_handler_returns(
    sim, client, tap, kind, how
):
    sent, committed = await publish(client, 1, 2), []

    async def handle(message):
        with contextlib.suppress(TransactionAbortedError):
            async with client.open_transaction() as transaction:
                consumer.ack(message, transaction=transaction)
                if message.value == b"0" and message.attempt == 1:
                    if how == "abort":
                        transaction.abort()
                        return
                    tap.cut() if how == "cut" else sim.refuse_next("ack", "PersistenceError")
                    await trio.sleep(1)
            committed.append((message.value, message.attempt))

    async with open_consumer(client, kind) as consumer:
        await process_until(lambda: len(committed) == 3, consumer, handle, attempts=2)
        assert consumer.statistics().unacked == 0
    in_order = committed if kind == "stream" else sorted(committed)
    assert in_order == list(zip(sent, [2, 1, 1], strict=True))
    assert sim.backlog("orders", "work") == 0


async def test_after_the_last_attempt_a_stream_raises_the_abort(sim, client):
    sent = await publish(client, 2)
    async with open_consumer(client, "stream") as consumer:
        with pytest.raises(TransactionAbortedError, match="the application aborted it"):
            await consumer.process(lambda message: abort(client, consumer, [message]))
        assert values(await receive(consumer, 2)) == sent
    assert sim.backlog("orders", "work") == 2


async def test_after_the_last_attempt_it_is_a_dead_letter(sim, client):
    sent = await publish(client, 1)
    async with open_consumer(client, "queue", dead_letter=DeadLetter("dead")) as consumer:
        await process_until(
            lambda: not sim.backlog("orders", "work"),
            consumer,
            lambda message: abort(client, consumer, [message]),
            attempts=2,
        )
    assert values(sim.messages("dead")) == sent


@both_kinds
@pytest.mark.parametrize("arrives", [True, False])
async def test_an_unknown_outcome_is_waited_for(sim, client, tap, kind, arrives):
    await publish(client, 1)
    attempts = []

    async def handle(message):
        attempts.append(message.attempt)
        if message.attempt > 1:
            await commit(client, consumer, [message])
            return
        with sim.drop("end_txn_receipts") if arrives else tap.on_request(schema.EndTxn):
            with pytest.raises(TransactionUnknownError):
                await commit(client, consumer, [message])
            await trio.sleep(1)

    async with open_consumer(client, kind) as consumer:
        with trio.move_on_after(200):
            await consumer.process(handle, attempts=2)
        assert consumer.statistics().unacked == 0
    assert attempts == ([1] if arrives else [1, 2])
    assert sim.backlog("orders", "work") == 0


@both_kinds
@pytest.mark.parametrize("commits", [True, False])
async def test_a_transaction_may_outlast_the_handlers(sim, client, kind, commits):
    sent, seen = await publish(client, 3), []

    async def handle(message):
        consumer.ack(message, transaction=transaction)
        seen.append(message.value)

    async with open_consumer(client, kind) as consumer:
        async with client.open_transaction() as transaction:
            await process_until(lambda: seen == sent, consumer, handle)
            await consumer.commit()
            assert sim.backlog("orders", "work") == 3
            if not commits:
                transaction.abort()
        if not commits:
            assert values(await receive(consumer, 3)) == sent
    assert sim.backlog("orders", "work") == (0 if commits else 3)


@both_kinds
async def test_a_cancelled_handler_s_message_comes_again_once(client, kind):
    sent, seen = await publish(client, 2), []

    async def handle(message):
        async with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            seen.append(message)
            await trio.sleep_forever()

    async with open_consumer(client, kind) as consumer:
        await process_until(lambda: seen, consumer, handle)
        assert values(await consumer.receive_batch(9, max_wait=5)) == sent


async def test_an_ack_that_a_finished_transaction_has_refused_counts_for_nothing(
    sim, client, consumer
):
    await publish(client, 1)
    async with client.open_transaction() as transaction:
        pass

    def handle(message):
        with pytest.raises(ClosedError):
            consumer.ack(message, transaction=transaction)

    await process_until(lambda: not sim.backlog("orders", "work"), consumer, handle)
    assert consumer.statistics().handled == 1


@both_kinds
async def test_a_handler_that_times_out_during_its_commit_is_no_dead_letter(sim, client, tap, kind):
    await publish(client, 1)
    sim.create("dead")
    async with (
        open_consumer(client, kind, dead_letter=DeadLetter("dead")) as consumer,
        trio.open_nursery() as nursery,
    ):
        with tap.holding(schema.EndTxnResponse):
            nursery.start_soon(
                lambda: consumer.process(lambda m: commit(client, consumer, [m]), handler_timeout=2)
            )
            await until(lambda: consumer.statistics().handler_failures)
        consumer.stop()
    assert (sim.messages("dead"), sim.backlog("orders", "work")) == ([], 0)
