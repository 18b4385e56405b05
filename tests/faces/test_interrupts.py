"""Ctrl-C, or a signal handler, at every line of the blocking calls other than a producer's."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import dagwatch
from dagwatch import blocking
from dagwatch._session.lifecycle import for_a_face
from tests.support.faces import eventually, our_threads
from tests.support.interrupts import at_every_line
from tests.support.waiting import PATIENCE, values


@pytest.fixture
def face():
    return blocking


@pytest.fixture
def append(sim):
    """Stores the next numbers as one batch, and returns the last of them."""
    numbers = itertools.count()

    def append(count=1):
        batch = [b"%d" % next(numbers) for _ in range(count)]
        sim.append("orders", 0, batch)
        return batch[-1]

    return append


@pytest.fixture
def elsewhere():
    """Calls a function on another thread, which a lock that an interrupt left held would stop."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result(PATIENCE)


def receive_through(consumer, last):
    messages = [consumer.receive(timeout=PATIENCE)]
    while messages[-1].value != last:
        messages.append(consumer.receive(timeout=PATIENCE))
    return messages


RECEIVES = {
    "receive": lambda consumer: consumer.receive(timeout=PATIENCE),
    "receive_nowait": lambda consumer: consumer.receive_nowait(),
    "receive_batch": lambda consumer: consumer.receive_batch(1),
    "next": next,
}


@pytest.mark.parametrize("name", RECEIVES)
def test_an_interrupted_receive_costs_at_most_the_message_that_it_was_returning(
    client, append, elsewhere, name
):
    consumer = client.open_checkpoint_consumer("orders")
    for interrupt in at_every_line():
        last = int(append(2))
        eventually(lambda: consumer.statistics().buffered_bytes)
        with interrupt.armed():
            RECEIVES[name](consumer)
        rest = elsewhere(lambda last=last: receive_through(consumer, b"%d" % last))
        assert list(map(int, values(rest))) in ([last - 1, last], [last]), interrupt.where


@pytest.mark.parametrize("name", ["receive", "receive_batch"])
def test_a_receive_that_is_interrupted_as_it_times_out_takes_nothing(client, append, name):
    consumer = client.open_stream_consumer("orders", "work")
    for interrupt in at_every_line():
        with interrupt.armed(), suppress(TimeoutError):
            getattr(consumer, name)(timeout=0)
        sent = append()
        assert consumer.receive(timeout=PATIENCE).value == sent, interrupt.where


@pytest.mark.parametrize(
    "acknowledge",
    [
        lambda consumer, message: consumer.ack(message),
        lambda consumer, message: consumer.ack_all([message]),
        lambda consumer, message: consumer.ack_all(iter([message])),
        lambda consumer, message: (consumer.ack(message), consumer.commit()),
    ],
    ids=["ack", "ack_all", "ack_all of an iterator", "commit"],
)
def test_acks_reach_the_broker_by_themselves_after_an_interrupted_one(
    client, sim, elsewhere, acknowledge
):
    sim.append("orders", 0, [b""] * 500)
    sim.split("orders", 0)  # the acks of a sealed segment are sent at once
    consumer = client.open_queue_consumer("orders", "work")
    for count, interrupt in enumerate(at_every_line(), 1):
        message = consumer.receive(timeout=PATIENCE)
        with interrupt.armed():
            acknowledge(consumer, message)
        elsewhere(lambda message=message: consumer.ack(message))
        eventually(lambda count=count: sim.backlog("orders", "work") == 500 - count)


def test_a_commit_covers_an_ack_that_was_interrupted_before_it_could_wake_anyone(client, sim):
    sim.append("orders", 0, [b""] * 100)
    consumer = client.open_queue_consumer("orders", "work")
    for interrupt in at_every_line():
        message = consumer.receive(timeout=PATIENCE)
        with interrupt.armed():
            consumer.ack(message)
        consumer.commit(timeout=PATIENCE)
        assert not consumer._core._queued_acks, interrupt.where


def test_an_interrupted_nack_may_be_repeated(client, append):
    append()
    consumer = client.open_queue_consumer("orders", "work")
    message = consumer.receive(timeout=PATIENCE)
    for interrupt in at_every_line():
        with interrupt.armed():
            consumer.nack(message, delay=0.01)
        consumer.nack(message, delay=0.01)
        again = consumer.receive(timeout=PATIENCE)
        assert again.id == message.id, interrupt.where
        message = again


