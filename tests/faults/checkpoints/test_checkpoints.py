from datetime import UTC, datetime, timedelta
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.reading import read_to_end, stored
from tests.support.traffic import KEYS, assert_keys_in_order, send_to_all_keys
from tests.support.waiting import buffered, take, until, values

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def append_by_minute(sim, segment_id, minutes, **options):
    for minute in minutes:
        time = NOON + timedelta(minutes=minute)
        sim.append("orders", segment_id, [b"%d" % minute], publish_time=time, **options)


async def test_a_checkpoint_after_any_message_resumes_exactly_through_any_changes(
    sim, tap, client, producer
):
    changes = [("split", 0), ("split", 1), ("merge", 4, 2), ("rebucket", 5, 9), ("merge", 3, 6)]
    rng, received, start = Random(6), [], "earliest"
    for number, (verb, *arguments) in enumerate(changes):
        await producer.enqueue_many([b"%d" % number] * len(KEYS), keys=KEYS)
        await producer.flush()
        getattr(sim, verb)("orders", *arguments)
        for _ in range(3):
            async with client.open_checkpoint_consumer("orders", start=start) as consumer:
                received += await take(consumer, rng.randrange(6), ack=False)
                tap.cut()
                received += await take(consumer, rng.randrange(5), ack=False)
                await trio.sleep(1)
                start = stored(consumer.checkpoint())
            assert consumer.checkpoint() == start
    async with client.open_checkpoint_consumer("orders", start=start, stop_at_end=True) as consumer:
        received += [message async for message in consumer]
    assert_keys_in_order(received)
    assert len(received) == len(changes) * len(KEYS)


async def test_a_sealed_descendant_waits_for_every_ancestor_even_behind_an_empty_parent(
    sim, client, producer
):
    await send_to_all_keys(producer, b"0")
    sim.split("orders", 0)
    sim.merge("orders", 1, 2)
    await send_to_all_keys(producer, b"1")
    sim.split("orders", 3)
    async with client.open_checkpoint_consumer("orders", max_buffer_bytes=1) as consumer:
        await trio.sleep(60)
        assert "; segment 1 waits for its parent 0 (" in consumer.statistics().waiting_for
        received = await take(consumer, 2 * len(KEYS), ack=False)
    assert values(received) == [b"0"] * len(KEYS) + [b"1"] * len(KEYS)


async def test_a_checkpoint_at_latest_before_any_message_gets_exactly_the_later_ones(sim, client):
    sim.append("orders", 0, [b"history"])
    sim.split("orders", 0)
    sim.append("orders", 1, [b"history"])
    sim.unload("orders")
    async with client.open_checkpoint_consumer("orders", start="latest") as consumer:
        start = stored(consumer.checkpoint())
    sim.append("orders", 1, [b"a"])
    sim.append("orders", 2, [b"b"])
    sim.merge("orders", 1, 2)
    sim.append("orders", 3, [b"c"])
    assert sorted((await read_to_end(client, "orders", start=start))[0]) == [b"a", b"b", b"c"]


async def test_a_finished_segment_is_not_opened_again_and_its_pruning_is_no_gap(sim, tap, client):
    sim.append("orders", 0, [b"old"])
    sim.split("orders", 0)
    _, consumer = await read_to_end(client, "orders")
    sim.append("orders", 1, [b"new"])
    earlier = len(tap.requests(schema.Subscribe))
    assert (await read_to_end(client, "orders", start=consumer.checkpoint()))[0] == [b"new"]
    assert not [s for s in tap.requests(schema.Subscribe)[earlier:] if s.topic.endswith("-0")]
    sim.prune("orders", 0)
    assert (await read_to_end(client, "orders", start=consumer.checkpoint()))[0] == [b"new"]


async def test_a_resume_deep_inside_a_large_batch_gets_its_permits_back(sim, client):
    sim.append("orders", 0, [b""] * 30_000)
    _, consumer = await read_to_end(client, "orders")
    sim.append("orders", 0, [b"next"])
    options = {"start": consumer.checkpoint(), "max_buffer_bytes": 1}
    assert (await read_to_end(client, "orders", **options))[0] == [b"next"]


async def test_stop_at_end_ends_at_what_the_topic_held_and_the_rest_follows_its_checkpoint(
    sim, client
):
    for value in (b"a", b"b"):
        sim.append("orders", 0, [value])
    options = {"stop_at_end": True, "max_buffer_bytes": 1}
    async with client.open_checkpoint_consumer("orders", **options) as consumer:
        sim.append("orders", 0, [b"c"])
        sim.split("orders", 0)
        sim.append("orders", 1, [b"d"])
        with trio.fail_after(10):
            assert values(await consumer.receive_batch(9, max_wait=60)) == [b"a"]
            assert values([message async for message in consumer]) == [b"b"]
        assert await consumer.receive_batch() == []
    assert (await read_to_end(client, "orders", start=consumer.checkpoint()))[0] == [b"c", b"d"]


