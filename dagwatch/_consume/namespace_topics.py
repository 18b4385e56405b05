"""The topics of a consumer that reads a `Namespace`, as they come and go.

A namespace watch says which names are listed. Each of them is read, or waits to be tried again:

                    TopicAdded              TopicRemoved(error)
    not listed  ---------------->  READ  ----------------------->  FAILED
        ^                          |  ^                              | |
        +------TopicRemoved--------+  +---TopicAdded, after a delay--+ |
        +--------------------------------------------------------------+

What would be fatal to a consumer of one topic is a failure here. All else, such as an outage or a
topic that is listed a moment before it can be found, is retried by the topic's own sessions. Each
try has a new `SubscribedTopic`, so nothing is kept of the segments of the one before. A topic that
is deleted and created again may never leave the list. Its DAG watch then tells, and it takes the
way of a failure, but with no error.
"""

import logging
import re
from collections.abc import Iterator

import trio

from .._model.errors import DagwatchError, TopicNotFoundError, TopicReplacedError
from .._model.events import TopicAdded, TopicRemoved
from .._model.log import log
from .._model.names import TopicName
from .._model.sources import Namespace
from .._net.timers import Timer
from .._session.reconnect import Delays, lasting_connection_seconds
from .._session.status import State, Wait
from .._session.topic_status import TopicStatus
from .._topic.namespace_watch import NamespaceSession
from .subscribed_topic import SubscribedTopic
from .topic_counts import TopicCounts
from .topic_sets import Opening, TopicOwner, TopicSet, WaitForSessions

# The consumer opens without its slow topics once no topic has opened or failed for this long.
_PATIENCE_SECONDS = 1.0


class NamespaceTopics(TopicSet):
    """Follows a namespace, with a `ListedTopic` for each name that the consumer is to read."""

    def __init__(self, owner: TopicOwner, namespace: Namespace, left_out: TopicName | None) -> None:
        self.namespace = namespace
        self.owner, self._pool, self._status = owner, owner._shared.pool, owner._shared.status
        self._status.subject = f"the namespace {namespace.name}"
        self._pattern = re.compile("(?s).*" if namespace.pattern is None else namespace.pattern)
        self._left_out = left_out and str(left_out)
        self._listed: dict[str, ListedTopic] = {}
        self.has_first_names = False
        self._members: list[SubscribedTopic] | None = None  # made when it is next asked for
        self.session = NamespaceSession(
            self._pool, self._status, namespace.name, namespace.properties or {}, self._follow
        )

    @property
    def members(self) -> list[SubscribedTopic]:
        """They include the failed topics, which are stopped, for their counts and their errors."""
        if self._members is None:
            self._members = [each.topic for each in self._listed.values() if each.topic]
        return self._members

    @property
    def listed_names(self) -> set[str]:
        return set(self._listed)

    async def open(self, wait_for_own_sessions: WaitForSessions) -> None:
        self.session.start()
        await wait_for_own_sessions()
        opening = list(self._listed.values())
        # With "latest", what is sent before a topic has opened is skipped, so that waits longer.
        skips = any(each.topic and each.topic.skips_history for each in opening)
        patience = self._pool.settings.connect_timeout if skips else _PATIENCE_SECONDS
        with trio.move_on_after(patience) as limit:
            while opening and not self._status.is_closed:
                await self._status.wait_for_change()
                count, opening = len(opening), [each for each in opening if each.is_opening]
                if len(opening) < count:
                    limit.relative_deadline = patience
        await wait_for_own_sessions()

    def stop(self) -> None:
        for listed in self._listed.values():
            listed.cancel()

    def waits(self) -> Iterator[Wait]:
        for listed in self._listed.values():
            yield from listed.waits()

    def _follow(self, names: frozenset[str]) -> None:
        is_first, self.has_first_names = not self.has_first_names, True
        for name in sorted(self._listed.keys() - names):
            self.forget_members()
            self._listed.pop(name).remove()
        for name in sorted(names - self._listed.keys()):
            is_wanted = name != self._left_out and self._pattern.fullmatch(name.rpartition("/")[2])
            if is_wanted and not self._status.is_closing:
                self._listed[name] = ListedTopic(self, name, is_later=not is_first)
                self._listed[name].add()

    def forget_members(self) -> None:
        self._members = None


