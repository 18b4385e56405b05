"""Batching, flushing and the memory budget."""

import gc
import math
import signal
import time
import tracemalloc
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from itertools import cycle, islice

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import broker_sim
import dagwatch
from dagwatch._produce.context import ProducerContext
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.busy import begin_staging
from tests.support.replay import run_replayably
from tests.support.traffic import KEYS, stored_values
from tests.support.waiting import take, until


def batch_sizes(tap):
    return [send.num_messages for send in tap.requests(schema.Send)]


async def test_enqueued_messages_linger_and_share_a_batch_for_each_bucket(sim, tap, client):
    async with client.open_producer("orders", linger=5) as producer:
        for key in KEYS:
            await producer.enqueue(b"", key=key)
            await trio.sleep(0.1)
        assert batch_sizes(tap) == []
        await trio.sleep(2)
        assert (len(batch_sizes(tap)), len(sim.messages("orders"))) == (4, len(KEYS))


@pytest.mark.parametrize("segments", [1, 3])
@pytest.mark.parametrize("keys", [KEYS, ["k"], [None], [None, "é"]], ids=lambda keys: str(keys[:2]))
@pytest.mark.parametrize("sizes", [[0], [300], [0, 0, 9000, 0, 140_000, *[1] * 400]], ids=len)
async def test_a_list_and_staging_make_the_very_batches_that_single_calls_do(
    sim, client, segments, keys, sizes
):
    keys = list(islice(cycle(keys), 2500))
    values = [b"%d" % n + bytes(size) for n, size in enumerate(islice(cycle(sizes), 2500))]

    async def batches(topic, send):
        sim.create(topic, segments)
        async with client.open_producer(topic) as producer:
            producer._next_yield = math.inf  # so that none is written meanwhile
            await send(producer)
            producer._buffer.route_staged()
            made = producer._pending_sends.pending
            return producer.statistics().pending_bytes, sorted(
                (
                    batch.values[:],
                    batch.keys[:],
                    batch.least_point,
                    batch.greatest_point,
                    batch.size,
                )
                for batch in made
            )

    async def one_by_one(producer):
        for value, key in zip(values, keys, strict=True):
            await producer.enqueue(value, key=key)

    async def staged(producer):
        begin_staging(producer)
        await one_by_one(producer)

    in_bulk = await batches("a", lambda producer: producer.enqueue_many(values, keys=keys))
    assert in_bulk == await batches("b", one_by_one) == await batches("c", staged)
    assert len(sim.messages("a")) == 2500


@pytest.mark.parametrize("change", ["split", "rebucket"])
async def test_a_long_list_waits_behind_a_hand_over(sim, tap, producer, change):
    keys = KEYS * 10
    with tap.on_request(schema.Send):
        await producer.enqueue_many([b"1"] * len(keys), keys=keys)
        await trio.sleep(1)
    with tap.on_request(schema.CloseProducer):  # until that is answered, receipts could come
        sim.split("orders", 0) if change == "split" else sim.rebucket("orders", 0, 2)
        await trio.sleep(1)
        await producer.enqueue_many([b"2"] * len(keys), keys=keys)
        await trio.sleep(1)
    tap.cut()
    await producer.flush()
    for key in KEYS:
        assert [m.value for m in sim.messages("orders") if m.key == key] == [b"1"] * 10 + [
            b"2"
        ] * 10


async def test_whoever_waits_for_a_message_ends_its_lingering(client):
    async with client.open_producer("orders", linger=5) as producer:
        with trio.fail_after(0.1):
            await producer.send(b"")
            receipt = await producer.enqueue(b"")
            assert await receipt.wait() == await receipt.wait()
            await producer.enqueue_many([b"", None])
            await producer.flush()
            await producer.enqueue(b"")
            await producer.aclose()
    assert (producer.statistics().sent, producer.statistics().pending_bytes) == (5, 0)
    assert await receipt.wait()


async def test_sends_are_pipelined_and_flush_waits_for_all_of_them(tap, client, nursery):
    async def flush():
        await producer.flush()
        flushed.append(producer.statistics().sent)

    flushed = []
    async with client.open_producer("orders", linger=0) as producer:
        with tap.holding(schema.SendReceipt) as receipts:
            for _ in range(5):
                await producer.enqueue(b"")
                await trio.sleep(0.1)
            nursery.start_soon(flush)
            await trio.sleep(1)
            assert (len(receipts), flushed) == (5, [])
        await until(lambda: flushed)
    assert flushed == [5]


