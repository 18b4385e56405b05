"""Which segments a member of a stream subscription may read before they are assigned.

A controller polls for drained parents, which leaves their children idle for seconds. A member that
has seen the parents end knows sooner, and a broker lets only one member attach.
"""

from collections.abc import Collection
from typing import NamedTuple

from .._model.layout import Layout
from .._model.lineage import ancestors, descendants, readable


class Successors(NamedTuple):
    """The descendants of a member's assigned segments."""

    ready: set[int]
    # Each with the parents that it waits for, where those are being read.
    waiting: dict[int, list[int]]


def find_successors(layout: Layout, assigned: Collection[int], ended: set[int]) -> Successors:
    """`ended` are the segments whose end this member has seen."""
    # The controller assigns a segment only when its ancestors are drained.
    current = readable(layout, ended | ancestors(layout, assigned))
    successors = descendants(layout, assigned)
    waiting = {
        number: parents
        for number in sorted(successors - current)
        if (parents := [parent for parent in layout.segments[number].parents if parent in current])
    }
    return Successors(successors & current, waiting)
