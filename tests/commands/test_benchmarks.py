"""The benchmarks still run. Tiny counts on the simulator, no peers, and nothing about timing."""

import subprocess
import sys
from dataclasses import replace

import pytest

import broker_sim.blocking
from benchmarks import report, traffic
from benchmarks.rounds import measure, trials_of
from benchmarks.rows import TABLES, Row
from benchmarks.runner import open_runner
from benchmarks.trial import Trial, TrialError
from benchmarks.workloads.dagwatch_orders import schema_and_order
from dagwatch.schemas import Auto
from tests.support.processes import ROOT
from tests.support.schema_vectors import decode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers read /proc")

ROWS = [row.scaled(0.001) for rows in TABLES.values() for row in rows]
OURS, PEER = Trial("trio", "produce", "", "ours"), Trial("pulsar", "produce", "", "theirs")


def code_path(trial):
    return f"{trial.client}-{trial.workload}{'-paced' if trial.rate else ''}"


SMALLEST_OF_EACH = {
    code_path(trial): trial
    for trial in sorted(trials_of(ROWS), key=lambda trial: -trial.count)
    if trial.is_ours and trial.backlog != "foreign"
}


@pytest.mark.parametrize("path", SMALLEST_OF_EACH)
async def test_a_workload_delivers_everything_and_gives_the_figures_of_its_rows(path):
    async with open_runner({}) as runner:
        figures = await runner.run(SMALLEST_OF_EACH[path])
    assert {row.figure for row in ROWS if code_path(row.ours) == path} <= set(figures)


def test_both_clients_send_the_same_order():
    pulsar_orders = pytest.importorskip("benchmarks.workloads.pulsar_orders")
    for trial in trials_of(ROWS):
        if trial.schema and trial.is_ours:
            ours, order = schema_and_order(trial)
            theirs = pulsar_orders.schema_option(trial)["schema"]
            definition = theirs.schema_info().schema().encode()
            read = [
                decode(Auto(), ours._info, ours._encoder()(order)),
                decode(
                    Auto(),
                    ours._info._replace(definition=definition),
                    theirs.encode(pulsar_orders.value_of(trial)),
                ),
            ]
            assert read == [traffic.order_of(trial.size) | {"status": "PAID"}] * 2


def test_the_command_prints_the_named_row_as_markdown():
    command = [sys.executable, "-m", "benchmarks", "queue-100B", "--no-peers", "--rounds", "1"]
    with broker_sim.blocking.open_simulator() as sim:
        command += ["--scale", "0.001", "--broker", sim.url, sim.admin_url]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    table = [line for line in done.stdout.splitlines() if line.startswith("| ")]
    assert [line.split(" | ")[0] for line in table] == ["| Row", "| queue-100B"]


async def test_a_trial_with_a_checkout_runs_the_dagwatch_that_is_there(tmp_path):
    (tmp_path / "dagwatch.py").write_text("raise SystemExit(7)")
    trial = replace(SMALLEST_OF_EACH["trio-dagwatch_async.enqueue"], checkout=str(tmp_path))
    async with open_runner({}) as runner:
        with pytest.raises(TrialError, match="status 7"):
            await runner.run(trial)


async def test_the_sides_take_turns_to_go_first():
    order = []

    class Recorder:
        async def run(self, trial):
            order.append(trial)
            return {}

    await measure(Recorder(), [Row("row", OURS, PEER)], 3, warm_up=False)
    assert order == [OURS, PEER, PEER, OURS, OURS, PEER]


@pytest.mark.parametrize(("figure", "must", "aim"), [("cpu", 0.6, 0.4), ("rate", 0.4, 0.6)])
def test_a_row_is_judged_by_the_median_of_its_paired_ratios(figure, must, aim):
    results = {OURS: [{figure: n} for n in (1, 2, 9)], PEER: [{figure: n} for n in (2, 10, 10)]}
    row = Row("row", OURS, PEER, must, aim, figure)
    ratio, of_must, of_aim = report.table([row], results).strip(" |").split(" | ")[-3:]
    assert ratio == "**0.50** (0.20 to 0.90)"
    assert (of_must.split()[-1], of_aim.split()[-1]) == ("holds", "MISSED")
    assert not report.misses_its_must(row, results)
    assert report.misses_its_must(Row("row", OURS, PEER, aim, None, figure), results)


def test_a_repeat_of_one_key_does_not_hide_the_loss_of_another():
    tally = traffic.new_tally() | {traffic.KEYS[0]: 200}
    with pytest.raises(TrialError, match="2 keys"):
        traffic.require_all(tally, 100, 2)
