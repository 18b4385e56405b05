"""With deduplication on, nothing is stored twice, across a seal too."""

from collections import Counter
from contextlib import AsyncExitStack
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import AckType, ServerError
from tests.support.replay import SEED, run_replayably
from tests.support.traffic import KEYS, assert_keys_in_order, stored_values
from tests.support.waiting import until


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, deduplication=True) as sim:
        sim.create("orders")
        yield sim


async def leave_in_doubt(tap, producer):
    """One confirmed message, one stored without a receipt, and one written but never stored."""
    await producer.send(b"0", key="k")
    receipts = []
    for value, lose in [
        (b"1", tap.on_reply(schema.SendReceipt)),
        (b"2", tap.on_request(schema.Send)),
    ]:
        with lose:
            receipts.append(await producer.enqueue(value, key="k"))
            await trio.sleep(0.1)
    return receipts


async def test_a_resend_is_dropped_by_the_broker_and_counts_as_stored_without_an_id(
    sim, tap, producer
):
    stored, lost = await leave_in_doubt(tap, producer)
    tap.cut()
    assert (await stored.wait(), bool(await lost.wait())) == (None, True)
    assert (stored_values(sim), producer.statistics().possible_duplicates) == (
        [b"0", b"1", b"2"],
        0,
    )


async def test_the_end_of_a_sealed_segment_is_read_to_learn_what_it_stored(sim, tap, producer):
    stored, lost = await leave_in_doubt(tap, producer)
    with tap.outage():
        sim.split("orders", 0)
        await producer.enqueue(b"3", key="k")
    await producer.flush()
    assert str(await stored.wait()) == "0:1:1:0"
    assert not str(await lost.wait()).startswith("0:")
    assert stored_values(sim) == [b"0", b"1", b"2", b"3"]
    assert producer.statistics().possible_duplicates == 0
    assert tap.requests(schema.Subscribe)[0].start_message_id.ledgerId == 1  # not from the earliest


@pytest.mark.parametrize(
    "obstacle",
    [
        lambda tap: tap.refusing_requests(schema.Subscribe, ServerError.AuthorizationError),
        lambda tap: tap.refusing_requests(schema.Subscribe, ServerError.TopicNotFound),
        lambda tap: tap.refusing_requests(schema.Subscribe, ServerError.UnknownError),
        lambda tap: tap.refusing_requests(schema.Subscribe, ServerError.ServiceNotReady),
        lambda tap: tap.on_reply(schema.ReachedEndOfTopic),
    ],
    ids=["no permission", "pruned", "unknown error", "never ready", "endless"],
)
async def test_a_segment_that_cannot_be_read_leads_to_a_resend_that_is_counted(
    sim, tap, producer, caplog, obstacle
):
    await leave_in_doubt(tap, producer)
    with obstacle(tap), trio.fail_after(19):
        sim.split("orders", 0)
        await producer.flush()
    repeats = len(stored_values(sim)) - 3
    assert producer.statistics().possible_duplicates == repeats + 1
    assert_keys_in_order(sim.messages("orders"))
    assert "may be stored twice" in caplog.text


async def test_a_long_outage_does_not_use_up_the_time_for_reading(sim, tap, client):
    async with client.open_producer("orders", send_timeout=None) as producer:
        await leave_in_doubt(tap, producer)
        with tap.refusing_requests(schema.Lookup, ServerError.ServiceNotReady):
            sim.split("orders", 0)
            await trio.sleep(600)
        await producer.flush()
    assert (stored_values(sim), producer.statistics().possible_duplicates) == (
        [b"0", b"1", b"2"],
        0,
    )


async def test_what_may_have_been_trimmed_stays_in_doubt(sim, tap, producer):
    def trim(line, frame):
        about = {"consumer_id": frame.command.consumer_id, "message_id": [frame.command.message_id]}
        line.to_broker(schema.Ack(ack_type=AckType.CUMULATIVE, **about))

    await leave_in_doubt(tap, producer)
    with tap.on_reply(schema.Message, trim):
        sim.split("orders", 0)
        await producer.flush()
    assert stored_values(sim) == [b"0", b"1", b"1", b"2"]
    assert producer.statistics().possible_duplicates == 2


async def test_an_empty_sealed_segment_that_was_reloaded_delays_little(sim, tap, producer):
    with tap.on_request(schema.Send):
        await producer.enqueue(b"v")
        await trio.sleep(0.1)
    with tap.outage():
        sim.split("orders", 0)
        sim.unload("orders")
    with trio.fail_after(2):
        await producer.flush()
    assert stored_values(sim) == [b"v"]


async def test_a_resend_is_not_dropped_because_a_successor_has_used_the_name(
    sim, tap, url, client, events
):
    async with client.open_producer("orders", name="billing") as old:
        with tap.on_request(schema.Send):
            await old.enqueue(b"old")
            await trio.sleep(0.1)
        with tap.outage():
            await events.wait_for(dagwatch.Disconnected)
            async with dagwatch.open_client(url) as other:
                async with other.open_producer("orders", name="billing") as new:
                    await new.send(b"new")
    assert (stored_values(sim), old.statistics().possible_duplicates) == ([b"new", b"old"], 1)


