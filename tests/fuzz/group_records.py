"""The parser of a checkpoint group's records, as `targets.py` needs it."""

from pathlib import Path

import google_crc32c

from dagwatch import CheckpointError
from dagwatch._checkpoint.records import decode_record, encode_record

_VECTOR = Path(__file__).parent.parent / "vectors/group-record-v1.bin"
_PLACE = "mirror", "topic://public/default/orders", 3


def _check(data):
    try:
        record = decode_record(data, *_PLACE)
    except CheckpointError:
        return False
    assert decode_record(encode_record(record), *_PLACE) == record
    assert not record.state.is_beyond(record.state)
    assert record.origin.includes(record.origin.segment_ids[0])
    return True


def check(body):
    data = b"DWGR\x00\x01" + body
    return _check(body) | _check(data + google_crc32c.value(data).to_bytes(4))


def seeds():
    stored = _VECTOR.read_bytes()
    return [stored, stored[6:-4]]
