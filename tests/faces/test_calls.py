"""What holds for both faces."""

import threading
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest

import dagwatch
from tests.support.busy import always_busy
from tests.support.faces import eventually, force_close
from tests.support.waiting import PATIENCE, lower_request_timeout, values

NUMBERS = [b"%d" % number for number in range(1000)]


def test_every_field_of_a_message_arrives(client):
    then, later = datetime(2026, 1, 1, tzinfo=UTC), datetime.now(UTC) + timedelta(hours=1)
    fields = {"key": "k", "properties": {"a": "b"}, "event_time": then}
    with client.open_producer("orders") as producer:
        producer.send(b"delayed", deliver_at=later)
        producer.enqueue(b"delayed", deliver_at=later).wait()
        ids = [producer.send(b"1", **fields), producer.enqueue(b"1", **fields).wait()]
    with client.open_queue_consumer("orders", "work") as consumer:
        messages = [consumer.receive(), consumer.receive()]
        assert consumer.receive_nowait() is None
    assert [message.id for message in messages] == ids
    for message in messages:
        assert {name: getattr(message, name) for name in fields} == fields


def test_each_of_many_receipts_has_the_id_of_its_own_message(client):
    with always_busy(), client.open_producer("orders") as producer:
        receipts = [producer.enqueue(value, key=value.decode()) for value in NUMBERS]
    with client.open_queue_consumer("orders", "work") as consumer:
        seen = {message.id: message.value for message in islice(consumer, len(NUMBERS))}
    assert [seen[receipt.wait()] for receipt in receipts] == NUMBERS


def test_leaving_the_client_flushes_sends_and_acks_and_closes_its_objects(face, sim):
    sim.append("orders", 0, NUMBERS)
    with face.open_client(sim.pulsar_url) as client:
        with (
            client.open_producer("out", create=True, linger=20) as producer,
            client.open_stream_consumer("orders", "work") as consumer,
        ):
            for message in islice(consumer, 600):
                receipt = producer.enqueue(message.value)
                consumer.ack(message)
            client.close()
            assert (len(sim.messages("out")), sim.backlog("orders", "work")) == (600, 400)
            assert receipt.wait() is not None
            assert producer.statistics().sent == 600
            assert list(consumer) == []
            for call in (
                lambda: producer.enqueue(b""),
                lambda: producer.enqueue_many([b""]),
                lambda: consumer.ack(message),
                lambda: client.open_watch("orders"),
                producer.flush,
                consumer.receive,
                consumer.receive_nowait,
                consumer.receive_batch,
                consumer.commit,
            ):
                with pytest.raises(dagwatch.ClosedError):
                    call()


def test_a_failed_open_raises_the_cores_error(face, sim, client):
    with pytest.raises(dagwatch.TopicNotFoundError):
        client.open_producer("missing")
    with pytest.raises(ValueError, match="linger"):
        client.open_producer("orders", linger=-1)
    with sim.outage(), pytest.raises(dagwatch.ConnectError):
        face.open_client(sim.pulsar_url, on_event=print)
    with pytest.raises(ValueError, match="nope"):
        face.open_client("nope://a")


def test_an_open_that_times_out_leaves_nothing_behind(face, sim):
    with face.open_client(sim.pulsar_url, fail_fast=False) as client:
        with sim.outage(), pytest.raises(TimeoutError):
            client.open_watch("orders", timeout=0.05)
        assert client._core._objects == {}


def test_leaving_raises_what_is_unconfirmed_unless_the_body_raised(face, sim):
    def leave_with_a_send(error):
        with face.open_client(sim.pulsar_url, close_timeout=0.05, fail_fast=False) as client:
            with client.open_producer("orders") as producer:
                producer.enqueue(b"lost", key="k")
                if error:
                    raise error

    with sim.outage():
        with pytest.raises(dagwatch.SendError) as raised:
            leave_with_a_send(None)
        assert (raised.value.value, raised.value.maybe_stored) == (b"lost", False)
        with pytest.raises(KeyError):
            leave_with_a_send(KeyError())


def test_closing_a_client_raises_for_an_object_that_was_left_open(face, sim):
    with sim.outage():
        with face.open_client(sim.pulsar_url, close_timeout=0.05, fail_fast=False) as client:
            with client.open_producer("orders") as producer:
                producer.enqueue(b"lost")
                with pytest.raises(dagwatch.SendError):
                    client.close()


def test_a_full_buffer_holds_callers_back_and_one_that_times_out_has_queued_nothing(client, sim):
    with client.open_producer("orders", max_buffer_bytes=16384) as producer:
        queued = []

        def fill(until, timeout):
            while producer.statistics().pending_bytes <= until:
                producer.enqueue(value := NUMBERS[len(queued)], key="k", timeout=timeout)
                queued.append(value)

        with sim.outage():
            fill(until=8192, timeout=None)  # a pause of the client's thread could use up a timeout
            with pytest.raises(TimeoutError):
                fill(until=16384, timeout=0.05)
            with pytest.raises(TimeoutError):
                producer.enqueue_many([b"x" * 8000], timeout=0.05)
            assert 8192 < producer.statistics().pending_bytes <= 16384
        producer.enqueue_many(NUMBERS, keys=["k"] * 1000)  # more than the buffer holds
        producer.flush()
    assert values(sim.messages("orders")) == queued + NUMBERS


