"""Where a reader starts, and what it can learn of a segment's ledgers, in single frames."""

import time

import pytest
import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import InitialPosition, ServerError
from tests.support.raw_consuming import (
    EARLIEST,
    LATEST,
    open_line,
    reader_at,
)
from tests.support.waiting import PATIENCE

END = schema.ReachedEndOfTopic
NOTHING = (-1, -1, -1)

pytestmark = pytest.mark.unloads


@pytest.fixture
def now():
    """Pulsar narrows a search by the ages of its ledgers, so publish times must be plausible."""
    return time.time_ns() // 1_000_000


@pytest.fixture
def fill(backend, line, segment, now):
    async def fill(*ledger_sizes):
        """Entry n is published at `now + n`."""
        ids = []
        for number, size in enumerate(ledger_sizes):
            if number:
                await backend.unload()
                # Only a load begins a ledger, so two unloads in a row could count as one.
                await line.mark_at(segment, LATEST)
            for _ in range(size):
                ids += await line.publish(segment, 1, publish_time=now + len(ids))
        return ids

    return fill


def before(entry):
    return entry[0], -1


async def next_cursor(line, segment, fields, old_mark):
    """The mark of a name's next cursor. Pulsar removes the old one after answering its close."""
    mark = old_mark
    with trio.fail_after(PATIENCE):
        while mark == old_mark:
            reader, error = await line.try_to_subscribe(segment, **fields)
            if error is None:
                mark = await reader.mark()
                await reader.close()
    return mark


async def test_a_start_is_inclusive_and_names_a_whole_entry(line, segment):
    ids = await line.publish(segment, 4, 4, 4)
    inside = schema.MessageIdData(ledgerId=ids[1][0], entryId=1, batch_index=2, ack_set=[0b1000])
    reader = await line.read(segment, ids[1], permits=100, start_message_id=inside)
    first = await reader.next()
    assert (first.message_id.entryId, first.ack_set) == (1, [])
    assert await reader.entries(1) == ids[2:]


async def test_a_start_before_the_oldest_reads_all_and_one_beyond_the_end_waits(line, segment):
    old = await line.publish(segment, 1, 1)
    early = await line.read(segment, (0, 0), permits=100)
    late = await line.read(segment, (old[0][0] + 1000, 5), permits=100)
    new = await line.publish(segment, 1)
    assert (await early.entries(3), await late.entries(1)) == (old + new, new)


async def test_a_start_well_beyond_the_end_falls_back_to_the_initial_position(line, segment):
    ((ledger, _),) = await line.publish(segment, 1)
    marks = [
        await line.mark_at(segment, start, initialPosition=InitialPosition.EARLIEST)
        for start in [(ledger, 1), (ledger, 2), (ledger + 1, -1), LATEST]
    ]
    assert marks == [(ledger, 0), *[(ledger, -1)] * 3]


async def test_a_readers_cursor_goes_with_it(line, segment):
    ids = await line.publish(segment, 1, 1)
    reader = await line.read(segment, EARLIEST, subscription="r")
    await reader.ack(ids[1], cumulative=True)
    await reader.close()
    again = reader_at(ids[1]) | {"subscription": "r"}
    assert await next_cursor(line, segment, again, ids[1]) == ids[0]


async def test_the_mark_is_the_entry_before_the_start_even_in_another_ledger(line, segment, fill):
    ids = await fill(2, 0, 2, 0)
    assert [entry for _, entry in ids] == [0, 1, 0, 1]
    assert ids[2][0] > ids[1][0] + 1
    between = [(ids[1][0], 9), before(ids[2])]
    marks = [await line.mark_at(segment, start) for start in [EARLIEST, *ids, *between, LATEST]]
    assert marks == [before(ids[0]), before(ids[0]), *ids[:3], ids[1], ids[1], ids[3]]
    assert await (await line.read(segment, EARLIEST, permits=100)).entries(4) == ids


async def test_the_mark_follows_whole_entries_and_refuses_to_go_back(line, segment):
    ids = await line.publish(segment, 2, 2, 2)
    reader = await line.read(segment, EARLIEST, permits=100)
    await reader.entries(3)
    await reader.ack(ids[2], cumulative=True, ack_set=[0b10])
    assert await reader.mark() == ids[1]
    assert not (await reader.ack(ids[1], cumulative=True)).HasField("error")
    assert "already mark-deleted" in (await reader.ack(ids[0], cumulative=True)).message


async def test_an_empty_ledger_is_replaced_by_a_reload(backend, line, segment):
    old = await line.mark_at(segment, LATEST)
    await backend.unload()
    new = await line.mark_at(segment, LATEST)
    assert (old[1], new[1]) == (-1, -1)
    assert new[0] > old[0]
    assert await line.publish(segment, 1) == [(new[0], 0)]


