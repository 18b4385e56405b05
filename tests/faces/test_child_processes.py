"""Children of `multiprocessing`, most of which end by `os._exit`, and what is said of a loss."""

import sys
import textwrap
import threading

import pytest

from tests.support.issuer import CLIENT_ID, SECRET, Issuer
from tests.support.processes import running
from tests.support.waiting import PATIENCE, values

# With this linger, nothing is sent until a close.
PRELUDE = """
import atexit, concurrent.futures, functools, multiprocessing, sys, threading
from dagwatch import blocking

@functools.cache
def producer(**options):
    return blocking.open_client({url!r}, **options).open_producer("orders", linger=20)

def enqueue(value, **options):
    producer(**options).enqueue(value.encode())

def run(context, *arguments, target=enqueue, **options):
    child = context.Process(target=target, args=arguments, kwargs=options)
    child.start()
    child.join()
    assert child.exitcode == 0
"""


@pytest.fixture
def errors_of(sim, tmp_path):
    def run(code):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE.format(url=sim.pulsar_url) + textwrap.dedent(code))
        with running(sys.executable, "-W", "ignore::DeprecationWarning", script) as process:
            errors = process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0, errors
        return errors

    return run


def stored(sim):
    return sorted(value.decode() for value in values(sim.messages("orders")))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_kind_of_child_flushes_as_it_ends(sim, errors_of, method):
    code = f"""
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            context.set_forkserver_preload(["dagwatch.blocking"])
            run(context, "a")
            pool = context.Pool(1, maxtasksperchild=2)  # one child is replaced, and one is joined
            pool.map(enqueue, "bcd", chunksize=1)
            pool.close()
            pool.join()
            with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
                list(executor.map(enqueue, "efgh"))
    """
    assert (errors_of(code), stored(sim)) == ("", list("abcdefgh"))


def test_a_client_that_a_fork_servers_child_opens_at_import_is_flushed(sim, errors_of):
    code = """
        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([])
            run(context, "a")
        else:
            producer()
    """
    assert (errors_of(code), stored(sim)) == ("", ["a"])


def test_a_child_of_billiard_flushes_too(sim, errors_of):
    assert (errors_of("import billiard; run(billiard, 'a')"), stored(sim)) == ("", ["a"])


def test_a_childs_client_stays_open_for_its_other_threads_and_its_finalizers(sim, errors_of):
    code = """
        def child():
            enqueue("a")
            threading.Thread(target=lambda: (threading.main_thread().join(), enqueue("b"))).start()
            multiprocessing.util.Finalize(None, enqueue, ["c"], exitpriority=-100)

        run(multiprocessing.get_context("fork"), target=child)
    """
    assert (errors_of(code), stored(sim)) == ("", list("abc"))


def test_a_client_stays_open_for_the_applications_atexit_functions(sim, errors_of):
    code = """
        def begin(first, last):
            atexit.register(enqueue, last)
            import multiprocessing.util  # its exit function now runs before that one
            enqueue(first)

        if __name__ == "__main__":
            begin("a", "b")
            run(multiprocessing.get_context("spawn"), "c", "d", target=begin)
    """
    assert (errors_of(code), stored(sim)) == ("", list("abcd"))


def test_a_child_does_not_wait_for_a_token_that_its_parent_was_getting(sim, errors_of):
    def answer_only_later_ones(_):
        if len(issuer.posts) == 1:
            sim.append("orders", 0, [b"asked"])
            ended.wait(PATIENCE)

    ended = threading.Event()
    with Issuer() as issuer:
        issuer.on_post = answer_only_later_ones
        code = f"""
            from dagwatch import OAuth2
            url = {sim.pulsar_url!r}
            login = OAuth2({issuer.url!r}, client_id={CLIENT_ID!r}, client_secret={SECRET!r})
            options = dict(token=login, connect_timeout=1000)
            blocking.open_client(url, fail_fast=False, **options)
            blocking.open_client(url).open_queue_consumer("orders", "work").receive()
            run(multiprocessing.get_context("fork"), "child", **options)
        """
        assert (errors_of(code), stored(sim)) == ("", ["asked", "child"])
        ended.set()


@pytest.mark.parametrize("call", ["enqueue(", "run(multiprocessing.get_context('fork'), "])
@pytest.mark.parametrize("set_up", ["", "import logging; logging.basicConfig(); "])
def test_a_loss_at_exit_is_said_once_with_logging_or_without(sim, errors_of, call, set_up):
    with sim.outage():
        errors = errors_of(f"{set_up}{call}'lost', fail_fast=False, close_timeout=0.05)")
    assert errors.count("while closing at exit: a message for topic://public/default/orders") == 1
    assert "Traceback" not in errors
