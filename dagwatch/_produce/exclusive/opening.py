"""How an exclusive producer comes to hold its topic. It goes in rounds, each on one layout:

1. Survey the active segments, and the ancestors of those that show no epoch.
2. If another producer is attached, "exclusive" fails, "wait" asks again soon, and "fence" goes on.
3. Choose an epoch above all that were seen. It is the time, unless another host's clock was ahead.
4. Take the segments in ring order. At a refusal or a new layout, give all back and begin again.

The survey comes first because step 4 raises epochs, which is final for the holder even if the round
then fails. A topic also looks free while its holder reconnects or moves to a segment's children. So
where there is a sign of a holder, only "fence" takes a topic that has not been free for a moment.
An epoch on an active segment is such a sign only for "wait", or every restart would be delayed.
"""

import math
import time
from collections.abc import Awaitable, Callable, Iterable

import trio

from ..._model.errors import BrokerError, DagwatchError, RequestTimeoutError
from ..._model.layout import Layout, Segment
from ..._model.log import log
from ..._protocol.refusals import exclusive_holder_in, newer_epoch_in
from ..._session.reconnect import GracePeriod
from .claim import EPOCH_STEP, Claim, ClaimedSegment, fenced_error
from .survey import SURVEY_SLOT, Finding, Survey

_POLL_SECONDS = 0.5
# How long a holder may be away before the topic counts as free.
_ABSENCE_SECONDS = 2.0
_REFRESH_SECONDS = 30.0  # how often a waiter asks for the layout
# Rivals that have seen the same epochs must not choose the same, or neither would fence the other.
_EPOCH_JITTER = 1_000_000


