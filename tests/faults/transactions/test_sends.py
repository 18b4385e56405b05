"""A producer's sends in transactions."""

import math
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from random import Random

import pytest
import trio
import trio.testing

import dagwatch
from dagwatch import TransactionAbortedError
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.changes import change_layout
from tests.support.replay import SEED
from tests.support.traffic import KEYS, assert_keys_in_order, stored_values
from tests.support.waiting import until


@pytest.fixture
async def small_producer(client):
    async with client.open_producer("orders", max_buffer_bytes=8000) as producer:
        yield producer


async def written(tap, count=1):
    await until(lambda: len(tap.requests(schema.Send)) >= count)


async def settled(sim, producer):
    await until(lambda: not sim.open_transactions)
    assert producer.statistics().pending_bytes == 0


async def test_an_abort_takes_neither_plain_messages_nor_another_transactions_with_it(
    sim, client, producer
):
    async with client.open_transaction() as kept, client.open_transaction() as undone:
        for number in range(30):
            transaction = [None, kept, undone][number % 3]
            last = await producer.enqueue(b"%d" % number, key="k", transaction=transaction)
        await last.wait()
        undone.abort()
    await settled(sim, producer)
    assert stored_values(sim) == [b"%d" % number for number in range(30) if number % 3 < 2]


async def test_an_entry_has_its_segment_to_itself_and_other_segments_go_on(sim, tap, client):
    sim.create("wide", 2)
    async with client.open_producer("wide") as producer, client.open_transaction() as transaction:
        await producer.enqueue_many([b"0"] * len(KEYS), keys=KEYS)
        await producer.flush()  # which ends the size trials
        plain = len(tap.requests(schema.Send))
        with sim.delay("send_receipts"):
            await producer.enqueue_many([b"1"] * len(KEYS), keys=KEYS)
            await written(tap, 2 * plain)
            await producer.enqueue_many([b"2"] * 4, keys=KEYS[:4], transaction=transaction)
            await trio.sleep(2)
            assert len(tap.requests(schema.Send)) == 2 * plain
        await producer.flush()
        before = len(tap.requests(schema.Send))
        with sim.delay("send_receipts"):
            for key in KEYS:
                await producer.enqueue(b"3", key=key, transaction=transaction)
                await producer.enqueue(b"4", key=key)
            await trio.sleep(2)
            assert len(tap.requests(schema.Send)) == before + 2


async def test_a_plain_message_waits_for_the_transactions_entry_before_it(
    sim, tap, client, producer
):
    async with client.open_transaction() as transaction:
        with sim.delay("send_receipts"):
            await producer.enqueue(b"0", key="k", transaction=transaction)
            await producer.enqueue(b"1", key="k")
            await trio.sleep(2)
            assert len(tap.requests(schema.Send)) == 1
            assert "waits for a receipt" in producer.statistics().waiting_for
    await producer.flush()
    assert stored_values(sim) == [b"0", b"1"]


async def test_its_entries_are_larger_than_plain_ones(sim, tap, client, producer):
    values = [b"%04d" % number * 500 for number in range(1000)]
    async with client.open_transaction() as transaction:
        for value in values:
            await producer.enqueue(value, key="one", transaction=transaction)
    assert [send.num_messages for send in tap.requests(schema.Send)] == [518, 482]
    assert stored_values(sim) == values


@pytest.mark.parametrize("is_busy", [False, True])
async def test_a_short_transaction_writes_one_entry_for_each_bucket(
    sim, tap, client, producer, is_busy
):
    async with client.open_transaction() as transaction:
        for number in range(20):
            if is_busy and number:
                producer._next_yield = math.inf
                producer._join(transaction).begin_staging()
            for key in KEYS:
                await producer.enqueue(b"%d" % number, key=key, transaction=transaction)
            if number == 10:
                await trio.sleep(0.02)  # longer than linger
    assert len(tap.requests(schema.Send)) == producer._router.buckets == 4
    assert len(sim.messages("orders")) == 20 * len(KEYS)
    assert_keys_in_order(sim.messages("orders"))


