"""Tells which messages `process` has begun and not finished, for the statistics and the log.

No timer is set for each message. The watchdog looks at the workers when the oldest handler could
next be overdue, and otherwise once in that time.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import trio

from .._model.log import log
from .._model.message import Message
from .._net.timers import Timer, Timers
from .._session.status import Wait
from .key_scheduler import KeyScheduler, identity_of
from .retries import Attempts, Retries

_LONG_SECONDS = 300.0  # for a consumer without `max_poll_interval`
# An async handler needs a moment to end after its timeout, and is then no stall.
_TIMEOUT_GRACE = 1.1
_MIN_LOOK_SECONDS = 0.05
_MAX_KEY_CHARACTERS = 100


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
    key = "" if message.key is None else f" with the key {message.key[:_MAX_KEY_CHARACTERS]!r}"
    return f"the message {message.id}{key}"


class HandlerWatchdog:
    """Warns once of each handler that is overdue, and of a message that keeps failing.

    A handler is overdue after `handler_timeout`, or without one after `max_poll_interval`.
    """

    def __init__(
        self,
        timers: Timers,
        scheduler: KeyScheduler,
        retries: Retries,
        *,
        handler_timeout: float | None,
        max_poll_interval: float | None,
    ) -> None:
        self.long_seconds = max_poll_interval or _LONG_SECONDS
        self.overdue_seconds = (
            self.long_seconds if handler_timeout is None else handler_timeout * _TIMEOUT_GRACE
        )
        self._timers, self._scheduler, self._retries = timers, scheduler, retries
        self._reported: set[Run] = set()
        self._timer = Timer()

    def start(self) -> None:
        self._timer = self._timers.call_later(self.overdue_seconds, self._look)

    def stop(self) -> None:
        self._timer.cancel()

    def waits(self) -> Iterator[Wait]:
        """For each topic, the wait of the unfinished message that was started first."""
        oldest: dict[str, tuple[float, partial[str]]] = {}
        for message, since, explain in self._unfinished():
            if message.topic not in oldest or since < oldest[message.topic][0]:
                oldest[message.topic] = since, explain
        return (Wait(since, topic, explain()) for topic, (since, explain) in oldest.items())

    def note_late_return(self, run: Run, seconds: float) -> None:
        """An overdue handler has ended. If it blocked the client's loop, nobody has seen it."""
        if run in self._reported:
            self._reported.remove(run)
        else:
            text = "the handler of %s in %s has taken %.1f s"
            log.warning(text, _name(run.message), run.message.topic, seconds)

    def _unfinished(self) -> Iterator[tuple[Message, float, partial[str]]]:
        tried, runs = self._retries.tried, dict(runs_of(self._scheduler))
        for message, started in runs.items():
            attempts = tried.get(identity_of(message))
            since = started if attempts is None else attempts.since
            yield message, since, partial(self._explain_run, Run(message, started), attempts)
        for attempts in tried.values():
            if (held := attempts.message) is not None and held not in runs:
                yield held, attempts.since, partial(self._explain_retry, held, attempts)

    def _explain_run(self, run: Run, attempts: Attempts | None) -> str:
        now = trio.current_time()
        text = f"the handler of {_name(run.message)} has run for {now - run.started:,.1f} s"
        if attempts is None:
            return text
        return f"{text}, in attempt {attempts.number} after {now - attempts.since:,.1f} s in all"

    def _explain_retry(self, message: Message, attempts: Attempts) -> str:
        age = f"{trio.current_time() - attempts.since:,.1f} s after its first attempt"
        if attempts.final_failure is not None:
            return f"the dead letter of {_name(message)} waits to be stored, {age}"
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
                log.warning("%s, in %s", self._explain_run(run, None), run.message.topic)
        # When a dependency is down, thousands of messages may wait, so only the first is named.
        held = self._retries.held.items()
        message, attempts = min(held, key=lambda each: each[1].since, default=(None, None))
        is_old = attempts is not None and now - attempts.since >= self.long_seconds
        if is_old and message and attempts and not attempts.is_reported:
            attempts.is_reported = True
            log.warning("%s, in %s", self._explain_retry(message, attempts), message.topic)
        self._timer = self._timers.call_later(max(delay, _MIN_LOOK_SECONDS), self._look)
