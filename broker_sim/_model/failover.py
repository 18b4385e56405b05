"""A Failover subscription: one consumer is active, and the others stand by.

The candidates are the consumers with the lowest priority level, sorted by name. Partition n goes to
the n-th of them, wrapping round, and any other log goes by a hash of its name.

After each change of the active consumer, dispatch pauses for a second. Then every consumer is told
whether it is active, and the active one reads from the first unacknowledged entry.
"""

from collections.abc import Callable, Sequence

from dagwatch._protocol import schema

from .acks import AckState
from .dispatchers import Consumer, ExclusiveDispatcher
from .environment import LogContext, Timer
from .hashing import HashRing, java_hash
from .names import partition_index

# Pulsar's default for activeConsumerFailoverDelayTimeMillis. The first consumer waits too.
_DELAY_SECONDS = 1
_POINTS_FOR_EACH_CONSUMER = 100


class FailoverDispatcher(ExclusiveDispatcher):
    """Dispatches as Exclusive does, to whichever consumer is active.

    `on_resume` is called at the end of a pause, if the active consumer has permits.
    """

    def __init__(self, acks: AckState, context: LogContext, on_resume: Callable[[], None]) -> None:
        super().__init__(acks, context)
        self._on_resume = on_resume
        self._active: Consumer | None = None
        self._pause, self._is_paused = Timer(context.env), False

    @property
    def active(self) -> Consumer | None:
        return self._active

    def add(self, consumer: Consumer) -> None:
        self.consumers.append(consumer)
        if not self._choose():
            self._tell(consumer)

    def remove(self, consumer: Consumer) -> None:
        super().remove(consumer)
        if self._active is not None:
            self._choose()

    def close(self) -> None:
        self._pause.cancel()

    def dispatch(self) -> None:
        if self._active and not self._is_paused:
            self._dispatch_to(self._active)

    def reads_for(self, consumer: Consumer) -> bool:
        return consumer is self._active and not self._is_paused

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        if self.reads_for(consumer):
            super().redeliver(consumer, indexes)

    def prepare_seek(self) -> list[Consumer]:
        """Pulsar 5.0.1 closes only the active one, and picks no other until a consumer joins."""
        active, self._active = self._active, None
        return [active] if active else []

    def _choose(self) -> bool:
        """Pick the active consumer, and pause if it has changed. Returns whether it has."""
        best = min(consumer.priority for consumer in self.consumers)
        ranked = sorted(
            (consumer for consumer in self.consumers if consumer.priority == best),
            key=lambda consumer: consumer.name,
        )
        if (partition := partition_index(self._context.name)) is not None:
            chosen = ranked[partition % len(ranked)]
        else:
            points = {
                java_hash(f"{consumer.name}{point}".encode()): consumer
                for consumer in ranked
                for point in range(_POINTS_FOR_EACH_CONSUMER)
            }
            chosen = HashRing(points).owner_of(java_hash(self._context.name.encode()))
        if chosen is self._active:
            return False
        self._active = chosen
        if not self._is_paused:
            self._is_paused = True
            self._pause.start(_DELAY_SECONDS, self._resume)
        return True

    def _resume(self) -> None:
        self._is_paused, self._unread = False, self._acks.first_unacked
        for consumer in self.consumers:
            self._tell(consumer)
        if self._active and self._active.is_ready:
            self._on_resume()

    def _tell(self, consumer: Consumer) -> None:
        is_active = consumer is self._active
        consumer.client.send(
            schema.ActiveConsumerChange(consumer_id=consumer.id, is_active=is_active)
        )
