"""A worker's clocks, its memory, and the profile of what it measures."""

import cProfile
import gc
import pstats
import sys
import threading
import time
from pathlib import Path

from benchmarks.trial import SUBSCRIBED, Figures


def memory_bytes(field: str) -> int:
    """VmRSS or VmHWM. The peak from `getrusage` would include that of the parent process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


class Profiler:
    """cProfile on every thread, since `aio` and `blocking` run the core on one of their own."""

    def __init__(self) -> None:
        self._profiles = [cProfile.Profile()]
        self._has_begun = False
        if sys.version_info < (3, 12):  # from then on, one profile sees all threads
            threading.setprofile(self._join_once_begun)

    def resume(self) -> None:
        self._has_begun = True
        self._profiles[0].enable()

    def pause(self) -> None:
        self._profiles[0].disable()
        self._stats = pstats.Stats(*self._profiles, stream=sys.stderr)

    def show(self, entries: int) -> None:
        self._stats.strip_dirs().sort_stats("tottime").print_stats(entries)

    def _join_once_begun(self, *_: object) -> None:
        if self._has_begun:
            self._profiles.append(profile := cProfile.Profile())
            profile.enable()


class Meter:
    def __init__(self, profiler: Profiler | None) -> None:
        self.figures: Figures = {}
        self._profiler = profiler
        self._cpu = self._wall = 0.0

    def start(self) -> None:
        gc.collect()  # the set-up's garbage is not the workload's
        if self._profiler:
            self._profiler.resume()
        self._cpu, self._wall = time.process_time(), time.perf_counter()

    def subscribed(self) -> None:
        """Restart the wall clock only. CPU counts from before, so no prefetching is free."""
        print(SUBSCRIBED, flush=True)
        self._wall = time.perf_counter()

    def stop(self, units: float, phase: str = "") -> None:
        """Record the CPU and the time for each of `units`, in microseconds, and their rate."""
        cpu, wall = time.process_time() - self._cpu, time.perf_counter() - self._wall
        if self._profiler:
            self._profiler.pause()
        figures = {"cpu": 1e6 * cpu / units, "time": 1e6 * wall / units, "rate": units / wall}
        self.figures |= {f"{phase} {name}".strip(): each for name, each in figures.items()}
