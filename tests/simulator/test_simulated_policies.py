"""The operations for policies and seeks: their arguments, and all that takes time."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import broker_sim
from dagwatch._protocol import schema
from dagwatch._protocol.codes import InitialPosition, ServerError, SubType
from tests.support.raw_consuming import first_segment, open_line
from tests.support.raw_policies import consumer_refusal, producer_refusal, send_refusal

SEGMENT = first_segment("orders")
NAMESPACE = "public/default"


@pytest.fixture
async def line(url):
    async with open_line(url) as line:
        yield line


async def wait(line, seconds):
    """A line answers pings only while it reads."""
    with trio.move_on_after(seconds):
        while True:
            await line.catch_up()
            await trio.sleep(10)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda sim: sim.set_policies("orders"), "needs a policy"),
        (lambda sim: sim.set_policies("ordres", message_ttl=1), "Topic not found"),
        (lambda sim: sim.set_policies("orders", max_consumer_per_topic=1), "try max_consumers_per"),
        (lambda sim: sim.set_policies("orders", max_consumers_per_topic=-1), "0 or more"),
        (lambda sim: sim.set_policies("orders", max_consumers_per_topic=True), "whole number"),
        (lambda sim: sim.set_policies("orders", max_message_size=10**7), "from 0 to 5,242,880"),
        (lambda sim: sim.set_policies("orders", encryption_required="no"), "True or False"),
        (lambda sim: sim.set_policies("orders", subscription_types_enabled="Shared"), "a list of"),
        (lambda sim: sim.set_policies("orders", subscription_types_enabled=["shared"]), "Shared"),
        (lambda sim: sim.set_policies("orders", subscription_auth_mode="prefix"), "'Prefix'"),
        (lambda sim: sim.set_policies("orders", subscribe_rate=5), "count, seconds"),
        (lambda sim: sim.set_policies("orders", dispatch_rate=(5, 0)), "above 0"),
        (lambda sim: sim.set_policies("orders", backlog_quota=(5, "hold")), "producer_exception"),
        (lambda sim: sim.set_policies("orders", auto_topic_creation=False), "of a namespace"),
        (lambda sim: sim.seek("orders", "misspelt", "earliest"), "Subscription not found"),
        (lambda sim: sim.seek("orders", "work", "start"), "'earliest', 'latest' or a datetime"),
        (lambda sim: sim.seek("orders", "work", datetime.fromisoformat("2026-01-01")), "aware"),
        (lambda sim: sim.seek("ordres", "work", "latest"), "not found"),
        (lambda sim: sim.add_partitions("orders", 4), "not the partitioned topic"),
        (lambda sim: sim.add_partitions("orders", "4"), "whole number"),
        (lambda sim: sim.migrate_cluster("orders", to="pulsar://b:6650"), "tenant/namespace"),
        (lambda sim: sim.migrate_cluster(NAMESPACE, to="b:6650"), "pulsar://"),
    ],
)
async def test_a_wrong_argument_is_refused_and_leaves_no_history(sim, call, words):
    before = sim.history
    with pytest.raises(ValueError, match=words):
        call(sim)
    assert sim.history == before


async def test_one_wrong_policy_keeps_the_others_from_being_set(sim, line):
    with pytest.raises(ValueError, match="message_ttl"):
        sim.set_policies("orders", encryption_required=True, message_ttl=-1)
    sim.set_policies("orders", message_ttl=5)
    assert await producer_refusal(line, SEGMENT) is None


async def test_a_topics_policy_reaches_later_segments_and_ends_with_the_topic(sim, line):
    sim.set_policies("orders", max_message_size=500)
    sim.create("other")
    sim.split("orders", 0)
    assert await send_refusal(line, "segment://public/default/orders/0000-7fff-1", size=501)
    assert await send_refusal(line, first_segment("other"), size=501) is None
    sim.delete("orders")
    sim.create("orders")
    assert await send_refusal(line, SEGMENT, size=501) is None


def test_the_operations_work_from_plain_code_and_show_in_the_history():
    with broker_sim.blocking.open_simulator() as sim:
        sim.create_classic("old", 2)
        sim.append("old", 0, [b"a"])

        async def subscribe():
            async with open_line(sim.pulsar_url) as line:
                await line.subscribe("persistent://public/default/old-partition-0")

        trio.run(subscribe)
        sim.set_policies("old", subscription_expiration_time=60)
        sim.seek("old", "work", "latest")
        assert sim.backlog("old", "work") == 0
        sim.add_partitions("old", 3)
        sim.migrate_cluster(NAMESPACE, to="pulsar://other:6650")
        assert [what for _, what in sim.history[1:]] == [
            "set_policies('old', subscription_expiration_time=60)",
            "seek('old', 'work', 'latest')",
            "add_partitions('old', 3)",
            "migrate_cluster('public/default', to='pulsar://other:6650')",
        ]


async def test_a_seek_goes_to_a_time_in_each_segment(sim, line):
    await line.subscribe(SEGMENT)
    start = datetime.now(UTC) + timedelta(days=1)
    for hours in range(3):
        sim.append("orders", 0, [b"a"], publish_time=start + timedelta(hours=hours))
    for to, backlog in [("latest", 0), (start + timedelta(hours=1), 2), ("earliest", 3)]:
        sim.seek("orders", "work", to)
        assert sim.backlog("orders", "work") == backlog


async def test_only_a_subscription_that_is_idle_for_the_whole_time_expires(sim, line):
    sim.set_policies(NAMESPACE, subscription_expiration_time=2)
    sim.append("orders", 0, [b"a"])
    await line.subscribe(SEGMENT, subscription="busy")
    await consumer_refusal(line, SEGMENT)
    await wait(line, 119)
    await consumer_refusal(line, SEGMENT)
    await wait(line, 119)
    assert sim.backlog("orders", "work") == 1
    await wait(line, 2)
    with pytest.raises(ValueError, match="Subscription not found"):
        sim.backlog("orders", "work")
    assert sim.backlog("orders", "busy") == 1


async def test_a_lifted_expiry_or_ttl_takes_nothing(sim, line):
    await consumer_refusal(line, SEGMENT)
    sim.append("orders", 0, [b"a"])
    sim.set_policies(NAMESPACE, subscription_expiration_time=1, message_ttl=60)
    await wait(line, 59)
    sim.set_policies(NAMESPACE, subscription_expiration_time=None, message_ttl=None)
    await wait(line, 600)
    assert sim.backlog("orders", "work") == 1


async def test_each_message_expires_at_its_own_time_and_for_later_subscriptions(sim, line):
    sim.set_policies("orders", message_ttl=60)
    await line.subscribe(SEGMENT)
    sim.append("orders", 0, [b"a", b"b"])
    await wait(line, 30)
    sim.append("orders", 0, [b"c"])
    for seconds, backlog in [(25, 3), (10, 1), (30, 0)]:
        await wait(line, seconds)
        assert sim.backlog("orders", "work") == backlog
    await line.subscribe(SEGMENT, subscription="late")
    assert sim.backlog("orders", "late") == 3
    await wait(line, 301)
    assert sim.backlog("orders", "late") == 0


async def test_the_subscribe_rate_lets_a_consumer_in_again_after_its_period(sim, line):
    sim.set_policies("orders", subscribe_rate=(1, 20))
    assert await consumer_refusal(line, SEGMENT) is None
    await wait(line, 19)
    assert await consumer_refusal(line, SEGMENT)
    await wait(line, 2)
    assert await consumer_refusal(line, SEGMENT) is None


@pytest.mark.parametrize("kind", [SubType.EXCLUSIVE, SubType.SHARED, SubType.KEY_SHARED])
async def test_a_batch_over_the_dispatch_rate_is_paid_for_afterwards(sim, line, kind):
    sim.set_policies("orders", dispatch_rate=(2, 1))
    await line.publish(SEGMENT, 1, 1, 6, 1)
    start, seconds = trio.current_time(), []
    consumer = await line.subscribe(SEGMENT, 100, subType=kind)
    for _ in range(4):
        await consumer.next()
        seconds.append(round(trio.current_time() - start))
    assert seconds == [0, 0, 1, 4]


@pytest.mark.parametrize(
    "policy", ["max_unacked_messages_per_consumer", "max_unacked_messages_per_subscription"]
)
async def test_a_lifted_limit_frees_a_blocked_consumer(sim, line, policy):
    sim.set_policies("orders", **{policy: 2})
    ids = await line.publish(SEGMENT, *[None] * 5)
    consumer = await line.subscribe(SEGMENT, 2)
    await consumer.flow(3)
    assert await consumer.entries(2) == ids[:2]
    sim.set_policies("orders", **{policy: None})
    assert await consumer.entries(3) == ids[2:]


async def test_failover_sends_nothing_for_a_second_after_a_change(sim, line):
    sim.append("orders", 0, [b"a"])
    start = trio.current_time()
    consumer = await line.subscribe(SEGMENT, 1, subType=SubType.FAILOVER)
    await consumer.next()
    assert trio.current_time() - start == pytest.approx(1)


async def test_a_failover_consumer_that_leaves_in_the_pause_is_sent_nothing(sim, line):
    sim.append("orders", 0, [b"a"])
    consumer = await line.subscribe(SEGMENT, 1, subType=SubType.FAILOVER)
    await consumer.close()
    await wait(line, 2)
    assert await consumer.unread(schema.Message | schema.ActiveConsumerChange) == []


async def test_an_appended_batch_of_one_key_goes_to_one_key_shared_consumer(sim, line):
    sim.create_classic("old")
    consumers = [
        await line.subscribe(
            "persistent://public/default/old",
            100,
            subType=SubType.KEY_SHARED,
            consumer_name=name,
            initialPosition=InitialPosition.LATEST,
        )
        for name in "ab"
    ]
    for _ in range(20):
        sim.append("old", 0, [b"a", b"b"], keys=["k", "k"])
    assert sorted([len(await each.unread()) for each in consumers]) == [0, 20]


async def test_the_role_of_a_token_that_is_no_jwt_is_its_text(sim, url):
    sim.set_policies(NAMESPACE, subscription_auth_mode="Prefix")
    async with open_line(url, token="a.b.c") as line:
        assert await line.refusal(SEGMENT) == ServerError.AuthorizationError
        assert await line.refusal(SEGMENT, subscription="a.b.c-work") is None


async def test_a_migration_to_a_tls_url_names_it_as_one_even_for_a_later_topic(sim, line):
    sim.migrate_cluster(NAMESPACE, to="pulsar+ssl://other:6651")
    sim.create("later")
    await line.request(schema.Lookup(topic=first_segment("later")))
    await line.send(schema.Producer(topic=first_segment("later"), producer_id=1, request_id=0))
    notice = await line.take(lambda each: isinstance(each, schema.TopicMigrated))
    assert (notice.brokerServiceUrl, notice.brokerServiceUrlTls) == ("", "pulsar+ssl://other:6651")
