"""Chooses each send's lane, and keeps every key in order when the layout changes."""

import itertools
from typing import NamedTuple

from .._model.layout import Layout
from .._watch.layout_session import LayoutSession
from .lane import Lane
from .sends import Send, Sends


class _Retired(NamedTuple):
    lane: Lane
    last_layout: Layout


class Router:
    """A lane whose segment was sealed goes on collecting its keys until no receipt can come.

    Then all that it holds is routed again, in order. Other keys never wait.
    """

    def __init__(self, watch: LayoutSession, producer_name: str, sends: Sends) -> None:
        self._watch, self._producer_name, self._sends = watch, producer_name, sends
        self._layout: Layout | None = None
        self._lanes: dict[int, Lane] = {}
        self._retired: list[_Retired] = []  # oldest first
        self._turns = itertools.count()

    def route(self, send: Send) -> None:
        layout = self._layout
        assert layout is not None
        if send.key_hash is None:
            self._lanes[layout.active[next(self._turns) % len(layout.active)].id].add(send)
            return
        for lane, last_layout in self._retired:
            if last_layout._segment_at(send.key_hash).id == lane.segment.id:
                lane.add(send)
                return
        self._lanes[layout._segment_at(send.key_hash).id].add(send)

    def follow(self, layout: Layout) -> None:
        earlier, old_lanes = self._layout, self._lanes
        replaced = earlier is not None and layout.changes_since(earlier).replaced
        kept = (
            {}
            if replaced
            else {s.id: old_lanes.pop(s.id) for s in layout.active if s.id in old_lanes}
        )
        new = {
            segment.id: Lane(
                self._watch, segment, self._producer_name, self._sends, self._hand_over
            )
            for segment in layout.active
            if segment.id not in kept
        }
        self._layout, self._lanes = layout, kept | new
        if earlier is not None:
            self._retired += [_Retired(lane, earlier) for lane in old_lanes.values()]
        for lane in new.values():
            lane.start()
        for lane in old_lanes.values():
            lane.stop()
        self._hand_over()

    def drop_expired(self) -> None:
        for lane in self._all_lanes():
            lane.drop_expired()

    def stop(self) -> None:
        lanes = self._all_lanes()
        self._lanes, self._retired = {}, []
        for lane in lanes:
            lane.stop()

    def _all_lanes(self) -> list[Lane]:
        return [*self._lanes.values(), *(retired.lane for retired in self._retired)]

    def _hand_over(self) -> None:
        for retired in [each for each in self._retired if each.lane.is_quiet]:
            self._retired.remove(retired)
            for send in retired.lane.take_unconfirmed():
                self.route(send)
