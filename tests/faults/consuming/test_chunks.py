"""Chunked messages under a queue or a stream, through faults and bad input."""

import gc
import random
from functools import partial

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import Compression, ServerError
from dagwatch._protocol.encryption import Encryptor
from dagwatch.schemas import String
from tests.support.chunks import altered, cut, store, whole
from tests.support.keys import key_pair
from tests.support.raw_consuming import first_segment, open_line
from tests.support.waiting import take, until, values

KIB, MIB = 2**10, 2**20
A, B = random.Random(1).randbytes(3000), random.Random(2).randbytes(3000)
SEGMENT = first_segment("orders")


@pytest.fixture
def put(url):
    """Stores entries, each time on a new connection, since an idle one answers no pings."""

    async def put(*entries, segment=SEGMENT):
        async with open_line(url) as line:
            return await store(line, segment, *entries)

    return put


@pytest.fixture(params=["queue", "stream"])
def kind(request):
    return request.param


@pytest.fixture
def open_consumer(client, kind):
    opener = getattr(client, f"open_{kind}_consumer")
    return lambda **options: opener("orders", "work", **options)


async def drain(consumer, seconds=10):
    seen = []
    with trio.move_on_after(seconds):
        async for message in consumer:
            seen.append(message.value)
            consumer.ack(message)
    return seen


def acked(tap):
    """The entries that the subscription's consumers have acknowledged."""
    ours = {each.consumer_id for each in tap.requests(schema.Subscribe) if each.durable}
    acks = [each for each in tap.requests(schema.Ack) if each.consumer_id in ours]
    return {(n.ledgerId, n.entryId) for each in acks for n in each.message_id}


@pytest.mark.parametrize("wire", ["ws", "pulsar"])
async def test_a_message_outlasts_a_cut_between_its_chunks_and_one_before_its_ack(
    sim, tap, put, open_consumer
):
    keys = key_pair("p256")
    chunks = cut(A, 3, encryptor=Encryptor({"k": keys.public}))
    async with open_consumer(decrypt={"k": keys.private}) as consumer:
        ids = await put(*chunks[:2])
        assert await drain(consumer, 1) == []
        assert consumer.statistics().buffered_bytes > 2000
        tap.cut()
        ids += await put(chunks[2])
        [message] = await take(consumer, 1, ack=False)
        with tap.outage():
            consumer.ack(message)
        assert (message.value, await drain(consumer)) == (A, [])
        assert (acked(tap), sim.backlog("orders", "work")) == (set(ids), 0)
        assert consumer.statistics().buffered_bytes == consumer.statistics().unacked == 0


async def test_the_child_of_a_segment_that_was_sealed_in_mid_message_is_read_at_once(
    sim, client, put
):
    async with client.open_stream_consumer("orders", "work") as consumer:
        await put(*cut(A, 3)[:2])
        assert await drain(consumer, 30) == []
        expected = "segment 0 has 2 of the 3 chunks of a message, and waits for the rest"
        assert consumer.statistics().waiting_for == expected
        sim.split("orders", 0)
        sim.append("orders", 1, [b"child"])
        assert await drain(consumer, 2) == [b"child"]


async def test_a_migration_in_mid_message_holds_a_stream_back_for_seconds_only(sim, client, put):
    sim.create_classic("legacy")
    await put(*cut(A, 3)[:2], segment="persistent://public/default/legacy")
    async with client.open_stream_consumer("legacy", "work") as consumer:
        assert await drain(consumer, 20) == []
        sim.migrate("legacy")
        sim.append("legacy", 1, [b"child"])
        assert await drain(consumer, 8) == [b"child"]


async def test_a_dead_producers_chunks_are_acknowledged_after_two_minutes_and_its_return_is_a_gap(
    sim, tap, put, open_consumer, events
):
    chunks = cut(A, 3)
    async with open_consumer() as consumer:
        ids = await put(*chunks[:2], whole(b"x"))
        assert await drain(consumer, 115) == [b"x"]
        assert acked(tap) == {ids[2]}
        await drain(consumer, 20)
        assert acked(tap) == set(ids)
        await put(chunks[2])
        assert await drain(consumer) == []
        assert [gap.certain for gap in events.of(dagwatch.Gap)] == [True]
        assert sim.backlog("orders", "work") == 0


