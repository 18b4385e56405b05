"""Whose turn it is to have an entry decoded, among the topics and segments of one consumer.

Topics get equal numbers of messages, however many segments they have and however large their
batches are. Each has a count of the messages that it has been served, and the lowest goes next. A
topic that had nothing to decode saves up no turns: it comes back with the count of the topic that
was served last, and so is next. Within a topic, the segments give one entry each in turn, or
one run of small ones.
"""

import heapq
import itertools
from collections import OrderedDict
from typing import Generic, TypeVar

SourceT = TypeVar("SourceT")


class TopicTurns(Generic[SourceT]):
    """The segments of one topic that have entries, next in turn first."""

    def __init__(self) -> None:
        self.sources: OrderedDict[SourceT, None] = OrderedDict()
        self.served = 0
        self.is_queued = False


class Turns(Generic[SourceT]):
    """The topics that have entries. One whose segments have all left is dropped at its turn."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, TopicTurns[SourceT]]] = []
        self._order = itertools.count()
        self._served_last = 0

    def add(self, topic: TopicTurns[SourceT], source: SourceT) -> None:
        topic.sources[source] = None
        if not topic.is_queued:
            if len(self._heap) == 1:  # `end_turn` does not move a topic that is alone
                self._move_first()
            topic.is_queued, topic.served = True, max(topic.served, self._served_last)
            heapq.heappush(self._heap, (topic.served, next(self._order), topic))

    def first(self) -> SourceT | None:
        """The segment whose turn it is. It stays so until `end_turn`."""
        heap = self._heap
        while heap:
            topic = heap[0][2]
            for source in topic.sources:
                return source
            topic.is_queued = False
            heapq.heappop(heap)
        return None

    def end_turn(
        self, topic: TopicTurns[SourceT], source: SourceT, messages: int, has_more: bool
    ) -> None:
        self._served_last = topic.served
        topic.served += messages or 1
        if len(self._heap) > 1 and self._heap[0][2] is topic:
            self._move_first()
        if not has_more:
            topic.sources.pop(source, None)
        elif source in topic.sources:
            topic.sources.move_to_end(source)
        else:
            self.add(topic, source)

    def _move_first(self) -> None:
        """Put the first topic in its place for the count that it has now."""
        topic = self._heap[0][2]
        heapq.heapreplace(self._heap, (topic.served, next(self._order), topic))
