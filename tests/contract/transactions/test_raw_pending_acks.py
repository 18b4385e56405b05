"""What a broker does with acks in transactions, in single frames.

No topic here holds aborted entries, so no abort can deadlock the real broker.
"""

import pytest
import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, SubType
from tests.support.raw_consuming import by_bucket, first_segment, open_line
from tests.support.raw_transactions import RawTransaction, begin
from tests.support.waiting import PATIENCE

CONFLICT = ServerError.TransactionConflict
EXCLUSIVE = {"subType": SubType.EXCLUSIVE}


async def rewind_until_delivered(consumer, count=1):
    """The entries that rewinding brings back, each once.

    An abort takes effect a moment after its reply, and a rewind before that finds nothing. A broker
    also reads in the background, so a rewind that seems to have found nothing may still deliver.
    """
    delivered = set()
    with trio.fail_after(PATIENCE):
        while len(delivered) < count:
            await consumer.nack()
            delivered |= {message.message_id.entryId for message in await consumer.unread()}
    return sorted(delivered)


@pytest.mark.parametrize("mode", [EXCLUSIVE, {}, by_bucket()], ids=["exclusive", "shared", "key"])
async def test_a_pending_ack_outlives_its_consumer_and_counts_at_the_commit(line, segment, mode):
    first, second = await line.publish(segment, 1, 1)
    consumer, transaction = await line.subscribe(segment, 10, **mode), await begin(line)
    await consumer.entries(2)
    assert await transaction.ack(consumer, first) is None
    await consumer.close()
    successor = await line.subscribe(segment, 10, **mode)
    assert await successor.entries(1) == [second]
    assert await successor.mark() < first
    await transaction.commit()
    await successor.wait_for_backlog(1)
    assert await successor.mark() == first


async def test_the_end_of_a_sealed_segment_waits_for_the_commit(admin, line, topic, segment):
    (entry,) = await line.publish(segment, 1)
    await admin.split(topic, 0)
    consumer, transaction = await line.subscribe(segment, 10), await begin(line)
    await consumer.entries(1)
    await transaction.ack(consumer, entry)
    assert await consumer.unread(schema.ReachedEndOfTopic) == []
    await transaction.commit()
    await consumer.next(schema.ReachedEndOfTopic)


async def test_a_message_that_is_pending_or_acknowledged_is_a_conflict(line, segment):
    pending, acknowledged, free = await line.publish(segment, 1, 1, 1)
    consumer = await line.subscribe(segment, 10, **EXCLUSIVE)
    await consumer.entries(3)
    first, second = await begin(line), await begin(line)
    await consumer.ack(acknowledged)
    assert await first.ack(consumer, pending) is None
    assert await first.ack(consumer, pending) == CONFLICT
    assert await second.ack(consumer, pending) == CONFLICT
    assert await second.ack(consumer, free, acknowledged) == CONFLICT
    # A conflict does not keep its transaction from committing, and a plain ack wins.
    assert await second.commit() is None
    await consumer.ack(pending)
    await first.abort()
    assert await rewind_until_delivered(consumer) == [free[1]]


@pytest.mark.parametrize("size", [4, 130])
async def test_an_ack_within_a_batch_clears_only_its_own_messages(line, segment, size):
    (entry,) = await line.publish(segment, size)
    consumer = await line.subscribe(segment, 1000)
    await consumer.entries(1)
    first, second = await begin(line), await begin(line)
    assert await first.ack(consumer, entry, only=[0], of=size) is None
    assert await first.ack(consumer, entry, only=[0, 1], of=size) == CONFLICT
    assert await second.ack(consumer, entry) == CONFLICT
    await consumer.close()
    consumer = await line.subscribe(segment, 1000)
    assert (await consumer.next()).ack_set[0] & 0b1111 == 0b1110
    assert await second.ack(consumer, entry, only=range(1, size), of=size) is None
    await first.commit()
    await second.commit()
    await consumer.wait_for_backlog(0)