@pytest.mark.parametrize("is_sealed", [False, True])
async def test_a_head_is_never_acknowledged_while_its_rest_is_stored_and_withheld(
    sim, tap, put, open_consumer, is_sealed
):
    ids = await put(*cut(A, 3))
    if is_sealed:
        sim.split("orders", 0)

    def withhold_the_last(line, frame):
        command = frame.command
        ours = {each.consumer_id for each in tap.requests(schema.Subscribe) if each.durable}
        if command.message_id.entryId != ids[2][1] or command.consumer_id not in ours:
            line.to_client(frame)

    async with open_consumer() as consumer:
        with tap.on_reply(schema.Message, withhold_the_last):
            tap.cut()
            assert await drain(consumer, 300) == []
        assert acked(tap) == set()
        tap.cut()
        assert await drain(consumer) == [A]


async def test_a_head_outlasts_an_open_transaction_that_holds_back_its_rest(
    sim, put, open_consumer
):
    head, *rest = cut(A, 3)
    await put(head)
    sim.append("orders", 0, [b"x"], transaction="open")
    await put(*rest)
    async with open_consumer() as consumer:
        assert await drain(consumer, 150) == []
        sim.end_transactions("orders", commit=False)
        assert await drain(consumer, 20) == [A]


async def test_without_a_reader_stranded_chunks_go_once_they_are_the_whole_backlog(
    sim, tap, put, open_consumer
):
    def refuse_readers(line, frame):
        if frame.command.durable:
            line.to_broker(frame)
        else:
            code, request_id = ServerError.AuthorizationError, frame.command.request_id
            line.to_client(schema.Error(request_id=request_id, error=code, message="no"))

    async with open_consumer() as consumer:
        with tap.on_request(schema.Subscribe, refuse_readers):
            await put(*cut(A, 3)[:2], whole(b"x"))
            sim.split("orders", 0)
            [kept] = await take(consumer, 1, ack=False)
            await drain(consumer, 40)
            assert acked(tap) == set()
            consumer.ack(kept)
            await drain(consumer, 30)
            assert sim.backlog("orders", "work") == 0


async def test_stranded_chunks_are_found_out_where_only_shared_readers_are_allowed(
    sim, tap, consumer, put
):
    sim.set_policies("public/default", subscription_types_enabled=["Shared"])
    *head, _ = await put(*cut(A, 3)[:2], whole(b"x"))
    await take(consumer, 1, ack=False)
    sim.split("orders", 0)
    await drain(consumer, 3)
    assert acked(tap) == set(head)


async def test_a_tail_waits_for_a_head_that_another_consumer_has(url, tap, client, put):
    ids = await put(*cut(A, 3))
    async with open_line(url) as line:
        other = await line.subscribe(SEGMENT, 3)
        await other.entries(3)
        async with client.open_queue_consumer("orders", "work") as consumer:
            await other.nack(*ids[1:])
            for _ in range(15):
                assert (await drain(consumer), acked(tap)) == ([], set())
                await line.catch_up()
            await other.close()
            assert await drain(consumer, 20) == [A]


async def test_chunks_of_two_attempts_are_not_taken_for_a_message_that_lacks_one(
    sim, url, client, put, events
):
    chunks = cut(A, 3)
    ids = await put(chunks[0], *chunks)
    async with open_line(url) as line:
        other = await line.subscribe(SEGMENT, 4)
        await other.entries(4)
        async with client.open_queue_consumer("orders", "work", on_corrupt="skip") as consumer:
            await other.nack(ids[0], ids[3])
            assert await drain(consumer, 5) == []
            await other.close()
            assert await drain(consumer, 20) == [A]
    assert (events.of(dagwatch.Corrupt), sim.backlog("orders", "work")) == ([], 0)


@pytest.mark.parametrize("workers", [2, 3, 5])
async def test_chunks_that_are_scattered_over_a_queues_workers_come_together(
    sim, url, client, put, workers
):
    async def work(task_status):
        async with client.open_queue_consumer("orders", "work") as consumer:
            task_status.started()
            seen.extend(await drain(consumer, 40))

    ids, seen = await put(*cut(A, 12)), []
    async with trio.open_nursery() as nursery, open_line(url) as line:
        other = await line.subscribe(SEGMENT, len(ids))
        await other.entries(len(ids))
        for _ in range(workers):
            await nursery.start(work)
        await other.nack(*ids[1:-1])
        await trio.sleep(7)
        await other.close()
    assert (seen, sim.backlog("orders", "work")) == ([A], 0)


