"""However a command is asked to end, it finishes what is under way or says what it has not."""

import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from signal import SIGHUP, SIGINT, SIGTERM

import pytest
import trio

import broker_sim
import dagwatch
from tests.support.processes import environment, read_line
from tests.support.waiting import PATIENCE, until

ACKING = "consume t --mode queue --subscription s --ack"
CREATED = "created the subscription 's'"
IN_DOUBT = (
    "0 sent, 2 failed; lines that may be stored: 1-2; stopped, and sent nothing after line 2\n"
)
ALL_SENT = "2 sent, 0 failed; stopped, and sent nothing after line 2\n"

# The command, with times that do not depend on the machine's speed. It starts with the usual
# handling of signals, whatever the test run has inherited.
PROGRAM = """
import signal
from dagwatch._cli import main, shutdown
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.{on_hangup})
shutdown._GRACE_SECONDS = shutdown._CTRL_C_GRACE_SECONDS = {grace}
shutdown._FORCED_EXIT_SECONDS = {forced_exit}
main()
"""


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        yield sim


@asynccontextmanager
async def started(sim, command, *, grace=999, forced_exit=999, on_hangup="SIG_DFL", **streams):
    program = PROGRAM.format(grace=grace, forced_exit=forced_exit, on_hangup=on_hangup)
    urls = {"DAGWATCH_URL": sim.pulsar_url, "DAGWATCH_ADMIN_URL": sim.admin_url}
    process = await trio.lowlevel.open_process(
        [sys.executable, "-c", program, *command.split()],
        env=environment(**urls, PYTHONUNBUFFERED=""),
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams,
    )
    try:
        with trio.fail_after(PATIENCE):
            yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            for stream in filter(None, [process.stdin, process.stdout, process.stderr]):
                await stream.aclose()


async def outcome(process):
    """Its exit status, the rest of its output, and its errors."""

    async def rest(stream):
        with suppress(trio.ClosedResourceError):
            return b"".join([piece async for piece in stream]).decode()

    return await process.wait(), await rest(process.stdout), await rest(process.stderr)


async def store_two_lines(sim, process):
    await process.stdin.send_all(b"one\ntwo\nunfinish")
    await until(lambda: len(sim.messages("t")) == 2)


@pytest.mark.parametrize(("number", "status"), [(SIGTERM, -15), (SIGHUP, -1), (SIGINT, 130)])
async def test_produce_waits_for_its_receipts_and_sends_no_fragment(sim, number, status):
    async with started(sim, "produce t") as process:
        with sim.delay("send_receipts"):
            await store_two_lines(sim, process)
            process.send_signal(number)
            await process.stdin.aclose()  # as when the signal ends the whole pipeline
        assert await outcome(process) == (status, ALL_SENT, "")
    assert len(sim.messages("t")) == 2


async def test_produce_does_not_take_the_death_of_its_source_for_the_end_of_the_input(sim):
    async with started(sim, "produce t") as process:
        await store_two_lines(sim, process)
        process.send_signal(signal.SIGSTOP)  # so that it learns of both at the same moment
        process.send_signal(SIGTERM)
        await process.stdin.aclose()
        process.send_signal(signal.SIGCONT)
        assert await outcome(process) == (-SIGTERM, ALL_SENT, "")


@pytest.mark.parametrize(("numbers", "grace"), [([SIGTERM], 0), ([SIGHUP, SIGTERM], 999)])
async def test_produce_names_the_lines_in_doubt_when_it_may_wait_no_longer(sim, numbers, grace):
    with sim.delay("send_receipts"):
        async with started(sim, "produce t", grace=grace) as process:
            await store_two_lines(sim, process)
            for number in numbers:
                process.send_signal(number)
            assert await outcome(process) == (-numbers[0], IN_DOUBT, "")


async def test_no_number_of_ctrl_cs_cuts_the_summary_short(sim):
    with sim.delay("send_receipts"):
        async with started(sim, "produce t") as process:
            await store_two_lines(sim, process)
            while process.poll() is None:
                process.send_signal(SIGINT)
                await trio.sleep(0.002)
            status, summary, errors = await outcome(process)
    # Python gives up its handlers at the very end, and a shell shows both statuses as 130.
    assert (status in (130, -SIGINT), summary, errors) == (True, IN_DOUBT, "")


async def test_the_summary_of_a_busy_produce_agrees_with_the_broker(sim, tmp_path):
    (file := tmp_path / "lines").write_text(("x" * 999 + "\n") * 2000)
    async with started(sim, f"produce t {file} --json") as process:
        with sim.delay("send_receipts"):
            await until(lambda: sim.messages("t"))
            process.send_signal(SIGTERM)
        status, summary, _ = await outcome(process)
    facts = json.loads(summary)
    assert (status, facts["failed"], facts["complete"]) == (-SIGTERM, 0, False)
    assert facts["sent"] == facts["last_line"] == len(sim.messages("t"))


