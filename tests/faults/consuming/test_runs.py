"""Small entries that come in one read are taken together, and nothing shows that but the speed."""

import pickle
import random
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace

import pytest
import trio

import broker_sim
import dagwatch
from broker_sim._model.entries import Content
from dagwatch._consume.acks import MAX_IDS_PER_COMMAND
from dagwatch._consume.segment_runs import SegmentRuns
from dagwatch._protocol import schema
from dagwatch._protocol.entries import pack_entry
from dagwatch._protocol.frames import Frame
from dagwatch._protocol.pulsar_codec import PulsarCodec
from dagwatch.schemas import Avro
from tests.faults.consuming.test_writer_schemas import ORDERS, NotedOrder, Order, send
from tests.support.raw_consuming import first_segment, open_line
from tests.support.raw_transactions import begin
from tests.support.transactional_acks import (
    abort,
    both_kinds,
    commit,
    entry_of,
    gets_nothing,
    open_consumer,
    receive,
)
from tests.support.waiting import take, until, values
from tests.units.test_runs import any_style, usual_parts

MOMENT = 0.001  # the mock clock passes it only once every task waits


@pytest.fixture
def in_runs(monkeypatch):
    """The messages that have been decoded as part of a run."""

    def decode_next(self):
        decoded = original(self)
        messages.extend(decoded.messages if decoded else [])
        return decoded

    messages, original = [], SegmentRuns.decode_next
    monkeypatch.setattr(SegmentRuns, "decode_next", decode_next)
    return messages


async def push(line, frames):
    line.to_client(b"".join(map(PulsarCodec().encode, frames)))
    await trio.sleep(MOMENT)


@contextmanager
def withheld(tap):
    frames = []
    with tap.on_reply(schema.Message, lambda _, frame: frames.append(frame)):
        yield frames


@asynccontextmanager
async def one_read(tap):
    """The entries that the broker sends within the block come together at its end."""
    with withheld(tap) as frames:
        yield frames
        await trio.sleep(MOMENT)
    await push(tap.data, frames)


@asynccontextmanager
async def open_started(sim, client, kind, topic="orders", **options):
    """A consumer that has had an entry, since the first of an attachment never starts a run."""
    async with open_consumer(client, kind, topic, **options) as consumer:
        sim.append(topic, 0, [b"first"], keys=["k"])
        await take(consumer, 1)
        await consumer.commit()
        await trio.sleep(MOMENT)
        yield consumer


def append_each(sim, count, *, first=0, size=0, topic="orders", **fields):
    sent = [(b"%d" % n).ljust(size) for n in range(first, first + count)]
    for value in sent:
        sim.append(topic, 0, [value], **fields)
    return sent


def store(sim, metadata, payload, topic="orders"):
    sim._log(topic, 0).append(Content.of(pack_entry(metadata, payload), metadata))


def fields_of(message):
    return {**message.as_dict(), "data": message.data, "key_bytes": message.key_bytes}


# Both ways give the same.


