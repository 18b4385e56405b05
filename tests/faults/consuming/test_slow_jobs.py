"""Jobs that outlast `max_poll_interval` or `handler_timeout`, and handlers that hang."""

import pytest
import trio

import dagwatch
from tests.support.waiting import take, until, values
from tests.support.workers import hang, process_until, processing

DEAD = dagwatch.DeadLetter("dead", subscription="audit")


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    def subscribe(**options):
        return getattr(client, f"open_{request.param}_consumer")("orders", "work", **options)

    return subscribe


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("concurrency", [1, 2])
async def test_seven_minute_jobs_each_run_once(sim, subscribe, events, concurrency, is_batch):
    async def handle(message):
        started.append(message.value)
        await trio.sleep(420 + 30 * len(started))

    started, jobs = [], [b"A", b"B", b"C"]
    for batch in [jobs] if is_batch else [[job] for job in jobs]:
        sim.append("orders", 0, batch)
    async with subscribe() as consumer, processing(consumer, handle, concurrency=concurrency):
        await trio.sleep(1800)
        assert (started, sim.backlog("orders", "work")) == (jobs, 0)
        await consumer.commit()
        assert consumer.statistics().evictions == len(events.of(dagwatch.Evicted)) > 0


@pytest.mark.parametrize("fault", ["another eviction", "cut", "split"])
@pytest.mark.parametrize("fails", [False, True])
async def test_an_evicted_job_counts_even_if_its_copy_has_come_and_gone(
    sim, tap, subscribe, fault, fails
):
    async def handle(message):
        started.append(message.value)
        await trio.sleep(45 if message.value == b"slow" else 0)
        if fails and message.value == b"slow":
            raise KeyError

    started = []
    sim.append("orders", 0, [b"slow"], keys=["k"])
    sim.append("orders", 0, [b"next"], keys=["k"])
    async with subscribe(max_poll_interval=10, max_prefetch=1, dead_letter=DEAD) as consumer:
        async with processing(consumer, handle, concurrency=2):
            await until(lambda: started)
            consumer._evict("a test")
            await trio.sleep(3)
            if fault == "cut":
                tap.cut()
            elif fault == "split":
                sim.split("orders", 0)
            await trio.sleep(60)
    assert (started, sim.backlog("orders", "work")) == ([b"slow", b"next"], 0)
    assert len(sim.messages("dead")) == fails


async def test_a_slow_job_that_fails_is_one_dead_letter(sim, subscribe, events):
    async def fail(message):
        await trio.sleep(1.5)
        raise KeyError

    for job in (b"A", b"B"):
        sim.append("orders", 0, [job])
    async with subscribe(max_poll_interval=1, dead_letter=DEAD) as consumer:
        async with processing(consumer, fail):
            await trio.sleep(20)
    assert events.of(dagwatch.Evicted)
    assert (values(sim.messages("dead")), sim.backlog("orders", "work")) == ([b"A", b"B"], 0)


async def test_a_slow_job_that_fails_keeps_its_count_through_evictions(sim, subscribe):
    async def fail(message):
        attempts.append((message.value, message.attempt))
        await trio.sleep(1.5)
        raise KeyError

    attempts = []
    sim.append("orders", 0, [b"A", b"B"], keys=["k", "k"])
    async with subscribe(max_poll_interval=1, dead_letter=DEAD) as consumer:
        await process_until(consumer, fail, lambda: len(sim.messages("dead")) == 2, attempts=3)
    assert sorted(attempts) == [(job, n) for job in (b"A", b"B") for n in (1, 2, 3)]


async def test_an_evicted_queues_finished_job_counts_while_another_consumer_has_it(
    sim, client, events
):
    sim.append("orders", 0, [b"A"])
    sim.append("orders", 0, [b"B"])
    async with client.open_queue_consumer("orders", "work", max_poll_interval=10) as slow:
        job = await slow.receive()
        await events.wait_for(dagwatch.Evicted)
        async with client.open_queue_consumer("orders", "work") as other:
            assert values(await take(other, 2, ack=False)) == [b"A", b"B"]
            slow.ack(job)
            await slow.commit()
            assert sim.backlog("orders", "work") == 1


async def test_an_evicted_members_ack_is_reported_lost_if_another_holds_the_segment(
    sim, client, events
):
    sim.append("orders", 0, [b"A", b"B"])
    async with client.open_stream_consumer("orders", "work", max_poll_interval=10) as slow:
        job = await slow.receive()
        await events.wait_for(dagwatch.Evicted)
        async with client.open_stream_consumer("orders", "work") as other:
            taken_over = await take(other, 2, ack=False)
            slow.ack(job)
            with pytest.raises(dagwatch.CommitError, match="no longer holds"):
                await slow.commit()
            await slow.commit()
            other.ack_all(taken_over)
    assert sim.backlog("orders", "work") == 0