async def test_a_cut_before_the_receipt_aborts_and_nothing_is_resent(sim, tap, client, producer):
    with pytest.raises(TransactionAbortedError, match="cut off before its receipt") as caught:  # noqa: PT012
        async with client.open_transaction() as transaction:
            with sim.drop("send_receipts"):
                receipt = await producer.enqueue(b"in doubt", transaction=transaction)
                await written(tap)
                tap.cut()
    assert isinstance(caught.value.__cause__, dagwatch.SendError)
    with pytest.raises(TransactionAbortedError):
        await receipt.wait()
    await producer.send(b"plain")
    await producer.flush()  # which does not raise it again
    await settled(sim, producer)
    assert (len(tap.requests(schema.Send)), stored_values(sim)) == (2, [b"plain"])
    await until(lambda: len(tap.requests(schema.EndTxn)) == 4)  # in case the entry came late


async def test_a_cut_between_sends_harms_nothing(sim, tap, client, producer):
    async with client.open_transaction() as transaction:
        await producer.send(b"0", transaction=transaction)
        with tap.outage():
            await trio.sleep(1)
            await producer.enqueue(b"1", transaction=transaction)
    assert stored_values(sim) == [b"0", b"1"]


@pytest.mark.parametrize("code", ["NotAllowedError", "ChecksumError", "PersistenceError"])
async def test_a_refused_send_aborts_and_is_reported_once(sim, client, producer, events, code):
    sim.refuse_next("send", code)
    with pytest.raises(TransactionAbortedError, match="was not stored"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            await producer.enqueue(b"refused", key=KEYS[0], transaction=transaction)
            await producer.enqueue_many([b""] * len(KEYS), keys=KEYS, transaction=transaction)
    await settled(sim, producer)
    assert 0 < len(events.of(dagwatch.SendFailed)) < producer.statistics().failed == 1 + len(KEYS)
    assert stored_values(sim) == []


async def test_a_receipt_for_a_dropped_repeat_aborts(sim, tap, client, producer):
    def drop(line, frame):
        ids = {"producer_id": frame.command.producer_id, "sequence_id": frame.command.sequence_id}
        nowhere = schema.MessageIdData(ledgerId=-1, entryId=-1)
        line.to_client(schema.SendReceipt(**ids, message_id=nowhere))

    with tap.on_request(schema.Send, drop), pytest.raises(TransactionAbortedError, match="repeat"):
        async with client.open_transaction() as transaction:
            await producer.enqueue(b"", transaction=transaction)


async def test_an_abort_drops_what_is_unwritten_and_waits_for_what_is_in_flight(
    sim, tap, client, producer
):
    async with client.open_transaction() as transaction:
        with sim.delay("send_receipts"):
            receipts = [
                await producer.enqueue(bytes(999), key=k, transaction=transaction) for k in KEYS
            ]
            await written(tap)
            full = producer.statistics().pending_bytes
            transaction.abort()
            await trio.sleep(1)
            assert 0 < producer.statistics().pending_bytes < full / 2
            assert not tap.requests(schema.EndTxn)
    for receipt in receipts:
        with pytest.raises(TransactionAbortedError):
            await receipt.wait()
    await settled(sim, producer)
    await trio.sleep(60)
    assert len(tap.requests(schema.Send)) == len(tap.requests(schema.EndTxn)) == 1


async def test_an_abort_leaves_nothing_of_a_lingering_batch(sim, client, producer):
    async with client.open_transaction() as transaction:
        await producer.enqueue(b"", transaction=transaction)
        transaction.abort()
    await trio.sleep(1)
    assert not producer._context.lingering


async def test_an_abort_is_repeated_after_a_receipt_that_it_could_not_wait_for(
    sim, tap, client, producer
):
    with sim.delay("send_receipts"):
        async with client.open_transaction() as transaction:
            await producer.enqueue(b"", transaction=transaction)
            await written(tap)
            transaction.abort()
        await trio.sleep(20)
        assert len(tap.requests(schema.EndTxn)) == 3
    await trio.sleep(1.5)
    assert len(tap.requests(schema.EndTxn)) == 4


async def test_what_a_seal_has_refused_goes_to_the_children_in_order(sim, tap, client, producer):
    def refuse(line, frame):
        ids = {"producer_id": frame.command.producer_id, "sequence_id": frame.command.sequence_id}
        line.to_client(schema.SendError(**ids, error=ServerError.TopicTerminatedError, message=""))
        sim.split("orders", 0)
        unhook.close()

    async with client.open_transaction() as transaction:
        await producer.enqueue_many([b"0"] * len(KEYS), keys=KEYS, transaction=transaction)
        await producer.flush()
        before = len(tap.requests(schema.Send))
        with ExitStack() as unhook:
            unhook.enter_context(tap.on_request(schema.Send, refuse))
            await producer.enqueue_many([b"1"] * len(KEYS), keys=KEYS, transaction=transaction)
            await written(tap, before + 1)
        await producer.enqueue_many([b"2"] * len(KEYS), keys=KEYS, transaction=transaction)
    assert len(sim.messages("orders")) == 3 * len(KEYS)
    assert_keys_in_order(sim.messages("orders"))


async def test_a_transaction_does_not_hold_up_the_recovery_that_it_waits_for(
    sim, tap, client, producer
):
    await producer.send(b"first", key="k")
    with pytest.raises(TransactionAbortedError, match="other sends in doubt"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            await producer.send(b"undone", key="k", transaction=transaction)
            with sim.drop("send_receipts"):
                await producer.enqueue(b"in doubt", key="k")
                await trio.sleep(0.1)
            with tap.outage():
                sim.split("orders", 0)
            await producer.enqueue(b"behind it", key="k", transaction=transaction)
    await producer.flush()
    assert stored_values(sim) == [b"first", b"in doubt"]


async def test_a_loop_that_repeats_its_aborts_is_exact_through_seals_and_cuts(
    sim, tap, client, producer
):
    rng, number, aborts = Random(SEED), 0, 0

    async def disturb():
        async with dagwatch.open_admin(sim.admin_url) as admin:
            while True:
                await trio.sleep(rng.uniform(0, 0.1))
                await change_layout(admin, "orders", rng)
                await trio.sleep(rng.uniform(0, 0.1))
                rng.choice([tap.cut, lambda: sim.unload("orders"), lambda: None])()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(disturb)
        while number < 60 or not aborts:
            with suppress(TransactionAbortedError):
                aborts += 1
                async with client.open_transaction() as transaction:
                    for value in number, number + 1:
                        listed = [b"%d" % value] * len(KEYS)
                        await producer.enqueue_many(listed, keys=KEYS, transaction=transaction)
                        await producer.flush()
                number, aborts = number + 2, aborts - 1
        nursery.cancel_scope.cancel()
    await settled(sim, producer)
    assert len(sim.messages("orders")) == number * len(KEYS)
    assert_keys_in_order(sim.messages("orders"))


async def test_a_batch_over_the_topics_limit_is_divided_but_a_value_is_never_cut(sim, client):
    sim.set_policies("orders", max_message_size=3000)
    values = [b"%100d" % number for number in range(200)]
    async with client.open_producer("orders", chunking=True) as producer:
        async with client.open_transaction() as transaction:
            await producer.enqueue_many(values, transaction=transaction)
        with pytest.raises(TransactionAbortedError, match="maxMessageSize"):  # noqa: PT012
            async with client.open_transaction() as transaction:
                await producer.enqueue_many(values, transaction=transaction)
                await producer.send(bytes(4000), transaction=transaction)
        await settled(sim, producer)
    assert stored_values(sim) == values


async def test_a_commit_waits_for_a_call_that_waits_for_room(sim, client, small_producer):
    values = [b"%1000d" % number for number in range(30)]
    async with trio.open_nursery() as nursery, client.open_transaction() as transaction:
        nursery.start_soon(lambda: small_producer.enqueue_many(values, transaction=transaction))
        await trio.testing.wait_all_tasks_blocked()
        assert small_producer._buffer.has_waiters
    assert stored_values(sim) == values


async def test_an_abort_ends_a_call_that_waits_for_room(sim, client, small_producer):
    with sim.delay("send_receipts"), pytest.raises(TransactionAbortedError, match="lifetime"):  # noqa: PT012
        await small_producer.enqueue(bytes(5000))
        async with client.open_transaction(lifetime=1) as transaction:
            with trio.fail_after(1.1):
                await small_producer.enqueue(bytes(5000), transaction=transaction)


async def test_a_call_that_finds_no_room_aborts(sim, client):
    async with client.open_producer("orders", max_buffer_bytes=8000, send_timeout=1) as producer:
        with sim.drop("send_receipts"), pytest.raises(TransactionAbortedError, match="no room"):  # noqa: PT012
            async with client.open_transaction() as transaction:
                await producer.enqueue(bytes(5000))
                with suppress(TransactionAbortedError):
                    await producer.enqueue(bytes(5000), transaction=transaction)
        with pytest.raises(dagwatch.SendError, match="not confirmed") as caught:
            await producer.flush()
        assert not hasattr(caught.value, "__notes__")  # which would count the other


@pytest.mark.parametrize("call", ["send", "enqueue_many"])
async def test_a_call_that_is_cancelled_half_way_aborts(sim, client, small_producer, call):
    argument = b"" if call == "send" else [bytes(1000)] * 30
    with pytest.raises(TransactionAbortedError, match=call):  # noqa: PT012
        async with client.open_transaction() as transaction:
            with sim.delay("send_receipts"), trio.move_on_after(1):
                await getattr(small_producer, call)(argument, transaction=transaction)
    await settled(sim, small_producer)
    assert stored_values(sim) == []


@pytest.mark.parametrize("seconds", [0, 1], ids=["at once", "as it waits for room"])
async def test_a_send_that_is_cancelled_before_it_is_queued_aborts_too(
    sim, client, small_producer, seconds
):
    with pytest.raises(TransactionAbortedError, match="send was cancelled"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            with sim.delay("send_receipts"):
                await small_producer.enqueue(bytes(5000), transaction=transaction)
                with trio.move_on_after(seconds):
                    await small_producer.send(bytes(5000), transaction=transaction)
    await settled(sim, small_producer)
    assert stored_values(sim) == []


@pytest.mark.parametrize("count", [3, 100], ids=["routed singly", "routed together"])
async def test_staged_messages_keep_their_own_transaction_or_none(sim, client, producer, count):
    async def stage(value, transaction):
        producer._buffer.route_staged()
        producer._next_yield = math.inf
        producer._join(transaction).begin_staging()
        for _ in range(count):
            await producer.enqueue(value, key="k", transaction=transaction)
        assert producer._buffer.staged.count == count

    async with client.open_transaction() as kept, client.open_transaction() as undone:
        await stage(b"undone", undone)
        await producer.enqueue(b"plain", key="k")
        await stage(b"undone", undone)
        await producer.enqueue(b"kept", key="k", transaction=kept)
        await stage(b"undone", undone)
        undone.abort()
        with pytest.raises(dagwatch.ClosedError):
            await producer.enqueue(b"late", transaction=undone)
        await stage(b"staged", kept)
    with pytest.raises(dagwatch.ClosedError):
        await producer.enqueue(b"late", transaction=kept)
    await settled(sim, producer)
    assert stored_values(sim) == [b"plain", b"kept", *[b"staged"] * count]


async def test_closing_the_producer_aborts_and_the_close_is_quiet(sim, client):
    with pytest.raises(TransactionAbortedError, match=r"producer .* was closed"):  # noqa: PT012
        async with client.open_transaction() as transaction:
            async with client.open_producer("orders") as producer:
                await producer.send(b"stored", transaction=transaction)
                await producer.enqueue(b"unwritten", transaction=transaction)
    await settled(sim, producer)
    assert stored_values(sim) == []


async def test_a_producers_fatal_error_aborts_and_then_ends_the_loop(sim, client):
    async with client.open_producer("orders") as producer:
        with pytest.raises(TransactionAbortedError) as caught:  # noqa: PT012
            async with client.open_transaction() as transaction:
                await producer.send(b"", transaction=transaction)
                sim.delete("orders")
                await until(lambda: producer.statistics().error)
        assert isinstance(caught.value.__cause__, dagwatch.TopicNotFoundError)
        with pytest.raises(dagwatch.TopicNotFoundError):
            async with client.open_transaction() as transaction:
                await producer.enqueue(b"", transaction=transaction)


async def test_the_client_can_close_with_an_entry_in_flight(sim, tap):
    with sim.drop("send_receipts"):
        async with dagwatch.open_client(tap.url, close_timeout=1) as client:
            async with client.open_producer("orders") as producer:
                with pytest.raises(TransactionAbortedError):  # noqa: PT012
                    async with client.open_transaction() as transaction:
                        await producer.enqueue(b"", transaction=transaction)
                        await written(tap)
                        await client.aclose()
    assert producer.statistics().pending_bytes == 0


async def test_a_classic_topic_is_refused_even_before_its_layout_is_known(sim, tap):
    sim.create_classic("old")
    async with dagwatch.open_client(tap.url, fail_fast=False) as client:
        with pytest.raises(TransactionAbortedError, match="classic topic"):  # noqa: PT012
            async with client.open_transaction() as transaction:
                with sim.delay("layouts"):
                    producer = await (block := client.open_producer("old")).__aenter__()
                    await producer.enqueue(b"", key="k", transaction=transaction)
        async with client.open_transaction() as transaction:
            with pytest.raises(ValueError, match="classic topic"):
                await producer.enqueue(b"", transaction=transaction)
            with pytest.raises(ValueError, match="classic topic"):
                await producer.enqueue_many([b""], transaction=transaction)
        await block.__aexit__(None, None, None)
    assert not tap.requests(schema.Send)


async def test_a_bad_call_raises_and_leaves_the_transaction_open(sim, url, client):
    large = bytes(6_000_000)
    async with (
        client.open_producer("orders", chunking=True) as producer,
        dagwatch.open_client(url) as other,
        other.open_transaction() as foreign,
        client.open_transaction() as ours,
    ):
        for value, arguments, match in [
            (b"", {"sequence_id": 1}, "sequence ids cannot"),
            (b"", {"deliver_at": datetime.now(UTC)}, "deliver_at="),
            (large, {}, "cannot go in chunks"),
            (b"", {"transaction": foreign}, "another client"),
        ]:
            for call in producer.send, producer.enqueue:
                with pytest.raises(ValueError, match=match):
                    await call(value, **{"transaction": ours} | arguments)
        with pytest.raises(ValueError, match=r"index 1: .* chunks"):
            await producer.enqueue_many([b"", large], transaction=ours)
        with pytest.raises(TypeError, match="must be a Transaction"):
            await producer.send(b"", transaction="ours")
        await producer.enqueue_many([b"good"], properties=[{"a": "b"}], transaction=ours)
    assert stored_values(sim) == [b"good"]


async def test_a_send_after_the_block_is_refused(sim, client, producer):
    async with client.open_transaction() as transaction:
        await producer.send(b"in time", transaction=transaction)
    with pytest.raises(dagwatch.ClosedError):
        await producer.enqueue(b"late", transaction=transaction)
    assert (stored_values(sim), producer._buffer.transactions.sends) == ([b"in time"], {})
