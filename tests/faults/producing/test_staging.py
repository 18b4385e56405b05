"""A busy caller's messages are routed together, which nothing but the cost may show."""

import gc
import itertools
import time
import tracemalloc
from contextlib import suppress
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
import trio

import dagwatch
from dagwatch._produce.router import Router
from dagwatch._produce.staging import StagedMessages, Waiter
from dagwatch._protocol import schema
from dagwatch._threads.producer import ProducerBridge
from tests.support.busy import begin_staging
from tests.support.interrupts import at_every_line
from tests.support.traffic import KEYS, stored_values

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
async def cpu_clock(monkeypatch):
    """The clock by which a producer yields. It moves only when a test moves it."""
    now = [1.0]
    with monkeypatch.context() as patch:  # it must end inside the run, whose own clock it covers
        patch.setattr(time, "perf_counter", lambda: now[0])
        yield now


def bridge_to(producer):
    """A face's way in, with an I/O thread that is too busy to read its mailbox."""
    portal = Mock(is_inherited=False, call=lambda function: function())
    return ProducerBridge(portal, producer, lambda _: None)


def stage_until_full(producer, value, keys):
    """As a face's callers do while the I/O thread is busy, here with a batch for each."""
    bridge = bridge_to(producer)
    for key in keys:
        if isinstance(
            bridge.enqueue(bridge.checker.check(value, key, None, None, LONG_AGO)), Waiter
        ):
            break
    producer._buffer.advance()


@pytest.mark.parametrize(("calls_a_millisecond", "routed_singly"), [(10, 1.0), (400, 0.11)])
async def test_only_a_busy_callers_messages_are_routed_together(
    sim, producer, monkeypatch, cpu_clock, calls_a_millisecond, routed_singly
):
    def add(*arguments, add=Router.add):
        singles.append(None)
        return add(*arguments)

    singles, values = [], [b"%d" % number for number in range(4000)]
    monkeypatch.setattr(Router, "add", add)
    for value in values:
        cpu_clock[0] += 0.001 / calls_a_millisecond
        await producer.enqueue(value, key="k")
    await producer.flush()
    assert len(singles) / len(values) == pytest.approx(routed_singly, abs=0.02)
    assert stored_values(sim) == values


@pytest.mark.parametrize("segments", [1, 3])
@pytest.mark.parametrize("count", [5, 3000])
@pytest.mark.parametrize("split", [False, True])
async def test_each_receipt_is_that_of_its_own_message(sim, client, segments, count, split):
    sim.create("wide", segments)
    keys = itertools.cycle([*KEYS, None])
    async with client.open_producer("wide") as producer:
        await producer.enqueue(b"already there", key=KEYS[0])
        begin_staging(producer)
        values = [b"%d" % number + bytes(300) for number in range(count)]
        receipts = [await producer.enqueue(value, key=next(keys)) for value in values]
        if split:
            sim.split("wide", 0)
        with trio.fail_after(1):
            ids = [await receipt.wait() for receipt in receipts]
    async with client.open_checkpoint_consumer("wide", stop_at_end=True) as reader:
        stored = {message.id: message.value async for message in reader}
    assert [stored[message_id] for message_id in ids] == values


@pytest.mark.parametrize(
    "call",
    [
        lambda producer: producer.send(b"2", key="k"),
        lambda producer: producer.enqueue(b"2", key="k", deliver_at=LONG_AGO),
        lambda producer: producer.enqueue(b"2", key="k", properties={"a": "b"}),
        lambda producer: producer.enqueue_many([b"2"], keys=["k"]),
    ],
    ids=["send", "delayed", "properties", "list"],
)
async def test_no_other_call_overtakes_staged_messages(sim, producer, call):
    begin_staging(producer)
    for _ in range(100):
        await producer.enqueue(b"1", key="k")
    await call(producer)
    await producer.enqueue(b"3", key="k")
    await producer.flush()
    assert stored_values(sim) == [b"1"] * 100 + [b"2", b"3"]


async def test_tasks_that_each_begin_staging_share_it(sim, producer):
    for value in (b"1", b"2"):
        begin_staging(producer)
        await producer.enqueue(value)
    await producer.flush()
    assert stored_values(sim) == [b"1", b"2"]


@pytest.mark.parametrize("rival", ["add", "close"])
def test_a_message_that_is_staged_as_another_thread_acts_has_its_own_number_or_none(rival):
    def act():
        if rival == "add":
            numbers["rival"] = staged.add("rival", 1)
        else:
            taken.extend(staged.close())

    refusals = []
    for interrupt in at_every_line(act):
        staged, numbers, taken = StagedMessages(limit=10), {}, []
        numbers["first"] = staged.add("first", 1)
        with interrupt.armed():
            numbers["late"] = staged.add("late", 1)
        taken = taken or staged.close()
        accepted = {number: item for item, number in numbers.items() if number is not None}
        assert accepted == dict(enumerate(taken)), interrupt.where
        refusals.append(numbers["late"] is None)
    assert set(refusals) == {False, rival == "close"}


async def test_single_messages_that_are_staged_among_lists_keep_their_order_and_ids(sim, producer):
    bridge, singles = bridge_to(producer), []
    for _ in range(2):
        singles += [bridge.enqueue(bridge.checker.check(b"single", "k")) for _ in range(100)]
        assert bridge.enqueue_many([b"listed"] * 100, ["k"] * 100, None) is None
    singles.append(bridge.enqueue(bridge.checker.check(b"single", "k")))
    await producer.flush()
    assert stored_values(sim) == ([b"single"] * 100 + [b"listed"] * 100) * 2 + [b"single"]
    indexes = [bridge.locate(queued)[1] for queued in singles]
    assert indexes == [*range(100), *range(200, 300), 400]


