"""Consumers under the policies that take time, a role or a broker's setting to show."""

import itertools
import math

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.checkpoint_groups import Store
from tests.support.waiting import take, until, values

NAMESPACE = "public/default"
SETTING = "acknowledgmentAtBatchIndexLevelEnabled"


def open_consumer(client, kind, subscription="s", **options):
    if kind == "checkpoint":
        return client.open_checkpoint_consumer("orders", **options)
    return getattr(client, f"open_{kind}_consumer")("orders", subscription, **options)


@pytest.fixture
async def prefixed():
    """A simulator whose role billing may use only the subscriptions that begin with its name."""
    async with broker_sim.open_simulator(in_memory=True, tokens={"billing": math.inf}) as sim:
        sim.create("orders")
        sim.set_policies(NAMESPACE, subscription_auth_mode="Prefix")
        sim.append("orders", 0, [b"old"])
        sim.split("orders", 0)
        yield sim


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_consumers_probes_are_named_after_its_subscription(prefixed, kind):
    prefixed.unload("orders")
    prefixed.split("orders", 1)
    prefixed.unload("orders")  # so that the empty segment 1 can be opened only after a probe
    async with (
        dagwatch.open_client(prefixed.url, token="billing") as client,
        open_consumer(client, kind, "billing-1") as consumer,
    ):
        prefixed.append("orders", 3, [b"new"])
        assert {(await take(consumer, 1))[0].value for _ in range(2)} == {b"old", b"new"}


async def test_a_checkpoint_consumer_needs_the_prefix_and_says_so(prefixed):
    async with dagwatch.open_client(prefixed.url, token="billing") as client:
        with pytest.raises(dagwatch.AuthError, match=r"subscriptionAuthMode.*reader_prefix="):
            async with open_consumer(client, "checkpoint"):
                pass
    async with (
        dagwatch.open_client(prefixed.url, token="billing", reader_prefix="billing") as client,
        open_consumer(client, "checkpoint", start=dagwatch.BeforeNewest(3600)) as consumer,
    ):
        assert values(await take(consumer, 1, ack=False)) == [b"old"]


@pytest.mark.parametrize("reader_prefix", [None, "billing"])
async def test_a_checkpoint_group_needs_the_prefix_in_its_name_and_says_so(prefixed, reader_prefix):
    async def read_as(group):
        async with open_consumer(client, "checkpoint", group=group, store=Store()) as member:
            return values(await take(member, 1, ack=False))

    options = {"token": "billing", "reader_prefix": reader_prefix}
    async with dagwatch.open_client(prefixed.url, **options) as client:
        with pytest.raises(dagwatch.AuthError, match=r"subscriptionAuthMode.*group's name"):
            await read_as("mirror")
        assert await read_as("billing-mirror") == [b"old"]


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_subscription_without_the_prefix_fails_by_name(prefixed, kind, fail_fast):
    async with dagwatch.open_client(prefixed.url, token="billing", fail_fast=fail_fast) as client:
        with pytest.raises(dagwatch.AuthError, match="subscriptionAuthMode=Prefix") as caught:
            async with open_consumer(client, kind, "shipping") as consumer:
                await take(consumer, 1)
    assert not caught.value.retryable


@pytest.mark.parametrize("kind", ["queue", "stream"])
@pytest.mark.parametrize("code", [ServerError.NotAllowedError, ServerError.AuthorizationError])
async def test_a_refused_probe_is_never_fatal(sim, tap, client, kind, code):
    def refuse_readers(line, frame):
        if frame.command.durable:
            line.to_broker(frame)
        else:
            request_id = frame.command.request_id
            line.to_client(schema.Error(request_id=request_id, error=code, message="no readers"))

    sim.append("orders", 0, [b"old"])
    sim.split("orders", 0)
    with tap.on_request(schema.Subscribe, refuse_readers):
        async with open_consumer(client, kind) as consumer:
            assert values(await take(consumer, 1)) == [b"old"]


async def test_a_limit_on_subscribing_is_waited_out_after_the_open(sim, tap, consumer):
    words = "Subscribe limited by subscribe rate limit per consumer."
    with tap.refusing_requests(schema.Subscribe, ServerError.NotAllowedError, words):
        sim.unload("orders")
        await until(lambda: "policy subscribeRate" in str(consumer.statistics().waiting_for))
    sim.append("orders", 0, [b"paid"])
    assert values(await take(consumer, 1)) == [b"paid"]


async def test_a_reserved_name_is_refused_for_good(tap, client):
    words = "Subscription with reserved subscription name attempted"
    with (
        tap.refusing_requests(schema.Subscribe, ServerError.ProducerBusy, words),
        pytest.raises(dagwatch.BrokerError, match="reserved") as caught,
    ):
        async with open_consumer(client, "queue", "pulsar.dedup"):
            pass
    assert not caught.value.retryable


