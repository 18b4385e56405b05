"""The reconnect rule: opening fails fast, and whatever has opened reconnects for ever.

A *session* is anything that a broker forgets when a connection ends: a watch, a group membership,
or the producer or consumer of one segment. A *link* keeps one connection up for many sessions.

Opening. Each address is tried once, and a failure goes to the caller. Only a passing state, such as
a segment that is still loading, is retried: for `connect_timeout` plus `request_timeout` at each
step of the open (the layout, then the segments). With `fail_fast=False` the first attempt is
retried like any later one.

Delays. After that there is no limit on attempts. Delay number n, from 1, is random between half and
all of min(0.1 s * 2**n, 30 s): first 0.1 to 0.2 s, then 0.2 to 0.4 s, and finally 15 to 30 s. Here
and under Reset, 0.1 s and 30 s are the defaults of `Backoff`.
  - After a lost connection or a failed dial, all sessions of the link share one delay and one dial
    (`RedialLoop`), which starts at the URL's next address. A fail-fast open cuts that delay short.
  - A session that is refused or times out has a delay of its own (`SessionRetries`), and the others
    keep the connection. One that only waits for another client to leave asks every 20 to 500 ms.
  - A session that *restarts* for a routine reason, as when its segment moves, takes that same delay
    of its own. That is no outage until the third restart in a row without being served.
Each attempt looks up a segment's owner again, since the segment may have moved.

Reset. The delays start again from 0.1 s only when a session is *served*. Being connected is not
enough, or a broker that accepts connections and then refuses all work would cause a hot loop.
  - Served means that a watch got an update, a member's join was accepted, or a segment's session
    had a send or ack confirmed or stayed up for 1 s. A proxy's lookup link needs only an answer.
  - A client with nothing open has no watch to be served, so its connection must last for 30 s.
  - If a connection ends in a bad frame, its link is reset only if it had been serving for 30 s.

Silence. After `keepalive` (10 s) without a byte the client pings, and after as long again it drops
the connection. One that carries sends gets up to 30 s more if the broker answers on another, since
brokers throttle by not reading (`_net/pings.py`). A request, an attach and the oldest unconfirmed
send each time out after `request_timeout`, a clock that stands still while the reply is queued
behind other bytes. At the service URL, a session's every third timeout, or "not ready" for a watch
or a join, moves the link to the URL's next address, or to another broker behind a proxy.

Identity. These persist across a reconnect:
  - A watch's session id, so that the broker and the application see one watch for its whole life.
  - A producer's name and the sequence ids of its batches, by which a broker deduplicates a resend.
  - A member's name, under which the controller keeps its segments, and its id, by which it leaves.
Producer ids and segments' consumer ids are new at each attach, so that a late frame cannot be taken
for one of the new attachment. A temporary reader has a new name, since its cursor may outlive it.

Fatal. An error that is not `retryable` stops the object that it concerns, whose calls then raise
it (`default_verdict`): a denied permission, a rejected token that cannot be renewed, a broker
without scalable topics, or a request that can never succeed. So does a topic that stays missing for
`request_timeout` or has moved to another cluster, a producer's topic that is terminated or taken by
another exclusive producer, and a consumer's that is deleted and created again. All else is retried,
bad frames and segments that cannot be loaded included.

Exceptions. Each kind of session may overrule `default_verdict` in its `classify`. A missing segment
is retried until the layout explains it (`_topic/segment.py`), and so is a listener name that has
worked before (`session.py`). A subscription works around some policies (`SubscribedSegment`). A
session that only inspects a segment may give up, and leave its object running (`SealRecovery`).
"""

import enum
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from random import Random, SystemRandom
from typing import NamedTuple

import tenacity
import trio

from .._model.arguments import require_seconds
from .._model.errors import DagwatchError, ProtocolError

