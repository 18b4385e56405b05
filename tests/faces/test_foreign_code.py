"""The I/O thread runs none of the application's code, and no caller's timeout depends on it."""

import asyncio
import gc
import logging
import threading
import weakref
from contextlib import contextmanager, suppress

import pytest
import trio

import dagwatch
from dagwatch import aio, blocking
from dagwatch._threads import callbacks
from tests.support.faces import eventually, force_close, on_asyncio, our_threads
from tests.support.waiting import PATIENCE, values


@contextmanager
def handling(emit, level=logging.DEBUG):
    """A handler on the root logger, which like any other holds its lock while it emits."""
    root, handler = logging.getLogger(), logging.Handler()
    handler.emit, earlier = emit, root.level
    root.setLevel(level)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(earlier)


def test_a_logging_handler_may_send_while_the_connection_is_cut(sim):
    with blocking.open_client(sim.pulsar_url) as client:
        producer = client.open_producer("orders")

        def forward(record):
            if record.name == "app":
                sim.cut()  # so that the I/O thread logs while this thread holds the handler's lock
            if record.name in ("app", "dagwatch"):
                producer.send(record.getMessage().encode(), timeout=PATIENCE)

        with handling(forward, logging.WARNING):
            logging.getLogger("app").warning("hello")
            eventually(lambda: b"disconnected" in b"".join(values(sim.messages("orders"))))
    assert b"hello" in values(sim.messages("orders"))


@pytest.mark.parametrize("wire", ["pulsar_url", "url"])
def test_no_record_is_handled_on_the_io_thread_and_each_names_its_source(face, sim, wire):
    seen = []
    with handling(lambda record: seen.append((threading.current_thread().name, record))):
        with face.open_client(getattr(sim, wire)) as client, client.open_watch("orders") as watch:
            force_close(watch)
    assert "dagwatch-io" not in {thread for thread, _ in seen}
    loss = next(record for _, record in seen if "forced closed" in record.getMessage())
    assert (loss.name, loss.levelname) == ("dagwatch", "WARNING")
    assert "_session" in loss.pathname


def test_a_logging_handler_may_open_a_client_while_logging_is_being_configured(sim):
    logging.getLogger("dagwatch").setLevel(logging.NOTSET)  # which empties its cache of levels
    with logging._lock:  # as `dictConfig` holds it
        client = blocking.open_client(sim.pulsar_url, timeout=PATIENCE)
        client.open_producer("orders", timeout=PATIENCE).send(b"configured")
    client.close()
    assert values(sim.messages("orders")) == [b"configured"]


def test_a_stuck_logging_handler_costs_records_but_no_memory_and_that_is_said(sim, monkeypatch):
    monkeypatch.setattr(callbacks, "_MAX_LOG_RECORDS", 2)
    release, texts = threading.Event(), []

    def stick(record):
        if record.name == "dagwatch":
            release.wait(PATIENCE)
            texts.append(record.getMessage())

    with blocking.open_client(sim.pulsar_url) as client:
        watch = client.open_watch("orders")
        dagwatch_log = logging.getLogger("dagwatch")
        dagwatch_log.addFilter(stick)
        try:
            for count in range(1, 6):
                force_close(watch)
                eventually(lambda count=count: watch.statistics().reconnects == count)
            release.set()
            eventually(lambda: any("records were dropped" in text for text in texts))
        finally:
            dagwatch_log.removeFilter(stick)
    assert sum("forced closed" in text for text in texts) < 5


