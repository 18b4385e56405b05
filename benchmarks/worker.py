"""The process of one run. It imports one client, and its last line of output is the figures."""

import importlib
import json
import os
import sys

from benchmarks.meter import Meter, Profiler, memory_bytes
from benchmarks.trial import Figures, Job


def run(job: Job) -> Figures:
    profiler = Profiler() if job.profile_entries else None
    meter = Meter(profiler)
    module, function = job.trial.workload.split(".")
    workload = getattr(importlib.import_module(f"benchmarks.workloads.{module}"), function)
    if job.trial.client in ("trio", "java"):
        import trio

        trio.run(workload, job, meter)
    elif job.trial.client in ("aio", "pulsar.asyncio"):
        import asyncio

        asyncio.run(workload(job, meter))
    else:
        workload(job, meter)
    if profiler:
        profiler.show(job.profile_entries)
    return meter.figures | {"peak MiB": memory_bytes("VmHWM") / 2**20}


if __name__ == "__main__":
    print(json.dumps(run(Job.from_json(sys.argv[1]))), flush=True)
    os._exit(0)  # pulsar-client's threads can abort an interpreter that is shutting down
