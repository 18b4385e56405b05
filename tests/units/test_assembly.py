"""Putting chunks together, with no broker."""

import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dagwatch._consume import assembly as limits
from dagwatch._consume.assembly import Assembly
from dagwatch._consume.joined_entry import CrowdedOutError
from dagwatch._consume.received_entry import ReceivedEntry
from dagwatch._protocol import schema
from dagwatch._protocol.codes import Compression
from dagwatch._protocol.encryption import Decryptor, Encryptor
from dagwatch._protocol.entries import UnreadableEntryError, UnsupportedEntryError
from dagwatch._topic.readers import message_id
from tests.support.chunks import altered, cut
from tests.support.keys import key_pair

MIB = 2**20
VALUE = random.Random(1).randbytes(300)


def received(entries):
    return [
        ReceivedEntry.of(schema.Message(consumer_id=1, message_id=message_id((7, number))), entry)
        for number, entry in enumerate(entries)
    ]


def join(entries, assembly=None):
    assembly = Assembly(64 * MIB) if assembly is None else assembly
    return [joined for chunk in received(entries) if (joined := assembly.add(chunk))]


def covered(joined):
    return sorted(number for _, number in [joined.entry_id, *joined.other_chunks])


@settings(max_examples=60)
@given(st.lists(st.integers(2, 5), min_size=1, max_size=4), st.randoms())
def test_interleaved_messages_come_out_whole_in_whatever_order_their_chunks_arrive(counts, rng):
    values = [VALUE + bytes([number]) for number in range(len(counts))]
    chunks = [cut(value, count) for value, count in zip(values, counts, strict=True)]
    turns = [number for number, count in enumerate(counts) for _ in range(count)]
    rng.shuffle(turns)
    arrivals = received([chunks[number].pop(0) for number in turns])
    rng.shuffle(arrivals)
    sizes, assembly = [], Assembly(MIB, lambda change: sizes.append(change))
    joined = [each for chunk in arrivals if (each := assembly.add(chunk))]
    assert sorted(each.decode().values[0] for each in joined) == values
    for each in joined:
        owner = each.decode().values[0][-1]
        places = [place for place, number in enumerate(turns) if number == owner]
        assert covered(each) == places
        assert (each.first_chunk_id, each.entry_id) == ((7, places[0]), (7, places[-1]))
    assert (len(assembly), assembly.size, assembly.chunk_count, sum(sizes)) == (0, 0, 0, 0)


@pytest.mark.parametrize("compression", Compression)
def test_chunks_are_decrypted_one_by_one_and_expanded_together(compression):
    keys = key_pair("p256")
    entries = cut(VALUE * 9, 3, compression=compression, encryptor=Encryptor({"k": keys.public}))
    [joined] = join(entries)
    assert joined.decode(Decryptor({"k": keys.private})).values == [VALUE * 9]
    with pytest.raises(UnsupportedEntryError, match=r"encrypted.*decrypt="):
        joined.decode()


def test_repeated_chunks_and_earlier_attempts_share_the_ack_of_the_one_that_completes():
    first, second, last = cut(VALUE, 3)
    [joined] = join([first, second, second, first, second, second, last])
    assert joined.decode().values == [VALUE]
    assert (covered(joined), joined.first_chunk_id) == (list(range(7)), (7, 3))


def test_a_later_attempt_that_never_ends_does_not_spoil_an_earlier_one_that_arrives_late():
    chunks, assembly = cut(VALUE, 3), Assembly(MIB)
    arrivals = received([*chunks, *chunks[:2]])
    [joined] = filter(None, [assembly.add(arrivals[n]) for n in (4, 3, 3, 2, 0, 1)])
    assert (covered(joined), joined.decode().values) == ([0, 1, 2], [VALUE])
    assert [sorted(partial.ids) for partial in assembly] == [[(7, 3), (7, 4)]]
    assert assembly.first_entry_id == (7, 3)


def each_with(**fields):
    return lambda chunks: [altered(chunk, **fields) for chunk in chunks]


def second_with(**fields):
    return lambda chunks: [chunks[0], altered(chunks[1], **fields), chunks[2]]


