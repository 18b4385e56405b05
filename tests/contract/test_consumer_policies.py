"""Consumers under a namespace's policies."""

import json

import pytest
import trio

import dagwatch
from dagwatch._consume import stand_in
from tests.support.traffic import KEYS, send_to_all_keys
from tests.support.waiting import take, until, values


@pytest.fixture
def name(namespace, topic):
    return f"{namespace}/{topic}"


@pytest.fixture
def set_policy(backend, namespace):
    async def set_policy(policy, value):
        await backend.rest("POST", f"namespaces/{namespace}/{policy}", json.dumps(value).encode())

    return set_policy


async def send_across_a_split(client, admin, name):
    async with client.open_producer(name, create=True) as producer:
        await producer.send(b"parent", key="k")
        await admin.split(name, 0)
        await producer.send(b"child", key="k")


async def says(consumer, words):
    await until(lambda: words in (consumer.statistics().waiting_for or ""))


@pytest.mark.parametrize(
    ("kind", "policy", "value"),
    [
        ("queue", "subscriptionTypesEnabled", ["Shared"]),
        ("stream", "subscriptionTypesEnabled", ["Exclusive"]),
        ("queue", "maxConsumersPerTopic", 1),
        ("stream", "maxConsumersPerTopic", 1),
        ("queue", "maxSubscriptionsPerTopic", 1),
        ("stream", "maxSubscriptionsPerTopic", 1),
        ("queue", "maxConsumersPerSubscription", 1),
    ],
)
@pytest.mark.parametrize("start", ["earliest", "latest"])
async def test_a_policy_that_allows_the_consumer_itself_does_not_stop_it_at_a_sealed_segment(
    client, admin, name, set_policy, kind, policy, value, start
):
    await set_policy(policy, value)
    await send_across_a_split(client, admin, name)
    async with (
        getattr(client, f"open_{kind}_consumer")(name, "s", start=start) as consumer,
        client.open_producer(name) as producer,
    ):
        await producer.send(b"new", key="k")
        expected = [b"parent", b"child", b"new"] if start == "earliest" else [b"new"]
        received = [(await take(consumer, 1))[0].value for _ in expected]
        assert sorted(received) == sorted(expected)


@pytest.mark.parametrize("kind", ["stream", "checkpoint"])
async def test_a_type_that_is_not_enabled_fails_the_open_by_name(client, name, set_policy, kind):
    await set_policy("subscriptionTypesEnabled", ["Shared"])
    arguments = [name] if kind == "checkpoint" else [name, "s"]
    with pytest.raises(dagwatch.BrokerError, match="policy subscriptionTypesEnabled") as caught:
        async with getattr(client, f"open_{kind}_consumer")(*arguments, create=True):
            pass
    assert not caught.value.retryable


async def test_members_leave_a_segment_to_one_for_as_long_as_they_may_not_share_it(
    client, name, set_policy, monkeypatch
):
    def segments():
        return [member._topics[0].segment_consumers[0] for member in (first, second)]

    monkeypatch.setattr(stand_in, "_CHECK_SECONDS", 0.2)
    await set_policy("subscriptionTypesEnabled", ["Exclusive"])
    async with (
        client.open_producer(name, create=True) as producer,
        client.open_stream_consumer(name, "s") as first,
        client.open_stream_consumer(name, "s") as second,
        trio.open_nursery() as nursery,
    ):
        handled = []
        for member in (first, second):
            nursery.start_soon(member.process, handled.append)
        await send_to_all_keys(producer, b"")
        await until(lambda: {message.key for message in handled} == set(KEYS))
        await until(lambda: all(each.stand_in.is_needed for each in segments()))
        await until(lambda: any(each.is_attached for each in segments()))
        await set_policy("subscriptionTypesEnabled", ["Exclusive", "Key_Shared", "Shared"])
        await until(lambda: all(each.is_attached for each in segments()))
        await send_to_all_keys(producer, b"")
        await until(lambda: len(handled) == 2 * len(KEYS))
        assert first.statistics().error is second.statistics().error is None
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("policy", ["maxConsumersPerTopic", "maxSubscriptionsPerTopic"])
async def test_a_queue_consumer_over_a_limit_fails_its_open_by_name(
    backend, name, set_policy, policy
):
    await set_policy(policy, 1)
    async with (
        dagwatch.open_client(backend.url) as client,
        client.open_queue_consumer(name, "first", create=True),
    ):
        with pytest.raises(dagwatch.BrokerError, match=f"policy {policy}") as caught:
            async with client.open_queue_consumer(name, "second"):
                pass
        assert caught.value.retryable


