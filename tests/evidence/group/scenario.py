"""One seeded run of a checkpoint group."""

from ..fleet.feed import INPUT
from ..fleet.scenario import FleetRun
from .books import Books
from .member import Member
from .plan import draw_plan


class GroupRun(FleetRun):
    name = "group"
    draw_plan = staticmethod(draw_plan)
    fault_names = (*FleetRun.fault_names, "prune", "store_failure")

    @property
    def counts(self):
        return {"messages": len(self.feed.inputs), "repeats": self.books.repeats}

    def _prepare(self):
        self.books = Books(self)

    def _new_process(self, name):
        return Member(self, name)

    def _strike_otherwise(self, fault, target):
        if fault == "store_failure":
            self.sim._history.note(f"{fault}({target.name})")
            target.store.next_failures = self._rng.randint(1, 3)
            return
        oldest = next(iter(self.feed.segments.values()))
        may_go = oldest.sealed if fault == "prune" else self.books.is_finished(oldest.id)
        # Until the store has a record, a new member cannot know that the group began before it.
        if may_go and self.books.records:
            self.feed.note_lineage()
            self.books.note_pruned(oldest.id)
            self.sim.prune(INPUT, oldest.id)

    async def _converge(self):
        await self._until(
            lambda: [
                f"the record of segment {each.id} is not finished"
                for each in self.feed.segments.values()
                if each.sealed and not self.books.is_finished(each.id)
            ]
        )