async def test_stop_at_end_passes_an_aborted_tail_and_waits_for_an_open_one(sim, client):
    assert (await read_to_end(client, "orders"))[0] == []
    sim.append("orders", 0, [b"plain"])
    sim.append("orders", 0, [b"aborted"], transaction="aborted")
    assert (await read_to_end(client, "orders"))[0] == [b"plain"]
    sim.append("orders", 0, [b"open"], transaction="open")
    async with client.open_checkpoint_consumer("orders", stop_at_end=True) as consumer:
        await take(consumer, 1, ack=False)
        await trio.sleep(10)
        assert consumer.receive_nowait() is None
        assert "transaction" in consumer.statistics().waiting_for
        sim.end_transactions("orders", commit=True)
        assert values([message async for message in consumer]) == [b"open"]


@pytest.mark.parametrize(("minute", "expected"), [(-5, 0), (2, 2), (2.5, 3), (5, 5), (99, 6)])
async def test_a_time_starts_at_the_first_message_published_then(sim, client, minute, expected):
    append_by_minute(sim, 0, [0, 1])
    sim.rollover("orders", 0)
    append_by_minute(sim, 0, [2, 3])
    sim.rebucket("orders", 0, 7)
    sim.rebucket("orders", 1, 8)
    append_by_minute(sim, 2, [4, 5])
    sim.unload("orders")
    seen, _ = await read_to_end(client, "orders", start=NOON + timedelta(minutes=minute))
    assert seen == [b"%d" % n for n in range(expected, 6)]


async def test_a_search_of_a_sealed_segment_finds_every_time_among_ledgers_and_aborts(sim, client):
    for minute in range(40):
        append_by_minute(sim, 0, [minute], transaction="aborted" if minute % 9 > 6 else None)
        if minute % 13 == 8:
            sim.rollover("orders", 0)
    sim.split("orders", 0)
    sim.unload("orders")
    for minute in range(41):
        seen, _ = await read_to_end(client, "orders", start=NOON + timedelta(minutes=minute))
        assert seen == [b"%d" % n for n in range(minute, 40) if n % 9 <= 6]


async def restore(client):
    seen, consumer = await read_to_end(client, "orders", start=dagwatch.BeforeNewest(120))
    return list(map(int, seen)), consumer.statistics()


async def test_a_window_reads_little_more_than_itself(sim, client):
    append_by_minute(sim, 0, range(200))
    seen, statistics = await restore(client)
    assert (seen, statistics.probe_attempts) == ([197, 198, 199], 1)
    assert sum(statistics.read_sizes.values()) <= 5
    assert statistics.probe_seconds < 0.1


@pytest.mark.parametrize("aborted", [1, 3, 4, 500])
async def test_a_window_behind_an_aborted_tail_takes_two_attempts_at_most(sim, client, aborted):
    append_by_minute(sim, 0, range(50))
    append_by_minute(sim, 0, range(50, 50 + aborted), transaction="aborted")
    seen, statistics = await restore(client)
    assert seen == [47, 48, 49]
    assert statistics.probe_attempts <= 2


def with_last_message_id(tap, ledger, entry):
    def falsify(line, frame):
        frame.command.last_message_id.ledgerId = ledger
        frame.command.last_message_id.entryId = entry
        line.to_client(frame)

    return tap.on_reply(schema.GetLastMessageIdResponse, falsify)


@pytest.mark.parametrize("stale", [(-1, -1), (1, 0)])
async def test_a_wrong_last_message_id_only_costs_growing_steps(sim, tap, client, stale):
    append_by_minute(sim, 0, range(500))
    append_by_minute(sim, 0, range(500, 560), transaction="aborted")
    with with_last_message_id(tap, *stale):
        seen, statistics = await restore(client)
    assert seen[-3:] == [497, 498, 499]
    assert len(seen) < 60
    assert statistics.probe_attempts <= 4


async def test_silence_is_asked_about_again_before_a_step_back(sim, tap, client):
    def lose_the_first(line, frame):
        flows.append(frame)
        if len(flows) > 1:
            line.to_broker(frame)

    flows = []
    append_by_minute(sim, 0, range(50))
    with tap.on_request(schema.Flow, lose_the_first):
        seen, statistics = await restore(client)
    assert (seen, statistics.probe_attempts) == ([47, 48, 49], 2)


async def test_a_window_is_measured_from_before_an_open_transaction(sim, client):
    append_by_minute(sim, 0, range(50))
    append_by_minute(sim, 0, range(50, 60), transaction="open")
    async with client.open_checkpoint_consumer(
        "orders", start=dagwatch.BeforeNewest(60)
    ) as consumer:
        assert values(await take(consumer, 2, ack=False)) == [b"48", b"49"]


