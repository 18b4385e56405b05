"""Each form that the Java client's message ids take, written out from its format."""

import copy
import pickle
import struct

import pytest

import broker_sim
import dagwatch
from dagwatch import MessageId

MINUS_ONE, LARGEST, LEAST = "ff" * 9 + "01", "ff" * 8 + "7f", "80" * 9 + "01"
ABSENT = struct.pack(">i", -1)
ALONE, IN_A_BATCH = "0811 1009 3000", "0811 1009 2002 3007"


def sized(data):
    return struct.pack(">i", len(data)) + data


def place(segment_id, fields):
    """The fields: 08 ledger, 10 entry, 18 partition, 20 index in the batch, 30 the batch's size."""
    return struct.pack(">q", segment_id) + sized(bytes.fromhex(fields))


def counted(*items):
    return struct.pack(">i", len(items)) + b"".join(items)


NO_MORE = counted() + ABSENT + ABSENT
POSITIONS = counted(place(9, ALONE), place(4, IN_A_BATCH), place(2, f"08{LARGEST} 10{LARGEST}"))
TOPIC = sized("topic://shop/live/größen".encode())
FORMS = {
    "alone": (place(4, ALONE) + NO_MORE, "4:17:9:0"),
    "in a partition": (place(4, "0811 1009 18ffffffff07 3000") + NO_MORE, "4:17:9:0"),
    "in a batch": (place(4, IN_A_BATCH) + NO_MORE, "4:17:9:2"),
    "in a batch of no size": (place(4, "0811 1009 1804 2002 3000") + NO_MORE, "4:17:9:2"),
    "chunked": (place(4, f"{ALONE} 3a06 0811 1007 3000") + NO_MORE, "4:17:9:0"),
    "large": (place(2**63 - 1, "088080808010 1009 3000") + NO_MORE, f"{2**63 - 1}:{2**32}:9:0"),
    "with positions": (place(4, IN_A_BATCH) + POSITIONS + ABSENT + ABSENT, "4:17:9:2"),
    "with a topic": (place(4, ALONE) + counted() + TOPIC + ABSENT, "4:17:9:0"),
    "with an empty topic name": (place(4, ALONE) + counted() + sized(b"") + counted(), "4:17:9:0"),
    "of a namespace": (
        place(4, ALONE) + POSITIONS + TOPIC + counted(TOPIC + POSITIONS, sized(b"t") + counted()),
        "4:17:9:0",
    ),
    "without its later parts": (place(4, ALONE), "4:17:9:0"),
}
WITHOUT_A_MESSAGE = {
    "earliest": (place(-1, f"08{MINUS_ONE} 10{MINUS_ONE} 3000") + NO_MORE, "-1:-1:-1:0"),
    "latest": (place(-1, f"08{LARGEST} 10{LARGEST}") + NO_MORE, f"-1:{2**63 - 1}:{2**63 - 1}:0"),
    "a dropped duplicate": (place(0, f"08{MINUS_ONE} 10{MINUS_ONE} 3000") + NO_MORE, "0:-1:-1:0"),
    "latest of one": (place(0, f"08{LARGEST} 10{LARGEST}"), f"0:{2**63 - 1}:{2**63 - 1}:0"),
    "least": (place(-(2**63), f"08{LEAST} 1009 3000") + NO_MORE, f"{-(2**63)}:{-(2**63)}:9:0"),
}


@pytest.mark.parametrize("form", FORMS | WITHOUT_A_MESSAGE)
def test_an_id_is_read_with_its_meaning_and_written_back_unchanged(form):
    data, meant = (FORMS | WITHOUT_A_MESSAGE)[form]
    read = MessageId.from_java(data)
    copies = [pickle.loads(pickle.dumps(read, protocol)) for protocol in range(6)]
    assert {(str(each), each.to_java()) for each in (read, copy.copy(read), *copies)} == {
        (meant, data)
    }


def test_what_java_keeps_in_an_id_takes_no_part_in_equality():
    ids = {MessageId.from_java(FORMS[form][0]) for form in ("in a batch", "with positions")}
    assert ids == {MessageId.parse("4:17:9:2")}


def test_the_pickle_of_an_id_with_javas_bytes_is_pinned():
    data = place(4, IN_A_BATCH)
    stored = (
        b"\x80\x03cdagwatch\nMessageId\nq\x00)\x81q\x01]q\x02(K\x04K\x11K\tK\x02K\x00C\x14"
        + data
        + b"q\x03eb."
    )
    assert pickle.dumps(MessageId.from_java(data), 3) == stored
    assert pickle.loads(stored).to_java() == data


async def test_a_fetch_says_why_it_finds_nothing_for_an_id_that_names_no_message():
    async with (
        broker_sim.open_simulator(in_memory=True) as sim,
        dagwatch.open_client(sim.url) as client,
    ):
        sim.create("orders")
        for data, _ in WITHOUT_A_MESSAGE.values():
            with pytest.raises(dagwatch.MessageNotFoundError, match="earliest or latest"):
                await client.fetch("orders", MessageId.from_java(data))