@pytest.mark.parametrize("gap", ["no batch size", "all parts pending", "the rest acknowledged"])
async def test_two_transactions_can_take_one_message_of_a_batch(line, segment, gap):
    (entry,) = await line.publish(segment, 2)
    consumer = await line.subscribe(segment, 10)
    await consumer.entries(1)
    first, second = await begin(line), await begin(line)
    part = {"of": 2, "batch_size": gap != "no batch size"}
    if gap == "the rest acknowledged":
        earlier = await begin(line)
        await earlier.ack(consumer, entry, only=[1], **part)
        await earlier.commit()
    assert await first.ack(consumer, entry, only=[0], **part) is None
    if gap == "all parts pending":
        assert await first.ack(consumer, entry, only=[1], **part) is None
    assert await second.ack(consumer, entry, only=[0], **part) is None
    assert (await first.commit(), await second.commit()) == (None, None)


async def test_a_conflict_says_whether_its_message_is_pending_or_acknowledged(line, segment):
    pending, acknowledged = await line.publish(segment, 2, 2)
    consumer, transaction = await line.subscribe(segment, 10, **EXCLUSIVE), await begin(line)
    await consumer.entries(2)
    await transaction.ack(consumer, pending, only=[0], of=2)
    await consumer.ack(acknowledged, ack_set=[0b10])
    for entry, words in (
        (pending, "in pending ack status."),
        (acknowledged, "already acked before."),
    ):
        reply = await line.request(transaction.ack_command(consumer, entry, only=[0], of=2))
        assert reply.message.endswith(words)
    # On Exclusive, a plain ack of a part does not stop an ack of the whole.
    assert await transaction.ack(consumer, acknowledged) is None
    await transaction.commit()


async def test_shared_loses_the_entries_of_a_refused_ack_until_all_have_left(line, segment):
    lost, acknowledged = await line.publish(segment, 1, 1)
    consumer, transaction = await line.subscribe(segment, 10), await begin(line)
    await consumer.entries(2)
    await consumer.ack(acknowledged)
    assert await transaction.ack(consumer, lost, acknowledged) == CONFLICT
    await transaction.commit()
    peer = await line.subscribe(segment, 10)
    await consumer.nack()
    await consumer.close()
    assert await peer.unread() == []
    await peer.close()
    assert await (await line.subscribe(segment, 10)).entries(1) == [lost]


async def test_a_plain_ack_of_part_of_a_pending_entry_closes_the_connection(backend, line, segment):
    (entry,) = await line.publish(segment, 2)
    transaction = await begin(line)
    await transaction.ack(await line.subscribe(segment), entry)

    async def acknowledge_a_part():
        async with open_line(backend.url) as other:
            await (await other.subscribe(segment)).ack(entry, ack_set=[0b10])

    with pytest.raises(ConnectionResetError):
        await acknowledge_a_part()
    await transaction.commit()


async def test_a_partial_ack_of_an_entry_that_is_pending_whole_gets_no_reply(line, segment):
    (entry,) = await line.publish(segment, 2)
    consumer, transaction = await line.subscribe(segment, 10, **EXCLUSIVE), await begin(line)
    await consumer.entries(1)
    await transaction.ack(consumer, entry)
    partial = transaction.ack_command(consumer, entry, only=[0], of=2)
    partial.request_id = 1000
    await line.send(partial)
    await transaction.commit()
    await consumer.wait_for_backlog(0)
    assert await consumer.unread(schema.AckResponse) == []


@pytest.mark.parametrize("mode", [{}, by_bucket()], ids=["shared", "key"])
async def test_an_abort_redelivers_to_a_shared_subscription(line, segment, mode):
    (entry,) = await line.publish(segment, 1)
    consumer, transaction = await line.subscribe(segment, 10, **mode), await begin(line)
    await consumer.entries(1)
    await transaction.ack(consumer, entry)
    peer = await line.subscribe(segment, 10, **mode)
    await consumer.close()
    assert await peer.unread() == []
    await transaction.abort()
    assert (await peer.next()).message_id.entryId == entry[1]


