"""How a handler steers what becomes of its message, and all that else it may raise or return."""

import contextvars
import gc
import logging
import math
import pickle
import weakref
from itertools import pairwise

import pytest
import trio

import dagwatch
from dagwatch import Backoff, Reject, RetryLater
from dagwatch._protocol import schema
from tests.support.keys import key_pair
from tests.support.traffic import KEYS
from tests.support.waiting import take, until, values
from tests.support.workers import process_until, processing

DEAD = dagwatch.DeadLetter("dead", subscription="audit")


@pytest.fixture(params=["queue", "stream"])
def kind(request):
    return request.param


@pytest.fixture
async def worker(client, kind):
    opener = getattr(client, f"open_{kind}_consumer")
    async with opener("orders", "work", dead_letter=DEAD, max_poll_interval=30) as consumer:
        yield consumer


@pytest.fixture
async def stream(client):
    async with client.open_stream_consumer("orders", "work", max_poll_interval=30) as consumer:
        yield consumer


def raising(error):
    def handle(message):
        raise error

    return handle


@pytest.mark.parametrize(
    ("error", "options", "dead_letters"),
    [
        (OSError, {"attempts": 5}, True),
        (OSError, {"attempts": 5, "backoff": Backoff(initial=2, maximum=60)}, False),
        (OSError, {"attempts": None}, False),
        (lambda: RetryLater(1), {}, False),
    ],
)
async def test_a_policy_takes_good_messages_through_an_outage_of_their_database(
    sim, worker, events, kind, error, options, dead_letters
):
    def handle(message):
        if trio.current_time() < recovers_at:
            raise error()
        handled.append((message.key, int(message.value)))

    handled, recovers_at = [], trio.current_time() + 10
    keys = [KEYS[number % len(KEYS)] for number in range(500)]
    sim.append("orders", 0, [b"%d" % number for number in range(500)], keys=keys)
    async with processing(worker, handle, concurrency=16, **options):
        await trio.sleep(90)
    assert len(handled) + len(events.of(dagwatch.DeadLettered)) == 500
    assert (bool(sim.messages("dead")), sim.backlog("orders", "work")) == (dead_letters, 0)
    if kind == "stream":
        assert sorted(handled, key=lambda pair: pair[0]) == sorted(handled)


async def test_the_backoff_of_process_spaces_the_attempts_which_the_message_counts(
    sim, worker, events
):
    def fail(message):
        calls.append((trio.current_time(), message.attempt))
        assert pickle.loads(pickle.dumps(message)).attempt == message.attempt
        raise error

    calls, error = [], KeyError("bad")
    sim.append("orders", 0, [b""])
    async with processing(worker, fail, attempts=4, backoff=Backoff(initial=4, maximum=10)):
        event = await events.wait_for(dagwatch.DeadLettered)
    first, second, third = (later[0] - earlier[0] for earlier, later in pairwise(calls))
    assert (4 <= first <= 8, 5 <= second <= 10, 5 <= third <= 10) == (True, True, True)
    assert [attempt for _, attempt in calls] == [1, 2, 3, 4]
    (letter,) = sim.messages("dead")
    assert (event.error, event.topic) == (error, "topic://public/default/orders")
    assert str(event.message_id) == letter.properties["ORIGIN_MESSAGE_ID"]
    counts = worker.statistics()
    assert (counts.handled, counts.handler_failures, counts.dead_letters) == (0, 4, 1)


@pytest.mark.parametrize("is_grouped", [False, True])
async def test_reject_makes_a_dead_letter_at_once(sim, worker, is_grouped):
    error = Reject("no customer")
    handle = raising(ExceptionGroup("", [OSError(), error]) if is_grouped else error)
    sim.append("orders", 0, [b""])
    await process_until(worker, handle, lambda: sim.messages("dead"), attempts=None)
    assert "Reject('no customer')" in sim.messages("dead")[0].properties["ERROR"]
    assert worker.statistics().handler_failures == 1