CORRUPT = {
    "number 3 of 3": second_with(chunk_id=3),
    "number -1 of 3": second_with(chunk_id=-1),
    "lacks its number": second_with(chunk_id=None),
    "disagree": second_with(num_chunks_from_msg=4),
    "2,147,483,647 chunks of 300 bytes": each_with(num_chunks_from_msg=2**31 - 1),
    "3 chunks of -5 bytes": each_with(total_chunk_msg_size=-5),
    "4 chunks of 300 bytes in all, and 3": each_with(num_chunks_from_msg=4),
    "2 of them have 200": each_with(total_chunk_msg_size=150),
    "have 200 bytes, and claim 300": lambda chunks: each_with(num_chunks_from_msg=2)(chunks[:2]),
    "have 300 bytes, and claim 60,000,000": each_with(total_chunk_msg_size=60_000_000),
    "checksum": lambda chunks: [chunks[0], chunks[1] + b"!", chunks[2]],
    "cannot be decompressed": each_with(compression=Compression.ZLIB),
}
HELD = {
    "2,000,000,000 bytes, which is over max_message_bytes": each_with(
        total_chunk_msg_size=2_000_000_000
    ),
    "4,000,000,000 bytes, which is over max_message_bytes": each_with(
        compression=Compression.LZ4, uncompressed_size=4_000_000_000
    ),
    "limit of 50,000": each_with(num_chunks_from_msg=50_001, total_chunk_msg_size=60_000_000),
    "both a chunk and a batch": each_with(num_messages_in_batch=1),
}


@pytest.mark.parametrize("reason", [*CORRUPT, *HELD])
def test_a_false_claim_fails_that_message_alone_and_allocates_nothing(reason):
    bad, good, assembly = (CORRUPT | HELD)[reason](cut(VALUE, 3)), cut(VALUE, 2), Assembly(64 * MIB)
    tracemalloc.start()
    try:
        *failed, sound = join([good[0], *bad, good[1]], assembly)
        for each in failed:
            with pytest.raises(UnreadableEntryError, match=reason) as caught:
                each.decode()
            assert isinstance(caught.value, UnsupportedEntryError) == (reason in HELD)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
    assert len({each.reported_id for each in failed}) == 1
    assert sorted(n for each in failed for n in covered(each)) == list(range(1, len(bad) + 1))
    assert (sound.decode().values, len(assembly)) == ([VALUE], 0)


@pytest.mark.parametrize("limit", ["MAX_PARTIAL_MESSAGES", "MAX_WAITING_CHUNKS"])
def test_a_message_beyond_the_limits_on_incomplete_ones_is_held(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    messages = [cut(VALUE, 2) for _ in range(4)]
    joined = join([chunks[number] for number in (0, 1) for chunks in messages])
    assert [each.fault is None for each in joined] == [False, True, True, True, False]
    with pytest.raises(UnsupportedEntryError, match="incomplete messages"):
        joined[0].decode()


def test_abandoned_chunks_are_crowded_out_and_harm_no_other_message():
    value, assembly = bytes(6 * MIB), Assembly(8 * MIB)
    abandoned = [chunk for _ in range(3) for chunk in cut(value, 6)[:4]]
    joined = join([*abandoned, *(chunk for _ in range(3) for chunk in cut(value, 6))], assembly)
    assert [each.fault for each in joined] == [None] * 3
    assert assembly.size <= assembly.max_bytes == 16 * MIB


def test_a_message_that_was_crowded_out_is_favoured_when_it_is_read_again():
    messages = [cut(bytes([number]) * 7 * MIB, 7) for number in range(3)]
    entries = [chunks[number] for number in range(7) for chunks in messages]
    assembly = Assembly(8 * MIB)
    first_time = join(entries, assembly)
    assert [each.fault is None for each in first_time] == [True, True, False]
    with pytest.raises(CrowdedOutError, match="max_message_bytes"):
        first_time[2].decode()
    assert covered(first_time[2]) == list(range(2, 21, 3))
    assembly.clear()
    assert join(entries, assembly)[2].decode().values == [b"\2" * 7 * MIB]
