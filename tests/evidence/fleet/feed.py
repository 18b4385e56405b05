"""Fills the input topic without a client, so that it is known exactly what lies where."""

from collections import defaultdict
from typing import NamedTuple

from broker_sim._faults import path_of
from broker_sim._model.hashing import _hash, bucket_of

INPUT = "in"


class Input(NamedTuple):
    key: str
    segment_id: int


class Feed:
    """A message's value is its number, which is its index in `inputs`."""

    def __init__(self, sim, rng, keys):
        self.inputs = []
        self.ancestors = {}  # of each segment that has a message, pruned or not
        self._sim, self._rng, self._keys = sim, rng, [f"k{n}" for n in range(keys)]

    @property
    def segments(self):
        return self._sim._cluster.topic(path_of(INPUT)).lineage.segments

    def append_some(self):
        self._append(self._rng.choices(self._keys, k=self._rng.choice([1, 2, 4, 12])))

    def append_to_every_key(self):
        self._append(self._keys)

    def append_aborted(self):
        """What a stage before this one leaves in the topic, and nobody may ever be given."""
        key = self._rng.choice(self._keys)
        self._sim.append(INPUT, self._place(key)[0], [b"-1"], keys=[key], transaction="aborted")

    def note_lineage(self):
        """Call it before a pruning, which makes the simulator forget a segment's children."""
        for segment in self.segments.values():
            if segment.id not in self.ancestors:
                older = (self.ancestors[parent] for parent in segment.parents)
                self.ancestors[segment.id] = set(segment.parents).union(*older)

    def _append(self, keys):
        self.note_lineage()
        batches = defaultdict(list)
        for key in keys:
            batches[self._place(key)].append(key)
        for (segment_id, _), batch in batches.items():
            values = [b"%d" % (len(self.inputs) + index) for index in range(len(batch))]
            self.inputs += [Input(key, segment_id) for key in batch]
            self._sim.append(INPUT, segment_id, values, keys=batch)

    def _place(self, key):
        """Its segment and its bucket there."""
        high, low = divmod(_hash(key), 65536)
        (segment,) = (
            each
            for each in self.segments.values()
            if not each.sealed and each.start <= high <= each.end
        )
        return segment.id, bucket_of(segment, low)
