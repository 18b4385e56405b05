"""What the runs of all scenarios share. Each is work under faults, then calm, then every check.

The first word of a failed assertion names its check.
"""

import itertools
import logging
from contextlib import suppress
from random import Random

import trio

from broker_sim._replay import run_exactly
from tests.support.busy import always_busy, always_in_runs

from .leftovers import count_tasks
from .listening import listening
from .stalls import called_stalled

# A silent connection holds its segments for a minute, and the controller's polls grow slower.
_PATIENCE_SECONDS = 600
# A fault may be noticed this much later, by a keepalive or a question to the broker.
_RECOVERY_SECONDS = 120


class SeededRun:
    name: str  # of the scenario
    fault_names: tuple[str, ...]

    def __init__(self, seed, log_level=logging.WARNING):
        self._log_level = log_level
        self.seed, self.plan = seed, self.draw_plan(seed)
        self.has_begun = self.is_calm = False
        self.over = trio.Event()
        self.sim = None
        self.problems, self.traced, self._misreports = [], [], []
        self._rng, self._names = Random(f"run {seed}"), itertools.count()
        self._actors, self._leaving = [], []

    @staticmethod
    def draw_plan(seed):
        raise NotImplementedError

    @property
    def counts(self):
        """How much it has done, by the name of each thing counted."""
        raise NotImplementedError

    @property
    def is_over(self):
        return self.over.is_set()

    @property
    def faults_injected(self):
        verbs = [
            what.partition("(")[0] for _, what in self.sim.history if not what.endswith("ends")
        ]
        return [verb for verb in verbs if verb in self.fault_names]

    def execute(self):
        async def main():
            await self._main()
            assert count_tasks() == 3, "leftovers: a task has outlived its client"  # two are trio's
            assert not self._misreports, f"health: {self._misreports[0]}"

        try:
            with (
                listening(self, self._log_level),
                always_busy(self.plan.is_busy),
                always_in_runs(self.seed % 2 == 1),
            ):
                run_exactly(main, self.seed)
        except BaseExceptionGroup as group:
            while isinstance(group, BaseExceptionGroup):
                group = group.exceptions[0]
            raise group from None

    def trace(self, *what):
        named = [each.partition(b" ")[0] if isinstance(each, bytes) else each for each in what]
        self.traced.append((trio.current_time(), named))

    def note_log(self, text):
        """A client has logged this."""

    def misreport(self, what):
        self.trace("misreport:", what)
        self._misreports.append(what)

    def story(self):
        faults = [(seconds, ("**", what)) for seconds, what in self.sim.history]
        merged = sorted(faults + self.traced, key=lambda line: line[0])
        return [f"{seconds:11.6f} {' '.join(map(str, what))}" for seconds, what in merged]

    async def _main(self):
        raise NotImplementedError

    def _check_actors(self):
        assert not self.problems, self.problems[0]

    async def _until(self, find_obstacle, patience=_PATIENCE_SECONDS):
        deadline, pause = trio.current_time() + patience, 0.1
        while obstacle := find_obstacle():
            self._check_actors()
            if trio.current_time() > deadline:
                raise TimeoutError(f"convergence: {obstacle}\n{self._describe_actors()}")
            await trio.sleep(pause := min(pause * 1.5, 5))
        self._check_actors()

    async def _until_none_is_stalled(self):
        with suppress(TimeoutError):
            await self._until(lambda: called_stalled(self._actors), _RECOVERY_SECONDS)
        for complaint in called_stalled(self._actors):
            self.misreport(complaint)

    async def _finish_all(self):
        self.over.set()
        for actor in self._actors:
            actor.finish()
        everyone = self._actors + self._leaving
        await self._until(
            lambda: [f"{a.name} has not closed" for a in everyone if not a.gone.is_set()]
        )

    def _describe_actors(self):
        opened = [actor for actor in self._actors if actor.object is not None]
        return "\n".join(f"{each.name}: {each.object.statistics().waiting_for}" for each in opened)
