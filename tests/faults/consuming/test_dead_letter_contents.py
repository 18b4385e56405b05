"""A dead letter keeps its message's keys and schema, and is encrypted if it must be."""

import copy
import pickle
from dataclasses import dataclass, make_dataclass

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from dagwatch.schemas import Auto, Avro, String
from tests.faults.consuming.test_dead_letters import DEAD, all_acknowledged, reject, working
from tests.support.entries import watching_entries
from tests.support.keys import key_pair
from tests.support.waiting import take, until


@dataclass
class Order:
    total: int


Noted = make_dataclass(
    "Order", [("a_note", str | None), ("total", int)], namespace={"a_note": None}, kw_only=True
)


async def send(client, value, of=None, topic="orders", **options):
    async with client.open_producer(topic, schema=of, create=True) as producer:
        await producer.send(value, **options)


async def letters(client, count, **options):
    async with client.open_checkpoint_consumer("dead", **options) as reader:
        found = await take(reader, count, ack=False)
    return sorted(found, key=lambda letter: letter.properties.get("ORIGIN_MESSAGE_ID", ""))


async def fail_all(sim, client):
    async with working(client):
        await all_acknowledged(sim)


async def test_a_letter_has_all_the_keys_of_its_message(sim, client):
    sim.create("dead", 4)  # the simulator fails a letter in the wrong segment or bucket
    keys = [(b"\xff", None), ("k", b"\x00"), (None, b"o"), (b"k", b"")]
    for key, ordering_key in keys:
        await send(client, b"poison", key=key, ordering_key=ordering_key)
    await fail_all(sim, client)
    assert {(m.key, m.key_bytes, m.ordering_key) for m in await letters(client, 4)} == {
        ("/w==", b"\xff", None),
        ("k", b"k", b"\x00"),
        (None, None, b"o"),
        ("aw==", b"k", b""),
    }


@pytest.mark.parametrize("reader", [None, Avro(Order)], ids=["bytes", "typed"])
async def test_a_letter_has_its_writers_schema_under_the_version_of_its_own_topic(
    sim, tap, client, reader
):
    await send(client, Order(0), Avro(Order))
    async with client.open_stream_consumer("orders", "work") as consumer:
        await take(consumer, 1)
    async with client.open_producer("orders", schema=Avro(Noted)) as producer:
        await producer.enqueue_many([Noted(a_note="n", total=1)] * 3)
    await send(client, Order(2), Avro(Order))
    await send(client, b"bare", properties={"ORIGIN_SCHEMA_VERSION": "7"})
    opening = client.open_stream_consumer("orders", "work", dead_letter=DEAD, schema=reader)
    async with opening as consumer, trio.open_nursery() as nursery:
        nursery.start_soon(consumer.process, reject)
        await all_acknowledged(sim)
        consumer.stop()
    assert sum(each.HasField("schema_version") for each in tap.requests(schema.GetSchema)) == 2
    assert len(tap.requests(schema.GetOrCreateSchema)) == 2
    assert [
        (each.value, each.schema_version, each.properties.get("ORIGIN_SCHEMA_VERSION"))
        for each in await letters(client, 5, schema=Auto())
    ] == [
        *[({"a_note": "n", "total": 1}, 0, "1")] * 3,
        ({"total": 2}, 1, "0"),
        (b"bare", None, None),
    ]


async def test_a_schema_that_the_topic_refuses_leaves_bare_bytes(sim, client, caplog):
    await send(client, "text", String(), topic="dead")
    await send(client, Order(1), Avro(Order))
    await fail_all(sim, client)
    _, letter = await letters(client, 2)
    assert (letter.value, letter.schema_version) == (b"\x02", None)
    assert letter.properties["ORIGIN_SCHEMA_VERSION"] == "0"
    assert "dead letters are stored as bare bytes" in caplog.text