async def test_a_summary_that_matters_goes_to_stderr_if_stdout_is_closed(sim):
    async with started(sim, "produce t") as process:
        await store_two_lines(sim, process)
        await process.stdout.aclose()
        process.send_signal(SIGHUP)
        assert await outcome(process) == (-SIGHUP, None, ALL_SENT)


async def test_a_signal_that_was_ignored_at_the_start_stays_ignored(sim):
    async with started(sim, "produce t", on_hangup="SIG_IGN") as process:
        await store_two_lines(sim, process)
        process.send_signal(SIGHUP)
        await process.stdin.aclose()
        assert await outcome(process) == (0, "3 sent, 0 failed\n", "")


@pytest.mark.parametrize(("number", "status"), [(SIGTERM, 0), (SIGHUP, -1), (SIGINT, 130)])
async def test_consume_acknowledges_what_it_has_printed(sim, number, status):
    sim.append("t", 0, [b"a"])
    async with started(sim, ACKING) as process:
        assert (await read_line(process.stderr)).startswith(CREATED)
        await read_line(process.stdout)
        process.send_signal(number)
        assert await outcome(process) == (status, "", "")
    assert sim.backlog("t", "s") == 0


async def test_consume_saves_its_checkpoint_at_a_hangup(sim, tmp_path):
    sim.append("t", 0, [b"a"])
    command = f"consume t --checkpoint {tmp_path / 'position'}"
    async with started(sim, command) as process:
        await read_line(process.stdout)
        process.send_signal(SIGHUP)
        assert await outcome(process) == (-SIGHUP, "", "")
    async with started(sim, f"{command} --stop-at-end") as process:
        assert await outcome(process) == (0, "", "")


@pytest.mark.parametrize(("number", "status"), [(SIGTERM, 1), (SIGINT, 130)])
async def test_consume_says_that_acks_are_unconfirmed(sim, number, status):
    sim.append("t", 0, [b"a"])
    with sim.delay("ack_receipts"):
        async with started(sim, ACKING, grace=0) as process:
            assert (await read_line(process.stderr)).startswith(CREATED)
            await read_line(process.stdout)
            await until(lambda: sim.backlog("t", "s") == 0)
            process.send_signal(number)
            found, _, errors = await outcome(process)
    assert (found, errors.count("\n"), "closed with unconfirmed acks" in errors) == (
        status,
        1,
        True,
    )


async def test_consume_ends_although_nobody_reads_its_output_and_acknowledges_none_of_it(sim):
    sim.append("t", 0, [b"a" * 2_000_000])
    async with started(sim, ACKING, grace=0) as process:
        assert (await read_line(process.stderr)).startswith(CREATED)
        await process.stdout.receive_some(1)
        process.send_signal(SIGTERM)
        status, _, errors = await outcome(process)
    assert (status, sim.backlog("t", "s")) == (1, 1)
    assert errors.startswith("stopped while writing; the last 1 of the messages may be missing")


async def test_a_command_that_is_stuck_in_a_blocking_call_still_ends(sim, tmp_path):
    os.mkfifo(pipe := tmp_path / "token")
    async with started(sim, f"watch t --token-file {pipe}", forced_exit=0) as process:
        # This open returns when the command has opened the other end, from which it then reads.
        async with await trio.open_file(pipe, "w"):
            process.send_signal(SIGTERM)
            assert await outcome(process) == (128 + SIGTERM, "", "")


async def test_a_change_that_is_cut_off_is_said_to_be_in_doubt(sim):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    async with listener, started(sim, f"topics split t 0 --admin-url {url}") as process:
        async with await listener.accept() as request:
            await request.receive_some()
            process.send_signal(SIGTERM)
            said = "stopped; the change may have been made\n"
            assert await outcome(process) == (-SIGTERM, "", said)


async def test_the_demo_deletes_its_topic(sim):
    async with started(sim, "demo") as process:
        await read_line(process.stdout)
        process.send_signal(SIGTERM)
        status, _, errors = await outcome(process)
    async with dagwatch.open_admin(sim.admin_url) as admin:
        topics = await admin.topics("public/default")
    assert (status, errors, topics) == (-SIGTERM, "", ["topic://public/default/t"])


async def test_the_library_installs_no_signal_handler(sim):
    before = [signal.getsignal(number) for number in (SIGINT, SIGTERM, SIGHUP)]
    async with dagwatch.open_client(sim.pulsar_url) as client:
        async with client.open_producer("t"), client.open_queue_consumer("t", "s"):
            assert [signal.getsignal(number) for number in (SIGINT, SIGTERM, SIGHUP)] == before