async def read_at_random(sim, client, tap, kind, seed):
    """All that the application and the broker see of some traffic, on a topic that it deletes."""
    rng, seen, earlier = random.Random(seed), [], len(tap.requests(schema.Ack))
    sim.create("random")
    async with open_started(sim, client, kind, "random") as consumer:
        for _ in range(3):
            style, count, version = any_style(rng), 0, rng.choice([b"", bytes(8)])
            async with one_read(tap):
                for _ in range(rng.randrange(3, 12)):
                    metadata, payload = usual_parts(rng, style)
                    metadata.schema_version = version
                    store(sim, metadata, payload, "random")
                    count += metadata.num_messages_in_batch
            messages = await receive(consumer, count)
            for message in messages:
                assert fields_of(pickle.loads(pickle.dumps(message))) == fields_of(message)
                seen.append(fields_of(message) | {"id": (message.id._entry, message.id._form)})
                seen.append(message._index)
            for message in rng.sample(messages, count // 2):
                consumer.ack(message)
            consumer.ack_all(rng.sample(messages, count // 3))
            await consumer.commit()
            seen += replace(consumer.statistics(), stalled_for=0), sim.backlog("random", "work")
    sim.delete("random")
    for ack in tap.requests(schema.Ack)[earlier:]:
        seen.append([(each.entryId, each.ack_set[:]) for each in ack.message_id])
    return seen


@both_kinds
async def test_messages_statistics_and_acks_are_the_same_with_runs_and_without(
    sim, client, tap, kind, in_runs, monkeypatch
):
    for seed in range(15):
        together = await read_at_random(sim, client, tap, kind, seed)
        assert len(in_runs) == sum(isinstance(each, dict) for each in together)
        in_runs.clear()
        with monkeypatch.context() as patch:
            patch.setattr(PulsarCodec, "feed_with_runs", without_runs)
            assert await read_at_random(sim, client, tap, kind, seed) == together
        assert not in_runs


async def test_entries_that_a_broker_has_numbered_are_taken_together_too(in_runs):
    async with broker_sim.open_simulator(in_memory=True, entry_index=True) as sim:
        sim.create("orders")
        async with (
            dagwatch.open_client(sim.pulsar_url) as client,
            open_started(sim, client, "stream") as consumer,
        ):
            sent = append_each(sim, 20)
            assert values(await take(consumer, 20)) == sent
    assert len(in_runs) > 10


def without_runs(codec, data, *, with_runs=False, feed=PulsarCodec.feed_with_runs):
    return feed(codec, data, with_runs=False)


# What is done with the messages of a run.


@both_kinds
async def test_a_transaction_takes_messages_of_a_run_and_an_abort_brings_them_again(
    sim, client, tap, kind, in_runs
):
    async with open_started(sim, client, kind) as consumer:
        async with one_read(tap):
            sent = append_each(sim, 5)
        await abort(client, consumer, await receive(consumer, 3))
        again = await receive(consumer, 5)
        assert sorted(values(again)) == values(in_runs) == sent
        await commit(client, consumer, again)
        assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 0


async def test_a_nack_brings_only_its_own_message_again(sim, client, tap, in_runs):
    async with open_started(sim, client, "queue") as consumer:
        async with one_read(tap):
            for number in range(3):
                sim.append("orders", 0, [b"%da" % number, b"%db" % number])
        messages = await receive(consumer, 6)
        assert len(in_runs) == 6
        consumer.nack(nacked := messages.pop(3))
        consumer.ack_all(messages)
        [again] = await take(consumer, 1)
        assert (again.id, again.value, again.redelivery_count) == (nacked.id, b"1b", 1)
        assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 0


@both_kinds
async def test_a_reconnect_withdraws_a_run_whether_it_is_decoded_or_not(sim, client, tap, kind):
    async with open_started(sim, client, kind) as consumer:
        sent = []
        for first in 0, 4:
            async with one_read(tap):
                sent += append_each(sim, 4, first=first)
        await take(consumer, 2)
        with tap.outage():
            await until(lambda: not consumer.statistics().connected)
            assert (consumer.statistics().buffered_bytes, consumer.statistics().unacked) == (0, 0)
        assert values(await take(consumer, 6)) == sent[2:]
        assert await gets_nothing(consumer)
    assert sim.backlog("orders", "work") == 0


async def test_a_full_command_of_acks_does_not_wait_for_the_interval(sim, client, tap):
    async with open_started(sim, client, "stream") as consumer:
        async with one_read(tap):
            append_each(sim, MAX_IDS_PER_COMMAND + 400)
        for count, backlog in (MAX_IDS_PER_COMMAND - 1, MAX_IDS_PER_COMMAND + 400), (1, 400):
            await take(consumer, count)
            await receive(consumer, 200)  # it looks at its acks whenever it decodes
            await trio.sleep(MOMENT)
            assert sim.backlog("orders", "work") == backlog


async def test_a_run_of_receipts_for_a_consumer_is_passed_over(sim, client, tap):
    async with open_started(sim, client, "queue") as consumer:
        receipt = schema.SendReceipt(
            producer_id=tap.requests(schema.Subscribe)[-1].consumer_id,
            sequence_id=0,
            message_id={"ledgerId": 1, "entryId": 1},
        )
        await push(tap.data, [Frame(receipt)] * 3)
        assert append_each(sim, 1) == values(await take(consumer, 1))


# Entries that need a look of their own.


@both_kinds
@pytest.mark.parametrize("damage", ["checksum", "payload", "count_low", "encrypted"])
async def test_a_corrupt_entry_is_reported_at_its_place(sim, client, tap, kind, damage):
    def spoil(frames):
        sim.corrupt("orders", 0, 3, kind=damage)
        frames[2] = frames[2]._replace(entry=sim._log("orders", 0).ledgers.entries[3].content.data)

    async with open_started(sim, client, kind, on_corrupt="raise") as consumer:
        async with one_read(tap) as frames:
            for number in range(5):
                sim.append("orders", 0, [b"%d" % number] * 2)
            await trio.sleep(MOMENT)
            spoil(frames)
        assert values(await take(consumer, 4)) == [b"0", b"0", b"1", b"1"]
        with pytest.raises(dagwatch.CorruptError):
            consumer.receive_nowait()
        if kind == "queue":
            assert values(await take(consumer, 4)) == [b"3", b"3", b"4", b"4"]
        assert await gets_nothing(consumer)


async def test_chunks_among_small_entries_are_joined(sim, client, tap):
    async with open_started(sim, client, "stream") as consumer:
        async with one_read(tap):
            before = append_each(sim, 2)
            for number in range(2):
                store(sim, chunk(number), b"ab")
        assert values(await take(consumer, 3)) == [*before, b"abab"]


def chunk(number):
    return schema.MessageMetadata(
        producer_name="p",
        sequence_id=0,
        publish_time=2,
        uuid="p-0",
        chunk_id=number,
        num_chunks_from_msg=2,
        total_chunk_msg_size=4,
    )


async def test_a_run_waits_for_its_schema_and_each_version_has_its_own(sim, client, tap, in_runs):
    sent = [Order("al", number) for number in range(3)]
    await send(client, ORDERS, *sent[:1])
    async with open_consumer(client, "stream", schema=ORDERS) as consumer:
        await take(consumer, 1)
        noted = [NotedOrder(a_note="hi", customer="al", amount=each.amount) for each in sent]
        async with one_read(tap):
            await send(client, Avro(NotedOrder), *noted)
        assert values(await take(consumer, 3)) == sent
        assert not in_runs
        async with one_read(tap):
            await send(client, ORDERS, *sent)
            await send(client, Avro(NotedOrder), *noted)
        messages = await take(consumer, 6)
        assert [each.schema_version for each in messages] == [0, 0, 0, 1, 1, 1]
        assert values(messages) == sent * 2
        async with one_read(tap):
            await send(client, Avro(NotedOrder), *noted)
        assert values(await take(consumer, 3)) == values(in_runs) == sent


# Copies.


@both_kinds
async def test_copies_after_a_reconnect_leave_out_what_is_acknowledged_by_their_turn(
    sim, client, tap, kind
):
    async with open_started(sim, client, kind) as consumer:
        sent = append_each(sim, 5)
        messages = await receive(consumer, 5)
        with withheld(tap) as copies:
            tap.cut()
            await until(lambda: len(copies) == 5)
        await push(tap.data, copies[:1])
        await push(tap.data, copies[1:])
        consumer.ack_all(messages[:4])
        await consumer.commit()
        assert values(await take(consumer, 1)) == sent[4:]
        assert await gets_nothing(consumer)


@pytest.mark.parametrize("reads", [1, 2])
async def test_copies_in_the_buffer_share_their_acks(sim, client, tap, reads):
    async with open_started(sim, client, "queue") as consumer:
        async with one_read(tap) as frames:
            append_each(sim, 3)
            await trio.sleep(MOMENT)
            frames *= 3 - reads
        if reads == 2:
            await push(tap.data, frames)
        messages = await receive(consumer, 6)
        assert consumer.statistics().unacked == 3
        consumer.ack_all(messages[:3])
        assert consumer.statistics().unacked == 0


async def test_a_copy_of_a_batch_that_came_in_part_brings_only_the_rest(sim, client, tap):
    async with open_started(sim, client, "queue") as consumer:
        with withheld(tap) as frames:
            for number in range(3):
                sim.append("orders", 0, [b"%da" % number, b"%db" % number])
            await trio.sleep(MOMENT)
        part = schema.Message(ack_set=[0b10])
        part.MergeFrom(frames[0].command)
        await push(tap.data, [Frame(part, frames[0].entry)])
        await push(tap.data, frames)
        assert values(await take(consumer, 1)) == [b"0b"]
        await consumer.commit()
        assert values(await take(consumer, 5)) == [b"0a", b"1a", b"1b", b"2a", b"2b"]


async def test_nacks_that_the_broker_has_not_counted_count_for_copies_too(sim, client, tap):
    async with open_started(sim, client, "queue") as consumer:
        sim.append("orders", 0, [b"0"])
        sim.append("orders", 0, [b"a", b"b"])
        append_each(sim, 2)
        messages = await receive(consumer, 5)
        consumer.nack(messages[1])
        messages[1:2] = await receive(consumer, 1)
        for message in messages:
            consumer.nack(message)
        with withheld(tap) as copies:
            tap.cut()
            await until(lambda: len(copies) == 4)
        await push(tap.data, copies[:1])
        await push(tap.data, copies[1:])
        counts = {each.value: each.redelivery_count for each in await take(consumer, 5)}
        assert counts[b"a"] > counts[b"b"]


async def test_an_ack_after_an_eviction_counts_for_the_copies(sim, client, tap):
    async with open_started(sim, client, "queue", max_poll_interval=5) as consumer:
        sent = append_each(sim, 5)
        messages = await receive(consumer, 4)
        with withheld(tap) as copies:
            await until(lambda: consumer.statistics().evictions)
            with trio.move_on_after(2):
                await consumer.receive()
        del copies[:-5]  # those went to the attachment that was closing
        for frame in copies:
            frame.command.redelivery_count = 0  # as once the broker has forgotten its counts
        await push(tap.data, copies[:1])
        await push(tap.data, copies[1:])
        consumer.ack_all(messages[:3])
        assert values(await take(consumer, 2)) == sent[3:]


async def test_what_a_crashed_broker_forgets_of_a_commit_is_not_handed_out_again(sim, client, tap):
    async with open_started(sim, client, "queue") as consumer:
        async with one_read(tap) as frames:
            append_each(sim, 3)
        await commit(client, consumer, await receive(consumer, 3))
        tap.cut()
        append_each(sim, 1)
        await take(consumer, 1)
        for frame in frames:
            frame.command.consumer_id = tap.requests(schema.Subscribe)[-1].consumer_id
        await push(tap.data, frames)
        assert await gets_nothing(consumer)


# What a segment watches for.


async def test_a_jump_within_a_read_is_searched_for_hidden_messages(sim, client, tap, url):
    sent = append_each(sim, 6)
    async with open_line(url) as line:
        dead = await line.subscribe(first_segment("orders"), 9)
        entries, transaction = await dead.entries(6), await begin(line)
        await transaction.ack(dead, entries[3])
        await dead.close()
        with tap.holding(schema.Message) as held:
            async with open_consumer(client, "stream") as consumer:
                await until(lambda: len(held) == 5)
                frames = [frame for _, frame in held]
                held.clear()
                await push(tap.data, frames[:1])
                await push(tap.data, frames[1:])
                messages = await receive(consumer, 5)
                assert values(messages) == sent[:3] + sent[4:]
                assert entries[3] not in map(entry_of, messages)
                with pytest.raises(dagwatch.TransactionAbortedError, match="another consumer's"):
                    await commit(client, consumer, messages)


async def test_entries_in_a_row_make_no_jump_after_them(sim, client, tap, in_runs):
    async with open_started(sim, client, "stream") as consumer:
        async with one_read(tap):
            append_each(sim, 3)
        append_each(sim, 1)
        await receive(consumer, 4)
        hidden = in_runs[0]._info.source.hidden
        assert [jump for jump in hidden._jumps if jump[0] is not None] == []


async def test_a_seek_shows_by_the_first_entry_of_a_read(sim, client, tap):
    sim.create_classic("classic")
    async with open_started(sim, client, "stream", "classic") as consumer:
        sent = append_each(sim, 5, topic="classic")
        await take(consumer, 3)
        await consumer.commit()
        messages = await receive(consumer, 2)
        with withheld(tap) as frames:
            sim.seek("classic", "work", to="earliest")
            await until(lambda: len(frames) == 6)
        consumer.ack_all(messages)
        await push(tap.data, frames[:4])
        await push(tap.data, frames[4:])
        assert values(await receive(consumer, 6)) == [b"first", *sent]


async def test_a_standby_drops_a_read_of_early_entries(sim, client, tap):
    sim.create_classic("classic")
    async with open_started(sim, client, "stream", "classic") as consumer:
        with withheld(tap) as frames:
            sent = append_each(sim, 9, topic="classic")
            await trio.sleep(MOMENT)
        change = schema.ActiveConsumerChange(consumer_id=frames[0].command.consumer_id)
        for is_active, early in (False, frames[3:6]), (True, frames[6:]):
            change.is_active = is_active
            await push(tap.data, [Frame(change), *early])
            assert consumer.receive_nowait() is None
        await push(tap.data, frames)
        assert values(await take(consumer, 9)) == sent


async def test_entries_after_the_end_undo_it(sim, client, tap):
    async with open_started(sim, client, "stream") as consumer:
        append_each(sim, 1)
        segment = (await take(consumer, 1))[0]._info.source
        async with one_read(tap) as frames:
            frames.append(Frame(schema.ReachedEndOfTopic(consumer_id=segment.consumer_id)))
            append_each(sim, 3)
        assert not segment.is_finished


async def test_the_wait_for_a_last_chunk_counts_each_entry_of_a_read(sim, client, tap):
    async with open_started(sim, client, "queue") as consumer:
        append_each(sim, 1)
        segment = (await take(consumer, 1))[0]._info.source
        store(sim, chunk(0), b"ab")
        await until(lambda: segment.bound.awaited)
        async with one_read(tap):
            append_each(sim, 20)
        assert not segment.bound.awaited


# Memory.


@both_kinds
async def test_entries_without_room_are_dropped_and_come_again(sim, client, tap, kind):
    budget = 512 * 1024
    async with open_started(sim, client, kind, max_buffer_bytes=budget) as consumer:
        sent = []
        for _ in range(4):
            async with one_read(tap):
                sent += append_each(sim, 20, first=len(sent), size=10_000)
            assert consumer.statistics().buffered_bytes <= 1.3 * budget
        received = [(await take(consumer, 1))[0].value for _ in sent]
        assert (received if kind == "stream" else sorted(received, key=int)) == sent
        assert await gets_nothing(consumer)


async def test_small_entries_do_not_overtake_one_that_was_dropped(sim, client, tap):
    async with open_started(sim, client, "queue", max_buffer_bytes=2**19) as consumer:
        append_each(sim, 1)
        await receive(consumer, 1)  # while the application has it, the segment cannot start afresh
        sent = []
        for count, size in (1, 0), (1, 2**20), (3, 0):
            async with one_read(tap):
                sent += append_each(sim, count, first=len(sent), size=size)
        assert [(await take(consumer, 1))[0].value for _ in sent] == sent


async def test_a_run_is_decoded_in_parts_that_suit_the_budget(sim, client, tap, in_runs):
    budget = 1024 * 1024
    async with open_started(sim, client, "stream", max_buffer_bytes=budget) as consumer:
        async with one_read(tap):
            sent = append_each(sim, 40, size=4000)
        messages = await take(consumer, 1)
        assert 1 < len(in_runs) <= budget // 32 // 4000
        assert values(messages + await take(consumer, 39)) == values(in_runs) == sent


async def test_properties_that_are_huge_once_decoded_are_decoded_entry_by_entry(sim, client, tap):
    budget, properties = 1024 * 1024, {f"{number:x}": "" for number in range(600)}
    async with open_started(sim, client, "stream", max_buffer_bytes=budget) as consumer:
        async with one_read(tap):
            append_each(sim, 4, properties=[properties])
        before = consumer.statistics().buffered_bytes
        await take(consumer, 1)
        assert consumer.statistics().buffered_bytes < before


async def test_a_long_name_counts_as_it_does_for_a_single_entry(sim, client, tap):
    metadata = schema.MessageMetadata(producer_name="p" * 9000, sequence_id=0, publish_time=2)
    async with open_started(sim, client, "stream") as consumer:
        sizes = []
        for reading in nullcontext(), one_read(tap):
            async with reading:
                for _ in range(3):
                    store(sim, metadata, b"")
                    await trio.sleep(MOMENT)
            sizes.append(consumer.statistics().buffered_bytes)
            await take(consumer, 3)
        assert sizes[0] == sizes[1]


async def test_max_prefetch_allows_no_runs(sim, client, tap, in_runs):
    async with open_started(sim, client, "queue", max_prefetch=10) as consumer:
        async with one_read(tap) as frames:
            sent = append_each(sim, 5)
        assert len(frames) == 5
        assert (values(await take(consumer, 5)), in_runs) == (sent, [])
