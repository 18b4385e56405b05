"""The audit, which compares what was sent with what was received. It needs no simulator.

A message is known by its key and value. What the audit expects of it depends on its send:

    the send                              the message
    has not failed                        must arrive
    failed, and was perhaps stored        may arrive
    failed, and was not stored            must not arrive
    was in an aborted transaction         must not arrive
    was never made                        must not arrive

Order is judged for each key, and by first arrivals only, since a redelivery repeats old messages. A
message that was sent again after a failure that may have stored it can take the place of either
send. Nothing is judged until `assert_delivered`, so the other calls stay cheap.
"""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from ._history import History, Moment

_Identity: TypeAlias = tuple[str | None, bytes | None]

_EXAMPLES_OF_EACH_KIND = 3
_MAX_BYTES_SHOWN = 200
_FAULTS_BEFORE, _FAULTS_AFTER = 3, 6


class Keyed(Protocol):
    """A message, or anything else that has a key and a value."""

    @property
    def key(self) -> str | None: ...

    @property
    def value(self) -> bytes | None: ...


class FailedSend(Keyed, Protocol):
    """A `dagwatch.SendError`, or anything else that says whether its message may be stored."""

    @property
    def maybe_stored(self) -> bool: ...


class HasHistory(Protocol):
    """A simulator, of which the audit needs only the history."""

    @property
    def _history(self) -> History: ...


@dataclass(slots=True)
class _Send:
    """The latest send of one message. Sends are numbered in the order in which they were made."""

    number: int
    seconds: float
    # The number of this message's first send that may have been stored. The message can arrive in
    # the place of that send, or of this one.
    first_number: int
    must_arrive: bool = True
    may_arrive: bool = True
    # What it is called if the message arrives although it may not.
    wrong_arrival: str = 'stored though "not stored"'


@dataclass
class _Findings:
    """What went wrong: for each kind of fault, the messages and the moments that explain them."""

    kinds: dict[str, list[tuple[_Identity, list[Moment]]]] = field(default_factory=dict)

    def add(self, kind: str, identity: _Identity, *moments: tuple[float, str]) -> None:
        self.kinds.setdefault(kind, []).append((identity, [Moment(*each) for each in moments]))


