"""Judges the settings that can lose or repeat messages.

A cure sets a policy on the topic if the topic's own is at fault, and otherwise on the namespace.
That overrides a broker's default without a restart. No cure deletes a message.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..._admin.client import Admin
from ..._admin.settings import (
    AGE_QUOTA,
    DEDUPLICATION,
    EXPIRY_MINUTES,
    RETENTION,
    SET_BY,
    SIZE_QUOTA,
    TTL_SECONDS,
    Policy,
    Quota,
    Setting,
    SettingsReader,
)
from ..._model.errors import AdminError, DagwatchError, TopicNotFoundError
from ..._model.names import TopicName
from ..._protocol.refusals import NO_REASON, lacks_permission
from ..units import format_duration, format_size
from .cures import Cures
from .report import Finding, Report, Status, within
from .subscriptions import SubscriptionChecks, is_classic

T = TypeVar("T")

SETTINGS_CHECKS = (
    "retention",
    "message TTL",
    "size quota",
    "age quota",
    "expiry",
    "deduplication",
    "batch acks",
    "subscriptions",
    "dead letters",
)
# A check makes several requests, and has the time for this many that are slow.
_TIMEOUTS_PER_CHECK = 3
_DAY = 86400


async def check_settings(
    admin: Admin,
    namespace: str,
    topic: TopicName | None,
    seconds: float,
    report: Report,
    cures: Cures,
) -> None:
    """Report all `SETTINGS_CHECKS`. `seconds` is the time for one request."""

    def limit(work: Awaitable[T]) -> Awaitable[T]:
        fault = "the admin service did not answer"
        return within(_TIMEOUTS_PER_CHECK * seconds, work, fault, "try a longer --timeout")

    try:
        has_own_policies = topic is not None and await limit(is_classic(admin, topic))
    except DagwatchError as error:
        report.add("admin", *_without_an_answer(error))
        report.skip(SETTINGS_CHECKS, "the admin service did not show the topic")
        return

    reader = SettingsReader(admin, namespace)
    policies = _PolicyChecks(reader, namespace, topic if has_own_policies else None, cures)
    keepers = SubscriptionChecks(admin, reader, namespace, topic, cures)
    checks: list[Callable[[], Awaitable[list[Finding]]]] = [
        policies.retention,
        policies.message_ttl,
        policies.size_quota,
        policies.age_quota,
        policies.expiry,
        policies.deduplication,
        policies.batch_acks,
        keepers.subscriptions,
        keepers.dead_letters,
    ]
    for done, (name, check) in enumerate(zip(SETTINGS_CHECKS, checks, strict=True), 1):
        try:
            findings = await limit(check())
        except DagwatchError as error:
            report.add(name, *(failure := _without_an_answer(error)))
            if failure.status is Status.BROKEN:
                report.skip(SETTINGS_CHECKS[done:], f"the check of {name} has failed")
                return
        else:
            for finding in findings:
                report.add(name, *finding)


def _without_an_answer(error: DagwatchError) -> Finding:
    """What the admin service withholds is not checked. Any other failure is a break."""
    if isinstance(error, TopicNotFoundError):
        return Finding(Status.BROKEN, f"{error}; check that both URLs are of one cluster")
    # A gateway may pass only some routes. Its refusal has none of a broker's reasons.
    is_hidden = isinstance(error, AdminError) and error.status < 500 and error.reason == NO_REASON
    is_withheld = is_hidden or lacks_permission(error)
    return Finding(Status.UNCHECKED if is_withheld else Status.BROKEN, str(error))


class _PolicyChecks:
    """The checks of a namespace's policies, or of those of a classic topic in it."""

    def __init__(
        self, reader: SettingsReader, namespace: str, classic: TopicName | None, cures: Cures
    ) -> None:
        self._reader, self._namespace = reader, namespace
        self._classic, self._cures = classic, cures

    async def retention(self) -> list[Finding]:
        retention = await self._read(RETENTION)
        seconds, max_bytes = retention.value
        if seconds != 0 and max_bytes != 0:
            age = "for ever" if seconds is None else f"for {format_duration(seconds)}"
            size = "" if max_bytes is None else f", up to {format_size(max_bytes)} a segment"
            return [_ok(retention, f"messages are kept {age}{size}")]
        # A broker refuses a retention that is not longer than the backlog's quota of age.
        try:
            days = max((await self._read(AGE_QUOTA)).value.limit, 0) // _DAY + 1
        except DagwatchError:
            days = 1
        if retention.level == "topic":
            cure = self._set(retention, f"set-retention --time {days}d --size -1")
        else:
            command = f"topics retention --time {days}d --size unlimited"
            cure = self._cures.dagwatch(command, self._namespace)
        harm = "what no subscription waits for is deleted, and nothing can be read again"
        return [self._risk(retention, "none", harm, f"keep {days}d of messages", cure)]

    async def message_ttl(self) -> list[Finding]:
        ttl = await self._read(TTL_SECONDS)
        if ttl.value <= 0:
            return [_ok(ttl, "none")]
        flag = "--ttl" if ttl.level == "topic" else "--messageTTL"
        cure = self._set(ttl, f"set-message-ttl {flag} 0")
        harm = "an older message is dropped unread, and no consumer is told"
        return [
            self._risk(ttl, format_duration(ttl.value), harm, "let backlogs grow instead", cure)
        ]

    async def size_quota(self) -> list[Finding]:
        return await self._quota(SIZE_QUOTA, format_size, "--type destination_storage --limit")

    async def age_quota(self) -> list[Finding]:
        return await self._quota(AGE_QUOTA, format_duration, "--type message_age --limitTime")

    async def _quota(
        self, policy: Policy[Quota], describe: Callable[[int], str], flags: str
    ) -> list[Finding]:
        quota = await self._read(policy)
        limit = quota.value.limit
        if not quota.value.evicts:
            return [_ok(quota, "none" if limit < 0 else f"producers stop at {describe(limit)}")]
        cure = self._set(quota, f"set-backlog-quota {flags} {limit} --policy producer_request_hold")
        harm, effect = "a backlog beyond that is dropped unread", "stop the producers there instead"
        return [self._risk(quota, describe(limit), harm, effect, cure)]

    async def expiry(self) -> list[Finding]:
        expiry = await self._read(EXPIRY_MINUTES)
        if expiry.value <= 0:
            return [_ok(expiry, "subscriptions do not expire")]
        cure = self._set(expiry, "set-subscription-expiration-time --time 0")
        harm = "a subscription that has no consumer for so long loses its position and its backlog"
        effect = "keep idle subscriptions and their backlogs"
        return [self._risk(expiry, format_duration(60 * expiry.value), harm, effect, cure)]

    async def deduplication(self) -> list[Finding]:
        switch = await self._read(DEDUPLICATION)
        if switch.value:
            return [_ok(switch, "on")]
        cure = self._set(switch, "set-deduplication --enable")
        harm = "a send whose receipt is lost can be stored twice"
        return [self._risk(switch, "off", harm, "turn it on", cure)]

    async def batch_acks(self) -> list[Finding]:
        if await self._reader.keeps_acks_within_batches():
            return [Finding(Status.OK, "the broker keeps the acks of single messages in a batch")]
        message = (
            "the broker drops the acks of part of a batch, so those messages can come again; "
            "put this in each broker.conf, and restart the brokers:"
        )
        return [Finding(Status.RISK, message, "acknowledgmentAtBatchIndexLevelEnabled=true")]

    async def _read(self, policy: Policy[T]) -> Setting[T]:
        return await self._reader.in_force(policy, self._classic)

    def _set(self, setting: Setting[Any], command: str) -> str:
        own = self._classic if setting.level == "topic" else None
        return self._cures.set_policy(command, own or self._namespace)

    def _risk(self, setting: Setting[Any], seen: str, harm: str, effect: str, cure: str) -> Finding:
        """The message ends with what the cure does, and how far that reaches."""
        reach = "this topic" if setting.level == "topic" else f"all of {self._namespace}"
        message = f"{seen} ({SET_BY[setting.level]}): {harm}. To {effect}, for {reach}:"
        return Finding(Status.RISK, message, cure)


def _ok(setting: Setting[Any], seen: str) -> Finding:
    return Finding(Status.OK, f"{seen} ({SET_BY[setting.level]})")