async def test_nothing_is_read_when_the_oldest_send_met_the_seal(sim, tap, producer):
    def meet_the_seal(line, frame):
        about = {"producer_id": frame.command.producer_id, "sequence_id": frame.command.sequence_id}
        line.to_client(
            schema.SendError(error=ServerError.TopicTerminatedError, message="", **about)
        )

    with tap.on_request(schema.Send, meet_the_seal):
        await producer.enqueue(b"v")
        await until(lambda: tap.requests(schema.CloseProducer))
    sim.split("orders", 0)
    await producer.flush()
    assert (stored_values(sim), tap.requests(schema.Subscribe)) == ([b"v"], [])


async def test_a_doubt_follows_a_message_into_the_child(sim, tap, producer):
    stored, _ = await leave_in_doubt(tap, producer)
    with (
        tap.refusing_requests(schema.Subscribe, ServerError.AuthorizationError),
        tap.refusing_requests(schema.Producer, ServerError.ServiceNotReady),
    ):
        sim.split("orders", 0)
        with pytest.raises(dagwatch.SendError, match="may have been stored"):
            await stored.wait()
    with pytest.raises(dagwatch.SendError):
        await producer.flush()


async def test_a_new_producer_starts_above_its_names_last_sequence_id(sim, client, monkeypatch):
    for value, clock in [(b"first run", 2 * 10**18), (b"clock set back", 10**18)]:
        with monkeypatch.context() as patch:
            patch.setattr("time.time_ns", lambda clock=clock: clock)
            async with client.open_producer("orders", name="billing") as producer:
                await producer.send(value)
    assert stored_values(sim) == [b"first run", b"clock set back"]


async def run_through_faults(seed, *, deduplication, send_timeout):
    """Returns each message's outcome, what is stored, the statistics, and a trace of events."""
    rng, receipts, trace = Random(seed), {}, []

    def note(event):
        trace.append((trio.current_time(), type(event).__name__))

    async def send():
        for number in range(150):
            for key in KEYS[:8]:
                value = b"%d" % number
                receipts[key, value] = await producer.enqueue(value, key=key)
            await trio.sleep(rng.choice([0, 0.002, 0.002, 0.02]))

    async def disturb():
        while True:
            await trio.sleep(rng.uniform(0, 0.08))
            active = (await admin.layout("t")).active
            index = rng.randrange(len(active))
            async with AsyncExitStack() as outage:
                if crashes := rng.random() < 0.3:
                    outage.enter_context(sim.outage(rng.choice([None, 0, 1])))
                if rng.random() < 0.2:
                    sim.unload("t")
                elif index and rng.random() < 0.6:
                    sim.merge("t", active[index - 1].id, active[index].id)
                elif rng.random() < 0.8 and active[index].end - active[index].start > 4096:
                    sim.split("t", active[index].id)
                await trio.sleep(rng.uniform(0, 0.1) * crashes)

    options = {"seed": seed, "deduplication": deduplication, "storage_delay": 0.01}
    async with (
        broker_sim.open_simulator(brokers=2, in_memory=True, **options) as sim,
        dagwatch.open_admin(sim.admin_url) as admin,
        dagwatch.open_client(sim.pulsar_url, on_event=note) as client,
        client.open_producer("t", create=True, linger=0.001, send_timeout=send_timeout) as producer,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(disturb)
            await send()
            nursery.cancel_scope.cancel()
        outcomes = {}
        for message, receipt in receipts.items():
            try:
                await receipt.wait()
                outcomes[message] = "stored"
            except dagwatch.SendError as error:
                outcomes[message] = "maybe" if error.maybe_stored else "not stored"
        await trio.sleep(60)
        return outcomes, sim.messages("t"), producer.statistics(), trace


def through_faults(seed, **options):
    return run_replayably(lambda: run_through_faults(seed, **options), seed)


each_seed = pytest.mark.parametrize("seed", range(100 * SEED, 100 * SEED + 15))


@each_seed
@pytest.mark.parametrize("deduplication", [True, False])
def test_no_send_fails_and_each_key_stays_in_order_through_random_faults(seed, deduplication):
    outcomes, stored, statistics, _ = through_faults(
        seed, deduplication=deduplication, send_timeout=30
    )
    assert set(outcomes.values()) == {"stored"}
    assert {(message.key, message.value) for message in stored} == outcomes.keys()
    assert_keys_in_order(stored)
    assert len(stored) - len(outcomes) <= (0 if deduplication else statistics.possible_duplicates)


@each_seed
def test_every_outcome_is_true_even_when_sends_time_out(seed):
    outcomes, stored, statistics, _ = through_faults(seed, deduplication=True, send_timeout=0.1)
    copies = Counter((message.key, message.value) for message in stored)
    assert all(copies[message] for message, fate in outcomes.items() if fate == "stored")
    assert not any(copies[message] for message, fate in outcomes.items() if fate == "not stored")
    assert (statistics.sent + statistics.failed, statistics.pending_bytes) == (len(outcomes), 0)


def test_a_seed_replays_the_same_run():
    def trace(seed):
        _, stored, _, events = through_faults(seed, deduplication=False, send_timeout=30)
        return stored, [(round(time - events[0][0], 6), kind) for time, kind in events]

    first = trace(3)
    assert all(trace(3) == first for _ in range(5))
    assert trace(2) != first