async def test_a_message_whose_beginning_another_member_has_acknowledged_is_a_gap(
    sim, client, put, events
):
    sim.create_classic("classic")
    topic = "persistent://public/default/classic"
    # This is what is left when a Java member gives up the chunks of a key that has moved.
    await put(*cut(A, 3, key="k")[1:], whole(b"next", "k"), segment=topic)
    async with client.open_stream_consumer(topic, "work", classic_mode="key_shared") as consumer:
        assert await drain(consumer) == [b"next"]
    assert [gap.certain for gap in events.of(dagwatch.Gap)] == [False]
    assert sim.backlog("classic", "work") == 0


async def test_a_tail_goes_at_a_seal_although_an_earlier_message_has_no_ack(
    sim, tap, consumer, put
):
    _, *tail = await put(whole(b"x"), *cut(A, 3)[1:])
    await take(consumer, 1, ack=False)
    await drain(consumer, 30)
    assert acked(tap) == set()
    sim.split("orders", 0)
    await drain(consumer, 3)
    assert acked(tap) == set(tail)


async def test_a_tail_whose_head_was_trimmed_is_passed(sim, put, open_consumer):
    head, *tail = cut(A, 3)
    await put(head)
    sim.rollover("orders", 0)
    await put(*tail, whole(b"x"))
    sim.trim("orders", 0, keep=1)
    async with open_consumer() as consumer:
        assert await drain(consumer, 5) == [b"x"]
        assert sim.backlog("orders", "work") == 0


async def test_a_message_that_is_given_back_is_not_overtaken_by_what_was_on_its_way(
    sim, tap, client, put
):
    sim.create_classic("classic")
    topic, chunks = "persistent://public/default/classic", cut(A, 3, key="k")
    async with client.open_stream_consumer(topic, "work", classic_mode="key_shared") as consumer:
        await put(*chunks[:2], segment=topic)
        held = []
        with tap.on_request(schema.Redeliver, lambda *request: held.append(request)):
            while not held:
                await drain(consumer, 0.05)
            await put(chunks[2], whole(b"next", "k"), segment=topic)
            seen = await drain(consumer, 0.1)
        for through, request in held:
            through.to_broker(request)
        assert seen + await drain(consumer) == [A, b"next"]


async def test_a_slow_link_gets_a_message_through_and_is_not_asked_for_it_twice(
    sim, tap, client, put
):
    value = bytes(400 * KIB)
    await put(*cut(value, 4))
    async with client.open_queue_consumer("orders", "work") as consumer:
        with sim.bandwidth(down=20 * KIB):
            tap.cut()
            assert await drain(consumer, 30) == [value]
    assert tap.requests(schema.Redeliver) == []


BAD = {
    "disagree": lambda c: [c[0], altered(c[1], total_chunk_msg_size=3001), c[2]],
    "number 7 of 3": lambda c: [c[0], altered(c[1], chunk_id=7), c[2]],
    "only 2 of the 3 chunks": lambda c: [c[0], c[2]],
    "max_message_bytes (4,000)": lambda _: cut(A + B, 3),
}


@pytest.mark.parametrize("on_corrupt", ["hold", "skip"])
@pytest.mark.parametrize("reason", BAD)
async def test_a_bad_message_is_reported_once_and_harms_no_other(
    sim, tap, put, open_consumer, kind, events, reason, on_corrupt
):
    first, last = cut(B, 2)
    await put(first, last)
    bad = await put(*BAD[reason](cut(A, 3)))
    await put(whole(b"after"))
    sim.violations.clear()
    is_skipped = on_corrupt == "skip" and "max_message_bytes" not in reason
    async with open_consumer(on_corrupt=on_corrupt, max_message_bytes=4000) as consumer:
        seen = await drain(consumer, 200)
        statistics = consumer.statistics()
    assert seen == ([B, b"after"] if is_skipped or kind == "queue" else [B])
    [event] = events.of(dagwatch.Corrupt)
    assert reason in event.reason
    assert acked(tap) & set(bad) == (set(bad) if is_skipped else set())
    assert is_skipped or reason in statistics.waiting_for
    assert statistics.buffered_bytes == 0


