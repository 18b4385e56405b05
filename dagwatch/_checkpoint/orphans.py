"""Notices active segments that no member of a checkpoint group reads.

Once a stream consumer has joined under the group's name, the controller treats the group as a
stream. It then assigns a sealed segment until its subscription is drained, which readers never do,
and never assigns the children. No member can tell that from its own assignment.

So a member that is assigned a finished segment now and then tries the fences of its descendants.
It only reports what it finds. If it took such a segment, it would not know when to give it back.
"""

from collections.abc import Callable, Iterator

import trio

from .._consume.blockers import Blocker
from .._consume.options import SubscriptionOptions
from .._model.layout import Segment, ancestors, descendants
from .._model.log import log
from .._topic.dag_watch import DagWatch
from .fence import Fence

# Longer than the controller's grace period, for which a crashed member's segments have no reader.
_INTERVAL_SECONDS = 120.0
_PROBE_SECONDS = 5.0

_ORPHANED = (
    "no member reads segment {}; unless a Java member has it, a stream consumer has joined under "
    "the group's name, so give that another and restart all members together"
)


class OrphanCheck:
    """Finds the active segments whose fences, and whose ancestors', are free twice in a row.

    Args:
        finished: The segments that are known to be finished. The caller keeps it up to date.
        assigned: Returns the segments that are assigned to this member.
    """

    def __init__(
        self,
        watch: DagWatch,
        options: SubscriptionOptions,
        finished: set[int],
        assigned: Callable[[], set[int]],
    ) -> None:
        self._watch, self._options = watch, options
        self._finished, self._assigned = finished, assigned
        self._orphans: set[int] = set()
        self._scope = trio.CancelScope()

    def start(self) -> None:
        self._watch.pool.start_soon(self._run)

    def stop(self) -> None:
        self._scope.cancel()

    def blockers(self) -> Iterator[Blocker]:
        for segment_id in sorted(self._orphans - self._assigned()):
            yield Blocker(
                ("orphan", segment_id), None, _ORPHANED.format(segment_id), is_logged=True
            )

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        suspects: set[int] = set()
        with self._scope:
            while True:
                await trio.sleep(_INTERVAL_SECONDS)
                unread = await self._find_unread()
                if new := (unread & suspects) - self._orphans:
                    log.warning("%s: %s", self._watch.status.name, _ORPHANED.format(min(new)))
                self._orphans, suspects = unread & suspects, unread
                self._watch.status.wake()

    async def _find_unread(self) -> set[int]:
        layout, assigned = self._watch.layout, self._assigned()
        assert layout is not None
        others = descendants(layout, assigned & self._finished) - assigned
        unread = set()
        for segment in (each for each in layout.active if each.id in others):
            for segment_id in [
                segment.id,
                *sorted(ancestors(layout, [segment.id]) - self._finished),
            ]:
                if not await self._is_free(layout.segments[segment_id]):
                    break
            else:
                unread.add(segment.id)
        return unread

    async def _is_free(self, segment: Segment) -> bool:
        group, name, status = self._options.subscription, self._options.name, self._watch.status
        fence = Fence(self._watch, segment, group, name, lambda: None, status.wake)
        fence.start()
        try:
            with trio.move_on_after(_PROBE_SECONDS):
                await status.wait_until(lambda: fence.is_attached or fence.is_taken)
            return fence.is_attached
        finally:
            fence.stop()