async def test_a_consumer_that_its_peers_keep_at_the_subscriptions_limit_says_so(sim, client):
    sim.set_policies(NAMESPACE, max_unacked_messages_per_subscription=10)
    async with open_consumer(client, "queue") as hoarder:
        sim.append("orders", 0, [b"held"] * 10)
        await take(hoarder, 10, ack=False)
        sim.append("orders", 0, [b"next"])
        async with open_consumer(client, "queue") as idle:
            words = "maxUnackedMessagesPerSubscription"
            await until(lambda: words in str(idle.statistics().waiting_for))


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_commit_says_that_the_broker_drops_acks_within_a_batch(sim, client, kind):
    sim.set_policies(NAMESPACE, acknowledgment_at_batch_index_level_enabled=False)
    sim.append("orders", 0, [b"0", b"1"])
    async with open_consumer(client, kind) as consumer:
        await take(consumer, 1)
        with pytest.raises(dagwatch.CommitError, match=SETTING):
            await consumer.commit()
        await take(consumer, 1)
        await consumer.commit()
        assert sim.backlog("orders", "s") == 0


async def test_a_commit_says_so_too_once_the_rest_of_the_batch_has_gone_back(sim, consumer):
    sim.set_policies(NAMESPACE, acknowledgment_at_batch_index_level_enabled=False)
    sim.append("orders", 0, [b"0", b"1"])
    await take(consumer, 1)
    await trio.sleep(1)
    sim.unload("orders")
    await trio.sleep(1)
    with pytest.raises(dagwatch.CommitError, match=SETTING):
        await consumer.commit()


async def test_a_broker_that_keeps_acks_within_a_batch_is_asked_once(sim, tap, consumer):
    sim.append("orders", 0, [b""] * 4)
    for _ in range(3):
        await take(consumer, 1)
        await consumer.commit()
    assert [each.durable for each in tap.requests(schema.Subscribe)] == [True, False]


@pytest.mark.parametrize("delay", [0, 1])
async def test_a_nack_brings_no_acknowledged_neighbour_where_the_broker_drops_their_acks(
    sim, consumer, delay
):
    sim.set_policies(NAMESPACE, acknowledgment_at_batch_index_level_enabled=False)
    sim.append("orders", 0, [b"good", b"bad"])
    await take(consumer, 1)
    (bad,) = await take(consumer, 1, ack=False)
    await trio.sleep(1)
    consumer.nack(bad, delay=delay)
    assert values(await take(consumer, 1)) == [b"bad"]
    await consumer.commit()
    await trio.sleep(60)
    assert (consumer.receive_nowait(), sim.backlog("orders", "work")) == (None, 0)


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_live_consumer_does_not_read_a_segment_again_when_cursors_expire(sim, client, kind):
    sim.set_policies(NAMESPACE, subscription_expiration_time=1)
    async with open_consumer(client, kind) as consumer:
        sim.append("orders", 0, [b"once"])
        sim.split("orders", 0)
        await take(consumer, 1)
        for disturb in (lambda: None, lambda: sim.restart(0)):
            disturb()
            await trio.sleep(400)
            assert consumer.receive_nowait() is None
        with sim.outage():
            await trio.sleep(400)
        sim.append("orders", 1, [b"new"])
        assert values(await take(consumer, 1)) == [b"new"]


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_topic_that_has_moved_to_another_cluster_is_a_final_error(sim, client, kind):
    async def check(call):
        with pytest.raises(dagwatch.BrokerError, match="pulsar://other:6650") as caught:
            await call()
        assert (caught.value.code, caught.value.retryable) == ("TopicMigrated", False)

    async with open_consumer(client, kind) as consumer:
        sim.migrate_cluster(NAMESPACE, to="pulsar://other:6650")
        await check(lambda: take(consumer, 1))
    began = trio.current_time()
    for start in ("earliest", "latest"):
        await check(open_consumer(client, kind, start=start).__aenter__)
    assert trio.current_time() - began < 1


async def test_added_partitions_are_noticed_within_a_minute(sim, client):
    sim.create_classic("old", 2)
    async with client.open_watch("old") as watch:
        for total in (4, 5, 6, 7):
            sim.add_partitions("old", total)
            await trio.sleep(60)
            assert len(watch.layout.active) == total
        assert watch.statistics().reconnects == 0


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_sealed_segment_where_no_cursor_may_be_made_is_a_gap(sim, client, events, kind):
    sim.set_policies(NAMESPACE, auto_subscription_creation=False)
    sim.append("orders", 0, [b"out of reach"])
    sim.split("orders", 0)
    async with open_consumer(client, kind, on_gap="raise") as consumer:
        with pytest.raises(dagwatch.GapError, match=r"segment 0 .* autoSubscriptionCreation"):
            await take(consumer, 1)
    assert [gap.segment_id for gap in events.of(dagwatch.Gap)] == [0]