async def test_a_probe_that_finds_nothing_falls_back_to_earliest_and_says_so(
    sim, tap, client, caplog
):
    append_by_minute(sim, 0, range(9))
    for minute in range(9, 40):
        sim.rollover("orders", 0)
        append_by_minute(sim, 0, [minute], transaction="aborted")
    with with_last_message_id(tap, -1, -1):
        seen, statistics = await restore(client)
    assert (seen, statistics.probe_attempts, statistics.probe_fell_back) == ([*range(9)], 12, True)
    assert "from its earliest message" in caplog.text


async def test_a_window_looks_into_the_parents_of_empty_segments(sim, client):
    assert (await restore(client))[1].probe_fell_back is False
    append_by_minute(sim, 0, range(10))
    sim.split("orders", 0)
    sim.split("orders", 1)
    append_by_minute(sim, 3, [99], transaction="aborted")
    assert (await restore(client))[0] == [7, 8, 9]
    append_by_minute(sim, 2, [10])
    assert (await restore(client))[0] == [8, 9, 10]


async def test_a_checkpoint_of_another_topic_or_incarnation_is_refused(sim, client):
    sim.append("orders", 0, [b""])
    _, consumer = await read_to_end(client, "orders")
    sim.create("other")
    with pytest.raises(dagwatch.CheckpointError, match="is of topic://public/default/orders, not"):
        await read_to_end(client, "other", start=consumer.checkpoint())
    sim.delete("orders")
    sim.create("orders")
    with pytest.raises(dagwatch.CheckpointError, match="deleted and created again"):
        await read_to_end(client, "orders", start=consumer.checkpoint())


async def test_a_java_checkpoint_that_cannot_be_of_this_topic_is_refused(sim, client):
    sim.append("orders", 0, [b""])
    for topic, segments, evidence in (("wide", 2, "segment 1"), ("newer", 1, "the entry")):
        sim.create(topic, segments)
        sim.append(topic, 0, [b""])
        _, consumer = await read_to_end(client, topic)
        start = dagwatch.Checkpoint.from_java(consumer.checkpoint().to_java())
        with pytest.raises(dagwatch.CheckpointError, match=f"another topic: it names {evidence}"):
            await read_to_end(client, "orders", start=start)


async def test_a_classic_topics_checkpoint_outlasts_its_migration(sim, client):
    sim.create_classic("old", 2)
    async with client.open_producer("old") as producer:
        await send_to_all_keys(producer, b"0")
        async with client.open_checkpoint_consumer("old") as consumer:
            received = await take(consumer, 7, ack=False)
        sim.migrate("old")
        await trio.sleep(1)
        await send_to_all_keys(producer, b"1")
    async with client.open_checkpoint_consumer(
        "old", start=stored(consumer.checkpoint())
    ) as consumer:
        received += await take(consumer, 2 * len(KEYS) - 7, ack=False)
    assert_keys_in_order(received)


async def test_latest_misses_nothing_that_a_partition_takes_after_the_migrations_layout():
    async with (
        broker_sim.open_simulator(in_memory=True, push_delay=5) as sim,
        dagwatch.open_client(sim.url) as client,
    ):
        sim.create_classic("old", 1)
        sim.append("old", 0, [b"history"])
        sim.migrate("old")
        async with client.open_checkpoint_consumer("old", start="latest") as consumer:
            sim.append("old", 0, [b"late"])
            sim.append("old", 1, [b"new"])
            assert values(await take(consumer, 2, ack=False)) == [b"late", b"new"]


@pytest.mark.parametrize("history", [[], [b"history"]])
async def test_latest_goes_past_a_partition_that_has_long_been_sealed(sim, client, history):
    sim.create_classic("old", 1)
    for value in history:
        sim.append("old", 0, [value])
    sim.migrate("old")
    for _ in range(2):  # the broker tells only the first of the end
        await trio.sleep(1)
        async with client.open_checkpoint_consumer("old", start="latest") as consumer:
            sim.append("old", 1, [b"new"])
            with trio.fail_after(1):
                assert values(await take(consumer, 1, ack=False)) == [b"new"]


async def test_a_recreated_topic_fails_the_consumer_and_leaves_its_checkpoint(sim, client):
    async with client.open_checkpoint_consumer("orders") as consumer:
        sim.append("orders", 0, [b"a", b"b"])
        await buffered(consumer)
        consumer.receive_nowait()
        before = consumer.checkpoint()
        sim.delete("orders")
        sim.create("orders")
        await until(lambda: consumer.statistics().error)
        with pytest.raises(dagwatch.TopicReplacedError):
            consumer.receive_nowait()
        assert consumer.checkpoint() == before


@pytest.mark.parametrize(
    ("start", "error", "text"),
    [
        ("oldest", ValueError, "start must be 'earliest', 'latest', a datetime"),
        (datetime(2026, 1, 1), ValueError, "time zone"),  # noqa: DTZ001
        (b"DWCP", TypeError, "from_bytes"),
        (600, TypeError, "BeforeNewest, not int"),
    ],
)
async def test_a_wrong_start_is_refused_at_the_call(client, start, error, text):
    with pytest.raises(error, match=text):
        client.open_checkpoint_consumer("orders", start=start)