# A segment's session that stays attached this long counts as served, even if the topic is idle.
LASTING_ATTACHMENT_SECONDS = 1.0
# The bounds of the delay while another client is in the way.
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 0.5
# From this many restarts on, with no service in between, they are reported as an outage.
_RESTART_LIMIT = 3
# After this many attempts that a broker has left unanswered, another broker is tried.
_STALL_LIMIT = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Backoff:
    """How long a client waits between attempts to reconnect. Pass it to `open_client`.

    Delay number n is random between half and all of `min(initial * 2**n, maximum)`, and is never
    less than `initial`. The delays start again once a broker has served the client, which takes
    more than accepting a connection. `process` uses the same delays between a handler's attempts.

    Args:
        initial: The shortest delay, in seconds.
        maximum: The longest delay, in seconds.
        rng: The source of the jitter. A seeded `random.Random` makes the delays repeatable.

    Raises:
        ValueError: A duration is not positive, or `initial` exceeds `maximum`.
        TypeError: An argument is of the wrong type.

    Example:
        Never wait longer than five seconds::

            dagwatch.open_client(url, backoff=dagwatch.Backoff(maximum=5))
    """

    initial: float = 0.1
    maximum: float = 30.0
    rng: Random = field(default_factory=SystemRandom, compare=False, repr=False)

    def __post_init__(self) -> None:
        if require_seconds("initial", self.initial) > require_seconds("maximum", self.maximum):
            raise ValueError(f"initial ({self.initial}) must not exceed maximum ({self.maximum})")
        if not isinstance(self.rng, Random):
            raise TypeError(f"rng must be a random.Random, not {type(self.rng).__name__}")


# Pickles made by release 0.1.0 name Backoff by the module that it was in then.
sys.modules["dagwatch._model.backoff"] = sys.modules[__name__]


class Delays:
    """One series of delays that follows a `Backoff`.

    The cap applies before the jitter. tenacity's own jittered wait does the reverse, so that after
    a long outage every client waits exactly the maximum and all return at once.
    """

    __slots__ = ("_backoff", "_ceiling")

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._ceiling = backoff.initial

    def reset(self) -> None:
        self._ceiling = self._backoff.initial

    def take(self) -> float:
        """The next delay, in seconds."""
        backoff = self._backoff
        self._ceiling = min(2 * self._ceiling, backoff.maximum)
        return backoff.rng.uniform(max(backoff.initial, self._ceiling / 2), self._ceiling)


def lasting_connection_seconds(backoff: Backoff) -> float:
    """How long a connection must last to reset the delays, where nothing else vouches for it.

    It is the longest delay, so a reset on these terms cannot make the client dial more often.
    """
    return backoff.maximum


class Retry(NamedTuple):
    """An attempt that is to come: in how many seconds, and why the last one failed."""

    delay: float
    cause: DagwatchError


class Verdict(enum.Enum):
    """What a session does about an error."""

    # Try again after a delay, and report an outage.
    RETRY = enum.auto()
    # The same without an outage, for an error that is expected, as after a split.
    RETRY_QUIETLY = enum.auto()
    # Ask again soon. Another client is in the way, which is no fault and may end at any time.
    WAIT = enum.auto()
    # Do nothing, because the session has stopped itself.
    FINISHED = enum.auto()
    # Stop the whole watch, producer or consumer, whose calls then raise the error.
    FATAL = enum.auto()


def default_verdict(*, retryable: bool, fails_fast: bool) -> Verdict:
    """The verdict on an error that a session's own `classify` knows nothing special about.

    `fails_fast` is true while a caller waits for a fail-fast open. Which of a broker's refusals
    are retryable is decided in `_protocol/refusals.py`.
    """
    return Verdict.RETRY if retryable and not fails_fast else Verdict.FATAL


class GracePeriod:
    """Tells an error that persists from one that passes, by the time since it was first seen."""

    __slots__ = ("_first_seen_at",)

    def __init__(self) -> None:
        self._first_seen_at: float | None = None

    def has_lasted(self, seconds: float) -> bool:
        """Note that the error was seen again, and say whether it began at least that long ago."""
        now = trio.current_time()
        if self._first_seen_at is None:
            self._first_seen_at = now
        return now - self._first_seen_at >= seconds

    def reset(self) -> None:
        self._first_seen_at = None


