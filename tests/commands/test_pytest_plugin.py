"""The simulator in a user's own pytest run, which knows nothing of this project's settings."""

import re
import shlex
import shutil
import subprocess
import sys

from tests.support.processes import BIN, ROOT, environment

EVERY_KIND_OF_TEST = """
import asyncio
import pytest
import dagwatch, dagwatch.aio, dagwatch.blocking

pytestmark = pytest.mark.simulator(brokers=2, strict=False)

def test_plain(simulator):
    assert simulator.url.count(",") == 1
    with dagwatch.blocking.open_client(simulator.url) as client:
        client.open_producer("t", create=True).send(b"plain")
    assert [message.value for message in simulator.messages("t")] == [b"plain"]

async def send_and_cut(face, simulator):
    async with face.open_client(simulator.url) as c, c.open_producer("t", create=True) as producer:
        simulator.cut()
        await producer.send(b"async")
    assert [message.value for message in simulator.messages("t")] == [b"async"]

def test_asyncio(simulator):
    asyncio.run(send_and_cut(dagwatch.aio, simulator))

@pytest.mark.trio
@pytest.mark.simulator(brokers=3)
async def test_trio(simulator):
    assert simulator.url.count(",") == 2
    await send_and_cut(dagwatch, simulator)
"""

FAILS_FOR_SOME_SEEDS = """
import trio
import broker_sim

async def scenario(sim):
    sim.create("t")
    with sim.chaos("t"):
        await trio.sleep(3)
    assert not [what for _, what in sim.history if "cut(" in what], sim.history[1:4]

def test_it():
    broker_sim.simulate(scenario, seeds=range(100))
"""


def run_pytest(folder, *arguments, **variables):
    command = [BIN / "pytest", "-q", "--strict-markers", "-Werror", *arguments]
    variables = environment(PYTHONPATH=str(ROOT), **variables)
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=variables)


def test_the_fixture_serves_plain_asyncio_and_trio_tests(tmp_path):
    (tmp_path / "test_mine.py").write_text(EVERY_KIND_OF_TEST)
    assert "3 passed" in run_pytest(tmp_path).stdout


def test_the_example_passes(tmp_path):
    shutil.copy(ROOT / "examples" / "test_outage.py", tmp_path)
    assert "2 passed" in run_pytest(tmp_path).stdout


def test_a_run_that_does_not_use_the_fixture_loads_next_to_nothing():
    code = (
        "import sys, broker_sim._pytest_plugin\n"
        "print(*sorted(m for m in sys.modules if m.startswith(('trio', 'dagwatch', 'broker_sim'))))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert loaded.split() == ["broker_sim", "broker_sim._pytest_plugin"]


def test_a_failure_prints_a_command_that_fails_in_the_same_way(tmp_path):
    (tmp_path / "pytest.ini").touch()  # so that pytest's root is not where it is run
    (tmp_path := tmp_path / "below").mkdir()
    (tmp_path / "test_mine.py").write_text(FAILS_FOR_SOME_SEEDS)
    first = run_pytest(tmp_path).stdout
    variable, program, test = shlex.split(re.search("E +Replay it with: (.*)", first)[1])
    assert (program, test) == ("pytest", "test_mine.py::test_it")
    name, seed = variable.split("=")
    (tmp_path / "test_mine.py").write_text(FAILS_FOR_SOME_SEEDS.replace("range(100)", "[-1]"))
    again = run_pytest(tmp_path, test, **{name: seed}).stdout
    assert re.findall("^E .*", again, re.MULTILINE) == re.findall("^E .*", first, re.MULTILINE)
