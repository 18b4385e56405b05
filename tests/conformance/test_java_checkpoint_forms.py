"""Each form that a position takes in the Java client's checkpoints, written out from its format."""

import pickle
import struct

import pytest

import broker_sim
import dagwatch
from dagwatch import Checkpoint

MINUS_ONE, LARGEST = "ff" * 9 + "01", "ff" * 8 + "7f"


def java_bytes(positions):
    """The fields: 08 ledger, 10 entry, 18 partition, 20 index in the batch, 30 the batch's size."""
    ids = {number: bytes.fromhex(fields) for number, fields in positions.items()}
    parts = (struct.pack(">qI", number, len(each)) + each for number, each in ids.items())
    return struct.pack(">BI", 0, len(ids)) + b"".join(parts)


def positions_in(checkpoint):
    segments = checkpoint._state.segments
    return {number: (*s.position.entry_id, s.position.last_index) for number, s in segments.items()}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({}, {}),
        ({4: "0811 1009 3000"}, {4: (17, 9, -1)}),
        ({4: "0811 1009 1804 3000"}, {4: (17, 9, -1)}),
        ({4: "0811 1009 2002 3007"}, {4: (17, 9, 2)}),
        ({4: f"08{MINUS_ONE} 10{MINUS_ONE} 3000"}, {4: (-1, -1, 2**31 - 1)}),
        ({2**63 - 1: f"08{LARGEST} 108080808010"}, {2**63 - 1: (2**63 - 1, 2**32, -1)}),
        ({9: "0801 1002", 0: "0803 1004 2000"}, {0: (3, 4, 0), 9: (1, 2, -1)}),
        ({4: "0811 1009 3000 3a06 0811 1007 3000"}, {4: (17, 9, -1)}),
        ({-1: "0811 1009 3000"}, {-1: (17, 9, -1)}),
        ({4: f"08{LARGEST} 10{LARGEST} 3000"}, {4: (2**63 - 1, 2**63 - 1, -1)}),
    ],
    ids=[
        *("none", "alone", "in a partition", "in a batch", "unread", "large", "unsorted"),
        *("chunked", "in no segment", "latest"),
    ],
)
def test_a_position_is_read_with_its_meaning_and_written_back_unchanged(written, meant):
    checkpoint = Checkpoint.from_java(java_bytes(written))
    assert positions_in(checkpoint) == meant
    for each in (checkpoint, pickle.loads(pickle.dumps(checkpoint))):
        assert each.to_java() == java_bytes(written)
    assert positions_in(Checkpoint.from_java(Checkpoint(checkpoint._state).to_java())) == meant


@pytest.mark.parametrize("positions", [{0: f"08{LARGEST} 10{LARGEST}"}, {-1: "0811 1009"}])
async def test_a_position_that_no_topic_can_have_is_refused_at_the_open(positions):
    start = Checkpoint.from_java(java_bytes(positions))
    async with (
        broker_sim.open_simulator(in_memory=True) as sim,
        dagwatch.open_client(sim.url) as client,
    ):
        sim.create("orders")
        with pytest.raises(dagwatch.CheckpointError, match="of another topic"):
            async with client.open_checkpoint_consumer("orders", start=start):
                pass
