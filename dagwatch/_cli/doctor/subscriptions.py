"""Judges whether subscriptions keep a topic's messages, and those of its dead-letter topics.

A broker deletes a sealed segment once the *registered* subscriptions have read it, and does not
reveal which those are. But it gives each of them a cursor on every new segment, so a subscription
that lacks one has not been registered.

Nor does it know which topics hold dead letters, so those are found by their names.
"""

import re

from ..._admin.client import Admin
from ..._admin.settings import RETENTION, SettingsReader
from ..._admin.stalls import enumerate_briefly
from ..._admin.stats import SubscriptionStats, TopicStats
from ..._model.errors import DagwatchError, TopicNotFoundError
from ..._model.names import TopicName, parse_subscription
from ..._protocol.refusals import lacks_permission
from .cures import Cures
from .report import Finding, Status

# Such as orders-dead, orders.dead-letters, and the Java client's orders-billing-DLQ.
_DEAD_LETTER_NAME = re.compile(r"(?<![a-z])(dlq|dead(letters?)?)(?![a-z])", re.IGNORECASE)
_MOST_DEAD_LETTER_TOPICS = 20


async def is_classic(admin: Admin, topic: TopicName) -> bool:
    """Whether a topic is classic and not scalable. Raises TopicNotFoundError if it is neither."""
    try:
        await admin.layout(str(topic))
    except TopicNotFoundError:
        if await admin._classic_partitions(topic) is None:
            raise
        return True
    return False


class SubscriptionChecks:
    """The checks of a topic or, if that is None, of a namespace."""

    def __init__(
        self,
        admin: Admin,
        reader: SettingsReader,
        namespace: str,
        topic: TopicName | None,
        cures: Cures,
    ) -> None:
        self._admin, self._reader, self._cures = admin, reader, cures
        self._namespace, self._topic = namespace, topic

    async def subscriptions(self) -> list[Finding]:
        if self._topic is None:
            return [Finding(Status.UNCHECKED, "name a topic")]
        findings = await self._judge(self._topic, await is_classic(self._admin, self._topic))
        return findings or [
            Finding(Status.UNUSED, "there is none, so only retention keeps messages")
        ]

    async def dead_letters(self) -> list[Finding]:
        topics, findings = await self._dead_letter_topics(), []
        for topic in topics[:_MOST_DEAD_LETTER_TOPICS]:
            try:
                classic = await is_classic(self._admin, topic)
                found = await self._judge(topic, classic)
                findings += found or [await self._judge_unsubscribed(topic, classic)]
            except ValueError as error:  # another client has chosen a name that we do not take
                findings.append(Finding(Status.UNCHECKED, str(error)))
            except DagwatchError as error:
                if not (lacks_permission(error) or isinstance(error, TopicNotFoundError)):
                    raise
                findings.append(Finding(Status.UNCHECKED, str(error)))
        if others := [topic.path for topic in topics[_MOST_DEAD_LETTER_TOPICS:]]:
            findings.append(
                Finding(Status.UNCHECKED, f"too many; name one of {enumerate_briefly(others)}")
            )
        if topics != [self._topic]:
            like = f"{self._topic.local if self._topic else 'orders'}-dead or ...-DLQ"
            seen = "only topics named like {} were seen" if topics else "no topic is named like {}"
            advice = "if your dead letters go to another, check that one for a subscription"
            findings.append(Finding(Status.UNCHECKED, f"{seen.format(like)}; {advice}"))
        return findings

    async def _dead_letter_topics(self) -> list[TopicName]:
        if self._topic is not None and _DEAD_LETTER_NAME.search(self._topic.local):
            return [self._topic]
        names = await self._admin.topics(self._namespace)
        names += await self._admin._classic_topics(self._namespace)
        begins = self._topic.local if self._topic else ""
        found = {name.rpartition("/")[2] for name in names}
        return [
            TopicName(self._namespace, local)
            for local in sorted(found)
            if local.startswith(begins) and _DEAD_LETTER_NAME.search(local)
        ]

    async def _judge(self, topic: TopicName, classic: bool) -> list[Finding]:
        """Judge each subscription that keeps messages. The list is empty only if there is none."""
        names = sorted(await self._admin._subscriptions(topic, classic=classic))
        if classic:
            keepers = enumerate_briefly([repr(name) for name in names])
            kept = Finding(Status.OK, f"{topic.path} keeps its messages for {keepers}")
            return [kept] if names else []
        stats = await self._admin._stats(topic)
        keeps_all = await self._keeps_for_ever(None)
        findings = [
            self._judge_registration(topic, stats, stats.subscriptions[name], keeps_all=keeps_all)
            for name in names
            if name in stats.subscriptions
        ]
        if unserved := [str(n) for n, segment in stats.segments.items() if not segment.served]:
            where = f"segment {enumerate_briefly(unserved)} of {topic.path}"
            why = f"no broker serves {where}, so the subscriptions there cannot be seen"
            findings.append(Finding(Status.UNCHECKED, why))
        return findings

    def _judge_registration(
        self, topic: TopicName, stats: TopicStats, each: SubscriptionStats, *, keeps_all: bool
    ) -> Finding:
        who = f"{each.name!r} of {topic.path}"
        try:
            command = f"subscriptions create --mode {each.mode}"
            cure = self._cures.dagwatch(command, topic.path, parse_subscription(each.name))
        except ValueError:  # another client has chosen a name that cannot be registered
            cure = None
        # The broker keeps the mode for good, and labels a stream without members as a queue.
        is_guess = each.mode == "queue" and not each.consumers
        how = ", with --mode stream if it is one:" if is_guess else ":"
        active = [segment for segment in stats.segments.values() if not segment.sealed]
        if lacking := [str(s.id) for s in active if s.served and s.id not in each.cursors]:
            message = (
                f"{who} is not registered: it has no position in segment "
                f"{enumerate_briefly(lacking)}, and can miss messages. Delete it if nobody reads "
                f"it, or else register it{how}"
            )
            return Finding(Status.RISK, message, cure)
        if keeps_all:
            return Finding(Status.OK, f"retention keeps every sealed segment for {who}")
        message = (
            f"a broker does not reveal whether {who} is registered; if not, a sealed segment can "
            f"be deleted unread. If it is in use, register it, which moves no position{how}"
        )
        return Finding(Status.UNCHECKED, message, cure)

    async def _judge_unsubscribed(self, topic: TopicName, classic: bool) -> Finding:
        if await self._keeps_for_ever(topic if classic else None):
            return Finding(Status.OK, f"retention keeps the letters in {topic.path} for ever")
        if classic:
            command = "topics create-subscription --subscription dead-letters --messageId earliest"
            cure = self._cures.pulsar_admin(command, topic.classic)
        else:
            cure = self._cures.dagwatch("subscriptions create", topic.path, "dead-letters")
        message = f"{topic.path} has no subscription, so its letters last only as long as retention"
        return Finding(Status.RISK, message, cure)

    async def _keeps_for_ever(self, classic: TopicName | None) -> bool:
        """Whether retention is known to have no limit."""
        try:
            return (await self._reader.in_force(RETENTION, classic)).value == (None, None)
        except DagwatchError:  # the check of retention has said why
            return False
