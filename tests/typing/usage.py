"""What mypy and pyright must make of the public API. `make types` checks it, and nothing runs it.

A line with `type: ignore` is a mistake that both must find, since both refuse a needless one.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, assert_type

import pydantic
from google.protobuf.duration_pb2 import Duration

import dagwatch
from dagwatch import Message, aio, blocking
from dagwatch.schemas import Auto, Avro, Int32, Json, Nullable, Protobuf, Schema, String
from dagwatch.testing import force_close, make_message


class Order(pydantic.BaseModel):
    total: int


@dataclass
class Refund:
    total: int


ORDER = Order(total=1)
ORDERS: Schema[Order] = Json(Order)


async def handle(message: Message[Order]) -> None: ...
def handle_plainly(message: Message[Order]) -> None: ...
def handle_bytes(message: Message) -> None: ...
def log_any(message: Message[object]) -> None: ...


async def on_trio(client: dagwatch.Client, message_id: dagwatch.MessageId) -> None:
    async with client.open_producer("t", schema=Json(Order)) as producer:
        assert_type(producer, dagwatch.Producer[Order])
        await producer.send(ORDER, key=b"\0", ordering_key=b"\1")
        await producer.enqueue_many([ORDER])
        await producer.send(b"bytes")  # type: ignore[arg-type]
        await producer.enqueue(None)  # type: ignore[arg-type]
        await force_close(producer)
    async with client.open_stream_consumer("t", "s", schema=ORDERS) as stream:
        async for message in stream:
            assert_type(message.value, Order)
            assert_type(message.data, bytes | None)
            message.value = ORDER
            log_any(message)
            stream.ack_through(message)
        await stream.process(handle)
        await stream.process(log_any)
        await stream.process(handle_bytes)  # type: ignore[arg-type]
    async with client.open_queue_consumer("t", "s", schema=Nullable(Avro(Refund))) as queue:
        assert_type(await queue.receive_batch(), list[Message[Refund | None]])
        queue.nack(await queue.receive())
    async with client.open_checkpoint_consumer("t", schema=Protobuf(Duration)) as reader:
        assert_type(reader.receive_nowait(), Message[Duration] | None)
    assert_type(await client.fetch("t", message_id, schema=Auto()), Message[Any])
    assert_type(await client.fetch("t", message_id), Message[bytes | None])


async def on_asyncio(client: aio.Client, message_id: dagwatch.MessageId) -> None:
    async with client.open_producer("t", schema=Avro(Order)) as producer:
        assert_type(producer, aio.Producer[Order])
        await producer.send(ORDER)
        await producer.send(Refund(1))  # type: ignore[arg-type]
    async with client.open_stream_consumer("t", "s", schema=ORDERS) as stream:
        async for message in stream:
            assert_type(message, Message[Order])
            stream.ack(message)
        await stream.process(handle)
        await stream.process(handle_bytes)  # type: ignore[arg-type]
        await force_close(stream)
    async with client.open_queue_consumer("t", "s", schema=String()) as queue:
        assert_type(await queue.receive_batch(), list[Message[str]])
    async with client.open_checkpoint_consumer("t", schema=Int32()) as reader:
        assert_type((await reader.receive()).value, int)
    assert_type(await client.fetch("t", message_id, schema=ORDERS), Message[Order])


def in_plain_code(client: blocking.Client, message_id: dagwatch.MessageId) -> None:
    with client.open_producer("t", schema=Nullable(ORDERS)) as producer:
        assert_type(producer, blocking.Producer[Order | None])
        producer.send(None)
        producer.send("text")  # type: ignore[arg-type]
    with client.open_stream_consumer("t", "s", schema=ORDERS) as stream:
        for message in stream:
            assert_type(message, Message[Order])
        stream.process(handle_plainly)
        stream.process(handle_bytes)  # type: ignore[arg-type]
    with client.open_queue_consumer("t", "s", schema=Json(Refund)) as queue:
        queue.ack_all(queue.receive_batch())
        assert_type(queue.receive(timeout=1).value, Refund)
    with client.open_checkpoint_consumer("t", schema=String()) as reader:
        assert_type(reader, blocking.CheckpointConsumer[str])
    assert_type(client.fetch("t", message_id, schema=ORDERS), Message[Order])
    handle_plainly(make_message(ORDER, schema=ORDERS))
    client.open_producer("t", schema=Order)  # type: ignore[arg-type]


class PlainStore:
    def load(self, segment_id: int) -> bytes | None: ...
    def save(self, positions: Mapping[int, bytes]) -> None: ...


class AsyncStore:
    async def load(self, segment_id: int) -> bytes | None: ...
    async def save(self, positions: Mapping[int, bytes]) -> None: ...


async def exactly_once_on_trio(client: dagwatch.Client, stream: dagwatch.StreamConsumer) -> None:
    async with client.open_producer("t", access="fence") as out, client.open_transaction() as each:
        assert_type(each, dagwatch.Transaction)
        stream.ack_through(await stream.receive(), transaction=each)
        await out.enqueue_many([b"a"], transaction=each)
        assert_type(each.abort(), None)
    client.open_producer("t", access="mine")  # type: ignore[arg-type]
    async with client.open_checkpoint_consumer("t", group="g", store=AsyncStore()) as member:
        await member.save()
    client.open_checkpoint_consumer("t", group="g", store=PlainStore())
    client.open_checkpoint_consumer("t", group="g", store={})  # type: ignore[arg-type]


async def exactly_once_on_asyncio(client: aio.Client, queue: aio.QueueConsumer) -> None:
    async with client.open_producer("t") as out, client.open_transaction(lifetime=5) as each:
        assert_type(each, aio.Transaction)
        queue.ack_all(await queue.receive_batch(), transaction=each)
        await out.send(b"a", transaction=each)
        assert_type(each.abort(), None)
    async with client.open_checkpoint_consumer(
        "t", group="g", store=AsyncStore(), schema=ORDERS
    ) as member:
        assert_type(member, aio.CheckpointConsumer[Order])
        await member.save()


def exactly_once_in_plain_code(client: blocking.Client, of_asyncio: aio.Transaction) -> None:
    out, queue = client.open_producer("t"), client.open_queue_consumer("t", "s")
    with client.open_transaction(timeout=1) as each:
        assert_type(each, blocking.Transaction)
        queue.ack(queue.receive(), transaction=each)
        out.enqueue(b"a", transaction=each)
        out.enqueue(b"a", transaction=of_asyncio)  # type: ignore[arg-type]
    numbered = client.open_producer("t", name="billing", sequence_ids=True)
    numbered.send(b"a", sequence_id=1)
    numbered.enqueue_many([b"a", b"b"], sequence_ids=[2, 3])
    assert_type(numbered.statistics().deduplicated, int)
    client.open_checkpoint_consumer("t", group="g", store=PlainStore(), name="a").save(timeout=1)


async def operating_on_trio(client: dagwatch.Client, admin: dagwatch.Admin, bad: Message) -> None:
    await client.skip("t", "s", bad.id)
    await client.skip("t", "s", "3:209:17:0")  # type: ignore[arg-type]
    await admin.seek("t", "s", datetime.now(UTC), force=True)
    await admin.seek("t", "s", "first")  # type: ignore[arg-type]
    assert_type(await admin.retention("a/b"), dagwatch.Retention | None)
    assert_type(await admin.auto_scaling("t"), bool)


async def operating_on_asyncio(client: aio.Client, admin: aio.Admin, bad: Message) -> None:
    await client.skip("t", "s", bad.id)
    await admin.seek("t", "s", "first")  # type: ignore[arg-type]
    await admin.set_retention("a/b", seconds=None, max_bytes=2**30)
    assert_type(await admin.retention("a/b"), dagwatch.Retention | None)


def operating_in_plain_code(client: blocking.Client, admin: blocking.Admin, bad: Message) -> None:
    client.skip("t", "s", bad.id, timeout=1)
    admin.seek("t", "s", "earliest", timeout=1)
    admin.set_auto_scaling("t", enabled="off")  # type: ignore[arg-type]
    assert_type(admin.retention("a/b"), dagwatch.Retention | None)


# Without a schema, the bare names mean what they always have.

BytesHandler = Callable[[Message], Awaitable[None]]


async def untyped_on_trio(client: dagwatch.Client, handler: BytesHandler) -> None:
    async with client.open_producer("t") as producer, client.open_queue_consumer("t", "s") as queue:
        assert_type(producer, dagwatch.Producer)
        assert_type(queue, dagwatch.QueueConsumer)
        await producer.send(b"bytes")
        await producer.send(None)
        await producer.enqueue_many([b"a", b"b"], keys=["a", "b"])
        await producer.send("text")  # type: ignore[arg-type]
        message: Message = await queue.receive()
        assert_type(message.value, bytes | None)
        message.value = b"changed"
        await queue.process(handler)
    handle_bytes(make_message(b"bytes"))


async def untyped_on_asyncio(client: aio.Client, handler: BytesHandler) -> None:
    async with client.open_producer("t") as producer, client.open_stream_consumer("t", "s") as each:
        assert_type(producer, aio.Producer)
        assert_type(each, aio.StreamConsumer)
        assert_type(await each.receive_batch(), list[Message])
        await each.process(handler)


def untyped_in_plain_code(client: blocking.Client) -> None:
    producer: blocking.Producer = client.open_producer("t")
    producer.send(b"bytes")
    assert_type(client.open_checkpoint_consumer("t"), blocking.CheckpointConsumer)
    assert_type(client.open_queue_consumer("t", "s").receive().value, bytes | None)
