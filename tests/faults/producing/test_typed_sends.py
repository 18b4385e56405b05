"""A producer's schema: its values, the version in its entries, and the refusals of a broker."""

from dataclasses import dataclass, make_dataclass

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from dagwatch.schemas import Auto, Int32, Json, Nullable, String
from tests.support.entries import watching_entries
from tests.support.traffic import stored_values
from tests.support.waiting import take


@dataclass
class Order:
    total: int


Noted = make_dataclass("Order", [("total", int), ("note", str | None, None)])
Retyped = make_dataclass("Order", [("total", str)])


async def register(client, of):
    async with client.open_producer("orders", schema=of):
        pass


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


async def test_a_value_is_encoded_at_the_call_and_a_bad_one_queues_nothing(sim, client):
    async with client.open_producer("orders", schema=Json(Order)) as producer:
        await producer.enqueue(order := Order(1))
        order.total = 2
        await producer.enqueue_many([order, Order(3)], properties=[None, {"a": "b"}])
        with pytest.raises(TypeError, match="bytes"):
            await producer.send(b"{}")
        with pytest.raises(TypeError, match="at index 1: "):
            await producer.enqueue_many([order, None])
    assert stored_values(sim) == [b'{"total":%d}' % number for number in (1, 2, 3)]


async def test_null_values_pass_a_nullable_schema_and_an_error_holds_bytes(sim, client):
    async with client.open_producer("orders", schema=Nullable(String())) as producer:
        await producer.enqueue_many(["a", None])
        with pytest.raises(ValueError, match="at index 1: "):
            await producer.enqueue_many(["a", "\ud800"])
        await producer.flush()
        with sim.outage(), pytest.raises(dagwatch.SendError) as caught:
            await producer.send("é")
    assert (stored_values(sim), caught.value.value) == ([b"a", None], "é".encode())


async def test_a_schema_that_only_reads_is_refused_at_the_call(client):
    with pytest.raises(ValueError, match=r"Auto\(\) only reads"):
        client.open_producer("orders", schema=Auto())


async def test_entries_name_their_version_after_a_split_and_on_a_topic_created_again(
    sim, tap, client
):
    await register(client, Json(Order))
    with watching_entries(tap) as written:
        async with client.open_producer("orders", schema=Json(Noted)) as producer:
            await producer.send(Noted(1))
            sim.split("orders", 0)
            await producer.send(Noted(2))
            assert {int.from_bytes(each.schema_version) for each in written} == {1}
            written.lose = lambda _: True
            await producer.enqueue(Noted(3))
            await trio.sleep(0.1)
            written.lose = lambda _: False
            with tap.outage():
                sim.delete("orders")
                sim.create("orders")
    async with client.open_queue_consumer("orders", "work", schema=Json(Noted)) as consumer:
        (message,) = await take(consumer, 1)
    assert (message.value, message.schema_version) == (Noted(3), 0)


async def test_a_refusal_comes_from_the_open_and_names_the_field(tap, client):
    await register(client, Json(Order))
    with pytest.raises(dagwatch.SchemaError, match=r"refused segment 0 .*'total'") as caught:
        await register(client, Json(Retyped))
    error = caught.value
    assert (error.retryable, len(str(error)) < 500, "Unable to read" in error.reason) == (
        False,
        True,
        True,
    )
    assert len(tap.requests(schema.Producer)) == 2


@pytest.mark.parametrize(
    "reason",
    [
        'org.apache.avro.AvroTypeException: Invalid default for field a: "x" not a "int"',
        "Invalid schema definition data for AVRO schema caused by org.apache.avro.SchemaParse",
    ],
)
async def test_a_definition_that_the_broker_cannot_use_is_final(tap, client, reason):
    with (
        tap.refusing_requests(schema.Producer, ServerError.UnknownError, reason),
        pytest.raises(dagwatch.SchemaError),
    ):
        await register(client, Json(Order))
    assert len(tap.requests(schema.Producer)) == 1


async def test_a_refusal_at_a_later_attach_fails_the_pending_sends(sim, tap, client, events):
    async with client.open_producer("orders") as producer:
        await register(client, Int32())
        sim.set_policies("orders", is_schema_validation_enforced=True)
        await producer.send(b"still attached")
        with tap.outage():
            await trio.sleep(1)
            receipt = await producer.enqueue(b"pending")
        with pytest.raises(dagwatch.SchemaError, match=r"schemaValidationEnforced.*pass schema="):
            await receipt.wait()
    (failed,) = events.of(dagwatch.SendFailed)
    assert (failed.error.value, failed.error.maybe_stored) == (b"pending", False)
    assert stored_values(sim) == [b"still attached"]


async def test_without_a_schema_it_warns_once_and_names_no_version(sim, tap, client, caplog):
    def with_a_version(line, frame):
        frame.command.schema_version = bytes(8)
        line.to_client(frame)

    await register(client, None)
    await register(client, String())
    assert warnings(caplog) == []
    with tap.on_reply(schema.ProducerSuccess, with_a_version), watching_entries(tap) as written:
        async with client.open_producer("orders") as producer:
            await producer.send(b"\xff")
            sim.split("orders", 0)
            await producer.send(b"\xff")
    (warning,) = warnings(caplog)
    assert "orders has a schema, and this producer has none" in warning
    assert not any(each.HasField("schema_version") for each in written)


@pytest.mark.parametrize("fault", ["silence", "denial"])
async def test_without_a_schema_it_sends_even_if_it_cannot_find_out(sim, tap, client, fault):
    denying = tap.refusing_requests(schema.GetSchema, ServerError.AuthorizationError)
    with denying if fault == "denial" else tap.on_request(schema.GetSchema):
        async with client.open_producer("orders") as producer:
            with trio.fail_after(1):
                await producer.send(b"0")
            await trio.sleep(120)
            await producer.send(b"1")
            assert (producer.statistics().reconnects, len(tap.requests(schema.GetSchema))) == (0, 1)
