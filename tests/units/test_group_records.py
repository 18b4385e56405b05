import json
from pathlib import Path

import google_crc32c
import pytest

from dagwatch import Checkpoint, CheckpointError
from dagwatch._checkpoint.position import Incomplete, ReadPosition, SegmentState
from dagwatch._checkpoint.records import Origin, Record, decode_record, encode_record

VECTORS = Path(__file__).parent.parent / "vectors"
# It was written for the first release that had groups. It must always open, and is never remade.
VERSION_1 = (VECTORS / "group-record-v1.bin").read_bytes()
PLACE = "mirror", "topic://public/default/orders", 3
POSITION = ReadPosition((15, 3), 6, 399, (15, 3), (Incomplete((14, 0), 1767225670000),))
ITS_RECORD = Record(
    *PLACE, SegmentState(POSITION, False, 1767225660000), Origin(1767225000000, (0, 2))
)


def sealed(body, version=1):
    data = b"DWGR" + version.to_bytes(2) + body
    return data + google_crc32c.value(data).to_bytes(4)


def changed(**fields):
    return sealed(json.dumps(json.loads(VERSION_1[6:-4]) | fields).encode())


def test_version_1_opens_whole_and_is_what_is_written():
    assert decode_record(VERSION_1, *PLACE) == ITS_RECORD
    assert encode_record(ITS_RECORD) == VERSION_1


def test_a_field_that_a_later_release_adds_is_passed_over():
    assert decode_record(changed(later=1), *PLACE) == ITS_RECORD


def test_every_cut_and_every_changed_byte_is_called_damage():
    for at in range(len(VERSION_1)):
        flipped = VERSION_1[:at] + bytes([VERSION_1[at] ^ 0x10]) + VERSION_1[at + 1 :]
        for data in (VERSION_1[:at], flipped, VERSION_1 + b"\n"):
            with pytest.raises(CheckpointError, match=r"segment 3 of .*orders is damaged"):
                decode_record(data, *PLACE)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (sealed(b"anything", version=2), "newer version 2.*upgrade"),
        (changed(group="audit"), "of the group 'audit', not 'mirror'"),
        (changed(topic="topic://public/default/refunds"), "is of topic://public/default/refunds"),
        (encode_record(ITS_RECORD._replace(segment_id=4)), "is of segment 4"),
        ((VECTORS / "checkpoint-v1.bin").read_bytes(), "is a Checkpoint"),
        (VERSION_1.decode("latin-1"), "is str; .* binary data"),
        ((VERSION_1,), "is tuple; load must return the very bytes"),
        (changed(group=None), "damaged"),
        (changed(segment=[]), "damaged"),
        (changed(origin={"start_ms": 0, "segments": []}), "damaged"),
        (changed(origin={"start_ms": True, "segments": [0]}), "damaged"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 60 else "",
)
def test_what_is_not_this_groups_record_is_refused_by_name(data, words):
    with pytest.raises(CheckpointError, match=words):
        decode_record(data, *PLACE)


def test_a_record_is_not_taken_for_a_checkpoint():
    with pytest.raises(CheckpointError, match="a group's record"):
        Checkpoint.from_bytes(VERSION_1)
