"""The simulator's operations that disturb brokers and connections, as a client meets them."""

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.replay import SEED
from tests.support.waiting import epoch, take, until, values


@pytest.fixture
async def cluster():
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, brokers=3) as sim:
        sim.create("orders")
        yield sim


def stored(sim):
    return values(sim.messages("orders"))


async def test_a_cut_is_noticed_at_once_and_a_silence_by_the_keepalive(sim, watch, events):
    sim.cut()
    await events.wait_for(dagwatch.Reconnected)
    start = trio.current_time()
    sim.silence()
    lost = await events.wait_for(dagwatch.Disconnected, 2)
    assert events.time_of(events[0]) == 0
    assert "went silent" in str(lost.cause)
    assert events.time_of(lost) - start == pytest.approx(20, abs=0.1)


async def test_a_broker_keeps_the_consumer_of_a_silent_connection_for_a_minute(sim, url):
    async with dagwatch.open_client(url) as client:
        async with client.open_stream_consumer("orders", "work") as consumer:
            sim.silence()
            sim.append("orders", 0, [b"late"])
            await take(consumer, 1)
            assert 60 <= trio.current_time() < 62


async def test_a_killed_broker_refuses_connections_until_it_is_restarted(sim, url, watch, events):
    sim.kill(0)
    sim.kill(0)
    await trio.sleep(100)
    assert not watch.statistics().connected
    sim.restart(0)
    await events.wait_for(dagwatch.Reconnected)
    sim.restart(0)
    await events.wait_for(dagwatch.Reconnected, 2)


async def test_traffic_follows_a_segment_and_a_controller_to_each_broker(cluster):
    async with (
        dagwatch.open_client(cluster.pulsar_url) as client,
        client.open_producer("orders") as producer,
        client.open_stream_consumer("orders", "work") as consumer,
    ):
        for broker in (2, 0, 1):
            cluster.move_segment("orders", 0, to=broker)
            cluster.move_controller("orders", to=broker)
            await producer.send(b"%d" % broker)
            assert values(await take(consumer, 1)) == [b"%d" % broker]
            await trio.sleep(10)
            topic = cluster._cluster.topic("public/default/orders")
            assert (cluster._log("orders", 0).owner, topic.controller) == (broker, broker)
            assert [bool(each.client) for each in topic.groups["work"].members.values()] == [True]


async def test_a_delayed_layout_comes_when_the_block_ends_and_a_dropped_one_never(
    sim, client, watch
):
    with sim.delay("layouts"):
        sim.split("orders", 0)
        await trio.sleep(5)
        assert watch.layout.epoch == 0
    await epoch(watch, 1)
    with sim.drop("layouts"):
        sim.split("orders", 1)
        async with client.open_watch("orders") as fresh:
            assert fresh.layout.epoch == 2
        await trio.sleep(5)
    await trio.sleep(5)
    assert watch.layout.epoch == 1


async def test_a_send_whose_receipt_is_dropped_may_be_stored(sim, client):
    async with client.open_producer("orders", send_timeout=5) as producer:
        with sim.drop("send_receipts"), pytest.raises(dagwatch.SendError) as failure:
            await producer.send(b"a")
    assert (failure.value.maybe_stored, stored(sim)) == (True, [b"a"])


async def test_a_commit_waits_for_a_delayed_receipt(sim, consumer):
    sim.append("orders", 0, [b"a"])
    await take(consumer, 1)
    with sim.delay("ack_receipts"), pytest.raises(trio.TooSlowError), trio.fail_after(5):
        await consumer.commit()
    await consumer.commit()


async def test_a_member_is_not_told_of_a_dropped_assignment(sim, tap, client):
    async with client.open_stream_consumer("orders", "work"):
        with sim.drop("assignments"):
            async with client.open_stream_consumer("orders", "work"):
                pass
        assert tap.replies(schema.ScalableTopicAssignmentUpdate) == []
        async with client.open_stream_consumer("orders", "work"):
            await until(lambda: tap.replies(schema.ScalableTopicAssignmentUpdate))


