"""`process` on the caller's side of `aio` and `blocking`: its retry policy and its stalls."""

import asyncio
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import dagwatch
from dagwatch import Backoff, Reject, RetryLater, blocking
from dagwatch._threads.portal import Portal
from tests.support.faces import eventually, until
from tests.support.waiting import PATIENCE, values

DEAD = dagwatch.DeadLetter("dead", subscription="audit")
BRIEF = Backoff(initial=0.001, maximum=0.002)


def waiting_handler(face, begin, is_ready, end=id):
    """A handler that waits for a state in the way of its face, between two plain functions."""

    def on_a_thread(message):
        begin(message)
        eventually(lambda: is_ready(message))
        end(message)

    async def in_a_task(message):
        begin(message)
        await until(lambda: is_ready(message))
        end(message)

    return on_a_thread if face is blocking else in_a_task


@contextmanager
def processing(consumer, handler, **options):
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(lambda: consumer.process(handler, **options))
        try:
            yield
        finally:
            consumer.stop()
        outcome.result(PATIENCE)


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    opener = getattr(client, f"open_{request.param}_consumer")
    return lambda **options: opener("orders", "work", **options)


def test_jobs_that_outlast_an_eviction_run_once_and_fail_once(face, sim, subscribe):
    def is_evicted(message):
        return message.value == b"last" or consumer.statistics().evictions >= len(started)

    def end(message):
        if message.value == b"poison":
            raise KeyError

    started, jobs = [], [b"good", b"poison", b"last"]
    sim.append("orders", 0, jobs, keys=["k"] * 3)
    handle = waiting_handler(face, started.append, is_evicted, end)
    with subscribe(max_poll_interval=0.1, dead_letter=DEAD) as consumer:
        with processing(consumer, handle):
            eventually(lambda: sim.backlog("orders", "work") == 0)
    assert (values(started), values(sim.messages("dead"))) == (jobs, [b"poison"])


def test_one_hung_handler_of_four_is_named_while_the_others_work(face, sim, subscribe):
    release, keys = threading.Event(), ["stuck", *(f"k{number}" for number in range(50))]
    handle = waiting_handler(face, id, lambda message: message.key != "stuck" or release.is_set())
    sim.append("orders", 0, [b""] * len(keys), keys=keys)
    with subscribe() as consumer, processing(consumer, handle, concurrency=4):
        try:
            eventually(lambda: consumer.statistics().handled == 50)
            eventually(lambda: consumer.statistics().stalled_for > 1)
            statistics = consumer.statistics()
        finally:
            release.set()
        eventually(lambda: consumer.statistics().stalled_for == 0)
    assert "with the key 'stuck' has run for" in statistics.waiting_for
    assert statistics.handlers_running == 1


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(
    ("error", "options"),
    [(OSError, {"attempts": None, "backoff": BRIEF}), (lambda: RetryLater(0.001), {})],
    ids=["for ever", "later"],
)
def test_only_poison_is_a_dead_letter_after_an_outage(client, sim, concurrency, error, options):
    def handle(message):
        if len(failures) < 600:
            failures.append(message.attempt)
            raise error()
        if message.value == b"13":
            raise Reject("unlucky")
        handled.append((message.key, int(message.value)))

    handled, failures = [], []
    keys = [f"k{number % 20}" for number in range(500)]
    sim.append("orders", 0, [b"%d" % number for number in range(500)], keys=keys)
    with client.open_stream_consumer("orders", "work", dead_letter=DEAD) as consumer:
        with processing(consumer, handle, concurrency=concurrency, **options):
            eventually(lambda: sim.backlog("orders", "work") == 0)
    assert (len(handled), values(sim.messages("dead"))) == (499, [b"13"])
    assert sorted(handled, key=lambda pair: pair[0]) == sorted(handled)
    assert (max(failures) > 1) == (error is OSError)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_plain_handler_past_its_timeout_is_reported_and_its_outcome_counts(
    client, sim, caplog, concurrency
):
    def handle(message):
        started.append(message)
        eventually(lambda: "past its handler_timeout" in caplog.text)
        consumer.stop()

    started = []
    sim.append("orders", 0, [b""])
    with client.open_queue_consumer("orders", "work") as consumer:
        consumer.process(handle, concurrency=concurrency, attempts=3, handler_timeout=0.01)
    assert (len(started), sim.backlog("orders", "work")) == (1, 0)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_retries_that_are_always_due_starve_no_new_message(face, sim, subscribe, concurrency):
    def end(message):
        if message.value == b"down":
            failures.append(message)
            raise RetryLater(0)

    failures, is_ready = [], itertools.cycle([False, True])  # so that each attempt takes a moment
    handle = waiting_handler(face, id, lambda _: next(is_ready), end)
    sim.append("orders", 0, [b"down"] * 50)
    with subscribe() as consumer, processing(consumer, handle, concurrency=concurrency):
        eventually(lambda: len(failures) > 60)
        sim.append("orders", 0, [b"good"])
        eventually(lambda: consumer.statistics().handled == 1)


