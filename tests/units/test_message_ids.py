import copy
import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dagwatch import MessageId

# Written by the Java client.
VECTORS = json.loads((Path(__file__).parent.parent / "vectors/java-message-ids.json").read_bytes())
EARLIEST, LATEST, IN_A_BATCH, WITH_POSITIONS, CHUNKED, ALONE = (
    bytes.fromhex(each["id_hex"]) for each in VECTORS
)
LONGS = st.integers(0, 2**63 - 2)
NUMBERS = st.tuples(LONGS, LONGS, LONGS, st.integers(0, 2**31 - 1))


def parse(numbers):
    return MessageId.parse(":".join(map(str, numbers)))


@given(NUMBERS, NUMBERS)
def test_ids_sort_as_their_numbers_do_and_come_back_from_text_and_from_java(left, right):
    first, second = parse(left), parse(right)
    assert (first < second, first >= second) == (left < right, left >= right)
    assert MessageId.parse(str(first)) == MessageId.from_java(first.to_java()) == first


def test_the_order_is_by_number_and_only_among_ids():
    texts = ["2:9:9:9", "2:9:9:10", "2:9:10:0", "2:10:0:0", "10:0:0:0"]
    assert list(map(str, sorted(map(MessageId.parse, sorted(texts))))) == texts
    with pytest.raises(TypeError):
        assert MessageId.parse(texts[0]) < texts[1]


def test_text_is_read_as_people_save_it():
    assert MessageId.parse("\ufeff 1:2:3:4\r\n") == MessageId.parse("1:2:3:4")


@pytest.mark.parametrize(
    "text",
    ["", "1:2:3", "1:2:3:4:5", "1:2:3:-1", "1:2:3:+4", "1:2:3:1_0", "1:2:3:\u0664", "1: 2:3:4"],
)
def test_text_that_is_no_id_is_refused_with_the_form_of_one(text):
    with pytest.raises(ValueError, match="segment:ledger:entry:index"):
        MessageId.parse(text)


def test_a_refusal_is_short_and_printable_and_names_its_cause():
    with pytest.raises(ValueError, match="not a message id") as caught:
        MessageId.parse("\x1b[2J" + "9" * 10**6)
    assert len(str(caught.value)) < 200
    assert str(caught.value).isprintable()
    for text in (f"0:{2**63}:0:0", f"0:0:0:{2**31}"):
        with pytest.raises(ValueError, match="too large"):
            MessageId.parse(text)
    with pytest.raises(TypeError, match="must be a str, not bytes"):
        MessageId.parse(b"1:2:3:4")
    with pytest.raises(TypeError, match="is bytes, not str"):
        MessageId.from_java(ALONE.hex())


def test_each_form_of_javas_id_is_read():
    forms = IN_A_BATCH, WITH_POSITIONS, memoryview(CHUNKED), bytearray(ALONE), ALONE[:-12]
    read = [str(MessageId.from_java(each)) for each in forms]
    assert read == ["1:209:0:1", "1:209:0:1", "0:224:2:0", "0:297:0:0", "0:297:0:0"]


def test_the_parts_that_a_namespace_consumer_adds_are_passed_over():
    name, positions = b"\0\0\0\1t", WITH_POSITIONS[21:-8]
    data = WITH_POSITIONS[:-8] + name + b"\0\0\0\2" + 2 * (name + positions)
    assert MessageId.from_java(data) == MessageId.from_java(IN_A_BATCH)


def test_a_classic_clients_partition_is_the_segment():
    assert str(MessageId.from_java(bytes.fromhex("0811 1009 1804 2002 3007"))) == "4:17:9:2"
    assert str(MessageId.from_java(bytes.fromhex("0811 1009"))) == "0:17:9:0"


def test_a_partition_that_is_read_as_a_topic_of_its_own_goes_back_to_java_as_it_came():
    data = bytes.fromhex("0000000000000000 00000008 0811 1009 1807 3000 00000000 ffffffff ffffffff")
    assert MessageId.from_java(data).to_java() == data


def test_an_id_outside_a_batch_equals_ours_and_still_goes_back_to_java_as_it_came():
    alone, parsed = MessageId.from_java(ALONE), MessageId.parse("0:297:0:0")
    assert {alone} == {parsed}
    assert not alone < parsed
    copies = [pickle.loads(pickle.dumps(alone, protocol)) for protocol in range(6)]
    assert {each.to_java() for each in (alone, copy.deepcopy(alone), *copies)} == {ALONE}


def test_each_recorded_id_goes_back_to_java_as_it_came():
    for data in (EARLIEST, LATEST, IN_A_BATCH, WITH_POSITIONS, CHUNKED, ALONE):
        assert MessageId.from_java(data).to_java() == data


def test_damaged_bytes_and_false_counts_are_refused():
    whole_parts = 21, len(WITH_POSITIONS) - 8, len(WITH_POSITIONS) - 4
    cuts = [WITH_POSITIONS[:at] for at in range(len(WITH_POSITIONS)) if at not in whole_parts]
    counts = [
        ALONE[:at] + bytes.fromhex(count) + ALONE[at + 4 :]
        for at in (8, 19, 23, 27)
        for count in ("7fffffff", "80000000")
    ]
    for data in (*cuts, *counts, ALONE + b"\n", b"\x08\x11"):
        with pytest.raises(ValueError, match="damaged"):
            MessageId.from_java(data)
