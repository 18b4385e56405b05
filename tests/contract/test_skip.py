"""Peeking at a subscription's backlog, and skipping one message of it by its id."""

import pytest

import dagwatch
from dagwatch import MessageId, MessageNotFoundError
from tests.support.chunks import altered, store, whole
from tests.support.interleaving import Interleaving, expected
from tests.support.keys import key_pair
from tests.support.peeking import id_of, peek, shown
from tests.support.traffic import KEYS
from tests.support.waiting import take, values


async def test_only_that_message_is_skipped_in_a_batch_and_among_chunks(
    client, admin, line, segment, topic
):
    await admin.create_subscription(topic, "work")
    log = Interleaving(line, segment)
    await log.store("abc A0 B0 A1 d B1 A2 B2 ef g")
    assert shown(await peek(client, topic)) == expected("abcdABefg")
    for word, index in ("abc", 1), ("abc", 1), ("A2", 0), ("d", 0), ("ef", 0), ("ef", 1):
        await client.skip(topic, "work", id_of(log.ids[word], index))
    assert (await admin.backlog(topic))["work"] == 5
    assert shown(await peek(client, topic)) == expected("acBg")
    async with client.open_stream_consumer(topic, "work") as consumer:
        assert values(await take(consumer, 4)) == expected("acBg")
        with pytest.raises(dagwatch.BrokerError, match="holds segment 0") as refused:
            await client.skip(topic, "work", id_of(log.ids["g"]))
        assert refused.value.code == "ConsumerBusy"
        assert [each.is_held for each in await peek(client, topic)] == [True]
    assert (await admin.backlog(topic))["work"] == 0


@pytest.mark.parametrize("kind", ["scalable", "classic"])
async def test_a_message_that_a_running_queue_consumer_holds_is_shown_and_skipped(
    backend, client, admin, topic, events, kind
):
    await (backend.create_classic(topic, 1) if kind == "classic" else admin.create(topic))
    async with (
        client.open_producer(topic) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
    ):
        await producer.send(b"a")
        await producer.enqueue_many([b"b", b"poison", b"c"])
        await producer.flush()
        await producer.send(b"d")
        a, b, poison, c, d = await take(consumer, 5, ack=False)
        [seen] = await peek(client, topic)
        assert [each.id for each in seen.messages] == [m.id for m in (a, b, poison, c, d)]
        consumer.ack_all([a, b, d])
        await consumer.commit()
        [seen] = await peek(client, topic, count=1)
        assert {each.id for each in seen.messages} == seen.uncertain == {b.id, poison.id, c.id}
        await client.skip(topic, "work", poison.id)
        consumer.nack(poison, delay=60)
        consumer.nack(c, delay=60)
    assert not events
    async with client.open_queue_consumer(topic, "work") as consumer:
        assert values(await take(consumer, 1)) == [b"c"]
    assert (await admin.backlog(topic))["work"] == 0


async def test_what_cannot_be_read_is_shown_and_skipped(
    backend, client, admin, line, segment, topic
):
    await admin.create_subscription(topic, "work")
    await store(line, segment, altered(whole(b"no batch"), num_messages_in_batch=3))
    backend.violations.clear()
    keys = key_pair()
    async with client.open_producer(topic, encrypt={"ops": keys.public}) as producer:
        await producer.enqueue_many([b"a", b"b", b"c"])
    [seen] = await peek(client, topic)
    corrupt, a, b, c = seen.messages
    assert "does not hold exactly" in corrupt.fault
    assert all("encrypted for" in each.fault for each in (a, b, c))
    for each in corrupt, b:
        await client.skip(topic, "work", each.id)
    async with client.open_stream_consumer(topic, "work", decrypt={"ops": keys.private}) as member:
        assert values(await take(member, 2)) == [b"a", b"c"]
    assert (await admin.backlog(topic))["work"] == 0


async def test_a_wrong_id_or_name_changes_and_creates_nothing(client, admin, topic):
    async with (
        client.open_producer(topic, create=True) as producer,
        client.open_producer(f"{topic}-2", create=True) as other,
    ):
        sent, foreign = await producer.send(b"a"), await other.send(b"a")
    await admin.create_subscription(topic, "work")
    segment, ledger, entry, _ = map(int, str(sent).split(":"))
    wrong = f"{segment}:{ledger}:{entry}:1", f"{segment}:{ledger}:{entry + 1}:0", f"7:{ledger}:0:0"
    for message_id in foreign, *map(MessageId.parse, wrong):
        with pytest.raises(MessageNotFoundError):
            await client.skip(topic, "work", message_id)
    for call in client.skip(topic, "wrok", sent), peek(client, topic, "wrok"):
        with pytest.raises(dagwatch.BrokerError, match="no subscription 'wrok'") as refused:
            await call
        assert refused.value.code == "SubscriptionNotFound"
    backlogs = await admin.backlog(topic)
    assert backlogs["work"] == 1
    assert not backlogs.get("wrok")


async def test_a_subscription_that_missed_a_split_is_served_on_the_children(backend, admin, topic):
    async with (
        dagwatch.open_client(backend.url) as client,
        client.open_producer(topic, create=True) as producer,
    ):
        async with client.open_queue_consumer(topic, "work"):
            pass
        await producer.send(b"parent", key=KEYS[0])
        await admin.split(topic, 0)
        ids = [await producer.send(value, key=KEYS[0]) for value in (b"a", b"b", b"c")]
        seen = await peek(client, topic)
        assert shown(seen) == [b"parent", b"a", b"b", b"c"]
        assert [each.backlog for each in await peek(client, topic)] == [1, None, None]
        await client.skip(topic, "work", ids[1])
        assert shown(await peek(client, topic)) == [b"parent", b"a", b"c"]
