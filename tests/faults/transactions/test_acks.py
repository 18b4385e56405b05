"""Acks in transactions: what conflicts with them, and what faults do to them."""

import contextlib

import pytest
import trio

import dagwatch
from dagwatch import ClosedError, TransactionAbortedError, TransactionUnknownError
from dagwatch._protocol import schema
from tests.support.raw_consuming import first_segment, open_line
from tests.support.raw_transactions import begin
from tests.support.transactional_acks import (
    KINDS,
    acks_in_transactions,
    commit,
    gets_nothing,
    open_consumer,
    publish,
    receive,
)
from tests.support.waiting import take, until, values


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def consumer(client, kind):
    async with open_consumer(client, kind) as consumer:
        yield consumer


@contextlib.asynccontextmanager
async def committing(client, tap, consumer, messages):
    """A block during which the acks are pending, and COMMIT is on its way."""
    held = []
    async with trio.open_nursery() as nursery:
        with tap.on_request(schema.EndTxn, lambda line, frame: held.append(frame)):
            nursery.start_soon(commit, client, consumer, messages)
            await until(lambda: held)
            yield
        tap.service.to_broker(held[-1])


# Arguments.


async def test_bad_arguments_are_refused_and_take_no_message(sim, client, consumer):
    await publish(client, 2)
    messages = await receive(consumer, 2)
    with pytest.raises(TypeError, match="must be a Transaction, not str"):
        consumer.ack(messages[0], transaction="t")
    async with dagwatch.open_client(sim.pulsar_url) as other, other.open_transaction() as foreign:
        with pytest.raises(ValueError, match="another client"):
            consumer.ack(messages[0], transaction=foreign)
    async with client.open_transaction() as transaction:
        with pytest.raises(TypeError, match="must be a Message"):
            consumer.ack_all(iter([*messages, None]), transaction=transaction)
        consumer.ack_all([], transaction=transaction)
    with pytest.raises(ClosedError, match="is over"):
        consumer.ack(messages[0], transaction=transaction)
    assert (sim.backlog("orders", "work"), consumer.statistics().unacked) == (2, 2)
    assert await gets_nothing(consumer)


async def test_a_classic_topic_is_refused_by_name(sim, client, kind):
    sim.create_classic("old")
    await publish(client, 1, topic="old")
    async with open_consumer(client, kind, "old") as consumer:
        with pytest.raises(ValueError, match=r"old, which is a classic topic"):
            await commit(client, consumer, await receive(consumer, 1))


async def test_an_ack_through_that_covers_a_classic_topic_aborts(sim, client):
    sim.create_classic("old")
    async with open_consumer(client, "stream", ["old", "orders"]) as consumer:
        for topic in "old", "orders":
            await publish(client, 1, topic=topic)
            [last] = await receive(consumer, 1)
        with pytest.raises(TransactionAbortedError, match="classic"):  # noqa: PT012
            async with client.open_transaction() as transaction:
                with pytest.raises(ValueError, match="classic"):
                    consumer.ack_through(last, transaction=transaction)
    assert sim.backlog("orders", "work") == 1


async def test_a_broker_that_drops_acks_within_a_batch_stops_the_consumer(sim, client, kind):
    sim.set_policies("orders", acknowledgment_at_batch_index_level_enabled=False)
    await publish(client, 2, 2)
    with pytest.raises(dagwatch.UnsupportedBrokerError, match="BatchIndexLevel"):  # noqa: PT012
        async with open_consumer(client, kind) as consumer:
            await commit(client, consumer, await receive(consumer, 2))
            with pytest.raises(TransactionAbortedError, match="part of a batch"):
                await commit(client, consumer, await receive(consumer, 1))
    assert sim.backlog("orders", "work") == 2


# Conflicts within one consumer.