async def test_latency_slows_a_send_until_its_block_ends(sim, producer):
    with sim.latency(2):
        await producer.send(b"slow")
    slow = trio.current_time()
    await trio.sleep(4)  # the producer pinged while it waited, and those are still on their way
    began = trio.current_time()
    await producer.send(b"quick")
    assert trio.current_time() - began < 0.01 < slow <= 4.01


@pytest.mark.parametrize("kind", ["connect", "watch", "lookup", "producer", "subscribe", "join"])
async def test_only_the_next_request_of_a_kind_is_refused(sim, url, kind):
    async def open_all():
        async with (
            dagwatch.open_client(url) as client,
            client.open_producer("orders"),
            client.open_stream_consumer("orders", "work"),
        ):
            pass

    sim.refuse_next(kind, "AuthorizationError")
    with pytest.raises(dagwatch.AuthError, match="Refused by the test"):
        await open_all()
    await open_all()


@pytest.mark.parametrize(
    ("error", "expected"), [("PersistenceError", [b"a", b"b"]), ("ChecksumError", [b"b"])]
)
async def test_no_send_overtakes_a_refused_one_that_comes_again(sim, client, error, expected):
    async with client.open_producer("orders", linger=0) as producer:
        sim.refuse_next("send", error)
        large = [bytes(200_000) + each for each in (b"a", b"b")]  # so each is an entry
        await producer.enqueue_many(large, keys=["k", "k"])
        await trio.sleep(5)
        assert [value[-1:] for value in stored(sim)] == expected
        if len(expected) == 1:
            with pytest.raises(dagwatch.SendError, match="was not stored"):
                await producer.flush()


async def test_chaos_keeps_to_its_faults_and_leaves_none_behind(cluster):
    with cluster.chaos("orders", faults={"outage", "drop", "refuse_next", "split"}):
        await trio.sleep(100)
    history = cluster.history
    operations = {what.partition("(")[0] for _, what in history}
    assert operations == {"create", "chaos", "outage", "drop", "refuse_next", "split"}
    assert 60 < len([what for _, what in history if not what.endswith("ends")]) < 130
    async with dagwatch.open_client(cluster.url) as client, client.open_producer("orders") as p:
        await p.send(b"calm")
        await trio.sleep(100)
        assert (p.statistics().reconnects, cluster.history) == (0, history)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda sim: sim.kill(3), "from 0 to 2"),
        (lambda sim: sim.restart(None), "from 0 to 2"),
        (lambda sim: sim.cut(-1), "from 0 to 2"),
        (lambda sim: (sim.kill(1), sim.move_controller("orders", to=1)), "Broker 1 is down"),
        (lambda sim: sim.move_segment("orders", 9, to=1), "Segment not found"),
        (lambda sim: sim.refuse_next("fetch"), "one of connect, lookup"),
        (lambda sim: sim.refuse_next("ack", "Oops"), "one of UnknownError"),
        (lambda sim: sim.drop("receipts").__enter__(), "send_receipts, ack_receipts"),
        (lambda sim: sim.latency(-1).__enter__(), "from 0 up"),
        (lambda sim: sim.rebucket("orders", 0, 2.5), "whole number"),
        (lambda sim: sim.append("orders", 0, [b""], keys=[b"k"]), "a str or None"),
        (
            lambda sim: (sim.create("one"), sim.chaos("one", faults=["merge"]).__enter__()),
            "None of",
        ),
        (lambda sim: sim.chaos("nothing").__enter__(), "not found"),
        (lambda sim: sim.chaos("orders", interval=0).__enter__(), "above 0"),
        (lambda sim: sim.chaos("orders", faults="cut").__enter__(), "must be a list"),
        (lambda sim: sim.chaos("orders", faults=["trim"]).__enter__(), "one of split, merge"),
    ],
)
async def test_a_mistake_is_named(cluster, mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake(cluster)


async def test_chaos_strikes_at_once_and_leaves_a_killed_broker_down(cluster):
    cluster.kill(1)
    with cluster.chaos("orders", faults=["restart"]):
        assert cluster.history[-2][1].startswith("restart")
        await trio.sleep(50)
    assert "restart(1)" not in [what for _, what in cluster.history]


async def test_a_block_operation_without_its_with_warns(cluster):
    with pytest.warns(RuntimeWarning, match=r"drop\('layouts'\) has done nothing"):
        cluster.drop("layouts")
