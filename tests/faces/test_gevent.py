"""`blocking` and `aio` in a process that gevent or eventlet has monkey-patched."""

import math
import signal
import sys
import textwrap

import pytest
import trio

import broker_sim
from tests.support.credentials import Authority
from tests.support.faces import eventually
from tests.support.issuer import CLIENT_ID, SECRET, TOKENS, Issuer
from tests.support.processes import running
from tests.support.waiting import PATIENCE, values

IMPORT = "import logging, os, signal, ssl, sys, dagwatch; from dagwatch import aio, blocking\n"
PATCH = "import gevent; from gevent import monkey; monkey.patch_all({})\n"
ORDERS = {
    "patched first": PATCH.format("") + IMPORT + "{early}",
    "imported first": IMPORT + "{early}" + PATCH.format(""),
    "threads left alone": PATCH.format("thread=False") + IMPORT + "{early}",
}
every_order = pytest.mark.parametrize("order", ORDERS)


def program(sim, code, order="patched first", early=""):
    urls = [sim.pulsar_url, sim.url, sim.admin_url]
    names = f"url, ws_url, admin_url = {urls}\n".replace("127.0.0.1", "localhost")
    prelude = ORDERS[order].format(early=textwrap.dedent(early))
    return running(sys.executable, "-u", "-c", prelude + names + textwrap.dedent(code))


def output_of(*arguments, **options):
    with program(*arguments, **options) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert (errors, process.returncode) == ("", 0)
    return output.splitlines()


@every_order
def test_two_clients_and_an_admin_work_with_host_names_tls_and_both_kinds_of_token(order, tmp_path):
    authority = Authority()
    authority.ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    with (
        broker_sim.blocking.open_simulator(
            ssl_context=authority.server("localhost", "127.0.0.1"),
            tokens=dict.fromkeys(TOKENS, math.inf),
        ) as sim,
        Issuer(ssl_context=authority.server()) as issuer,
    ):
        early = f"""
            context = ssl.create_default_context(cafile={str(tmp_path / "ca.pem")!r})
            login = dagwatch.OAuth2(
                {issuer.url!r}, client_id={CLIENT_ID!r}, client_secret={SECRET!r},
                ssl_context=context,
            )
        """
        code = f"""
            def token():
                gevent.sleep(0.001)
                return {TOKENS[-1]!r}

            def use(url, token, name):
                with blocking.open_client(url, token=token, ssl_context=context) as client:
                    client.open_producer(name).send(name.encode() * 1_000_000)
                    return len(client.open_queue_consumer(name, "work").receive().value)

            with blocking.open_admin(admin_url, token=login, ssl_context=context) as admin:
                admin.create("a")
                admin.create("bb")
            users = [gevent.spawn(use, url, token, "a"), gevent.spawn(use, ws_url, login, "bb")]
            print([user.get() for user in users])
        """
        assert output_of(sim, code, order, early) == ["[1000000, 2000000]"]
        assert len(issuer.posts) == 1


@every_order
def test_callbacks_and_handlers_run_through_a_reconnect_and_exit_flushes(sim, order):
    sim.append("orders", 0, [b"%d" % n for n in range(4)])
    code = """
        import select, threading
        class Handler(logging.Handler):
            def emit(self, record):
                logged.set()

        logged, reconnected, all_four = threading.Event(), threading.Event(), threading.Barrier(4)
        logging.getLogger("dagwatch").addHandler(Handler())
        logging.getLogger("dagwatch").setLevel(logging.INFO)
        client = blocking.open_client(
            url, on_event=lambda e: isinstance(e, dagwatch.Reconnected) and reconnected.set()
        )
        consumer = client.open_queue_consumer("orders", "work")
        consumer.process(lambda _: (all_four.wait(), consumer.stop()), concurrency=4)
        consumer.commit()
        print("handled")
        reconnected.wait(), logged.wait()
        client.open_producer("out", create=True, linger=20).enqueue(b"kept")
        print(hasattr(select, "epoll"))
    """
    with program(sim, code, order) as process:
        assert process.stdout.readline() == "handled\n"
        sim.cut()
        assert process.communicate(timeout=PATIENCE) == ("False\n", "")
    assert (values(sim.messages("out")), sim.backlog("orders", "work")) == ([b"kept"], 0)


