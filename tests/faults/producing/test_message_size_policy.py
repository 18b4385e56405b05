"""A topic's `maxMessageSize`, which the producer learns only by having an entry refused."""

from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.replay import SEED
from tests.support.traffic import KEYS, assert_keys_in_order, stored_values
from tests.support.waiting import take, until


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, deduplication=True) as sim:
        sim.create("orders")
        yield sim


def numbered(start, stop):
    return [b"%100d" % number for number in range(start, stop)]


async def enqueue_rounds(producer, start, stop):
    values = [value for value in numbered(start, stop) for _ in KEYS]
    await producer.enqueue_many(values, keys=KEYS * (stop - start))


def assert_rounds_stored_once(sim, rounds):
    assert len(sim.messages("orders")) == rounds * len(KEYS)
    assert_keys_in_order(sim.messages("orders"))


@pytest.mark.parametrize("limit", [50_000, 3000, 300])
@pytest.mark.parametrize("key", ["k", None])
async def test_small_messages_are_all_stored_in_order(sim, producer, consumer, limit, key):
    sim.set_policies("orders", max_message_size=limit)
    values = numbered(0, 1100)
    receipts = [await producer.enqueue(v, key=key, properties={"n": str(int(v))}) for v in values]
    await producer.flush()
    received = await take(consumer, len(values))
    assert stored_values(sim) == values
    assert [await receipt.wait() for receipt in receipts] == [message.id for message in received]
    assert all(int(message.properties["n"]) == int(message.value) for message in received)
    statistics = producer.statistics()
    assert (statistics.sent, statistics.failed, statistics.pending_bytes) == (len(values), 0, 0)


async def test_only_a_message_that_is_itself_too_large_fails(sim, producer):
    sim.set_policies("orders", max_message_size=50_000)
    await producer.enqueue_many([b"0", bytes(60_000), b"1", bytes(49_000)], keys=["k"] * 4)
    with pytest.raises(dagwatch.SendError, match="policy maxMessageSize") as caught:
        await producer.flush()
    error = caught.value
    assert (len(error.value), error.maybe_stored, error.retryable) == (60_000, False, False)
    assert stored_values(sim) == [b"0", b"1", bytes(49_000)]


async def test_the_size_that_counts_is_the_compressed_one(sim, client, tap):
    sim.set_policies("orders", max_message_size=20_000)
    random = Random(0)
    values = [bytes(100)] * 2000 + [random.randbytes(100) for _ in range(2100)] + [bytes(90_000)]
    async with client.open_producer("orders", compression="zstd") as producer:
        await producer.enqueue_many(values, keys=["k"] * len(values))
    assert stored_values(sim) == values
    assert tap.requests(schema.Send)[0].num_messages == 1000


async def test_a_larger_batch_than_any_before_goes_alone_and_then_they_flow(tap, producer):
    for batches_under_way in (1, 5):
        with tap.holding(schema.SendReceipt) as held:
            await producer.enqueue_many(numbered(0, 5000), keys=["k"] * 5000)
            await trio.sleep(1)
            assert len(held) == batches_under_way
        await producer.flush()


@pytest.mark.parametrize("fault", ["cut", "split", "split in an outage"])
@pytest.mark.parametrize("answers_before", range(8))
async def test_a_break_at_any_point_loses_and_repeats_nothing(
    sim, tap, producer, fault, answers_before
):
    def answer(line, frame):
        answers.append(frame)
        if len(answers) <= answers_before:
            line.to_client(frame)

    answers = []
    sim.set_policies("orders", max_message_size=20_000)
    await enqueue_rounds(producer, 0, 1)
    await producer.flush()
    with tap.on_reply(schema.SendReceipt, answer), tap.on_reply(schema.SendError, answer):
        await enqueue_rounds(producer, 1, 150)
        await until(lambda: len(answers) > answers_before)
        await trio.sleep(0.1)
    if fault != "split":
        tap.cut()
    if fault != "cut":
        sim.split("orders", 0)
    await enqueue_rounds(producer, 150, 151)
    await producer.flush()
    assert_rounds_stored_once(sim, 151)
    assert producer.statistics().possible_duplicates == 0


