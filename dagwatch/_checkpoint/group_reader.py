"""The topic of a checkpoint group's member: which segments it claims, and what it waits for.

The controller deals out all segments, sealed ones too, and knows nothing of positions or of order.
Those pass through the store, which has a record for each segment:

    0 (sealed) --+--> 1      Member a is assigned 0 and 2, and member b is assigned 1. Both wait
                 +--> 2      for the record of 0 to be finished. a writes that, and b polls for it.

So a member claims an assigned segment (`claim.py`) once the records of its ancestors are finished.

An ancestor can be left without a reader: its owner has died or is a Java client, the controller no
longer assigns it, or a stale save has undone its finished flag. So a member also claims an awaited
ancestor whose record stands still. The fence makes that safe, and refuses it if there is a reader.

A pruned segment has no fence, and the layout no longer links it to its children. So until its
record is finished it holds back every newer segment that has not begun. If that record stands
still, a member that waits reports the gap, and then finishes the record itself.

Nothing here calls the store. `reconcile` works out what is due, and `store_access.py` has the
caller's next receive do that.
"""

from collections.abc import Iterator

import trio

from .._consume.assignment import ControllerAssignment
from .._consume.blockers import Blocker
from .._consume.losses import PRUNED
from .._consume.options import SubscriptionOptions
from .._consume.poll_watchdog import Stall
from .._consume.subscribed_topic import EVICTED
from .._consume.topic_consumer import MAX_UNSEEN_IDS, SharedParts, TopicConsumer, TopicState
from .._model.events import Assigned, Revoked
from .._model.layout import Layout, ancestors, readable
from .._model.names import TopicName
from .._net.timers import Timer
from .._protocol.codes import MemberType
from .claim import Claim, Progress
from .delivery import count_in_inbox
from .known_records import KnownRecords
from .orphans import OrphanCheck
from .position import BEGINNING, SegmentState
from .records import Origin
from .segment_reader import SegmentReader
from .topic_reader import blockers_of_readers

_POLL_SECONDS = 0.25
_STANDSTILL_SECONDS = 5.0