async def test_a_huge_value_that_compresses_into_one_entry_needs_max_message_bytes_too(
    sim, client, put, events
):
    value = bytes(64 * MIB + 1)
    await put(*cut(value, 1, compression=Compression.LZ4))
    sim.violations.clear()
    async with client.open_queue_consumer("orders", "work", on_corrupt="skip") as consumer:
        assert await drain(consumer) == []
        assert "max_message_bytes" in events.of(dagwatch.Corrupt)[0].reason
    async with client.open_queue_consumer("orders", "work", max_message_bytes=65 * MIB) as consumer:
        assert await drain(consumer) == [value]


async def test_more_interleaved_messages_than_fit_all_come_and_in_order(put, open_consumer, kind):
    sent = [bytes([number]) * 6 * MIB for number in range(4)]
    messages = [cut(value, 6) for value in sent]
    await put(*(each[n] for n in range(6) for each in messages), whole(b"z"))
    async with open_consumer(max_message_bytes=6 * MIB) as consumer:
        seen = []
        while len(seen) < 5:
            batch = await consumer.receive_batch(10, max_wait=3)
            seen += values(batch)
            consumer.ack_all(batch)
        assert await drain(consumer) == []
    assert (seen if kind == "stream" else sorted(seen)) == [*sent, b"z"]


async def test_a_standby_that_had_no_room_for_a_message_reads_on_once_it_is_active_again(
    sim, client, put
):
    sim.create_classic("classic")
    topic = "persistent://public/default/classic"
    sent = [bytes([number]) * 6 * MIB for number in range(4)]
    messages = [cut(value, 6) for value in sent]
    options = {"classic_mode": "failover", "max_message_bytes": 6 * MIB}
    async with client.open_stream_consumer(topic, "work", name="b", **options) as consumer:
        await trio.sleep(2)
        await put(*(each[n] for n in range(6) for each in messages), segment=topic)
        async with client.open_stream_consumer(topic, "work", name="a", **options):
            await trio.sleep(0.8)
            seen = await drain(consumer, 0.1)
            await trio.sleep(2)
        assert seen
        assert [each[:1] for each in seen + await drain(consumer)] == [each[:1] for each in sent]


@pytest.mark.parametrize("keeps_one", [False, True])
async def test_large_chunks_that_overflow_the_budget_come_once(
    sim, tap, put, open_consumer, kind, keeps_one
):
    sent = [bytes([number]) * 300 * KIB for number in range(12)]
    async with open_consumer(max_buffer_bytes=256 * KIB) as consumer:
        half = cut(A, 2)
        await put(half[0], *cut(B, 2))
        [kept] = await take(consumer, 1, ack=not keeps_one)
        await put(*(chunk for value in sent for chunk in cut(value, 3)), half[1])
        await trio.sleep(1)
        assert sorted(await drain(consumer, 60)) == sorted([*sent, A])
        assert len(tap.replies(schema.Message)) > 40
        # A new attachment would have made it start the incomplete message again.
        assert kind == "stream" or len(tap.requests(schema.Subscribe)) == 1
        consumer.ack(kept)
        await consumer.commit()
        assert sim.backlog("orders", "work") == 0


async def test_a_member_that_may_not_share_its_segment_gets_back_what_overflowed(
    sim, tap, client, put
):
    sim.set_policies("public/default", subscription_types_enabled=["Exclusive"])
    sent = [bytes([number]) * 300 * KIB for number in range(6)]
    opener = partial(client.open_stream_consumer, "orders", "work", max_buffer_bytes=256 * KIB)
    async with opener() as first, opener() as second:
        await trio.sleep(10)
        await put(whole(b"small"))
        await trio.sleep(1)
        [(reader, kept)] = [(c, m) for c in (first, second) if (m := c.receive_nowait())]
        await put(*(chunk for value in sent for chunk in cut(value, 3)))
        await trio.sleep(1)
        assert [value[:1] for value in await drain(reader)] == [value[:1] for value in sent]
        reader.ack(kept)
        await reader.commit()
    assert (sim.backlog("orders", "work"), tap.requests(schema.Redeliver)) == (0, [])


