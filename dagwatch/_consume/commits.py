"""Commits: waiting until the broker has confirmed a consumer's acks, and reporting lost ones.

An ack is *lost* if the client gives up on it, as when its segment has gone to another consumer.
Its message may then come again, which the next commit reports, once.
"""

from collections.abc import Callable

import trio

from .._model.errors import CommitError
from .._session.settings import Settings
from .._session.status import Status
from .batch_index_acks import BatchIndexAcks
from .subscribed_topic import SubscribedTopic

# A commit waits for `request_timeout` in this many steps, so that a step can be left uncounted.
_COMMIT_STEPS = 4


class Commits:
    """The acks of one consumer that are not known to be kept.

    It looks only at the topics that have had an ack since the last commit, so an application that
    commits every message pays nothing for its idle topics.
    """

    def __init__(
        self, status: Status, settings: Settings, batch_index_acks: BatchIndexAcks
    ) -> None:
        self.losses = 0  # how often acks were lost
        self.why_lost = ""  # the latest reason
        self._status, self._settings, self._batch_index_acks = status, settings, batch_index_acks
        self._reported_losses = 0
        self._topics: dict[SubscribedTopic, None] = {}

    def note_ack(self, topic: SubscribedTopic) -> None:
        self._topics[topic] = None

    def note_lost_acks(self, why: str) -> None:
        self.losses += 1
        self.why_lost = why

    def forget(self, topic: SubscribedTopic) -> None:
        """The topic has stopped, and has given up its acks."""
        self._topics.pop(topic, None)

    def are_confirmed(self) -> bool:
        return all(topic.acks_confirmed for topic in self._topics)

    def send(self) -> Callable[[], bool]:
        """Send the acks made so far. Returns a test of whether those are confirmed or lost."""
        self._topics = {topic: None for topic in self._topics if topic.has_acks_to_commit}
        tests = [topic.send_acks() for topic in list(self._topics)]
        return lambda: all(is_settled() for is_settled in tests)

    async def commit(self) -> None:
        """Send the acks made so far and wait for their receipts, or raise CommitError."""
        status, reported = self._status, self._reported_losses
        is_settled, timeout = self.send(), self._settings.request_timeout
        await trio.lowlevel.checkpoint()
        steps_left = _COMMIT_STEPS
        while steps_left and not is_settled():
            with trio.move_on_after(timeout / _COMMIT_STEPS):
                await status.wait_until(is_settled)
            # On a slow link a receipt is queued behind prefetched messages. The broker is not
            # silent then, so such a step does not count towards the timeout.
            steps_left -= not all(topic.receipts_are_queued for topic in self._topics)
        if is_settled():
            for topic in list(self._topics):
                await topic.check_partial_acks(self._batch_index_acks)
        if status.error is not None:
            status.check_open()
        if self.losses > reported:
            self._reported_losses = self.losses
            why = "it was closed" if status.is_closed else self.why_lost
        elif not is_settled():
            why = f"after {timeout:g} s, {self.explain() or 'the broker has sent no receipt'}"
        else:
            return
        raise CommitError(
            f"{status.name} has unconfirmed acks, whose messages may come again: {why}"
        )

    def explain(self) -> str | None:
        """What holds up a topic that has unconfirmed acks, if its sessions know."""
        reasons = (each.status.waiting_for for each in self._topics if not each.acks_confirmed)
        return next(filter(None, reasons), None)
