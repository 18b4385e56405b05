"""A value over the broker's limit is stored whole and once, whatever interrupts its chunks."""

import threading
import tracemalloc
from datetime import UTC, datetime
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._consume.assembly import MAX_CHUNKS
from dagwatch._produce import chunks, packing
from dagwatch._protocol import schema
from dagwatch._protocol.codes import Compression, ServerError
from tests.support.entries import watching_entries
from tests.support.keys import key_pair
from tests.support.poison import make_dead_letters, noise
from tests.support.replay import SEED
from tests.support.traffic import stored_values
from tests.support.waiting import take, until, values

LIMIT = 10_000
LARGE = noise(35_000)
ALL = [0, 1, 2, 3]  # its chunks
WITH_AND_WITHOUT = pytest.mark.parametrize("deduplication", [True, False])


@pytest.fixture
def deduplication():
    return True


@pytest.fixture
async def sim(deduplication):
    options = {"seed": SEED, "deduplication": deduplication, "max_message_size": LIMIT}
    async with broker_sim.open_simulator(in_memory=True, **options) as sim:
        sim.create("orders")
        yield sim


@pytest.fixture
async def producer(client):
    async with client.open_producer("orders", chunking=True, send_timeout=None) as producer:
        yield producer


@pytest.fixture
def written(tap):
    with watching_entries(tap) as written:
        yield written


async def interrupt(tap, producer, written, where):
    """Queue a large message between two small ones, and lose what `where` names."""

    def lose_receipts(line, frame):
        chunk = next(each for each in written if each.sequence_id == frame.command.sequence_id)
        if chunk.chunk_id < {"middle receipts": 1, "last receipt": 3}.get(where, 4):
            line.to_client(frame)

    await producer.send(b"before", key="k")
    written.lose = lambda chunk: chunk.chunk_id >= {"middle": 2, "last": 3}.get(where, 4)
    with tap.on_reply(schema.SendReceipt, lose_receipts):
        receipt = await producer.enqueue(LARGE, key="k")
        await producer.enqueue(b"after", key="k")
        await trio.sleep(0.1)
    written.lose = lambda _: False
    return receipt


async def test_chunks_are_alike_and_in_order_among_the_messages_of_their_key(
    producer, consumer, written
):
    moment = datetime(2024, 2, 29, tzinfo=UTC)
    options = {"properties": {"a": "b"}, "event_time": moment, "deliver_at": moment}
    await producer.enqueue(b"before", key=b"\xff")
    receipt = await producer.enqueue(LARGE, key=b"\xff", **options)
    await producer.enqueue_many([b"after", LARGE[1:], b"last"], keys=[b"\xff"] * 3)
    received = await take(consumer, 5)
    assert values(received) == [b"before", LARGE, b"after", LARGE[1:], b"last"]
    large = received[1]
    assert (large.key_bytes, large.properties, large.event_time) == (b"\xff", {"a": "b"}, moment)
    assert (await receipt.wait()).to_java() == large.id.to_java()

    assert written.attempts() == [ALL, ALL]
    assert [each.sequence_id - written[0].sequence_id for each in written] == list(range(11))
    assert len({(each.entry_hash_min, each.entry_hash_max) for each in written}) == 1
    assert {each.deliver_at_time for each in written[1:5]} == {moment.timestamp() * 1000}
    assert max(len(frame.entry) for frame in written.frames) <= LIMIT
    statistics = producer.statistics()
    assert (statistics.sent, statistics.pending_bytes) == (5, 0)


async def test_a_value_of_any_size_near_a_border_passes(sim, producer, written):
    sizes = [*range(7900, 10_000, 97), *range(19_300, 19_500, 7)]
    await producer.enqueue_many(map(noise, sizes))
    await producer.flush()
    assert stored_values(sim) == list(map(noise, sizes))
    assert max(len(frame.entry) for frame in written.frames) <= LIMIT


@pytest.mark.parametrize("compression", ["lz4", "zstd", "snappy", "zlib"])
async def test_a_value_is_compressed_whole_and_cut_only_if_it_is_still_too_large(
    client, consumer, written, compression
):
    sent = [bytes(100_000), LARGE + bytes(15_000), LARGE]
    async with client.open_producer("orders", chunking=True, compression=compression) as producer:
        await producer.enqueue_many(sent)
    assert values(await take(consumer, 3)) == sent
    assert (written[0].HasField("uuid"), written.attempts()) == (False, [ALL, ALL])
    assert (written[1].uncompressed_size, written[-1].compression) == (50_000, Compression.NONE)


