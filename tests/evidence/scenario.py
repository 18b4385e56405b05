"""The traffic scenario: producers and consumers of all kinds, with no transaction or group."""

import logging
import math
from contextlib import ExitStack, suppress

import trio

import broker_sim
import dagwatch.testing
from broker_sim._chaos import Chaos

from .books import Books
from .leftovers import assert_brokers_are_unused
from .plan import CHAOS, DESTRUCTIVE, OF_CLIENTS, OF_HANDLERS, OF_OPERATORS, TOPIC, draw_plan
from .policies import EXPIRY, LIMITS, NAMESPACE
from .receivers import Member, Reader, Receiver, Watcher
from .seeded_run import SeededRun
from .seeking import settled_messages
from .senders import Sender
from .stalls import Backlogs, called_stalled
from .visitors import Visitor

_PATH = f"{NAMESPACE}/{TOPIC}"
_MOST_MEMBERS = 4
_OWN_FAULTS = (*DESTRUCTIVE, *OF_CLIENTS, *OF_HANDLERS, *OF_OPERATORS)
# Under gentle faults alone, nothing but a pause makes anybody wait for longer.
_GENTLE_WAIT_SECONDS = 15
# The others claim what a consumer cannot tell from a message of another client, and never skips.
_DAMAGE = ("checksum", "payload", "count_high", "count_low", "count_zero", "size")


