import tracemalloc
import zlib
from contextlib import suppress
from itertools import product
from unittest import mock

import cramjam
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dagwatch._protocol import schema
from dagwatch._protocol.batches import (
    SequenceIds,
    encode_extras,
    from_words,
    read_usual_messages,
    to_words,
)
from dagwatch._protocol.codes import Compression
from dagwatch._protocol.entries import (
    UnreadableEntryError,
    UnsupportedEntryError,
    decode_batch,
    encode_batch,
    key_values,
    pack_entry,
    unpack_entry,
)

COMPRESSORS = {
    Compression.LZ4: lambda data: bytes(cramjam.lz4.compress_block(data, store_size=False)),
    Compression.ZLIB: zlib.compress,
    Compression.ZSTD: lambda data: bytes(cramjam.zstd.compress(data)),
    Compression.SNAPPY: lambda data: bytes(cramjam.snappy.compress_raw(data)),
}
TWO = encode_batch(["k", "k"], [b"x", b"x"], {})

batch_messages = st.tuples(
    st.none() | st.binary(),
    st.none() | st.text(),
    st.dictionaries(st.text(), st.text(), max_size=2),
)


def entry(payload, **fields):
    metadata = schema.MessageMetadata(producer_name="p", sequence_id=0, publish_time=1, **fields)
    return pack_entry(metadata, payload)


def read(data):
    return decode_batch(*unpack_entry(data))


@given(st.lists(batch_messages, min_size=1, max_size=5))
def test_a_batch_holds_what_was_put_in(sent):
    values, keys, properties = zip(*sent, strict=True)
    extras = {n: encode_extras(each, None) for n, each in enumerate(properties) if each}
    payload = encode_batch(keys, values, extras)
    keys, values, extras = read(entry(payload, num_messages_in_batch=len(sent)))
    properties = [extras[n].properties if n in extras else {} for n in range(len(keys))]
    assert list(zip(values, keys, properties, strict=True)) == sent


def framed(header, value=b""):
    return len(header).to_bytes(4) + header + value


@given(
    st.none() | st.text(max_size=3) | st.sampled_from(["k" * 127, "k" * 128, "é" * 9000]),
    st.none() | st.sampled_from([0, 1, 127, 128, 16383, 16384, 2**21]).map(bytes),
)
def test_a_header_is_byte_for_byte_what_protobuf_writes(key, value):
    header = schema.SingleMessageMetadata(
        partition_key=key, payload_size=len(value or b""), null_value=value is None or None
    )
    payload = encode_batch([key], [value], {})
    assert payload == framed(header.SerializeToString(), value or b"")
    assert read(entry(payload, num_messages_in_batch=1))[:2] == ([key], [value])


TEXTS = st.text(max_size=3) | st.sampled_from(["n" * 110, "v" * 127, "v" * 128, "é" * 9000])


@given(st.dictionaries(TEXTS, TEXTS, max_size=3), st.none() | st.integers(1, 2**63))
def test_extras_are_byte_for_byte_what_protobuf_writes(properties, event_ms):
    header = schema.SingleMessageMetadata(properties=key_values(properties), event_time=event_ms)
    assert encode_extras(properties, event_ms) == header.SerializePartialToString()


FIELDS = [b"\x12\x01k", b"\x12\x01\xff", b"\x12\x81\0k", b"\x12\x03", b"\x18\x01", b"\x18\x81\0"]
FIELDS += [b"\x18\0", b"\x18", b"\x28\x01", b"\x48\x01", b"\x18" + b"\xff" * 9 + b"\x01"]

FIELDS += [b"\x30\0", b"\x30\x01", b"\x40\x01", b"\x40\x81", b"\x40\xc0\x40", b"\x40"]
FIELDS += [b"\x40" + b"\xff" * count + b"\x01" for count in (8, 9, 10)]
# What Pulsar's own clients begin with, and chance would seldom put together.
FIELDS += [b"\x18\x01\x40\x01", b"\x12\x01k\x18\x01\x30\0"]


def assert_agrees_with_protobuf(headers):
    def outcome():
        try:
            return read(entry(payload, num_messages_in_batch=len(headers)))
        except UnreadableEntryError as error:
            return str(error)

    payload = b"".join(framed(b"".join(fields), b"v") for fields in headers)
    with mock.patch(
        "dagwatch._protocol.entries.read_usual_messages", lambda batches, *_: batches[0][1]
    ):
        expected = outcome()
    assert outcome() == expected


@settings(max_examples=500)
@given(st.lists(st.lists(st.sampled_from(FIELDS), max_size=3), min_size=1, max_size=2))
def test_the_quick_reader_agrees_with_protobuf_on_any_header(headers):
    assert_agrees_with_protobuf(headers)


