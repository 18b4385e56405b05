"""A run in which the input topic is fed, while its processes come and go under faults."""

import gc
import logging
from contextlib import ExitStack, suppress

import trio

import broker_sim
import dagwatch.testing
from broker_sim._chaos import Chaos
from broker_sim._faults import path_of

from ..leftovers import assert_brokers_are_unused
from ..plan import CHAOS
from ..seeded_run import SeededRun
from .feed import INPUT, Feed
from .host import dialling_from_hosts
from .plan import DEATHS, OF_PROCESSES

_MOST_PROCESSES = 3
# Two of a broker's keepalive intervals, after which it has dropped a dead host's connections.
_DEAD_CONNECTION_SECONDS = 61


class FleetRun(SeededRun):
    fault_names = (*CHAOS, *OF_PROCESSES)

    def __init__(self, seed, log_level=logging.WARNING):
        super().__init__(seed, log_level)
        self.feed = self.books = self.nursery = None
        self._chaos = []

    def trace(self, *what):
        # An error's traceback would keep alive what the check for leftovers looks for.
        is_told = self._log_level == logging.DEBUG
        super().trace(*(map(str, what) if is_told else ()))

    def trace_command(self, name, command):
        if self._log_level == logging.DEBUG:
            self.trace(name, ">", type(command).__name__, *str(command).split())

    def ambush(self, process):
        """Perhaps strike now, or while a request that is being sent is under way."""
        rng, plan = self._rng, self.plan

        def strike():
            if not self.is_calm and process in self._actors:
                self._strike(rng.choice([*plan.faults, *plan.aimed_faults * 3]), process)

        if self._chaos and rng.random() < plan.ambush:
            if rng.random() < 0.4:
                strike()
            else:
                under_way = 1.5 * plan.simulator["storage_delay"] + plan.latency
                self.sim._cluster.env.call_later(rng.random() ** 2 * under_way, strike)

    # What each scenario fills in.

    def _prepare(self):
        """Set `books`, and create whatever else the processes need."""
        raise NotImplementedError

    def _new_process(self, name):
        raise NotImplementedError

    def _chaos_by_topic(self):
        return {INPUT: self.plan.among(CHAOS)}

    def _strike_otherwise(self, fault, target):
        raise NotImplementedError

    async def _converge(self):
        """Wait for what must follow once every input has been dealt with."""

    # The run.

    def execute(self):
        # All that the run makes then stays in the youngest generation, which is quick to collect.
        gc.disable()
        try:
            super().execute()
        finally:
            gc.enable()

    async def _main(self):
        plan = self.plan
        opening = broker_sim.open_simulator(seed=self.seed, in_memory=True, **plan.simulator)
        async with opening as self.sim:
            self.sim.create(INPUT, plan.segments)
            self.feed = Feed(self.sim, self._rng, plan.keys)
            self._prepare()
            with dialling_from_hosts():
                async with trio.open_nursery() as self.nursery:
                    for _ in range(plan.processes):
                        await self.nursery.start(self._add_process().live)
                    self.has_begun = True
                    await self._storm()
                    await self._calm()
                    await self._finish_all()
            self.books.check()
            await trio.sleep(_DEAD_CONNECTION_SECONDS if "power_loss" in plan.faults else 1)
            assert_brokers_are_unused(self.sim)

    async def _storm(self):
        plan, rng = self.plan, self._rng
        own = [fault for fault in plan.faults if fault not in CHAOS]
        with ExitStack() as weather:
            if plan.latency:
                weather.enter_context(self.sim.latency(plan.latency))
            by_topic = {topic: each for topic, each in self._chaos_by_topic().items() if each}
            for topic, faults in by_topic.items():
                chaos = Chaos(self.sim, topic, faults, plan.interval * 1.5 * len(by_topic))
                self._chaos.append(chaos)
                chaos.start()
                weather.callback(chaos.stop)
            for _ in range(plan.steps):
                if plan.has_aborted_input and rng.random() < 0.5:
                    self.feed.append_aborted()
                self.feed.append_some()
                await trio.sleep(rng.expovariate(1) * plan.interval)
                self._check_actors()
                if own and rng.random() < 0.7:
                    self._strike(rng.choice(own), rng.choice(self._actors))
        self.is_calm = True

    async def _calm(self):
        self.feed.append_to_every_key()  # so that every segment must work in the end
        with suppress(TimeoutError):  # the books say more about why
            await self._until(self.books.missing)
        try:
            self.books.check()
        except AssertionError as verdict:
            verdict.add_note(self._describe_actors())
            raise
        if "drop" in self.plan.faults:  # an idle client cannot know of a push that it never got
            for topic in self._chaos_by_topic():
                self.sim._cluster._notify(path_of(topic))
        await self._until(lambda: [f"{a.name} is not open" for a in self._actors if not a.object])
        await self._converge()
        await self._until_none_is_stalled()

    def _strike(self, fault, target):
        if fault in CHAOS:
            self._rng.choice(self._chaos).inject_one()
        elif fault not in OF_PROCESSES:
            self._strike_otherwise(fault, target)
        elif target.object is not None:
            self.sim._history.note(f"{fault}({target.name})")
            self._strike_process(fault, target)

    def _strike_process(self, fault, target):
        rng, interval = self._rng, self.plan.interval
        if fault == "join":
            if len(self._actors) < _MOST_PROCESSES:
                self.nursery.start_soon(self._add_process().live)
        elif fault == "reset":
            target.host.reset()
        elif fault == "isolate":
            self.nursery.start_soon(target.host.isolate, rng.choice([0, 1, 3, 10]) * interval)
        elif fault == "stall":
            target.next_stall = rng.choice([1, 5, 20])
        elif fault == "pause":
            self.nursery.start_soon(target.pause, rng.choice([1, 5]) * interval)
        elif fault == "force_close":
            self.nursery.start_soon(_force_close, target.object)
        else:
            self._remove(fault, target)

    def _remove(self, fault, target):
        self._actors.remove(target)
        self._leaving.append(target)
        if fault == "leave":
            target.finish()
        else:
            target.scope.cancel()
        if fault in DEATHS:
            target.host.kill() if fault == "sigkill" else target.host.lose_power()
        if not self._actors or self._rng.random() < 0.5:
            self.nursery.start_soon(self._succeed, target, self._add_process())

    async def _succeed(self, predecessor, successor):
        if not predecessor.host.is_dead:
            await predecessor.gone.wait()
        if self.plan.keeps_names:
            successor.member_name = predecessor.member_name
        await trio.sleep(self._rng.choice([0, 0, 1]) * self.plan.interval)
        await successor.live()

    def _add_process(self):
        self._actors.append(process := self._new_process(f"p{next(self._names)}"))
        return process


async def _force_close(consumer):
    with suppress(dagwatch.ClosedError):
        await dagwatch.testing.force_close(consumer)
