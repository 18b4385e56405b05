"""Flow control: how far a consumer fetches ahead of the application, and what it may hold.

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

- An empty buffer has a permit out, so no segment stalls, however small the budget or large the
  entry. So each segment may hold one entry beyond the budget, in its buffer or in the inbox.
- Permits are topped up only once half of them are used, so that grants are few.
- The number of buffered messages is limited too: by `max_prefetch`, and far more tightly than usual
  where other consumers share the segment, since what this one has fetched they cannot work on.

Entries can be far larger than any before them, and permits cannot be taken back. So there is a hard
limit too. The *load* is all that the buffers, the inbox and the nacks hold, less that one entry of
each segment. In budgets:

    up to 1      the undecoded entries and nacked messages that permits are granted for
    from 1.25    no more is decoded ahead
    above 1.5    an entry is dropped as it comes, and asked for again; see `overflow.py`
    0.5 more     is what `process` may hold, which makes twice the budget in all

The chunks of incomplete messages come on top of that; see `assembly.py` and `bound_messages.py`.
"""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import trio

from .._protocol import schema
from .._protocol.frames import Frame
from .options import ConsumerOptions
from .received_entry import ReceivedEntry

if TYPE_CHECKING:
    from .inbox import Inbox
    from .received_run import ReceivedRun

# Until an entry has come, its size is taken to be this.
_FIRST_GUESS_BYTES = 1024 * 1024
_MAX_MESSAGES = 20_000
# The limit on a shared segment. It rises to what the application took in the last interval, so that
# a fast application is not kept waiting.
_MAX_SHARED_MESSAGES = 1000
_DEMAND_INTERVAL_SECONDS = 0.02
_MAX_PERMITS_PER_FLOW = 2**31 - 1
# Among many segments, equal shares are too small for the few that are busy. So this many, whose
# buffers the application keeps emptying, each get a sixteenth of the budget on top.
_MAX_BORROWERS, _LOANS_PER_BUDGET = 4, 16
_LOAN_SECONDS = 1.0
# The values of a larger run would outgrow the CPU's caches.
_MAX_RUN_BYTES, _RUNS_PER_BUDGET = 1024 * 1024, 32


