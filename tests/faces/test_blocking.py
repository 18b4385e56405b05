"""What is particular to `dagwatch.blocking`: threads and timeouts."""

import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest.mock import patch

import pytest

import dagwatch
from dagwatch import blocking
from dagwatch.blocking import _process
from tests.support.faces import eventually, on_asyncio
from tests.support.waiting import values


@pytest.fixture
def face():
    return blocking


@pytest.fixture
def _eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.usefixtures("_eager_switching")
@pytest.mark.parametrize("buffer", [16384, 2**24])
def test_many_threads_share_a_producer_and_a_consumer(client, sim, buffer):
    keys, count = [f"thread-{number}" for number in range(8)], 500
    received = []

    def write(key):
        for number in range(count):
            (producer.enqueue if number % 100 else producer.send)(b"%d" % number, key=key)
            if (key, number) == (keys[0], 200):
                sim.split("orders", 0)
        producer.flush()

    def read(in_batches):
        for batch in iter(lambda: consumer.receive_batch(7), []) if in_batches else zip(consumer):
            consumer.ack_all(batch)
            received.extend(batch)
            if len(received) >= count * len(keys):
                consumer.stop()

    with (
        ThreadPoolExecutor(12) as pool,
        client.open_producer("orders", max_buffer_bytes=buffer) as producer,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        jobs = [pool.submit(write, key) for key in keys]
        jobs += [pool.submit(read, number % 2) for number in range(4)]
        for job in jobs:
            job.result()
    stored = sim.messages("orders")
    for key in keys:
        assert [int(each.value) for each in stored if each.key == key] == list(range(count))
    assert len({message.id for message in received}) == len(received) == len(stored)
    assert sim.backlog("orders", "work") == 0


def test_a_send_that_times_out_says_whether_it_may_yet_be_stored(client, sim):
    with client.open_producer("orders", max_buffer_bytes=4096) as producer, sim.outage():
        for value, maybe_stored in ((b"a" * 2000, True), (b"b" * 2000, False)):
            with pytest.raises(dagwatch.SendError, match=r"within 0\.01 s") as raised:
                producer.send(value, timeout=0.01)
            assert (raised.value.value, raised.value.maybe_stored) == (value, maybe_stored)
            assert ("not confirmed" if maybe_stored else "no room for it") in str(raised.value)
        with pytest.raises(TimeoutError):
            producer.flush(timeout=0)
        with pytest.raises(TimeoutError):
            producer.close(timeout=0)
    assert sim.messages("orders") == []


def test_a_timeout_of_zero_returns_what_is_there(client, sim):
    with client.open_producer("orders") as producer:
        producer.enqueue(b"1", timeout=0)
        producer.send(b"2")
        producer.flush(timeout=0)
    with client.open_checkpoint_consumer("orders") as consumer:
        consumer.receive()
        eventually(lambda: consumer.statistics().buffered_bytes)
        assert values(consumer.receive_batch(max_wait=3600, timeout=0.01)) == [b"2"]
        with pytest.raises(TimeoutError, match="no message came within 0 s"):
            consumer.receive(timeout=0)
        with pytest.raises(ValueError, match="timeout"):
            consumer.receive(timeout=-1)
    with client.open_queue_consumer("orders", "work") as consumer:
        consumer.commit(timeout=0)


def test_process_times_out_and_can_be_run_again(client, sim):
    handled = []
    with client.open_queue_consumer("orders", "work") as consumer:
        with pytest.raises(TimeoutError):
            consumer.process(handled.append, timeout=0.01)
        sim.append("orders", 0, [b"later"])
        consumer.process(lambda _: (handled.append(threading.current_thread()), consumer.stop()))
    assert handled == [threading.current_thread()]


def test_an_async_handler_is_refused_and_its_message_stays(client, sim):
    class Later:
        def __await__(self):
            yield

    async def handle(message):
        pass

    sim.append("orders", 0, [b"kept"])
    with client.open_queue_consumer("orders", "work") as consumer:
        for handler in (handle, lambda _: Later()):
            with pytest.raises(TypeError, match=r"dagwatch\.aio"):
                consumer.process(handler)
    assert sim.backlog("orders", "work") == 1


@on_asyncio
async def test_it_works_under_a_running_loop_as_in_jupyter(sim):
    client = blocking.open_client(sim.url)
    assert client.open_producer("orders").send(b"cell")
    assert client.open_checkpoint_consumer("orders").receive().value == b"cell"
    client.close()


async def test_it_and_the_threaded_simulator_work_under_trio(sim):
    with blocking.open_admin(sim.admin_url) as admin:
        sim.split("orders", 0)
        assert admin.layout("orders").epoch == 1


def test_a_handlers_error_outranks_the_timeout_of_process(client, sim):
    began = threading.Event()

    def handle(message):
        began.set()
        eventually(lambda: consumer._core._processing.scheduler.is_ending)
        raise KeyError

    def process():
        while not began.is_set():
            with suppress(TimeoutError):
                consumer.process(handle, timeout=0.1)

    sim.append("orders", 0, [b"bad"])
    with client.open_stream_consumer("orders", "work") as consumer:
        eventually(lambda: consumer.statistics().buffered_bytes)
        with pytest.raises(KeyError):
            process()


def test_a_list_that_times_out_part_way_says_how_much_stays_queued(client, sim):
    with client.open_producer("orders", max_buffer_bytes=16384) as producer, sim.outage():
        with pytest.raises(TimeoutError) as raised:
            producer.enqueue_many([bytes(1000)] * 200, timeout=0.01)
    (note,) = raised.value.__notes__
    assert note == f"its first {len(sim.messages('orders'))} messages stay queued"


def test_an_enqueue_that_a_close_overtakes_raises(client, sim, monkeypatch):
    def close_and_stage():
        monkeypatch.undo()
        producer.close()
        return buffer.current_staging()

    producer = client.open_producer("orders")
    buffer = producer._bridge._buffer
    monkeypatch.setattr(buffer, "current_staging", close_and_stage)
    with pytest.raises(dagwatch.SendError) as raised:
        producer.enqueue(b"late")
    assert (raised.value.value, raised.value.maybe_stored) == (b"late", False)


def test_the_timeout_of_process_waits_for_a_dead_letter_that_is_on_its_way(
    client, sim, monkeypatch
):
    def wait_for_news(workers):
        news = workers._news
        # The handler has failed, and its letter is stuck. Let it through after two checks.
        waits = itertools.count()
        true_wait = news.wait

        def wait(timeout=math.inf):
            if runs and workers._scheduler.is_ending and (number := next(waits)) < 3:
                if number == 2:
                    outage.close()
                return False
            return true_wait(timeout)

        with patch.object(news, "wait", wait):
            true_wait_for_news(workers)

    def fail(message):
        runs.append(message)
        outage.enter_context(sim.outage())
        raise KeyError

    runs, true_wait_for_news = [], _process.ThreadWorkers._wait_for_news
    monkeypatch.setattr(_process.ThreadWorkers, "_wait_for_news", wait_for_news)
    sim.append("orders", 0, [b"poison"])
    letters = dagwatch.DeadLetter("dead")
    with client.open_stream_consumer("orders", "work", dead_letter=letters) as consumer:
        eventually(lambda: consumer.statistics().buffered_bytes)
        with ExitStack() as outage, pytest.raises(TimeoutError):
            consumer.process(fail, timeout=0.5)
        assert values(sim.messages("dead")) == [b"poison"]
    assert (len(runs), sim.backlog("orders", "work")) == (1, 0)
