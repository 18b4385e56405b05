"""Ctrl-C, fork and exit, each in a process of its own."""

import signal
import sys
import textwrap

import pytest

from tests.support.faces import eventually
from tests.support.processes import running
from tests.support.waiting import PATIENCE, values

PRELUDE = """
import asyncio, os, sys, threading, time, warnings
import dagwatch
from dagwatch import aio, blocking
warnings.filterwarnings("ignore", ".*multi-threaded.*")
url = sys.argv[1].replace("127.0.0.1", "localhost")  # which trio resolves in a thread
"""


def program(sim, code):
    return running(sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), sim.pulsar_url)


def outcome(process):
    return (*process.communicate(timeout=PATIENCE), process.returncode)


def test_a_client_that_is_never_closed_flushes_at_exit_and_prints_nothing(sim):
    sim.append("orders", 0, [b"acked"])
    code = """
        client = blocking.open_client(url, on_event=id)
        consumer = client.open_queue_consumer("orders", "work")
        consumer.ack(consumer.receive())
        client.open_producer("out", create=True, linger=20).enqueue(b"kept")
        threading.Thread(target=list, args=[consumer], daemon=True).start()
    """
    with program(sim, code) as process:
        assert outcome(process) == ("", "", 0)
    assert (values(sim.messages("out")), sim.backlog("orders", "work")) == ([b"kept"], 0)


def test_an_asyncio_client_whose_loop_has_gone_flushes_too(sim):
    code = """
        async def main():
            global blocks
            client = await (outer := aio.open_client(url)).__aenter__()
            producer = await (inner := client.open_producer("orders", linger=20)).__aenter__()
            blocks = outer, inner
            await producer.enqueue(b"kept")
        asyncio.run(main())
    """
    with program(sim, code) as process:
        assert outcome(process) == ("", "", 0)
    assert values(sim.messages("orders")) == [b"kept"]


def test_exit_in_an_outage_ends_after_close_timeout_and_logs_the_loss(sim):
    code = """
        import logging; logging.basicConfig(level=logging.ERROR)
        client = blocking.open_client(url, fail_fast=False, close_timeout=0.05)
        client.open_producer("orders").enqueue(b"lost")
    """
    with sim.outage(), program(sim, code) as process:
        _, errors, status = outcome(process)
    assert (status, "was not stored" in errors, "Traceback" in errors) == (0, True, False)


@pytest.mark.parametrize(
    ("handler", "handled"), [("time.sleep(0.04)", 40), ("threading.Event().wait()", 0)]
)
def test_a_loss_at_exit_is_told_however_far_behind_the_logging_handler_is(sim, handler, handled):
    code = f"""
        import logging
        from dagwatch._threads import callbacks
        callbacks.LAST_RECORDS_SECONDS = 1
        def slow(record):
            {handler}
            print(record.getMessage(), file=sys.stderr)
        logging.getLogger("dagwatch").addFilter(slow)
        client = blocking.open_client(url, fail_fast=False, close_timeout=0.05)
        client.open_producer("orders").enqueue(b"lost")
        for _ in range(40):
            client._portal.call(callbacks.log.warning, "earlier")
    """
    with sim.outage(), program(sim, code) as process:
        _, errors, status = outcome(process)
    assert (status, "while closing at exit: a message" in errors) == (0, True)
    assert errors.count("earlier") == handled


@pytest.mark.parametrize(
    "wait",
    [
        "consumer.receive()",
        "consumer.receive_batch()",
        "list(consumer)",
        "consumer.process(id, concurrency=2)",
        "list(client.open_watch('orders'))",
    ],
)
def test_ctrl_c_interrupts_a_wait_and_the_client_goes_on_as_in_a_notebook(sim, wait):
    code = f"""
        with blocking.open_client(url) as client:
            consumer = client.open_queue_consumer("orders", "work")
            try:
                print("waiting")
                {wait}
            except KeyboardInterrupt:
                client.open_producer("orders").send(b"after")
                print(consumer.receive().value)
    """
    with program(sim, code) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert outcome(process) == ("b'after'\n", "", 0)


