import struct
from contextlib import suppress
from itertools import pairwise

import msgpack
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto
from hypothesis import given, settings
from hypothesis import strategies as st

from dagwatch import ProtocolError
from dagwatch._protocol import schema
from dagwatch._protocol.frames import DEFAULT_MAX_FRAME_BYTES, Frame
from dagwatch._protocol.msgpack_codec import MsgpackCodec
from dagwatch._protocol.pulsar_codec import PulsarCodec

both_codecs = pytest.mark.parametrize("codec", [PulsarCodec, MsgpackCodec])

SCALARS = {
    FieldDescriptor.TYPE_BOOL: st.booleans(),
    FieldDescriptor.TYPE_BYTES: st.binary(max_size=8),
    FieldDescriptor.TYPE_STRING: st.text(max_size=8),
    FieldDescriptor.TYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    FieldDescriptor.TYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    FieldDescriptor.TYPE_UINT32: st.integers(0, 2**32 - 1),
    FieldDescriptor.TYPE_UINT64: st.integers(0, 2**64 - 1),
}


def messages(descriptor):
    required, optional = {}, {}
    # A field's own attributes for its label differ between protobuf 5 and 7.
    descriptor.CopyToProto(declared := DescriptorProto())
    labels = {field.name: field.label for field in declared.field}
    for field in descriptor.fields:
        label = labels[field.name]
        values = messages(field.message_type) if field.message_type else SCALARS[field.type]
        values = st.lists(values, max_size=2) if label == field.LABEL_REPEATED else values
        (required if label == field.LABEL_REQUIRED else optional)[field.name] = values
    build = getattr(schema, descriptor.name)
    return st.fixed_dictionaries(required, optional=optional).map(lambda fields: build(**fields))


BODIES = [field.message_type for field in schema.Envelope.DESCRIPTOR.fields if field.message_type]
frames = st.builds(Frame, st.one_of(*map(messages, BODIES)), st.binary(max_size=20))
cuts = st.lists(st.integers(0, 400), max_size=12)
plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["session_id", "dag", "epoch", "segments", "message"]), inner
        )
    ),
    max_leaves=8,
)


def decode(codec, data, at=()):
    decoder, edges = codec(), [0, *sorted(at), len(data) + max(at, default=0)]
    decoded = [frame for a, b in pairwise(edges) for frame in decoder.feed(data[a:b])]
    decoder.finish()
    return decoded


def pulsar_frame(command):
    return struct.pack(">II", len(command) + 4, len(command)) + command


@both_codecs
@given(st.lists(frames, max_size=4), cuts)
def test_frames_survive_being_fed_in_any_pieces(codec, sent, at):
    data = b"".join(map(codec().encode, sent))
    assert decode(codec, data, at) == sent
    assert decode(codec, data, range(len(data))) == sent


@both_codecs
@given(frames, st.integers(min_value=0))
def test_a_frame_that_stops_anywhere_is_truncated(codec, frame, seed):
    data = codec().encode(frame)
    with pytest.raises(ProtocolError, match="truncated"):
        decode(codec, data[: 1 + seed % (len(data) - 1)])


@both_codecs
@settings(max_examples=400)
@given(
    frames, st.lists(st.tuples(st.integers(min_value=0), st.binary(max_size=3)), max_size=3), cuts
)
def test_damage_gives_whole_commands_or_a_protocol_error(codec, frame, damage, at):
    data = bytearray(codec().encode(frame))
    for place, replacement in damage:
        data[place % len(data) : place % len(data) + 1] = replacement
    with suppress(ProtocolError):
        assert all(frame.command.IsInitialized() for frame in decode(codec, bytes(data), at))


@settings(max_examples=400)
@given(plain_values)
def test_msgpack_of_any_shape_gives_a_whole_command_or_a_protocol_error(body):
    data = msgpack.packb([{"type": 71, "scalable_topic_update": body}, b""])
    with suppress(ProtocolError):
        assert decode(MsgpackCodec, data)[0].command.IsInitialized()


@both_codecs
def test_the_size_limit_is_exact(codec):
    def frame_of(size):
        overhead = len(codec().encode(Frame(schema.Ping(), bytes(100_000)))) - 100_000
        return codec().encode(Frame(schema.Ping(), bytes(size - overhead)))

    assert len(decode(codec, frame_of(DEFAULT_MAX_FRAME_BYTES) * 2)) == 2
    with pytest.raises(ProtocolError, match="limit of 5,253,120"):
        decode(codec, frame_of(DEFAULT_MAX_FRAME_BYTES + 1))


@pytest.mark.parametrize(
    ("codec", "data", "complaint"),
    [
        (PulsarCodec, b"\xff\xff\xff\xff", "over the limit"),
        (PulsarCodec, bytes(4), "too short"),
        (PulsarCodec, struct.pack(">II", 4, 9), "longer than its frame"),
        (PulsarCodec, pulsar_frame(b""), "required field type"),
        (PulsarCodec, pulsar_frame(b"\xff\xff"), "cannot be decoded"),
        (PulsarCodec, pulsar_frame(b"\x08\x0d"), "has no body"),
        (PulsarCodec, pulsar_frame(b"\x08\x0d\x6a\x00"), "required field success.request_id"),
        (PulsarCodec, pulsar_frame(b"\x08\x03\x1a\x03\x0a\x01\xff"), "not UTF-8"),
        (MsgpackCodec, b"\xc1", "not valid msgpack"),
        (MsgpackCodec, b"\x91" * 5000, "not valid msgpack"),
        (MsgpackCodec, b"\xdd\xff\xff\xff\xff", "not valid msgpack"),
        (MsgpackCodec, msgpack.packb({1: 2}), "not valid msgpack"),
        (MsgpackCodec, msgpack.packb("hello"), "not a pair"),
        (MsgpackCodec, msgpack.packb([{"type": "ping"}, b""]), "cannot be decoded"),
        (MsgpackCodec, msgpack.packb([{"type": 13, "success": {}}, b""]), "required field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_without_waiting_for_more(codec, data, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        list(codec().feed(data))


def test_only_the_first_of_many_missing_fields_is_named():
    empty_segment = bytes.fromhex("0847 ba04 08 0801 1204 0800 1200")
    with pytest.raises(ProtocolError) as caught:
        decode(PulsarCodec, pulsar_frame(empty_segment * 1000))
    assert str(caught.value).endswith("field scalable_topic_update.dag.segments.segment_id")


@pytest.mark.parametrize(
    ("codec", "unknown_type", "unknown_field"),
    [
        (PulsarCodec, pulsar_frame(b"\x08\x63"), pulsar_frame(b"\x08\x0d\x6a\x04\x08\x07\x78\x01")),
        (
            MsgpackCodec,
            msgpack.packb([{"type": 99, "novelty": {}}, b""]),
            msgpack.packb([{"type": 13, "success": {"request_id": 7, "novelty": 1}}, b""]),
        ),
    ],
)
def test_what_a_newer_peer_adds_is_passed_over(codec, unknown_type, unknown_field):
    unknown, known = decode(codec, unknown_type + unknown_field)
    assert unknown.command.type == 99
    assert known.command.request_id == 7
