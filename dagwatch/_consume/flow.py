"""Entries that were fetched ahead of the application, and the permits that bring them."""

from collections import deque

import trio

from .received_entry import ReceivedEntry

# Until an entry has come, its size is taken to be this.
_FIRST_GUESS_BYTES = 1024 * 1024
_MOST_MESSAGES = 20_000
# Where others share a segment, fetching further ahead would keep work from them; unless the
# application has just taken more than this within a moment.
_MOST_SHARED_MESSAGES = 1000
_MOMENT_SECONDS = 0.02


class Budget:
    """A consumer's bytes, of which each segment that is being read may use an equal part."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.readers: set[object] = set()


class Prefetch:
    """One segment's part. It mirrors the broker's balance of permits, which can be negative."""

    def __init__(self, budget: Budget) -> None:
        self.messages = 0
        self.is_shared = False
        self.expects_nothing = False  # so one permit will do, and it needs no part of the budget
        self._moment_ends, self._taken_in_moment, self._appetite = 0.0, 0, 0
        self._budget = budget
        self._arrivals: deque[ReceivedEntry] = deque()
        self._bytes = self._balance = self._largest_recent = self._last_permits = 0

    def __bool__(self) -> bool:
        return bool(self._arrivals)

    @property
    def is_full(self) -> bool:
        return bool(self._arrivals) and self._balance <= 0

    @property
    def first(self) -> ReceivedEntry:
        return self._arrivals[0]

    def charge(self, permits: int) -> None:
        self._balance -= permits

    def forget_permits(self) -> None:
        self._balance = 0

    def discard(self) -> None:
        """The next attachment starts with nothing, and with no permits."""
        self.clear()
        self.forget_permits()

    def clear(self) -> None:
        self._budget.used -= self._bytes
        self._arrivals.clear()
        self.messages = self._bytes = 0

    def add(self, arrival: ReceivedEntry) -> None:
        self._arrivals.append(arrival)
        self.charge(arrival.permits)
        self._last_permits = arrival.permits
        self.messages += arrival.permits
        self._bytes += arrival.size
        self._budget.used += arrival.size
        self._largest_recent = max(arrival.size, self._largest_recent * 99 // 100)

    def pop(self) -> ReceivedEntry:
        arrival = self._arrivals.popleft()
        self.messages -= arrival.permits
        self._bytes -= arrival.size
        self._budget.used -= arrival.size
        if self.is_shared:
            self._note_appetite(arrival.permits)
        return arrival

    def permits_to_grant(self) -> int:
        max_messages = _MOST_MESSAGES
        if self.is_shared:
            max_messages = min(max(self._appetite, _MOST_SHARED_MESSAGES), max_messages)
        if self.messages > max_messages // 2:  # each grant costs a write, and its answer a read
            return 0
        # A shared segment gets only a few batches for each grant. Its last permits still bring a
        # whole one, so waiting for that saves grants.
        if self.is_shared and self._arrivals and 0 < self._balance < self._last_permits:
            return 0
        budget = self._budget
        part = budget.limit // max(len(budget.readers), 1)
        room = min(part - self._bytes, budget.limit - budget.used)
        # There are no permits for bytes, and each permit can bring a whole entry.
        entries_that_fit = room // (self._largest_recent or _FIRST_GUESS_BYTES)
        wanted = 0 if self.expects_nothing else min(entries_that_fit, max_messages - self.messages)
        if not self._arrivals:
            wanted = max(wanted, 1)
        if wanted <= 0 or self._balance > wanted // 2:
            return 0
        granted = wanted - self._balance
        self._balance = wanted
        return granted

    def _note_appetite(self, messages: int) -> None:
        if (now := trio.current_time()) > self._moment_ends:
            is_continuous = now <= self._moment_ends + _MOMENT_SECONDS
            self._appetite = self._taken_in_moment if is_continuous else 0
            self._moment_ends, self._taken_in_moment = now + _MOMENT_SECONDS, 0
        self._taken_in_moment += messages
