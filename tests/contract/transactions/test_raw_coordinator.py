"""How a broker begins and ends transactions, and what they do to sends, in single frames."""

import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, SubType
from tests.support.raw_consuming import first_segment, open_line
from tests.support.raw_transactions import RawTransaction, begin


@pytest.fixture
async def producer(line, segment):
    return (await line.try_to_produce(segment))[0]


@pytest.fixture
async def consumer(line, segment, producer):
    """It comes after the producer, since fixtures that share a connection must not run at once."""
    return await line.subscribe(segment, 100, subType=SubType.EXCLUSIVE)


async def test_the_watch_names_a_leader_for_each_of_sixteen_coordinators(line):
    await line.send(schema.WatchTcAssignments(watch_id=7))
    update = await line.take(lambda reply: isinstance(reply, schema.WatchTcAssignmentsUpdate))
    await line.send(schema.WatchTcAssignmentsClose(watch_id=7))
    assert (update.watch_id, update.snapshot.parallelism) == (7, 16)
    assert all(each.broker_service_url for each in update.snapshot.assignments)
    reply = await line.request(schema.NewTxn(tc_id=5, txn_ttl_millis=1, scalable=True))
    assert reply.txnid_most_bits == 5


async def test_a_command_without_the_scalable_flag_finds_no_coordinator(line):
    transaction = await begin(line)
    for command in schema.NewTxn(txn_ttl_millis=1), schema.EndTxn(txn_action=0, **transaction.id):
        assert (await line.request(command)).error == ServerError.TransactionCoordinatorNotFound
    assert await transaction.abort() is None


async def test_an_end_can_be_repeated_on_any_connection_and_never_reversed(backend, line):
    committed, aborted = await begin(line), await begin(line)
    assert (await committed.commit(), await aborted.abort()) == (None, None)
    async with open_line(backend.url) as other:
        committed.line = aborted.line = other
        assert (await committed.commit(), await aborted.abort()) == (None, None)
        assert await committed.abort() == await aborted.commit() == ServerError.InvalidTxnStatus
    unknown = RawTransaction(line, 3, 10**12)
    assert await unknown.commit() == await unknown.abort() == ServerError.TransactionNotFound


async def test_an_open_transaction_holds_back_all_later_entries(line, segment, producer, consumer):
    first, second = await begin(line), await begin(line)
    committed = await first.send(producer, 0)
    await second.send(producer, 1)
    plain = await line.publish(segment, 1)
    assert await consumer.unread() == []
    await first.commit()
    assert await consumer.entries(1) == [committed]
    await second.abort()
    assert await consumer.entries(1) == plain


async def test_a_send_after_the_end_is_refused_and_its_producer_lives_on(line, producer):
    committed, aborted = await begin(line), await begin(line)
    await committed.commit()
    await aborted.abort()
    for transaction, state in (
        (committed, "COMMITTED"),
        (aborted, "ABORTED"),
        (RawTransaction(line, 3, 10**12), "ABORTED"),
    ):
        await transaction.write(producer, 0)
        error = await producer.next_reply()
        assert error.error == ServerError.NotAllowedError
        assert f"is already {state}" in error.message
    await producer.send(1)
    assert isinstance(await producer.next_reply(), schema.SendReceipt)


@pytest.mark.parametrize("missing", ["in_send", "in_metadata"])
async def test_an_abort_hides_nothing_unless_the_id_is_in_both_places(
    backend, line, producer, consumer, missing
):
    transaction = await begin(line)
    entry = await transaction.send(producer, 0, **{missing: False})
    await transaction.abort()
    assert await consumer.entries(1) == [entry]
    if backend.sim:
        assert "in both SEND and the metadata" in backend.violations.pop()


async def test_a_transaction_spans_a_split_and_holds_back_the_parents_end(
    admin, line, topic, producer, consumer
):
    transaction = await begin(line)
    in_parent = await transaction.send(producer, 0)
    await admin.split(topic, 0)
    child = f"segment://public/default/{topic}/0000-7fff-1"
    in_child = await transaction.send((await line.try_to_produce(child))[0], 0)
    of_child = await line.subscribe(child, 100)
    assert await consumer.unread(schema.Message | schema.ReachedEndOfTopic) == []
    assert await of_child.unread() == []
    await transaction.commit()
    assert (await consumer.entries(1), await of_child.entries(1)) == ([in_parent], [in_child])
    await consumer.ack(in_parent)
    await consumer.next(schema.ReachedEndOfTopic)


async def test_deduplication_drops_an_id_that_only_an_aborted_entry_had(
    backend, admin, line, namespace
):
    await backend.rest("POST", f"namespaces/{namespace}/deduplication", b"true")
    await admin.create(f"{namespace}/t")
    producer, _ = await line.try_to_produce(first_segment("t", namespace), producer_name="p")
    first, second = await begin(line), await begin(line)
    await first.send(producer, 5, size=3)
    await first.abort()
    # Only its lowest id is tested, so this loses even the messages 8 and 9.
    assert await second.send(producer, 7, size=3) == (-1, -1)
    assert await second.send(producer, 8, size=3) != (-1, -1)
    await second.commit()
    await producer.close()
    _, reply = await line.try_to_produce(first_segment("t", namespace), producer_name="p")
    assert reply.last_sequence_id == 10


async def test_a_receipt_has_both_sequence_ids_and_an_error_the_highest(line, producer):
    transaction = await begin(line)
    await transaction.write(producer, 5, size=3)
    receipt = await producer.next_reply()
    assert (receipt.sequence_id, receipt.highest_sequence_id) == (5, 7)
    await transaction.commit()
    await transaction.write(producer, 8, size=3)
    assert (await producer.next_reply()).sequence_id == 10
    await producer.send(11)
    assert (await producer.next_reply()).highest_sequence_id in (0, 2**64 - 1)


@pytest.mark.parametrize("before", ["nothing", "a plain entry", "an aborted entry"])
async def test_only_a_fresh_segment_delivers_open_entries_after_a_reload(
    backend, admin, line, namespace, before
):
    await admin.create(f"{namespace}/t")
    segment = first_segment("t", namespace)
    producer, _ = await line.try_to_produce(segment)
    readable = await line.publish(segment, 1) if before == "a plain entry" else []
    if before == "an aborted entry":
        earlier = await begin(line)
        await earlier.send(producer, 0)
        await earlier.abort()
        # A reader gets past the aborted entry once the segment has heard of the abort.
        await (await line.subscribe(segment, 1, subscription="probe")).wait_for_backlog(0)
    transaction = await begin(line)
    entry = await transaction.send(producer, 1)
    await backend.unload(namespace)
    consumer = await line.subscribe(segment, 100, subType=SubType.EXCLUSIVE)
    later = await line.publish(segment, 1)
    expected = [entry] if before == "nothing" else readable
    assert await consumer.entries(len(expected)) == expected
    await transaction.abort()
    assert await consumer.entries(1) == later
