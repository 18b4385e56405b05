"""Tells which messages `process` has begun and not finished, for the statistics and the log.

No timer is set for each message. With a `handler_timeout`, the watchdog looks at the workers when
the oldest handler could next be overdue, and otherwise once in that time.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import trio

from ..._model.log import log
from ..._model.message import Message
from ..._net.timers import Timer
from ..._session.status import Wait
from ..handed_out import describe
from .key_scheduler import KeyScheduler
from .retries import Attempts, Retries

if TYPE_CHECKING:
    from ..subscription import Subscriber

# An async handler needs a moment to end after its timeout, and is then no stall.
_TIMEOUT_GRACE = 1.1
_MIN_LOOK_SECONDS = 0.05


class Run(NamedTuple):
    """A handler that is running."""

    message: Message
    started: float


def runs_of(scheduler: KeyScheduler) -> list[Run]:
    return [
        Run(message, started)
        for worker in scheduler.workers.copy()
        if (started := worker.started) is not None
        for message in worker.slot.copy()
    ]


def _name(message: Message) -> str:
    return describe(message.id, message._key)


class HandlerWatchdog:
    """Explains the oldest waits, and warns once of each handler that outlasts its timeout."""

    def __init__(
        self,
        consumer: "Subscriber",
        scheduler: KeyScheduler,
        retries: Retries,
        timeout: float | None,
    ) -> None:
        self.overdue_seconds = math.inf if timeout is None else timeout * _TIMEOUT_GRACE
        self._consumer, self._scheduler, self._retries = consumer, scheduler, retries
        self._timers = consumer._pool.timers
        self._reported: set[Run] = set()
        self._timer = Timer()

    def start(self) -> None:
        if self.overdue_seconds < math.inf:
            self._look()

    def stop(self) -> None:
        self._timer.cancel()

    def waits(self) -> Iterator[Wait]:
        """For each topic, the wait of the unfinished message that was started first."""
        tried, runs = self._retries.tried, dict(runs_of(self._scheduler))
        oldest: dict[str, tuple[float, Message, Attempts | None]] = {}
        retried = [(each.since, each.message, each) for each in tried.values() if each.message]
        for candidate in [*retried, *((started, m, None) for m, started in runs.items())]:
            topic = candidate[1]._info.topic
            if topic not in oldest or candidate[0] < oldest[topic][0]:
                oldest[topic] = candidate
        for topic, (since, message, attempts) in oldest.items():
            if attempts is None or message in runs:
                yield Wait(since, topic, self._explain_run(Run(message, runs[message]), attempts))
            else:
                yield Wait(since, topic, self._explain_retry(message, attempts))

    def note_late_return(self, run: Run, seconds: float) -> None:
        """An overdue handler has ended. If it blocked the client's loop, nobody has seen it."""
        if run in self._reported:
            self._reported.remove(run)
        else:
            text = "the handler of %s in %s has taken %.1f s, past its handler_timeout"
            log.warning(text, _name(run.message), run.message.topic, seconds)

    def _explain_run(self, run: Run, attempts: Attempts | None) -> str:
        now = trio.current_time()
        text = f"the handler of {_name(run.message)} has run for {now - run.started:,.1f} s"
        if attempts is None:
            return text
        return f"{text}, in attempt {attempts.number} after {now - attempts.since:,.1f} s in all"

    def _explain_retry(self, message: Message, attempts: Attempts) -> str:
        age = f"{trio.current_time() - attempts.since:,.1f} s after its first attempt"
        if attempts.final_failure is not None:
            text = f"the dead letter of {_name(message)} waits to be stored, {age}"
            return "; ".join(filter(None, [text, self._consumer._explain_dead_letters()]))
        return (
            f"{_name(message)} waits for attempt {attempts.number}, {age}; "
            f"its handler has raised {attempts.error_name}"
        )

    def _look(self) -> None:
        now, delay = trio.current_time(), self.overdue_seconds
        for run in runs_of(self._scheduler):
            if (left := run.started + self.overdue_seconds - now) > 0:
                delay = min(delay, left)
            elif run not in self._reported:
                self._reported.add(run)
                text = (
                    "%s in %s, past its handler_timeout, and goes on since it cannot be cancelled"
                )
                log.warning(text, self._explain_run(run, None), run.message.topic)
        self._timer = self._timers.call_later(max(delay, _MIN_LOOK_SECONDS), self._look)
