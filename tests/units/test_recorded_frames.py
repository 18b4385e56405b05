"""Frames recorded between Pulsar 5.0.1 and its Java client."""

import json
from pathlib import Path

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from dagwatch._model.names import TopicName
from dagwatch._protocol import codes
from dagwatch._protocol.entries import decode_batch, pack_entry, unpack_entry
from dagwatch._protocol.frames import wrap
from dagwatch._protocol.layouts import decode_layout
from dagwatch._protocol.msgpack_codec import MsgpackCodec
from dagwatch._protocol.pulsar_codec import PulsarCodec

FRAMES = json.loads((Path(__file__).parent.parent / "vectors/frames.json").read_bytes())["frames"]
ENUMS = {
    "error": {code.name.upper(): code for code in codes.ServerError},
    "response": codes.LookupResult.__members__,
    "state": codes.SegmentState.__members__,
    "subType": codes.SubType.__members__,
    "initialPosition": codes.InitialPosition.__members__,
    "ack_type": codes.AckType.__members__,
    "compression": codes.Compression.__members__,
    "producer_access_mode": {"SHARED": 0},
    "consumer_type": {"STREAM": 0},
    "keySharedMode": {"STICKY": 1},
}


def each(vectors):
    return pytest.mark.parametrize("vector", vectors, ids=lambda vector: vector["name"])


def decode(vector):
    (frame,) = PulsarCodec().feed(bytes.fromhex(vector["hex"]))
    return frame


def as_recorded(value, field=None):
    if isinstance(value, Message):
        return {field.name: as_recorded(item, field) for field, item in value.ListFields()}
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if not isinstance(value, int | str):
        return [as_recorded(item, field) for item in value]
    is_signed_by_us = field.type == FieldDescriptor.TYPE_INT64 and field.name.endswith("Id")
    return value % 2**64 if is_signed_by_us else value


def with_enum_numbers(value, name=None):
    if isinstance(value, dict):
        return {name: with_enum_numbers(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_enum_numbers(item) for item in value]
    return ENUMS[name][value.upper()] if name in ENUMS else value


@each(FRAMES)
def test_a_frame_decodes_to_the_recorded_fields(vector):
    command = decode(vector).command
    assert [field.name for field, _ in wrap(command).ListFields()][1] == vector["type"].lower()
    assert as_recorded(command) == with_enum_numbers(vector["command"])


@each([vector for vector in FRAMES if vector["round_trip"]])
def test_a_frame_encodes_to_the_recorded_bytes_even_after_crossing_the_other_wire(vector):
    (frame,) = MsgpackCodec().feed(MsgpackCodec().encode(decode(vector)))
    assert PulsarCodec().encode(frame).hex() == vector["hex"]


@each([vector for vector in FRAMES if "messages" in vector])
def test_an_entry_holds_the_recorded_messages(vector):
    entry = decode(vector).entry
    metadata, payload = unpack_entry(entry)
    assert as_recorded(metadata) == with_enum_numbers(vector["metadata"])
    assert payload.hex() == vector["payload_hex"]
    assert entry.endswith(pack_entry(metadata, payload))

    keys, values, extras = decode_batch(metadata, payload)
    assert len(values) == len(vector["messages"])
    for index, message in enumerate(vector["messages"]):
        about, value = message.get("metadata", vector["metadata"]), message["value"]
        assert values[index] == (value and value["text"].encode() * value["repeat"])
        assert keys[index] == about["partition_key"]
        properties = {pair["key"]: pair["value"] for pair in about.get("properties", [])}
        assert extras.get(index, ({}, 0))[:2] == (properties, about.get("event_time", 0))


@pytest.mark.parametrize(
    ("name", "epoch", "classic", "active", "parents_of_first_active"),
    [
        ("layout_initial", 0, False, [0], ()),
        ("layout_split_merge_rebucket", 3, False, [4], (3,)),
        ("layout_pruned", 3, False, [3, 4, 2], (1,)),
        ("layout_synthetic", 0, True, [0, 1, 2], ()),
        ("layout_migrated", 0, False, [3, 4, 5], (0, 1, 2)),
    ],
)
def test_a_recorded_layout_is_valid(name, epoch, classic, active, parents_of_first_active):
    update = decode(next(vector for vector in FRAMES if vector["name"] == name)).command
    layout = decode_layout(TopicName.parse(update.resolved_topic_name), update.dag)
    assert (layout.epoch, layout.classic) == (epoch, classic)
    assert [segment.id for segment in layout.active] == active
    assert layout.active[0].parents == parents_of_first_active
