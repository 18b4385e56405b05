"""The target of chunk assembly. An input is a series of chunks, in the order of their arrival.

Each takes seven bytes: its place in the segment, its message, the indexes in NUMBERS of its own
number, the count and the total that it claims, its size, and flags. Its payload repeats one byte,
which names its message and number, so a value shows what it was put together from.
"""

import itertools

from dagwatch._consume.assembly import Assembly
from dagwatch._consume.received_entry import ReceivedEntry
from dagwatch._protocol import schema
from dagwatch._protocol.entries import UnreadableEntryError, pack_entry

NUMBERS = [*range(25), -1, -(2**31), 50_000, 50_001, 2**26, 2**26 + 1, 2**31 - 1]
FIELDS = ("chunk_id", "total_chunk_msg_size", "uuid")
# So low that a few chunks crowd each other out, with the overhead of each.
MAX_BYTES = 6000


def _chunk(place, message, number, count, total, size, flags):
    number, count, total = (NUMBERS[index % len(NUMBERS)] for index in (number, count, total))
    metadata = schema.MessageMetadata(
        producer_name="p",
        sequence_id=0,
        publish_time=1,
        uuid=str(message % 8),
        chunk_id=number,
        num_chunks_from_msg=count,
        total_chunk_msg_size=total,
        uncompressed_size=total % 2**32,
        compression=flags >> 6,
    )
    for bit, name in enumerate(FIELDS):
        if flags >> bit & 1:
            metadata.ClearField(name)
    if flags & 8:
        metadata.num_messages_in_batch = 1
    if flags & 16:
        metadata.encryption_keys.add(key="ops", value=b"")
    entry = pack_entry(metadata, bytes([message % 8 * 32 + number % 32]) * (size % 20))
    command = schema.Message(message_id={"ledgerId": 1, "entryId": place})
    return ReceivedEntry.of(command, entry + b"damage" if flags & 32 else entry)


def _is_read(joined):
    try:
        (value,) = joined.decode().values
    except UnreadableEntryError as error:
        if len(str(error)) > 1000:
            raise AssertionError("the error grows with its input") from None
        return False
    if not joined.metadata.compression:
        assert len(value) == joined.metadata.total_chunk_msg_size
        assert {byte // 32 for byte in value} == {int(joined.metadata.uuid)}
        assert list(value) == sorted(value)
    return True


def check_chunks(data):
    changes, stored, ended, accepted = [], {}, set(), False
    assembly = Assembly(2**26, changes.append)
    assembly.max_bytes = MAX_BYTES
    for record in zip(*[iter(data)] * 7, strict=False):
        # A broker may deliver an entry again, but never another one under the same id.
        chunk = stored.get(record[0]) or _chunk(*record)
        if not chunk.is_chunk:
            continue
        stored[record[0]] = chunk
        if (joined := assembly.add(chunk)) is not None:
            ended |= {joined.entry_id, *joined.other_chunks}
            accepted |= _is_read(joined)
        waiting = list(itertools.chain.from_iterable(partial.ids for partial in assembly))
        assert assembly.chunk_count == len(waiting) == len(set(waiting))
        assert {*waiting, *ended} == {(1, place) for place in stored}, "a chunk was forgotten"
        assert sum(changes) == assembly.size == sum(partial.size for partial in assembly)
        assert assembly.size <= MAX_BYTES
    return accepted


def seeds():
    def series(*chunks):
        records = ((2 * at, uuid, number, 3, 12, 4, 0) for at, (uuid, number) in enumerate(chunks))
        return b"".join(map(bytes, records))

    return [
        series((0, 0), (0, 1), (0, 2)),
        series((0, 0), (1, 0), (0, 1), (1, 1), (1, 2), (0, 2)),
        series((0, 0), (0, 1), (0, 1), (0, 0), (0, 1), (0, 2)),
        series(*((uuid, number) for number in range(3) for uuid in range(4))),
    ]


def mutate(data, rng):
    """Moves, repeats or drops a chunk, or changes one of its fields."""
    records = [bytearray(data[at : at + 7]) for at in range(0, len(data), 7)]
    if not records:
        return rng.choice(seeds())
    record = records.pop(at := rng.randrange(len(records)))
    if rng.random() < 0.5:
        record[rng.randrange(len(record))] = rng.choice([rng.randrange(32), 1 << rng.randrange(8)])
        records.insert(at, record)
    else:
        for _ in range(rng.randint(0, 2)):
            records.insert(rng.randint(0, len(records)), record)
    return b"".join(records)
