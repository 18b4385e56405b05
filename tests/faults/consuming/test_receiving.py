"""What both kinds of subscription promise about receiving, acks and liveness."""

import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import dagwatch
from dagwatch._protocol import schema
from tests.support.traffic import segment_of
from tests.support.waiting import buffered, take, until, values


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    opener = getattr(client, f"open_{request.param}_consumer")
    return lambda topic="orders", **options: opener(topic, "work", **options)


@pytest.fixture
async def consumer(subscribe):
    async with subscribe() as consumer:
        yield consumer


async def send_batch(producer, count):
    await producer.enqueue_many([b"%d" % n for n in range(count)], keys=["k"] * count)
    await producer.flush()


async def test_a_batch_waits_for_one_message_and_then_for_max_wait(producer, consumer):
    async def trickle():
        for value in b"abc":
            await trio.sleep(10)
            await producer.send(bytes([value]))

    start = trio.current_time()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trickle)
        assert values(await consumer.receive_batch(5, max_wait=15)) == [b"a", b"b"]
        assert trio.current_time() - start == pytest.approx(25, abs=0.1)
        assert values(await consumer.receive_batch(5)) == [b"c"]


async def test_a_batch_may_be_larger_than_the_prefetch_and_ends_when_it_is_full(producer, consumer):
    await send_batch(producer, 30_001)
    with trio.fail_after(10):
        assert len(await consumer.receive_batch(30_000, max_wait=60)) == 30_000
    assert values(await consumer.receive_batch()) == [b"30000"]


async def test_a_batch_ends_at_the_buffer_size(producer, subscribe):
    for _ in range(50):
        await producer.send(bytes(10_000))
    async with subscribe(max_buffer_bytes=100_000) as consumer:
        with trio.fail_after(10):
            assert len(await consumer.receive_batch(50, max_wait=60)) == 9  # with their overhead


async def test_a_cancelled_receive_loses_nothing_however_close_the_arrival(producer, consumer):
    received = []
    for number in range(300):
        await producer.enqueue(b"%d" % number)
        # The message is stored and arrives 0.011 s from now.
        with trio.move_on_after(0.011):
            if number % 2:
                received.append(await consumer.receive())
            else:
                received += await consumer.receive_batch(2, max_wait=1)
    await producer.flush()
    received += await take(consumer, 300 - len(received))
    assert values(received) == [b"%d" % n for n in range(300)]
    assert consumer.receive_nowait() is None


async def test_nothing_is_handed_out_while_paused(producer, consumer, events):
    await send_batch(producer, 3)
    await take(consumer, 1)
    consumer.pause()
    assert consumer.receive_nowait() is None
    with trio.move_on_after(1000) as waiting:
        await consumer.receive_batch()
    assert waiting.cancelled_caught
    assert consumer.statistics().waiting_for == "it is paused"
    assert not events.of(dagwatch.Evicted)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take, consumer, 2)
        await wait_all_tasks_blocked()
        consumer.resume()


async def test_stop_from_another_thread_ends_iteration_and_leaves_acks_working(
    sim, producer, consumer
):
    async def iterate():
        received.extend([message async for message in consumer])

    received = []
    await producer.send(b"")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(iterate)
        await until(lambda: consumer.statistics().received)
        thread = threading.Thread(target=consumer.stop)
        thread.start()
        thread.join()
    await producer.send(b"too late")
    await buffered(consumer)
    assert await consumer.receive_batch() == []
    with pytest.raises(dagwatch.EndOfStream):
        await consumer.receive()
    consumer.ack_all(received)
    await consumer.commit()
    assert sim.backlog("orders", "work") == 1


async def test_acks_inside_a_batch_count_and_a_close_acks_nothing_else(producer, subscribe):
    await send_batch(producer, 130)
    async with subscribe() as consumer:
        messages = await take(consumer, 100, ack=False)
        consumer.ack_all(messages[1:70] * 2)
        consumer.ack(messages[1])
        statistics = consumer.statistics()
        assert (statistics.received, statistics.unacked) == (100, 31)
        assert statistics.bytes_received == len(b"".join(values(messages)))
    async with subscribe() as consumer:
        assert values(await take(consumer, 61)) == [b"%d" % n for n in [0, *range(70, 130)]]