async def test_a_value_that_would_expand_too_far_for_one_entry_is_two_chunks(
    client, consumer, written, monkeypatch
):
    monkeypatch.setattr(chunks, "MAX_EXPANDED_BYTES", 99_999)
    async with client.open_producer("orders", chunking=True, compression="zstd") as producer:
        await producer.send(bytes(100_000))
    assert (values(await take(consumer, 1)), written.attempts()) == ([bytes(100_000)], [[0, 1]])


async def test_a_message_that_cannot_be_sent_is_refused_at_the_call_with_the_remedy(client):
    async with (
        client.open_producer("orders") as plain,
        client.open_producer("orders", chunking=True, max_buffer_bytes=30_000) as chunking,
    ):
        with pytest.raises(ValueError, match=r"the broker allows; .*chunking=True"):
            await plain.send(LARGE)
        with pytest.raises(ValueError, match=r"at index 1: .*that max_buffer_bytes allows"):
            await chunking.enqueue_many([b"fits", LARGE])
        with pytest.raises(ValueError, match="each chunk repeats the key and properties"):
            await chunking.send(LARGE[:LIMIT], properties={"a": "b" * (LIMIT // 2)})


@pytest.mark.parametrize(
    ("deduplication", "where", "attempts", "copies", "possible_duplicates"),
    [
        (True, "middle", [[0, 1, 2, 2, 3]], 1, 0),
        (True, "middle receipts", [[0, 1, 2, 1, 2, 3]], 1, 0),
        (True, "last", [[*ALL, 3]], 1, 0),
        (True, "last receipt", [[*ALL, 3]], 1, 0),
        (False, "middle", [[0, 1, 2], ALL], 1, 0),
        (False, "middle receipts", [[0, 1, 2], ALL], 1, 0),
        (False, "last", [ALL, ALL], 1, 1),
        (False, "last receipt", [ALL, ALL], 2, 1),
    ],
)
async def test_after_a_cut_no_chunk_is_stored_twice_under_one_uuid(
    sim, tap, producer, consumer, written, where, attempts, copies, possible_duplicates
):
    await interrupt(tap, producer, written, where)
    tap.cut()
    await producer.flush()
    expected = [b"before", *[LARGE] * copies, b"after"]
    assert (written.attempts(), stored_values(sim)) == (attempts, expected)
    assert producer.statistics().possible_duplicates == possible_duplicates
    assert set(values(await take(consumer, len(expected)))) == set(expected)


@pytest.mark.parametrize(
    ("where", "attempts"),
    [("middle", [[0, 1, 2], ALL]), ("last", [ALL, ALL]), ("last receipt", [[*ALL, 3]])],
)
async def test_after_a_long_outage_a_message_begins_again_unless_it_is_stored(
    sim, tap, producer, written, where, attempts
):
    await interrupt(tap, producer, written, where)
    with tap.outage():
        await trio.sleep(25)
    await producer.flush()
    assert (written.attempts(), stored_values(sim)) == (attempts, [b"before", LARGE, b"after"])
    assert producer.statistics().possible_duplicates == 0


async def test_after_a_long_pause_on_one_connection_a_message_begins_again(sim, tap, written):
    async with (
        dagwatch.open_client(tap.url, request_timeout=600) as client,
        client.open_producer("orders", chunking=True, send_timeout=None) as producer,
    ):
        with tap.holding(schema.SendReceipt):
            await producer.enqueue(LARGE)
            await trio.sleep(90)
    assert (written.attempts(), stored_values(sim)) == ([[0, 1, 2], list(range(8))], [LARGE])


@WITH_AND_WITHOUT
@pytest.mark.parametrize(
    ("where", "attempts"),
    [("middle", [[0, 1, 2], ALL]), ("last", [ALL, ALL]), ("last receipt", [ALL])],
)
async def test_at_a_seal_a_message_goes_whole_to_the_child_unless_its_last_chunk_is_stored(
    sim, tap, client, producer, written, where, attempts
):
    receipt = await interrupt(tap, producer, written, where)
    with tap.outage():
        sim.split("orders", 0)
    await producer.flush()
    assert (written.attempts(), producer.statistics().possible_duplicates) == (attempts, 0)
    async with client.open_checkpoint_consumer("orders", stop_at_end=True) as reader:
        received = [message async for message in reader]
    assert values(received) == [b"before", LARGE, b"after"]
    assert await receipt.wait() == received[1].id


async def test_a_message_waits_for_the_entries_before_it_which_may_need_a_resend(
    sim, tap, producer, written
):
    written.lose = lambda _: True
    await producer.enqueue_many([b"before", LARGE], keys=["k", "k"])
    await trio.sleep(2)
    written.lose = lambda _: False
    tap.cut()
    await producer.flush()
    assert (written.attempts(), stored_values(sim)) == ([ALL], [b"before", LARGE])


async def test_a_keyless_message_is_found_in_a_classic_topic_that_was_migrated(
    sim, tap, client, written
):
    def lose_the_last(line, frame):
        if len(written) < len(ALL):
            line.to_client(frame)

    sim.create_classic("old")
    async with client.open_producer("old", chunking=True) as producer:
        with tap.on_reply(schema.SendReceipt, lose_the_last):
            await producer.enqueue(LARGE)
            await trio.sleep(0.1)
        with tap.outage():
            sim.migrate("old")
    assert (written.attempts(), values(sim.messages("old"))) == ([ALL], [LARGE])


async def test_a_topic_that_is_created_again_gets_all_of_a_message(sim, tap, producer, written):
    await interrupt(tap, producer, written, "middle")
    with tap.outage():
        sim.delete("orders")
        sim.create("orders")
    await producer.flush()
    assert stored_values(sim) == [LARGE, b"after"]


@pytest.mark.parametrize(("lost", "maybe_stored"), [(1, False), (3, True)])
async def test_a_timeout_is_in_doubt_only_once_the_last_chunk_is_written(
    sim, client, written, lost, maybe_stored
):
    async with client.open_producer("orders", chunking=True, send_timeout=5) as producer:
        written.lose = lambda chunk: chunk.chunk_id == lost
        why = "not confirmed" if maybe_stored else "could not be sent"
        with pytest.raises(dagwatch.SendError, match=why) as caught:
            await producer.send(LARGE, key="k")
        assert (caught.value.maybe_stored, caught.value.value) == (maybe_stored, LARGE)
        await producer.send(b"after", key="k")
        assert (stored_values(sim), producer.statistics().pending_bytes) == ([b"after"], 0)


async def test_a_refused_chunk_fails_its_message_and_no_other(sim, tap, producer):
    def refuse_the_second(line, frame):
        sends.append(command := frame.command)
        if len(sends) != 2:
            return line.to_broker(frame)
        ids = {"producer_id": command.producer_id, "sequence_id": command.sequence_id}
        return line.to_client(schema.SendError(error=ServerError.ChecksumError, message="x", **ids))

    sends = []
    with tap.on_request(schema.Send, refuse_the_second):
        await producer.enqueue_many([LARGE, LARGE[1:]], keys=["k", "k"])
        with pytest.raises(dagwatch.SendError, match=r"was not stored.*ChecksumError"):
            await producer.flush()
    assert stored_values(sim) == [LARGE[1:]]


async def test_under_a_size_policy_chunks_shrink_until_they_pass(sim, producer, written):
    sim.set_policies("orders", max_message_size=2000)
    sent = [b"0", noise(5000), b"1", LARGE, b"2"]
    await producer.enqueue_many(sent, keys=["k"] * 5)
    await producer.flush()
    assert stored_values(sim) == sent
    written.clear()
    await producer.send(LARGE)
    assert len(written.attempts()) == 1  # it has learned the size
    sim.set_policies("orders", max_message_size=None)
    await trio.sleep(61)
    await producer.send(LARGE)
    assert written.attempts()[1:] == [ALL]


async def test_under_a_policy_that_no_chunk_passes_the_message_fails(sim, producer):
    sim.set_policies("orders", max_message_size=300)
    await producer.enqueue_many([LARGE, b"after"], keys=["k", "k"])
    with pytest.raises(dagwatch.SendError, match=r"was not stored.*policy maxMessageSize"):
        await producer.flush()
    assert stored_values(sim) == [b"after"]


def test_no_message_has_more_chunks_than_a_consumer_takes():
    size = 2**31 - 1
    assert size / packing.least_chunk_bytes(size, 0) <= MAX_CHUNKS


async def test_keyless_chunks_of_a_classic_topic_reach_one_key_shared_consumer(
    sim, tap, client, written
):
    sim.create_classic("old")
    options = {"classic_mode": "key_shared"}
    async with (
        client.open_stream_consumer("old", "work", **options) as one,
        client.open_stream_consumer("old", "work", **options) as other,
        client.open_producer("old", chunking=True) as producer,
    ):
        await producer.enqueue_many([LARGE] * 8)
        await producer.flush()
        received = [*await one.receive_batch(max_wait=1), *await other.receive_batch(max_wait=1)]
    assert values(received) == [LARGE] * 8


async def test_a_large_value_is_compressed_off_the_loop_and_once_for_all_attempts(
    sim, tap, written, monkeypatch
):
    async def in_a_thread(work, _):
        worker = threading.Thread(target=lambda: results.append(work()))
        worker.start()
        worker.join()  # or the mock clock would jump meanwhile
        await trio.sleep(2)
        return results[-1]

    results = []
    monkeypatch.setattr(packing.worker_threads, "run", in_a_thread)
    value = LARGE + bytes(300_000)
    async with (
        dagwatch.open_client(tap.url) as client,
        client.open_producer("orders", chunking=True, compression="zlib") as producer,
    ):
        written.lose = lambda chunk: chunk.chunk_id == 2
        await producer.enqueue(value)
        await trio.sleep(1.5)
        assert "to be compressed" in producer.statistics().waiting_for
        await until(lambda: len(written) == 3)
        with tap.outage():
            written.lose = lambda _: False
            sim.split("orders", 0)
    assert (len(results), written.attempts(), stored_values(sim)) == (1, [[0, 1, 2], ALL], [value])


async def test_a_value_is_not_copied_and_its_receipt_does_not_keep_it(tap, producer):
    def confirm(line, frame):
        command = frame.command
        ids = {"producer_id": command.producer_id, "sequence_id": command.sequence_id}
        line.to_client(schema.SendReceipt(**ids))

    tracemalloc.start()
    try:
        with tap.on_request(schema.Send, confirm):
            receipt = await producer.enqueue(bytes(6_000_000))
            await receipt.wait()
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (now < 2_000_000, peak < 11_000_000) == (True, True), (now, peak)


async def test_a_dead_letter_is_compressed_without_great_effort_and_then_cut(
    sim, client, producer, written, monkeypatch
):
    def compress(*arguments, zstd_level):
        levels.append(zstd_level)
        return usual(*arguments, zstd_level=zstd_level)

    levels, usual, value = [], packing.compress, noise(15_000).hex().encode()
    monkeypatch.setattr(packing, "compress", compress)
    await producer.send(value, key=b"\xff", properties={"a": "b"})
    await make_dead_letters(client, "orders", dagwatch.DeadLetter("dead"))
    (letter,) = sim.messages("dead")
    assert (letter.value, letter.key, letter.properties["a"]) == (value, "/w==", "b")
    assert (written.attempts(), max(levels)) == ([ALL, [0, 1]], 9)


async def test_encrypted_chunks_fit_the_limit_and_are_found_at_a_seal(sim, tap, client, written):
    owners = {name: key_pair("rsa") for name in "abcdefgh"}  # over 2 KiB of wrapped keys
    encrypt = {name: pair.public for name, pair in owners.items()}
    sent = [noise(size) for size in range(5000, 8000, 500)]
    async with client.open_producer("orders", encrypt=encrypt) as producer:
        with pytest.raises(ValueError, match="chunking=True"):
            await producer.send(sent[-1])
    async with client.open_producer("orders", chunking=True, encrypt=encrypt) as producer:
        await producer.enqueue_many(sent, keys=["k"] * len(sent))
        await producer.flush()
        with tap.on_reply(schema.SendReceipt):
            receipt = await producer.enqueue(sent[-1], key="k")
            await trio.sleep(0.1)
        with tap.outage():
            sim.split("orders", 0)
        await producer.send(LARGE, key="k")
    assert (str(await receipt.wait())[:2], producer.statistics().possible_duplicates) == ("0:", 0)
    assert 0.95 * LIMIT < len(written.frames[-2].entry) <= LIMIT
    assert len({each.encryption_param for each in written}) == len(written)
    assert not any(LARGE[:32] in frame.entry for frame in written.frames)
    decrypt = {"h": owners["h"].private}
    async with client.open_checkpoint_consumer("orders", decrypt=decrypt) as reader:
        assert values(await take(reader, 8, ack=False)) == [*sent, sent[-1], LARGE]


@pytest.mark.parametrize("seed", range(3))
async def test_large_and_small_messages_are_stored_once_and_in_order_through_faults(
    sim, tap, client, producer, seed
):
    async def disturb():
        while True:
            await trio.sleep(rng.uniform(0, 0.5))
            segment = rng.choice(watch.layout.active).id
            fault = rng.choice(["cut", "cut", "unload", "split"])
            if fault == "cut":
                tap.cut()
            elif segment not in split:
                getattr(sim, fault)("orders", segment)
                split.update([segment] if fault == "split" else [])

    rng, split = Random(seed), set()
    sent = [(f"k{n % 3}", b"%4d" % n + LARGE[: rng.choice([0, 35_000])]) for n in range(60)]
    async with client.open_watch("orders") as watch, trio.open_nursery() as nursery:
        nursery.start_soon(disturb)
        with sim.latency(0.01):
            for key, value in sent:
                await producer.enqueue(value, key=key)
            await producer.flush()
        nursery.cancel_scope.cancel()
    stored = [(message.key, message.value) for message in sim.messages("orders")]
    assert sorted(stored, key=lambda pair: pair[0]) == sorted(sent)
    assert producer.statistics().reconnects + len(split) > 1