async def test_an_overflow_while_a_message_waits_for_its_schema_is_not_taken_for_a_seek(
    sim, client, put
):
    async with client.open_producer("orders", schema=String()):
        version = bytes(8)
    sent = ["chunked", *(letter * 200 * KIB for letter in "abc")]
    options = {"schema": String(), "max_buffer_bytes": 256 * KIB}
    async with client.open_stream_consumer("orders", "work", **options) as consumer:
        await put(whole(b"small"))
        [kept] = await take(consumer, 1, ack=False)
        with sim.delay("schemas"):
            await put(*cut(b"chunked", 2, schema_version=version))
            assert await drain(consumer, 1) == []
            await put(*(whole(value.encode()) for value in sent[1:]))
            await trio.sleep(1)
        assert [value[:9] for value in await drain(consumer)] == [value[:9] for value in sent]
        consumer.ack(kept)
        await consumer.commit()
    assert sim.backlog("orders", "work") == 0


async def test_a_queue_without_room_keeps_the_rest_of_a_message_that_it_has_begun(tap, client, put):
    value = bytes(600 * KIB)
    async with client.open_queue_consumer("orders", "work", max_buffer_bytes=256 * KIB) as consumer:
        await put(whole(b"small"))
        await take(consumer, 1, ack=False)
        await put(*cut(value, 6))
        await trio.sleep(1)
        assert await drain(consumer) == [value]
    assert len(tap.replies(schema.Message)) == 7


async def test_an_unload_in_mid_message_is_not_taken_for_a_seek(sim, client, put):
    chunks = cut(A, 2)
    async with client.open_stream_consumer("orders", "work") as consumer:
        await put(chunks[0], *cut(B, 2))
        [message] = await take(consumer, 1, ack=False)
        sim.unload("orders")
        await trio.sleep(0.01)
        consumer.ack(message)
        await consumer.commit()
        await put(chunks[1])
        assert await drain(consumer) == [A]


async def test_a_seek_brings_whole_messages_again(sim, put, open_consumer):
    await put(*cut(A, 3), *cut(B, 3))
    async with open_consumer() as consumer:
        assert await drain(consumer) == [A, B]
        sim.seek("orders", "work", "earliest")
        assert await drain(consumer) == [A, B]


async def test_an_eviction_gives_all_chunks_to_another_consumer(sim, client, put, events):
    await put(*cut(A, 3), *cut(B, 3))
    async with client.open_queue_consumer("orders", "work", max_poll_interval=5) as stuck:
        await stuck.receive()
        async with client.open_queue_consumer("orders", "work") as other:
            await events.wait_for(dagwatch.Evicted)
            assert sorted(await drain(other)) == sorted([A, B])
    assert sim.backlog("orders", "work") == 0


async def test_process_retries_a_chunked_message_and_sends_it_whole_to_the_dead_letters(
    sim, put, open_consumer
):
    attempts = []

    def handle(message):
        attempts.append(message.value)
        assert message.value == B

    await put(*cut(A, 3, key="k"), *cut(B, 3, key="k"))
    options = {"dead_letter": dagwatch.DeadLetter("dead"), "max_buffer_bytes": KIB}
    async with open_consumer(**options) as consumer, trio.open_nursery() as nursery:
        nursery.start_soon(lambda: consumer.process(handle, attempts=2))
        await until(lambda: len(attempts) == 3 and not sim.backlog("orders", "work"))
        consumer.stop()
    assert sorted(attempts) == sorted([A, A, B])
    assert values(sim.messages("dead")) == [A]


async def test_nothing_is_kept_of_chunked_messages_that_are_acknowledged(put, open_consumer):
    def census():
        gc.collect()
        modules = (type(each).__module__ for each in gc.get_objects())
        return sum(str(module).startswith("dagwatch._consume") for module in modules)

    await put(*(chunk for _ in range(60) for chunk in cut(A, 2)))
    async with open_consumer() as consumer:
        before = census()
        assert len(await drain(consumer)) == 60
        assert census() < before + 30
