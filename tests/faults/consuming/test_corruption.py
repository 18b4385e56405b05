"""A bad entry, or a segment whose storage fails, under each kind of consumer."""

import logging
import tracemalloc

import pytest
import trio

import dagwatch
from dagwatch._protocol import compression
from tests.support.reading import read_to_end, stored
from tests.support.waiting import until, values

REASONS = {
    "checksum": "checksum",
    "payload": "cannot be decompressed",
    "count_high": "exactly the",
    "count_low": "exactly the",
    "count_zero": "exactly the",
    "size": "1,073,741,824 bytes",
    "chunked": "chunk",
    "encrypted": "encrypted",
}


@pytest.fixture(params=["queue", "stream", "checkpoint"])
def kind(request):
    return request.param


@pytest.fixture
def open_consumer(sim, client, kind):
    sim.create("two", 2)
    subscription = [] if kind == "checkpoint" else ["work"]
    opener = getattr(client, f"open_{kind}_consumer")
    return lambda **options: opener("two", *subscription, **options)


def store_around_a_bad_entry(sim, damage):
    for batch in ([b"before"], [b"bad", b"bad"], [b"after"]):
        sim.append("two", 0, batch)
    sim.corrupt("two", 0, 1, kind=damage)
    sim.split("two", 0)
    sim.append("two", 2, [b"child"])
    sim.append("two", 1, [b"other"])


async def drain(consumer, seconds=20):
    seen = []
    with trio.move_on_after(seconds):
        while True:
            try:
                message = await consumer.receive()
            except dagwatch.CorruptError as error:
                seen.append(error)
            else:
                seen.append(message.value)
                getattr(consumer, "ack", id)(message)
    return seen


@pytest.mark.parametrize("damage", REASONS)
async def test_a_held_entry_stops_only_what_must_follow_it_and_warns_once(
    sim, tap, open_consumer, kind, damage, events, caplog
):
    store_around_a_bad_entry(sim, damage)
    async with open_consumer() as consumer:
        seen = await drain(consumer)
        tap.cut()
        seen += await drain(consumer)
        statistics = consumer.statistics()
    passing = [b"after", b"child"] if kind == "queue" else []
    assert sorted(seen) == sorted([b"before", b"other", *passing])
    (corrupt,) = events.of(dagwatch.Corrupt)
    assert corrupt.segment_id == 0
    assert REASONS[damage] in corrupt.reason
    assert f"entry {corrupt.position} in segment 0" in statistics.waiting_for
    assert statistics.corrupt_entries == 1
    assert statistics.reads_cut_short == (1 if kind == "checkpoint" else 2)
    warnings = [r for r in caplog.records if r.levelno == logging.WARNING and "entry" in r.message]
    assert len(warnings) == 1


@pytest.mark.parametrize("damage", ["checksum", "count_high", "count_zero"])
async def test_skip_passes_the_entry_for_good(sim, open_consumer, kind, damage, events):
    store_around_a_bad_entry(sim, damage)
    async with open_consumer(on_corrupt="skip") as consumer:
        assert sorted(await drain(consumer)) == [b"after", b"before", b"child", b"other"]
        assert consumer.statistics().waiting_for is None
    assert len(events.of(dagwatch.Corrupt)) == 1
    assert kind == "checkpoint" or sim.backlog("two", "work") == 0


async def test_skip_destroys_no_entry_that_another_client_could_read(sim, open_consumer):
    store_around_a_bad_entry(sim, "encrypted")
    async with open_consumer(on_corrupt="skip") as consumer:
        await drain(consumer)
        assert "is held: it is encrypted" in consumer.statistics().waiting_for


async def test_raise_raises_once_after_the_entries_before(sim, tap, open_consumer):
    store_around_a_bad_entry(sim, "checksum")
    async with open_consumer(on_corrupt="raise") as consumer:
        seen = await drain(consumer)
        tap.cut()
        seen += await drain(consumer)
    (error,) = [item for item in seen if isinstance(item, dagwatch.CorruptError)]
    assert seen.index(b"before") < seen.index(error)
    assert (error.segment_id, error.reason) == (0, "its checksum does not match")


async def test_a_checkpoint_stays_before_a_held_entry_and_the_end_says_so(sim, client):
    sim.create("two", 2)
    store_around_a_bad_entry(sim, "count_low")
    async with client.open_checkpoint_consumer("two", stop_at_end=True) as consumer:
        seen = []
        with pytest.raises(dagwatch.CorruptError, match="segment 0"):  # noqa: PT012
            async for message in consumer:
                seen.append(message.value)
    assert sorted(seen) == [b"before", b"other"]
    start = stored(consumer.checkpoint())
    rest, _ = await read_to_end(client, "two", start=start, on_corrupt="skip")
    assert rest == [b"after", b"child"]


async def test_a_held_segment_that_is_pruned_frees_its_children(sim, client, events):
    sim.create("two", 2)
    store_around_a_bad_entry(sim, "payload")
    async with client.open_checkpoint_consumer("two") as consumer:
        await drain(consumer)
        sim.prune("two", 0)
        assert await drain(consumer) == [b"child"]
    assert [gap.certain for gap in events.of(dagwatch.Gap)] == [True]


async def test_a_claimed_gibibyte_costs_nothing(sim, open_consumer):
    store_around_a_bad_entry(sim, "size")
    async with open_consumer() as consumer:
        tracemalloc.start()
        try:
            await drain(consumer, 1)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert consumer.statistics().corrupt_entries == 1
    assert peak < 2**22


async def test_a_bug_of_ours_is_no_corruption_and_skips_nothing(
    client, open_consumer, monkeypatch, events
):
    def bug(*_):
        raise ValueError("a bug")

    async with client.open_producer("two", compression="zlib") as producer:
        await producer.send(bytes(10_000))
    async with open_consumer(on_corrupt="skip") as consumer:
        with monkeypatch.context() as patch:
            patch.setattr(compression, "_inflate", bug)
            with pytest.raises(ValueError, match="a bug"):
                await consumer.receive()
        assert await drain(consumer) == [bytes(10_000)]
    assert not events.of(dagwatch.Corrupt)


async def test_a_segment_whose_storage_fails_is_retried_alone(sim, open_consumer):
    for segment_id in (0, 1):
        sim.append("two", segment_id, [b"%d" % segment_id])
    with sim.storage_failure("two", 0):
        opening = open_consumer()
        consumer = await opening.__aenter__()
        assert await drain(consumer) == [b"1"]
        statistics = consumer.statistics()
        assert statistics.storage_errors > 2
        assert "segment 0" in statistics.waiting_for
    assert await drain(consumer, 60) == [b"0"]
    await opening.__aexit__(None, None, None)


async def test_reads_are_counted_by_size_and_idle_time_adds_none(sim, open_consumer):
    for size in (10, 10, 3000):
        sim.append("two", 0, [bytes(size)])
    async with open_consumer() as consumer:
        await until(lambda: consumer.statistics().bytes_read > 3000)
        assert len(values(await consumer.receive_batch())) == 3
        await trio.sleep(100)
        assert consumer.statistics().read_sizes == {64: 2, 4096: 1}