def test_a_nack_in_a_handler_is_not_overtaken_by_its_ack(client, sim):
    def handle(message):
        if message.redelivery_count:
            again.add(message.value)
        else:
            consumer.nack(message, delay=0)

    again = set()
    sim.append("orders", 0, [b"%d" % number for number in range(200)])
    with client.open_queue_consumer("orders", "work") as consumer, processing(consumer, handle):
        eventually(lambda: sim.backlog("orders", "work") == 0)
    assert len(again) == 200


def test_nothing_starts_after_the_failure_that_ends_a_stream(client, sim):
    sim.append("orders", 0, [b"%d" % number for number in range(100)])
    with client.open_stream_consumer("orders", "work") as consumer:
        with pytest.raises(ZeroDivisionError):
            consumer.process(lambda message: 1 / (int(message.value) - 1))
        assert (consumer.statistics().handled, consumer.receive().value) == (1, b"1")


@pytest.mark.parametrize("concurrency", [1, 50])
def test_messages_do_not_cross_threads_one_by_one(client, sim, monkeypatch, concurrency):
    def call_soon(*arguments):
        crossings.append(None)
        true_call_soon(*arguments)

    def handle(message):
        if message.value == b"last":
            consumer.stop()

    crossings, true_call_soon = [], Portal.call_soon
    for _ in range(10):
        sim.append("orders", 0, [b""] * 1000)
    sim.append("orders", 0, [b"last"])
    with client.open_stream_consumer("orders", "work") as consumer:
        monkeypatch.setattr(Portal, "call_soon", call_soon)
        consumer.process(handle, concurrency=concurrency)
        assert consumer.statistics().handled > 9900
    assert len(crossings) < 2000


def test_a_hand_over_does_not_wait_for_a_worker_that_is_busy_with_another_segment(
    face, client, sim
):
    def begin(message):
        if message.value == b"later":
            raise RetryLater(3600)
        is_busy.set()

    is_busy, release = threading.Event(), threading.Event()
    handle = waiting_handler(face, begin, lambda _: release.is_set())
    sim.create("other")
    sim.append("orders", 0, [b"later"] * 3, keys=["k"] * 3)
    with client.open_stream_consumer(["orders", "other"], "work") as consumer:
        with processing(consumer, handle):
            eventually(lambda: consumer.statistics().unacked == 3)
            sim.append("other", 0, [b"slow"])
            try:
                assert is_busy.wait(PATIENCE)
                with client.open_stream_consumer("orders", "work"):
                    eventually(lambda: consumer.statistics().unacked == 1)
            finally:
                release.set()


def test_keys_stay_in_order_while_threads_switch_often_and_connections_break(face, client, sim):
    def work(message):
        assert running.setdefault(message.key, message) is message
        try:
            if rng.random() < 0.02:
                raise RetryLater(0)
            handled.setdefault(message.key, {}).setdefault(int(message.value))
        finally:
            del running[message.key]

    async def work_in_a_task(message):
        if rng.random() < 0.2:
            await asyncio.sleep(0)
        work(message)

    running, handled, rng, count = {}, {}, random.Random(7), 4000
    handle = work if face is blocking else work_in_a_task
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with client.open_stream_consumer("orders", "work") as consumer:
            with processing(consumer, handle, concurrency=8):
                for start in range(0, count, 1000):
                    numbers = range(start, start + 1000)
                    keys = [f"k{number % 7}" for number in numbers]
                    sim.append("orders", 0, [b"%d" % number for number in numbers], keys=keys)
                    eventually(lambda goal=start: consumer.statistics().handled > goal)
                    sim.unload("orders")
                eventually(lambda: sim.backlog("orders", "work") == 0)
            assert consumer.statistics().unacked == 0
    finally:
        sys.setswitchinterval(interval)
    assert sum(map(len, handled.values())) == count
    assert all(list(numbers) == sorted(numbers) for numbers in handled.values())
