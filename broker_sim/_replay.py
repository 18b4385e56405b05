"""Runs that repeat exactly, because every source of randomness and of time follows the seed.

A mock clock alone is not enough. For the length of a run, these are replaced:

    the order of trio's ready tasks           drawn from the seed
    `SystemRandom`, for a backoff's jitter    drawn from the seed
    `secrets.token_hex`, for made-up names    drawn from the seed
    the host and pid in a default name        always `dagwatch`
    `time.time`, `time_ns`, `perf_counter`    read from the mock clock
    the host names of simulators in memory    counted from 1 again

The cluster runs in memory, so the kernel's timing plays no part. The replacements in the standard
library act on the calling thread only, and other threads keep the real time and randomness.
"""

import itertools
import os
import secrets
import shlex
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random, SystemRandom
from typing import Any, TypeVar

import trio
import trio.testing
from trio._core import _run

from dagwatch._protocol import default_names

from ._opening import open_simulator
from ._serving import networks
from ._simulator import Simulator

T = TypeVar("T")

SEED_VARIABLE = "BROKER_SIM_SEED"
# Every run begins at midnight UTC on 1 January 2026.
_START_NS = 1_767_225_600 * 10**9
# A busy client yields to other tasks once `perf_counter` has moved on, and a mock clock stands
# still while any task is busy. So each reading moves it on by this much.
_SECONDS_PER_READING = 0.00005


def simulate(
    scenario: Callable[[Simulator], Awaitable[object]],
    *,
    seeds: Iterable[int] = (0,),
    time_limit: float = 6 * 3600,
    **options: Any,
) -> None:
    """Run a trio scenario against a simulator once for each seed, in memory and on a mock clock.

    A seed repeats its run exactly, and waits take no real time. The first exception ends the runs,
    and carries a note with the command that replays it. That command sets the environment variable
    BROKER_SIM_SEED, which replaces `seeds`.

    Args:
        scenario: An async function that takes the `Simulator`.
        seeds: One for each run. Each run has a `trio.run` and a simulator of its own.
        time_limit: How many seconds of the mock clock a run may take.
        **options: Those of `open_simulator`, except `seed` and `in_memory`.

    Raises:
        TimeoutError: A run has not ended within `time_limit`.
        AssertionError: A client has broken a rule of the protocol, unless `strict` is False.
        RuntimeError: It was called from within trio. Call it from a plain function.
        TypeError: `seed` or `in_memory` is among the options.
        ValueError: The seeds or an option are invalid.

    Example:
        async def scenario(sim):
            async with dagwatch.open_client(sim.url) as client:
                ...

        broker_sim.simulate(scenario, seeds=range(100), brokers=3)
    """

    async def main(seed: int) -> None:
        async with open_simulator(seed=seed, in_memory=True, **options) as sim:
            with trio.move_on_after(time_limit) as limit:
                await scenario(sim)
            if limit.cancelled_caught:
                raise TimeoutError(
                    f"the scenario has not ended within its time_limit of {time_limit:g} s"
                )

    if taken := sorted(options.keys() & {"seed", "in_memory"}):
        raise TypeError(f"simulate sets {taken[0]} itself; choose the runs as in seeds=[7]")
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("simulate starts trio itself; call it from a plain function")
    for seed in _seeds_to_run(seeds):
        try:
            run_exactly(partial(main, seed), seed)
        # pytest's failures and timeouts do not derive from Exception.
        except BaseException as error:
            error.add_note(f"Replay it with: {SEED_VARIABLE}={seed} {_this_command()}")
            raise


def run_exactly(main: Callable[[], Awaitable[T]], seed: int) -> T:
    """Run `main` under trio, with the clocks and all randomness decided by the seed."""
    clock = trio.testing.MockClock(autojump_threshold=0)
    names, jitter, readings = Random(f"names {seed}"), Random(seed), itertools.count()

    def time_ns() -> int:
        return _START_NS + round(clock.current_time() * 1e9)

    def perf_counter() -> float:
        return clock.current_time() + next(readings) * _SECONDS_PER_READING

    with ExitStack() as undo:
        for owner, name, replacement in (
            (time, "time_ns", time_ns),
            (time, "time", lambda: time_ns() / 1e9),
            (time, "perf_counter", perf_counter),
            (secrets, "token_hex", lambda nbytes=None: names.randbytes(nbytes or 32).hex()),
            (default_names, "owner", lambda: "dagwatch"),
            (SystemRandom, "random", lambda _: jitter.random()),
            (SystemRandom, "getrandbits", lambda _, k: jitter.getrandbits(k)),
        ):
            undo.enter_context(_replaced_in_this_thread(owner, name, replacement))
        hosts = (f"seeded{number}" for number in itertools.count(1))
        undo.enter_context(_replaced(networks, "host_names", hosts))
        # trio shuffles ready tasks, and only these private names can seed that.
        undo.enter_context(_replaced(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True))
        undo.enter_context(_replaced(_run, "_r", Random(seed)))
        return trio.run(main, clock=clock)


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _replaced_in_this_thread(
    owner: object, name: str, replacement: Callable[..., object]
) -> Iterator[None]:
    original, thread = getattr(owner, name), threading.get_ident()

    def choose(*arguments: object, **options: object) -> object:
        chosen = replacement if threading.get_ident() == thread else original
        return chosen(*arguments, **options)

    try:
        with _replaced(owner, name, choose):
            yield
    finally:
        # A module imported meanwhile may have kept `choose`, which must now call the original.
        thread = -1


def _seeds_to_run(seeds: Iterable[int]) -> list[int]:
    if chosen := os.environ.get(SEED_VARIABLE):
        try:
            return [int(chosen)]
        except ValueError:
            raise ValueError(f"{SEED_VARIABLE} must be a whole number, not {chosen!r}") from None
    listed = list(seeds) if isinstance(seeds, Iterable) else []
    if not listed or not all(isinstance(seed, int) for seed in listed):
        raise ValueError(f"seeds must be whole numbers, as in range(100), not {seeds!r}")
    return listed


def _this_command() -> str:
    """The shell command that runs the present test, or the present program, again."""
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        file, _, name = test.rpartition(" ")[0].partition("::")  # without " (call)"
        # The file's path is relative to pytest's root, which may lie above the working directory.
        candidates = (folder / file for folder in (Path.cwd(), *Path.cwd().parents))
        path = os.path.relpath(next(filter(Path.is_file, candidates), file))
        return shlex.join(["pytest", f"{path}::{name}"])
    return shlex.join(sys.orig_argv)
