import json
from pathlib import Path

import pytest

from dagwatch._model.routing import CLASSIC_HASHES, classic_partition


@pytest.mark.parametrize(
    ("hashing", "file", "field"),
    [
        ("murmur3", "routing.json", "legacy_partition"),
        ("java_string", "routing.json", "java_string_partition"),
        ("boost", "boost-routing.json", "partition"),
    ],
)
def test_each_hashing_chooses_the_partitions_that_its_client_chose(hashing, file, field):
    vectors = json.loads((Path(__file__).parent.parent / "vectors" / file).read_bytes())
    hashes = [CLASSIC_HASHES[hashing](vector["key"].encode()) for vector in vectors["keys"]]
    chosen = [[classic_partition(h, n) for n in vectors["partition_counts"]] for h in hashes]
    assert chosen == [vector[field] for vector in vectors["keys"]]
