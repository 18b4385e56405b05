"""The operations on what a segment stores: ledgers, transactions, damage and failures."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import broker_sim
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, SubType
from dagwatch._protocol.entries import UnreadableEntryError, decode_batch, unpack_entry
from tests.support.raw_consuming import (
    EARLIEST,
    LATEST,
    by_bucket,
    first_segment,
    open_line,
    read_stats,
    reader_at,
)

SEGMENT = first_segment("orders")
END = schema.ReachedEndOfTopic
TYPES = {"shared": {}, "exclusive": {"subType": SubType.EXCLUSIVE}, "by bucket": by_bucket()}

for_each_type = pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)


@pytest.fixture
async def line(url):
    async with open_line(url) as line:
        yield line


def values(sim):
    return [message.value for message in sim.messages("orders")]


def fill_ledgers(sim, *ledgers):
    """An entry for each byte."""
    for ledger in ledgers:
        sim.rollover("orders", 0)
        for byte in ledger:
            sim.append("orders", 0, [bytes([byte])])


async def test_a_rollover_closes_nobody_and_spares_an_empty_ledger(sim, line):
    reader = await line.read(SEGMENT, EARLIEST, permits=10)
    fill_ledgers(sim, b"ab", b"", b"c")
    assert await reader.entries(3) == [(1, 0), (1, 1), (3, 0)]


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize(("keep", "left"), [(0, b""), (1, b"de"), (2, b"cde"), (9, b"abcde")])
async def test_a_trim_keeps_the_newest_ledgers_that_hold_entries(sim, line, sealed, keep, left):
    fill_ledgers(sim, b"ab", b"c", b"de", b"")
    if sealed:
        sim.split("orders", 0)
    sim.trim("orders", 0, keep=keep)
    assert b"".join(values(sim)) == left
    assert len(await (await line.read(SEGMENT, EARLIEST, permits=10)).unread()) == len(left)


@pytest.mark.parametrize("sealed", [False, True])
async def test_a_trim_of_everything_takes_the_current_ledger_too(sim, line, sealed):
    fill_ledgers(sim, b"ab")
    if sealed:
        sim.split("orders", 0)
    sim.trim("orders", 0)
    assert await line.mark_at(SEGMENT, (1, 1)) > (1, 1)


@for_each_type
async def test_a_trim_moves_a_subscription_past_what_it_holds(sim, line, kind):
    fill_ledgers(sim, b"ab", b"c")
    consumer = await line.subscribe(SEGMENT, permits=1, **kind)
    await consumer.entries(1)
    sim.trim("orders", 0, keep=1)
    assert sim.backlog("orders", "work") == 1
    await consumer.nack()
    await consumer.flow(10)
    assert await consumer.entries(1) == [(3, 0)]


@pytest.mark.parametrize(("enabled", "asked"), [(True, True), (True, False), (False, True)])
async def test_an_index_counts_all_messages_ever_stored_if_both_sides_want_it(enabled, asked):
    async with (
        broker_sim.open_simulator(in_memory=True, entry_index=enabled) as sim,
        open_line(sim.url, entry_metadata=asked) as line,
    ):
        sim.create("orders")
        sim.append("orders", 0, [b""] * 3)
        sim.trim("orders", 0)
        sim.append("orders", 0, [b""] * 2, transaction="aborted")
        sim.append("orders", 0, [b"a", b"b"])
        entry = await (await line.read(SEGMENT, EARLIEST, permits=1)).next_entry()
    index_of_6 = b"\x0e\x02\0\0\0\x02\x10\x06"  # as Pulsar writes it
    assert entry.startswith(index_of_6 if enabled and asked else b"\x0e\x01")
    assert decode_batch(*unpack_entry(entry)).values == [b"a", b"b"]


async def test_an_appended_batch_has_its_keys_and_its_time(sim, line):
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    sim.append("orders", 0, [b"a", None], keys=[None, "k"], publish_time=noon)
    sim.append("orders", 0, [b"b"], publish_time=noon + timedelta(milliseconds=1))
    assert [(m.key, m.value) for m in sim.messages("orders")[:2]] == [(None, b"a"), ("k", None)]
    assert await line.mark_at_time(SEGMENT, int(noon.timestamp()) * 1000 + 1) == (1, 0)


@for_each_type
async def test_the_broker_acknowledges_aborted_entries_once_it_has_a_permit(sim, line, kind):
    sim.append("orders", 0, [b"a"])
    sim.append("orders", 0, [b"b", b"c"], transaction="aborted")
    sim.split("orders", 0)
    consumer = await line.subscribe(SEGMENT, permits=1, **kind)
    await consumer.ack(*await consumer.entries(1))
    assert (await consumer.mark(), await consumer.unread(END)) == ((1, 0), [])
    await consumer.flow(1)
    assert await consumer.next(END)
    assert (await consumer.mark(), await consumer.last_message_id()) == ((1, 1), (1, 0, 0))
    assert (await consumer.unread(), values(sim)) == ([], [b"a"])


@for_each_type
@pytest.mark.parametrize("commit", [True, False])
async def test_an_open_transaction_holds_back_all_after_it_beyond_a_seal(sim, line, kind, commit):
    consumer = await line.subscribe(SEGMENT, permits=10, **kind)
    for value, transaction in [(b"a", None), (b"b", "open"), (b"c", None)]:
        sim.append("orders", 0, [value], transaction=transaction)
    sim.split("orders", 0)
    await consumer.ack(*await consumer.entries(1))
    assert (values(sim), await consumer.unread(END)) == ([b"a"], [])
    assert await consumer.last_message_id() == (1, 0, 0)
    assert await line.mark_at(SEGMENT, LATEST) == (1, 2)
    sim.end_transactions("orders", commit=commit)
    assert b"".join(values(sim)) == (b"abc" if commit else b"ac")
    await consumer.ack(*await consumer.entries(2 if commit else 1))
    assert await consumer.next(END)


async def test_an_abort_alone_can_bring_the_end(sim, line):
    sim.append("orders", 0, [b""], transaction="open")
    sim.split("orders", 0)
    reader = await line.read(SEGMENT, EARLIEST, permits=1)
    assert await reader.unread(END) == []
    sim.end_transactions("orders", commit=False)
    assert await reader.next(END)
    assert await reader.last_message_id() == (-1, -1, -1)


async def test_a_trim_of_an_open_transaction_frees_what_it_held_back(sim, line):
    sim.append("orders", 0, [b""], transaction="open")
    fill_ledgers(sim, b"a")
    reader = await line.read(SEGMENT, EARLIEST, permits=1)
    await reader.entries(0)
    sim.trim("orders", 0, keep=1)
    assert await reader.entries(1) == [(3, 0)]


@pytest.mark.parametrize(
    ("kind", "size", "charged", "complaint"),
    [
        ("checksum", 3, 3, "checksum"),
        ("payload", 3, 3, "cannot be decompressed"),
        ("count_high", 3, 1003, "exactly the 1,003"),
        ("count_low", 3, 2, "exactly the 2"),
        ("count_low", 1, 1, "exactly the 1"),
        ("count_zero", 3, 0, "exactly the 0"),
        ("size", 3, 3, "1,073,741,824 bytes"),
        ("chunked", 3, 3, "chunk"),
        ("encrypted", 3, 3, "encrypted"),
    ],
)
async def test_a_corrupt_entry_is_delivered_and_costs_what_it_claims(
    sim, line, kind, size, charged, complaint
):
    sim.append("orders", 0, [b"bad"] * size)
    sim.corrupt("orders", 0, kind=kind)
    consumer = await line.subscribe(SEGMENT, permits=1)
    with pytest.raises(UnreadableEntryError, match=complaint):
        decode_batch(*unpack_entry(await consumer.next_entry()))
    (about,) = (await read_stats(sim.admin_url, "orders"))["subscriptions"]["work"]["consumers"]
    assert (about["availablePermits"], values(sim)) == (1 - charged, [])
    await consumer.ack((1, 0))
    assert sim.backlog("orders", "work") == 0


async def test_an_entry_to_corrupt_is_counted_among_those_still_stored(sim):
    fill_ledgers(sim, b"ab", b"cdef")
    sim.trim("orders", 0, keep=1)
    sim.corrupt("orders", 0, 0)
    sim.corrupt("orders", 0, -2)
    assert values(sim) == [b"d", b"f"]


async def test_a_storage_failure_shuts_one_segment_until_its_outermost_block_ends(sim, line):
    sim.split("orders", 0)
    failing = "segment://public/default/orders/0000-7fff-1"
    consumer, bystander = await line.subscribe(failing), await line.subscribe(SEGMENT)
    await line.request(schema.Producer(topic=failing, producer_id=1))
    with sim.storage_failure("orders", 1):
        with sim.storage_failure("orders", 1):
            await consumer.wait_closed()
            await line.take(lambda command: isinstance(command, schema.CloseProducer))
        assert await line.refusal(failing) == ServerError.PersistenceError
        refusal = await line.request(schema.Producer(topic=failing, producer_id=2))
        assert refusal.error == ServerError.PersistenceError
        assert await bystander.unread(schema.CloseConsumer) == []
    ids = await line.publish(failing, 1)
    assert await (await line.subscribe(failing, permits=1)).entries(1) == ids


async def test_the_subscribe_after_a_seek_is_sometimes_fenced_and_loses_nothing(sim, line):
    fill_ledgers(sim, b"a")
    errors = set()
    for _ in range(200):
        fields = reader_at(LATEST)
        await (await line.subscribe(SEGMENT, **fields)).seek(0)
        reader, error = await line.try_to_subscribe(SEGMENT, **fields)
        errors.add(error)
        if error is not None:
            reader = await line.subscribe(SEGMENT, **fields)
        assert await reader.mark() == (1, -1)
    assert errors == {None, ServerError.ServiceNotReady}


async def test_a_cursor_left_by_a_seek_is_not_listed_and_goes_with_an_unload(sim, line):
    fill_ledgers(sim, b"a")
    fields = reader_at(LATEST)
    await (await line.subscribe(SEGMENT, **fields)).seek(0)
    assert (await read_stats(sim.admin_url, "orders"))["subscriptions"] == {}
    sim.unload("orders")
    assert await (await line.subscribe(SEGMENT, **fields)).mark() == (1, 0)


async def test_attaching_to_the_topic_itself_is_refused_and_is_a_violation(sim, line):
    assert await line.refusal("topic://public/default/orders") == ServerError.ServiceNotReady
    assert "attach to segments" in sim.violations.pop()


async def test_a_group_is_still_called_a_stream_after_its_last_eviction(sim, url):
    async with open_line(url) as line:
        await line.subscribe(SEGMENT, subType=SubType.EXCLUSIVE)
        await line.join("orders", "a")
    await trio.sleep(60)
    about = (await read_stats(sim.admin_url, "orders"))["subscriptions"]["work"]
    assert (about["type"], about["consumers"]) == ("STREAM", [])


async def test_a_storage_operation_that_cannot_be_done_says_why(sim):
    fill_ledgers(sim, b"ab")
    sim.corrupt("orders", 0)
    sim.split("orders", 0)
    naive = datetime.now(UTC).replace(tzinfo=None)
    for operation, words in [
        (lambda: sim.append("orders", 0, [b""]), "sealed"),
        (lambda: sim.append("orders", 9, [b""]), "not found"),
        (lambda: sim.append("orders", 1, []), "at least one"),
        (lambda: sim.append("orders", 1, b"ab"), "list of bytes"),
        (lambda: sim.append("orders", 1, [bytes(6 << 20)]), "at most"),
        (lambda: sim.append("orders", 1, [b""], keys=["a", "b"]), "as long as"),
        (lambda: sim.append("orders", 2, [b""], keys=["a"]), "'a' does not belong"),
        (lambda: sim.append("orders", 1, [b""], publish_time=naive), "aware"),
        (lambda: sim.append("orders", 1, [b""], transaction="done"), "'aborted' or 'open'"),
        (lambda: sim.end_transactions("other", commit=True), "not found"),
        (lambda: sim.rollover("orders", 0), "sealed"),
        (lambda: sim.trim("orders", 0, keep=-1), "negative"),
        (lambda: sim.corrupt("orders", 1), "stores 0"),
        (lambda: sim.corrupt("orders", 0, 2), "no entry 2"),
        (lambda: sim.corrupt("orders", 0, 0, kind="rust"), "one of checksum"),
        (lambda: sim.corrupt("orders", 0), "already"),
        (lambda: sim.storage_failure("orders", 9).__enter__(), "not found"),
    ]:
        with pytest.raises(ValueError, match=words):
            operation()
    assert values(sim) == [b"a"]