class RedialLoop:
    """The delays of one link, which all its sessions share, and the loop that waits them out."""

    def __init__(
        self,
        backoff: Backoff,
        *,
        before_delay: Callable[[float], None],
        after_delay: Callable[[], None],
    ) -> None:
        self._backoff, self._delays = backoff, Delays(backoff)
        self._before_delay, self._after_delay = before_delay, after_delay
        self._skip_delay = trio.Event()
        self._first_served_at: float | None = None  # on the current connection

    @property
    def retention_seconds(self) -> float:
        """How long a link that is down is kept after its last session has left.

        Sessions leave a broker's link for each lookup. When they come back they must find its
        delays as they were, or they would dial a dead broker at the shortest delay for ever.
        """
        return 2 * self._backoff.maximum

    async def run(self, connect: Callable[[], Awaitable[None]]) -> None:
        """Call `connect` again, after a delay, whenever it raises. It ends if `connect` returns."""
        await tenacity.AsyncRetrying(
            # Named, because a predicate of the form "all but" would also retry a cancellation.
            retry=tenacity.retry_if_exception_type(DagwatchError),
            stop=tenacity.stop_never,
            wait=lambda _: self._delays.take(),
            sleep=self._sleep,
        )(connect)

    def dial_now(self) -> None:
        """Cut the current delay short, for a caller that waits to open something."""
        self._skip_delay.set()

    def note_served(self) -> None:
        """A session was served on the current connection, so its loss may reset the delays."""
        if self._first_served_at is None:
            self._first_served_at = trio.current_time()

    def note_loss(self, cause: DagwatchError) -> None:
        """An open connection has ended. Reset the delays if it had proved itself."""
        served_at, self._first_served_at = self._first_served_at, None
        # A bad frame may follow the same good ones on every connection, which must not loop fast.
        is_bad_frame = isinstance(cause, ProtocolError)
        required = lasting_connection_seconds(self._backoff) if is_bad_frame else 0
        if served_at is not None and trio.current_time() - served_at >= required:
            self._delays.reset()

    def note_failure(self) -> None:
        """A dial or a connection has failed, which answers every `dial_now` so far."""
        self._skip_delay = trio.Event()

    async def _sleep(self, delay: float) -> None:
        self._before_delay(float(delay))
        with trio.move_on_after(delay):
            await self._skip_delay.wait()
        self._after_delay()


class SessionRetries:
    """The delays and counts of one session, for failures that leave its connection up."""

    __slots__ = ("_backoff", "_delays", "_restarts", "_stalls", "_waits")

    def __init__(self, backoff: Backoff) -> None:
        self._backoff, self._delays = backoff, Delays(backoff)
        self._waits: Delays | None = None
        self._restarts = self._stalls = 0

    def note_served(self) -> None:
        self._delays.reset()
        self._restarts = self._stalls = 0

    def next_delay(self) -> float:
        """The delay after a refusal, a timeout or a restart."""
        return self._delays.take()

    def next_wait(self) -> float:
        """The short delay that goes with `Verdict.WAIT`."""
        if self._waits is None:
            rng = self._backoff.rng
            short = Backoff(initial=_SHORTEST_WAIT_SECONDS, maximum=_LONGEST_WAIT_SECONDS, rng=rng)
            self._waits = Delays(short)
        return self._waits.take()

    def reset_waits(self) -> None:
        """The session has attached or stopped, so no other client is in its way any more."""
        self._waits = None

    def count_restart(self) -> bool:
        """Count a restart, and say whether there have been so many that they are an outage."""
        self._restarts += 1
        return self._restarts >= _RESTART_LIMIT

    def count_stall(self) -> bool:
        """Count a timeout or a "not ready", and say whether it is time to try another broker."""
        self._stalls += 1
        return self._stalls % _STALL_LIMIT == 0
