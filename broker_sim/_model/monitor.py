"""The checks that a broker runs on a log by itself: expiry and the backlog quota.

- A subscription that has had no consumer for `subscription_expiration_time` is deleted.
- An entry older than `message_ttl` is acknowledged for every durable subscription.
- A backlog over `backlog_quota` disconnects the producers, or loses its oldest entries.

Pulsar looks for such work every few minutes. Here a timer is set only when there is work to come,
so that a log without these policies costs nothing, and a mock clock skips the waits.
"""

from collections.abc import Callable
from functools import partial

from .cursor import Cursor
from .environment import LogContext
from .ledgers import Ledgers
from .policies import Policies

# Pulsar's backlogQuotaCheckIntervalInSeconds is 60. A test should not have to wait that long.
_QUOTA_CHECK_SECONDS = 1
# Pulsar evicts down to this part of the quota.
_EVICTION_TARGET = 0.9
# Pulsar's default for messageExpiryCheckIntervalInMinutes.
_EXPIRY_CHECK_SECONDS = 5 * 60


class PolicyMonitor:
    """Enforces one log's policies that act with time. The log tells it of each relevant event."""

    def __init__(
        self,
        context: LogContext,
        ledgers: Ledgers,
        cursors: dict[str, Cursor],
        close_producers: Callable[[], None],
    ) -> None:
        self._context, self._ledgers, self._cursors = context, ledgers, cursors
        self._close_producers = close_producers
        self._is_quota_check_due = False
        # The entries that have outlived the TTL. A change of the TTL replaces the set, and timers
        # that hold the old set then do nothing.
        self._expired: set[int] = set()

    @property
    def is_over_quota(self) -> bool:
        quota = self._context.policies.backlog_quota
        return quota is not None and self._backlog_size() >= quota[0]

    def follow(self, before: Policies) -> None:
        """Act on a change of the policies."""
        policies = self._context.policies
        if policies.subscription_expiration_time != before.subscription_expiration_time:
            for name in self._cursors:
                self.note_activity(name)
        if policies.message_ttl != before.message_ttl:
            self._expired = set()
            for index in self._ledgers.stored:
                self._plan_expiry(index)
        self._plan_quota_check()

    def note_entry(self, index: int) -> None:
        self._plan_expiry(index)
        self._plan_quota_check()

    def note_new_position(self, name: str) -> None:
        """Act on a cursor that was made or moved, and may now be behind expired entries."""
        self.note_activity(name)
        self._plan_quota_check()
        if self._expired:
            expire = partial(self._expire_for, self._cursors[name], self._expired)
            self._context.env.call_later(_EXPIRY_CHECK_SECONDS, expire)

    def note_activity(self, name: str) -> None:
        """Restart a subscription's expiry timer, which runs only while it has no consumer."""
        cursor = self._cursors[name]
        minutes = self._context.policies.subscription_expiration_time
        if minutes and not cursor.consumers:
            cursor.idle_timer.start(minutes * 60, partial(self._delete_cursor, name, cursor))
        else:
            cursor.idle_timer.cancel()

    def _delete_cursor(self, name: str, cursor: Cursor) -> None:
        if self._cursors.get(name) is cursor:
            del self._cursors[name]

    def _plan_expiry(self, index: int) -> None:
        if ttl := self._context.policies.message_ttl:
            env = self._context.env
            age = (env.clock_ms() - self._ledgers.entries[index].content.publish_ms) / 1000
            env.call_later(max(ttl - age, 0), partial(self._expire, index, self._expired))

    def _expire(self, index: int, expired: set[int]) -> None:
        if expired is self._expired:
            expired.add(index)
            for cursor in self._durable_cursors():
                cursor.skip([index])

    def _expire_for(self, cursor: Cursor, expired: set[int]) -> None:
        if expired is self._expired and cursor.durable:
            cursor.skip(sorted(expired))

    def _plan_quota_check(self) -> None:
        if self._context.policies.backlog_quota and not self._is_quota_check_due:
            self._is_quota_check_due = True
            self._context.env.call_later(_QUOTA_CHECK_SECONDS, self._check_quota)

    def _check_quota(self) -> None:
        self._is_quota_check_due = False
        quota = self._context.policies.backlog_quota
        if quota is None or not self.is_over_quota:
            return
        if quota[1] == "consumer_backlog_eviction":
            self._evict_backlog(quota[0] * _EVICTION_TARGET)
        else:
            self._close_producers()

    def _evict_backlog(self, target: float) -> None:
        """Acknowledge the slowest cursor's oldest entries until about `target` bytes are left.

        Like Pulsar, it turns the excess share of bytes into the same share of entries.
        """
        while (size := self._backlog_size()) > target:
            slowest = min(self._durable_cursors(), key=lambda cursor: cursor.acks.first_unacked)
            first = slowest.acks.first_unacked
            count = int((size - target) / size * (len(self._ledgers.entries) - first))
            if not count:
                return
            slowest.skip(range(first, first + count))

    def _backlog_size(self) -> int:
        """The bytes from the oldest unacknowledged entry of any subscription on."""
        entries = self._ledgers.entries
        firsts = (cursor.acks.first_unacked for cursor in self._durable_cursors())
        return sum(len(each.content.data) for each in entries[min(firsts, default=len(entries)) :])

    def _durable_cursors(self) -> list[Cursor]:
        return [cursor for cursor in self._cursors.values() if cursor.durable]