def test_every_timeout_holds_while_the_io_thread_does_not_answer(sim, monkeypatch):
    for name in ("_waiting.GRACE_SECONDS", "_process.GRACE_SECONDS", "_waiting.ABORT_SECONDS"):
        monkeypatch.setattr(f"dagwatch.blocking.{name}", 0.01)
    release = threading.Event()
    with blocking.open_client(sim.pulsar_url) as client:
        producer = client.open_producer("orders")
        small = client.open_producer("orders", max_buffer_bytes=4096)
        consumer = client.open_queue_consumer("orders", "work")
        client._portal.call_soon(release.wait, PATIENCE)
        try:
            with pytest.raises(dagwatch.SendError, match="may yet be stored"):
                producer.send(b"late", timeout=0.01)
            small.enqueue(bytes(2000))
            for call in (
                lambda: small.enqueue(bytes(2000), timeout=0.01),
                lambda: small.enqueue_many([bytes(2000)], timeout=0.01),
                lambda: producer.enqueue(b"").wait(timeout=0.01),
                lambda: producer.flush(timeout=0.01),
                lambda: consumer.receive(timeout=0.01),
                lambda: consumer.receive_batch(timeout=0.01),
                lambda: consumer.commit(timeout=0.01),
                lambda: consumer.process(id, timeout=0.01),
                lambda: client.open_watch("orders", timeout=0.01),
                lambda: consumer.close(timeout=0.01),
            ):
                with pytest.raises(TimeoutError):
                    call()
        finally:
            release.set()
        producer.flush(timeout=PATIENCE)
    assert b"late" in values(sim.messages("orders"))


def test_a_slow_on_event_misses_events_which_are_counted_and_kept_nowhere(face, sim, monkeypatch):
    monkeypatch.setattr(callbacks, "_MAX_EVENT_BYTES", callbacks._RESERVED_EVENT_BYTES + 100_000)
    release, seen = threading.Event(), []

    def slow(event):
        if isinstance(event, dagwatch.SendFailed):
            release.wait(PATIENCE)
        seen.append(type(event))

    def statistics():  # not through the face, whose loop `slow` may be blocking
        return producer._portal.call(producer._core.statistics)

    def events_in_memory():
        return sum(type(each) is dagwatch.SendFailed for each in gc.get_objects())

    before = events_in_memory()
    with face.open_client(sim.pulsar_url, on_event=slow) as client:
        with client.open_producer("orders", send_timeout=0.05) as producer:
            with sim.outage():
                producer.enqueue_many([bytes(1000)] * 1000)
                eventually(lambda: statistics().failed == 1000)
            eventually(lambda: statistics().reconnects)
            kept = events_in_memory() - before
            release.set()
            assert kept <= 52  # each counts as 2 KB
            with pytest.raises(dagwatch.SendError):
                producer.flush()
            dropped = producer.statistics().dropped_events
            assert client.statistics().dropped_events == dropped
        assert client.statistics().dropped_events == dropped
    assert (seen.count(dagwatch.SendFailed), seen[-1]) == (1000 - dropped, dagwatch.Reconnected)


def test_a_full_queue_of_events_still_takes_those_that_tell_of_a_loss(sim, monkeypatch):
    monkeypatch.setattr(callbacks, "_MAX_EVENT_BYTES", 0)
    seen = []
    sim.append("orders", 0, [b"bad"])
    sim.corrupt("orders", 0, 0)
    with blocking.open_client(sim.pulsar_url, on_event=seen.append) as client:
        consumer = client.open_stream_consumer("orders", "work", on_corrupt="raise")
        with pytest.raises(dagwatch.CorruptError):
            consumer.receive(timeout=PATIENCE)
        assert consumer.statistics().dropped_events == 1  # Assigned
    assert list(map(type, seen)) == [dagwatch.Corrupt]


@pytest.mark.parametrize("wrap", [lambda fetch: fetch, lambda fetch: lambda: fetch()])
def test_even_an_async_token_function_of_blocking_code_runs_elsewhere(sim, wrap):
    threads = []

    async def fetch():
        await trio.lowlevel.checkpoint()
        threads.append(threading.current_thread().name)
        return "secret"

    blocking.open_client(sim.pulsar_url, token=wrap(fetch)).close()
    with blocking.open_admin(sim.admin_url, token=wrap(fetch)) as admin:
        admin.layout("orders")
    assert len(threads) == 2
    assert "dagwatch-io" not in threads