async def test_flush_follows_its_messages_into_the_children_and_ignores_later_ones(
    sim, tap, producer
):
    with tap.on_request(schema.Send):
        await producer.enqueue_many([b""] * len(KEYS), keys=KEYS)
        await trio.sleep(1)
    async with trio.open_nursery() as nursery:

        async def keep_sending():
            while True:
                await producer.enqueue(b"later")
                await trio.sleep(0.0005)

        nursery.start_soon(keep_sending)
        sim.split("orders", 0)
        with trio.fail_after(1):
            await producer.flush()
        assert stored_values(sim).count(b"") == len(KEYS)
        nursery.cancel_scope.cancel()


async def test_flush_raises_once_the_first_failure_that_nothing_else_raised(tap, producer, events):
    with tap.outage():
        receipts = [await producer.enqueue(b"%d" % number) for number in range(3)]
        with pytest.raises(dagwatch.SendError):
            await receipts[0].wait()
        with pytest.raises(dagwatch.SendError) as caught:
            await producer.flush()
        await producer.flush()
    assert (caught.value.value, caught.value.__notes__) == (
        b"1",
        ["1 more failed; on_event is told of each"],
    )
    assert [event.error.value for event in events.of(dagwatch.SendFailed)] == [b"0", b"1", b"2"]


async def test_flush_names_an_unraised_failure_behind_many_raised_ones(tap, producer):
    with tap.outage():
        handled = [await producer.enqueue(bytes(500_000), key="handled") for _ in range(6)]
        await producer.enqueue(bytes(500_000), key="unhandled")
        for receipt in handled:
            with pytest.raises(dagwatch.SendError):
                await receipt.wait()
        with pytest.raises(dagwatch.SendError) as caught:
            await producer.flush()
    assert caught.value.key == "unhandled"


async def test_a_flush_that_a_close_cuts_short_raises_too(tap, client):
    async def fails(call):
        with pytest.raises(dagwatch.SendError):
            await call()

    async with client.open_producer("orders", max_buffer_bytes=10_000) as producer:
        with tap.outage():
            await producer.enqueue(bytes(5000))
            async with trio.open_nursery() as nursery:
                for call in (
                    partial(producer.enqueue, bytes(5000)),
                    producer.flush,
                    producer.aclose,
                ):
                    nursery.start_soon(fails, call)
                    await wait_all_tasks_blocked()
    assert producer.statistics().failed == 2


async def test_a_close_does_not_let_those_who_waited_for_room_linger(sim, client, nursery):
    async with client.open_producer("orders", max_buffer_bytes=10_000, linger=15) as producer:
        await producer.enqueue(bytes(5000))
        nursery.start_soon(producer.enqueue, bytes(5000))
        await wait_all_tasks_blocked()
    assert len(sim.messages("orders")) == 2


async def test_failures_that_no_call_can_raise_are_logged_sparingly(tap, client, caplog):
    with trio.move_on_after(60), ExitStack() as outage:
        async with client.open_producer("orders") as producer:
            outage.enter_context(tap.outage())
            while True:
                await producer.enqueue(b"")
                await trio.sleep(0.1)
    warnings = [
        record.getMessage() for record in caplog.records if "a message" in record.getMessage()
    ]
    assert 2 < len(warnings) < 7
    assert warnings[-1].startswith("while leaving the producer")


def test_ctrl_c_in_the_middle_of_a_call_tears_no_batch(monkeypatch):
    def interrupt_once(context, batch):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        context.linger_on(batch)

    async def main():
        async with broker_sim.open_simulator(in_memory=True) as sim:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                async with (
                    dagwatch.open_client(sim.url) as client,
                    client.open_producer("orders", create=True) as producer,
                ):
                    monkeypatch.setattr(ProducerContext, "linger_on", interrupt_once)
                    await producer.enqueue(b"whole")
                    await trio.sleep_forever()
            return stored_values(sim)

    assert run_replayably(main) == [b"whole"]


async def test_each_message_times_out_by_its_own_call(tap, client, events):
    async with client.open_producer("orders", send_timeout=10) as producer:
        with tap.outage():
            await events.wait_for(dagwatch.Disconnected)
            start = trio.current_time()
            for _ in range(3):
                await producer.enqueue(b"")
                await trio.sleep(4)
            with pytest.raises(dagwatch.SendError):
                await producer.flush()
    ends = [events.time_of(event) - start for event in events.of(dagwatch.SendFailed)]
    assert ends == pytest.approx([10, 14, 18])