class Budget:
    """What one consumer may hold and what it holds, over all its topics and segments."""

    def __init__(self, options: ConsumerOptions) -> None:
        self.limit, self.max_messages = options.max_buffer_bytes, options.max_prefetch
        self.limit_for_decoding = self.limit * 5 // 4
        self.limit_for_entries = self.limit * 3 // 2
        self.slack = self.limit // 4  # how far one segment may exceed its share
        self.limit_for_nacks = self.limit // 4
        # What one run may take as it is decoded. With `max_prefetch` there are no runs.
        self.limit_for_a_run = (
            min(self.limit // _RUNS_PER_BUDGET, _MAX_RUN_BYTES) if self.max_messages is None else 0
        )
        self.limit_for_extras_of_a_run = self.limit // 8  # its properties and long keys, decoded
        # What `process` may hold behind busy keys and between attempts.
        self.limit_for_process = max(self.limit // 2, 1)
        self.used = 0  # by undecoded entries and nacked messages; the inbox counts its own
        self.nacked = 0  # the part of `used` that is nacked messages
        self.assembling = 0  # the chunks of incomplete messages, which are outside the budget
        self.exempt = 0  # the part of `used` that is the first entry of a buffer
        self.messages = 0  # in the undecoded entries
        self.segments: set[Prefetch] = set()  # those being read, which get equal shares
        self.borrowers: dict[Prefetch, float] = {}  # each with the time at which it last ran dry

    @property
    def buffered(self) -> int:
        """All that the segments hold outside the inbox."""
        return self.used + self.assembling

    def leave(self, prefetch: "Prefetch") -> None:
        """Take away a segment's share, since it has nothing more to fetch."""
        self.segments.discard(prefetch)
        self.borrowers.pop(prefetch, None)

    def lend(self, prefetch: "Prefetch") -> None:
        """Raise the share of a segment that has run dry, unless others have all the loans."""
        borrowers, now = self.borrowers, trio.current_time()
        if prefetch not in borrowers and len(borrowers) >= _MAX_BORROWERS:
            idlest = min(borrowers, key=borrowers.__getitem__)
            if now < borrowers[idlest] + _LOAN_SECONDS:
                return
            del borrowers[idlest]
        if prefetch in self.segments:
            borrowers[prefetch] = now


class Prefetch:
    """One segment's undecoded entries, and a mirror of the broker's balance of permits for it.

    Small entries may lie in it as a `ReceivedRun`. Only the calls that name runs show that.
    """

    def __init__(self, budget: Budget, inbox: "Inbox") -> None:
        self.budget = budget
        self.messages = 0  # in the buffered entries
        self.is_shared = False  # other consumers get entries of this segment too
        # The segment has ended. One permit is then enough to notice if it is rewound.
        self.expects_nothing = False
        # While entries that were dropped are still to come again, more permits than this would
        # only bring others that have to be dropped.
        self.max_permits = _MAX_MESSAGES
        self._interval_ends, self._taken_in_interval, self._demand = 0.0, 0, 0
        self._inbox = inbox
        self._entries: deque[ReceivedEntry | ReceivedRun] = deque()
        self._count = 0  # of the entries, with those in runs
        self._bytes = self._held_aside = self._assembling = 0
        self._balance = self._largest_recent = self._last_permits = 0
        self._cautious_for = 0  # so many entries must be decoded before `_largest_recent` decays

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __iter__(self) -> Iterator[ReceivedEntry]:
        for each in self._entries:
            yield from [each] if isinstance(each, ReceivedEntry) else each.take_apart()

    @property
    def is_full(self) -> bool:
        """Whether the broker can send nothing more until the application has taken something."""
        return bool(self._entries) and (self._balance <= 0 or not self.max_permits)

    @property
    def first(self) -> ReceivedEntry:
        """The oldest entry. If it is in a run, that is taken apart."""
        first = self._entries[0]
        if isinstance(first, ReceivedEntry):
            return first
        self._replace_first(entries := first.take_apart())
        return entries[0]

    @property
    def first_run(self) -> "ReceivedRun | None":
        """The run with which it begins, if it does."""
        first = self._entries[0]
        return None if isinstance(first, ReceivedEntry) else first

    @property
    def first_size(self) -> int:
        return self._entries[0].first_size if self._entries else 0

    @property
    def bytes(self) -> int:
        """All that the segment holds outside the inbox."""
        return self._bytes + self._held_aside + self._assembling

    # What it holds.

    def add(self, entry: ReceivedEntry) -> None:
        self._add(entry, entry.size, 1)
        self._last_permits = entry.permits

    def add_run(self, run: "ReceivedRun") -> None:
        self._add(run, run.largest_size, len(run.counts))
        self._last_permits = run.counts[-1]

    def pop(self) -> ReceivedEntry:
        entry = self.first
        self._remove_first(1)
        return entry

    def pop_run(self, run: "ReceivedRun") -> None:
        self._remove_first(len(run.counts))

    def replace_first(self, entry: ReceivedEntry) -> None:
        """Put a whole message in the place of the chunk that has completed it."""
        entry.permits = self.first.permits
        self._replace_first([entry])

    def _add(self, item: "ReceivedEntry | ReceivedRun", largest_size: int, entries: int) -> None:
        budget, size, permits = self.budget, item.size, item.permits
        if not self._entries:
            budget.exempt += item.first_size
        self._entries.append(item)
        self._count += entries
        self._balance -= permits
        self.messages += permits
        budget.messages += permits
        self._bytes += size
        budget.used += size
        if largest_size >= self._largest_recent:
            self._largest_recent = largest_size
        elif not self._cautious_for:
            # It decays by 1% an entry, so that one huge entry does not slow the segment for ever.
            self._largest_recent = max(largest_size, int(self._largest_recent * 0.99**entries))

    def _remove_first(self, entries: int) -> None:
        budget, item = self.budget, self._entries.popleft()
        size, permits = item.size, item.permits
        self._count -= entries
        self.messages -= permits
        budget.messages -= permits
        self._bytes -= size
        budget.used -= size
        budget.exempt += self.first_size - item.first_size
        if not self._entries and len(budget.segments) > _MAX_BORROWERS:
            budget.lend(self)
        if self._cautious_for:
            self._cautious_for = max(self._cautious_for - entries, 0)
        if self.is_shared:
            self._note_demand(permits)

    def _replace_first(self, entries: list[ReceivedEntry]) -> None:
        first = self._entries.popleft()
        self._entries.extendleft(reversed(entries))
        growth = sum(entry.size for entry in entries) - first.size
        self._bytes += growth
        self.budget.used += growth
        self.budget.exempt += self.first_size - first.first_size

    def clear(self) -> None:
        """Drop the entries. The permits that are out stay valid."""
        budget = self.budget
        budget.used -= self._bytes
        budget.messages -= self.messages
        budget.exempt -= self.first_size
        self._entries.clear()
        self.messages = self._count = self._bytes = 0

    def discard(self) -> None:
        """Drop the entries and forget the permits."""
        self.clear()
        self.forget_permits()

    def hold_aside(self, size: int) -> None:
        """Count bytes that the segment holds outside this buffer. A negative size frees them."""
        self._held_aside += size
        self.budget.used += size

    def count_assembling(self, size: int) -> None:
        """Count chunks of incomplete messages, for the statistics. A negative size frees them.

        They take no room from the entries, or the chunks that complete them could never come.
        """
        self._assembling += size
        self.budget.assembling += size

    # The hard limit.

    def has_room_for(self, size: int) -> bool:
        """Whether an entry of that size may be kept."""
        budget, inbox = self.budget, self._inbox
        # One segment may not take all the slack, or the entries of every other would be dropped.
        if self._bytes + size > budget.slack and self._entries:
            share = budget.limit // (len(budget.segments) or 1)
            if self._bytes + size - self.first_size > share + budget.slack:
                return False
        if budget.used + inbox.memory + size <= budget.limit_for_entries:
            return True
        load = inbox.load(budget)
        if not self._entries:
            # It is the segment's one exempt entry, unless the inbox has that.
            size = min(size, inbox.exempt_bytes_of(self))
        return not size or load + size <= budget.limit_for_entries

    def has_room_for_all(self, size: int) -> bool:
        """Whether entries of that size may be kept, even if none of them is exempt."""
        budget = self.budget
        share = budget.limit // (len(budget.segments) or 1)
        is_within_its_share = self._bytes + size <= share + budget.slack
        load = budget.used + self._inbox.memory
        return is_within_its_share and load + size <= budget.limit_for_entries

    def note_drop(self, entry: ReceivedEntry) -> None:
        """Count an entry that had no room, and expect its like until all before it are decoded.

        Otherwise the small entries that came before it would bring the same flood when they come
        again. This way no entry is dropped twice for one cause.
        """
        self._balance -= entry.permits
        self._largest_recent = max(self._largest_recent, entry.size)
        self._cautious_for = max(self._cautious_for, self._count) + 1

    # Permits.

    def charge(self, permits: int) -> None:
        """Count permits that the broker has used. An entry that is dropped has cost them too."""
        self._balance -= permits

    def forget_permits(self) -> None:
        """Start from no permits, as the broker does for a new attachment."""
        self._balance = 0

    def limit_permits(self, count: int | None) -> None:
        self.max_permits = _MAX_MESSAGES if count is None else count

    def free_bytes(self) -> int:
        """How much more the segment should fetch now."""
        budget = self.budget
        limit, used = budget.limit, budget.used
        pool = budget.limit_for_decoding - self._inbox.memory
        if pool > limit:
            pool = limit
        share = (pool - budget.nacked) // (len(budget.segments) or 1)
        if budget.borrowers and self in budget.borrowers:
            share += limit // _LOANS_PER_BUDGET
        own, overall = share - self._bytes, pool - used
        return own if own < overall else overall  # `min` is slow, and this runs for each entry

    def permits_to_grant(self) -> int:
        """How many more permits the broker should get now. They are counted as granted."""
        max_messages = _MAX_MESSAGES
        if self.is_shared and self._demand < _MAX_MESSAGES:
            demand = self._demand
            max_messages = demand if demand > _MAX_SHARED_MESSAGES else _MAX_SHARED_MESSAGES
        if self.messages > max_messages // 2:  # each grant costs a write, and its answer a read
            return 0
        # This runs twice for each entry. Mostly it is plain, without `free_bytes`, that over half
        # of the permits are left: half of the messages that may come, or of an equal share.
        budget, doubled = self.budget, 2 * self._balance
        if doubled > max_messages - self.messages or (
            doubled * self._largest_recent * len(budget.segments) > budget.limit
            and self not in budget.borrowers
        ):
            return 0
        # A shared segment gets only a few batches for each grant. Its last permits still bring a
        # whole one, so waiting for that saves grants.
        if self.is_shared and self._entries and 0 < self._balance < self._last_permits:
            return 0
        entries_that_fit = self.free_bytes() // (self._largest_recent or _FIRST_GUESS_BYTES)
        wanted = max_messages - self.messages
        if wanted > entries_that_fit or wanted > self.max_permits:
            wanted = entries_that_fit if entries_that_fit < self.max_permits else self.max_permits
        if self.expects_nothing:
            wanted = 0
        elif budget.max_messages is not None:
            wanted = min(wanted, self._entries_within(budget.max_messages))
        if wanted <= 0:
            if self._entries or self._balance > 0 or not (self.max_permits and self.may_have_one()):
                return 0
            wanted = 1
        if self._balance > wanted // 2:
            return 0
        granted = wanted - self._balance
        self._balance = wanted
        return granted

    def permits_for_one(self) -> int:
        """The permits with which an entry can come, room or not. They are counted as granted."""
        granted = max(1 - self._balance, 0)
        self._balance += granted
        return granted

    def may_have_one(self) -> bool:
        """Whether the empty buffer may fetch an entry. If not, the inbox tells when it may."""
        if self.has_room_for(self._largest_recent):
            return True
        self._inbox.wait_for_room()
        return False

    def _entries_within(self, max_prefetch: int) -> int:
        """How many entries like the last may come before the segment has its part of that."""
        budget, undecoded = self.budget, max_prefetch - len(self._inbox.ready)
        share = -(-undecoded // (len(budget.segments) or 1))
        room = min(share - self.messages, undecoded - budget.messages)
        return room // self._last_permits if self._last_permits else 0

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
