"""Transactions made of single frames, with none of the client's judgement."""

import time

from dagwatch._protocol import schema
from dagwatch._protocol.batches import all_bits, to_words
from dagwatch._protocol.codes import AckType, TxnAction
from dagwatch._protocol.entries import pack_entry
from tests.support.raw_consuming import batch_of


async def begin(line, *, lifetime=60):
    reply = await line.request(schema.NewTxn(txn_ttl_millis=int(lifetime * 1000), scalable=True))
    assert not reply.HasField("error"), reply
    return RawTransaction(line, reply.txnid_most_bits, reply.txnid_least_bits)


def error_of(reply):
    return reply.error if reply.HasField("error") else None


class RawTransaction:
    """Its `commit`, `abort` and `ack` return the error code, or None."""

    def __init__(self, line, most_bits, least_bits):
        self.line, self.id = line, {"txnid_most_bits": most_bits, "txnid_least_bits": least_bits}

    async def commit(self):
        return await self._end(TxnAction.COMMIT)

    async def abort(self):
        return await self._end(TxnAction.ABORT)

    async def write(self, producer, sequence_id, *, size=1, in_send=True, in_metadata=True):
        """Sends a batch, and does not wait for the reply."""
        highest = sequence_id + size - 1
        metadata = schema.MessageMetadata(
            producer_name=producer.name,
            sequence_id=sequence_id,
            highest_sequence_id=highest,
            publish_time=time.time_ns() // 1_000_000,
            num_messages_in_batch=size,
            **self.id if in_metadata else {},
        )
        command = schema.Send(
            producer_id=producer.id,
            sequence_id=sequence_id,
            highest_sequence_id=highest,
            num_messages=size,
            **self.id if in_send else {},
        )
        await self.line.send(command, pack_entry(metadata, batch_of(size)))

    async def send(self, producer, sequence_id, **options):
        """Returns the entry's id."""
        await self.write(producer, sequence_id, **options)
        stored = (await producer.next_reply()).message_id
        return stored.ledgerId, stored.entryId

    async def ack(self, consumer, *entries, **options):
        return error_of(await self.line.request(self.ack_command(consumer, *entries, **options)))

    def ack_command(self, consumer, *entries, only=(), of=0, batch_size=True, cumulative=False):
        """With `only`, it names the messages with those indexes in batches `of` that size."""
        part = {}
        if only:
            part["ack_set"] = to_words(all_bits(of) & ~sum(1 << index for index in only), of)
            part["batch_size"] = of if batch_size else None
        return schema.Ack(
            consumer_id=consumer.id,
            ack_type=AckType.CUMULATIVE if cumulative else AckType.INDIVIDUAL,
            message_id=[schema.MessageIdData(ledgerId=a, entryId=b, **part) for a, b in entries],
            **self.id,
        )

    async def _end(self, action):
        command = schema.EndTxn(txn_action=action, scalable=True, **self.id)
        return error_of(await self.line.request(command))