async def test_a_plain_ack_or_nack_leaves_a_message_to_its_transaction(sim, client, consumer, kind):
    sent = await publish(client, 3)
    first, second, third = await receive(consumer, 3)
    async with client.open_transaction() as transaction:
        consumer.ack_all([first, second, first], transaction=transaction)
        consumer.ack(third)
        consumer.ack(first)
        consumer.ack_all([first, second])
        if kind == "queue":
            consumer.nack(second, delay=0)
        else:
            consumer.ack_through(third)
        await consumer.commit()
        assert await gets_nothing(consumer)
        assert (sim.backlog("orders", "work"), consumer.statistics().unacked) == (2, 2)
        transaction.abort()
    assert values(await receive(consumer, 2)) == sent[:2]
    assert await gets_nothing(consumer)


async def test_only_the_first_of_two_transactions_takes_a_message(sim, client, consumer):
    await publish(client, 1)
    messages = await receive(consumer, 1)
    async with client.open_transaction() as transaction:
        consumer.ack_all(messages, transaction=transaction)
        with pytest.raises(TransactionAbortedError, match="in another transaction"):
            await commit(client, consumer, messages)
    with pytest.raises(TransactionAbortedError, match="acknowledged already"):
        await commit(client, consumer, messages)
    assert sim.backlog("orders", "work") == 0
    assert await gets_nothing(consumer)


async def test_a_copy_from_before_a_reconnect_never_commits(sim, client, tap, consumer):
    sent = await publish(client, 2)
    old = await receive(consumer, 2)
    tap.cut()
    new = await receive(consumer, 2)
    with pytest.raises(TransactionAbortedError, match="cut off"):
        await commit(client, consumer, old)
    with pytest.raises(ValueError, match="can never commit"):
        await commit(client, consumer, old)
    with pytest.raises((TransactionAbortedError, ValueError)):
        await commit(client, consumer, [*new, *old])
    last = await receive(consumer, 2)
    assert values(last) == sent
    await commit(client, consumer, last)
    assert (sim.backlog("orders", "work"), consumer.statistics().unacked) == (0, 0)


async def test_the_rest_of_a_batch_that_a_nack_has_given_back_cannot_commit(sim, client):
    sim.append("orders", 0, [bytes(100_000), b"kept"])
    async with open_consumer(client, "queue", max_buffer_bytes=128 * 1024) as consumer:
        large, kept = await receive(consumer, 2)
        with pytest.raises(TransactionAbortedError, match="a nack"):  # noqa: PT012
            async with client.open_transaction() as transaction:
                consumer.ack(kept, transaction=transaction)
                consumer.nack(large)  # it is too large to wait here
                await trio.sleep(10)
        await commit(client, consumer, await receive(consumer, 2))
    assert sim.backlog("orders", "work") == 0


# Faults.