async def test_without_dead_letters_reject_comes_out_of_a_stream_and_starts_no_other(sim, stream):
    sim.append("orders", 0, [b"1", b"2", b"3"])
    with pytest.raises(Reject, match="no customer"):
        await stream.process(raising(Reject("no customer")), attempts=5)
    assert stream.statistics().handler_failures == 1
    assert values(await take(stream, 3)) == [b"1", b"2", b"3"]


async def test_without_dead_letters_reject_nacks_on_a_queue(sim, consumer):
    def handle(message):
        seen.append((message.redelivery_count, message.attempt))
        if not message.redelivery_count:
            raise Reject("not here")

    seen = []
    sim.append("orders", 0, [b""])
    await process_until(consumer, handle, lambda: len(seen) == 2, attempts=5)
    assert seen == [(0, 1), (1, 1)]


@pytest.mark.parametrize("is_grouped", [False, True])
async def test_retry_later_costs_no_attempt_and_frees_the_worker_but_not_the_key(
    sim, stream, events, is_grouped
):
    def handle(message):
        calls.append((message.value, message.attempt, round(trio.current_time() - start)))
        if message.value == b"a1" and len(calls) < 4:
            raise ExceptionGroup("", [RetryLater(1), later]) if is_grouped else later

    calls, later, start = [], RetryLater(40), trio.current_time()
    sim.append("orders", 0, [b"a1", b"a2", b"b1"], keys=list("aab"))
    async with processing(stream, handle):
        await trio.sleep(60)
        statistics = stream.statistics()
        await trio.sleep(30)
    assert calls == [(b"a1", 1, 0), (b"b1", 1, 0), (b"a1", 1, 40), (b"a1", 1, 80), (b"a2", 1, 80)]
    assert (round(statistics.stalled_for), statistics.handler_failures) == (60, 0)
    assert "with the key 'a' waits for attempt 1" in statistics.waiting_for
    assert "RetryLater" in statistics.waiting_for
    assert not events.of(dagwatch.Evicted)


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_retries_that_are_always_due_leave_half_the_turns_to_new_messages(
    sim, worker, concurrency
):
    async def handle(message):
        await trio.sleep(1)
        if message.value == b"down":
            raise RetryLater(2)

    sim.append("orders", 0, [b"down"] * 20)
    async with processing(worker, handle, concurrency=concurrency):
        await trio.sleep(60)
        for _ in range(20):
            sim.append("orders", 0, [b"good"])
        await trio.sleep(40 / concurrency + 3)
        assert worker.statistics().handled == 20


@pytest.mark.parametrize("pressure", ["a sealed segment", "a shared segment"])
async def test_handlers_that_are_always_busy_and_ask_for_a_delay_cause_no_eviction(
    sim, client, producer, stream, events, pressure
):
    async def handle(message):
        await trio.sleep(2)
        raise RetryLater(1)

    async with trio.open_nursery() as nursery:
        if pressure == "a shared segment":
            opener = client.open_stream_consumer("orders", "work", max_poll_interval=None)
            other = await opener.__aenter__()
            await trio.sleep(5)
        await producer.enqueue_many([b""] * 2 * len(KEYS), keys=[*KEYS] * 2)
        await producer.flush()
        if pressure == "a sealed segment":
            sim.split("orders", 0)
        nursery.start_soon(lambda: stream.process(handle, concurrency=2))
        await trio.sleep(200)
        assert stream.statistics().stalled_for > 190
        if pressure == "a shared segment":
            assert other.statistics().buffered_bytes
            await opener.__aexit__(None, None, None)
        nursery.cancel_scope.cancel()
    assert not events.of(dagwatch.Evicted)


async def test_a_hand_over_ends_the_wait_of_retry_later(sim, client, producer, stream):
    def handle(message):
        if is_down:
            raise RetryLater(3600)
        handled.add(message.key)

    handled, is_down = set(), True
    await producer.enqueue_many([b""] * len(KEYS), keys=KEYS)
    async with processing(stream, handle):
        await trio.sleep(5)
        is_down = False
        async with client.open_stream_consumer("orders", "work") as other:
            async with processing(other, handle):
                await until(lambda: len(handled) == len(KEYS))
                assert other.statistics().handled


