"""Sequence ids that the application gives."""

import time
from datetime import UTC, datetime
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.changes import change_layout
from tests.support.replay import SEED
from tests.support.traffic import KEYS, stored_values
from tests.support.waiting import take, until


@pytest.fixture
def deduplication():
    return True


@pytest.fixture
async def sim(deduplication):
    options = {"in_memory": True, "seed": SEED, "deduplication": deduplication}
    async with broker_sim.open_simulator(**options) as sim:
        sim.create("orders")
        yield sim


def open_numbered(client, topic="orders", **options):
    return client.open_producer(topic, name="billing", sequence_ids=True, **options)


@pytest.fixture
async def producer(client):
    async with open_numbered(client) as producer:
        yield producer


async def enqueue(producer, ids, keys=KEYS):
    values, chosen = [b"%100d" % n for n in ids], [keys[n % len(keys)] for n in ids]
    await producer.enqueue_many(values, keys=chosen, sequence_ids=ids)


def stored(sim, topic="orders"):
    return [int(message.value) for message in sim.messages(topic)]


def counts(producer):
    statistics = producer.statistics()
    return statistics.sent, statistics.deduplicated, statistics.failed, statistics.pending_bytes


@pytest.mark.parametrize("keys", [KEYS, ["k"], [None]], ids=["keys", "one key", "no key"])
@pytest.mark.parametrize("is_classic", [False, True])
async def test_a_replay_sends_only_what_is_new(sim, client, keys, is_classic):
    (sim.create_classic if is_classic else sim.create)("wide", 3)
    async with open_numbered(client, "wide") as producer:
        await enqueue(producer, range(50), keys)
    async with open_numbered(client, "wide") as producer:
        assert await producer.send(b"1", key=keys[1 % len(keys)], sequence_id=1) is None
        await enqueue(producer, range(2, 80), keys)
    assert sorted(stored(sim, "wide")) == list(range(80))
    assert counts(producer) == (30, 49, 0, 0)
    assert producer._context.memory.reserved == 0


async def test_where_a_message_without_a_key_goes_never_changes(sim, client):
    sim.create("wide", 4)
    async with open_numbered(client, "wide") as producer:
        await enqueue(producer, range(12), [None])
    segments = {int(message.value): message.segment_id for message in sim.messages("wide")}
    assert [segments[number] for number in range(12)] == [3, 2, 0, 0, 3, 1, 0, 0, 2, 0, 2, 2]


async def test_ids_from_the_clock_under_the_same_name_drop_nothing(sim, client):
    async with client.open_producer("orders", name="billing") as producer:
        await producer.send(b"7")
    async with open_numbered(client) as producer:
        await producer.send(b"0", sequence_id=0)
    assert stored(sim) == [7, 0]


async def test_a_consumer_sees_each_messages_own_id(producer, consumer):
    await producer.enqueue(b"", key="k", sequence_id=0)
    await producer.enqueue(None, key="k", sequence_id=300)
    await producer.enqueue(b"", key="k", properties={"a": "b"}, sequence_id=301)
    await producer.enqueue(b"", deliver_at=datetime(2020, 1, 1, tzinfo=UTC), sequence_id=302)
    await producer.send(b"", sequence_id=2**63 - 1)
    assert [m.sequence_id for m in await take(consumer, 5)] == [0, 300, 301, 302, 2**63 - 1]


async def test_the_parents_of_a_merge_hand_over_in_the_order_of_the_ids(sim, tap, client):
    sim.create("wide", 2)
    async with open_numbered(client, "wide") as producer:
        await enqueue(producer, range(20))
        await producer.flush()
        with sim.drop("send_receipts"):
            await enqueue(producer, [20])  # so that one parent has to be read first
            await trio.sleep(0.1)
        with tap.outage():
            sim.merge("wide", 0, 1)
            await enqueue(producer, range(21, 100), [*KEYS, None])
    assert stored(sim, "wide")[21:] == list(range(21, 100))
    assert counts(producer) == (100, 0, 0, 0)


