"""Which topics a queue or stream consumer reads, how they open, and whom a fatal error stops.

    the application gives   topic set         a topic's status    a topic's fatal error stops
    one name                OneTopic          the consumer's      the consumer
    several                 TopicList         its own             the consumer
    a Namespace             NamespaceTopics   its own             that topic, for a while

All topics share the consumer's inbox and budget. Neither a message nor a receive passes through the
topic set, so their cost does not depend on its size.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeAlias

import trio

from .._model.errors import DagwatchError
from .._model.names import TopicName
from .._session.lifecycle import wait_for_sessions
from .._session.session import Session
from .._session.status import State, Status, Wait
from .._session.topic_status import TopicStatus
from .subscribed_topic import SubscribedTopic
from .topic_consumer import SharedParts
from .topic_counts import TopicCounts

# Waits for the sessions on the consumer's own status, and raises if the consumer has stopped.
WaitForSessions: TypeAlias = Callable[[], Awaitable[None]]

_MAX_NAMED_TOPICS = 3


class TopicOwner(Protocol):
    """The consumer, as its topic set sees it."""

    @property
    def _shared(self) -> SharedParts: ...

    def _new_topic(self, name: TopicName, status: Status, counts: TopicCounts) -> SubscribedTopic:
        """Make the consumer's part for a topic. It is not opened yet."""

    def _note_removal(self, topic: SubscribedTopic, *, for_good: bool) -> None:
        """A topic has stopped, or with `for_good` is no longer among the `members`."""


class TopicSet(ABC):
    """The topics of one consumer."""

    session: Session  # the consumer's own, on the service connection

    @property
    @abstractmethod
    def members(self) -> Sequence[SubscribedTopic]:
        """Its topics now. The result never changes, so a loop over it may wait or call out."""

    @abstractmethod
    async def open(self, wait_for_own_sessions: WaitForSessions) -> None:
        """Begin to read, and return once the consumer counts as open."""

    def stop(self) -> None:  # noqa: B027 (not every set has any)
        """End its own tasks and timers. The consumer stops the members."""

    def waits(self) -> Iterator[Wait]:
        """The topics that are not being read, each with a sentence that says why."""
        return iter(())


class OneTopic(TopicSet):
    """A single topic, which opens in the consumer's own task."""

    def __init__(self, owner: TopicOwner, name: TopicName) -> None:
        self._topic = owner._new_topic(name, owner._shared.status, TopicCounts())
        self.session = self._topic.watch

    @property
    def members(self) -> Sequence[SubscribedTopic]:
        return (self._topic,)

    async def open(self, wait_for_own_sessions: WaitForSessions) -> None:
        self._topic.watch.start()
        await self._topic.open(wait_for_own_sessions)


class TopicList(TopicSet):
    """Several named topics, which open side by side. The consumer is open once all of them are."""

    def __init__(self, owner: TopicOwner, names: list[TopicName]) -> None:
        self._pool, self._status = owner._shared.pool, owner._shared.status
        named = ", ".join(map(str, names[:_MAX_NAMED_TOPICS]))
        more = len(names) - _MAX_NAMED_TOPICS
        self._status.subject = f"{named} and {more} more" if more > 0 else named
        self._members = [
            owner._new_topic(name, self._new_status(name), TopicCounts()) for name in names
        ]
        self.session = self.members[0].watch
        self._openings: list[Opening] = []

    @property
    def members(self) -> Sequence[SubscribedTopic]:
        return self._members

    def _new_status(self, name: TopicName) -> TopicStatus:
        return TopicStatus(self._status, str(name), partial(self._status.fail, topic=str(name)))

    async def open(self, wait_for_own_sessions: WaitForSessions) -> None:
        status = self._status
        for topic in self.members:
            topic.status.fails_fast = status.fails_fast
            if not status.is_closed:  # a watch can fail as it starts
                topic.watch.start()
        if status.fails_fast:
            # So that one mistyped name leaves no subscription behind on the other topics.
            await wait_for_sessions(self._pool.settings, status, with_parts=True)
        await wait_for_own_sessions()
        self._openings = [Opening(topic) for topic in self.members]
        for topic in self.members:
            await topic.status.wait_until(partial(_has_opened_or_closed, topic.status))
        await wait_for_own_sessions()
        for topic in self.members:
            topic.status.fails_fast = False

    def stop(self) -> None:
        for opening in self._openings:
            opening.cancel()

    def waits(self) -> Iterator[Wait]:
        for opening in self._openings:
            yield from opening.waits()


def _has_opened_or_closed(status: Status) -> bool:
    return status.has_opened or status.is_closed


class Opening:
    """Opens one of several topics, in a task of its own. The topic's watch must be started.

    An error goes to the topic's status, which is also what says when the topic has opened.
    """

    def __init__(self, topic: SubscribedTopic) -> None:
        self._topic, self._since = topic, trio.current_time()
        self._scope = trio.CancelScope()
        topic.watch.pool.start_soon(self._run)

    def cancel(self) -> None:
        self._scope.cancel()

    def waits(self) -> Iterator[Wait]:
        status = self._topic.status
        if not _has_opened_or_closed(status):
            why = status.waiting_for or self._topic.registration.explain()
            yield Wait(self._since, status.topic, why or f"{status.topic} is still opening")

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        status = self._topic.status
        with self._scope:
            try:
                await self._topic.open(self._wait_for_sessions)
            except DagwatchError as error:
                status.fail(error)
            else:
                status.advance(State.OPEN)
                status.wake()

    async def _wait_for_sessions(self) -> None:
        await wait_for_sessions(self._topic.watch.pool.settings, self._topic.status)
        # Whatever stops the topic cancels this task.
        await trio.lowlevel.checkpoint_if_cancelled()
