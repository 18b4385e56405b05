"""Whoever has work and makes no progress must say so, and nobody else may.

The true ages come from what the applications did and the brokers stored, never from the client.
"""

import trio

from .plan import TOPIC

# As docs/health.md states them: a consumer's ages are sampled, and a short wait has no sentence.
RESOLUTION_SECONDS, _UNEXPLAINED_SECONDS = 1, 1
# What a consumer cannot know of: a silent connection, which may be another's, or a lost push.
_UNKNOWABLE_SECONDS = 75
_EPSILON = 1e-6


def expect_stall(actor, since, why, resolution=0):
    """The run raises what this finds only at its end, since any other failure says more."""
    age, now = trio.current_time() - since, actor.object.statistics()
    if now.stalled_for < age - resolution - _EPSILON:
        actor.run.misreport(f"{actor.name} says {now.stalled_for:.2f} s, but {why} for {age:.2f} s")
    elif not now.waiting_for and now.stalled_for > _UNEXPLAINED_SECONDS + _EPSILON:
        actor.run.misreport(f"{actor.name} says {now.stalled_for:.2f} s, and not why")


def called_stalled(actors, seconds=0):
    """A complaint for each actor that says that it has been stalled for longer."""
    states = [(each.name, each.object.statistics()) for each in actors if each.object is not None]
    return [
        f"{name} is called stalled for {now.stalled_for:.2f} s: {now.waiting_for}"
        for name, now in states
        if now.stalled_for > seconds
    ]


class Backlogs:
    """Since when each kind of consumer has been owed a stored message, and has handled none.

    This covers causes that no application sees. Some consumer of that kind must own up to them.
    """

    def __init__(self, run):
        self._run, self._since = run, {}
        self._handled = {kind: set() for kind in run.plan.kinds}

    def has_handled(self, kind, value):
        return value in self._handled[kind]

    def note_handled(self, kind, value):
        self._handled[kind].add(value)
        self._since.pop(kind, None)

    def check(self, receivers, leaving):
        run, now = self._run, trio.current_time()
        stored = {each.value for each in run.sim.messages(TOPIC)} - run.books.destroyed_values
        for kind, handled in self._handled.items():
            group = [each for each in receivers if each.kind == kind]
            if stored <= handled or not all(each.can_see_a_stall for each in group):
                self._since.pop(kind, None)
            elif (since := self._since.setdefault(kind, now)) < now - _UNKNOWABLE_SECONDS:
                group += [each for each in leaving if each.kind == kind]
                worst = max(group, key=lambda each: each.object.statistics().stalled_for)
                expect_stall(worst, since, f"no {kind} has advanced", _UNKNOWABLE_SECONDS)