@contextmanager
def stuck_logging():
    """Yields the records, which are handled only when the block ends."""
    release, records = threading.Event(), []

    def stick(record):
        if threading.current_thread().name == "dagwatch-log":
            release.wait(PATIENCE)
            records.append(record)

    logging.getLogger("dagwatch").addFilter(stick)
    try:
        yield records
    finally:
        release.set()
        eventually(lambda: not our_threads())
        logging.getLogger("dagwatch").removeFilter(stick)


def test_records_that_wait_keep_few_messages_and_tracebacks_alive(sim, monkeypatch):
    monkeypatch.setattr(callbacks, "_MAX_WHOLE_LOG_RECORDS", 3)
    monkeypatch.setattr("dagwatch._threads.handle.LAST_RECORDS_SECONDS", 0)
    errors = []

    class LargeError(Exception):
        pass

    def fail(message):
        errors.append(weakref.ref(error := LargeError()))
        if len(errors) == 50:
            consumer.stop()
        raise error

    sim.append("orders", 0, [b""] * 50)
    with stuck_logging() as records:
        with blocking.open_client(sim.pulsar_url, admin_url=sim.admin_url) as client:
            consumer = client.open_queue_consumer("orders", "work")
            consumer.process(fail)
        gc.collect()
        assert sum(error() is not None for error in errors) == 3
    assert records[-1].getMessage().endswith("failed, so it is nacked (LargeError)")
    assert len(records) == 50


def test_closing_on_asyncio_does_not_block_the_loop_for_a_logging_handler(sim):
    handled = []

    async def main():
        async def note_once_closed():
            await asyncio.to_thread(client._portal.ended.wait)

        def use_the_loop(record):
            if record.name == "dagwatch":
                asyncio.run_coroutine_threadsafe(note_once_closed(), loop).result(PATIENCE)
                handled.append(record)

        loop = asyncio.get_running_loop()
        with handling(use_the_loop, logging.WARNING):
            async with aio.open_client(sim.pulsar_url) as client:
                async with client.open_watch("orders") as watch:
                    await force_close(watch)
            assert handled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dagwatch.aio._waiting.LAST_RECORDS_SECONDS", PATIENCE)
        asyncio.run(main())


@on_asyncio
async def test_what_on_event_raises_on_the_loop_is_logged_there(sim, caplog):
    async with aio.open_client(sim.pulsar_url, on_event=lambda _: 1 / 0) as client:
        async with client.open_watch("orders") as watch:
            await force_close(watch)
    threads = {each.threadName for each in caplog.records if "on_event raised" in each.message}
    assert threads == {threading.current_thread().name}


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_stuck_on_event_holds_up_neither_a_close_with_a_timeout_nor_ctrl_c(
    sim, monkeypatch, interrupted
):
    monkeypatch.setattr("dagwatch._threads.handle._ABORT_SECONDS", 0)
    release, returned = threading.Event(), []

    def stick(event):
        returned.append(release.wait(PATIENCE))

    client = blocking.open_client(sim.pulsar_url, on_event=stick, close_timeout=2 * PATIENCE)
    force_close(client.open_watch("orders"))
    if interrupted:
        client.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
    else:
        with suppress(TimeoutError):
            client.close(timeout=0.2)
    assert not returned
    release.set()
    eventually(lambda: not our_threads())


def test_a_finalizer_on_the_io_thread_may_close_a_producer(sim):
    with blocking.open_client(sim.pulsar_url) as client:
        producer = client.open_producer("orders", linger=20)
        producer.enqueue(b"kept")
        client._portal.call_soon(lambda: producer.close(timeout=PATIENCE))
        eventually(lambda: values(sim.messages("orders")) == [b"kept"])
        assert client.open_producer("orders", timeout=PATIENCE).send(b"after")
