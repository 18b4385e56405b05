"""One seeded run of a transactional copier."""

import gc
from collections import Counter

import trio

from ..fleet.feed import INPUT
from ..fleet.plan import RELOADS
from ..fleet.scenario import FleetRun
from ..plan import CHAOS
from .books import OUTPUT, Books
from .plan import MISHAPS, draw_plan
from .worker import SUBSCRIPTION, Worker

# A client repeats an abort for so long, in case a send or an ack has reached its broker after it.
_REPEATED_ABORT_SECONDS = 40


class CopierRun(FleetRun):
    name = "copier"
    draw_plan = staticmethod(draw_plan)
    fault_names = (*FleetRun.fault_names, *MISHAPS)

    @property
    def counts(self):
        outcomes = Counter(attempt.outcome for attempt in self.books.attempts)
        return {"messages": len(self.feed.inputs), "repeats": self.books.repeats, **outcomes}

    def _prepare(self):
        self.sim.create(OUTPUT, self.plan.output_segments)
        self.books = Books(self)

    def _new_process(self, name):
        return Worker(self, name)

    def _chaos_by_topic(self):
        faults = self.plan.among(CHAOS)
        spared = () if self.plan.reloads_input else RELOADS
        return {INPUT: [fault for fault in faults if fault not in spared], OUTPUT: faults}

    def _strike_otherwise(self, fault, target):
        if fault == "unload_input":
            self.sim.unload(INPUT)
        else:
            self.sim._history.note(f"{fault}({target.name})")
            target.next_mishaps.append(fault)

    async def _converge(self):
        await self._until(self._unsettled)
        has_aborted = any(attempt.outcome != "committed" for attempt in self.books.attempts)
        await trio.sleep(_REPEATED_ABORT_SECONDS if has_aborted else 1)
        await self._until(self._unsettled)
        gc.collect(0)
        for worker in self._actors:
            # A producer keeps the options of its last send, and with them that transaction.
            kept = list(worker.transactions)
            assert len(kept) <= 1, f"leftovers: {worker.name} keeps {len(kept)} transactions"

    def _unsettled(self):
        if count := self.sim.open_transactions:
            return f"{count} transactions are open"
        if count := self.sim.backlog(INPUT, SUBSCRIPTION):
            return f"there is a backlog of {count}"
        for worker in self._actors:
            if worker.awaits_the_coordinator:
                return f"{worker.name} waits for the transaction coordinator"
            consumer, producer = worker.object.statistics(), worker.producer.statistics()
            if consumer.unacked or consumer.buffered_bytes or producer.pending_bytes:
                return f"{worker.name} still holds messages: {consumer}, {producer}"
        return None