async def test_batches_are_cut_to_the_announced_limit_counting_their_properties(sim, tap, events):
    def shrink(line, frame):
        frame.command.max_message_size = 10_000
        line.to_client(frame)

    def measure(line, frame):
        sizes.append(len(frame.entry))
        line.to_broker(frame)

    sizes = []
    with tap.on_reply(schema.Connected, shrink), tap.on_request(schema.Send, measure):
        async with (
            dagwatch.open_client(tap.url) as client,
            client.open_producer("orders") as producer,
        ):
            for _ in range(500):
                await producer.enqueue(b"", key="k" * 50, properties={"p": "v" * 50})
            with pytest.raises(ValueError, match="limit of 7,952 that the broker allows"):
                await producer.enqueue(b"", properties={"p": "v" * 8000})
    assert 5000 < max(sizes) <= 10_000
    assert len(sim.messages("orders")) == 500


async def test_several_of_the_largest_messages_can_be_due_at_once(sim, url, events):
    async with dagwatch.open_client(url, on_event=events) as client:
        async with client.open_producer("orders") as producer:
            await producer.enqueue_many([bytes(3 * 2**20)] * 3)
    assert (len(sim.messages("orders")), events) == (3, [])


async def test_a_delayed_message_goes_alone_and_in_its_turn(sim, tap, producer, consumer):
    await producer.enqueue(b"before", key="k")
    in_an_hour = datetime.fromtimestamp(time.time() + 3600, UTC)
    await producer.enqueue(b"delayed", key="k", deliver_at=in_an_hour)
    await producer.send(b"after", key="k")
    assert (stored_values(sim), batch_sizes(tap)) == ([b"before", b"delayed", b"after"], [1, 1, 1])
    assert [message.value for message in await take(consumer, 2)] == [b"before", b"after"]
    await trio.sleep(3500)
    assert consumer.receive_nowait() is None
    await trio.sleep(100)
    assert (await take(consumer, 1))[0].value == b"delayed"


async def test_a_bad_list_queues_none_of_its_messages(sim, producer):
    for values, keys, error, words in [
        ([b"", "text"], None, TypeError, "at index 1: value must be bytes"),
        ([b"", b""], ["a", 7], TypeError, "at index 1: key must be a str"),
        ([b"", b""], ["a"], ValueError, "2 values but 1 keys"),
        ([b""], "a", TypeError, "keys must be a list"),
        (b"bytes", None, TypeError, "values must be a list"),
    ]:
        with pytest.raises(error, match=words):
            await producer.enqueue_many(values, keys=keys)
    await producer.enqueue_many([])
    await producer.flush()
    assert stored_values(sim) == []


async def test_a_buffer_that_the_caller_reuses_is_sent_as_it_was(sim, producer):
    buffer, properties = bytearray(b"old"), {"p": "old"}
    receipt = await producer.enqueue(buffer, properties=properties)
    buffer[:], properties["p"] = b"new", "new"
    await receipt.wait()
    assert [(m.value, m.properties) for m in sim.messages("orders")] == [(b"old", {"p": "old"})]


