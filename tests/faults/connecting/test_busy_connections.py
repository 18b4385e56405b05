"""A connection that is slow, or that a broker is not reading, is no outage. A dead one still is."""

from contextlib import AsyncExitStack

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch import Disconnected
from dagwatch._protocol import schema
from dagwatch._session.pool import MAX_SLOTS
from dagwatch.testing import force_close
from tests.support.replay import SEED
from tests.support.waiting import take, until, values

MB = 1_000_000
CLUSTERS = {"alone": {}, "cluster": {"brokers": 2}, "proxy": {"brokers": 2, "proxy": True}}


@pytest.fixture(params=CLUSTERS)
async def cluster(request):
    """Its topic "slow" is on the last broker, and the URL names the first."""
    options = CLUSTERS[request.param]
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, **options) as sim:
        for topic in ("slow", "fast"):
            sim.create(topic)
            sim.move_segment(topic, 0, to=options.get("brokers", 1) - 1)
        yield sim


@pytest.fixture
async def direct(url, events):
    """A client with no tap in its way, since a tap's queues have no limit."""
    async with dagwatch.open_client(url, on_event=events) as client:
        yield client


def line_with(tap, kind):
    return [line for line in tap.lines if any(isinstance(c, kind) for c in line.requests)][-1]


async def enqueue_all(producer, count):
    for number in range(count):
        await producer.enqueue(b"%d" % number)


@pytest.mark.parametrize("patience", [30, 5])
async def test_a_large_message_crosses_a_slow_uplink(sim, url, events, patience):
    async with (
        dagwatch.open_client(url, request_timeout=patience, on_event=events) as client,
        client.open_producer("orders", send_timeout=None) as producer,
    ):
        with sim.bandwidth(up=150_000), trio.fail_after(30):
            await producer.send(bytes(4 * MB))
    assert (len(sim.messages("orders")), events.of(Disconnected)) == (1, [])


async def test_progress_in_writing_is_life_by_itself(sim, url, events):
    async with (
        dagwatch.open_client(url, keepalive=3, on_event=events) as client,
        client.open_producer("orders") as producer,
    ):
        with sim.bandwidth(up=150_000), trio.fail_after(30):
            await producer.enqueue(bytes(4 * MB))
            for _ in range(8):  # which leaves no older connection to vouch for the broker
                await trio.sleep(3)
                await force_close(producer)
            await producer.flush()
    assert all("forced closed" in str(event.cause) for event in events.of(Disconnected))
    assert producer.statistics().possible_duplicates == 0


async def test_a_large_message_may_wait_in_a_buffer_on_the_way(sim, client, events):
    async with client.open_producer("orders") as producer:
        with sim.bandwidth(up=150_000):  # the tap takes all of it at once
            await producer.send(bytes(4 * MB))
    assert (len(sim.messages("orders")), events.of(Disconnected)) == (1, [])


async def test_acks_and_attaching_wait_behind_prefetched_messages(sim, direct, events):
    for _ in range(200):
        sim.append("orders", 0, [bytes(100_000)])
    sim.create("refunds")
    with sim.bandwidth(down=100_000):
        async with direct.open_queue_consumer("orders", "work") as consumer:
            for _ in range(20):
                await take(consumer, 1)
            async with direct.open_queue_consumer("refunds", "work"):
                pass
            taken = [(await take(consumer, 1))[0] for _ in range(180)]
            await consumer.commit()
    assert not any(message.redelivery_count for message in taken)
    assert (sim.backlog("orders", "work"), events.of(Disconnected)) == (0, [])


async def test_a_commit_waits_for_a_receipt_that_is_behind_prefetched_messages(sim, direct):
    for _ in range(200):
        sim.append("orders", 0, [bytes(100_000)])
    with sim.bandwidth(down=100_000):
        async with direct.open_queue_consumer("orders", "work") as consumer:
            await take(consumer, 2)
            began = trio.current_time()
            await consumer.commit()
            assert trio.current_time() - began > 30
    assert sim.backlog("orders", "work") == 198


async def test_a_consumer_that_only_receives_is_not_dropped_by_the_broker(sim, direct, events):
    for _ in range(200):
        sim.append("orders", 0, [bytes(100_000)])
    with sim.bandwidth(down=100_000):
        async with direct.open_queue_consumer("orders", "work"):
            await trio.sleep(150)
    assert events.of(Disconnected) == []


async def test_a_request_that_is_never_answered_times_out_on_a_busy_connection(
    sim, tap, client, events
):
    async with client.open_queue_consumer("orders", "work") as consumer:
        with sim.bandwidth(down=100_000), tap.on_request(schema.Ack):
            for _ in range(100):
                sim.append("orders", 0, [bytes(30_000)])
            await take(consumer, 1)
            cause = (await events.wait_for(Disconnected)).cause
    assert isinstance(cause, dagwatch.RequestTimeoutError)


async def test_a_send_that_is_read_and_never_answered_times_out(tap, client, events):
    async with client.open_producer("orders", send_timeout=None) as producer:
        with tap.on_request(schema.Send):
            start = trio.current_time()
            await producer.enqueue(b"lost")
            await trio.sleep(5)
            assert "waits for a receipt from" in producer.statistics().waiting_for
            disconnected = await events.wait_for(Disconnected)
    assert events.time_of(disconnected) - start == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("rate", [100, 40, 10])
