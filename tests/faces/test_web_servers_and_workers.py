"""The Django example under real Gunicorn, and the Celery example under a real worker."""

import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import celery
import pytest

from tests.support.faces import eventually
from tests.support.processes import ROOT, environment
from tests.support.waiting import PATIENCE, values

CUSTOMERS = [f"customer-{n}" for n in range(8)]
# The example's, but it says when a worker is ready. One that is still starting misses a SIGTERM.
GUNICORN_CONF = """
import gunicorn_conf

def post_worker_init(worker):
    gunicorn_conf.post_worker_init(worker)
    worker.log.info("a worker is ready")
"""


@contextmanager
def serving(sim, folder, *arguments):
    """Run a module that forks workers, and yield a function that reads its log so far.

    Leaving the block shuts it down gracefully, and checks that this went well.
    """
    paths = [str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = environment(
        DAGWATCH_URL=sim.pulsar_url.replace("127.0.0.1", "localhost"),
        PYTHONPATH=os.pathsep.join(paths),
        HOME=str(folder),  # for Gunicorn's control socket
        XDG_RUNTIME_DIR=str(folder),
    )
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=folder,
            env=variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield log.read_text
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text())
    assert not re.search("Traceback|ERROR|CRITICAL|dagwatch:", log.read_text())


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["", "preload"])
@pytest.mark.parametrize("worker", ["-k=sync", "--threads=4", "-k=gevent"])
def test_gunicorn_serves_requests_and_flushes_as_it_shuts_down(sim, tmp_path, worker, preload):
    def order(customer):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{base}/orders/{customer}", customer.encode(), PATIENCE) as response:
            return response.status

    (tmp_path / "conf.py").write_text(GUNICORN_CONF)
    options = "-c", "conf.py", "--bind=127.0.0.1:0", "--workers=2"
    command = "gunicorn", *options, *worker.split("="), *preload, "django_service"
    with serving(sim, tmp_path, *command) as log:
        eventually(lambda: log().count("is ready") == 2)
        base = re.search(r"Listening at: (\S+)", log())[1]
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(order, CUSTOMERS)) == {201}
    assert sorted(values(sim.messages("orders"))) == [name.encode() for name in CUSTOMERS]
    assert sorted(values(sim.messages("visits"))) == [f"/orders/{n}".encode() for n in CUSTOMERS]


def test_celerys_children_flush_when_they_are_replaced_and_as_it_shuts_down(sim, tmp_path):
    folders = dict.fromkeys(("data_folder_in", "data_folder_out"), str(tmp_path / "queue"))
    (tmp_path / "queue").mkdir()
    settings = {
        "broker_url": "filesystem://",
        "broker_transport_options": folders
        | {"control_folder": str(tmp_path / "control"), "polling_interval": 0.05},
        "worker_enable_remote_control": False,
        "worker_prefetch_multiplier": 0,
        "worker_proc_alive_timeout": PATIENCE,
    }
    lines = (f"{name} = {value!r}\n" for name, value in settings.items())
    (tmp_path / "celeryconfig.py").write_text("".join(lines))
    with celery.Celery(set_as_current=False) as app:
        app.conf.update(settings)
        for amount, customer in enumerate(CUSTOMERS):
            app.send_task("celery_worker.bill", [customer, amount])

    sim.create("invoices")
    options = "--pool=prefork", "--concurrency=2", "--max-tasks-per-child=3", "--loglevel=INFO"
    command = "celery", "-A", "celery_worker", "--config", "celeryconfig", "worker", *options
    with serving(sim, tmp_path, *command) as log:
        eventually(lambda: log().count("succeeded") == len(CUSTOMERS))
    assert sorted(values(sim.messages("invoices"))) == [b"%d" % n for n in range(len(CUSTOMERS))]
    assert sorted(values(sim.messages("audit"))) == [f"billing {n}".encode() for n in CUSTOMERS]
