"""The simulator's transactions, in what a shared real broker cannot be made to show."""

from contextlib import asynccontextmanager, nullcontext

import pytest
import trio

import broker_sim
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, SubType
from dagwatch._protocol.entries import pack_entry
from tests.support.raw_consuming import by_bucket, first_segment, open_line
from tests.support.raw_transactions import begin

SEGMENT = first_segment("orders")


@asynccontextmanager
async def open_cluster(**options):
    async with broker_sim.open_simulator(in_memory=True, **options) as sim:
        sim.create("orders")
        async with open_line(sim.pulsar_url.partition(",")[0]) as line:
            yield sim, line


@pytest.fixture
async def cluster():
    async with open_cluster() as cluster:
        yield cluster


async def acknowledge_one(line, **mode):
    """Returns a consumer, and an open transaction in which it has acknowledged a message."""
    (entry,) = await line.publish(SEGMENT, 1)
    consumer, transaction = await line.subscribe(SEGMENT, 10, **mode), await begin(line)
    await consumer.entries(1)
    assert await transaction.ack(consumer, entry) is None
    return consumer, transaction


async def test_sends_in_flight_together_are_stored_in_an_order_that_the_seed_decides():
    async def order_of_receipts(seed):
        async with open_cluster(seed=seed) as (_, line):
            producer, transaction = (await line.try_to_produce(SEGMENT))[0], await begin(line)
            for number in range(8):
                await transaction.write(producer, number)
            await producer.send(8)
            receipts = [await producer.next_reply() for _ in range(9)]
        assert [each.message_id.entryId for each in receipts] == list(range(9))
        return [each.sequence_id for each in receipts]

    plain, *others = order = await order_of_receipts(1)
    assert plain == 8
    assert others != sorted(others) == list(range(8))
    assert order == await order_of_receipts(1) != await order_of_receipts(2)


async def test_a_seal_fails_a_send_that_waits_for_the_metadata_store(cluster):
    sim, line = cluster
    producer, transaction = (await line.try_to_produce(SEGMENT))[0], await begin(line)
    await transaction.write(producer, 0)
    await line.catch_up()
    sim.split("orders", 0)
    assert isinstance(await producer.next_reply(), schema.SendError)
    await trio.sleep(1)
    await transaction.commit()
    assert sim.messages("orders") == []


async def test_closing_a_producer_waits_for_its_send_in_a_transaction(cluster):
    _, line = cluster
    producer, transaction = (await line.try_to_produce(SEGMENT))[0], await begin(line)
    await transaction.write(producer, 0)
    await producer.send(1)
    assert [receipt.sequence_id for receipt in await producer.close()] == [1, 0]


@pytest.mark.parametrize(("end", "readable"), [("commit", 2), ("abort", 1)])
async def test_a_send_that_its_transactions_end_overtakes_blocks_nothing(cluster, end, readable):
    sim, line = cluster
    producer, transaction = (await line.try_to_produce(SEGMENT))[0], await begin(line)
    await transaction.write(producer, 0)
    await getattr(transaction, end)()
    await producer.next_reply()
    sim.append("orders", 0, [b"later"])
    assert len(sim.messages("orders")) == readable


async def test_the_sweep_comes_late_and_an_outcome_is_forgotten():
    async with open_cluster(transaction_sweep=5) as (sim, line):
        late, swept = await begin(line, lifetime=10), await begin(line, lifetime=10)
        await swept.send((await line.try_to_produce(SEGMENT))[0], 0)
        sim.append("orders", 0, [b"later"])
        await trio.sleep(14.9)
        assert await late.commit() is None
        assert (sim.open_transactions, sim.messages("orders")) == (1, [])
        await trio.sleep(0.2)
        assert [message.value for message in sim.messages("orders")] == [b"later"]
        assert await swept.commit() == ServerError.InvalidTxnStatus
        for _ in range(89):
            await trio.sleep(10)
            assert await late.commit() is None
        await trio.sleep(10)
        assert await late.commit() == await swept.abort() == ServerError.TransactionNotFound


async def test_a_test_ends_its_own_batches_and_the_transactions_of_clients_separately(cluster):
    sim, line = cluster
    sim.append("orders", 0, [b"first"], transaction="open")
    transaction = await begin(line)
    await transaction.send((await line.try_to_produce(SEGMENT))[0], 0)
    sim.end_transactions("orders", commit=True)
    sim.append("orders", 0, [b"second"], transaction="open")
    assert (sim.expire_transactions(), sim.expire_transactions()) == (1, 0)
    assert [message.value for message in sim.messages("orders")] == [b"first"]
    sim.end_transactions("orders", commit=True)
    assert [message.value for message in sim.messages("orders")] == [b"first", b"second"]


async def test_a_batch_appended_as_open_stays_held_back_through_a_reload(cluster):
    sim, _ = cluster
    sim.append("orders", 0, [b"open"], transaction="open")
    sim.unload("orders")
    assert sim.messages("orders") == []


async def test_a_crash_keeps_the_sends_and_forgets_the_acks():
    async with open_cluster(brokers=2) as (sim, line):
        sim.move_segment("orders", 0, to=0)
        _, transaction = await acknowledge_one(line)
        await transaction.send((await line.try_to_produce(SEGMENT))[0], 0)
        sim.kill(0)
        async with open_line("pulsar://" + sim.pulsar_url.partition(",")[2]) as transaction.line:
            assert await transaction.commit() is None
        assert len(sim.messages("orders")) == sim.backlog("orders", "work") == 2


