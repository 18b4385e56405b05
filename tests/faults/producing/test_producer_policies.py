"""Under a policy, a producer works, fails by the policy's name, or says what holds it."""

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.traffic import KEYS, stored_values
from tests.support.waiting import until

OTHER_CLUSTER = "pulsar://other:6650"


async def refusal_to_open(client, topic="orders"):
    with pytest.raises(dagwatch.BrokerError) as caught:
        async with client.open_producer(topic):
            pass
    return caught.value


def refusing_sends(tap, code, words):
    def refuse(line, frame):
        ids = {"producer_id": frame.command.producer_id, "sequence_id": frame.command.sequence_id}
        line.to_client(schema.SendError(**ids, error=code, message=words))

    return tap.on_request(schema.Send, refuse)


async def test_a_send_that_finds_too_few_bookies_waits_for_them(sim, tap, producer):
    words = "Not enough non-faulty bookies available"
    with refusing_sends(tap, ServerError.PersistenceError, words):
        receipt = await producer.enqueue(b"0")
        await until(lambda: "policy persistence" in str(producer.statistics().waiting_for))
    assert await receipt.wait()


async def test_a_send_that_meets_encryption_required_is_known_not_to_be_stored(sim, tap, producer):
    with (
        refusing_sends(tap, ServerError.MetadataError, "Messages must be encrypted"),
        pytest.raises(dagwatch.SendError, match="policy encryptionRequired") as caught,
    ):
        await producer.send(b"plain")
    assert (caught.value.maybe_stored, caught.value.retryable) == (False, False)
    assert len(tap.requests(schema.Send)) == 1


async def test_a_migrated_cluster_fails_an_open_at_once(sim, client):
    sim.migrate_cluster("public/default", to=OTHER_CLUSTER)
    with trio.fail_after(0.01):
        error = await refusal_to_open(client)
    assert (error.code, error.retryable) == ("TopicMigrated", False)
    assert OTHER_CLUSTER in str(error)


async def test_receipts_that_follow_a_migration_notice_still_count(sim, tap, producer, events):
    await producer.send(b"0", key="k")
    producer_id = tap.requests(schema.Send)[0].producer_id
    with tap.holding(schema.SendReceipt, schema.Success) as held:
        stored = await producer.enqueue(b"1", key="k")
        await until(lambda: held)
        held[0][0].to_client(
            schema.TopicMigrated(
                resource_id=producer_id, resource_type=0, brokerServiceUrl=OTHER_CLUSTER
            )
        )
        await trio.sleep(0.1)
        unsent = await producer.enqueue(b"2", key="k")
        await trio.sleep(0.1)
    assert await stored.wait()
    with pytest.raises(dagwatch.BrokerError, match=OTHER_CLUSTER) as caught:
        await unsent.wait()
    assert caught.value.code == "TopicMigrated"
    assert [event.error.maybe_stored for event in events.of(dagwatch.SendFailed)] == [False]
    assert stored_values(sim) == [b"0", b"1"]


async def test_a_terminated_classic_topic_is_final(sim, client, tap):
    sim.create_classic("old", 2)
    words = "Topic was already terminated"
    with tap.refusing_requests(schema.Producer, ServerError.TopicTerminatedError, words):
        with trio.fail_after(5):
            error = await refusal_to_open(client, "old")
    assert (error.code, error.retryable) == ("TopicTerminatedError", False)


async def test_a_migration_whose_layout_is_late_is_no_termination(sim, client, tap):
    sim.create_classic("old", 2)
    async with client.open_producer("old", send_timeout=None) as producer:
        with tap.on_reply(schema.ScalableTopicUpdate):
            sim.migrate("old")
            await producer.enqueue(b"0", key="k")
            await trio.sleep(60)
    assert [message.value for message in sim.messages("old")] == [b"0"]


async def test_a_producer_whose_place_was_taken_says_so_and_gets_it_back(sim, url, tap, producer):
    sim.set_policies("orders", max_producers_per_topic=1)
    async with dagwatch.open_client(url) as other:
        with tap.outage():
            await trio.sleep(0.1)
            rival = other.open_producer("orders")
            await rival.__aenter__()
        receipt = await producer.enqueue(b"0")
        await until(lambda: "maxProducersPerTopic" in producer.statistics().waiting_for)
        await rival.__aexit__(None, None, None)
    assert await receipt.wait()


async def test_added_partitions_are_used_and_nothing_is_lost(sim, client, tap):
    sim.create_classic("old", 2)
    async with client.open_producer("old", send_timeout=None) as producer:
        with tap.holding(schema.SendReceipt):
            await producer.enqueue_many([b"0"] * len(KEYS), keys=KEYS)
            await trio.sleep(0.1)
            sim.add_partitions("old", 4)
            producer._session.refresh("the test asks")
            await trio.sleep(1)
        await producer.enqueue_many([b"1"] * len(KEYS), keys=KEYS)
    partitions = {b"0": set(), b"1": set()}
    for message in sim.messages("old"):
        partitions[message.value].add(message.segment_id)
    assert partitions == {b"0": {0, 1}, b"1": {0, 1, 2, 3}}
    assert len(sim.messages("old")) == 2 * len(KEYS)