class ListedTopic:
    """A name that the namespace lists, through all the tries to read it."""

    def __init__(self, topic_set: NamespaceTopics, name: str, *, is_later: bool) -> None:
        owner = topic_set.owner
        self.topic: SubscribedTopic | None = None  # of the latest try
        self._owner, self._pool, self._whole = owner, owner._shared.pool, owner._shared.status
        self._topic_set, self._name = topic_set, name
        self._is_later = is_later  # it was created after the consumer opened
        self._counts = TopicCounts()
        self._status: TopicStatus | None = None
        self._opening: Opening | None = None
        self._added_at = 0.0
        self._delays, self._timer = Delays(self._pool.settings.backoff), Timer()
        self._failure: Wait | None = None  # it dates from the first of the failures in a row

    @property
    def is_opening(self) -> bool:
        """Whether its first try has not opened yet, and has not met any trouble."""
        status = self._status
        if status is None or self._failure:
            return False
        return not (status.has_opened or status.is_closed or status.in_outage)

    def waits(self) -> Iterator[Wait]:
        status = self._status
        if self._failure and not (status and status.has_opened and not status.is_closed):
            yield self._failure
        elif self._opening:
            yield from self._opening.waits()

    def add(self) -> None:
        """Begin a try."""
        if self._whole.is_closing:
            return
        try:
            name = TopicName.parse(self._name)
        except ValueError as error:
            self._refuse(error)
            return
        earlier, status = self._status, TopicStatus(self._whole, self._name, self._on_failure)
        if earlier is not None:
            status.own_counts = earlier.own_counts
            earlier.leave()
        status.fails_fast = False
        self._status, self._added_at = status, trio.current_time()
        topic = self.topic = self._owner._new_topic(name, status, self._counts)
        topic.skips_history &= not self._is_later
        self._topic_set.forget_members()
        self._opening = Opening(topic)
        status.emit(TopicAdded)
        topic.watch.start()

    def remove(self) -> None:
        """The namespace no longer lists it."""
        self._timer.cancel()
        status, topic = self._status, self.topic
        if status is None or topic is None:
            return
        was_read = not status.is_closed
        # The sums take its counts first, since stopping emits events, and `on_event` may read them.
        self._owner._note_removal(topic, for_good=True)
        self._stop(topic, is_deleted=True)
        status.leave()
        if was_read:
            log.info("%s no longer reads %s, which is deleted", self._whole.name, self._name)
            status.emit(TopicRemoved, error=None)

    def cancel(self) -> None:
        """End the opening, and make no further try."""
        self._timer.cancel()
        if self._opening:
            self._opening.cancel()

    def _stop(self, topic: SubscribedTopic, *, is_deleted: bool) -> None:
        self.cancel()
        topic.status.advance(State.CLOSED)
        topic.status.forget_outage()
        topic.is_deleted = is_deleted
        topic.stop()
        topic.status.wake()

    def _on_failure(self, error: DagwatchError) -> None:
        assert self.topic is not None
        topic, status = self.topic, self.topic.status
        is_replaced = isinstance(error, TopicReplacedError)
        is_missing = isinstance(error, TopicNotFoundError)
        self._is_later |= is_replaced or is_missing
        self._stop(topic, is_deleted=is_replaced)
        if is_missing:  # the news of its deletion may have been lost, so ask for all names again
            self._topic_set.session.restart(str(error))
        self._owner._note_removal(topic, for_good=False)
        age = trio.current_time() - self._added_at
        if status.has_opened and age >= lasting_connection_seconds(self._pool.settings.backoff):
            self._delays.reset()
            self._failure = None
        delay = self._delays.take()
        self._timer = self._pool.timers.call_later(delay, self.add)
        if is_replaced:
            log.info("%s reads %s anew, since it was created again", self._whole.name, self._name)
            status.error = self._failure = None
        else:
            self._note_failure(f"{self._name} has failed, and is tried again: {error}")
        status.emit(TopicRemoved, error=status.error)

    def _refuse(self, fault: ValueError) -> None:
        """Report a name that a broker lists, but that this client may not send to one."""
        error = DagwatchError(f"{self._name!r} cannot be read, so leave it out by pattern: {fault}")
        self._note_failure(str(error))
        self._whole.emit(TopicAdded, topic=self._name)
        self._whole.emit(TopicRemoved, topic=self._name, error=error)

    def _note_failure(self, what: str) -> None:
        earlier = self._failure
        self._failure = Wait(earlier.since if earlier else trio.current_time(), self._name, what)
        level = logging.INFO if earlier and earlier.what == what else logging.WARNING
        log.log(level, "%s goes on with its other topics: %s", self._whole.name, what)