@every_order
def test_a_greenlet_that_waits_lets_the_others_run(sim, order):
    code = """
        with blocking.open_client(url) as client:
            producer, begun = client.open_producer("orders", linger=1000, send_timeout=None), []
            def send(n):
                begun.append(n)
                return producer.enqueue(b"%d" % n).wait()

            consumer = client.open_queue_consumer("orders", "work")
            receiver = gevent.spawn(lambda: [consumer.receive() for _ in range(200)])
            senders = [gevent.spawn(send, n) for n in range(200)]
            while len(begun) < 200:
                gevent.sleep()
            print(receiver.ready())
            producer.flush()
            print(len({sender.get() for sender in senders}), len(receiver.get()))
    """
    assert output_of(sim, code, order) == ["False", "200 200"]


def test_messages_go_out_and_a_connection_is_remade_while_a_greenlet_never_yields(sim):
    code = """
        stop, sleep = [], monkey.get_original("time", "sleep")
        signal.signal(signal.SIGUSR1, lambda *_: stop.append(True))
        producer = blocking.open_client(url).open_producer("orders")
        while not stop:
            producer.enqueue(b"busy")
            sleep(0.01)
    """
    with program(sim, code) as process:
        eventually(lambda: sim.messages("orders"))
        sim.cut()
        before = len(sim.messages("orders"))
        eventually(lambda: len(sim.messages("orders")) > before + 5)
        process.send_signal(signal.SIGUSR1)
        assert process.communicate(timeout=PATIENCE) == ("", "")


def test_a_timeout_or_a_kill_interrupts_a_wait_and_the_client_goes_on(sim):
    code = """
        with blocking.open_client(url) as client:
            consumer = client.open_queue_consumer("orders", "work")
            for wait in (
                consumer.receive, consumer.receive_batch, lambda: list(consumer),
                lambda: consumer.process(id), lambda: consumer.process(id, concurrency=2),
                lambda: list(client.open_watch("orders")),
            ):
                with gevent.Timeout(0.02, False):
                    print("returned", wait())
                waiting = gevent.spawn(wait)
                gevent.sleep(0.02)
                waiting.kill()
                assert isinstance(waiting.value, gevent.GreenletExit), waiting.exception
            client.open_producer("orders").send(b"after")
            print(consumer.receive().value)
    """
    assert output_of(sim, code) == ["b'after'"]


def test_a_block_that_a_timeout_leaves_in_an_outage_does_not_wait_for_its_messages(sim):
    code = """
        with gevent.Timeout(None, False) as timeout:
            with blocking.open_client(url, fail_fast=False, close_timeout=1000) as client:
                client.open_producer("orders", send_timeout=None).enqueue(b"unsent")
                raise timeout
        print("left")
    """
    with sim.outage():
        assert output_of(sim, code) == ["left"]


def test_a_token_function_that_times_out_fails_one_attempt(sim):
    code = """
        def token():
            with gevent.Timeout(0.001):
                gevent.sleep(1000)
        try:
            blocking.open_client(url, token=token)
        except dagwatch.AuthError as error:
            print(error.retryable, "Timeout" in str(error))
    """
    assert output_of(sim, code) == ["True True"]