async def test_a_commit_waits_for_its_own_receipts_alone(sim, tap, producer, consumer):
    async def commit():
        await consumer.commit()
        committed.set()

    committed = trio.Event()
    await send_batch(producer, 2)
    first, second = await take(consumer, 2, ack=False)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(consumer.receive)
        with tap.holding(schema.AckResponse) as held:
            consumer.ack(first)
            nursery.start_soon(commit)
            await trio.sleep(1)
            consumer.ack(second)
            await trio.sleep(1)
            assert not committed.is_set()
            line, receipt = held.pop(0)
            line.to_client(receipt)
            await wait_all_tasks_blocked()
            assert committed.is_set()
        nursery.cancel_scope.cancel()


async def test_a_commit_outlasts_a_short_outage_and_raises_in_a_long_one(
    sim, tap, producer, consumer
):
    await send_batch(producer, 2)
    await take(consumer, 1)
    tap.cut()
    await consumer.commit()
    assert sim.backlog("orders", "work") == 1
    await take(consumer, 1)
    with tap.outage(), pytest.raises(dagwatch.CommitError, match="after 30 s"):
        await consumer.commit()
    await until(lambda: sim.backlog("orders", "work") == 0)


async def test_a_reconnect_repeats_only_what_is_unacknowledged(sim, tap, producer, consumer):
    await send_batch(producer, 4)
    held = await take(consumer, 3, ack=False)
    with tap.outage():
        consumer.ack(held[1])
        await wait_all_tasks_blocked()
    again = await take(consumer, 3, ack=False)
    assert values(again) == [b"0", b"2", b"3"]
    consumer.ack_all([held[0], *again[1:]])
    await consumer.commit()
    assert (consumer.statistics().unacked, sim.backlog("orders", "work")) == (0, 0)


async def test_only_the_segment_with_traffic_gets_acks(sim, tap, client, subscribe):
    sim.create("wide", 16)
    async with client.open_producer("wide") as producer, subscribe("wide") as consumer:
        for _ in range(5):
            await producer.send(b"", key="one")
            await take(consumer, 1)
            await trio.sleep(1)
    assert len(tap.requests(schema.Ack)) == 5


@pytest.mark.parametrize("backlog", [20, 200])
async def test_a_stopped_application_holds_its_budget_and_then_starves_no_segment(
    sim, client, subscribe, backlog, events
):
    sim.create("wide", 16)
    async with (
        client.open_producer("wide") as producer,
        subscribe("wide", max_buffer_bytes=2**20) as consumer,
    ):
        for _ in range(16 * backlog):
            await producer.send(bytes(10_000))
        await trio.sleep(200)
        statistics = consumer.statistics()
        assert 2**18 < statistics.buffered_bytes <= 2**20
        assert "the buffer is full" in statistics.waiting_for
        received = await take(consumer, 16 * backlog)
    assert len({segment_of(message.id) for message in received[:16]}) == 16
    assert not events.of(dagwatch.Disconnected)


async def test_a_few_permits_are_left_to_bring_a_batch_until_the_buffer_is_empty(sim, tap, client):
    async def flows_after_a_batch_of(count):
        sim.append("orders", 0, [bytes(1000)] * count)
        await trio.sleep(1)
        return len(tap.requests(schema.Flow))

    async with client.open_queue_consumer("orders", "work") as consumer:
        before = await flows_after_a_batch_of(125)  # then about 260 permits are out
        assert [await flows_after_a_batch_of(100) - before for _ in range(3)] == [0, 0, 1]
        assert [await flows_after_a_batch_of(100) - before for _ in range(2)] == [1, 1]
        await take(consumer, 625)
        await trio.sleep(1)
        assert len(tap.requests(schema.Flow)) - before == 2


async def test_a_queue_consumer_fetches_far_ahead_only_while_it_is_fast(sim, client):
    async def fetched_ahead_after(batches, pause):
        for _ in range(batches):
            consumer.ack_all(await consumer.receive_batch(200, max_wait=1))
            await trio.sleep(pause)
        await trio.sleep(0.001)
        return consumer._topics[0].segment_consumers[0].prefetch.messages

    for _ in range(150):
        sim.append("orders", 0, [b""] * 200)
    async with client.open_queue_consumer("orders", "work") as consumer:
        assert await fetched_ahead_after(50, 0.001) > 1500
        assert await fetched_ahead_after(50, 0.1) <= 1200


