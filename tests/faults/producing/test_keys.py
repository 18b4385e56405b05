"""Binary keys and ordering keys choose the segment and the bucket, and arrive as they were sent."""

import base64

import pytest
import trio

import dagwatch
from dagwatch._model.routing import classic_partition, hash_key, java_string_hash
from dagwatch._protocol import schema
from tests.support.entries import watching_entries
from tests.support.traffic import segment_of
from tests.support.waiting import take

BINARY = [bytes([0xFF, number]) for number in range(24)]


def numbers_by_ordering_key(messages):
    found = {}
    for message in messages:
        found.setdefault(message.ordering_key, []).append(int(message.value))
    return found


async def test_the_bytes_of_a_key_or_else_the_ordering_key_choose_the_segment(sim, client):
    sim.create("wide", 4)  # the simulator also fails a message in the wrong bucket
    async with client.open_producer("wide") as producer:
        for key in (b"a", b"b", b"c", b"", bytearray(b"e"), memoryview(b"f")):
            text = bytes(key).decode()
            ids = [
                await producer.send(b"", key=text),
                await producer.send(b"", key=key),
                await producer.send(b"", ordering_key=key),
                await producer.send(b"", key="other", ordering_key=text),
            ]
            assert len(set(map(segment_of, ids))) == 1
    async with client.open_queue_consumer("wide", "work") as consumer:
        keys = {(m.key, m.key_bytes, m.ordering_key) for m in await take(consumer, 24)}
    expected = {("a", b"a", None), ("YQ==", b"a", None), (None, None, b"a")}
    assert keys >= {*expected, ("other", b"other", b"a"), ("", b"", None), (None, None, b"")}


async def test_other_keys_keep_their_order_through_a_hand_over_and_a_size_limit(sim, tap, client):
    sim.set_policies("orders", max_message_size=600)
    async with client.open_producer("orders") as producer:
        for number in range(6):
            with tap.on_request(schema.Send):
                for key in BINARY:
                    await producer.enqueue(b"%d" % number, key=f"k{number}", ordering_key=key)
                    await producer.enqueue(b"%d" % number, key=key, properties={"a": "b"})
                await trio.sleep(0.1)
            if number in (1, 3):
                sim.split("orders", number // 2)
        tap.cut()
    async with client.open_checkpoint_consumer("orders", stop_at_end=True) as reader:
        received = [message async for message in reader]
    ordered = numbers_by_ordering_key(each for each in received if each.ordering_key)
    assert ordered == {key: list(range(6)) for key in BINARY}
    for key in BINARY:
        assert [int(m.value) for m in received if m.key_bytes == key] == list(range(6))


async def test_the_pieces_of_a_divided_batch_go_by_their_ordering_key_at_a_seal(sim, tap, client):
    def pass_only_what_is_refused(line, frame):
        if len(frame.entry) > 600:
            line.to_broker(frame)

    sim.set_policies("orders", max_message_size=600)
    async with client.open_producer("orders") as producer:
        with tap.on_request(schema.Send, pass_only_what_is_refused):
            for number in range(16):
                await producer.enqueue(b"%100d" % number, key=f"k{number}", ordering_key=b"o")
            await trio.sleep(0.1)
        sim.split("orders", 0)
    stored = sim.messages("orders")
    assert [int(each.value) for each in stored] == list(range(16))
    assert len({each.segment_id for each in stored}) == 1


async def test_under_a_lowered_limit_a_message_that_its_ordering_key_overtook_fails(sim, producer):
    await producer.send(bytes(2000))
    sim.set_policies("orders", max_message_size=1000)
    with sim.latency(0.1):
        refused = [await producer.enqueue(bytes(600), key=k, ordering_key=b"o") for k in "ab"]
        await trio.sleep(0.05)
        await producer.send(b"overtakes", key="c", ordering_key=b"o")
        for receipt in refused:
            with pytest.raises(dagwatch.SendError, match="a later message of its key went ahead"):
                await receipt.wait()


@pytest.mark.parametrize(
    ("hashing", "hash_of"), [("murmur3", hash_key), ("java_string", java_string_hash)]
)
async def test_a_classic_partition_goes_by_the_text_of_the_key(sim, client, hashing, hash_of):
    sim.create_classic("old", 5)
    async with client.open_producer("old", classic_hashing=hashing) as producer:
        for key in BINARY[:8]:
            text = base64.b64encode(key)
            ids = [
                await producer.send(b"", key=key),
                await producer.send(b"", key=text.decode(), ordering_key=b"other"),
                await producer.send(b"", ordering_key=key),
            ]
            assert set(map(segment_of, ids)) == {classic_partition(hash_of(text), 5)}


async def test_a_classic_entry_names_the_keys_that_key_shared_goes_by(sim, tap, client):
    sim.create_classic("old")
    with watching_entries(tap) as written:
        async with client.open_producer("old") as producer:
            for key, ordering_key in [(b"\xff", None), ("a", b"1"), ("b", b"1"), ("c", b"2")] * 2:
                await producer.enqueue(b"", key=key, ordering_key=ordering_key)
    assert [
        (m.num_messages_in_batch, m.partition_key, m.partition_key_b64_encoded, m.ordering_key)
        for m in written
    ] == [(2, "/w==", True, b""), (4, "", False, b"1"), (2, "c", False, b"2")]


async def test_a_list_may_have_properties_and_binary_keys_and_exceed_the_buffer(client, consumer):
    properties = [{"n": str(number)} if number % 2 else None for number in range(24)]
    async with client.open_producer("orders", max_buffer_bytes=8192) as producer:
        await producer.enqueue_many([bytes(300)] * 24, keys=BINARY, properties=iter(properties))
        assert producer.statistics().pending_bytes <= 8192
    received = {each.key_bytes: each.properties or None for each in await take(consumer, 24)}
    assert received == dict(zip(BINARY, properties, strict=True))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"properties": {"a": "b", "c": "d"}}, TypeError, "properties must be a list of them"),
        ({"properties": [None]}, ValueError, "2 values but 1 properties"),
        ({"properties": [None, {"a": 1}]}, TypeError, "at index 1: the property 'a' must be"),
        ({"keys": [b"a", 7]}, TypeError, "at index 1: key must be a str or bytes, not int"),
    ],
)
async def test_a_bad_list_queues_nothing(sim, producer, arguments, error, text):
    with pytest.raises(error, match=text):
        await producer.enqueue_many([b"0", b"1"], **arguments)
    await producer.flush()
    assert sim.messages("orders") == []


async def test_a_bad_ordering_key_is_named_and_a_failure_has_the_text_of_its_key(sim, producer):
    with pytest.raises(TypeError, match="ordering_key must be a str or bytes, not int"):
        await producer.send(b"", ordering_key=7)
    with pytest.raises(ValueError, match="ordering_key cannot be written as UTF-8"):
        await producer.send(b"", ordering_key="\ud800")
    with sim.outage(), pytest.raises(dagwatch.SendError) as caught:
        await producer.send(b"", key=b"\xff")
    assert caught.value.key == "/w=="
