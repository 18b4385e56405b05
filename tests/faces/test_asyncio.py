"""What is particular to `dagwatch.aio`: tasks, cancellation and the caller's loop."""

import asyncio
import contextvars
import math
from contextlib import asynccontextmanager

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch import aio
from tests.support.faces import on_asyncio, until
from tests.support.waiting import values

NUMBERS = [b"%d" % number for number in range(1000)]


@asynccontextmanager
async def opened(sim, kind, *arguments, **options):
    async with aio.open_client(sim.pulsar_url) as client:
        async with getattr(client, f"open_{kind}")("orders", *arguments, **options) as it:
            yield it


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@on_asyncio
async def test_each_api_names_the_right_one_for_another_loop(sim):
    async def under_trio():
        aio.open_client(sim.url)

    with pytest.raises(RuntimeError, match=r"dagwatch\.aio\.open_client"):
        dagwatch.open_client(sim.url)
    with pytest.raises(RuntimeError, match="under trio"):
        await asyncio.to_thread(trio.run, under_trio)


@pytest.mark.parametrize("call", ["receive", "receive_batch", "__anext__"])
@on_asyncio
async def test_a_receive_that_is_cancelled_at_any_step_loses_no_message(sim, call):
    received, cancellations = [], 0
    async with opened(sim, "stream_consumer", "work") as consumer:
        for number, value in enumerate(NUMBERS):
            sim.append("orders", 0, [value])
            steps = number % 7
            while len(received) <= number:
                task = asyncio.ensure_future(getattr(consumer, call)())
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
                try:
                    received += await task if call == "receive_batch" else [await task]
                except asyncio.CancelledError:
                    cancellations, steps = cancellations + 1, 2 * steps + 1
    assert values(received) == NUMBERS
    assert cancellations


@pytest.mark.parametrize("call", ["send", "enqueue"])
@pytest.mark.parametrize("buffer", [8192, 2**20])
@on_asyncio
async def test_calls_that_start_together_are_stored_in_their_order(sim, call, buffer):
    async with opened(sim, "producer", max_buffer_bytes=buffer) as producer:
        await asyncio.gather(*(getattr(producer, call)(value, key="k") for value in NUMBERS))
    assert values(sim.messages("orders")) == NUMBERS


@on_asyncio
async def test_a_caller_that_is_cancelled_in_the_line_queues_nothing_and_blocks_nobody(sim):
    async with opened(sim, "producer", max_buffer_bytes=4096) as producer:
        with sim.outage():
            big = [bytes([number]) * 2000 for number in range(5)]
            tasks = [asyncio.create_task(producer.enqueue(value)) for value in big]
            await until(lambda: len(producer._core._buffer._line) == 4)
            await cancelled(tasks[1])
            await cancelled(tasks[3])
        await producer.flush()
        assert values(sim.messages("orders")) == big[::2]


@on_asyncio
async def test_busy_loops_let_other_tasks_run(sim):
    async def stop_soon(busy):
        other = asyncio.create_task(asyncio.sleep(0))
        while not other.done():
            await busy()

    async with opened(sim, "producer", max_buffer_bytes=2**30) as producer:
        await stop_soon(lambda: producer.enqueue(b""))
        await stop_soon(lambda: producer.enqueue_many([b""]))
        assert producer.statistics().pending_bytes < 2**29


@on_asyncio
async def test_a_cancelled_block_still_flushes_and_the_cancellation_comes_out(sim):
    async def work():
        async with opened(sim, "producer", linger=20) as producer:
            await producer.enqueue(b"kept")
            queued.set()
            await asyncio.Future()

    queued, task = asyncio.Event(), asyncio.create_task(work())
    await queued.wait()
    await cancelled(task)
    assert values(sim.messages("orders")) == [b"kept"]


