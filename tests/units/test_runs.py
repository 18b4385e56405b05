"""Where frames or entries are read together, they give what they would give one by one."""

import random
from itertools import pairwise

import google_crc32c
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dagwatch import ProtocolError
from dagwatch._protocol import schema
from dagwatch._protocol.batches import encode_extras, join_messages
from dagwatch._protocol.entries import (
    CHECKSUM_MAGIC,
    UnreadableEntryError,
    decode_payload,
    open_entry,
)
from dagwatch._protocol.entry_runs import _MARKER, decode_run, open_run
from dagwatch._protocol.frame_runs import MessageRun, ReceiptRun
from dagwatch._protocol.frames import Frame, serialize, wrap
from dagwatch._protocol.pulsar_codec import PulsarCodec
from tests.units.test_codecs import BODIES, messages
from tests.units.test_entries import COMPRESSORS, entry, framed, read

# Faults show only where most of a run is usual. Plain random numbers make thousands of such cases
# in the time that Hypothesis takes for a hundred.
CASES = 4000


def mutated(rng, data):
    """With one byte changed, added or removed."""
    at = rng.randrange(len(data))
    new = rng.choice([b"", bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1)])
    return data[:at] + new + data[at + (rng.random() < 0.8) :]


# Frames.


def usual_frame(kind, number, recipient=1):
    message_id = schema.MessageIdData(ledgerId=7, entryId=number, partition=-1)
    if kind is MessageRun:
        command = schema.Message(consumer_id=recipient, message_id=message_id, redelivery_count=0)
        return Frame(command, b"entry %d" % number)
    return Frame(
        schema.SendReceipt(producer_id=recipient, sequence_id=number, message_id=message_id)
    )


def on_the_wire(frame):
    """Unlike `encode`, it lets a required field be missing."""
    return framed(framed(wrap(frame.command).SerializePartialToString(), frame.entry))


def any_frames(rng):
    kind, recipient, data = rng.choice([MessageRun, ReceiptRun]), 1, []
    for _ in range(rng.randrange(1, 14)):
        if rng.random() < 0.1:
            kind, recipient = rng.choice([MessageRun, ReceiptRun]), rng.choice([0, 1, 2**64 - 1])
        command, body = usual_frame(kind, rng.choice([0, 200, 2**63 - 1]), recipient)
        match rng.randrange(60):
            case 0:
                command = schema.Ping()
            case 1 if kind is MessageRun:
                command.redelivery_count = 2
            case 2 if kind is MessageRun:
                command.ack_set.append(rng.randrange(3))
            case 3:
                command.message_id.ack_set.extend([-1] * 12)  # its size then takes two bytes
            case 4:
                command.message_id.ledgerId, body = -1, bytes(300)
        data.append(Frame(command, body))
    if rng.random() < 0.2:
        command = rng.choice(data).command
        holder = rng.choice([command, getattr(command, "message_id", command)])
        if fields := holder.ListFields():
            holder.ClearField(rng.choice(fields)[0].name)
        return b"".join(map(on_the_wire, data))
    whole = b"".join(map(on_the_wire, data))
    return mutated(rng, whole) if rng.random() < 0.6 else whole


def as_the_client_reads(frame):
    command = frame.command
    if not isinstance(command, schema.Message | schema.SendReceipt):
        return frame
    entry_id = (
        command.HasField("message_id"),
        command.message_id.ledgerId,
        command.message_id.entryId,
    )
    if isinstance(command, schema.SendReceipt):
        return command.producer_id, entry_id, command.sequence_id
    return command.consumer_id, entry_id, command.redelivery_count, command.ack_set[:], frame.entry


def fed(pieces, limit, *, with_runs):
    """What each piece gave, up to any error; and how many runs there were."""
    codec, seen, runs = PulsarCodec(), [], 0
    codec.max_frame_bytes = limit
    try:
        for piece in pieces:
            seen.append("a piece")
            for item in (codec.feed_with_runs if with_runs else codec.feed)(piece):
                is_a_run = not isinstance(item, Frame)
                runs += is_a_run
                seen += map(as_the_client_reads, item.frames() if is_a_run else [item])
        codec.finish()
    except ProtocolError as error:
        seen.append(str(error))
    return seen, runs


def test_runs_hold_the_same_frames_and_meet_the_same_error_at_the_same_place():
    with_runs = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        data, limit = any_frames(rng), rng.choice([200, 10_000])
        edges = [0, *sorted(rng.choices(range(len(data)), k=rng.randrange(3))), len(data)]
        pieces = [data[start:end] for start, end in pairwise(edges)]
        seen, runs = fed(pieces, limit, with_runs=True)
        assert (seen, 0) == fed(pieces, limit, with_runs=False), seed
        with_runs += runs > 0
    assert with_runs > CASES // 4