async def test_the_last_id_names_the_last_message_of_a_batch(line, segment):
    reader = await line.read(segment, EARLIEST)
    assert await reader.last_message_id() == NOTHING
    for size, batch_index in [(3, 2), (None, -1), (1, 0)]:
        (entry,) = await line.publish(segment, size)
        assert await reader.last_message_id() == (*entry, batch_index)


async def test_a_segment_sealed_on_an_empty_ledger_claims_to_be_empty(
    backend, admin, topic, line, segment, fill
):
    ids = await fill(2, 0)
    await admin.split(topic, 0)
    await backend.unload()
    reader = await line.read(segment, EARLIEST, permits=100)
    assert await reader.last_message_id() == NOTHING

    empty_ledger = await line.mark_at(segment, LATEST)
    assert (empty_ledger > ids[1], empty_ledger[1]) == (True, -1)
    assert await line.mark_at(segment, empty_ledger) == ids[1]

    assert await reader.entries(2) == ids
    assert await reader.unread(END) == []
    await reader.ack(ids[1], cumulative=True)
    assert await reader.next(END)


async def test_a_seek_closes_the_reader_first_and_its_cursor_waits(line, segment, fill, now):
    ids = await fill(3)
    fields = reader_at(EARLIEST)
    assert isinstance(await (await line.subscribe(segment, **fields)).seek(now + 1), schema.Success)
    assert len(line.take_nowait(lambda command: isinstance(command, schema.CloseConsumer))) == 1
    reader = await line.resubscribe(segment, **fields)
    await reader.flow(100)
    assert await reader.entries(2) == ids[1:]
    await reader.close()
    assert await next_cursor(line, segment, fields, ids[0]) == before(ids[0])


async def test_a_seek_finds_the_first_entry_that_is_not_older(
    admin, topic, line, segment, fill, now
):
    assert await line.mark_at_time(segment, now) == await line.mark_at(segment, LATEST)
    ids = await fill(2, 2)
    await admin.split(topic, 0)
    marks = [await line.mark_at_time(segment, now + n) for n in range(-1, 6)]
    assert marks == [before(ids[0]), before(ids[0]), *ids, ids[3]]


async def test_a_seek_passes_over_a_newer_entry_among_older_ones(line, segment, now):
    for offset in (0, 9, 1, 2, 3):
        (last,) = await line.publish(segment, 1, publish_time=now + offset)
    assert await line.mark_at_time(segment, now + 5) == last


async def test_a_seek_rewinds_a_subscription_and_closes_all_its_consumers(line, segment, fill, now):
    ids = await fill(3)
    seeker, other = await line.subscribe(segment), await line.subscribe(segment)
    await seeker.ack(*ids)
    await seeker.seek(now + 1)
    await seeker.wait_closed()
    await other.wait_closed()
    assert (await other.seek(now)).error == ServerError.MetadataError
    again = await line.resubscribe(segment)
    await again.flow(100)
    assert await again.entries(2) == ids[1:]


@pytest.mark.parametrize(("ledger_sizes", "reached"), [((2, 3), 1), ((2, 3, 0), 2)], ids=str)
async def test_a_seek_stops_short_in_a_sealed_segment_after_a_reload(
    backend, admin, topic, line, segment, fill, now, ledger_sizes, reached
):
    ids = await fill(*ledger_sizes)
    await admin.split(topic, 0)
    await backend.unload()
    marks = [await line.mark_at_time(segment, now + n) for n in (1, 4, 9)]
    assert marks == [ids[0], ids[reached], ids[reached]]


async def test_a_seek_fails_in_a_sealed_segment_of_one_ledger_after_a_reload(
    backend, admin, topic, line, segment, fill, now
):
    ids = await fill(3)
    await admin.split(topic, 0)
    await backend.unload()
    assert await line.mark_at_time(segment, now) == before(ids[0])
    reader = await line.read(segment, LATEST)
    refusal = await reader.seek(now + 1)
    assert (refusal.error, "Incorrect parameter" in refusal.message) == (
        ServerError.UnknownError,
        True,
    )
    assert await reader.mark() == ids[2]


async def test_an_empty_sealed_segment_opens_at_any_start_but_earliest_after_a_reload(
    backend, admin, topic, line, segment
):
    await admin.split(topic, 0)
    empty_ledger = await line.mark_at(segment, EARLIEST)
    await backend.unload()
    assert await line.refusal(segment, **reader_at(EARLIEST)) == ServerError.UnknownError
    for start in (LATEST, (0, 0)):
        reader = await line.read(segment, start, permits=1)
        assert await reader.next(END)
        assert await reader.mark() == empty_ledger


async def test_a_seek_in_an_empty_sealed_segment_closes_the_connection_after_a_reload(
    backend, admin, topic, segment, now
):
    await admin.split(topic, 0)
    await backend.unload()
    with pytest.RaisesGroup(ConnectionResetError, allow_unwrapped=True):
        async with open_line(backend.url) as line:
            await (await line.read(segment, LATEST)).seek(now)
    backend.violations.clear()