@pytest.mark.parametrize("name", ["pause", "resume", "statistics", "checkpoint"])
def test_a_consumer_goes_on_after_any_other_interrupted_call(client, append, name):
    consumer = client.open_checkpoint_consumer("orders")
    for interrupt in at_every_line():
        with interrupt.armed():
            getattr(consumer, name)()
        consumer.resume()
        sent = append()
        assert consumer.receive(timeout=PATIENCE).value == sent, interrupt.where


@pytest.mark.parametrize("concurrency", [1, 2])
def test_process_may_run_again_after_an_interrupt_and_forgets_no_message(
    client, sim, append, concurrency
):
    consumer = client.open_stream_consumer("orders", "work")
    threads, handled = our_threads(), set()

    def fail_on_the_last(message):
        handled.add(message.value)
        if message.value == last:
            raise KeyError

    for interrupt in at_every_line():
        last = append(2)
        with interrupt.armed(), suppress(KeyError):
            consumer.process(fail_on_the_last, concurrency=concurrency)
        assert our_threads() == threads, interrupt.where
        with pytest.raises(KeyError):
            consumer.process(fail_on_the_last, timeout=PATIENCE)
        assert len(handled) == int(last) + 1, interrupt.where
    consumer.ack_all(receive_through(consumer, last))
    consumer.commit()
    assert sim.backlog("orders", "work") == 0


def test_a_watch_and_an_admin_go_on_after_an_interrupt(client, sim):
    watch = client.open_watch("orders")
    with blocking.open_admin(sim.admin_url) as admin:
        for interrupt in at_every_line():
            with interrupt.armed():
                next(iter(watch))
                admin.layout("orders")
            assert next(iter(watch)) == admin.layout("orders", timeout=PATIENCE), interrupt.where


def test_an_interrupted_open_leaves_nothing_open(client):
    for interrupt in at_every_line():
        consumer = None
        with interrupt.armed():
            consumer = client.open_stream_consumer("orders", "work")
        assert len(client._core._objects) == (consumer is not None), interrupt.where


def test_an_interrupted_open_of_a_client_leaves_no_thread(sim):
    threads = our_threads()
    for interrupt in at_every_line():
        with interrupt.armed():
            client = blocking.open_client(sim.pulsar_url, on_event=id)
        if interrupt.where is None:
            client.close()
        eventually(lambda: our_threads() == threads)
        assert not for_a_face.get(), interrupt.where


@pytest.mark.parametrize("closes_the_client", [False, True])
def test_an_interrupted_close_may_be_repeated_and_loses_no_ack(sim, append, closes_the_client):
    for interrupt in at_every_line():
        append()
        with blocking.open_client(sim.pulsar_url, on_event=id) as client:
            consumer = client.open_queue_consumer("orders", "work")
            consumer.ack(consumer.receive(timeout=PATIENCE))
            target = client if closes_the_client else consumer
            with interrupt.armed():
                target.close()
            target.close(timeout=PATIENCE)
        assert sim.backlog("orders", "work") == 0, interrupt.where


def test_a_signal_handler_may_commit_at_any_line_of_a_consumers_loop(client, sim, append):
    consumer = client.open_queue_consumer("orders", "work")
    for interrupt in at_every_line(lambda: consumer.commit(timeout=PATIENCE)):
        append()
        with interrupt.armed():
            consumer.ack(consumer.receive(timeout=PATIENCE))
            consumer.commit(timeout=PATIENCE)
        assert sim.backlog("orders", "work") == 0, interrupt.where


@pytest.mark.parametrize("call", ["stop", "close"])
def test_a_signal_handler_may_end_a_consumer_at_any_line_of_process(client, sim, append, call):
    def end():
        getattr(consumer, call)()

    for interrupt in at_every_line(end):
        append()
        with client.open_queue_consumer("orders", "work") as consumer:
            with interrupt.armed(), suppress(dagwatch.ClosedError):
                consumer.process(lambda _: consumer.stop(), timeout=PATIENCE)
            assert consumer.statistics().error is None, interrupt.where


def test_a_signal_handler_may_close_the_client_at_any_line_of_a_call(sim):
    for interrupt in at_every_line(lambda: client.close(timeout=PATIENCE)):
        with blocking.open_client(sim.pulsar_url) as client:
            consumer = client.open_checkpoint_consumer("orders")
            with interrupt.armed():
                consumer.stop()
                client.statistics()
            assert client.statistics().connected == (interrupt.where is None), interrupt.where