async def test_staging_keeps_properties_and_delays(sim, producer, consumer):
    begin_staging(producer)
    for number in range(100):
        await producer.enqueue(b"", key="k", properties={"n": "50"} if number == 50 else None)
    await producer.enqueue(b"delayed", deliver_at=datetime(2100, 1, 1, tzinfo=UTC))
    await producer.flush()
    received = await consumer.receive_batch(200, max_wait=5)
    assert [dict(m.properties) for m in received] == [{}] * 50 + [{"n": "50"}] + [{}] * 49


async def test_staged_messages_left_alone_are_sent_when_single_ones_would_be(sim, client):
    async with client.open_producer("orders", linger=5) as producer:
        begin_staging(producer)
        for _ in range(1001):
            await producer.enqueue(b"", key="k")
        assert producer.statistics().pending_bytes > 1001 * 200
        await trio.sleep(0.1)
        assert len(sim.messages("orders")) == 1000  # a full batch
        await trio.sleep(5)
        assert len(sim.messages("orders")) == 1001


@pytest.mark.parametrize("ending", ["flush", "aclose"])
async def test_a_flush_and_a_close_wait_for_staged_messages(sim, client, ending):
    async with client.open_producer("orders", linger=5) as producer:
        begin_staging(producer)
        await producer.enqueue(b"last")
        with trio.fail_after(1):
            await getattr(producer, ending)()
        assert stored_values(sim) == [b"last"]


async def test_a_fatal_error_gives_staged_messages_their_outcome(client, events):
    with suppress(dagwatch.TopicNotFoundError):
        async with client.open_producer("orders") as producer:
            begin_staging(producer)
            await producer.enqueue(b"lost")
            producer._status.fail(dagwatch.TopicNotFoundError("it is gone"))
    assert [event.error.value for event in events.of(dagwatch.SendFailed)] == [b"lost"]
    assert producer.statistics().pending_bytes == 0


async def test_a_message_after_a_blocked_loop_has_its_whole_timeout(tap, client, events, cpu_clock):
    async with client.open_producer("orders", send_timeout=10) as producer:
        with tap.outage():
            await events.wait_for(dagwatch.Disconnected)
            start = trio.current_time()
            await producer.enqueue(b"")
            producer._buffer.begin_staging()
            await producer.enqueue(b"")
            cpu_clock[0] += 4
            trio.lowlevel.current_clock().jump(4)
            await producer.enqueue(b"")
            with pytest.raises(dagwatch.SendError):
                await producer.flush()
    ends = [events.time_of(event) - start for event in events.of(dagwatch.SendFailed)]
    assert ends == pytest.approx([10, 10, 14])


async def test_a_task_that_resumes_after_a_blocked_loop_joins_no_old_staging(
    sim, tap, client, cpu_clock
):
    async def block_the_loop():
        await trio.lowlevel.checkpoint()
        producer._buffer.begin_staging()
        cpu_clock[0] += 20
        trio.lowlevel.current_clock().jump(20)

    async with client.open_producer("orders", send_timeout=10) as producer:
        for _ in range(20):  # the order of tasks is left to chance
            async with trio.open_nursery() as nursery:
                nursery.start_soon(block_the_loop)
                await trio.lowlevel.checkpoint()
                await producer._yield()
                start, receipt = trio.current_time(), await producer.enqueue(b"")
                assert receipt._locate()[0].since == start
            with suppress(dagwatch.SendError):  # if it was enqueued before the block
                await receipt.wait()


@pytest.mark.parametrize("segments", [1, 64])
@pytest.mark.parametrize("way", ["staging", "list", "threads"])
async def test_many_messages_at_once_leave_the_room_that_a_split_needs(
    sim, tap, client, segments, way
):
    sim.create("wide", segments)
    keys, value = [str(number) for number in range(1000)], bytes(1000)
    async with client.open_producer("wide", max_buffer_bytes=200_000) as producer:
        with tap.holding(schema.SendReceipt):
            with trio.move_on_after(1):
                if way == "list":
                    await producer.enqueue(bytes(120_000))
                    await producer.enqueue_many([b""] * 60, keys=keys[:60])
                elif way == "threads":
                    stage_until_full(producer, value, keys)
                else:
                    begin_staging(producer)
                    for key in keys:
                        await producer.enqueue(value, key=key)
            # One batch's share may be missing, or the largest message could never enter.
            assert -1024 <= producer._context.memory.free < 120_000


async def test_no_staging_begins_while_a_caller_waits_for_room(sim, tap, client, nursery):
    async with client.open_producer("orders", max_buffer_bytes=100_000) as producer:
        with tap.holding(schema.SendReceipt):
            for value in (b"1" * 60_000, b"2" * 60_000):
                nursery.start_soon(producer.enqueue, value)
                await trio.sleep(0.1)
            begin_staging(producer)
            with trio.move_on_after(0.1):
                await producer.enqueue(b"would overtake")
    assert [value[:1] for value in stored_values(sim)] == [b"1", b"2"]


async def test_a_receipt_that_is_kept_keeps_no_message_alive(producer, request):
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    begin_staging(producer)
    receipts = [await producer.enqueue(bytes(10_000)) for _ in range(100)]
    await producer.flush()
    gc.collect()
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__)])
    assert sum(trace.size for trace in held.traces) < 10_000
    assert await receipts[0].wait()
