"""Consumers and group members made of single frames, with none of the client's judgement."""

import itertools
import json
import secrets
import time
from contextlib import asynccontextmanager

import trio

from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from dagwatch._protocol import schema
from dagwatch._protocol.codes import (
    MANAGED_MARKER,
    NO_REQUEST_ID,
    AckType,
    InitialPosition,
    KeySharedMode,
    MemberType,
    ServerError,
    SubType,
)
from dagwatch._protocol.entries import encode_batch, pack_entry
from tests.support.raw import open_raw
from tests.support.waiting import PATIENCE

QUARTERS = [(0x0000, 0x3FFF), (0x4000, 0x7FFF), (0x8000, 0xBFFF), (0xC000, 0xFFFF)]
EARLIEST = (-1, -1)
LATEST = (2**63 - 1, 2**63 - 1)


def _path(topic, namespace):
    return topic if "/" in topic else f"{namespace}/{topic}"


def first_segment(topic, namespace="public/default"):
    return f"segment://{_path(topic, namespace)}/0000-ffff-0"


def by_bucket(ranges=QUARTERS, *, flag=True):
    """The fields of a SUBSCRIBE that shares a segment."""
    meta = schema.KeySharedMeta(keySharedMode=KeySharedMode.STICKY, entryBucketDispatch=flag)
    for start, end in ranges:
        meta.hashRanges.add(start=start, end=end)
    return {"subType": SubType.KEY_SHARED, "keySharedMeta": meta}


def batch_of(size):
    return encode_batch([None] * size, [b""] * size, {})


def reader_at(start):
    """The fields of a SUBSCRIBE that opens a reader."""
    return {
        "subscription": f"reader-{secrets.token_hex(6)}",
        "subType": SubType.EXCLUSIVE,
        "durable": False,
        "start_message_id": _message_ids([start])[0],
        "initialPosition": InitialPosition.LATEST,
    }


def segment_ids(assignment):
    return [segment.segment_id for segment in assignment.segments]


async def read_stats(admin_url, topic, segment_id=None):
    path = topic if segment_id is None else f"{topic}/segments/{segment_id}"
    http = HttpClient(parse_admin_url(admin_url), 30, 30)
    response = await http.request("GET", f"/admin/v2/scalable/public/default/{path}/stats", b"")
    assert response.status == 200, response
    return json.loads(response.body)


async def wait_for_stats(admin_url, topic, subscription, condition):
    with trio.fail_after(PATIENCE):
        while True:
            about = (await read_stats(admin_url, topic))["subscriptions"][subscription]
            if condition(about):
                return about
            await trio.sleep(0.02)


