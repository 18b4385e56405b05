"""Runs that repeat exactly: every source of chance and of time follows the seed."""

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

from ._opening import open_simulator
from ._serving import networks
from ._simulator import Simulator

T = TypeVar("T")

SEED_VARIABLE = "BROKER_SIM_SEED"
_START_NS = 1_767_225_600 * 10**9  # of the year 2026
# A client yields when `perf_counter` has moved, which a mock clock never does in a busy loop.
_SECONDS_PER_READING = 0.00005


def simulate(
    scenario: Callable[[Simulator], Awaitable[object]],
    *,
    seeds: Iterable[int] = (0,),
    time_limit: float = 6 * 3600,
    **options: Any,
) -> None:
    """Run `await scenario(sim)` for each seed, in memory and on a mock clock.

    Each has a `trio.run` of its own, and a simulator with the `options` of `open_simulator`. A seed
    repeats its run exactly. An exception comes out with a note of the command that replays it.
    After `time_limit` seconds of the mock clock, that is a TimeoutError.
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
        except BaseException as error:  # pytest's failures and timeouts are no Exception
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
        thread = -1  # a module that was imported meanwhile may have kept `choose`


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
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        file, _, name = test.rpartition(" ")[0].partition("::")  # without " (call)"
        # That is relative to pytest's root, which may lie above.
        candidates = (folder / file for folder in (Path.cwd(), *Path.cwd().parents))
        path = os.path.relpath(next(filter(Path.is_file, candidates), file))
        return shlex.join(["pytest", f"{path}::{name}"])
    return shlex.join(sys.orig_argv)