async def test_an_abort_releases_its_acks_only_after_its_reply(cluster):
    _, line = cluster
    consumer, transaction = await acknowledge_one(line, subType=SubType.EXCLUSIVE)
    await transaction.abort()
    await consumer.nack()
    await trio.sleep(1)
    assert await consumer.unread() == []
    await consumer.nack()
    assert len(await consumer.entries(1)) == 1


async def test_an_abort_beside_the_shared_consumer_that_acknowledged_is_a_violation(cluster):
    sim, line = cluster
    consumer, transaction = await acknowledge_one(line)
    await transaction.abort()
    assert "can deadlock Pulsar" in sim.violations.pop()
    assert (await consumer.next()).redelivery_count == 1


async def test_an_abort_beside_a_consumer_without_permits_is_no_violation(cluster):
    sim, line = cluster
    (entry,) = await line.publish(SEGMENT, 1)
    transaction = await begin(line)
    assert await transaction.ack(await line.subscribe(SEGMENT), entry) is None
    assert (await transaction.abort(), sim.violations) == (None, [])


@pytest.mark.parametrize("case", ["a peer", "a sweep", "a silent link", "latency", "key_shared"])
async def test_no_client_is_blamed_for_a_deadlock_that_it_cannot_prevent(cluster, case):
    sim, line = cluster
    mode = by_bucket() if case == "key_shared" else {}
    consumer, transaction = await acknowledge_one(line, **mode)
    if case == "a peer":
        await line.subscribe(SEGMENT, 10)
        await consumer.close()
    elif case == "a sweep":
        sim.expire_transactions()
        await consumer.next()
    elif case == "a silent link":
        sim.silence()
    async with open_line(sim.pulsar_url) as transaction.line:
        with sim.latency(1) if case == "latency" else nullcontext():
            assert await transaction.abort() is None
    assert sim.violations == []


async def test_a_classic_topic_never_hears_of_a_commit(cluster):
    sim, line = cluster
    sim.create_classic("old")
    sim.append("old", 0, [b"before"])
    name, transaction = "persistent://public/default/old", await begin(line)
    consumer = await line.subscribe(name, 10)
    await transaction.ack(consumer, *await consumer.entries(1))
    assert "an ack in a transaction stays pending" in sim.violations.pop()
    await transaction.send((await line.try_to_produce(name))[0], 0)
    assert "a send in a transaction blocks" in sim.violations.pop()
    assert await transaction.commit() is None
    sim.append("old", 0, [b"after"])
    assert [message.value for message in sim.messages("old")] == [b"before"]
    assert sim.backlog("old", "work") == 3


async def test_without_coordinators_it_refuses_as_pulsar_does():
    async with open_cluster(transactions=False) as (_, line):
        reply = await line.request(schema.NewTxn(scalable=True))
        assert (type(reply), reply.error) == (schema.Error, ServerError.NotAllowedError)
        await line.send(schema.WatchTcAssignments(watch_id=1))
        assert (await line.take(lambda _: True)).error == ServerError.ServiceNotReady


@pytest.mark.parametrize(
    "options",
    [{"transactions": "yes"}, {"transaction_sweep": -1}, {"transaction_sweep": float("nan")}],
)
async def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        async with open_cluster(**options):
            pass


async def test_a_refused_end_does_nothing_and_a_lost_reply_hides_a_commit(cluster):
    sim, line = cluster
    sim.refuse_next("new_txn", "TooManyRequests")
    assert (await line.request(schema.NewTxn(scalable=True))).error == ServerError.TooManyRequests
    transaction = await begin(line)
    sim.refuse_next("end_txn")
    assert await transaction.commit() == ServerError.ServiceNotReady
    assert sim.open_transactions == 1
    with sim.drop("end_txn_receipts"), trio.move_on_after(5) as waiting:
        await transaction.commit()
    assert waiting.cancelled_caught
    assert await transaction.abort() == ServerError.InvalidTxnStatus


async def test_chaos_leaves_transactions_out_until_one_has_begun(cluster):
    sim, line = cluster

    async def mentions_transactions():
        with sim.chaos("orders", interval=0.05, faults=["delay", "refuse_next"]):
            await trio.sleep(5)
        return any("txn" in text for _, text in sim.history)

    assert not await mentions_transactions()
    transaction = await begin(line)
    assert await mentions_transactions()
    with sim.chaos("orders", faults=["expire_transactions"]):
        assert await transaction.commit() == ServerError.InvalidTxnStatus


async def test_other_sequence_ids_in_the_metadata_than_in_the_send_are_a_violation(cluster):
    sim, line = cluster
    producer, _ = await line.try_to_produce(SEGMENT)
    metadata = schema.MessageMetadata(producer_name=producer.name, sequence_id=1, publish_time=1)
    command = schema.Send(producer_id=producer.id, sequence_id=1, highest_sequence_id=2)
    await line.send(command, pack_entry(metadata, b""))
    await producer.next_reply()
    assert "the sequence ids of its SEND" in sim.violations.pop()