BUSY = {
    "blocking": """
        with blocking.open_client(url) as client, client.open_producer("orders") as producer:
            try:
                for count in range(10**9):
                    producer.enqueue(b"%d" % count, key="k")
            finally:
                print(count)
    """,
    "aio": """
        async def main():
            async with aio.open_client(url) as client, client.open_producer("orders") as producer:
                try:
                    for count in range(10**9):
                        await producer.enqueue(b"%d" % count, key="k")
                finally:
                    print(count)
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("name", BUSY)
def test_ctrl_c_in_a_busy_producer_comes_out_as_itself_after_a_flush(sim, name):
    code = BUSY[name].replace('("orders")', '("orders", max_buffer_bytes=65536)')
    with program(sim, code) as process:
        eventually(lambda: sim.messages("orders"))
        process.send_signal(signal.SIGINT)
        count, errors, status = outcome(process)
    assert (errors.splitlines()[-1], status) == ("KeyboardInterrupt", -signal.SIGINT)
    stored = [int(value) for value in values(sim.messages("orders"))]
    assert stored in (list(range(int(count))), list(range(int(count) + 1)))


def test_after_a_fork_inherited_objects_refuse_a_new_client_works_and_the_parent_goes_on(sim):
    sim.append("orders", 0, [b"1", b"2"])
    code = """
        import gc
        client = blocking.open_client(url, on_event=print)
        producer, watch = client.open_producer("orders"), client.open_watch("orders")
        consumer = client.open_queue_consumer("orders", "work")
        message = consumer.receive()
        if (child := os.fork()) == 0:
            for call in (
                lambda: producer.enqueue(b"inherited"), producer.flush, producer.statistics,
                consumer.receive, consumer.receive_batch, lambda: consumer.ack(message),
                lambda: next(consumer), lambda: next(iter(watch)), lambda: client.open_watch("x"),
            ):
                try:
                    print("allowed", call())
                except dagwatch.ClosedError as error:
                    assert "forked" in str(error)
            client.close()
            del client, producer, consumer, watch, message
            gc.collect()
            blocking.open_client(url).open_producer("orders").enqueue(b"child")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        producer.send(b"parent")
        print([consumer.receive().value for _ in range(3)])
    """
    with program(sim, code) as process:
        assert outcome(process) == ("[b'2', b'child', b'parent']\n", "", 0)


def test_a_signal_handler_may_close_the_client_in_the_midst_of_an_enqueue(sim):
    code = """
        import signal
        client = blocking.open_client(url)
        producer = client.open_producer("orders", linger=20)
        signal.signal(signal.SIGTERM, lambda *_: (client.close(), os._exit(0)))
        producer._bridge._announce = lambda _: signal.raise_signal(signal.SIGTERM)
        producer.enqueue(b"kept")
        sys.exit("the handler has not run")
    """
    with program(sim, code) as process:
        assert outcome(process) == ("", "", 0)
    assert values(sim.messages("orders")) == [b"kept"]


def test_stop_from_a_signal_handler_ends_process_cleanly(sim):
    sim.append("orders", 0, [b"1"])
    code = """
        import signal
        with blocking.open_client(url) as client:
            consumer = client.open_stream_consumer("orders", "work")
            signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
            consumer.process(lambda message: print(message.value))
    """
    with program(sim, code) as process:
        assert process.stdout.readline() == "b'1'\n"
        process.terminate()
        assert outcome(process) == ("", "", 0)
    assert sim.backlog("orders", "work") == 0


def test_a_signal_that_the_system_gives_to_another_thread_still_ends_a_wait(sim):
    code = """
        import signal
        def signal_this_thread_once_main_waits():
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "wait":
                time.sleep(0.01)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

        with blocking.open_client(url) as client:
            consumer = client.open_stream_consumer("orders", "work")
            signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
            threading.Timer(0.05, signal_this_thread_once_main_waits).start()
            print(list(consumer))
    """
    with program(sim, code) as process:
        assert outcome(process) == ("[]\n", "", 0)


def test_handlers_go_on_once_the_main_thread_has_returned(sim):
    code = """
        def handle(message):
            print(message.value)
            consumer.stop() if message.value == b"2" else started.set()

        consumer = blocking.open_client(url).open_queue_consumer("orders", "work")
        started = threading.Event()
        threading.Thread(target=lambda: consumer.process(handle, concurrency=2)).start()
        threading.Thread(target=lambda: (threading.main_thread().join(), print("gone"))).start()
        started.wait()
    """
    sim.append("orders", 0, [b"1"])
    with program(sim, code) as process:
        assert [process.stdout.readline(), process.stdout.readline()] == ["b'1'\n", "gone\n"]
        sim.append("orders", 0, [b"2"])
        assert outcome(process) == ("b'2'\n", "", 0)


def test_a_transaction_that_is_open_at_exit_is_aborted_there_and_then(sim):
    code = """
        def work():
            with client.open_transaction() as transaction:
                client.open_producer("orders").send(b"undone", transaction=transaction)
                sent.set()
                threading.Event().wait()
        client, sent = blocking.open_client(url), threading.Event()
        threading.Thread(target=work, daemon=True).start()
        sent.wait()
    """
    with program(sim, code) as process:
        assert outcome(process) == ("", "", 0)
    sim.append("orders", 0, [b"not held back"])
    assert values(sim.messages("orders")) == [b"not held back"]


@pytest.mark.parametrize(
    ("child_ends", "its_error"), [("pass", "ClosedError"), ("sys.exit()", "SystemExit")]
)
def test_a_forked_child_neither_commits_nor_aborts_its_parents_transaction(
    sim, child_ends, its_error
):
    code = f"""
        with blocking.open_client(url) as client, client.open_producer("orders") as producer:
            try:
                with client.open_transaction() as transaction:
                    producer.send(b"before", transaction=transaction)
                    if os.fork():
                        os.wait()
                        producer.send(b"after", transaction=transaction)
                    else:
                        {child_ends}
            except BaseException as error:
                print(type(error).__name__)
    """
    with program(sim, code) as process:
        assert outcome(process) == (f"{its_error}\n", "", 0)
    assert values(sim.messages("orders")) == [b"before", b"after"]
