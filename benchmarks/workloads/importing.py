"""The CPU of an import, in an interpreter that has loaded nothing else."""

import subprocess
import sys

from benchmarks.meter import Meter
from benchmarks.trial import Job

_PROGRAM = "from time import process_time as now; start = now(); import {}; print(now() - start)"


def measure(job: Job, meter: Meter) -> None:
    module = "dagwatch" if job.trial.is_ours else job.trial.client
    command = [sys.executable, "-c", _PROGRAM.format(module)]
    meter.start()
    seconds = float(subprocess.check_output(command))
    meter.stop(1)
    meter.figures["import ms"] = 1000 * seconds
