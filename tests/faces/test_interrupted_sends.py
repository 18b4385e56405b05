"""Producer calls that are interrupted, by Ctrl-C, a signal handler, a timeout or a cancellation.

The first two come at every line of every blocking call in turn.
"""

import asyncio
import itertools
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

import dagwatch
from dagwatch import aio, blocking
from dagwatch._produce.segment_producer import SegmentProducer
from tests.faces.test_host_process import outcome, program
from tests.support.faces import eventually, on_asyncio
from tests.support.interrupts import at_every_line, ctrl_c
from tests.support.waiting import PATIENCE, values

BUFFER_BYTES = 16384
LARGE_BYTES = 9000  # the buffer holds one such message, and not two
# A call finds "room", or the buffer "full" until the broker answers, or the producer "stalled".
# Then no receipt comes, another thread waits for room too, and the call times out behind it.
QUEUEING = ["send", "enqueue", "enqueue_many"]
WITH_A_FULL_BUFFER = [(call, "full") for call in (*QUEUEING, "long_list", "flush", "wait")]
EVERY_CASE = [
    *WITH_A_FULL_BUFFER,
    *((call, "room") for call in (*QUEUEING, "statistics")),
    *((call, "stalled") for call in (*QUEUEING, "flush", "wait")),
]


@pytest.fixture
def face():
    return blocking


@pytest.fixture
def client(sim):
    # A close that waited for the interrupted call would then outlast the test's own timeout.
    with blocking.open_client(sim.pulsar_url, close_timeout=3600) as client:
        yield client


class Receipts:
    """Holds the broker's receipts back, which is far quicker than an outage."""

    def __init__(self, monkeypatch):
        def on_receipts(segment_producer, run):
            if self._held is None:
                self._on_receipts(segment_producer, run)
            else:
                self._held.append((segment_producer, run))

        self._held, self._on_receipts = None, SegmentProducer._on_receipts
        monkeypatch.setattr(SegmentProducer, "_on_receipts", on_receipts)

    def hold(self):
        self._held = []

    def release(self, producer):
        def hand_on():
            held, self._held = self._held, None
            for arguments in held or ():
                self._on_receipts(*arguments)

        producer._portal.call(hand_on)