async def test_nothing_is_lost_or_repeated_through_seals_cuts_and_a_size_limit(sim, tap, producer):
    sim.set_policies("orders", max_message_size=700)
    rng = Random(SEED)
    async with dagwatch.open_admin(sim.admin_url) as admin:
        for start in range(0, 900, 30):
            await enqueue(producer, range(start, start + 30), rng.choice([KEYS, ["k"], [None]]))
            await trio.sleep(rng.choice([0, 0.0105, 0.012, 1]))
            rng.choice([tap.cut, lambda: sim.unload("orders"), lambda: None])()
            if rng.random() < 0.4:
                await change_layout(admin, "orders", rng)
    await producer.flush()
    assert sorted(stored(sim)) == list(range(900))
    assert counts(producer) == (900, 0, 0, 0)


async def test_a_late_write_of_an_earlier_run_takes_no_new_message_with_it(sim, tap, client):
    async with open_numbered(client) as producer:
        await enqueue(producer, range(5), ["k"])

    def with_an_old_mark(line, frame):
        frame.command.last_sequence_id = 1
        line.to_client(frame)

    with tap.on_reply(schema.ProducerSuccess, with_an_old_mark):
        producer = await (block := open_numbered(client)).__aenter__()
    producer._context.size_limit._largest_confirmed = 10**6  # as if from another segment
    await enqueue(producer, range(10), ["k"])
    await enqueue(producer, range(10, 20))
    await block.__aexit__(None, None, None)
    assert stored(sim) == list(range(20))
    assert counts(producer) == (15, 5, 0, 0)


async def test_a_message_that_times_out_stops_the_producer_before_a_later_one_passes_it(
    sim, tap, client
):
    async with open_numbered(client, send_timeout=5) as producer:
        await producer.send(b"0", sequence_id=0)
        with tap.outage():
            first = await producer.enqueue(b"1", sequence_id=1)
            await trio.sleep(4)
            await producer.enqueue(b"2", sequence_id=2)
            with pytest.raises(dagwatch.SendError, match="could not be sent"):
                await first.wait()
        with pytest.raises(dagwatch.DagwatchError, match="send from sequence id 1 on"):
            await producer.flush()
    await until(lambda: client.statistics().connected)
    async with open_numbered(client) as producer:
        await enqueue(producer, range(3))
    assert stored(sim) == [0, 1, 2]


async def test_nor_does_a_later_one_pass_it_during_the_close(sim, tap, client):
    async def outage():
        with tap.outage():
            await trio.sleep(5.5)

    async with trio.open_nursery() as nursery:
        with pytest.raises(dagwatch.DagwatchError, match="send from sequence id 1 on"):  # noqa: PT012
            async with open_numbered(client, send_timeout=5) as producer:
                nursery.start_soon(outage)
                await until(lambda: not producer.statistics().connected)
                await producer.enqueue(b"1", sequence_id=1)
                await trio.sleep(4.9)
                await producer.enqueue(b"2", sequence_id=2)
    assert stored(sim) == []


async def test_a_backlog_quota_stops_the_producer_too(sim, tap, client):
    async with open_numbered(client) as producer:
        await producer.send(b"0", sequence_id=0)
        with tap.refusing_requests(
            schema.Producer, ServerError.ProducerBlockedQuotaExceededException
        ):
            tap.cut()
            with pytest.raises(dagwatch.SendError, match="QuotaExceeded"):
                await producer.send(b"1", sequence_id=1)
        with pytest.raises(dagwatch.DagwatchError, match="send from sequence id 1 on"):
            await producer.send(b"2", sequence_id=2)
    assert stored(sim) == [0]


@pytest.mark.parametrize("first_new", [0, 2])
@pytest.mark.parametrize("deduplication", [False])
async def test_an_earlier_runs_entry_does_not_pass_for_a_lost_one_at_a_seal(
    sim, tap, client, first_new
):
    async with open_numbered(client) as producer:
        await producer.send(b"-1", key="k", sequence_id=2)
    time.sleep(0.002)  # noqa: ASYNC251 (an entry's time is that of the wall clock)
    async with open_numbered(client) as producer:
        with tap.on_request(schema.Send, lambda *_: None):
            await enqueue(producer, range(first_new, 3), ["k"])
            await until(lambda: len(tap.requests(schema.Send)) == 2)
        sim.split("orders", 0)
    assert stored(sim) == [-1, *range(first_new, 3)]


