"""All that a group was handed, has processed and has saved, and what that says about the client."""

import math
from collections import defaultdict

import trio

from dagwatch._checkpoint.records import decode_record

from ..fleet.feed import INPUT

GROUP = "mirror"


class Books:
    def __init__(self, run):
        self.records, self.processed, self.repeats = {}, set(), 0
        self._run, self._plan, self._feed = run, run.plan, run.feed
        self._handed_to = defaultdict(set)  # the members, by message
        self._saved_at = {}  # by message
        self._states, self._written_at = {}, {}  # by segment
        self._set_back, self._gaps = set(), set()
        self._pruned = {}  # the segments, each with whether its record was finished by then

    def is_finished(self, segment_id):
        return segment_id in self._states and self._states[segment_id].finished

    def note_pruned(self, segment_id):
        self._pruned[segment_id] = self.is_finished(segment_id)

    def note_gap(self, segment_id):
        self._gaps.add(segment_id)
        if self._pruned.get(segment_id, True) and segment_id not in self._set_back:
            self._run.problems.append(f"gap: segment {segment_id} has lost nothing")

    def note_saved(self, numbers):
        for number in numbers:
            self._saved_at.setdefault(number, trio.current_time())

    def write_record(self, member, segment_id, record):
        """Two saves can race, since the store has no compare-and-set. Any other goes forward."""
        now = trio.current_time()
        state = decode_record(record, GROUP, f"topic://public/default/{INPUT}", segment_id).state
        self._run.trace(member.name, "writes", segment_id, state)
        if (before := self._states.get(segment_id)) and before.is_beyond(state):
            self._set_back.add(segment_id)
            # A save loads each of its segments in turn, and then writes.
            calls = len(self._feed.ancestors) + 1
            race = calls * (self._plan.store_seconds or 0)
            if self._plan.keeps_fences or now - self._written_at[segment_id] > race:
                problem = f"record: {member.name} has moved that of segment {segment_id} back"
                self._run.problems.append(problem)
        self.records[segment_id], self._states[segment_id] = record, state
        self._written_at[segment_id] = now

    def note_handed_out(self, member, numbers):
        for position, number in enumerate(numbers):
            assert number >= 0, f"delivery: {member.name} got a message of an aborted transaction"
            if number in self._handed_to:
                self._check_repeat(member, number)
            else:
                self._check_order(member, number, numbers[:position])
            self._handed_to[number].add(member)

    def missing(self):
        """A pruned segment owes its messages, or else a gap."""
        return [
            number
            for number, each in enumerate(self._feed.inputs)
            if number not in self.processed and each.segment_id not in self._gaps
        ]

    def check(self):
        assert not (lost := self.missing()), f"delivery: nobody has processed {lost}"

    def _check_order(self, member, number, in_the_same_batch):
        inputs = self._feed.inputs
        segment_id = inputs[number].segment_id
        for earlier, (_, its_segment) in enumerate(inputs[:number]):
            if its_segment in self._pruned and its_segment != segment_id:
                is_settled = earlier in self.processed or not self._pruned[its_segment]
            elif its_segment == segment_id:
                is_settled = earlier in self.processed or earlier in in_the_same_batch
            else:
                is_parent = its_segment in self._feed.ancestors[segment_id]
                is_settled = earlier in self.processed or not is_parent
            assert is_settled, (
                f"order: {member.name} got {number} of segment {segment_id}, before {earlier} of "
                f"segment {its_segment} was processed"
            )

    def _check_repeat(self, member, number):
        self.repeats += 1
        segment_id, what = self._feed.inputs[number].segment_id, f"{member.name} got {number} again"
        assert not self._plan.is_gentle, f"repeat: {what}, after clean hand-overs alone"
        if segment_id in self._set_back:
            return
        assert member not in self._handed_to[number], f"repeat: {what}, which it had itself"
        # One that has lost its fence can still save, and its successor reads on regardless.
        since = math.inf if self._plan.keeps_fences else member.began_at[segment_id]
        assert self._saved_at.get(number, math.inf) >= since, f"repeat: {what}, which was saved"
