"""Walks of a layout's DAG. A broker prunes only roots, so no path has a piece missing."""

from collections.abc import Callable, Iterable

from .layout import Layout, Segment


def ancestors(layout: Layout, numbers: Iterable[int]) -> set[int]:
    return _reach(layout, numbers, lambda segment: segment.parents)


def descendants(layout: Layout, numbers: Iterable[int]) -> set[int]:
    return _reach(layout, numbers, lambda segment: segment.children)


def readable(layout: Layout, finished: set[int]) -> set[int]:
    """The unfinished segments before which nothing is left.

    It takes all ancestors, since an empty parent can finish before the grandparent.
    """
    unfinished = layout.segments.keys() - finished
    return unfinished - descendants(layout, unfinished)


def _reach(
    layout: Layout, numbers: Iterable[int], neighbours: Callable[[Segment], tuple[int, ...]]
) -> set[int]:
    found: set[int] = set()
    frontier = list(numbers)
    while frontier:
        if segment := layout.segments.get(frontier.pop()):
            fresh = set(neighbours(segment)) - found
            found |= fresh
            frontier += fresh
    return found