async def test_a_stop_ends_the_wait_of_retry_later_and_keeps_the_message(sim, client, worker, kind):
    sim.append("orders", 0, [b"later"])
    with trio.fail_after(10):
        later = raising(RetryLater(3600))
        await process_until(worker, later, lambda: worker.statistics().stalled_for > 1)
        await worker.aclose()
        async with getattr(client, f"open_{kind}_consumer")("orders", "work") as successor:
            assert values(await take(successor, 1)) == [b"later"]


async def test_reconnects_do_not_shorten_a_delay(sim, tap, worker):
    def fail(message):
        calls.append(message.attempt)
        raise OSError

    calls = []
    sim.append("orders", 0, [b""])
    async with processing(worker, fail, attempts=3, backoff=Backoff(initial=100, maximum=100)):
        for _ in range(15):
            await trio.sleep(10)
            tap.cut()
    assert (calls, sim.messages("dead")) == ([1, 2], [])


async def test_a_cancelled_process_finishes_its_dead_letter_and_writes_no_second(sim, tap, worker):
    sim.append("orders", 0, [b"poison"])
    with tap.on_request(schema.Send):
        async with processing(worker, raising(KeyError())):
            await trio.sleep(5)
            assert "the dead letter of message" in worker.statistics().waiting_for
        assert worker.receive_nowait() is None
    tap.cut()
    async with processing(worker, raising(KeyError())):
        await until(lambda: sim.backlog("orders", "work") == 0)
        await trio.sleep(60)
    assert (len(sim.messages("dead")), worker.statistics().dead_letters) == (1, 1)


async def test_a_close_acknowledges_the_dead_letter_that_is_under_way(sim, tap, worker):
    sim.append("orders", 0, [b"poison"])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(worker.process, raising(KeyError()))
        with tap.holding(schema.SendReceipt):
            await until(lambda: sim.messages("dead"))
            nursery.start_soon(worker.aclose)
            await trio.sleep(1)
    assert (len(sim.messages("dead")), sim.backlog("orders", "work")) == (1, 0)


async def test_the_error_of_a_refused_dead_letter_is_let_go_at_a_hand_over(sim, client, caplog):
    class PoisonError(Exception):
        pass

    def handle(message):
        errors.add(error := PoisonError())
        raise error

    errors = weakref.WeakSet()
    caplog.set_level(logging.ERROR, "dagwatch")  # a record would keep the error too
    sim.append("orders", 0, [b"poison"])
    async with client.open_stream_consumer("orders", "work", dead_letter=DEAD) as consumer:
        sim.refuse_next("send", "ChecksumError")
        async with processing(consumer, handle, backoff=Backoff(initial=600, maximum=600)):
            await trio.sleep(1)
            assert len(errors) == 1
            async with client.open_stream_consumer("orders", "work"):
                await trio.sleep(1)
                gc.collect()
                assert not errors


async def test_a_stop_does_not_wait_for_ever_for_a_dead_letter(sim, tap, worker, caplog):
    sim.append("orders", 0, [b"poison"])
    with tap.on_request(schema.Send), trio.fail_after(40):
        await process_until(worker, raising(KeyError()), lambda: tap.requests(schema.Send))
    assert "ends while 1 dead letters wait" in caplog.text
    await until(lambda: sim.backlog("orders", "work") == 0)


class UnprintableError(Exception):
    def __repr__(self):
        raise ValueError


class BadDelay(RetryLater):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    "error",
    [
        UnprintableError(),
        BadDelay(),
        StopIteration(),
        StopAsyncIteration(),
        dagwatch.ClosedError("of another object"),
        dagwatch.EndOfStream("of another consumer"),
        ExceptionGroup("", [RetryLater(1), OSError()]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_any_other_exception_is_a_failed_attempt(sim, worker, error):
    sim.append("orders", 0, [b"poison"])
    await process_until(worker, raising(error), lambda: sim.messages("dead"), attempts=2)
    assert (worker.statistics().handler_failures, sim.backlog("orders", "work")) == (2, 0)


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), GeneratorExit()])
async def test_an_exit_comes_out_as_itself_and_keeps_its_message(sim, worker, error):
    sim.append("orders", 0, [b"kept"])
    with pytest.raises(type(error)):
        await worker.process(raising(error), concurrency=2)
    assert (values(await take(worker, 1)), sim.messages("dead")) == ([b"kept"], [])