async def test_a_stuck_consumer_is_evicted_and_rejoins_at_its_next_receive(
    sim, producer, subscribe, events
):
    async with subscribe(max_poll_interval=20) as stuck:
        await send_batch(producer, 3)
        (held,) = await take(stuck, 1, ack=False)
        start = trio.current_time()
        evicted = await events.wait_for(dagwatch.Evicted)
        assert 20 <= events.time_of(evicted) - start <= 24
        assert "evicted" in stuck.statistics().waiting_for
        async with subscribe() as other:
            with trio.fail_after(1):
                assert values(await take(other, 3)) == [b"0", b"1", b"2"]
        stuck.ack(held)
        await stuck.commit()
        await producer.send(b"later")
        assert values(await take(stuck, 1)) == [b"later"]
    assert len(events.of(dagwatch.Evicted)) == 1


async def test_a_slow_an_idle_and_an_unlimited_consumer_are_not_evicted(
    producer, subscribe, events
):
    async with subscribe(max_poll_interval=20) as consumer:
        await trio.sleep(100)
        await send_batch(producer, 6)
        for _ in range(5):
            await trio.sleep(19)
            await take(consumer, 1)
        consumer.ack_all(await consumer.receive_batch(2, max_wait=100))
    async with subscribe(max_poll_interval=None) as consumer:
        await producer.send(b"")
        await trio.sleep(1000)
    assert not events.of(dagwatch.Evicted)
    assert not events.of(dagwatch.Disconnected)


async def test_a_latest_subscription_skips_history_once_and_loses_nothing_offline(
    sim, url, producer
):
    await producer.send(b"history")
    sim.split("orders", 0)
    await producer.send(b"history")
    for kind in ("queue", "stream"):
        # With no admin_url, so that the children get no cursor from the broker.
        async with dagwatch.open_client(url) as client:
            opener = getattr(client, f"open_{kind}_consumer")
            async with opener("orders", kind, start="latest") as consumer:
                await producer.send(b"first", key="a")
                assert values(await take(consumer, 1)) == [b"first"]
            async with client.open_watch("orders") as watch:
                sim.split("orders", watch.layout.segment_for("a").id)
            await producer.send(b"offline", key="a")
            async with opener("orders", kind, start="latest") as consumer:
                assert values(await take(consumer, 1)) == [b"offline"]
                await trio.sleep(60)
                assert consumer.receive_nowait() is None


async def test_two_first_starts_at_latest_both_open(producer, subscribe):
    async def start():
        async with subscribe(start="latest") as consumer:
            opened.append(consumer)
            async for message in consumer:
                received.append(message.value)
                consumer.ack(message)

    opened, received = [], []
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(start)
        await until(lambda: len(opened) == 3)
        await producer.send(b"new")
        await until(lambda: received == [b"new"])
        nursery.cancel_scope.cancel()


async def test_on_gap_raise_raises_once_and_goes_on(sim, tap, producer, subscribe, events):
    async with subscribe(on_gap="raise") as consumer:
        await producer.send(b"unread")
        with tap.outage():
            sim.split("orders", 0)
            sim.prune("orders", 0)
        await producer.send(b"next")
        with pytest.raises(dagwatch.GapError, match="segment 0 ") as raised:
            await take(consumer, 1)
        assert (raised.value.segment_id, raised.value.certain) == (0, False)
        assert values(await take(consumer, 1)) == [b"next"]
    assert len(events.of(dagwatch.Gap)) == 1


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"start": "newest"}, ValueError, "start must be 'earliest' or 'latest'"),
        ({"on_gap": "skip"}, ValueError, "on_gap must be"),
        ({"on_corrupt": None}, ValueError, "on_corrupt must be"),
        ({"max_poll_interval": 0}, ValueError, "max_poll_interval"),
        ({"max_buffer_bytes": 1.5}, TypeError, "max_buffer_bytes"),
        ({"dead_letter": "orders-dead"}, TypeError, "must be a DeadLetter"),
        (
            {"dead_letter": dagwatch.DeadLetter("public/default/orders")},
            ValueError,
            "another topic",
        ),
    ],
)
async def test_a_wrong_option_is_refused_at_the_call(subscribe, options, error, text):
    with pytest.raises(error, match=text):
        subscribe(**options)
