import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.traffic import KEYS, assert_keys_in_order, send_to_all_keys
from tests.support.waiting import take, until, values
from tests.support.workers import hang, process_until

DEAD = dagwatch.DeadLetter("dead", subscription="audit")


@pytest.fixture
async def stream(client):
    async with client.open_stream_consumer("orders", "work") as consumer:
        yield consumer


async def test_keys_run_in_parallel_and_each_in_order_across_splits(sim, producer, stream):
    async def handle(message):
        nonlocal most
        assert message.key not in running
        running.add(message.key)
        most = max(most, len(running))
        await trio.sleep(0.01 * (1 + KEYS.index(message.key) % 7))
        running.remove(message.key)
        handled.append(message)

    running, handled, most = set(), [], 0
    for number in range(12):
        await send_to_all_keys(producer, b"%d" % number)
        if number in (3, 7):
            sim.split("orders", number // 7)
    await process_until(stream, handle, lambda: len(handled) == 12 * len(KEYS), concurrency=10)
    assert_keys_in_order(handled)
    assert (most, sim.backlog("orders", "work")) == (10, 0)


async def test_a_failing_key_is_retried_in_place_while_others_go_on(producer, stream):
    def handle(message):
        calls.append(message.value)
        if calls.count(b"a1") < 3 and message.key == "a":
            raise OSError("not yet")

    calls = []
    for value in ("a1", "a2", "b1", "b2"):
        await producer.send(value.encode(), key=value[0])
    await process_until(stream, handle, lambda: b"a2" in calls, attempts=3)
    assert calls == [b"a1", b"b1", b"b2", b"a1", b"a1", b"a2"]


async def test_on_a_stream_the_exception_comes_out_and_no_ack_passes_its_message(
    client, producer, stream
):
    async def handle(message):
        await trio.sleep({b"a1": 2, b"b1": 1, b"c1": 3}[message.value])
        if message.key == "a":
            raise KeyError("bad")

    for value in ("a1", "a2", "b1", "c1"):
        await producer.send(value.encode(), key=value[0])
    with pytest.raises(KeyError, match="bad"):
        await stream.process(handle, concurrency=4)
    assert values(await take(stream, 2, ack=False)) == [b"a1", b"a2"]
    await stream.aclose()
    async with client.open_stream_consumer("orders", "work") as successor:
        await trio.sleep(1)
        assert values(await successor.receive_batch()) == [b"a1", b"a2"]


async def test_a_queue_nacks_after_the_last_attempt(producer, consumer):
    async def handle(message):
        seen.append(message.redelivery_count)
        if not message.redelivery_count:
            raise OSError

    seen = []
    await producer.send(b"")
    await process_until(consumer, handle, lambda: 1 in seen, attempts=2)
    assert seen == [0, 0, 1]


async def test_a_queue_runs_one_key_in_parallel(producer, consumer):
    async def handle(message):
        started.append(message)
        await all_started.wait()

    def note():
        if len(started) == 5:
            all_started.set()
        return all_started.is_set()

    started, all_started = [], trio.Event()
    await producer.enqueue_many([b""] * 5, keys=["same"] * 5)
    await process_until(consumer, handle, note, concurrency=5)


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_a_dead_letter_keeps_its_fields_and_is_then_acked(sim, client, producer, kind):
    async def handle(message):
        if message.id == origin:
            message.value = b"half parsed"
            raise ValueError("cannot parse")
        handled.append(message.value)

    handled = []
    origin = await producer.send(b"poison", key="k", properties={"trace": "7"})
    await producer.send(b"good", key="k")
    opener = getattr(client, f"open_{kind}_consumer")
    async with opener("orders", "work", dead_letter=DEAD) as consumer:
        assert sim.backlog("dead", "audit") == 0
        await process_until(
            consumer, handle, lambda: sim.backlog("orders", "work") == 0, attempts=2
        )
    (letter,) = sim.messages("dead")
    assert (letter.key, letter.value, handled) == ("k", b"poison", [b"good"])
    assert letter.properties == {
        "trace": "7",
        "REAL_TOPIC": "topic://public/default/orders",
        "REAL_SUBSCRIPTION": "work",
        "ORIGIN_MESSAGE_ID": str(origin),
        "ERROR": "ValueError('cannot parse')",
    }


async def test_a_dead_letter_topic_that_refuses_for_good_ends_process(sim, tap, client, producer):
    await producer.send(b"poison")
    await producer.aclose()
    async with client.open_queue_consumer("orders", "work", dead_letter=DEAD) as consumer:
        with tap.refusing_requests(schema.Producer, ServerError.AuthorizationError):
            sim.unload("dead")
            await trio.sleep(1)
            with pytest.raises(dagwatch.AuthError):
                await consumer.process(lambda message: 1 / 0)
    assert sim.backlog("orders", "work") == 1


async def test_stop_lets_running_handlers_finish_and_starts_no_other(sim, producer, stream):
    async def handle(message):
        stream.stop()
        await trio.sleep(5)
        handled.append(message.value)

    handled = []
    await producer.enqueue_many([b"1", b"2", b"3"], keys=["k"] * 3)
    await stream.process(handle, concurrency=3)
    await stream.commit()
    assert (handled, sim.backlog("orders", "work")) == ([b"1"], 2)


async def test_a_cancelled_process_loses_no_message_and_keeps_their_order(producer, stream):
    await producer.enqueue_many([b"1", b"2", b"3"], keys=["k"] * 3)
    with trio.move_on_after(5):
        await stream.process(hang, concurrency=3)
    assert stream.statistics().unacked == 0
    assert values(await take(stream, 3)) == [b"1", b"2", b"3"]


async def test_a_hand_over_waits_for_running_handlers_alone(client, producer, stream):
    async def handle(message):
        await trio.sleep(10)

    await producer.enqueue_many([b"%d" % n for n in range(50)], keys=["k"] * 50)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: stream.process(handle, concurrency=2))
        await trio.sleep(1)
        async with client.open_stream_consumer("orders", "work") as other:
            await trio.sleep(11)
            assert other.statistics().waiting_for is None
        nursery.cancel_scope.cancel()