async def test_a_handler_that_returns_a_generator_is_refused_and_keeps_its_message(sim, worker):
    def steps(message):
        yield

    sim.append("orders", 0, [b"kept"])
    with pytest.raises(TypeError, match="must not yield"):
        await worker.process(lambda message: steps(message))
    assert (values(await take(worker, 1)), sim.messages("dead")) == ([b"kept"], [])


async def test_a_handler_that_acks_and_then_raises_ends_nothing(sim, stream):
    def handle(message):
        stream.ack(message)
        raise KeyError

    sim.append("orders", 0, [b"1", b"2"], keys=["k", "k"])
    await process_until(stream, handle, lambda: sim.backlog("orders", "work") == 0)
    assert stream.statistics().handler_failures == 2


async def test_a_handler_that_changes_the_key_cannot_break_its_order(sim, stream):
    def handle(message):
        calls.append(message.value)
        message.key = "other"
        if len(calls) == 1:
            raise RetryLater(1)

    calls = []
    sim.append("orders", 0, [b"1", b"2"], keys=["k", "k"])
    await process_until(stream, handle, lambda: len(calls) == 3, concurrency=2)
    assert calls == [b"1", b"1", b"2"]


async def test_each_handler_has_a_context_of_its_own(sim, worker):
    async def handle(message):
        seen.append(request.get())
        request.set(message.value)
        if message.value != b"3":
            await trio.sleep(1)
        seen.append(request.get())

    seen, request = [], contextvars.ContextVar("request")
    request.set("outer")
    sim.append("orders", 0, [b"1", b"2", b"3"])
    await process_until(worker, handle, lambda: len(seen) == 6)
    assert seen == ["outer", b"1", "outer", b"2", "outer", b"3"]


async def test_what_a_reconnect_withdraws_from_behind_a_hung_key_takes_no_room(sim, tap, client):
    async def handle(message):
        if message.key == "hot":
            await trio.sleep_forever()
        handled.append(message.value)

    handled = []
    sim.append("orders", 0, [b""] * 6000, keys=["hot"] * 6000)
    async with client.open_stream_consumer("orders", "work") as consumer:
        async with processing(consumer, handle, concurrency=2):
            await trio.sleep(5)
            tap.cut()
            await trio.sleep(5)
            sim.append("orders", 0, [b"free"], keys=["other"])
            await until(lambda: handled)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"attempts": 0}, ValueError, "attempts must be at least 1"),
        ({"attempts": math.inf}, TypeError, "attempts must be an int"),
        ({"backoff": 5}, TypeError, "backoff must be a Backoff"),
        ({"handler_timeout": 0}, ValueError, "handler_timeout must be a positive"),
        ({"handler_timeout": "30"}, TypeError, "handler_timeout must be a number"),
    ],
)
async def test_a_wrong_option_is_refused_at_the_call(consumer, options, error, text):
    with pytest.raises(error, match=text):
        await consumer.process(print, **options)


@pytest.mark.parametrize("delay", [-1, math.nan, math.inf, None, "10"])
def test_a_wrong_delay_is_refused_where_it_is_raised(delay):
    with pytest.raises((TypeError, ValueError), match="delay must be"):
        RetryLater(delay)


async def test_the_event_of_a_dead_letter_quotes_no_decrypted_value(client, events):
    def reject(message):
        raise Reject(f"no card {message.value}")

    keys = key_pair("p256")
    async with client.open_producer("orders", encrypt={"ops": keys.public}) as producer:
        await producer.send(b"hunter2")
    dead = dagwatch.DeadLetter("dead", encrypt={"ops": keys.public})
    options = {"decrypt": {"ops": keys.private}, "dead_letter": dead}
    async with client.open_queue_consumer("orders", "work", **options) as consumer:
        await process_until(consumer, reject, lambda: events.of(dagwatch.DeadLettered))
    [event] = events.of(dagwatch.DeadLettered)
    assert "Reject" in repr(event)
    assert "hunter2" not in repr(event)
