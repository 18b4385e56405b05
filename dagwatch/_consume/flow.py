"""Flow control: how far a consumer fetches ahead of the application.

A broker sends entries only against permits, which a consumer grants with the FLOW command. Each
message costs one permit. But the broker sends an entry whole as long as one permit is left, so the
balance can fall below zero; and nothing in the protocol limits bytes.

    broker --entries--> Prefetch, one for each segment --decoded on demand--> Inbox
       ^                    |
       +------permits-------+

The application's limit, `max_buffer_bytes`, is in bytes. It is the consumer's `Budget`, and each
segment that is being read may fill an equal share. `Prefetch` turns its free bytes into permits by
assuming the worst: that every permit brings a whole entry, as large as the largest recent one.

Three rules come on top of that:

- An empty buffer always has a permit out, so no segment stalls, however small the budget or large
  the entry. The budget is therefore a target and no hard limit.
- Permits are topped up only once half of them are used, so that grants are few.
- The number of buffered messages is limited too, and far more tightly where other consumers share
  the segment, since what this one has fetched they cannot work on.
"""

from collections import deque
from collections.abc import Iterator

import trio

from .._protocol import schema
from .._protocol.frames import Frame
from .options import ConsumerOptions
from .received_entry import ReceivedEntry

# Until an entry has come, its size is taken to be this.
_FIRST_GUESS_BYTES = 1024 * 1024
_MAX_MESSAGES = 20_000
# The limit on a shared segment. It rises to what the application took in the last interval, so that
# a fast application is not kept waiting.
_MAX_SHARED_MESSAGES = 1000
_DEMAND_INTERVAL_SECONDS = 0.02
_MAX_PERMITS_PER_FLOW = 2**31 - 1


class Budget:
    """The bytes of undecoded entries that one consumer may buffer, over all its segments."""

    def __init__(self, options: ConsumerOptions) -> None:
        self.limit, self.max_messages = options.max_buffer_bytes, options.max_prefetch
        # What `process` may hold behind busy keys and between attempts.
        self.limit_for_process = max(self.limit // 2, 1)
        self.used = 0
        self.segments: set[object] = set()  # those being read, which get equal shares


class Prefetch:
    """One segment's undecoded entries, and a mirror of the broker's balance of permits for it."""

    def __init__(self, budget: Budget) -> None:
        self.messages = 0  # in the buffered entries
        self.is_shared = False  # other consumers get entries of this segment too
        # The segment has ended. One permit is then enough to notice if it is rewound.
        self.expects_nothing = False
        self._interval_ends, self._taken_in_interval, self._demand = 0.0, 0, 0
        self._budget = budget
        self._entries: deque[ReceivedEntry] = deque()
        self._bytes = self._balance = self._largest_recent = self._last_permits = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def is_full(self) -> bool:
        """Whether the broker can send nothing more until the application has taken something."""
        return bool(self._entries) and self._balance <= 0

    @property
    def first(self) -> ReceivedEntry:
        return self._entries[0]

    def charge(self, permits: int) -> None:
        """Count permits that the broker has used. An entry that is dropped has cost them too."""
        self._balance -= permits

    def forget_permits(self) -> None:
        """Start from no permits, as the broker does for a new attachment."""
        self._balance = 0

    def discard(self) -> None:
        """Drop the entries and forget the permits."""
        self.clear()
        self.forget_permits()

    def clear(self) -> None:
        """Drop the entries. The permits that are out stay valid."""
        self._budget.used -= self._bytes
        self._entries.clear()
        self.messages = self._bytes = 0

    def add(self, entry: ReceivedEntry) -> None:
        self._entries.append(entry)
        self.charge(entry.permits)
        self._last_permits = entry.permits
        self.messages += entry.permits
        self._bytes += entry.size
        self._budget.used += entry.size
        # It decays by 1% an entry, so that one huge entry does not slow the segment for ever.
        self._largest_recent = max(entry.size, self._largest_recent * 99 // 100)

    def pop(self) -> ReceivedEntry:
        entry = self._entries.popleft()
        self.messages -= entry.permits
        self._bytes -= entry.size
        self._budget.used -= entry.size
        if self.is_shared:
            self._note_demand(entry.permits)
        return entry

    def permits_to_grant(self) -> int:
        """How many more permits the broker should get now. They are counted as granted."""
        max_messages = _MAX_MESSAGES
        if self.is_shared:
            max_messages = min(max(self._demand, _MAX_SHARED_MESSAGES), max_messages)
        if self.messages > max_messages // 2:  # each grant costs a write, and its answer a read
            return 0
        # A shared segment gets only a few batches for each grant. Its last permits still bring a
        # whole one, so waiting for that saves grants.
        if self.is_shared and self._entries and 0 < self._balance < self._last_permits:
            return 0
        budget = self._budget
        share = budget.limit // max(len(budget.segments), 1)
        free_bytes = min(share - self._bytes, budget.limit - budget.used)
        entries_that_fit = free_bytes // (self._largest_recent or _FIRST_GUESS_BYTES)
        wanted = 0 if self.expects_nothing else min(entries_that_fit, max_messages - self.messages)
        if not self._entries:
            wanted = max(wanted, 1)
        if wanted <= 0 or self._balance > wanted // 2:
            return 0
        granted = wanted - self._balance
        self._balance = wanted
        return granted

    def _note_demand(self, messages: int) -> None:
        """Keep `_demand` at the number of messages that were taken in the previous interval."""
        if (now := trio.current_time()) > self._interval_ends:
            is_continuous = now <= self._interval_ends + _DEMAND_INTERVAL_SECONDS
            self._demand = self._taken_in_interval if is_continuous else 0
            self._interval_ends, self._taken_in_interval = now + _DEMAND_INTERVAL_SECONDS, 0
        self._taken_in_interval += messages


def flow_frames(consumer_id: int, grants: list[int]) -> Iterator[Frame]:
    """Empty `grants` into FLOW commands.

    The connection's writer runs this generator only when it is about to write, so all that has been
    granted until then goes as one command.
    """
    permits = sum(grants)
    grants.clear()
    while permits > 0:
        granted = min(permits, _MAX_PERMITS_PER_FLOW)
        yield Frame(schema.Flow(consumer_id=consumer_id, messagePermits=granted))
        permits -= granted