async def test_a_reconnect_does_not_run_a_finished_message_again(tap, producer, stream):
    async def handle(message):
        await trio.sleep(10)
        handled.append(message.value)

    handled = []
    await producer.enqueue_many([b"1", b"2"], keys=["k"] * 2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: stream.process(handle, concurrency=2))
        await trio.sleep(1)
        tap.cut()
        await trio.sleep(60)
        stream.stop()
    assert handled == [b"1", b"2"]


async def test_a_stuck_handler_evicts_and_a_pause_starts_no_handler(client, producer, events):
    async def handle(message):
        started.append(message.value)
        await trio.sleep(100)

    started = []
    await producer.enqueue_many([b"1", b"2"], keys=["k"] * 2)
    async with (
        client.open_stream_consumer("orders", "work", max_poll_interval=30) as consumer,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(lambda: consumer.process(handle, concurrency=2))
        await events.wait_for(dagwatch.Evicted)
        await trio.sleep(1)
        consumer.pause()
        await trio.sleep(300)
        assert started == [b"1"]
        consumer.resume()
        await until(lambda: len(started) == 2)
        nursery.cancel_scope.cancel()


async def test_a_hot_key_is_looked_past_only_so_far(producer, stream):
    await producer.enqueue_many([b""] * 15_000, keys=["hot"] * 15_000)
    with trio.move_on_after(10):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: stream.process(hang, concurrency=2))
            await trio.sleep(5)
            assert stream.statistics().unacked == 10_001


async def test_a_close_ends_process_and_a_second_call_is_refused(stream):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stream.process, print)
        await trio.sleep(1)
        with pytest.raises(RuntimeError, match="running already"):
            await stream.process(print)
        await stream.aclose()
    with pytest.raises(dagwatch.ClosedError):
        await stream.process(print)


async def test_a_failing_message_on_a_sealed_segment_reaches_the_dead_letters(sim, client, events):
    calls = []

    async def handle(message):
        calls.append(message.value)
        if message.value == b"poison":
            raise KeyError
        consumer.stop()

    sim.append("orders", 0, [b"poison"])
    sim.split("orders", 0)
    sim.append("orders", 1, [b"child"])
    dead = dagwatch.DeadLetter("dead")
    async with client.open_stream_consumer("orders", "work", dead_letter=dead) as consumer:
        with trio.move_on_after(3600):
            await consumer.process(handle, attempts=30)
    outcome = len(calls), len(events.of(dagwatch.Evicted)), values(sim.messages("dead"))
    assert outcome == (31, 0, [b"poison"])


async def test_a_stream_gives_up_on_a_message_whose_segment_is_unloaded_now_and_then(sim, client):
    calls = []

    async def handle(message):
        calls.append(message)
        raise KeyError

    async def unload():
        while True:
            await trio.sleep(20)
            sim.unload("orders")

    sim.append("orders", 0, [b"poison"])
    dead = dagwatch.DeadLetter("dead")
    async with client.open_stream_consumer("orders", "work", dead_letter=dead) as consumer:
        with trio.move_on_after(600):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(unload)
                await consumer.process(handle, attempts=10)
    assert len(calls) == 10
    assert values(sim.messages("dead")) == [b"poison"]


async def test_a_nack_inside_process_is_not_turned_into_an_ack(sim, client):
    calls = []

    async def handle(message):
        calls.append(message)
        if len(calls) == 1:
            consumer.nack(message, delay=5)

    sim.append("orders", 0, [b"later"])
    async with client.open_queue_consumer("orders", "work") as consumer:
        with trio.move_on_after(60):
            await consumer.process(handle)
    assert len(calls) == 2


async def test_process_works_with_the_smallest_buffer(sim, client):
    sim.append("orders", 0, [b"a"])
    async with client.open_stream_consumer("orders", "work", max_buffer_bytes=1) as consumer:
        with trio.fail_after(60):
            await consumer.process(lambda _: consumer.stop())
    assert sim.backlog("orders", "work") == 0


async def test_a_paused_process_keeps_its_segments(sim, client, events):
    async def handle(message):
        await trio.sleep(1)
        consumer.pause()

    sim.append("orders", 0, [b"1", b"2"], keys=["k", "k"])
    sim.split("orders", 0)
    async with client.open_stream_consumer("orders", "work") as consumer:
        with trio.move_on_after(400):
            await consumer.process(handle, concurrency=2)
    assert not events.of(dagwatch.Evicted)


async def test_a_handler_that_yields_is_refused_and_acknowledges_nothing(sim, stream):
    async def handle(message):
        yield

    sim.append("orders", 0, [b"a"])
    with pytest.raises(TypeError, match="must not yield"):
        await stream.process(handle)
    assert values(await take(stream, 1)) == [b"a"]
