"""What a checkpoint holds, and how that applies to a later layout."""

from collections.abc import Mapping
from typing import NamedTuple

from .._model.errors import CheckpointError
from .._model.layout import Layout
from .position import ReadPosition


class SegmentState(NamedTuple):
    position: ReadPosition
    finished: bool = False
    # Tells this segment from the one of the same id in a topic that was created again.
    created_ms: int | None = None


class State(NamedTuple):
    # None in one from the Java client, whose format names no topic and no times.
    topic: str | None
    segments: Mapping[int, SegmentState]
    # Ids are consecutive, so any above this that a layout lacks came and went unseen.
    highest_id: int
    # Java's "latest", which is resolved anew at each open.
    is_latest: bool = False


def check_origin(state: State, layout: Layout) -> None:
    if state.topic is None:
        if state.highest_id > max(layout.segments):
            raise from_another_topic(layout, f"it names segment {state.highest_id}")
        return
    if state.topic != layout.topic:
        raise CheckpointError(f"the checkpoint is of {state.topic}, not of {layout.topic}")
    for segment in layout.segments.values():
        saved = state.segments.get(segment.id)
        is_the_same = saved is not None and saved.created_ms == segment._created_ms
        if segment.id <= state.highest_id and not is_the_same:
            raise CheckpointError(
                f"the checkpoint is of an earlier {layout.topic}, which was deleted and created "
                "again; start at 'earliest' instead"
            )


def from_another_topic(layout: Layout, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint is of another topic: {evidence}, which {layout.topic} does not have"
    )