@pytest.mark.parametrize("kind", [MessageRun, ReceiptRun])
def test_usual_frames_come_as_a_run_for_each_recipient(kind):
    frames = [usual_frame(kind, number, recipient=number // 100) for number in range(200)]
    runs = list(PulsarCodec().feed_with_runs(b"".join(map(on_the_wire, frames))))
    assert {type(run) for run in runs} == {kind}
    sizes = [(run.recipient_id, len(run.entry_ids)) for run in runs]
    assert sizes == [(0, 100), (1, 28), (1, 72)]


def test_a_field_after_a_commands_body_counts_as_it_does_alone():
    frame = usual_frame(MessageRun, 1)
    of_another_type = framed(framed(serialize(frame.command) + b"\x08\x07", frame.entry))
    pieces = [on_the_wire(frame) * 3 + of_another_type + on_the_wire(frame)]
    seen = fed(pieces, 200, with_runs=True)[0]
    assert seen == fed(pieces, 200, with_runs=False)[0]
    assert "has no body" in seen[-1]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.name)
@settings(max_examples=3)
@given(data=st.data())
def test_a_command_is_serialised_as_its_envelope_would_be(body, data):
    command = data.draw(messages(body))
    assert serialize(command) == wrap(command).SerializeToString()


@pytest.mark.parametrize("size", [122, 123, 16_378, 16_379, 2**21])
def test_so_is_one_whose_size_takes_more_bytes(size):
    command = schema.Lookup(topic="t" * size, request_id=1)
    assert serialize(command) == wrap(command).SerializeToString()


# Entries.


def packed(metadata, payload):
    """An entry with a valid checksum, whatever these bytes are."""
    rest = framed(metadata, payload)
    return CHECKSUM_MAGIC + google_crc32c.value(rest).to_bytes(4) + rest


def usual_parts(rng, style):
    """The metadata and the payload of an entry, as some client writes them."""

    def describe(about):
        if (key := rng.choice(style["keys"])) is not None:
            about.partition_key = key
            if style["is_java"]:
                about.partition_key_b64_encoded = False
        if rng.random() < style["extras"]:
            about.properties.add(key="name", value=rng.choice(["", "é"]))
            about.event_time = rng.randrange(2)
        if rng.random() < style["extras"] / 4:
            about.null_value, about.ordering_key = True, b"order"
        return rng.randbytes(rng.choice([0, 3, 130]))

    first_id, count = rng.choice([0, 127, 2**40]), rng.choice(style["counts"])
    metadata = schema.MessageMetadata(
        producer_name=rng.choice(["p", "é" * 70]),
        sequence_id=first_id,
        publish_time=rng.randrange(2, 2**41),
        num_messages_in_batch=count,
        schema_version=rng.choice([None, bytes(8)]),
        replicated_from=rng.choice([None, "west"]),
    )
    payload = b"" if count else describe(metadata)
    for index in range(count or 0):
        header = schema.SingleMessageMetadata()
        header.payload_size = len(value := describe(header))
        if style["is_java"]:
            header.sequence_id = first_id + 2 * index
        payload += framed(header.SerializeToString(), value)
    metadata.uncompressed_size = len(payload)
    if codec := rng.choice(style["codecs"]):
        metadata.compression, payload = codec, COMPRESSORS[codec](payload)
    return metadata, payload


def any_style(rng):
    return {
        "counts": rng.choice([[1], [1, 2, 3], [None], [None, 1, 3]]),
        "keys": rng.choice([[None], ["k"], [None, "", "k", "é" * 5], ["k", "k" * 128]]),
        "extras": rng.choice([0, 0, 0.3, 1]),
        "is_java": rng.random() < 0.5,
        "codecs": rng.choice([[None], [None], [None, *COMPRESSORS]]),
    }


def unusual_entry(rng, style):
    metadata, payload = usual_parts(rng, rng.choice([style, any_style(rng)]))
    name, more = rng.choice(list(_MARKER)), b""
    number = metadata.DESCRIPTOR.fields_by_name[name].number
    match rng.randrange(11):
        case 0:
            setattr(metadata, name, _MARKER[name])
        case 1:
            metadata.ClearField(name)
        case 2:  # every field comes twice, and the second counts
            more = usual_parts(rng, style)[0].SerializeToString()
        case 3:  # a number is packed, or a text is no UTF-8
            if rng.random() < 0.5:
                metadata.ClearField(name)
            tag = bytes([number << 3 | 2]) if number < 16 else b"\x82\x01"
            more = tag + rng.choice([b"\x01\x02", b"\x02\x01\x03", b"\x02\xff\x01"])
        case 4:
            metadata.num_messages_in_batch += rng.choice([-3, -1, 1])
        case 5:
            metadata.properties.add(**rng.choice([{"key": "k"}, {"value": "v"}]))
        case 6:
            rare = {"num_chunks_from_msg": 2}, {"encryption_keys": [{"key": "k", "value": b""}]}
            metadata.MergeFrom(schema.MessageMetadata(**rng.choice(rare)))
        case 7:
            return mutated(rng, packed(metadata.SerializeToString(), payload))
        case 8:
            return packed(mutated(rng, metadata.SerializeToString()), payload)
        case 9:
            payload = mutated(rng, payload or b"\0")
    return packed(metadata.SerializePartialToString() + more, payload)


def ids_of(ids, count):
    return ids if isinstance(ids, int) else [ids[index] for index in range(count)]


def assert_equal_or_declined(entries):
    """Returns whether they were read together."""
    if (run := open_run(entries)) is None:
        return False
    opened = list(map(open_entry, entries))
    for (metadata, start), row in zip(opened, zip(*run, strict=True), strict=True):
        assert not metadata.encryption_keys
        assert metadata.num_chunks_from_msg <= 1
        assert row[:-1] == (
            start,
            metadata.producer_name,
            metadata.sequence_id,
            metadata.publish_time,
            metadata.num_messages_in_batch if metadata.HasField("num_messages_in_batch") else None,
            metadata.schema_version,
            metadata.replicated_from,
        )
        assert row[-1] == metadata.uncompressed_size or not (metadata.compression or row[-1])
    if (decoded := decode_run(entries, run)) is None:
        return False
    keys, values, extras = [], [], {}
    for (metadata, start), data, ids in zip(opened, entries, decoded[1], strict=True):
        contents, own_ids = decode_payload(metadata, data, start)
        assert ids_of(ids, len(contents.keys)) == ids_of(own_ids, len(contents.keys))
        extras |= {len(keys) + index: each for index, each in contents.extras.items()}
        keys, values = keys + contents.keys, values + contents.values
    assert decoded[0] == (keys, values, extras)
    assert {type(value) for value in decoded[0].values} <= {bytes, type(None)}
    return True


def usual_entries(rng, style):
    parts = [usual_parts(rng, style) for _ in range(rng.randrange(1, 6))]
    return [packed(metadata.SerializeToString(), payload) for metadata, payload in parts]


def test_usual_entries_are_read_together():
    for seed in range(CASES // 4):
        rng = random.Random(seed)
        assert assert_equal_or_declined(usual_entries(rng, any_style(rng))), seed


def test_any_entries_give_what_each_gives_alone_or_are_declined():
    together = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        entries = usual_entries(rng, style := any_style(rng))
        for _ in range(rng.choice([1, 1, 2])):
            entries.insert(rng.randrange(len(entries) + 1), unusual_entry(rng, style))
        together += assert_equal_or_declined(entries)
    assert CASES // 10 < together < CASES * 9 // 10


def test_a_packed_number_cannot_hide_how_far_an_entry_expands():
    honest = schema.MessageMetadata(
        producer_name="p", sequence_id=0, publish_time=2, compression=1, uncompressed_size=2**25
    ).SerializeToString()
    assert open_run([packed(honest, b"")] * 3).expanded_sizes == [2**25] * 3
    assert open_run([packed(honest + b"\x4a\x01\x05", b"")] * 3) is None


# Batches.


@pytest.mark.parametrize("key", [None, b"", b"k", b"k" * 127, b"k" * 128])
def test_one_message_is_joined_as_each_of_several_is(key):
    for value in None, b"", b"v", bytes(128):
        for extras in b"", encode_extras({"name": "x" * 200}, 5):
            alone = join_messages([key], [value], {0: extras} if extras else {})
            assert alone * 2 == join_messages([key] * 2, [value] * 2, {0: extras, 1: extras})


@pytest.mark.parametrize(
    ("fields", "value"),
    [
        ({"partition_key": "k"}, b""),
        ({"properties": [{"key": "k", "value": "v"}]}, b""),
        ({"payload_size": 1, "properties": [{"key": "k"}]}, b"x"),
        ({"payload_size": 1, "properties": [{"key": "k", "value": "v"}, {"value": "v"}]}, b"x"),
    ],
)
def test_a_header_that_lacks_a_required_field_is_refused(fields, value):
    header = schema.SingleMessageMetadata(**fields).SerializePartialToString()
    with pytest.raises(UnreadableEntryError, match="exactly the 1"):
        read(entry(framed(header, value), num_messages_in_batch=1))


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("size", [4000, 4200, 70_000])
def test_large_expanded_values_are_whole_and_are_bytes(codec, size):
    values = [bytes([n]) * (size + n) for n in range(3)]
    for extras in {}, {1: encode_extras({"name": "x"}, None)}:
        payload = join_messages([b"k", None, b"key"], values, extras)
        fields = {"compression": codec, "uncompressed_size": len(payload)}
        contents = read(entry(COMPRESSORS[codec](payload), num_messages_in_batch=3, **fields))
        assert contents[:2] == (["k", None, "key"], values)
        assert set(map(type, contents.values)) == {bytes}