class Audit:
    """Checks that every message sent is received, in the order of its key.

    Tell it of each send and each message handled, and then call `assert_delivered`. A message is
    known by its key and value, so no two may share both. Any thread or event loop may call it.

    Args:
        simulator: If given, a failure shows this simulator's faults around each message. Without
            one, the audit also works against a real broker.

    Example:
        audit = broker_sim.Audit(sim)
        audit.sent(b"paid", key="customer-7")
        await producer.send(b"paid", key="customer-7")
        audit.received(await consumer.receive())
        audit.assert_delivered()
    """

    def __init__(self, simulator: HasHistory | None = None) -> None:
        if not (simulator is None or hasattr(simulator, "_history")):
            raise TypeError(f"simulator must be a Simulator, not {type(simulator).__name__}")
        self._history = simulator._history if simulator else History(time.monotonic)
        # Messages that arrived although their send had failed as "not stored" or was aborted, and
        # were then sent again. Each has that earlier send.
        self._wrongly_failed: dict[_Identity, _Send] = {}
        self._sends: dict[_Identity, _Send] = {}
        self._arrivals: list[tuple[_Identity, float]] = []
        self._arrived: set[_Identity] = set()
        self._awaited: set[_Identity] = set()
        self._numbers = itertools.count()

    @property
    def missing(self) -> int:
        """How many messages must still be received."""
        return len(self._awaited)

    def sent(self, value: bytes | None, *, key: str | None = None) -> None:
        """Record a send. Call it just before the send, since that is the order a key must keep.

        The same message may be sent again once it has `failed` or was `aborted`.

        Raises:
            TypeError: `value` is not bytes or None, or `key` is not a str or None.
            ValueError: This key and value were sent before, and that send has not failed.
        """
        if not (value is None or isinstance(value, bytes)):
            raise TypeError(f"value must be bytes or None, not {type(value).__name__}")
        if not (key is None or isinstance(key, str)):
            raise TypeError(f"key must be a str or None, not {type(key).__name__}")
        earlier = self._sends.get((key, value))
        if earlier and earlier.must_arrive:
            raise ValueError(f"{_name((key, value))} was sent before; make each value unique")
        first_number = number = next(self._numbers)
        if earlier and earlier.may_arrive:
            first_number = earlier.first_number
        elif earlier and (key, value) in self._arrived:
            self._wrongly_failed[key, value] = earlier
        self._sends[key, value] = _Send(number, self._history.now(), first_number)
        self._awaited.add((key, value))
        if (key, value) in self._arrived:
            self._awaited.discard((key, value))

    def failed(self, error: FailedSend) -> None:
        """Record that a send has failed. Call it once for each failure, before any resend.

        Args:
            error: The `SendError`. Its message need not arrive, and must not unless `maybe_stored`.

        Raises:
            ValueError: Its message was never given to `sent`.
        """
        self._withdraw((error.key, error.value), may_arrive=error.maybe_stored)

    def aborted(
        self, value: bytes | None, *, key: str | None = None, maybe_committed: bool = False
    ) -> None:
        """Record that a send's transaction was aborted, so that its message must not arrive.

        Args:
            value: The value, as given to `sent`.
            key: The key, as given to `sent`.
            maybe_committed: The transaction's outcome is unknown, so the message may arrive or not.

        Raises:
            ValueError: The message was never given to `sent`.
        """
        send = self._withdraw((key, value), may_arrive=maybe_committed)
        send.wrong_arrival = "delivered though aborted"

    def received(self, message: Keyed) -> None:
        """Record that a message was handled. It can be the handler of a consumer's `process`."""
        identity = message.key, message.value
        self._arrivals.append((identity, self._history.now()))
        self._arrived.add(identity)
        self._awaited.discard(identity)

    def note(self, fault: str) -> None:
        """Record a fault of your own making, so that a failure shows it among the simulator's."""
        self._history.note(fault)

    def assert_delivered(self, *, ordered: bool = True, exactly_once: bool = False) -> None:
        """Check that all that was sent has been received, and nothing else.

        Args:
            ordered: The first arrivals of each key must be in the order of their sends. Turn it off
                for a queue, which keeps no order.
            exactly_once: No message may have arrived twice.

        Raises:
            AssertionError: The check has failed, or the audit was told of no message. The text
                counts each kind of fault, and shows the first few messages of each.
        """
        __tracebackhide__ = True
        if not (self._sends or self._arrivals):
            raise AssertionError("The audit was told of no message; call sent() before each send")
        if findings := self._examine(ordered, exactly_once).kinds:
            counts = ", ".join(f"{len(each):,} {kind}" for kind, each in findings.items())
            lines = [f"Of {len(self._sends):,} messages sent: {counts}"]
            for kind, examples in findings.items():
                for identity, moments in examples[:_EXAMPLES_OF_EACH_KIND]:
                    lines += ["", f"{kind}: {_name(identity)}", *self._among_faults(moments)]
            raise AssertionError("\n".join(lines))

    def _withdraw(self, identity: _Identity, *, may_arrive: bool) -> _Send:
        send = self._sends.get(identity)
        if send is None:
            raise ValueError(f"{_name(identity)} was never given to sent()")
        send.must_arrive = False
        send.may_arrive = may_arrive or send.first_number < send.number
        self._awaited.discard(identity)
        return send

    def _examine(self, ordered: bool, exactly_once: bool) -> _Findings:
        """Go through the arrivals in order, and then look for the sends that never arrived."""
        findings, sends = _Findings(), dict(self._sends)
        first_at: dict[_Identity, float] = {}
        # For each key, the message sent last among those that have arrived so far.
        newest: dict[str, _Identity] = {}
        for identity, seconds in list(self._arrivals):
            key, send, arrival = identity[0], sends.get(identity), (seconds, "received")
            if identity in first_at:
                if exactly_once:
                    before = first_at[identity], "received"
                    findings.add("repeated", identity, before, (seconds, "received again"))
                continue
            first_at[identity] = seconds
            if send is None:
                findings.add("never sent", identity, arrival)
            elif not send.may_arrive or identity in self._wrongly_failed:
                send = self._wrongly_failed.get(identity, send)
                findings.add(send.wrong_arrival, identity, (send.seconds, "sent"), arrival)
            elif ordered and key is not None:
                later = newest.setdefault(key, identity)
                if sends[later].first_number > send.number:
                    early = first_at[later], f"received the later {_shorten(later[1])}"
                    findings.add(
                        "out of key order", identity, (send.seconds, "sent"), early, arrival
                    )
                elif send.first_number > sends[later].first_number:
                    newest[key] = identity
        for identity, send in sends.items():
            if send.must_arrive and identity not in first_at:
                findings.add("lost", identity, (send.seconds, "sent"))
        return findings

    def _among_faults(self, moments: list[Moment]) -> Iterator[str]:
        """The lines that show a message's moments, marked with ">", among the nearest faults."""
        faults, near = list(self._history.moments), set[int]()
        for moment in moments:
            index = sum(fault.seconds < moment.seconds for fault in faults)
            after = _FAULTS_AFTER if moment is moments[0] else 0
            near.update(range(max(index - _FAULTS_BEFORE, 0), min(index + after, len(faults))))
        marked = [(">", each) for each in moments] + [(" ", faults[n]) for n in sorted(near)]
        for mark, moment in sorted(marked, key=lambda pair: pair[1].seconds):
            yield f"  {mark}{moment}"


def _name(identity: _Identity) -> str:
    return f"{_shorten(identity[1])} of key {identity[0]!r}"


def _shorten(value: bytes | None) -> str:
    if value is None or len(value) <= _MAX_BYTES_SHOWN:
        return repr(value)
    return f"{value[: _MAX_BYTES_SHOWN // 2]!r}...{value[-_MAX_BYTES_SHOWN // 2 :]!r}"