class Opening:
    """Wins a claim.

    Args:
        wait_for_sessions: The producer's, which raises if that has stopped.
        on_wait: Is told for whom a waiter waits, in a sentence, each time that it finds out.
    """

    def __init__(
        self,
        claim: Claim,
        wait_for_sessions: Callable[[], Awaitable[None]],
        on_wait: Callable[[str], None],
    ) -> None:
        self._claim, self._wait_for_sessions, self._on_wait = claim, wait_for_sessions, on_wait
        self._has_waited = False
        self._watch, self._status = claim.watch, claim.watch.status
        self._access = claim.options.access
        self._highest_epoch = 0
        self._taken: Segment | None = None  # where another producer was last seen
        self._expects_holder, self._absence = False, GracePeriod()
        self._layout_age = GracePeriod()

    async def run(self) -> None:
        """Return once the producer has every segment.

        Raises:
            ProducerFencedError: The access is "exclusive", and the topic has another producer.
        """
        while not self._claim.won.is_set():
            layout = self._watch.layout
            assert layout is not None
            obstacle = await self._look_for_rivals(layout)
            if obstacle is None or self._access == "fence":
                if self._holder_may_return():
                    await self._pause()
                    continue
                obstacle = await self._take_all(layout)
            if obstacle is not None and self._access != "fence":
                await self._yield_to(obstacle, layout)
        await self._wait_for_sessions()

    async def _look_for_rivals(self, layout: Layout) -> DagwatchError | None:
        """Survey the topic, and return the refusal of a segment that has a producer."""
        if self._taken in layout.active:  # so a waiter costs one request at a time
            assert self._taken is not None
            (finding,) = await self._survey([self._taken])
            if finding.obstacle is not None:
                return finding.obstacle
        found = list(zip(layout.active, await self._survey(layout.active), strict=True))
        self._taken, obstacle = next(
            ((segment, finding.obstacle) for segment, finding in found if finding.obstacle),
            (None, None),
        )
        if self._access == "wait":
            self._expects_holder |= self._highest_epoch > 0
        if obstacle is None or self._access == "fence":
            await self._survey_ancestors(layout, [s for s, finding in found if not finding.epoch])
        return obstacle

    async def _survey_ancestors(self, layout: Layout, segments: list[Segment]) -> None:
        """Find the epoch of a holder that has not reached these segments yet."""
        asked: set[int] = set()
        while ids := {p for s in segments for p in s.parents if p in layout.segments} - asked:
            asked |= ids
            parents = [layout.segments[number] for number in sorted(ids)]
            findings = await self._survey(parents)
            self._expects_holder |= any(finding.epoch for finding in findings)
            segments = [
                s for s, finding in zip(parents, findings, strict=True) if not finding.epoch
            ]

    async def _survey(self, segments: Iterable[Segment]) -> list[Finding]:
        options = self._claim.options
        surveys = [Survey(self._watch, segment, options, SURVEY_SLOT) for segment in segments]
        try:
            for survey in surveys:
                survey.start()
            await self._wait_for_sessions()
        finally:
            for survey in surveys:
                survey.stop()
        await self._wait_for_closes()
        findings = [survey.finding for survey in surveys]
        self._highest_epoch = max([self._highest_epoch, *(each.epoch for each in findings)])
        return findings

    def _holder_may_return(self) -> bool:
        if self._access == "fence" or not self._expects_holder:
            return False
        return not self._absence.has_lasted(_ABSENCE_SECONDS)

    async def _take_all(self, layout: Layout) -> DagwatchError | None:
        """Win the claim, or give all back. Returns the refusal, if a producer was in the way."""
        claim = self._claim
        jitter = self._watch.pool.settings.backoff.rng.randrange(_EPOCH_JITTER)
        claim.epoch = max(time.time_ns(), self._highest_epoch + EPOCH_STEP) + jitter
        self._highest_epoch, claim.refusal = claim.epoch, None

        def has_failed() -> bool:
            return claim.refusal is not None or self._watch.layout is not layout

        async def take(segment: ClaimedSegment) -> None:
            segment.take()
            await self._wait_until(lambda: segment.has_held or has_failed())

        for number in [segment.id for segment in layout.active]:
            if not has_failed():
                await take(claim.segments[number])
        if not has_failed():
            claim.won.set()
            return None
        for segment in list(claim.segments.values()):
            segment.give_back()
        await self._wait_for_closes()
        if claim.refusal is not None and (epoch := newer_epoch_in(claim.refusal)) is not None:
            self._highest_epoch = max(self._highest_epoch, epoch)
            return None
        return claim.refusal

    async def _yield_to(self, obstacle: DagwatchError, layout: Layout) -> None:
        """Fail or wait, unless a fresh layout shows that the refusal came from a sealed segment."""
        self._expects_holder = True
        self._absence.reset()
        if self._access == "wait":
            self._note_wait(obstacle)
            await self._pause()
            return
        self._watch.refresh(str(obstacle))
        await self._wait_for_sessions()
        if self._watch.layout is layout:
            assert isinstance(obstacle, BrokerError)
            advice = 'close that one, or pass access="wait" to follow it or "fence" to evict it'
            message = f"{self._status.topic} has another producer: {obstacle}; {advice}"
            raise fenced_error(message, obstacle.reason)

    def _note_wait(self, obstacle: DagwatchError) -> None:
        holder = exclusive_holder_in(obstacle)
        whom = f"the exclusive producer {holder!r}" if holder else "the shared producers"
        what = f"it waits for {whom} to close"
        if not self._has_waited:
            self._has_waited = True
            log.info("for %s, %s", self._status.name, what)
            self._status.fails_fast = False  # a wait of hours must outlast a broker's restart
        self._on_wait(what)
        # A sealed segment can stay held for ever, so a lost push must not go unnoticed.
        if self._layout_age.has_lasted(_REFRESH_SECONDS):
            self._layout_age.reset()
            self._watch.refresh(what)

    async def _pause(self) -> None:
        seconds = _POLL_SECONDS * self._watch.pool.settings.backoff.rng.uniform(0.5, 1)
        with trio.move_on_after(seconds):
            await self._status.wait_until(lambda: self._status.is_closed)
        await self._wait_for_sessions()

    async def _wait_for_closes(self) -> None:
        """Wait until the brokers have let go of this producer, or it would be in its own way."""
        await self._wait_until(lambda: not self._status.unanswered_closes)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        settings, status = self._watch.pool.settings, self._status
        timeout = settings.connect_timeout + settings.request_timeout
        with trio.move_on_after(timeout if status.fails_fast else math.inf):
            await status.wait_until(lambda: status.is_closed or condition())
        if status.is_closed:
            await self._wait_for_sessions()
        elif not condition():
            raise RequestTimeoutError(f"{status.name} did not open: {status.waiting_for}")