@pytest.mark.parametrize("where", ["body", "close"])
@on_asyncio
async def test_a_cancellation_in_an_outage_does_not_wait_for_close_timeout(sim, caplog, where):
    async def work():
        async with aio.open_client(sim.url, fail_fast=False, close_timeout=3600) as client:
            async with client.open_producer("orders", send_timeout=None) as producer:
                await producer.enqueue(b"lost")
                queued.set()
                if where == "body":
                    await asyncio.Future()

    with sim.outage():
        queued, task = asyncio.Event(), asyncio.create_task(work())
        await queued.wait()
        await cancelled(task)
    assert "was not stored" in caplog.text


@on_asyncio
async def test_cancelling_process_cancels_its_handlers_and_keeps_their_messages(sim):
    sim.append("orders", 0, NUMBERS[:3], keys=list("abc"))
    running, request = set(), contextvars.ContextVar("request")

    async def handle(message):
        running.add((message.value, request.get(), asyncio.get_running_loop()))
        try:
            await asyncio.Future()
        finally:
            running.clear()

    request.set("mine")
    async with opened(sim, "stream_consumer", "work") as consumer:
        task = asyncio.create_task(consumer.process(handle, concurrency=3))
        await until(lambda: len(running) == 3)
        assert running == {(value, "mine", asyncio.get_running_loop()) for value in NUMBERS[:3]}
        await cancelled(task)
        assert not running
        assert sorted(values(await consumer.receive_batch())) == NUMBERS[:3]
    assert sim.backlog("orders", "work") == 3


@on_asyncio
async def test_a_handler_may_send_and_commit_on_the_same_client(sim):
    sim.append("orders", 0, NUMBERS[:20])

    async def forward(message):
        await producer.send(message.value)
        await consumer.commit()
        if message.value == b"19":
            consumer.stop()

    async with (
        aio.open_client(sim.url) as client,
        client.open_producer("out", create=True) as producer,
        client.open_stream_consumer("orders", "work") as consumer,
    ):
        await consumer.process(forward)
    assert (values(sim.messages("out")), sim.backlog("orders", "work")) == (NUMBERS[:20], 0)


@on_asyncio
async def test_an_async_token_function_runs_on_the_callers_loop():
    loops = []

    async def token():
        loops.append(asyncio.get_running_loop())
        return "good"

    with broker_sim.blocking.open_simulator(tokens={"good": math.inf}) as sim:
        async with aio.open_client(sim.url, token=token):
            async with aio.open_admin(sim.admin_url, token=token) as admin:
                await admin.topics("public/default")
    assert loops == [asyncio.get_running_loop()] * 2


@on_asyncio
async def test_busy_tasks_never_overtake_one_another(sim):
    async def work(call):
        for number in numbers:
            await call(b"%d" % number, key="k")

    numbers = iter(range(5000))
    async with opened(sim, "producer") as producer:
        await asyncio.gather(*map(work, [producer.enqueue, producer.enqueue, producer.send]))
    assert [int(value) for value in values(sim.messages("orders"))] == list(range(5000))


@pytest.mark.parametrize("call", ["send", "enqueue"])
@on_asyncio
async def test_a_close_finishes_the_sends_that_wait_for_room(sim, call):
    async with opened(sim, "producer", max_buffer_bytes=8000) as producer:
        sends = asyncio.gather(*(getattr(producer, call)(bytes(3000)) for _ in range(20)))
        await asyncio.sleep(0)
    await sends
    assert len(sim.messages("orders")) == 20


@pytest.mark.parametrize("in_a_lambda", [False, True])
@on_asyncio
async def test_a_token_function_that_hangs_is_cancelled_and_asked_again(sim, in_a_lambda):
    cancellations = []

    async def fetch():
        try:
            return "good" if cancellations else await asyncio.Future()
        except asyncio.CancelledError:
            cancellations.append(asyncio.get_running_loop())
            raise

    token = (lambda: fetch()) if in_a_lambda else fetch
    async with aio.open_client(sim.url, token=token, connect_timeout=0.2, fail_fast=False) as it:
        await until(lambda: it.statistics().connected)
    assert cancellations[0] is asyncio.get_running_loop()