def test_a_send_that_finds_no_room_fails_after_send_timeout(client, sim):
    with client.open_producer("orders", max_buffer_bytes=4096, send_timeout=0.05) as producer:
        with sim.outage():
            producer.enqueue(b"x" * 2000)  # this one is sure to get in, for `flush` to report
            with pytest.raises(dagwatch.SendError) as raised:
                producer.enqueue_many([b"x" * 2000] * 49)
            assert not raised.value.maybe_stored
            with pytest.raises(dagwatch.SendError):
                producer.flush()
        assert producer.statistics().failed == 50


def test_a_receipt_raises_its_failure_and_flush_does_not_repeat_it(client, sim):
    with client.open_producer("orders", send_timeout=0.05) as producer, sim.outage():
        receipt = producer.enqueue(b"lost", key="k")
        with pytest.raises(dagwatch.SendError) as raised:
            receipt.wait()
        assert raised.value.key == "k"
        producer.flush()


@pytest.mark.parametrize("call", ["receive", "receive_batch"])
def test_a_receive_that_times_out_as_a_message_comes_loses_none(client, sim, call):
    received, timeouts = [], 0
    with client.open_stream_consumer("orders", "work") as consumer:
        for number, value in enumerate(NUMBERS[:500]):
            # A quick simulator can win every race, so some messages come only after a timeout.
            if not (is_late := number % 10 == 0):
                sim.append("orders", 0, [value])
            limit = number % 5 * 0.0001
            while len(received) <= number:
                try:
                    result = getattr(consumer, call)(timeout=limit)
                    received += result if call == "receive_batch" else [result]
                except TimeoutError:
                    timeouts, limit = timeouts + 1, 2 * limit + 0.0001
                    if is_late:
                        is_late = False
                        sim.append("orders", 0, [value])
        with pytest.raises(TimeoutError):
            getattr(consumer, call)(timeout=0.01)
    assert values(received) == NUMBERS[:500]
    assert timeouts


def test_a_batch_waits_for_more_and_is_empty_at_the_end(client, sim):
    sim.append("orders", 0, NUMBERS[:3])
    with client.open_checkpoint_consumer("orders") as consumer:
        adding = threading.Timer(0.02, sim.append, ["orders", 0, NUMBERS[3:9]])
        adding.start()
        assert values(consumer.receive_batch(5, max_wait=60)) == NUMBERS[:5]
        adding.join()
        consumer.stop()
        assert consumer.receive_batch() == []
        with pytest.raises(dagwatch.EndOfStream):
            consumer.receive()


def test_a_checkpoint_covers_exactly_what_was_returned(client, sim):
    sim.append("orders", 0, NUMBERS)
    with client.open_checkpoint_consumer("orders") as consumer:
        assert values(islice(consumer, 7)) == NUMBERS[:7]
        checkpoint = consumer.checkpoint()
        assert consumer.statistics().received == 7
    assert consumer.checkpoint() == checkpoint
    with client.open_checkpoint_consumer("orders", start=checkpoint, stop_at_end=True) as consumer:
        assert values(consumer) == NUMBERS[7:]


def test_an_error_comes_in_its_place_among_the_messages(client, sim):
    sim.append("orders", 0, [b"before"])
    sim.append("orders", 0, [b"bad"])
    sim.corrupt("orders", 0)
    with client.open_checkpoint_consumer("orders", on_corrupt="raise") as consumer:
        assert consumer.receive().value == b"before"
        with pytest.raises(dagwatch.CorruptError):
            consumer.receive()


def test_a_paused_consumer_hands_out_nothing_of_what_it_has_ready(client, sim):
    sim.append("orders", 0, NUMBERS[:2])
    with client.open_queue_consumer("orders", "work") as consumer:
        consumer.receive()
        consumer.pause()
        assert consumer.receive_nowait() is None
        with pytest.raises(TimeoutError):
            consumer.receive_batch(1, timeout=0.01)
        consumer.resume()
        assert consumer.receive_nowait().value == b"1"


def test_a_nacked_message_comes_again_and_a_commit_waits_for_the_ack(client, sim):
    sim.append("orders", 0, [b"again"])
    with client.open_queue_consumer("orders", "work") as consumer:
        consumer.nack(consumer.receive(), delay=0)
        message = consumer.receive()
        assert message.redelivery_count == 1
        with pytest.raises(TypeError):
            consumer.ack(b"not a message")
        consumer.ack_all([message])
        consumer.commit()
        assert sim.backlog("orders", "work") == 0