async def test_a_copy_that_comes_while_its_job_runs_is_not_started(sim, tap, subscribe):
    async def handle(message):
        started.append(message.value)
        await trio.sleep(10)

    started = []
    sim.append("orders", 0, [b"A"])
    async with subscribe() as consumer, processing(consumer, handle, concurrency=4):
        await until(lambda: started)
        tap.cut()
        await trio.sleep(60)
    assert (started, sim.backlog("orders", "work")) == ([b"A"], 0)


async def test_one_hung_handler_of_four_is_named_while_the_others_work(sim, subscribe, caplog):
    async def handle(message):
        if message.key == "stuck":
            hung.append(message)
            await trio.sleep_forever()

    hung = []
    sim.append("orders", 0, [b""], keys=["stuck"])
    async with subscribe() as consumer, processing(consumer, handle, concurrency=4):
        await until(lambda: hung)
        for _ in range(100):
            sim.append("orders", 0, [b""], keys=["good"])
            await trio.sleep(1)
        statistics = consumer.statistics()
    assert (statistics.handled, statistics.handlers_running) == (100, 1)
    assert statistics.stalled_for == pytest.approx(100, abs=0.1)
    named = f"the handler of message {hung[0].id} with the key 'stuck' has run for"
    assert f"{named} 100.0 s" in statistics.waiting_for
    assert caplog.text.count(named) == 1


async def test_a_hung_handler_stays_a_stall_after_an_eviction(sim, subscribe, events):
    sim.append("orders", 0, [b"1", b"2"], keys=["k", "k"])
    async with subscribe(max_poll_interval=20) as consumer, processing(consumer, hang):
        await trio.sleep(100)
        assert events.of(dagwatch.Evicted)
        assert consumer.statistics().stalled_for >= 99
        assert "with the key 'k' has run for" in consumer.statistics().waiting_for


async def test_a_process_that_a_failure_has_ended_is_logged_and_becomes_a_stall(
    sim, client, caplog
):
    sim.append("orders", 0, [b"bad"])
    async with client.open_stream_consumer("orders", "work") as consumer:
        with pytest.raises(ZeroDivisionError):
            await consumer.process(lambda _: 1 / 0)
        await trio.sleep(30)
        assert consumer.statistics().stalled_for >= 28
    assert "failed, so process() ends" in caplog.text


async def test_a_long_queue_behind_a_key_that_advances_is_no_stall(sim, client):
    async def handle(message):
        await trio.sleep(1)

    sim.append("orders", 0, [b""] * 200, keys=["hot"] * 200)
    async with client.open_stream_consumer("orders", "work") as consumer:
        async with processing(consumer, handle, concurrency=4):
            await trio.sleep(150)
            assert consumer.statistics().stalled_for <= 2


async def test_handler_timeout_cancels_a_handler_as_a_failed_attempt(sim, subscribe, events):
    async def handle(message):
        starts.append(trio.current_time())
        await trio.sleep(10 if message.value == b"slow" else 4.9)

    starts, backoff = [], dagwatch.Backoff(initial=1, maximum=1)
    sim.append("orders", 0, [b"slow"])
    async with subscribe(dead_letter=DEAD) as consumer:
        async with processing(consumer, handle, attempts=2, backoff=backoff, handler_timeout=5):
            error = (await events.wait_for(dagwatch.DeadLettered)).error
            sim.append("orders", 0, [b"just in time"])
            await until(lambda: consumer.statistics().handled)
        assert consumer.statistics().handler_failures == 2
    assert starts[1] - starts[0] == pytest.approx(6)
    assert (type(error), "handler_timeout of 5 s" in str(error)) == (TimeoutError, True)
    assert values(sim.messages("dead")) == [b"slow"]


async def test_a_handler_that_outlasts_its_cancellation_is_reported_and_not_started_again(
    sim, subscribe, caplog
):
    async def handle(message):
        started.append(message)
        with trio.CancelScope(shield=True):
            await trio.sleep(30)

    started = []
    sim.append("orders", 0, [b""])
    async with subscribe() as consumer:
        async with processing(consumer, handle, concurrency=2, attempts=3, handler_timeout=5):
            await trio.sleep(10)
            assert "past its handler_timeout" in caplog.text
            await trio.sleep(40)
    assert (len(started), sim.backlog("orders", "work")) == (1, 0)
    assert caplog.text.count("past its handler_timeout") == 1


async def test_a_plain_handler_that_blocks_the_loop_past_its_timeout_is_reported_and_counts(
    sim, subscribe, caplog
):
    def handle(message):
        trio.lowlevel.current_clock().jump(30)
        consumer.stop()

    sim.append("orders", 0, [b""])
    async with subscribe() as consumer:
        await consumer.process(handle, handler_timeout=5)
    assert "has taken 30.0 s, past its handler_timeout" in caplog.text
    assert sim.backlog("orders", "work") == 0