async def test_a_batch_whose_refusal_was_lost_is_not_taken_for_a_duplicate(sim, tap, producer):
    sim.set_policies("orders", max_message_size=20_000)
    with tap.on_reply(schema.SendError):
        await producer.enqueue_many(numbered(0, 1000), keys=["key-0"] * 1000)
        await trio.sleep(1)
        await producer.enqueue_many([b"0"], keys=["key-1"])  # of another bucket
        await trio.sleep(1)
    sim.set_policies("orders", max_message_size=None)
    tap.cut()
    await producer.flush()
    assert len(sim.messages("orders")) == 1001


async def test_children_keep_what_their_parent_learnt_until_it_is_old(sim, tap, producer):
    sim.set_policies("orders", max_message_size=20_000)
    await enqueue_rounds(producer, 0, 150)
    await producer.flush()
    refusals = len(tap.replies(schema.SendError))
    sim.split("orders", 0)
    await trio.sleep(1)
    await enqueue_rounds(producer, 150, 300)
    await producer.flush()
    assert len(tap.replies(schema.SendError)) == refusals == 3

    sim.set_policies("orders", max_message_size=None)
    await trio.sleep(61)
    await producer.send(b"0")
    await producer.enqueue_many(numbered(0, 1000), keys=["k"] * 1000)
    await producer.flush()
    assert tap.requests(schema.Send)[-1].num_messages == 1000


@pytest.fixture
async def lowered(sim, producer):
    """A producer that has had a full batch confirmed, after which the limit fell."""
    await producer.enqueue_many([bytes(110)] * 1000, keys=["k"] * 1000)
    await producer.flush()
    sim.set_policies("orders", max_message_size=50_000)
    return producer


@pytest.mark.parametrize("sealed", [False, True])
async def test_batches_that_all_meet_a_lowered_limit_are_stored_in_order(sim, tap, lowered, sealed):
    with tap.holding(schema.SendError) as held:
        await lowered.enqueue_many(numbered(0, 3000), keys=["k"] * 3000)
        await until(lambda: len(held) == 3)
        if sealed:
            line, first = held.pop(0)
            line.to_client(first)
            await trio.sleep(0.1)
            held.clear()
            sim.split("orders", 0)
            await lowered.enqueue_many(numbered(3000, 3001), keys=["k"])
    await lowered.flush()
    assert stored_values(sim)[1000:] == numbered(0, 3000 + sealed)


@pytest.mark.parametrize("receipt", ["comes", "is lost in a cut", "is lost in a seal"])
async def test_under_a_lowered_limit_only_overtaken_messages_fail(sim, tap, lowered, receipt):
    with tap.holding(schema.SendError, schema.SendReceipt) as held:
        # Messages without a key and those with the empty key share a bucket, and so a batch.
        await lowered.enqueue_many(numbered(0, 1001), keys=["", None] * 500 + [""])
        await until(lambda: len(held) == 2)
        if receipt != "comes":
            (line, refusal), _ = held
            held.clear()
            line.to_client(refusal)
            await trio.sleep(0.1)
            tap.cut() if "cut" in receipt else sim.split("orders", 0)
    with pytest.raises(dagwatch.SendError, match=r"went ahead.*policy maxMessageSize") as caught:
        await lowered.flush()
    assert (caught.value.key, caught.value.maybe_stored, caught.value.retryable) == (
        "",
        False,
        True,
    )
    assert sorted(stored_values(sim)[1000:]) == [*numbered(0, 1000)[1::2], *numbered(1000, 1001)]
    assert (lowered.statistics().failed, lowered.statistics().pending_bytes) == (500, 0)


async def test_a_batch_that_times_out_on_trial_holds_up_no_other(sim, client, tap):
    async with client.open_producer("orders", send_timeout=2) as producer:
        with tap.on_request(schema.Send):
            await producer.enqueue_many(numbered(0, 100), keys=["k"] * 100)
            with pytest.raises(dagwatch.SendError):
                await producer.flush()
        await producer.send(b"next", key="k")
    assert stored_values(sim) == [b"next"]


async def test_a_lone_message_whose_refusal_is_lost_is_stored_once_the_limit_is_lifted(
    sim, tap, producer
):
    sim.set_policies("orders", max_message_size=50_000)
    with tap.on_reply(schema.SendError), tap.on_reply(schema.SendReceipt):  # a dying connection
        for value in (bytes(60_000), b"next"):
            await producer.enqueue(value, key="k")
            await trio.sleep(1)
    sim.set_policies("orders", max_message_size=None)
    tap.cut()
    await producer.flush()
    assert list(map(len, stored_values(sim))) == [60_000, 4]