@pytest.mark.parametrize("fault", ["cut", "unload"])
async def test_the_end_of_an_attachment_aborts(sim, client, tap, consumer, fault):
    sent = await publish(client, 3)
    messages = await receive(consumer, 3)
    with pytest.raises(TransactionAbortedError, match="closed or cut off"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            consumer.ack_all(messages, transaction=transaction)
            tap.cut() if fault == "cut" else sim.unload("orders")
            await trio.sleep(5)
    assert consumer.statistics().unacked == 0
    assert values(await receive(consumer, 3)) == sent
    assert await gets_nothing(consumer)


async def test_nothing_is_handed_out_while_a_commit_outlasts_its_attachment(
    sim, client, tap, consumer
):
    sent = await publish(client, 2, 2)
    async with committing(client, tap, consumer, await receive(consumer, 3)):
        sim.unload("orders")
        await trio.sleep(1)
        assert await gets_nothing(consumer)
        statistics = consumer.statistics()
        assert "segment 0 waits for transaction" in statistics.waiting_for
        assert statistics.stalled_for > 15
    assert values(await receive(consumer, 1)) == sent[3:]
    assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 1


async def test_what_a_crash_brings_again_after_its_commit_is_dropped(sim, client, tap, consumer):
    await publish(client, 2)
    messages = await receive(consumer, 2)

    def confirm_and_forget(line, frame):
        ack = frame.command
        line.to_client(schema.AckResponse(consumer_id=ack.consumer_id, request_id=ack.request_id))

    with tap.on_request(schema.Ack, confirm_and_forget):
        await commit(client, consumer, messages)
        await consumer.commit()
    tap.cut()
    assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 0


async def test_a_seek_brings_committed_messages_again(sim, client, consumer):
    sent = await publish(client, 2)
    await commit(client, consumer, await receive(consumer, 2))
    await consumer.commit()
    sim.seek("orders", "work", "earliest")
    assert values(await receive(consumer, 2)) == sent


@pytest.mark.parametrize("fault", ["refused", "unanswered", "swept"])
async def test_after_acks_that_have_left_the_messages_come_again_in_order(
    sim, client, consumer, kind, fault
):
    """The simulator also checks that no Shared consumer is attached at such an abort."""
    sent = await publish(client, 2, 2, 2)
    messages = await receive(consumer, 4)
    with (  # noqa: PT012
        pytest.raises(TransactionAbortedError),
        sim.drop("ack_receipts") if fault == "unanswered" else contextlib.nullcontext(),
    ):
        async with client.open_transaction() as transaction:
            consumer.ack_all(messages, transaction=transaction)
            if fault == "refused":
                sim.refuse_next("ack", "PersistenceError")
            elif fault == "swept":
                sim.expire_transactions()
    again = await receive(consumer, 6)
    assert (values(again) if kind == "stream" else sorted(values(again))) == sent
    await commit(client, consumer, again)
    assert (sim.backlog("orders", "work"), consumer.statistics().unacked) == (0, 0)


async def test_an_ack_that_crosses_an_unload_is_not_waited_for(sim, client, tap, consumer):
    sent = await publish(client, 2)
    messages = await receive(consumer, 2)
    with trio.fail_after(5):
        with tap.on_request(schema.Ack, lambda *_: sim.unload("orders")):
            with pytest.raises(TransactionAbortedError, match="closed"):
                await commit(client, consumer, messages)
        assert values(await receive(consumer, 2)) == sent


async def test_an_ack_that_arrives_after_the_abort_hides_no_message(sim, client, tap):
    sent, late = await publish(client, 1), []
    async with open_consumer(client, "stream") as consumer:
        messages = await receive(consumer, 1)
        with (
            tap.on_request(schema.CloseConsumer, lambda *args: late.append(args)),
            tap.on_request(schema.Ack, lambda *args: late.append(args)),
        ):
            with pytest.raises(TransactionAbortedError):
                await commit(client, consumer, messages)
            await until(lambda: not sim.open_transactions)
        for line, frame in late:
            line.to_broker(frame)
        assert values(await receive(consumer, 1)) == sent


@pytest.mark.parametrize("arrives", [True, False])
async def test_after_an_unknown_outcome_the_messages_come_again_unless_it_has_committed(
    sim, client, tap, consumer, arrives
):
    sent = await publish(client, 2)
    messages = await receive(consumer, 2)
    with sim.drop("end_txn_receipts") if arrives else tap.on_request(schema.EndTxn):
        with pytest.raises(TransactionUnknownError):
            await commit(client, consumer, messages)
        assert await gets_nothing(consumer)
    if not arrives:
        again = await receive(consumer, 2)
        assert values(again) == sent
        await commit(client, consumer, again)
    await until(lambda: not consumer.statistics().unacked)
    assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 0


async def test_closing_the_consumer_aborts(sim, client, tap, consumer):
    await publish(client, 2)
    with pytest.raises(TransactionAbortedError, match="was closed"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            consumer.ack_all(await receive(consumer, 2), transaction=transaction)
            await consumer.aclose()
    assert (sim.backlog("orders", "work"), acks_in_transactions(tap)) == (2, [])


async def test_a_close_waits_for_a_commit_that_is_under_way(sim, client, tap, consumer):
    await publish(client, 2)
    messages = await receive(consumer, 2)
    async with trio.open_nursery() as nursery, committing(client, tap, consumer, messages):
        sim.unload("orders")  # so that only the plain acks count
        nursery.start_soon(consumer.aclose)
        await trio.sleep(2)
    assert sim.backlog("orders", "work") == 0


async def test_a_topic_that_leaves_its_namespace_aborts(sim, client, kind):
    await publish(client, 1)
    async with open_consumer(client, kind, dagwatch.Namespace("public/default")) as consumer:
        with pytest.raises(TransactionAbortedError):  # noqa: PT012
            async with client.open_transaction() as transaction:
                consumer.ack_all(await receive(consumer, 1), transaction=transaction)
                sim.delete("orders")
                await trio.sleep(5)


async def test_an_eviction_aborts(sim, client, kind):
    sent = await publish(client, 2)
    async with open_consumer(client, kind, max_poll_interval=10) as consumer:
        with pytest.raises(TransactionAbortedError, match="max_poll_interval"):  # noqa: PT012
            async with client.open_transaction() as transaction:
                consumer.ack_all(await receive(consumer, 1), transaction=transaction)
                await trio.sleep(5)
                assert "has been in an open transaction" in consumer.statistics().waiting_for
                await trio.sleep(10)
        assert consumer.statistics().unacked == 0
        assert values(await receive(consumer, 2)) == sent


# A stream's hand-overs.


async def test_a_segment_s_children_wait_for_its_transaction(sim, client):
    await publish(client, 2)
    sim.split("orders", 0)
    later = await publish(client, 2, first=2)
    async with open_consumer(client, "stream") as consumer:
        async with client.open_transaction() as transaction:
            consumer.ack_all(await receive(consumer, 2), transaction=transaction)
            assert await gets_nothing(consumer)
        assert values(await receive(consumer, 2)) == later


@pytest.mark.parametrize("commits", [True, False])
async def test_a_hand_over_waits_for_the_transaction_and_does_not_abort_it(sim, client, commits):
    sent = await publish(client, 2, 2)
    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(open_consumer(client, "stream", name="a"))
        messages = await receive(first, 2)
        async with client.open_transaction() as transaction:
            first.ack(messages[0], transaction=transaction)
            second = await stack.enter_async_context(open_consumer(client, "stream", name="b"))
            assert await gets_nothing(second)
            assert "hand-over" in first.statistics().waiting_for
            first.ack(messages[1], transaction=transaction)
            if not commits:
                transaction.abort()
        await trio.sleep(10)
        rest = [m for each in (first, second) for m in iter(each.receive_nowait, None)]
        assert values(rest) == sent[2 * commits :]


async def test_a_successor_with_nothing_else_to_read_gets_the_hidden_messages_and_the_end(
    sim, client, tap
):
    sent = await publish(client, 2)
    sim.split("orders", 0)
    sent += await publish(client, 2, first=2)
    with tap.on_request(schema.EndTxn), trio.move_on_after(5):
        async with dagwatch.open_client(tap.url) as dying, open_consumer(dying, "stream") as dead:
            await commit(dying, dead, await receive(dead, 2))
    async with open_consumer(client, "stream") as consumer:
        assert await gets_nothing(consumer)
        assert "open transaction" in consumer.statistics().waiting_for
        assert sim.expire_transactions() == 1
        for part in sent[:2], sent[2:]:
            messages = await receive(consumer, 2)
            assert values(messages) == part
            await commit(client, consumer, messages)


async def test_a_message_that_was_left_out_of_a_delivery_is_not_awaited_from_it(sim, client, url):
    sent = await publish(client, 2)
    async with open_line(url) as line:
        dead = await line.subscribe(first_segment("orders"), 9)
        transaction = await begin(line)
        await transaction.ack(dead, *await dead.entries(1), only=[0], of=2)
        await dead.close()
        async with open_consumer(client, "queue") as consumer:
            [kept] = await receive(consumer, 1)
            await transaction.abort()
            again = await receive(consumer, 2)
            assert values(again) == sent
            consumer.ack_all([kept, again[1]])
            consumer.nack(again[0], delay=0)
            await take(consumer, 1)
            await trio.sleep(10)
            assert consumer.statistics().stalled_for == 0