@pytest.mark.parametrize(
    "options",
    [{"compression": "gzip"}, {"linger": -1}, {"linger": 30}, {"max_buffer_bytes": 100}],
    ids=str,
)
async def test_a_wrong_option_is_named(client, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        client.open_producer("orders", **options)


BUDGET = 2**20


@pytest.mark.parametrize(
    ("size", "pause", "more"),
    [(2, 0, {}), (2, 0.1, {}), (2, 0, {"properties": {"a": "b"}}), (20_000, 0, {})],
    ids=["tiny", "tiny and alone", "with properties", "large"],
)
async def test_memory_stays_within_the_budget_while_nothing_can_be_sent(
    sim, tap, client, size, pause, more
):
    async with client.open_producer(
        "orders", max_buffer_bytes=BUDGET, send_timeout=300
    ) as producer:
        with tap.holding(schema.ScalableTopicUpdate):
            sim.split("orders", 0)
            await trio.sleep(0.05)  # past the push
            gc.collect()
            tracemalloc.start()
            with trio.move_on_after(100) as out_of_room:
                for number in range(1_000_000):
                    await producer.enqueue(bytes(size), key=f"key-{number}", **more)
                    if pause:
                        await trio.sleep(pause)
            snapshot = tracemalloc.take_snapshot()
            tracemalloc.stop()
        assert out_of_room.cancelled_caught
        held = snapshot.filter_traces(
            [
                tracemalloc.Filter(True, p)
                for p in ("*/_produce/*", __file__, "*/routing.py", "*/entries.py")
            ]
        )
        assert BUDGET / 4 < sum(trace.size for trace in held.traces) <= BUDGET

        # And while the hand-over splits the batches.
        with tap.holding(schema.ProducerSuccess) as children:
            await until(lambda: children)
            assert BUDGET / 2 < producer.statistics().pending_bytes <= BUDGET
    assert len(sim.messages("orders")) == number


async def test_callers_wait_for_room_in_order_and_a_cancelled_one_queues_nothing(sim, tap, client):
    async def enqueue(value, scope):
        with scope:
            await producer.enqueue(value, key="k")

    values = [b"a" * 5000, b"b" * 5000, b"c", b"cancelled", b"d" * 5000, b"e"]
    scopes = {value: trio.CancelScope() for value in values}
    async with client.open_producer("orders", max_buffer_bytes=10_000) as producer:
        async with trio.open_nursery() as nursery:
            with tap.holding(schema.SendReceipt):
                for value in values:
                    nursery.start_soon(enqueue, value, scopes[value])
                    await trio.sleep(0.1)
                assert len(sim.messages("orders")) == 1  # although there is room for the small ones
                assert "buffer is full" in producer.statistics().waiting_for
                scopes[b"cancelled"].cancel()
    assert stored_values(sim) == [value for value in values if value != b"cancelled"]


async def test_a_wait_for_room_ends_by_the_send_timeout_or_the_close(sim, tap, client):
    async def refused(value):
        with pytest.raises(dagwatch.SendError, match="was not stored") as caught:
            await producer.enqueue(value)
        outcomes.append((caught.value.maybe_stored, trio.current_time() - start))

    outcomes, start = [], trio.current_time()
    async with client.open_producer(
        "orders", max_buffer_bytes=10_000, send_timeout=None
    ) as producer:
        with pytest.raises(ValueError, match="that max_buffer_bytes allows"):
            await producer.enqueue(bytes(9000))
        with tap.outage():
            await producer.enqueue(bytes(5000))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(refused, bytes(5000))
                await wait_all_tasks_blocked()
                with pytest.raises(dagwatch.SendError):
                    await producer.aclose()
    async with client.open_producer("orders", max_buffer_bytes=10_000) as producer:
        with tap.outage(), pytest.raises(dagwatch.SendError, match="no room for it within 30 s"):
            await producer.enqueue_many([bytes(5000)] * 100)
        with pytest.raises(dagwatch.SendError):
            await producer.flush()
    assert outcomes == [(False, pytest.approx(10))]
    assert (producer.statistics().failed, stored_values(sim)) == (100, [])


async def test_on_event_may_cancel_the_very_call_that_is_refused_room(tap):
    def on_event(event):
        if isinstance(event, dagwatch.SendFailed) and "no room" in str(event.error):
            scope.cancel()

    async with dagwatch.open_client(tap.url, on_event=on_event) as client:
        async with client.open_producer("orders", max_buffer_bytes=10_000) as producer:
            with tap.outage(), trio.CancelScope() as scope:
                await producer.enqueue_many([bytes(5000)] * 2)
            with pytest.raises(dagwatch.SendError):
                await producer.flush()
            assert scope.cancelled_caught
            assert await producer.send(b"")


async def test_a_list_larger_than_the_buffer_goes_in_parts_and_in_order(sim, client, nursery):
    values = [b"%d" % number for number in range(5000)]
    async with client.open_producer("orders", max_buffer_bytes=50_000) as producer:
        nursery.start_soon(partial(producer.enqueue_many, values, keys=["k"] * len(values)))
        await wait_all_tasks_blocked()
        assert 0 < producer.statistics().pending_bytes <= 50_000
        await producer.enqueue(b"last", key="k")
    assert stored_values(sim) == [*values, b"last"]


async def test_a_backlog_quota_that_asks_for_it_fails_the_sends_but_not_the_producer(tap, producer):
    with tap.refusing_requests(schema.Producer, ServerError.ProducerBlockedQuotaExceededException):
        tap.cut()
        with trio.fail_after(1), pytest.raises(dagwatch.SendError, match="QuotaExceeded"):
            await producer.send(b"")
    assert await producer.send(b"")