class Run(SeededRun):
    name = "traffic"
    draw_plan = staticmethod(draw_plan)
    fault_names = (*CHAOS, *_OWN_FAULTS, "add_partitions", "migrate")

    def __init__(self, seed, log_level=logging.WARNING):
        super().__init__(seed, log_level)
        self.books = self.checkpoint = self._chaos = None
        self.backlogs, self.last_seek = Backlogs(self), -math.inf
        self.busy_keys, self._first_segments = {}, 0

    @property
    def counts(self):
        return {"messages": len(self.books.sent)}

    @property
    def segments_ever(self):
        return self._lineage().next_id

    @property
    def has_changed_layout(self):
        return self.segments_ever > self._first_segments

    def note_log(self, text):
        self.books.has_warned_of_duplicates |= "may be stored twice" in text

    def ambush(self):
        """Faults matter most while a send is under way, where chance alone seldom puts them."""

        def strike():
            for _ in range(0 if self.is_calm else self._rng.randint(1, 2)):
                self._chaos.inject_one()

        if self._chaos and self._rng.random() < self.plan.ambush:
            under_way = 1.5 * self.plan.simulator["storage_delay"] + self.plan.latency
            self.sim._cluster.env.call_later(self._rng.random() * under_way, strike)

    async def _main(self):
        plan = self.plan
        tokens = {plan.role: math.inf} if plan.role else None
        async with broker_sim.open_simulator(
            seed=self.seed, in_memory=True, tokens=tokens, **plan.simulator
        ) as self.sim:
            self.books = Books(self.sim, plan)
            if plan.policies:
                self.sim.set_policies(NAMESPACE, **plan.policies)
            if plan.classic:
                self.sim.create_classic(TOPIC, plan.classic.partitions)
            else:
                self.sim.create(TOPIC, plan.segments)
            self._first_segments = self.segments_ever
            async with trio.open_nursery() as self._nursery:
                await self._begin()
                await self._storm()
                await self._calm()
                await self._finish_all()
                self.books.check()
            await trio.sleep(1)
            assert_brokers_are_unused(self.sim)

    async def _begin(self):
        plan = self.plan
        # Subscriptions first, since nothing keeps a sealed segment for one that is yet to come.
        first = [self._new_receiver(kind) for kind in plan.kinds]
        first += [Watcher(self, "watch")] * (self._rng.random() < 0.15)
        first += [Sender(self, f"p{n}") for n in range(plan.producers)]
        for actor in first:
            self._actors.append(actor)
            await self._nursery.start(actor.live)
        self.has_begun = True

    async def _storm(self):
        plan, own = self.plan, self.plan.among(_OWN_FAULTS)
        with ExitStack() as weather:
            if plan.latency:
                weather.enter_context(self.sim.latency(plan.latency))
            self._chaos = Chaos(self.sim, TOPIC, plan.among(CHAOS), plan.interval * 1.5)
            self._chaos.start()
            weather.callback(self._chaos.stop)
            if "limit" in own:
                weather.callback(self._lift, *LIMITS)
            for step in range(plan.steps):
                if plan.visitor and step == plan.steps // 2:
                    self._start(Visitor(self, plan.visitor))
                await trio.sleep(self._rng.expovariate(1) * plan.interval)
                self._check_actors()
                if plan.classic:
                    self._advance_classic(step)
                if own and self._rng.random() < 0.7:
                    await self._strike(self._rng.choice(own))
        self.is_calm = True

    def _advance_classic(self, step):
        classic = self.plan.classic
        if step == classic.growth_step and classic.partitions_later > classic.partitions:
            self.sim.add_partitions(TOPIC, classic.partitions_later)
        if step == classic.migration_step:
            self.sim.migrate(TOPIC)

    async def _calm(self):
        if EXPIRY in self.plan.policies:  # so that members look at segments that have no cursor
            await trio.sleep(self.plan.lull - 5)
            self.sim.unload(TOPIC)
        with suppress(TimeoutError):  # the books say more about why
            await self._until(lambda: self._unflushed() or self.books.is_owed_messages)
        assert not (stuck := self._unflushed()), f"outcome: {stuck}"
        try:
            self.books.check()
        except AssertionError as verdict:
            verdict.add_note(self._describe_actors())
            raise
        await self._until(self._complaints)
        await self._until(self._unacknowledged)
        if "drop" in self.plan.faults:  # an idle client cannot know of a push that it never got
            self.sim._cluster._notify(_PATH)
        await self._until(self._behind)
        await self._until_none_is_stalled()

    async def _strike(self, fault):
        if fault in DESTRUCTIVE:
            with suppress(ValueError):  # there is nothing of that kind to destroy just now
                self._destroy(fault)
        elif fault == "seek":
            self._seek(self._rng.choice(sorted(self._subscriptions())))
        elif fault == "limit":
            self._impose(self._rng.choice(LIMITS))
        else:
            await self._strike_actor(fault)

    def _destroy(self, fault):
        rng, segments = self._rng, list(self._lineage().segments)
        # A migrated partition is sealed a little later, and until then has writes under way.
        logs = self.sim._cluster.logs_of(_PATH).values()
        is_migrating = any(log.segment and log.segment.sealed and not log.sealed for log in logs)
        if is_migrating and fault in ("prune", "prune_drained"):
            return
        if fault == "trim":
            self.books.destroy(fault, rng.choice(segments), keep=rng.randint(0, 1))
        elif fault == "prune":
            self.books.destroy(fault, segments[0])
        elif fault == "corrupt":
            entry, kind = -rng.randint(1, 2), rng.choice(_DAMAGE)
            if self.plan.has_chunks and rng.random() < 0.5:  # the only kind that a chunk takes
                kind = "checksum"
            self.books.destroy(fault, rng.choice(segments[-3:]), entry, kind=kind)
        # Just after a migration, nothing yet keeps the old partitions for a subscription.
        elif self._are_all_registered():
            self.books.destroy(fault)

    def _seek(self, kind):
        subscription, logs = self.plan.subscription(kind), self.sim._cluster.logs_of(_PATH)
        members = [each for each in self._actors + self._leaving if isinstance(each, Member)]
        consumers = [each.object for each in members if each.kind == kind and each.object]
        messages = settled_messages(logs, subscription, consumers)
        if any(subscription in log.cursors for log in logs.values()):  # which can expire
            self.sim.seek(TOPIC, subscription, "earliest")
            self.books.note_seek(kind, *messages)
            self.last_seek = trio.current_time()

    def _impose(self, limit):
        self.sim._history.note(f"limit({limit})")
        self.sim.set_policies(NAMESPACE, **{limit: 1})
        seconds = self._rng.choice([1, 3, 10]) * self.plan.interval
        self.sim._cluster.env.call_later(seconds, lambda: self._lift(limit))

    def _lift(self, *limits):
        self.sim.set_policies(NAMESPACE, **dict.fromkeys(limits))

    async def _strike_actor(self, fault):
        rng, sim = self._rng, self.sim
        target = rng.choice(self._actors if fault == "force_close" else self._receivers())
        if target.object is None:
            return
        sim._history.note(f"{fault}({target.name})")
        if fault == "force_close":
            with suppress(dagwatch.ClosedError):  # it has failed a check, which this must not hide
                await dagwatch.testing.force_close(target.object)
        elif fault == "pause":
            self._nursery.start_soon(target.pause, rng.choice([1, 5]) * self.plan.interval)
        elif fault == "stall":
            target.next_stall = rng.choice([1, 5])
        elif fault == "hang":
            target.next_stall = rng.choice([8, 20, 100])
        elif fault in ("fail", "postpone", "reject"):
            target.next_failures = [fault] * rng.randint(1, 3)
        else:
            self._change_members(fault, target)

    def _change_members(self, fault, target):
        fellows = [each for each in self._receivers() if each.kind == target.kind]
        is_reader = target.kind == "checkpoint"
        if fault == "join" and not is_reader:
            if len(fellows) < _MOST_MEMBERS:
                self._start(self._new_receiver(target.kind))
            return
        self._actors.remove(target)
        self._leaving.append(target)
        if fault == "crash":
            target.scope.cancel()
        else:
            target.finish()
        if len(fellows) == 1:
            self._start(self._new_receiver(target.kind), after=target if is_reader else None)

    def _start(self, actor, after=None):
        async def live():
            if after:
                await after.gone.wait()
            await actor.live()

        self._actors.append(actor)
        self._nursery.start_soon(live)

    def _new_receiver(self, kind):
        return (Reader if kind == "checkpoint" else Member)(
            self, f"{kind}{next(self._names)}", kind
        )

    def _receivers(self):
        return [actor for actor in self._actors if isinstance(actor, Receiver)]

    def _check_actors(self):
        super()._check_actors()
        for receiver in self._receivers():
            if receiver.object is not None:
                receiver.check_budget()
        for actor in self._actors:
            if actor.object is not None:
                actor.check_health()
        if not self.is_over:
            self.backlogs.check(self._receivers(), self._leaving)
        if self.plan.is_gentle and not (self.plan.policies or "pause" in self.plan.faults):
            for complaint in called_stalled(self._actors, _GENTLE_WAIT_SECONDS):
                self.misreport(complaint)

    def _are_all_registered(self):
        registered = self.sim._cluster.topic(_PATH).registered
        return all(self.plan.subscription(kind) in registered for kind in self._subscriptions())

    def _unflushed(self):
        senders = [actor for actor in self._actors if isinstance(actor, Sender)]
        return [f"{s.name} waits: {s.object.statistics()}" for s in senders if not s.is_flushed]

    def _complaints(self):
        visitors = [actor for actor in self._actors if isinstance(actor, Visitor)]
        return list(filter(None, (visitor.complaint for visitor in visitors)))

    def _unacknowledged(self):
        expires = EXPIRY in self.plan.policies
        return [
            f"{name} has a backlog of {log.backlog(name)} in segment {number}"
            for name in sorted(map(self.plan.subscription, self._subscriptions()))
            for number, log in self.sim._cluster.logs_of(_PATH).items()
            # The cursor on a drained segment has no consumer, so it expires.
            if log.backlog(name) and not (expires and log.sealed and name not in log.cursors)
        ]

    def _behind(self):
        last = {number: each.sealed for number, each in self._lineage().segments.items()}
        for actor in self._actors:
            if actor.object is None or not actor.object.statistics().connected:
                return f"{actor.name} is not connected"
            layout = actor.object._session.layout
            if {number: each.sealed for number, each in layout.segments.items()} != last:
                return f"{actor.name} stays at epoch {layout.epoch}"
        return None

    def _subscriptions(self):
        return set(self.plan.kinds) - {"checkpoint"}

    def _lineage(self):
        return self.sim._cluster.lineage_for_classic_name(_PATH)
