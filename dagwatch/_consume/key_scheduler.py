"""The messages that `process` has taken and not yet handled, in the order that their keys need."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain

from .._model.message import Message, MessageId
from .._net.timers import Timer
from .._session.reconnect import Delays
from .inbox import Supplier, supplier_of

_MAX_WAITING_MESSAGES = 10_000


@dataclass(slots=True, eq=False)
class Job:
    message: Message
    key: str | None  # None if it need wait for no other
    attempts: int = 0
    error: Exception | None = None
    delays: Delays | None = None
    timer: Timer = field(default_factory=Timer)
    is_nacked: bool = False


class KeyScheduler:
    """A key has one job that is due, running or resting. Its other messages wait behind that."""

    def __init__(self, max_bytes: int) -> None:
        self.due: deque[Job] = deque()
        self.resting: dict[Job, None] = {}
        self.waiting = 0
        self._lanes: dict[str, deque[Message]] = {}
        self._max_bytes, self._bytes = max(max_bytes, 1), 0
        self._failed: dict[MessageId, tuple[int, Exception | None, Delays | None]] = {}

    @property
    def has_room(self) -> bool:
        return self.waiting + len(self.resting) < _MAX_WAITING_MESSAGES and (
            self._bytes < self._max_bytes
        )

    def has_some_of(self, supplier: Supplier) -> bool:
        jobs = chain(self.due, self.resting)
        messages = chain((job.message for job in jobs), *self._lanes.values())
        return any(supplier_of(message) is supplier for message in messages)

    def remember_attempts(self, job: Job) -> None:
        """For when the broker delivers its message anew, or it would never be given up."""
        if job.attempts:
            self._failed[job.message.id] = job.attempts, job.error, job.delays
        if len(self._failed) > _MAX_WAITING_MESSAGES:  # those have gone to other consumers
            del self._failed[next(iter(self._failed))]

    def recall_attempts(self, job: Job) -> None:
        if self._failed and (earlier := self._failed.pop(job.message.id, None)):
            job.attempts, job.error, job.delays = earlier

    def admit(self, message: Message, key: str | None) -> Job | None:
        """Returns its job if that may run now."""
        if key in self._lanes:
            self._lanes[key].append(message)
            self._count(message, 1)
            return None
        if key is not None:
            self._lanes[key] = deque()
        return Job(message, key)

    def rest(self, job: Job) -> None:
        self.resting[job] = None
        self._bytes += len(job.message.value or b"")

    def rouse(self, job: Job) -> None:
        job.timer.cancel()
        del self.resting[job]
        self._bytes -= len(job.message.value or b"")
        self.due.append(job)

    def finish(self, job: Job) -> None:
        if job.key is None:
            return
        if lane := self._lanes[job.key]:
            self._count(lane[0], -1)
            self.due.append(Job(lane.popleft(), job.key))
        else:
            del self._lanes[job.key]

    def remove(self, supplier: Supplier | None) -> list[Message]:
        """All that is not running of one supplier, or of all. Each key's come in their order."""

        def is_meant(message: Message) -> bool:
            return supplier is None or supplier_of(message) is supplier

        behind = []
        for lane in self._lanes.values():
            for message in [lane.popleft() for _ in range(len(lane))]:
                if is_meant(message):
                    behind.append(message)
                    self._count(message, -1)
                else:
                    lane.append(message)
        for job in [job for job in self.resting if is_meant(job.message)]:
            self.rouse(job)
        jobs = [job for job in self.due if is_meant(job.message)]
        self.due = deque(job for job in self.due if not is_meant(job.message))
        for job in jobs:
            self.remember_attempts(job)
            self.finish(job)
        return [job.message for job in jobs] + behind

    def _count(self, message: Message, sign: int) -> None:
        self.waiting += sign
        self._bytes += sign * len(message.value or b"")