async def test_a_letter_under_way_gets_its_version_anew_at_each_attach(sim, tap, client):
    await send(client, Noted(total=0), Avro(Noted), topic="dead")
    await send(client, Order(1), Avro(Order))
    with watching_entries(tap) as written:
        written.lose = lambda _: True
        async with working(client):
            await until(lambda: written)
            written.lose = lambda _: False
            with tap.outage():
                async with dagwatch.open_admin(sim.admin_url) as admin:
                    await admin.delete_schemas("dead")
            await all_acknowledged(sim)
    _, letter = await letters(client, 2, schema=Auto())
    assert (int.from_bytes(written[0].schema_version), letter.schema_version) == (1, 3)
    assert letter.value == {"total": 1}


@pytest.mark.parametrize("kind", [schema.GetSchema, schema.GetOrCreateSchema])
@pytest.mark.parametrize(
    ("code", "version"), [(ServerError.ServiceNotReady, 0), (ServerError.AuthorizationError, None)]
)
async def test_a_letter_waits_for_its_schema_through_an_outage_but_not_for_a_permission(
    sim, tap, client, kind, code, version
):
    async with working(client):
        with tap.refusing_requests(kind, code):
            await send(client, Order(1), Avro(Order))
            await trio.sleep(100)
            assert len(sim.messages("dead")) == (version is None)
        await all_acknowledged(sim)
    assert [each.schema_version for each in await letters(client, 1)] == [version]


async def test_under_enforcement_typed_letters_pass_and_a_bare_one_fails_loudly(sim, tap, client):
    sim.create("dead")
    sim.set_policies("dead", is_schema_validation_enforced=True)
    async with working(client):
        for number in range(2):  # the first gives the topic a schema, and the second reconnects
            await send(client, Order(number), Avro(Order))
            await all_acknowledged(sim)
            tap.cut()
            await trio.sleep(1)
    assert [each.value for each in await letters(client, 2, schema=Avro(Order))] == [
        Order(0),
        Order(1),
    ]
    await send(client, b"bare")
    async with client.open_stream_consumer("orders", "work", dead_letter=DEAD) as consumer:
        with pytest.raises(dagwatch.SendError, match=r"schemaValidationEnforced.*has none"):
            await consumer.process(reject)
    assert (sim.backlog("orders", "work"), len(sim.messages("dead"))) == (1, 2)


async def test_an_encrypted_letter_shows_nothing_and_is_found_before_a_resend(
    sim, tap, client, caplog
):
    def handle(message):
        raise ValueError(message.value)

    ours, theirs = key_pair("p256"), key_pair("p256", "review")
    async with client.open_producer("orders", encrypt={"ops": ours.public}) as producer:
        await producer.send(b"secret value", properties={"note": "secret note"})
    dead = dagwatch.DeadLetter("dead", encrypt={"review": theirs.public})
    sim.create("dead")
    sim.set_policies("dead", encryption_required=True)
    opening = client.open_queue_consumer(
        "orders", "work", dead_letter=dead, decrypt={"ops": ours.private}
    )
    with watching_entries(tap) as written:
        async with opening as consumer, trio.open_nursery() as nursery:
            nursery.start_soon(consumer.process, handle)
            with tap.on_reply(schema.SendReceipt):
                await until(lambda: sim.messages("dead"))
                tap.cut()
            await all_acknowledged(sim)
            consumer.stop()
    assert [b"secret" in frame.entry for frame in written.frames] == [False]
    assert "secret" not in caplog.text
    (letter,) = await letters(client, 1, decrypt={"review": theirs.private})
    assert (letter.value, letter.properties["note"]) == (b"secret value", "secret note")
    assert letter.properties["ERROR"] == "ValueError"


def test_the_option_with_keys_is_a_value_that_does_not_show_them():
    keys = {"review": key_pair("p256").public}
    dead = dagwatch.DeadLetter("dead", encrypt=keys)
    assert {dead, pickle.loads(pickle.dumps(dead)), copy.deepcopy(dead)} == {dead}
    keys.clear()
    assert (dead != DEAD, list(dead.encrypt), "KEY" in repr(dead)) == (True, ["review"], False)
    with pytest.raises(TypeError, match="encrypt must be a mapping of names to public keys"):
        dagwatch.DeadLetter("dead", encrypt="-----BEGIN PUBLIC KEY-----")
