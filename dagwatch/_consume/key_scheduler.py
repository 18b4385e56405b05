"""The messages that `process` has taken from the inbox and not finished, in their keys' order.

A message that may be handled is a *job*. A key has at most one job, and its later messages wait in
the key's queue. Finishing the job makes the next of them a job.

    admit --the key is free-------------------> running --finish--> gone
      |                                          ^   |
      | the key is busy                          |   | delay, after a failed attempt
      v                                          |   v
    queued --the key's job is finished--> ready -+  delayed
                                            ^          |
                                            +----------+ end_delay

A key is in `_queues` exactly while it has a job. A message without a key, and any message of a
queue consumer, is a job at once. `Processing` keeps the running jobs, and this class the delay.

The queued and delayed messages are limited in count and in bytes. That is how far `process` looks
past busy keys for a free one.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain

from .._model.message import Message, MessageId
from .._net.timers import Timer
from .._session.reconnect import Delays
from .inbox import MessageSource, source_of

_MAX_WAITING_MESSAGES = 10_000


@dataclass(slots=True, eq=False)
class Job:
    """A message whose turn it is, with what its attempts have come to so far."""

    message: Message
    key: str | None  # None if its order does not matter
    attempts: int = 0
    error: Exception | None = None  # of the last attempt
    delays: Delays | None = None
    timer: Timer = field(default_factory=Timer)
    is_nacked: bool = False  # by the application, while its handler ran


class KeyScheduler:
    """Decides which messages may be handled now. It runs nothing, and never waits."""

    def __init__(self, max_bytes: int) -> None:
        self.ready: deque[Job] = deque()
        self.delayed: dict[Job, None] = {}
        self.queued = 0  # how many messages are in the keys' queues
        self._queues: dict[str, deque[Message]] = {}
        self._max_bytes, self._bytes = max(max_bytes, 1), 0
        self._attempts_so_far: dict[MessageId, tuple[int, Exception | None, Delays | None]] = {}

    @property
    def has_room(self) -> bool:
        return self.queued + len(self.delayed) < _MAX_WAITING_MESSAGES and (
            self._bytes < self._max_bytes
        )

    def has_some_of(self, source: MessageSource) -> bool:
        jobs = chain(self.ready, self.delayed)
        messages = chain((job.message for job in jobs), *self._queues.values())
        return any(source_of(message) is source for message in messages)

    def remember_attempts(self, job: Job) -> None:
        """Keep the job's count of attempts for when the broker delivers its message again.

        Otherwise each reconnect would reset the count, and the last attempt might never come.
        """
        if job.attempts:
            self._attempts_so_far[job.message.id] = job.attempts, job.error, job.delays
        # A message that has gone to another consumer never comes back, so the oldest are dropped.
        if len(self._attempts_so_far) > _MAX_WAITING_MESSAGES:
            del self._attempts_so_far[next(iter(self._attempts_so_far))]

    def restore_attempts(self, job: Job) -> None:
        if self._attempts_so_far and (earlier := self._attempts_so_far.pop(job.message.id, None)):
            job.attempts, job.error, job.delays = earlier

    def admit(self, message: Message, key: str | None) -> Job | None:
        """Return a job for the message if it may run now, or else queue it behind its key."""
        if key in self._queues:
            self._queues[key].append(message)
            self._count(message, 1)
            return None
        if key is not None:
            self._queues[key] = deque()
        return Job(message, key)

    def delay(self, job: Job) -> None:
        self.delayed[job] = None
        self._bytes += len(job.message._payload or b"")

    def end_delay(self, job: Job) -> None:
        job.timer.cancel()
        del self.delayed[job]
        self._bytes -= len(job.message._payload or b"")
        self.ready.append(job)

    def finish(self, job: Job) -> None:
        """Make the next message of the job's key ready, or free the key if there is none."""
        if job.key is None:
            return
        if queue := self._queues[job.key]:
            self._count(queue[0], -1)
            self.ready.append(Job(queue.popleft(), job.key))
        else:
            del self._queues[job.key]

    def remove(self, source: MessageSource | None) -> list[Message]:
        """Take out one segment consumer's messages, or with None all, except the running ones.

        Each key's messages are returned in their order.
        """

        def is_chosen(message: Message) -> bool:
            return source is None or source_of(message) is source

        behind = []
        for queue in self._queues.values():
            for message in [queue.popleft() for _ in range(len(queue))]:
                if is_chosen(message):
                    behind.append(message)
                    self._count(message, -1)
                else:
                    queue.append(message)
        for job in [job for job in self.delayed if is_chosen(job.message)]:
            self.end_delay(job)
        jobs = [job for job in self.ready if is_chosen(job.message)]
        self.ready = deque(job for job in self.ready if not is_chosen(job.message))
        for job in jobs:
            self.remember_attempts(job)
            self.finish(job)
        return [job.message for job in jobs] + behind

    def _count(self, message: Message, sign: int) -> None:
        self.queued += sign
        self._bytes += sign * len(message._payload or b"")