@pytest.mark.parametrize("usual", [b"\x18\x01", b"\x18\x01\x40\x01"], ids=["plain", "numbered"])
def test_the_quick_reader_agrees_on_whatever_comes_after_a_usual_header(usual):
    for fields in product(FIELDS, repeat=2):
        assert_agrees_with_protobuf([[usual], fields])


@pytest.mark.parametrize("key_note", [None, False], ids=["C++", "Java"])
@pytest.mark.parametrize("first_id", [0, 126, 2**14 - 2, 2**62])
def test_the_headers_of_pulsars_own_clients_are_read_quickly(key_note, first_id):
    sent = [("k", b"v"), ("longer", bytes(200)), (None, b""), ("k", bytes(20_000))]
    payload = b""
    for number, (key, value) in enumerate(sent, first_id):
        header = schema.SingleMessageMetadata(
            partition_key=key,
            payload_size=len(value),
            partition_key_b64_encoded=key_note if key else None,
            sequence_id=number,
        )
        payload += framed(header.SerializeToString(), value)
    keys, values, suffixes = [], [], []
    assert read_usual_messages([(payload, 0, len(sent))], keys, values, suffixes) == len(payload)
    assert list(SequenceIds(suffixes, [])) == list(range(first_id, first_id + len(sent)))
    assert list(zip(keys, values, strict=True)) == sent


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "cannot be decoded"),
        (entry(TWO, num_messages_in_batch=2)[:-1] + b"y", "checksum"),
        (bytes(4), "incomplete"),
        *[(entry(TWO, num_messages_in_batch=n), "exactly") for n in (-1, 0, 1, 3, 2**31 - 1)],
        (entry(TWO[:-1], num_messages_in_batch=2), "exactly"),
        (entry(b"x", compression=Compression.LZ4, uncompressed_size=2**30), "over the limit"),
        (entry(b"x", compression=9, uncompressed_size=1), "compression 9 is unknown"),
        (entry(b"x", encryption_keys=[{"key": "ops", "value": b""}]), "encrypted"),
        (entry(b"x", num_chunks_from_msg=2), "chunk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_entry_says_why(data, complaint):
    with pytest.raises(UnreadableEntryError, match=complaint):
        read(data)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("claimed", [0, 99, 101])
def test_a_false_size_is_refused(compression, claimed):
    payload = COMPRESSORS[compression](bytes(100))
    assert read(entry(payload, compression=compression, uncompressed_size=100)).values == [
        bytes(100)
    ]
    with pytest.raises(UnreadableEntryError, match="decompressed"):
        read(entry(payload, compression=compression, uncompressed_size=claimed))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_payload_never_expands_beyond_its_claim(compression):
    bomb = entry(
        COMPRESSORS[compression](bytes(2**24)), compression=compression, uncompressed_size=9
    )
    tracemalloc.start()
    with pytest.raises(UnreadableEntryError):
        read(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_headers_may_not_expand_beyond_what_a_frame_holds():
    def batch(count, compression):
        payload = message * count
        return entry(
            COMPRESSORS.get(compression, bytes)(payload),
            compression=compression,
            uncompressed_size=len(payload),
            num_messages_in_batch=count,
        )

    message = encode_batch(["k" * 1015], [b""], {})
    assert len(message) == 1024
    assert len(read(batch(6144, Compression.ZSTD)).keys) == 6144
    assert len(read(batch(6145, Compression.NONE)).keys) == 6145
    with pytest.raises(UnsupportedEntryError, match="headers expand beyond the limit of 6,291,456"):
        read(batch(6145, Compression.ZSTD))


@given(st.binary(max_size=60), st.integers(0, 4), st.integers(1, 3), st.integers(0, 80))
def test_any_payload_is_read_whole_or_not_at_all(payload, compression, count, size):
    data = entry(
        payload, compression=compression, num_messages_in_batch=count, uncompressed_size=size
    )
    with suppress(UnreadableEntryError):
        assert len(read(data).values) == count


def test_a_key_that_is_not_utf8_is_still_text():
    metadata = schema.MessageMetadata.FromString(b"\x0a\x01p\x10\x00\x18\x01\x32\x02k\xff")
    assert read(pack_entry(metadata, b"v")).keys == ["k\\xff"]


def test_an_ack_set_is_signed_words_with_the_lowest_first():
    assert to_words(2**63 + 2**65, 130) == [-(2**63), 2, 0]
    assert from_words([-(2**63), 2, 0]) == 2**63 + 2**65