async def test_a_member_over_the_limit_of_consumers_names_it_and_gets_in_later(
    client, name, set_policy
):
    await set_policy("maxConsumersPerTopic", 1)
    async with (
        client.open_producer(name, create=True) as producer,
        client.open_queue_consumer(name, "other") as other,
        client.open_stream_consumer(name, "s") as member,
    ):
        await says(member, "policy maxConsumersPerTopic")
        await other.aclose()
        await producer.send(b"paid")
        assert values(await take(member, 1)) == [b"paid"]


async def test_a_consumer_at_its_limit_of_unacknowledged_messages_names_it(
    client, name, set_policy
):
    await set_policy("maxUnackedMessagesPerConsumer", 100)
    async with (
        client.open_producer(name, create=True) as producer,
        client.open_queue_consumer(name, "s") as consumer,
    ):
        await producer.enqueue_many([b"first"] * 100, keys=["k"] * 100)
        held = await take(consumer, 100, ack=False)
        await producer.send(b"next")
        await says(consumer, "policy maxUnackedMessagesPerConsumer")
        consumer.ack_all(held)
        assert values(await take(consumer, 1)) == [b"next"]
        assert consumer.statistics().waiting_for is None


async def test_a_subscription_at_its_limit_of_unacknowledged_messages_names_it(
    client, name, set_policy
):
    await set_policy("maxUnackedMessagesPerSubscription", 100)
    async with (
        client.open_producer(name, create=True) as producer,
        client.open_queue_consumer(name, "s") as consumer,
    ):
        await producer.enqueue_many([b"first"] * 200, keys=["k"] * 200)
        await take(consumer, 200, ack=False)
        for _ in range(3):  # a read that is under way at the limit still brings one
            await producer.send(b"next")
        await until(
            lambda: (
                consumer.receive_nowait() is None
                and "maxUnackedMessagesPerSubscription" in (consumer.statistics().waiting_for or "")
            )
        )


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_subscription_that_may_not_be_created_by_subscribing_needs_the_admin_service(
    backend, client, admin, name, set_policy, kind
):
    await set_policy("autoSubscriptionCreation", {"allowAutoSubscriptionCreation": False})
    await admin.create(name)
    async with dagwatch.open_client(backend.url) as without_admin:
        with pytest.raises(dagwatch.BrokerError, match="policy autoSubscriptionCreation") as caught:
            async with getattr(without_admin, f"open_{kind}_consumer")(name, "s"):
                pass
        assert not caught.value.retryable
    # It is created on the active segments only, and so begins there.
    await send_across_a_split(client, admin, name)
    async with getattr(client, f"open_{kind}_consumer")(name, "s") as consumer:
        assert values(await take(consumer, 1)) == [b"child"]


async def test_a_checkpoint_consumer_goes_on_to_a_new_ledger_with_room_for_one_reader(
    backend, client, namespace, name, set_policy
):
    await set_policy("maxConsumersPerTopic", 1)
    async with client.open_producer(name, create=True) as producer:
        await producer.send(b"old ledger")
        await backend.unload(namespace)
        await producer.send(b"new ledger")
    async with client.open_checkpoint_consumer(name, on_gap="raise") as consumer:
        assert values(await take(consumer, 2, ack=False)) == [b"old ledger", b"new ledger"]


async def test_a_topic_that_may_not_be_created_fails_the_open_by_name(client, name, set_policy):
    await set_policy("autoTopicCreation", {"allowAutoTopicCreation": False})
    with pytest.raises(dagwatch.TopicNotFoundError, match="policy autoTopicCreation"):
        async with client.open_watch(name, create=True):
            pass
