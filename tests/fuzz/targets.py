"""Each parser under test. Any exception that comes out of a `check` is a finding.

An input holds no checksum. The check adds the right one, so that what lies behind it is reached.
"""

import json
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from dagwatch import Checkpoint, CheckpointError, ProtocolError
from dagwatch._consume.received_entry import ReceivedEntry
from dagwatch._model.names import TopicName
from dagwatch._protocol import schema
from dagwatch._protocol.batches import encode_extras
from dagwatch._protocol.codes import Compression
from dagwatch._protocol.compression import compress
from dagwatch._protocol.entries import (
    MAX_EXPANDED_BYTES,
    UnreadableEntryError,
    encode_batch,
    pack_entry,
    unpack_entry,
)
from dagwatch._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES, Frame, wrap
from dagwatch._protocol.layouts import decode_layout
from dagwatch._protocol.msgpack_codec import MsgpackCodec
from dagwatch._protocol.pulsar_codec import PulsarCodec
from tests.fuzz import auto_values, chunks, encryption, group_records, message_ids, mutations
from tests.fuzz.model_targets import MODEL_TARGETS

VECTORS = Path(__file__).parent.parent / "vectors"
ORDERS = TopicName.parse("orders")


class Target(NamedTuple):
    # Returns whether the input was accepted.
    check: Callable
    seeds: Callable
    mutate: Callable


def _decode(codec, data, piece):
    """The frames up to the first error, and whether there was none."""
    decoder, frames = codec(), []
    try:
        for at in range(0, len(data), piece):
            for frame in decoder.feed(data[at : at + piece]):
                frames.append(frame)
        decoder.finish()
    except ProtocolError as error:
        if len(str(error)) > 1000:
            raise AssertionError("the error grows with its input") from None
        return frames, False
    return frames, bool(frames)


