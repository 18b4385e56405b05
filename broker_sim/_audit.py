"""Compares what was sent with what was received. It needs no simulator."""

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
    @property
    def key(self) -> str | None: ...

    @property
    def value(self) -> bytes | None: ...


class FailedSend(Keyed, Protocol):
    @property
    def maybe_stored(self) -> bool: ...


class HasHistory(Protocol):
    @property
    def _history(self) -> History: ...


@dataclass(slots=True)
class _Send:
    number: int
    seconds: float
    # Of the first send of this message that may be stored, since it can come at either place.
    first_number: int
    must_arrive: bool = True
    may_arrive: bool = True


@dataclass
class _Findings:
    """Of each kind, every message with the moments that explain it."""

    kinds: dict[str, list[tuple[_Identity, list[Moment]]]] = field(default_factory=dict)

    def add(self, kind: str, identity: _Identity, *moments: tuple[float, str]) -> None:
        self.kinds.setdefault(kind, []).append((identity, [Moment(*each) for each in moments]))


class Audit:
    """Tell it of each send and each message handled, and then call `assert_delivered`.

    A message is known by its key and value, so no two may share both. With a simulator, a failure
    shows its faults. Any thread or loop may call it.
    """

    def __init__(self, simulator: HasHistory | None = None) -> None:
        if not (simulator is None or hasattr(simulator, "_history")):
            raise TypeError(f"simulator must be a Simulator, not {type(simulator).__name__}")
        self._history = simulator._history if simulator else History(time.monotonic)
        self._wrongly_failed: dict[_Identity, float] = {}  # and then sent again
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
        """Call it just before the send, since that is the order which a key must keep.

        The same message may be sent again once it has `failed`.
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
            self._wrongly_failed[key, value] = earlier.seconds
        self._sends[key, value] = _Send(number, self._history.now(), first_number)
        self._awaited.add((key, value))
        if (key, value) in self._arrived:
            self._awaited.discard((key, value))

    def failed(self, error: FailedSend) -> None:
        """Take a `SendError`: its message need not arrive, and must not unless `maybe_stored`.

        Call it once for each failure, and before the message is sent again.
        """
        send = self._sends.get((error.key, error.value))
        if send is None:
            raise ValueError(f"{_name((error.key, error.value))} was never given to sent()")
        send.must_arrive = False
        send.may_arrive = error.maybe_stored or send.first_number < send.number
        self._awaited.discard((error.key, error.value))

    def received(self, message: Keyed) -> None:
        identity = message.key, message.value
        self._arrivals.append((identity, self._history.now()))
        self._arrived.add(identity)
        self._awaited.discard(identity)

    def note(self, fault: str) -> None:
        """Record a fault of your own making, for a failure to show."""
        self._history.note(fault)

    def assert_delivered(self, *, ordered: bool = True, exactly_once: bool = False) -> None:
        """Raise AssertionError unless all that was sent has been received, and nothing else.

        Args:
            ordered: The first arrivals of each key must be in the order of their sends.
            exactly_once: No message may have arrived twice.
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

    def _examine(self, ordered: bool, exactly_once: bool) -> _Findings:
        findings, sends = _Findings(), dict(self._sends)
        first_at: dict[_Identity, float] = {}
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
                sent = self._wrongly_failed.get(identity, send.seconds), "sent"
                findings.add('stored though "not stored"', identity, sent, arrival)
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
