"""Says what a replay will do, does it, and says how far it got.

Each batch of letters is sent, then its receipts are awaited, and only then are the stored ones
acknowledged. So however it ends, no letter is lost, and at most one batch is sent again by the next
run. A signal lets the batch under way finish.
"""

import json
from collections import Counter
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, NamedTuple

import click

from ..._admin.stalls import enumerate_briefly
from ..._cursors.entries import StoredMessage
from ..._dead_letters.properties import Origin
from ..._dead_letters.subscription import SubscriptionCreator
from ..._model.errors import DagwatchError, SchemaError, SendError
from ..._model.message_id import MessageId
from ..._produce.copies import Copier, Copy
from ..._produce.producer import Receipt
from ..copying import open_copier
from ..output import one_line, print_line, warn
from ..progress import progress_bar
from ..shutdown import Shutdown
from ..streams import write_lines
from .listing import count_letters
from .plan import Plan, Request, Target, make_plan
from .waiting import Letters

_MOST_LISTED = 5


class _Send(NamedTuple):
    letter_id: MessageId
    target: Target
    receipt: Receipt


class Replay:
    """One run of `dagwatch dead-letters replay`. Call `report` after `run`, however that ends."""

    def __init__(self, request: Request, shutdown: Shutdown) -> None:
        self._request, self._shutdown = request, shutdown
        self._plan = Plan()
        self._copiers: dict[Target, Copier] = {}
        self._has_begun = self._is_stopping = False
        self._replayed: Counter[Target] = Counter()
        self._last: MessageId | None = None  # the highest id that is replayed
        self._in_doubt = 0  # letters that may be stored, and whose ack is not confirmed

    async def run(self, letters: Letters) -> None:
        plan = self._plan = await make_plan(letters, self._request)
        await self._announce(letters)
        objections = list(filter(None, (target.objection() for target in plan.targets)))
        if objections and not self._request.all_subscriptions:
            raise click.ClickException(
                f"nothing was replayed: {one_line('; '.join(objections))}. Add "
                "--all-subscriptions to go ahead, or send the letters elsewhere with --to"
            )
        if plan.routes and not self._request.dry_run:
            async with AsyncExitStack() as stack:
                await self._prepare(letters, stack)
                await self._send_all(letters)
            if self._is_stopping:
                return
            if self._last is not None:
                await self._confirm(letters, self._last)
            if gone := plan.count - self._replayed.total():
                raise click.ClickException(
                    f"{count_letters(gone)} left {letters.place} before this run came to them; "
                    "another run or consumer has taken them, or the broker has let them expire"
                )
        if staying := sum(map(len, plan.staying.values())):
            raise click.ClickException(f"{count_letters(staying)} cannot be replayed")
        if not (plan.routes or self._request.ids):
            await letters.say_that_none_waits()

    def report(self) -> None:
        if not self._has_begun:
            if self._shutdown.signal:
                warn("stopped; nothing was replayed")
            return
        plan = self._plan
        # This comes first, since it must get out even if standard output is closed.
        if self._in_doubt:
            warn(
                f"{count_letters(self._in_doubt)} may have been sent without being acknowledged, "
                "and the next run would then send them a second time"
            )
        counts = self._replayed
        if left := plan.count - counts.total():
            warn(f"this run has not replayed {left:,} of its {count_letters(plan.count)}")
        for target in plan.targets:
            print_line(
                f"replayed {count_letters(counts[target])} to {target.topic}",
                {"event": "replayed", "to": str(target.topic), "letters": counts[target]},
                as_json=self._request.as_json,
            )

    async def _announce(self, letters: Letters) -> None:
        request, plan = self._request, self._plan
        will = "would" if request.dry_run else "will"
        lines: list[tuple[str | None, dict[str, Any]]] = []
        for target in plan.targets:
            names = None if isinstance(target.subscriptions, str) else target.subscriptions
            readers = (
                "every subscription"
                if names is None
                else enumerate_briefly([repr(name) for name in names], _MOST_LISTED)
            )
            text = f"{will} send {count_letters(target.count)} to {target.topic}"
            facts = {
                "event": "plan",
                "topic": str(letters.topic),
                "subscription": letters.subscription,
                "creates_subscription": not letters.exists,
                "to": str(target.topic),
                "letters": target.count,
                "subscriptions": names,
                "dry_run": request.dry_run,
            }
            lines.append((f"{text}, for {readers}" if readers else text, facts))
            if not readers:
                warn(f"{target.topic} has no subscription, so only its retention keeps them")
        for why, ids in plan.staying.items():
            named = enumerate_briefly([str(each) for each in ids], _MOST_LISTED)
            warn(f"{will} leave {named}: {why}")
            lines.append((None, {"event": "left", "ids": list(map(str, ids)), "reason": why}))
        if request.as_json:
            await write_lines([json.dumps(facts) for _, facts in lines])
        elif plan.targets:
            where = f"{letters.subscription!r} of {letters.topic}"
            where += "" if letters.exists else f", which it {will} create"
            texts = [
                *(text for text, _ in lines if text),
                f"{will} then acknowledge each in {where}",
            ]
            await write_lines([one_line(text) for text in texts])

    async def _prepare(self, letters: Letters, stack: AsyncExitStack) -> None:
        """Open the producers and settle the schemas, so that a refusal comes before any send."""
        client, hashing = letters.client, self._request.classic_hashing
        for target in self._plan.targets:
            opening = open_copier(client, str(target.topic), classic_hashing=hashing)
            try:
                copier = self._copiers[target] = await stack.enter_async_context(opening)
                for schema in (each.schema for each in self._plan.routes if each.target is target):
                    if schema is not None:
                        await copier.register(schema)
                    else:
                        async with client.open_producer(str(target.topic)):
                            pass
            except SchemaError as error:
                raise click.ClickException(f"nothing was replayed: {error}") from None
        if not letters.exists:
            creator = SubscriptionCreator(client._pool, letters.topic, letters.admin)
            try:
                await creator.create(letters.subscription, unless_there_is_another=False)
            except DagwatchError as error:  # the replay itself creates the cursors that it needs
                warn(f"{letters.subscription!r} may not keep later letters: {error}")

    async def _send_all(self, letters: Letters) -> None:
        def stop() -> None:
            self._is_stopping = True

        self._has_begun, self._shutdown.on_stop = True, stop
        total = self._plan.count
        with progress_bar("replayed", total=total) as advance:
            async with aclosing(letters.backlog.batches(to_acknowledge=True)) as batches:
                async for batch in batches:
                    if self._is_stopping:
                        return
                    before = self._replayed.total()
                    await self._send(letters, batch)
                    done = self._replayed.total()
                    advance(done - before, done)
                    if self._is_stopping or done == total:
                        return

    async def _send(self, letters: Letters, batch: list[StoredMessage]) -> None:
        sends: list[_Send] = []
        failures: dict[MessageId, Exception] = {}
        for letter in batch:
            if letter.message is None or (route := self._plan.route_of(letter.id)) is None:
                continue
            copy = Copy.of(letter.message, route.schema)
            own = Origin.of(copy.properties).own_properties(copy.properties)
            try:
                receipt = self._copiers[route.target].add(
                    copy._replace(properties=own, deliver_at_ms=None)
                )
            except (ValueError, DagwatchError) as error:
                failures[letter.id] = error
                break
            sends.append(_Send(letter.id, route.target, receipt))
        self._in_doubt = len(sends)
        stored = await self._wait_for_receipts(sends, failures)
        if ids := [each.letter_id for each in stored]:
            await letters.backlog.acknowledge(ids)
            self._last = ids[-1]
        self._replayed.update(each.target for each in stored)
        self._in_doubt -= len(stored)
        if failures:
            first = min(failures)
            raise click.ClickException(f"stopped at the letter {first}: {failures[first]}")

    async def _wait_for_receipts(
        self, sends: list[_Send], failures: dict[MessageId, Exception]
    ) -> list[_Send]:
        """Return the sends that are stored, and add the others to `failures`."""
        with suppress(DagwatchError):  # only then is each one asked, which costs far more
            for target in {each.target for each in sends}:
                await self._copiers[target].flush()
            return sends
        for each in sends:
            try:
                await each.receipt.wait()
            except DagwatchError as error:
                failures[each.letter_id] = error
                self._in_doubt -= isinstance(error, SendError) and not error.maybe_stored
        return [each for each in sends if each.letter_id not in failures]

    async def _confirm(self, letters: Letters, last: MessageId) -> None:
        """Read the backlog again, since a broker can confirm an ack and drop it."""
        first = None
        async with aclosing(letters.backlog.batches()) as batches:
            async for batch in batches:
                for each in batch:
                    if route := self._plan.route_of(each.id):
                        first = first or each.id
                        self._replayed[route.target] -= 1
                        self._in_doubt += 1
                if batch and batch[-1].id >= last:
                    break
        if first is not None:
            raise click.ClickException(f"the broker has not kept the ack of {first}")