def _check_stream(codec, data):
    frames, accepted = _decode(codec, data, len(data) + 1)
    assert _decode(codec, data, len(data) // 3 + 1) == (frames, accepted)
    for frame in frames:
        assert frame.command.IsInitialized()
        if isinstance(frame.command, schema.ScalableTopicUpdate):
            with suppress(ProtocolError):
                decode_layout(ORDERS, frame.command.dag).segment_for("key")
        if not isinstance(frame.command, schema.Envelope):
            assert list(codec().feed(codec().encode(frame))) == [frame]
    return accepted


def _framed(command):
    return struct.pack(">II", len(command) + 4, len(command)) + command


def check_pulsar_frames(data):
    return _check_stream(PulsarCodec, data) | _check_stream(PulsarCodec, _framed(data))


def check_websocket_frames(data):
    return _check_stream(MsgpackCodec, data)


def _recorded_frames():
    recorded = json.loads((VECTORS / "frames.json").read_bytes())["frames"]
    data = b"".join(bytes.fromhex(each["hex"]) for each in recorded)
    return [f for f in PulsarCodec().feed(data) if not isinstance(f.command, schema.Envelope)]


def _commands():
    return [wrap(frame.command).SerializeToString() for frame in _recorded_frames()]


def _pulsar_seeds():
    return _commands() + [PulsarCodec().encode(frame) for frame in _recorded_frames()]


def _websocket_seeds():
    return [MsgpackCodec().encode(frame) for frame in _recorded_frames()]


def _read(entry):
    with suppress(UnreadableEntryError):
        received = ReceivedEntry.of(schema.Message(), entry)
        assert received.permits > 0
        contents = received.decode()
        assert len(contents.keys) == len(contents.values) == received.permits
        return contents
    return None


def _compressed(metadata, payload, compression):
    metadata.compression, metadata.uncompressed_size = compression, len(payload)
    return pack_entry(metadata, compress(compression, payload))


def check_batches(data):
    _read(data)
    entry = b"\x0e\x01" + google_crc32c.value(data).to_bytes(4) + data
    contents = _read(entry)
    with suppress(UnreadableEntryError):
        metadata, payload = unpack_entry(entry)
        if metadata.compression == Compression.NONE:
            # Few changes to compressed bytes survive, so these are made first and compressed after.
            for compression in Compression:
                assert _read(_compressed(metadata, payload, compression)) == contents
    return contents is not None


def _batch_seeds():
    def metadata(count):
        return schema.MessageMetadata(
            producer_name="p", sequence_id=0, publish_time=1, num_messages_in_batch=count
        )

    payloads = [
        (3, encode_batch(["k", None, ""], [b"again " * 9, None, b""], {})),
        (1, encode_batch([None], [b""], {0: encode_extras({"a": "b"}, 1)})),
        (None, b"alone " * 9),
    ]
    ours = [_compressed(metadata(n), each, kind) for n, each in payloads for kind in Compression]
    entries = ours + [frame.entry for frame in _recorded_frames() if frame.entry]
    return [entry[6:] if entry.startswith(b"\x0e\x01") else entry for entry in entries]


def _mutate_batch(data, rng):
    first_message = 4 + int.from_bytes(data[:4])
    return mutations.of_prefixed(data, rng, rng.choice([0, first_message]))


def _check_checkpoint(parse, data):
    try:
        checkpoint = parse(data)
    except CheckpointError:
        return False
    assert Checkpoint.from_bytes(checkpoint.to_bytes()) == checkpoint
    exported = checkpoint.to_java()
    assert Checkpoint.from_java(exported).to_java() == exported
    return True


def check_checkpoints(body):
    _check_checkpoint(Checkpoint.from_bytes, body)
    accepted = False
    for version in (1, 2):
        data = b"DWCP" + version.to_bytes(2) + body
        checksum = google_crc32c.value(data).to_bytes(4)
        accepted |= _check_checkpoint(Checkpoint.from_bytes, data + checksum)
    return accepted


def check_java_checkpoints(data):
    return _check_checkpoint(Checkpoint.from_java, data)


def _checkpoint_seeds():
    stored = (VECTORS / "checkpoint-v1.bin").read_bytes()
    others = [
        (VECTORS / "checkpoint-v2.bin").read_bytes(),
        Checkpoint.from_java(b"\x02").to_bytes(),
    ]
    return [stored, *(each[6:-4] for each in [stored, *others])]


def _java_seeds():
    return [b"\x01", b"\x02", Checkpoint.from_bytes(_checkpoint_seeds()[0]).to_java()]


def _mutate_java(data, rng):
    return mutations.of_prefixed(data, rng, 13)


def check_largest(data):
    """The input, repeated up to each limit on size. What this tests is the cap on memory."""
    repeated = data * (DEFAULT_MAX_MESSAGE_BYTES // max(len(data), 1))
    # Joined protobuf messages merge, so their lists grow.
    accepted = _decode(PulsarCodec, _framed(repeated), 2**16)[1]
    _decode(MsgpackCodec, repeated[: 2**18], 2**16)
    with suppress(UnreadableEntryError):
        metadata, payload = unpack_entry(data)
        if payload and metadata.compression == Compression.NONE:
            times = MAX_EXPANDED_BYTES // len(payload)
            count = metadata.num_messages_in_batch * times
            metadata.num_messages_in_batch = min(max(count, 0), 2**31 - 1)
            accepted |= bool(_read(_compressed(metadata, payload * times, Compression.ZSTD)))
    return accepted


def _largest_seeds():
    layout = schema.ScalableTopicUpdate(session_id=1, dag=schema.Dag(epoch=0, segments=[{}]))
    empty_segment = wrap(layout).SerializePartialToString()
    long_list = b"\xdd" + (2**18).to_bytes(4)
    ping = MsgpackCodec().encode(Frame(schema.Ping()))
    return [*_commands(), *_batch_seeds(), empty_segment, long_list, ping]


def _mutate_largest(data, rng):
    return (_mutate_batch if data.startswith(b"\x00") else mutations.of_protobuf)(data, rng)


TARGETS = {
    "pulsar-frames": Target(check_pulsar_frames, _pulsar_seeds, mutations.of_protobuf),
    "websocket-frames": Target(check_websocket_frames, _websocket_seeds, mutations.of_msgpack),
    "batches": Target(check_batches, _batch_seeds, _mutate_batch),
    "checkpoints": Target(check_checkpoints, _checkpoint_seeds, mutations.of_json),
    "java-checkpoints": Target(check_java_checkpoints, _java_seeds, _mutate_java),
    "group-records": Target(group_records.check, group_records.seeds, mutations.of_json),
    "message-ids": Target(message_ids.check_message_ids, message_ids.seeds, message_ids.mutate),
    "chunks": Target(chunks.check_chunks, chunks.seeds, chunks.mutate),
    "encrypted": Target(encryption.check_entry, encryption.entry_seeds, encryption.mutate_entry),
    "pem": Target(encryption.check_pem, encryption.pem_seeds, encryption.mutate_pem),
    **{name: Target(*parts) for name, parts in MODEL_TARGETS.items()},
    "auto-values": Target(
        auto_values.check_value, auto_values.value_seeds, auto_values.mutate_value
    ),
    "protobuf-descriptors": Target(
        auto_values.check_descriptors, auto_values.descriptor_seeds, mutations.of_protobuf
    ),
    "protobuf-values": Target(
        auto_values.check_protobuf, auto_values.protobuf_seeds, mutations.of_protobuf
    ),
    "largest": Target(check_largest, _largest_seeds, _mutate_largest),
}