@pytest.mark.parametrize("concurrency", [1, 4])
def test_process_retries_buries_and_keeps_order_off_the_io_thread(client, sim, concurrency):
    keys = [f"k{number % 5}" for number in range(100)]
    sim.append("orders", 0, NUMBERS[:100], keys=keys)
    handled, threads, failed = [], set(), set()

    def handle(message):
        threads.add(threading.current_thread().name)
        if message.value == b"13" or (message.value == b"7" and not failed):
            failed.add(message.value)
            raise KeyError
        handled.append((message.key, int(message.value)))
        if len(handled) == 99:
            consumer.stop()

    dead = dagwatch.DeadLetter("dead")
    with client.open_stream_consumer("orders", "work", dead_letter=dead) as consumer:
        consumer.process(handle, concurrency=concurrency, attempts=2)
    assert sorted(handled, key=lambda pair: pair[0]) == sorted(handled)
    assert (values(sim.messages("dead")), sim.backlog("orders", "work")) == ([b"13"], 0)
    assert "dagwatch-io" not in threads


def test_a_streams_handler_error_comes_out_as_itself_with_its_message_unacked(client, sim):
    sim.append("orders", 0, NUMBERS[:3], keys=["k"] * 3)
    with client.open_stream_consumer("orders", "work") as consumer:
        with pytest.raises(ZeroDivisionError):
            consumer.process(lambda message: 1 / (int(message.value) - 1))
        assert consumer.receive().value == b"1"
    assert sim.backlog("orders", "work") == 2


@pytest.mark.parametrize("closed", ["consumer", "client"])
@pytest.mark.parametrize("call", ["process", "iterate"])
def test_a_close_from_elsewhere_ends_a_waiting_call_quietly(client, sim, closed, call):
    sim.append("orders", 0, [b"only"])
    handled = []
    with client.open_queue_consumer("orders", "work") as consumer:

        def close_when_idle():
            eventually(lambda: sim.backlog("orders", "work") == 0)
            (consumer if closed == "consumer" else client).close()

        (closing := threading.Thread(target=close_when_idle)).start()
        if call == "process":
            consumer.process(handled.append)
        else:
            for message in consumer:
                handled.append(message)
                consumer.ack(message)
        closing.join()
    assert values(handled) == [b"only"]


def test_a_fatal_error_is_raised_by_calls_or_else_by_leaving(face, sim):
    with face.open_client(sim.pulsar_url) as client:
        with client.open_producer("orders") as producer:
            consumer = client.open_queue_consumer("orders", "work")
            lower_request_timeout(producer._core, 0.3)
            sim.delete("orders")
            eventually(lambda: producer.statistics().error and consumer.statistics().error)
            with pytest.raises(dagwatch.TopicNotFoundError):
                producer.enqueue(b"")
            with pytest.raises(dagwatch.TopicNotFoundError), consumer:
                pass


def test_watches_follow_changes_and_end_with_their_client(client, sim):
    with (
        client.open_watch("orders") as watch,
        client.open_namespace_watch("public/default") as topics,
    ):
        layouts, names = iter(watch), iter(topics)
        assert (next(layouts).epoch, len(next(names))) == (0, 1)
        sim.split("orders", 0)
        sim.create("more")
        assert (next(layouts).epoch, len(next(names))) == (1, 2)
        client.close()
        assert (list(layouts), list(names)) == ([], [])
        assert (watch.layout.epoch, len(topics.names)) == (1, 2)


def test_events_come_in_order_off_the_io_thread_and_their_handler_may_call_back(face, sim, caplog):
    seen = []

    def on_event(event):
        seen.append((type(event), threading.current_thread().name, watch.statistics().error))
        raise KeyError

    with face.open_client(sim.pulsar_url, on_event=on_event) as client:
        with client.open_watch("orders") as watch:
            force_close(watch)
            eventually(lambda: len(seen) == 3)
    kinds = [dagwatch.Disconnected, dagwatch.Reconnecting, dagwatch.Reconnected]
    thread = "dagwatch-events" if face is dagwatch.blocking else "the-loop"
    assert seen == [(kind, thread, None) for kind in kinds]
    assert caplog.text.count("on_event raised") == 3


def test_an_open_that_waits_for_access_ends_only_at_its_own_timeout(face, client, sim):
    with face.open_client(sim.pulsar_url) as waiter:
        for name in ("connect_timeout", "request_timeout"):
            object.__setattr__(waiter._core._pool.settings, name, 0.2)
        with client.open_producer("orders", access="exclusive"), pytest.raises(TimeoutError):
            waiter.open_producer("orders", access="wait", timeout=0.6)
        # The wait that was given up has not taken the topic.
        with client.open_producer("orders", access="wait", timeout=PATIENCE) as producer:
            assert producer.send(b"mine")