async def test_a_limited_topic_holds_up_nothing_else(cluster, events, rate):
    url = cluster.pulsar_url.split(",")[0]
    async with (
        dagwatch.open_client(url, on_event=events) as client,
        client.open_producer("slow", send_timeout=None) as slow,
        client.open_producer("fast") as fast,
        client.open_queue_consumer("fast", "work") as consumer,
    ):
        with cluster.publish_rate("slow", rate):
            await enqueue_all(slow, 1000)
            await slow.flush()
            await enqueue_all(slow, 2000)
            await trio.sleep(3)
            with trio.fail_after(1):
                await fast.send(b"prompt")
                await take(consumer, 1)
                await consumer.commit()
            assert "publishRate" in slow.statistics().waiting_for
            assert fast.statistics().waiting_for is None
            await slow.flush()
            assert slow.statistics().waiting_for is None
            await slow.send(b"last")
    assert (len(cluster.messages("slow")), events.of(Disconnected)) == (3001, [])


async def test_a_send_that_a_limit_holds_too_long_fails_by_naming_it(sim, direct, events):
    async with direct.open_producer("orders") as producer:
        with sim.publish_rate("orders", 10):
            await enqueue_all(producer, 1000)
            await producer.flush()
            with pytest.raises(dagwatch.SendError, match="publishRate"):
                await producer.send(b"late")
            await trio.sleep(100)
        await producer.send(b"in time")
    assert events.of(Disconnected) == []


@pytest.mark.parametrize(("age", "seconds"), [(0, 35), (7, 28), (29, 20), (37, 28), (72, 23)])
async def test_a_dead_connection_is_replaced_once_the_brokers_ping_is_overdue(
    sim, tap, client, events, age, seconds
):
    async with client.open_producer("orders", send_timeout=None) as producer:
        await trio.sleep(age)
        await producer.send(b"first")
        start, line_with(tap, schema.Send).silent = trio.current_time(), True
        await producer.send(b"second")
    assert events.time_of(events.of(Disconnected)[0]) - start == pytest.approx(seconds, abs=0.5)
    assert values(sim.messages("orders")) == [b"first", b"second"]


@pytest.mark.parametrize(("period", "age", "rate"), [(10, 0, 5), (45, 50, 5), (300, 40, 25)])
async def test_a_limit_is_no_outage_at_a_broker_with_another_ping_interval(
    sim, url, events, monkeypatch, period, age, rate
):
    monkeypatch.setattr("broker_sim._serving.connection._KEEPALIVE_SECONDS", period)
    async with (
        dagwatch.open_client(url, on_event=events) as client,
        client.open_producer("orders", send_timeout=None) as producer,
    ):
        await trio.sleep(age)
        with sim.publish_rate("orders", rate):
            await enqueue_all(producer, 1000)
            await producer.flush()
            await producer.send(b"held up")
    assert events.of(Disconnected) == []


async def test_an_idle_producers_dead_connection_gets_no_extra_time(tap, producer, events):
    await producer.send(b"first")
    await until(lambda: schema.Pong() in line_with(tap, schema.Send).replies)
    start, line_with(tap, schema.Send).silent = trio.current_time(), True
    assert events.time_of(await events.wait_for(Disconnected)) - start < 20.5


@pytest.mark.parametrize("only_the_owner", [False, True])
async def test_a_silent_broker_is_found_as_quickly_under_a_flood(cluster, events, only_the_owner):
    url = cluster.pulsar_url.split(",")[0]
    async with (
        dagwatch.open_client(url, on_event=events) as client,
        client.open_producer("slow", send_timeout=None) as producer,
        client.open_queue_consumer("fast", "work"),
    ):
        await producer.send(b"first")
        start = trio.current_time()
        cluster.silence(len(cluster._brokers) - 1 if only_the_owner else None)
        for _ in range(19):
            await producer.enqueue(bytes(100_000))
            await trio.sleep(1)
        await until(lambda: "went silent" in (producer.statistics().waiting_for or ""))
        assert trio.current_time() - start < 20.5
        await producer.flush()


async def test_a_newer_connection_does_not_vouch_for_a_silent_one(sim, direct, events):
    async with direct.open_producer("orders", send_timeout=None) as producer:
        await trio.sleep(8)  # so the watch's connection falls silent, and is replaced, first
        await producer.send(b"first")
        start = trio.current_time()
        sim.silence()
        await producer.send(b"second")
    assert events.time_of(events.of(Disconnected)[1]) - start == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("topics", [1, 1000])
async def test_a_thousand_producers_share_a_few_connections(sim, topics):
    async with dagwatch.open_client(sim.pulsar_url) as client:
        async with AsyncExitStack() as stack:
            for number in range(1000):
                block = client.open_producer(f"topic-{number % topics}", create=True)
                await (await stack.enter_async_context(block)).send(b"one")
            assert len(sim._connections()) == 1 + min(topics, MAX_SLOTS)
        await until(lambda: len(sim._connections()) == 1)


async def test_connections_that_nothing_uses_are_closed_without_a_word(cluster, events):
    async with (
        dagwatch.open_client(cluster.url, on_event=events) as client,
        client.open_watch("slow"),
    ):
        for _ in range(2):
            async with (
                client.open_producer("slow") as producer,
                client.open_stream_consumer("slow", "work") as consumer,
            ):
                await producer.send(b"one")
                await take(consumer, 1)
            assert len(cluster._connections()) > 2
            await until(lambda: len(cluster._connections()) == 1)
    assert events.of(Disconnected) == []
