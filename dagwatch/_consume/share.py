"""Which segments a member of a stream subscription reads, given what it was assigned."""

from collections.abc import Mapping
from typing import NamedTuple

from .._model.lineage import Lineage
from .claim import SOLE, Claim


class Share(NamedTuple):
    claims: dict[int, Claim]
    # Those of the claims that are only an offer to start sooner, and that another member may take.
    early: set[int]
    # For each segment that is ours or may become so, those that must be finished first.
    waiting: dict[int, set[int]]


def work_out_share(lineage: Lineage, assigned: Mapping[int, Claim], ended: set[int]) -> Share:
    """`ended` are the segments whose end this member has seen."""
    assigned = {n: claim for n, claim in assigned.items() if n in lineage.predecessors}
    # The controller assigns a segment only when its ancestors are drained.
    drained = ended | lineage.listed_ancestors(assigned)
    readable = lineage.readable(drained)
    unread = readable - drained
    claims = {n: claim for n, claim in assigned.items() if n in readable}
    # It overlooks those that pruning has unlinked, so we see to their end ourselves.
    held_back = assigned.keys() - readable
    claims = dict.fromkeys(lineage.before(held_back) & unread, SOLE) | claims
    # It polls for drained parents, which can take many seconds. We know sooner, and the broker
    # lets one member alone attach.
    successors = lineage.after(assigned)
    early = (successors & unread) - claims.keys()
    waiting = {
        n: earlier
        for n in sorted((successors | held_back) - readable)
        if (earlier := unread & lineage.predecessors[n])
    }
    return Share(claims | dict.fromkeys(early, SOLE), early, waiting)