async def test_a_pending_ack_frees_its_consumer_and_its_bucket(line, segment):
    whole = by_bucket([(0, 0xFFFF)])
    (entry,) = await line.publish(segment, 3, key="k")
    old = await line.subscribe(segment, 10, consumer_name="a", **whole)
    await old.entries(1)
    transaction = await begin(line)
    await transaction.ack(old, entry)
    stats = await line.request(schema.ConsumerStats(consumer_id=old.id))
    assert (stats.unackedMessages, stats.msgBacklog) == (0, 1)
    new = await line.subscribe(segment, 10, consumer_name="b", **whole)
    later = await line.publish(segment, 1, key="k")
    assert await new.entries(1) == later
    await transaction.commit()


async def test_an_abort_redelivers_nothing_on_exclusive_until_a_rewind(line, segment):
    (entry,) = await line.publish(segment, 1)
    consumer, transaction = await line.subscribe(segment, 10, **EXCLUSIVE), await begin(line)
    await consumer.entries(1)
    await transaction.ack(consumer, entry)
    await transaction.abort()
    later = await line.publish(segment, 1)
    assert await consumer.entries(1) == later
    await consumer.ack(*later)
    assert await rewind_until_delivered(consumer) == [entry[1]]


async def test_an_ack_after_the_end_hides_its_message_until_the_next_end(line, segment):
    entries = await line.publish(segment, 1, 1, 1, 1)
    consumer = await line.subscribe(segment, 10, **EXCLUSIVE)
    await consumer.entries(4)
    committed, aborted, other = await begin(line), await begin(line), await begin(line)
    await committed.commit()
    await aborted.abort()
    transactions = committed, aborted, RawTransaction(line, 3, 10**12), other
    for transaction, entry in zip(transactions, entries, strict=True):
        assert await transaction.ack(consumer, entry) is None
    await consumer.nack()
    assert await consumer.unread() == []
    await other.commit()
    await consumer.wait_for_backlog(2)
    assert await rewind_until_delivered(consumer, 2) == [entries[1][1], entries[2][1]]


async def test_a_reload_forgets_pending_acks_and_the_commit_succeeds(
    backend, admin, line, namespace
):
    await admin.create(f"{namespace}/t")
    segment = first_segment("t", namespace)
    forgotten, repeated = await line.publish(segment, 1, 1)
    consumer, transaction = await line.subscribe(segment, 10), await begin(line)
    await consumer.entries(2)
    await transaction.ack(consumer, forgotten, repeated)
    await backend.unload(namespace)
    consumer = await line.subscribe(segment, 10)
    assert await consumer.entries(2) == [forgotten, repeated]
    assert await transaction.ack(consumer, repeated) is None
    assert await transaction.commit() is None
    await consumer.wait_for_backlog(1)
    assert await consumer.mark() < forgotten


async def test_a_cumulative_ack_hides_nothing_and_conflicts_only_with_another(line, segment):
    entries = await line.publish(segment, 1, 1, 1)
    consumer = await line.subscribe(segment, 10, **EXCLUSIVE)
    await consumer.entries(3)
    first, second = await begin(line), await begin(line)
    assert await first.ack(consumer, entries[1], cumulative=True) is None
    assert await second.ack(consumer, entries[2], cumulative=True) == CONFLICT
    await consumer.nack()
    assert await consumer.entries(3) == entries
    await first.commit()
    await consumer.wait_for_backlog(1)
    assert await second.ack(consumer, entries[1], cumulative=True) == CONFLICT
    with trio.fail_after(PATIENCE):  # the broker forgets the first's ack after it has applied it
        while error := await second.ack(consumer, entries[2], cumulative=True):
            assert error == CONFLICT
    await second.commit()
    await consumer.wait_for_backlog(0)
