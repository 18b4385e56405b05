"""Skipping a message while a transaction that has sent or acknowledged it is open."""

import pytest

import dagwatch
from dagwatch._protocol.codes import SubType
from tests.support.peeking import id_of, peek, shown
from tests.support.raw_transactions import begin
from tests.support.transactional_acks import publish


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("pending", [[0, 2], [0, 1]])
async def test_a_skip_neither_settles_nor_breaks_pending_acks(
    client, admin, line, segment, topic, pending, commits
):
    await admin.create_subscription(topic, "work")
    sent = await publish(client, 4, 1, 1, topic=topic)
    [seen] = await peek(client, topic)
    worker = await line.subscribe(segment, 100, subscription="work", subType=SubType.SHARED)
    batch, single, _ = await worker.entries(3)
    transaction = await begin(line)
    assert await transaction.ack(worker, tuple(batch[:2]), only=pending, of=4) is None
    assert await transaction.ack(worker, tuple(single[:2])) is None
    for index in 1, 4:
        await client.skip(topic, "work", seen.messages[index].id)
    await worker.close()  # or an abort could deadlock the broker
    assert await (transaction.commit() if commits else transaction.abort()) is None
    left = [sent[n] for n in (0, 2, 3, 5) if not (commits and n in pending)]
    assert shown(await peek(client, topic)) == left


async def test_a_message_is_skipped_only_once_its_transaction_has_committed(
    backend, client, admin, line, segment, topic
):
    await admin.create_subscription(topic, "work")
    transaction = await begin(line)
    producer, _ = await line.try_to_produce(segment)
    sent = id_of(await transaction.send(producer, 0))
    async with dagwatch.open_client(backend.url, request_timeout=1) as impatient:
        with pytest.raises(dagwatch.RequestTimeoutError):
            await impatient.skip(topic, "work", sent)
    await transaction.commit()
    assert [each.id for each in (await peek(client, topic))[0].messages] == [sent]
    await client.skip(topic, "work", sent)
    assert shown(await peek(client, topic)) == []