@pytest.mark.parametrize("install", ["signal.signal", "gevent.signal_handler"])
def test_a_signal_handler_may_close_the_client(sim, install):
    code = f"""
        client = blocking.open_client(url, on_event=id, close_timeout=1000)
        client.open_producer("orders", linger=20).enqueue(b"kept")
        {install}(signal.SIGTERM, lambda *_: (client.close(), os._exit(0)))
        gevent.get_hub().loop.run_callback(os.kill, os.getpid(), signal.SIGTERM)
        gevent.sleep(1000)
    """
    assert output_of(sim, code) == []
    assert values(sim.messages("orders")) == [b"kept"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_closed_clients_leave_no_file_open_and_nothing_for_gevent_to_wait_for(sim):
    code = """
        counts = set()
        for _ in range(4):
            with blocking.open_client(url, on_event=id) as client:
                client.open_producer("orders").send(b"1")
            assert gevent.wait()
            counts.add(len(os.listdir("/proc/self/fd")))
        print(len(counts))
    """
    assert output_of(sim, code) == ["1"]


def test_a_forked_child_opens_a_client_of_its_own_and_the_parent_goes_on(sim):
    code = """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*")
        def child():
            blocking.open_client(url).open_producer("orders", linger=20).enqueue(b"child")

        producer = blocking.open_client(url, on_event=id).open_producer("orders")
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        producer.send(b"parent")
    """
    assert output_of(sim, code) == []
    assert values(sim.messages("orders")) == [b"child", b"parent"]


def test_a_real_thread_may_use_a_client_but_not_open_one(sim):
    code = """
        def open_one():
            try:
                blocking.open_client(url)
            except RuntimeError as error:
                return "main thread" in str(error)

        with blocking.open_client(url) as client:
            pool = gevent.get_hub().threadpool
            pool.apply(client.open_producer("orders").send, [b"from a thread"])
            print(pool.apply(open_one))
    """
    assert output_of(sim, code) == ["True"]
    assert values(sim.messages("orders")) == [b"from a thread"]


@pytest.mark.parametrize("order", ["patched first", "imported first"])
def test_asyncio_works_too(sim, order):
    code = """
        import asyncio
        async def token():
            return "any"

        async def main():
            async with (
                aio.open_client(url, token=token) as client,
                client.open_producer("orders") as producer,
                client.open_queue_consumer("orders", "work") as consumer,
            ):
                await producer.send(b"paid")
                print((await consumer.receive()).value)
        asyncio.run(main())
    """
    assert output_of(sim, code, order) == ["b'paid'"]


@pytest.mark.parametrize(
    ("first", "what"), [("", ""), ("import dagwatch", ""), ("import dagwatch", "socket=True")]
)
def test_eventlet_is_refused_at_once_with_the_way_round(sim, first, what):
    if not first and trio.__version__.startswith("0.32."):
        pytest.skip("this trio cannot even be imported after eventlet's patching")
    code = f"""
        {first}
        import eventlet; eventlet.monkey_patch({what})
        import dagwatch
        try:
            dagwatch.blocking.open_client({sim.pulsar_url!r})
        except RuntimeError as error:
            print(error)
    """
    with running(sys.executable, "-c", textwrap.dedent(code)) as process:
        output = process.communicate(timeout=PATIENCE)[0]
    assert "eventlet has monkey-patched" in output
    assert "use gevent or threads" in output


def test_a_greenlet_that_is_killed_or_timed_out_aborts_its_transaction(sim):
    code = """
        from contextlib import suppress
        from unittest.mock import patch
        from dagwatch._threads.host import Gate

        def send(value, then):
            with client.open_transaction() as transaction:
                producer.send(value, transaction=transaction)
                then()

        def time_out():
            gevent.Timeout(0).start()
            gevent.sleep(60)

        with blocking.open_client(url) as client, client.open_producer("orders") as producer:
            victim = gevent.spawn(send, b"killed", lambda: gevent.spawn(victim.kill).join())
            victim.join()
            try:
                send(b"timed out", time_out)
            except gevent.Timeout:
                print("timed out")
            try:
                with client.open_transaction() as transaction:
                    producer.enqueue(b"joins", transaction=transaction)
                    with suppress(gevent.Timeout), patch.object(Gate, "open"), gevent.Timeout(0):
                        producer.send(b"caught", transaction=transaction)
            except dagwatch.TransactionAbortedError:
                print("aborted")
            gevent.joinall([gevent.spawn(send, b"kept", gevent.sleep) for _ in range(3)])
    """
    assert output_of(sim, code) == ["timed out", "aborted"]
    assert values(sim.messages("orders")) == [b"kept"] * 3