async def test_a_message_that_can_never_be_stored_fails_alone(sim, producer):
    sim.set_policies("orders", max_message_size=3000)
    with pytest.raises(dagwatch.SendError, match=r"maxMessageSize.*needs a new id"):
        await producer.send(bytes(4000), sequence_id=0)
    await producer.send(b"1", sequence_id=1)
    assert stored(sim) == [1]


async def test_a_refused_batch_that_a_higher_id_has_passed_fails_aloud(sim, producer):
    await enqueue(producer, range(50), ["k"])
    await producer.flush()
    sim.set_policies("orders", max_message_size=3000)
    await enqueue(producer, range(50, 90), ["k"])
    await producer.enqueue(b"90", sequence_id=90, deliver_at=datetime(2020, 1, 1, tzinfo=UTC))
    with pytest.raises(dagwatch.SendError, match="needs a new id"):
        await producer.flush()
    assert counts(producer) == (51, 0, 40, 0)


async def test_ids_that_a_cancelled_call_did_not_queue_can_be_given_again(sim, client):
    async with open_numbered(client, max_buffer_bytes=8000) as producer:
        with sim.delay("send_receipts"), trio.move_on_after(1):
            await enqueue(producer, range(40), ["k"])
        await producer.flush()
        count = len(stored(sim))
        with pytest.raises(ValueError, match=f"the one before, which is {count - 1}"):
            await enqueue(producer, range(count - 1, 40), ["k"])
        await enqueue(producer, range(count, 40), ["k"])
    assert stored(sim) == list(range(40))


async def test_a_call_that_has_raced_past_the_check_fails_and_harms_no_other(sim, producer):
    await producer.enqueue(b"5", sequence_id=5)
    producer._buffer.ids._latest = [3]  # as another thread may have read it
    with pytest.raises(dagwatch.SendError, match="4 is not above"):
        await producer.send(b"4", sequence_id=4)
    await producer.send(b"6", sequence_id=6)
    assert stored(sim) == [5, 6]


async def test_a_bad_id_is_refused_by_name_and_queues_nothing(sim, client, producer):
    await producer.send(b"5", sequence_id=5)
    for number, kind, match in [
        (None, ValueError, "sequence_id= is needed"),
        (5, ValueError, "5 is not above the one before"),
        (-1, ValueError, "from 0 to"),
        (2**63, ValueError, "from 0 to"),
        ("6", TypeError, "must be an int"),
    ]:
        with pytest.raises(kind, match=match):
            await producer.enqueue(b"", sequence_id=number)
    for ids, kind, match in [
        (None, ValueError, "sequence_ids= is needed"),
        ([6], ValueError, "2 values but 1 sequence_ids"),
        ([7, 7], ValueError, "at index 1: sequence id 7"),
        ([7, None], TypeError, "at index 1"),
        (6, TypeError, "a list of them"),
    ]:
        with pytest.raises(kind, match=match):
            await producer.enqueue_many([b"", b""], sequence_ids=ids)
    async with client.open_transaction() as transaction:
        with pytest.raises(ValueError, match="cannot be combined with transaction="):
            await producer.send(b"", transaction=transaction)
    await producer.send(b"6", sequence_id=6)
    assert stored_values(sim) == [b"5", b"6"]


async def test_ids_need_their_option_and_a_name_and_no_chunks(client):
    async with client.open_producer("orders") as plain:
        with pytest.raises(ValueError, match="opened with sequence_ids=True"):
            await plain.send(b"", sequence_id=0)
    with pytest.raises(ValueError, match="needs name="):
        client.open_producer("orders", sequence_ids=True)
    with pytest.raises(ValueError, match="chunking=True"):
        open_numbered(client, chunking=True)
