import json
from bisect import bisect_right
from pathlib import Path

import pytest

from dagwatch._model import routing
from dagwatch._model.names import TopicName
from dagwatch._protocol.layouts import decode_layout
from tests.support.layouts import PARTITION, dag, segment

VECTORS = json.loads((Path(__file__).parent.parent / "vectors/routing.json").read_bytes())
KEYS = VECTORS["keys"]
ORDERS = TopicName.parse("orders")


def test_keys_hash_as_in_the_java_client():
    hashes = [routing.hash_key(vector["key"].encode()) for vector in KEYS]
    assert hashes == [vector["hash"] for vector in KEYS]
    assert [each & routing.BUCKET_POINT_MASK for each in hashes] == [
        vector["bucket_hash"] for vector in KEYS
    ]


def test_a_key_goes_to_the_segment_that_holds_the_high_bits_of_its_hash():
    # A segment one hash wide for each key, so that being off by one shows.
    points = {vector["segment_hash"] for vector in KEYS}
    starts = sorted({0, *points, *(point + 1 for point in points)} - {65536})
    ends = [start - 1 for start in starts[1:]] + [65535]
    layout = decode_layout(ORDERS, dag(*map(segment, starts, starts, ends)))
    assert [layout.segment_for(v["key"]).id for v in KEYS] == [v["segment_hash"] for v in KEYS]


@pytest.mark.parametrize(("column", "count"), list(enumerate(VECTORS["partition_counts"])))
def test_a_key_goes_to_the_partition_that_the_java_client_chooses(column, count):
    partitions = [segment(n, legacy_topic_name=PARTITION(n)) for n in reversed(range(count))]
    layout = decode_layout(ORDERS, dag(*partitions))
    assert layout.classic
    chosen = [layout.segment_for(vector["key"]).id for vector in KEYS]
    assert chosen == [vector["legacy_partition"][column] for vector in KEYS]


@pytest.mark.parametrize("splits", [(), (1,), (0xFFFF,), (100, 101, 0x8000)])
def test_a_split_point_is_the_first_of_its_bucket(splits):
    expected = [bisect_right(splits, point) for point in range(0x10000)]
    assert list(routing.buckets_by_point(splits)) == expected