class Rounds:
    """Makes one call again and again, and checks what the broker has stored in the end.

    A value begins with a number that rises with each call. Each thread has a key of its own, and
    so has the signal handler.
    """

    def __init__(self, sim, call, situation, receipts, other_thread):
        self._sim, self._call, self._situation = sim, call, situation
        self._receipts, self._other_thread = receipts, other_thread
        self._numbers = itertools.count()
        self._queued, self._not_queued = [], []

    def enqueue(self, producer, key, size=0):
        receipt = producer.enqueue(value := self._value(size), key=key, timeout=PATIENCE)
        self._queued.append(value)
        return receipt

    def use(self, producer):
        """Make every call, as a signal handler might."""
        self.release(producer)
        assert producer.statistics().error is None
        self.enqueue(producer, "handler", LARGE_BYTES)
        producer.enqueue_many([listed := self._value()], keys=["handler"], timeout=PATIENCE)
        producer.send(sent := self._value(), key="handler", timeout=PATIENCE)
        self._queued += listed, sent
        producer.flush(timeout=PATIENCE)

    def release(self, producer):
        self._receipts.release(producer)

    def play(self, producer, interrupt, may_close=False):
        """Returns the KeyboardInterrupt, whose traceback keeps the call's frames alive."""
        size = 0 if self._situation == "room" else LARGE_BYTES
        timeout = 0 if self._situation == "stalled" else PATIENCE
        with self._situation_of(producer, size) as receipt:
            lists = {"enqueue_many": [size // 2] * 2, "long_list": [LARGE_BYTES] * 2}
            offered = list(map(self._value, lists.get(self._call, [size])))
            with interrupt.armed():
                try:
                    self._make_call(producer, receipt, offered, timeout)
                except KeyboardInterrupt as error:
                    return error
                except (TimeoutError, dagwatch.SendError, dagwatch.ClosedError) as error:
                    is_timeout = isinstance(error, TimeoutError) or error.retryable
                    assert not timeout if is_timeout else may_close, interrupt.where
                    self._note_refusal(offered, error)
        return None

    def check(self):
        stored = self._sim.messages("orders")
        assert set(self._queued) <= set(values(stored))
        assert not set(self._not_queued) & set(values(stored))
        for key in ("main", "other", "handler"):
            numbers = [int(each.value.split()[0]) for each in stored if each.key == key]
            assert numbers == sorted(set(numbers))

    def _value(self, size=0):
        return (b"%d " % next(self._numbers)).ljust(size)

    @contextmanager
    def _situation_of(self, producer, size):
        if self._situation != "stalled":
            yield self.enqueue(producer, "main", size)  # it lingers until something waits for it
            return
        self._receipts.hold()
        receipt = self.enqueue(producer, "main", size)
        in_line = self._other_thread.submit(self.enqueue, producer, "other", size)
        eventually(lambda: producer.statistics().waiting_for)
        try:
            yield receipt
        finally:
            self.release(producer)
        in_line.result(PATIENCE)

    def _make_call(self, producer, receipt, offered, timeout):
        match self._call:
            case "send" | "enqueue":
                getattr(producer, self._call)(*offered, key="main", timeout=timeout)
                self._queued += offered
            case "enqueue_many" | "long_list":
                producer.enqueue_many(offered, keys=["main"] * 2, timeout=timeout)
                self._queued += offered
            case "flush":
                producer.flush(timeout=timeout)
            case "wait":
                assert receipt.wait(timeout=timeout)
            case "statistics":
                assert producer.statistics().error is None

    def _note_refusal(self, offered, error):
        is_partly_queued = "its first 1 messages stay queued" in getattr(error, "__notes__", ())
        count = int(is_partly_queued or getattr(error, "maybe_stored", False))
        self._queued += offered[:count]
        self._not_queued += offered[count:]


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def rounds(request, sim, monkeypatch, other_thread):
    return Rounds(sim, *request.param, Receipts(monkeypatch), other_thread)


def cases(*pairs):
    return pytest.mark.parametrize("rounds", pairs, indirect=True, ids="-".join)


def open_producer(client):
    return client.open_producer("orders", max_buffer_bytes=BUFFER_BYTES, linger=20)


def assert_whole_buffer_is_free(producer):
    memory = producer._core._context.memory
    assert (producer.statistics().waiting_for, memory.used, memory.reserved) == (None, 0, 0)


@cases(*EVERY_CASE)
def test_a_producer_is_usable_after_ctrl_c(client, rounds, other_thread):
    tracebacks = []
    with open_producer(client) as producer:
        for interrupt in at_every_line(ctrl_c):
            tracebacks.append(rounds.play(producer, interrupt))
            rounds.enqueue(producer, "main")
            other_thread.submit(rounds.enqueue, producer, "other", LARGE_BYTES).result(PATIENCE)
            producer.flush(timeout=PATIENCE)
            assert_whole_buffer_is_free(producer)
    rounds.check()


@cases(*EVERY_CASE)
def test_a_signal_handler_may_use_the_producer(client, rounds):
    with open_producer(client) as producer:
        for interrupt in at_every_line(lambda: rounds.use(producer)):
            rounds.play(producer, interrupt)
            producer.flush(timeout=PATIENCE)
            assert_whole_buffer_is_free(producer)
    rounds.check()


@cases(*WITH_A_FULL_BUFFER, ("enqueue", "room"), ("enqueue_many", "room"), ("enqueue", "stalled"))
def test_a_signal_handler_may_close_the_producer(client, rounds):
    def close():
        rounds.release(producer)
        producer.close(timeout=PATIENCE)

    for interrupt in at_every_line(close):
        with open_producer(client) as producer:
            rounds.play(producer, interrupt, may_close=True)
    rounds.check()


@cases(("send", "full"), ("enqueue", "room"), ("flush", "full"))
def test_a_signal_handler_may_close_the_client(sim, rounds):
    for interrupt in at_every_line(lambda: client.close(timeout=PATIENCE)):
        with blocking.open_client(sim.pulsar_url, close_timeout=3600) as client:
            rounds.play(open_producer(client), interrupt, may_close=True)
    rounds.check()


@pytest.mark.parametrize("call", ["flush", "wait", "send"])
@pytest.mark.parametrize("handler", ["ctrl_c", "flush"])
def test_a_failure_does_not_vanish_with_the_call_that_would_raise_it(client, sim, call, handler):
    def attempt(function, *arguments):
        try:
            function(*arguments, timeout=PATIENCE)
        except dagwatch.SendError as error:
            raised.append(error.value)

    too_large, raised = bytes(2000), []
    sim.set_policies("orders", max_message_size=1000)
    with client.open_producer("orders") as producer:
        on_signal = ctrl_c if handler == "ctrl_c" else lambda: attempt(producer.flush)
        for interrupt in at_every_line(on_signal):
            raised.clear()
            failed_before = producer.statistics().failed
            receipt = None if call == "send" else producer.enqueue(too_large)
            with interrupt.armed():
                if call == "send":
                    attempt(producer.send, too_large)
                else:
                    attempt(receipt.wait if call == "wait" else producer.flush)
            attempt(producer.flush)
            failed = producer.statistics().failed - failed_before
            # A handler's flush overlaps the interrupted call, so both may raise it.
            assert (raised if handler == "ctrl_c" else raised[:1]) == [too_large] * failed, (
                interrupt.where
            )
            producer.flush(timeout=PATIENCE)


def test_a_sigterm_handler_may_flush_and_close_while_an_enqueue_waits_for_room(sim):
    code = """
        import signal

        def on_sigterm(*_):
            print("terminating")
            producer.flush()
            client.close()

        def report_the_wait():
            while not producer._core._buffer.has_waiters:
                time.sleep(0.005)
            print("waiting")

        client = blocking.open_client(url, close_timeout=3600)
        producer = client.open_producer("orders", max_buffer_bytes=4096, send_timeout=None)
        signal.signal(signal.SIGTERM, on_sigterm)
        print("open")
        while producer.statistics().connected:
            time.sleep(0.005)
        producer.enqueue(b"1" * 2000)
        threading.Thread(target=report_the_wait).start()
        producer.enqueue(b"2" * 2000).wait()
    """
    with program(sim, code) as process:
        assert process.stdout.readline() == "open\n"
        with sim.outage():
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGTERM)
            assert process.stdout.readline() == "terminating\n"
        assert outcome(process) == ("", "", 0)
    assert values(sim.messages("orders")) == [b"1" * 2000, b"2" * 2000]


def test_an_enqueue_that_times_out_while_the_io_thread_is_stuck_has_queued_nothing(
    client, sim, monkeypatch
):
    monkeypatch.setattr("dagwatch.blocking._waiting.GRACE_SECONDS", 0)
    with open_producer(client) as producer:
        producer._portal.call_soon((unstuck := threading.Event()).wait, PATIENCE)
        queued = []
        # Until they are routed they count at their worst. So the last would fit, once it is seen.
        with pytest.raises(TimeoutError):  # noqa: PT012
            for number in range(100):
                producer.enqueue(value := b"%d" % number, timeout=0)
                queued.append(value)
        unstuck.set()
        producer.send(b"last")
    assert values(sim.messages("orders")) == [*queued, b"last"]


async def offered_room(producer):
    """Start an enqueue, and keep its task from running until it has been offered room."""
    await producer.enqueue(b"1" * LARGE_BYTES)
    producer._next_yield = math.inf
    task = asyncio.create_task(producer.enqueue(b"2" * LARGE_BYTES))
    await asyncio.sleep(0)
    eventually(lambda: producer._core._buffer._offers)
    return task


@pytest.mark.parametrize("is_cancelled", [False, True])
@on_asyncio
async def test_a_task_that_is_offered_room_keeps_its_turn_or_queues_nothing(sim, is_cancelled):
    async with aio.open_client(sim.pulsar_url) as client, open_producer(client) as producer:
        task = await offered_room(producer)
        later = await producer.enqueue(b"3")
        producer.statistics()  # by now the I/O thread has seen it
        if is_cancelled:
            task.cancel()
        assert await later.wait()
        assert task.cancelled() == is_cancelled
        await producer.flush()
        assert_whole_buffer_is_free(producer)
    firsts = b"".join(value[:1] for value in values(sim.messages("orders")))
    assert firsts == (b"13" if is_cancelled else b"123")


@pytest.mark.parametrize("ending", ["send_timeout", "abort"])
@on_asyncio
async def test_an_offer_that_is_not_taken_up_ends_in_a_send_error(sim, ending):
    async with aio.open_client(sim.pulsar_url, close_timeout=0.05) as client:
        async with open_producer(client) as producer:
            task, buffer = await offered_room(producer), producer._core._buffer
            if ending == "abort":
                producer._handle.abort()
            else:
                buffer._offers[0].since = -math.inf
                producer._portal.call(buffer.advance)
            eventually(lambda: producer.statistics().failed)
            with pytest.raises(dagwatch.SendError, match="was not stored"):
                await task
            assert_whole_buffer_is_free(producer)
    assert len(sim.messages("orders")) == 1


@on_asyncio
async def test_of_flushes_that_overlap_or_are_cancelled_exactly_one_raises(sim):
    sim.set_policies("orders", max_message_size=1000)
    async with aio.open_client(sim.pulsar_url) as client, open_producer(client) as producer:
        await producer.enqueue(bytes(2000))
        pending_sends = producer._core._pending_sends
        pending_sends.defer_unraised = deferred = Mock(wraps=pending_sends.defer_unraised)
        flushes = [asyncio.create_task(producer.flush()) for _ in range(3)]
        await asyncio.sleep(0)
        eventually(lambda: deferred.call_count == 3)  # each has its answer, and none has run yet
        producer.statistics()
        flushes[0].cancel()
        results = await asyncio.gather(*flushes[1:], return_exceptions=True)
        assert {type(result) for result in results} == {dagwatch.SendError, type(None)}