class GroupReader(TopicConsumer[SegmentReader]):
    """One member's claims. Its `segment_consumers` are the readers that those have now.

    Attributes:
        is_due: Whether a receive has anything to do with the store. Any thread may read it.
        loads_due: The segments whose records a receive is to load.
    """

    records: KnownRecords  # from `begin` on

    def __init__(
        self, shared: SharedParts, name: TopicName, options: SubscriptionOptions, *, create: bool
    ) -> None:
        super().__init__(shared, name, create=create)
        self.options = options
        self.controller = ControllerAssignment(self, options, self.reconcile, MemberType.CHECKPOINT)
        self.claims: dict[int, Claim] = {}
        self.is_due = False
        self.loads_due: set[int] = set()
        self.store_calls = 0  # that have returned
        self._has_save_due = self._has_gap_to_raise = False
        self._pruned: set[int] = set()
        self._unfinished: set[int] = set()  # of those that are assigned
        self._awaited: set[int] = set()  # what those wait for, and can itself be read or is pruned
        self._announced: set[int] = set()  # by an `Assigned`, with no `Revoked` since
        self._poll_timer = Timer()
        self._orphans: OrphanCheck | None = None

    def begin(self, start_ms: int) -> None:
        """Join the group. The watch must have a layout."""
        layout = self.layout = self.watch.layout
        assert layout is not None
        self.records = KnownRecords(Origin(start_ms, tuple(sorted(layout.segments))))
        self._pruned = _pruned_from(layout)
        self._orphans = OrphanCheck(
            self.watch, self.options, self.records.finished, lambda: set(self.controller.assigned)
        )
        self._orphans.start()
        self.reconcile()

    def progress(self) -> dict[Claim, Progress]:
        in_inbox = count_in_inbox(self.inbox)
        return {claim: claim.progress(in_inbox) for claim in self.claims.values()}

    def changes(self) -> dict[Claim, Progress]:
        """The claims that have something to save."""
        return {
            claim: now
            for claim, now in self.progress().items()
            if now.messages > claim.saved_messages
            or (now.state and self.records.is_change(claim.segment_id, now.state))
        }

    def changes_without_messages(self) -> dict[Claim, Progress]:
        """The changes that a receive may save by itself."""
        changes = self.changes().items()
        return {claim: now for claim, now in changes if now.messages == claim.saved_messages}

    # Taking and releasing segments.

    def reconcile(self) -> None:
        if self.state is TopicState.STOPPED or self.layout is None:
            return
        for segment_id in self.claims.keys() & self.records.finished:
            if not self.claims[segment_id].awaits_receive:
                self._release(self.claims[segment_id])
        wanted = self._select(self.layout)
        for claim in list(self.claims.values()):
            if claim.segment_id not in wanted:
                claim.revoke()
        for claim, now in self.progress().items():
            if not (claim.is_wanted or claim.awaits_receive or now.messages > claim.saved_messages):
                self._release(claim)
        for segment_id in sorted(wanted & self.layout.segments.keys()):
            if not self.status.is_closed:  # a fence can fail for good as it starts
                self._claim(segment_id).want(self.layout.segments[segment_id])
        self._find_what_is_due()
        self._announce()
        for segment_id in sorted(wanted & self._pruned):
            self._end_with_a_gap(segment_id)

    def _select(self, layout: Layout) -> set[int]:
        """The segments to claim now."""
        records, claims = self.records, self.claims
        assigned = self.controller.select(layout) if self.state is TopicState.ACTIVE else {}
        finished = records.finished - claims.keys()
        current = readable(layout, finished)
        own = self._unfinished = (assigned.keys() & layout.segments.keys()) - finished
        unread = records.may_be_unread(self._pruned) | (self._pruned & claims.keys())
        unread = {n for n in unread if n < max(own, default=0)}
        self._awaited = (ancestors(layout, own) & current) | unread
        wanted = (own & current) | set(filter(self._stands_still, self._awaited))
        oldest_unread = min(unread, default=max(layout.segments))
        # A sealed segment is looked up first, since one that is finished needs no fence.
        unseen = {n for n in current - records.sightings.keys() if layout.segments[n].sealed}
        self.loads_due = (own & unseen) - claims.keys()
        return {n for n in wanted if n in claims or (n <= oldest_unread and n not in unseen)}

    def _stands_still(self, segment_id: int) -> bool:
        """Whether this member is to finish an awaited segment, since nobody else seems to."""
        claim = self.claims.get(segment_id)
        if segment_id not in self._pruned:
            if claim and claim.is_wanted and claim.is_held:
                return True
        elif claim:  # a claim from before the pruning must save and go first
            return claim.is_wanted and claim.fence is None
        elif not self.records.origin.includes(segment_id):  # it was pruned before the open
            return segment_id in self.records.sightings
        return self.records.unchanged_for(segment_id) >= _STANDSTILL_SECONDS

    def _claim(self, segment_id: int) -> Claim:
        assert self.layout is not None
        if segment_id not in self.claims:
            origin = self.records.origin_for(segment_id, self.layout, self._pruned)
            self.claims[segment_id] = Claim(
                self._context, self.options, segment_id, origin, self.reconcile_soon
            )
        return self.claims[segment_id]

    def _release(self, claim: Claim) -> None:
        claim.revoke()
        claim.drop_fence()
        self.claims.pop(claim.segment_id, None)

    def _end_with_a_gap(self, segment_id: int) -> None:
        is_settled = segment_id in self.claims or segment_id in self.records.finished
        if is_settled or self.state is not TopicState.ACTIVE:
            return
        state = self.records.state_of(segment_id) or SegmentState(BEGINNING)
        certain = state.position.next_entry_id is not None
        gap = self.losses.describe_gap(segment_id, PRUNED, certain=certain)
        self._claim(segment_id).end_with(gap, state)
        self.reconcile_soon()
        self.losses.report_gap(gap)

    def _find_what_is_due(self) -> None:
        claims, now = self.claims.values(), trio.current_time()
        self.loads_due |= {claim.segment_id for claim in claims if claim.needs_load}
        next_polls = []
        for segment_id in self._awaited - {claim.segment_id for claim in claims if claim.is_held}:
            sighting = self.records.sightings.get(segment_id)
            if sighting is None or sighting.last_seen + _POLL_SECONDS <= now:
                self.loads_due.add(segment_id)
            else:
                next_polls.append(sighting.last_seen + _POLL_SECONDS)
        self._poll_timer.cancel()
        if next_polls:
            timers = self.watch.pool.timers
            self._poll_timer = timers.call_later(min(next_polls) - now, self.reconcile)
        self._has_gap_to_raise = any(claim.gap_to_raise for claim in claims)
        self._has_save_due = bool(self.changes_without_messages())
        awaits_receive = any(claim.awaits_receive for claim in claims)
        self.is_due = self.awaits_the_store or awaits_receive
        self.status.wake()

    def _announce(self) -> None:
        self.segment_consumers.clear()
        self.segment_consumers.update({n: c.reader for n, c in self.claims.items() if c.reader})
        # `on_event` may receive, and so reconcile, which is why the difference is taken each time.
        while changed := self._announced ^ self.segment_consumers.keys():
            segment_id = min(changed)
            self._announced ^= {segment_id}
            kind = Assigned if segment_id in self._announced else Revoked
            self.status.emit(kind, segment_id=segment_id)

    def evict(self) -> None:
        """Let go of every fence without waiting for a save, and leave the group."""
        self.state = TopicState.EVICTED
        for claim in list(self.claims.values()):
            claim.revoke()
            claim.drop_fence()
        if self.controller.is_member:
            self.controller.leave_until_needed()
        self.reconcile()

    def note_demand(self) -> None:
        """The application asks for a message, so it has had any error that has left the inbox."""
        if self.state is TopicState.EVICTED:
            self.state = TopicState.ACTIVE
            self.reconcile()
        elif self._has_gap_to_raise:
            self.reconcile_soon()

    def note_save(self) -> None:
        self._context.handed_out.progress += 1  # which tells `Health` that the application works
        self.status.wake()

    def drop_segments(self) -> None:
        """Let go of every fence for good. A clean close does this before it leaves the group."""
        self.state, self.is_due = TopicState.STOPPED, False
        self._poll_timer.cancel()
        if self._orphans:
            self._orphans.stop()
        for claim in list(self.claims.values()):
            self._release(claim)
        self._announce()

    def _stop_reading(self) -> None:
        self.drop_segments()
        self.controller.stop()

    # Following the layout.

    def _adopt(self, layout: Layout) -> None:
        for segment_id, claim in self.claims.items():
            if claim.reader and segment_id in layout.segments and claim.reader.is_sealed:
                claim.reader.note_seal()
        self.reconcile()

    def _report_unseen(self, highest_known: int, layout: Layout) -> None:
        # Only the store can tell whether a pruned segment is a gap.
        gone = _pruned_from(layout)
        for segment_id in gone - self._pruned:
            self.records.forget(segment_id)
        self._pruned = gone

    def _on_pruned(self, segment_id: int) -> None:
        """Leave it to `reconcile`, which revokes the claim."""

    # Explaining a stall.

    @property
    def awaits_the_store(self) -> bool:
        return bool(self.loads_due) or self._has_save_due

    def stalled_hand_overs(self) -> Iterator[Stall]:
        """The fences that other members may be waiting for."""
        for claim, what in self._hand_overs():
            if claim.is_held:
                what = f"segment {claim.segment_id} has waited for {what}"
                yield Stall(what, claim.saved_messages)

    def _hand_overs(self) -> Iterator[tuple[Claim, str]]:
        """The claims that hand out no more, each with what keeps it from being released."""
        for claim, now in self.progress().items():
            is_leaving = not claim.is_wanted and (claim.is_held or claim.segment_id in self._pruned)
            if is_leaving or (now.state and now.state.finished):
                if now.messages > claim.saved_messages:
                    yield claim, "save()"
                elif claim.awaits_receive:
                    yield claim, "the receive after save()"

    def blockers(self) -> Iterator[Blocker]:
        """All that holds up this member's segments, the likeliest cause first."""
        if (layout := self.layout) is None:
            return
        for claim, what in self._hand_overs():
            what = f"the hand-over of segment {claim.segment_id} waits for {what}"
            yield Blocker(("hand-over", claim.segment_id), claim.saved_messages, what)
        if self.awaits_the_store:
            what = "it waits for the store, which only a receive calls"
            yield Blocker("store", self.store_calls, what, needs_demand=True)
        yield from blockers_of_readers(self.segment_consumers, awaits_bounds=False)
        for segment_id in self.controller.assigned.keys() - layout.segments.keys() - self._pruned:
            what = f"segment {segment_id} is assigned, and waits for a layout that lists it"
            yield Blocker(("unlisted", segment_id), None, what, needs_demand=True)
        waiting = sorted(self._unfinished - self.claims.keys())
        for segment_id in sorted(self._awaited - self.segment_consumers.keys()):
            if child := next((n for n in waiting if n > segment_id), None):
                what = f"segment {child} waits for the group to finish segment {segment_id}"
                state = self.records.state_of(segment_id)
                yield Blocker(("ancestor", segment_id), state, what, needs_demand=True)
        if self._orphans:
            yield from self._orphans.blockers()
        if not layout.classic:  # where it is meant that one member reads, and the others stand by
            for segment_id in self._taken():
                what = f"segment {segment_id} waits for another member to release it"
                yield Blocker(("taken", segment_id), None, what, needs_demand=True)

    def _taken(self) -> list[int]:
        claims = self.claims.items()
        return [n for n, c in claims if c.fence and c.fence.is_taken and n in self._unfinished]

    def _explain_stall(self) -> str | None:
        if self.state is TopicState.EVICTED:
            return EVICTED
        if self.layout is None:
            return None
        for blocker in self.blockers():
            return blocker.what
        if taken := self._taken():
            return f"it stands by for partition {min(taken)}, which another member reads"
        if self.layout.classic and not self._unfinished:
            return "the topic is terminated, and the group has read all of it"
        if not self._unfinished:
            return "no unfinished segment is assigned to this member"
        return None


def _pruned_from(layout: Layout) -> set[int]:
    """Ids are consecutive, so these are the ones that are missing below the newest."""
    newest = max(layout.segments)
    return set(range(max(newest - MAX_UNSEEN_IDS, 0), newest)) - layout.segments.keys()