class Line:
    """A connection that pairs replies with requests, and keeps all else for whoever asks."""

    def __init__(self, raw):
        self.send, self._raw = raw.send, raw
        self._ids = itertools.count(1)
        self._kept = []

    async def request(self, command):
        command.request_id = request_id = next(self._ids)
        await self.send(command)
        return await self.take(lambda reply: getattr(reply, "request_id", None) == request_id)

    async def take(self, wanted):
        return (await self.take_frame(wanted)).command

    async def take_frame(self, wanted):
        while not (found := self._take_kept(wanted, limit=1)):
            self._kept.append(await self._raw.receive_frame())
        return found[0]

    def take_nowait(self, wanted):
        return [frame.command for frame in self._take_kept(wanted)]

    def _take_kept(self, wanted, limit=None):
        matches = (n for n, frame in enumerate(self._kept) if wanted(frame.command))
        places = list(itertools.islice(matches, limit))
        return [self._kept.pop(place) for place in reversed(places)][::-1]

    async def catch_up(self):
        """After this the simulator has sent all that it will, and Pulsar almost certainly has."""
        for _ in range(10):
            await self.request(schema.GetLastMessageId(consumer_id=0))

    async def publish(self, segment, *sizes, key=None, payload=None, **fields):
        """A batch of each size, or for a size of None a message on its own. Returns their ids."""
        fields.setdefault("publish_time", time.time_ns() // 1_000_000)
        producer, opened = await self._open_producer(segment)
        for number, size in enumerate(sizes):
            metadata = schema.MessageMetadata(
                producer_name=opened.producer_name,
                sequence_id=number,
                num_messages_in_batch=size,
                partition_key=key,
                **fields,
            )
            send = schema.Send(producer_id=producer, sequence_id=number, num_messages=size)
            await self.send(send, pack_entry(metadata, payload or batch_of(size or 0)))
        receipts = [await self.take(lambda c: isinstance(c, schema.SendReceipt)) for _ in sizes]
        await self.request(schema.CloseProducer(producer_id=producer))
        return [_entry_id(receipt) for receipt in receipts]

    async def publish_bytes(self, segment, entry):
        """Returns the receipt or the error."""
        producer, _ = await self._open_producer(segment)
        await self.send(schema.Send(producer_id=producer, sequence_id=0), entry)
        return await self.take(lambda c: isinstance(c, schema.SendReceipt | schema.SendError))

    async def _open_producer(self, segment, **fields):
        producer = next(self._ids)
        await self.request(schema.Lookup(topic=segment))
        return producer, await self.request(
            schema.Producer(topic=segment, producer_id=producer, **fields)
        )

    async def try_to_produce(self, segment, **fields):
        """Returns the producer, and the success or the error."""
        producer_id, reply = await self._open_producer(segment, **fields)
        return RawProducer(self, producer_id, getattr(reply, "producer_name", None)), reply

    async def watch(self, name, *, create=False, session_id=None):
        watch = RawWatch(self, session_id or 2000 + next(self._ids))
        await self.send(
            schema.ScalableTopicLookup(session_id=watch.id, topic=name, create_if_missing=create)
        )
        watch.first = await watch.next()
        return watch

    async def try_to_subscribe(self, segment, **fields):
        """Returns the consumer, and the error code if there is one."""
        usual = {
            "subscription": "work",
            "subType": SubType.SHARED,
            "initialPosition": InitialPosition.EARLIEST,
            "metadata": [schema.KeyValue(**MANAGED_MARKER)],
        }
        command = schema.Subscribe(topic=segment, consumer_id=next(self._ids), **usual | fields)
        await self.request(schema.Lookup(topic=segment))
        reply = await self.request(command)
        error = reply.error if isinstance(reply, schema.Error) else None
        return RawConsumer(self, command.consumer_id), error

    async def refusal(self, segment, **fields):
        return (await self.try_to_subscribe(segment, **fields))[1]

    async def subscribe(self, segment, permits=0, **fields):
        consumer, error = await self.try_to_subscribe(segment, **fields)
        assert error is None, ServerError(error)
        if permits:
            await consumer.flow(permits)
        return consumer

    async def resubscribe(self, segment, *, refused=ServerError.ServiceNotReady, **fields):
        """Waits out a refusal: by default the fence of a seek, which can outlast its SUCCESS."""
        with trio.fail_after(PATIENCE):
            while True:
                consumer, error = await self.try_to_subscribe(segment, **fields)
                if error != refused:
                    assert error is None
                    return consumer

    async def read(self, segment, start, permits=0, **fields):
        return await self.subscribe(segment, permits, **reader_at(start) | fields)

    async def mark_at(self, segment, start, **fields):
        reader = await self.read(segment, start, **fields)
        mark = await reader.mark()
        await reader.close()
        return mark

    async def mark_at_time(self, segment, publish_time):
        fields = reader_at(LATEST)
        reply = await (await self.subscribe(segment, **fields)).seek(publish_time)
        assert isinstance(reply, schema.Success), reply
        return await (await self.resubscribe(segment, **fields)).mark()

    async def join(self, topic, name, *, namespace="public/default", **fields):
        usual = {
            "topic": f"topic://{_path(topic, namespace)}",
            "subscription": "work",
            "consumer_id": 1000 + next(self._ids),
            "consumer_type": MemberType.STREAM,
        }
        member = RawMember(
            self, schema.ScalableTopicSubscribe(consumer_name=name, **usual | fields)
        )
        await member.repeat()
        return member


class RawWatch:
    def __init__(self, line, session_id):
        self._line, self.id, self.first = line, session_id, None

    async def next(self):
        return await self._line.take(self._is_mine)

    async def wait_for_epoch(self, number):
        """Returns the updates up to it."""
        updates = [await self.next()]
        while updates[-1].dag.epoch != number:
            updates.append(await self.next())
        return updates

    async def unread(self):
        await self._line.catch_up()
        return self._line.take_nowait(self._is_mine)

    def _is_mine(self, command):
        return isinstance(command, schema.ScalableTopicUpdate) and command.session_id == self.id


class RawProducer:
    """A reply is a receipt or a send's error."""

    def __init__(self, line, producer_id, name):
        self._line, self.id, self.name = line, producer_id, name
        self._is_my_reply = self._is_my(schema.SendReceipt | schema.SendError)

    async def send(self, sequence_id, *, tail=b""):
        """A `tail` spoils the checksum."""
        metadata = schema.MessageMetadata(
            producer_name=self.name, sequence_id=sequence_id, publish_time=1
        )
        command = schema.Send(producer_id=self.id, sequence_id=sequence_id)
        await self._line.send(command, pack_entry(metadata, b"") + tail)

    async def next_reply(self):
        return await self._line.take(self._is_my_reply)

    async def unread(self):
        await self._line.catch_up()
        return self._line.take_nowait(self._is_my_reply)

    async def wait_closed(self):
        assert (
            await self._line.take(self._is_my(schema.CloseProducer))
        ).request_id == NO_REQUEST_ID

    async def close(self):
        """Returns the replies that came before the answer."""
        await self._line.request(schema.CloseProducer(producer_id=self.id))
        return self._line.take_nowait(self._is_my_reply)

    def _is_my(self, kind):
        return lambda command: isinstance(command, kind) and command.producer_id == self.id


class RawConsumer:
    """Entries are named by `(ledger, entry)`."""

    def __init__(self, line, consumer_id):
        self._line, self.id = line, consumer_id

    async def flow(self, permits):
        await self._line.send(schema.Flow(consumer_id=self.id, messagePermits=permits))

    async def next(self, kind=schema.Message):
        return await self._line.take(self._is_my(kind))

    async def next_frame(self, kind=schema.Message):
        return await self._line.take_frame(self._is_my(kind))

    async def next_entry(self):
        return (await self.next_frame()).entry

    async def unread(self, kind=schema.Message):
        await self._line.catch_up()
        return self._line.take_nowait(self._is_my(kind))

    async def entries(self, count):
        """Exactly that many."""
        messages = [await self.next() for _ in range(count)]
        assert await self.unread() == []
        return [_entry_id(message) for message in messages]

    async def mark(self):
        mark = (await self._ask_for_positions()).consumer_mark_delete_position
        return mark.ledgerId, mark.entryId

    async def wait_for_backlog(self, entries):
        with trio.fail_after(PATIENCE):
            while True:
                stats = await self._line.request(schema.ConsumerStats(consumer_id=self.id))
                if stats.msgBacklog == entries:
                    return
                await trio.sleep(0.005)

    async def last_message_id(self):
        last = (await self._ask_for_positions()).last_message_id
        return last.ledgerId, last.entryId, last.batch_index

    async def seek(self, publish_time):
        return await self._line.request(
            schema.Seek(consumer_id=self.id, message_publish_time=publish_time)
        )

    async def wait_closed(self):
        assert (await self.next(schema.CloseConsumer)).request_id == NO_REQUEST_ID

    async def ack(self, *entries, cumulative=False, **fields):
        kind = AckType.CUMULATIVE if cumulative else AckType.INDIVIDUAL
        ids = _message_ids(entries, **fields)
        return await self._line.request(
            schema.Ack(consumer_id=self.id, ack_type=kind, message_id=ids)
        )

    async def nack(self, *entries, **fields):
        await self._line.send(
            schema.Redeliver(consumer_id=self.id, message_ids=_message_ids(entries), **fields)
        )

    async def close(self):
        await self._line.request(schema.CloseConsumer(consumer_id=self.id))

    async def _ask_for_positions(self):
        return await self._line.request(schema.GetLastMessageId(consumer_id=self.id))

    def _is_my(self, kind):
        return lambda command: isinstance(command, kind) and command.consumer_id == self.id


class RawMember:
    def __init__(self, line, command):
        self._line, self._command, self.id = line, command, command.consumer_id

    async def repeat(self):
        self.reply = await self._line.request(self._command)
        return self.reply.assignment

    async def push(self):
        return (await self._line.take(self._is_my_push)).assignment

    async def unread(self):
        await self._line.catch_up()
        return [push.assignment for push in self._line.take_nowait(self._is_my_push)]

    async def leave(self):
        return await self._line.request(schema.ScalableTopicUnsubscribe(consumer_id=self.id))

    def _is_my_push(self, command):
        is_push = isinstance(command, schema.ScalableTopicAssignmentUpdate)
        return is_push and command.consumer_id == self.id


@asynccontextmanager
async def open_line(url, *, entry_metadata=False, token=None):
    async with open_raw(url, answer_pings=True, entry_metadata=entry_metadata, token=token) as raw:
        yield Line(raw)


def _entry_id(command):
    return command.message_id.ledgerId, command.message_id.entryId


def _message_ids(entries, **fields):
    return [schema.MessageIdData(ledgerId=ledger, entryId=n, **fields) for ledger, n in entries]
