"""All that a run has sent, stored, destroyed and received, and what that says about the client."""

from collections import Counter, defaultdict
from typing import NamedTuple

import broker_sim

from .plan import TOPIC


class Doubt(NamedTuple):
    """A message that the test itself has destroyed, for `Audit.failed`."""

    key: str
    value: bytes
    maybe_stored: bool = True


class Destruction(NamedTuple):
    verb: str
    copies: set  # each a segment id, a key and a value
    segments_read: set  # by the checkpoint consumer, until then


class Books:
    def __init__(self, sim, plan):
        self.sent, self.possible_duplicates = [], 0
        self.has_warned_of_duplicates = False
        self.audits = {kind: broker_sim.Audit(sim) for kind in plan.kinds}
        self.gaps = defaultdict(set)  # of the checkpoint consumer: by segment, how certain
        self.corrupt_segments = set()
        self._sim, self._plan = sim, plan
        self._storage = broker_sim.Audit(sim)
        self._not_stored = set()
        self._destroyed = {kind: set() for kind in (*plan.kinds, "storage")}
        self._destructions = []
        self._read, self._last_read, self._by_id = set(), {}, {}

    @property
    def destroyed_values(self):
        return {value for _, value in self._destroyed["storage"]}

    def note_send(self, key, value):
        self.sent.append(value)
        for audit in self._all_audits().values():
            audit.sent(value, key=key)

    def note_failure(self, error):
        if not error.maybe_stored:
            self._not_stored.add((error.key, error.value))
        for audit in self._all_audits().values():
            audit.failed(error)

    def note_id(self, message_id, value):
        known = self._by_id.setdefault(message_id, value)
        assert known == value, f"identity: {message_id} names both {known} and {value}"

    def note_handled(self, kind, message):
        key, place = message.key, tuple(map(int, str(message.id).split(":")))
        self.note_id(message.id, message.value)
        # Its first copy is gone, so a second may rightly come after later messages.
        if (key, message.value) not in self._destroyed[kind]:
            self.audits[kind].received(message)
        if kind == "checkpoint":
            last, self._last_read[key] = self._last_read.get(key, ()), place
            assert key is None or last < place, f"order: {key} went from {last} to {place}"
            self._read.add((place[0], key, message.value))

    def destroy(self, verb, *arguments, **options):
        before = self._copies()
        getattr(self._sim, verb)(TOPIC, *arguments, **options)
        gone = set(before - self._copies())
        self._destructions.append(Destruction(verb, gone, {copy[0] for copy in self._read}))
        for kind, audit in self._all_audits().items():
            # A broker prunes by itself only what its subscriptions have acknowledged.
            if verb != "prune_drained" or kind in ("checkpoint", "storage"):
                for _, key, value in gone:
                    self._destroyed[kind].add((key, value))
                    audit.failed(Doubt(key, value))

    def check(self):
        repeats = self._check_storage()
        for kind, audit in self.audits.items():
            exactly_once = self._plan.is_gentle and not repeats
            _assert_delivered(audit, kind, ordered=kind != "queue", exactly_once=exactly_once)
        if "checkpoint" in self.audits:
            self._check_gaps()

    def _check_storage(self):
        for message in self._sim.messages(TOPIC):
            if (message.key, message.value) not in self._destroyed["storage"]:
                self._storage.received(message)
        _assert_delivered(self._storage, "storage")
        wrong = self._not_stored & self._destroyed["storage"]
        assert not wrong, f'outcome: {sorted(wrong, key=str)} were stored though "not stored"'
        copies = Counter(copy[1:] for copy in self._copies().elements())
        repeats, admitted = copies.total() - len(copies), self.possible_duplicates
        assert repeats <= admitted, f"duplicates: {repeats} are stored, and {admitted} admitted"
        if self._plan.simulator["deduplication"] and not self._destructions:
            assert not repeats or self.has_warned_of_duplicates, (
                f"duplicates: {repeats} are stored despite deduplication"
            )
        return repeats

    def _check_gaps(self):
        trims = [each for each in self._destructions if each.verb == "trim"]
        trimmed, bereft = {copy[0] for trim in trims for copy in trim.copies}, set()
        for verb, copies, segments_read in self._destructions:
            for segment in sorted({copy[0] for copy in copies - self._read}):
                bereft.add(segment)
                is_told = self.gaps.get(segment)
                if verb == "corrupt":
                    is_told = is_told or segment in self.corrupt_segments | trimmed
                elif verb == "trim":  # which need not show where nothing has been read
                    is_told = is_told or segment not in segments_read
                assert is_told, f"gap: the {verb} of segment {segment} was not reported"
        for segment, certainties in self.gaps.items():
            assert self._destructions, f"gap: segment {segment} has one, with nothing destroyed"
            assert True not in certainties or segment in bereft or self.possible_duplicates, (
                f"gap: segment {segment} has a certain one, and lost nothing"
            )

    def _copies(self):
        return Counter(
            (each.segment_id, each.key, each.value) for each in self._sim.messages(TOPIC)
        )

    def _all_audits(self):
        return self.audits | {"storage": self._storage}


def _assert_delivered(audit, where, **options):
    try:
        audit.assert_delivered(**options)
    except AssertionError as verdict:
        raise AssertionError(f"delivery ({where}): {verdict}") from None
