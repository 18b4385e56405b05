"""Skipping one message of a subscription by its id."""

import pytest

import dagwatch
from dagwatch import MessageId
from tests.support.interleaving import Interleaving, expected
from tests.support.waiting import take, values


def id_of(entry_id, index=0):
    return MessageId.parse("0:{}:{}:{}".format(*entry_id, index))


async def test_only_that_message_is_skipped_in_a_batch_and_among_chunks(
    client, admin, line, segment, topic
):
    await admin.create_subscription(topic, "work")
    log = Interleaving(line, segment)
    await log.store("abc A0 B0 A1 d B1 A2 B2 ef g")
    skipped = [("abc", 1), ("abc", 1), ("A2", 0), ("d", 0), ("ef", 0), ("ef", 1)]
    for word, index in skipped:
        await client.skip(topic, "work", id_of(log.ids[word], index))
    assert (await admin.backlog(topic))["work"] == 5
    async with client.open_stream_consumer(topic, "work") as consumer:
        assert values(await take(consumer, 4)) == expected("acBg")
        with pytest.raises(dagwatch.BrokerError, match="holds segment 0") as refused:
            await client.skip(topic, "work", id_of(log.ids["g"]))
    assert refused.value.code == "ConsumerBusy"
    assert (await admin.backlog(topic))["work"] == 0