@pytest.mark.parametrize(("mode", "kind"), [("failover", "Failover"), ("key_shared", "Key_Shared")])
async def test_a_member_starts_at_the_end_where_only_its_own_type_is_enabled(
    sim, client, mode, kind
):
    sim.create_classic("old", 1)
    sim.append("old", 0, [b"history"])
    sim.set_policies(NAMESPACE, subscription_types_enabled=[kind])
    async with client.open_stream_consumer("old", "s", classic_mode=mode, start="latest") as member:
        sim.append("old", 0, [b"new"])
        assert values(await take(member, 1)) == [b"new"]


async def test_a_failover_member_goes_on_once_another_has_skipped_the_entry_that_held_it(
    sim, client, events
):
    def open_member(name, **options):
        return client.open_stream_consumer(
            "old", "s", classic_mode="failover", name=name, **options
        )

    sim.create_classic("old", 1)
    for value in (b"corrupt", b"sound"):
        sim.append("old", 0, [value])
    sim.corrupt("old", 0, 0)
    async with open_member("z") as held:
        await until(lambda: held.receive_nowait() or events.of(dagwatch.Corrupt))
        async with open_member("a", on_corrupt="skip") as skipping:
            assert values(await take(skipping, 1)) == [b"sound"]
        sim.append("old", 0, [b"new"])
        assert values(await take(held, 1)) == [b"new"]


async def test_a_batch_that_came_again_and_was_then_acknowledged_whole_commits(sim, consumer):
    sim.set_policies(NAMESPACE, acknowledgment_at_batch_index_level_enabled=False)
    sim.append("orders", 0, [b"0", b"1"])
    await take(consumer, 1)
    await trio.sleep(1)
    sim.unload("orders")
    await trio.sleep(1)
    consumer.ack_all(await consumer.receive_batch())
    await consumer.commit()
    assert sim.backlog("orders", "work") == 0


async def test_a_cancelled_commit_does_not_hide_dropped_acks_from_the_next(sim, tap, consumer):
    sim.set_policies(NAMESPACE, acknowledgment_at_batch_index_level_enabled=False)
    sim.append("orders", 0, [b"0", b"1"])
    await take(consumer, 1)
    with tap.holding(schema.Success), trio.move_on_after(1):
        await consumer.commit()
    with pytest.raises(dagwatch.CommitError, match=SETTING):
        await consumer.commit()


async def test_dropped_acks_are_found_out_on_a_slow_link(sim, url):
    sim.set_policies(NAMESPACE, acknowledgment_at_batch_index_level_enabled=False)
    for _ in range(100):
        sim.append("orders", 0, [bytes(5000)] * 10)
    with sim.bandwidth(down=100_000):
        async with dagwatch.open_client(url) as client, open_consumer(client, "queue") as consumer:
            await take(consumer, 1)
            with pytest.raises(dagwatch.CommitError, match=SETTING):
                await consumer.commit()


async def test_a_commit_that_may_not_check_the_brokers_setting_warns(sim, consumer, caplog):
    sim.set_policies(NAMESPACE, max_consumers_per_topic=1)
    sim.append("orders", 0, [b"0", b"1"])
    await take(consumer, 1)
    await consumer.commit()
    assert f"({SETTING}), and assumes so" in caplog.text


async def test_dead_letters_wait_for_their_classic_topic_to_be_created(sim, tap, events):
    def fail(message):
        raise KeyError

    sim.create_classic("old", 1)
    sim.append("old", 0, [b"poison"])
    dead_letter = dagwatch.DeadLetter("dead", subscription="review")
    async with (
        dagwatch.open_client(tap.url, on_event=events, fail_fast=False) as client,
        client.open_queue_consumer("old", "s", dead_letter=dead_letter) as consumer,
    ):
        with trio.move_on_after(10):
            await consumer.process(fail)
    assert values(sim.messages("dead")) == [b"poison"]
    assert list(map(type, events)) == [dagwatch.DeadLettered]


@pytest.mark.parametrize("start", ["earliest", "latest"])
@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_closed_reader_that_still_counts_does_not_fail_an_open(
    sim, tap, client, kind, start
):
    def refuse_every_other(line, frame):
        if next(is_refused):
            reason = "Exceed the maximum number of subscriptions of the topic"
            code, request_id = ServerError.NotAllowedError, frame.command.request_id
            line.to_client(schema.Error(request_id=request_id, error=code, message=reason))
        else:
            line.to_broker(frame)

    is_refused = itertools.cycle([True, False])
    arguments = ["orders"] if kind == "checkpoint" else ["orders", "s"]
    with tap.on_request(schema.Subscribe, refuse_every_other):
        async with getattr(client, f"open_{kind}_consumer")(*arguments, start=start) as consumer:
            sim.append("orders", 0, [b"new"])
            assert values(await take(consumer, 1, ack=False)) == [b"new"]
