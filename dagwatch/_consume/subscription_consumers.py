"""The public queue and stream consumers."""

from functools import cached_property

import trio

from .._model.arguments import require_seconds_or_zero
from .._model.message import Message
from .nacks import Nacks
from .process import Handler, Processing
from .queue_engine import QueueEngine
from .stream_engine import StreamEngine
from .subscription import Subscriber

NACK_DELAY_SECONDS = 1.0


class QueueConsumer(Subscriber):
    """Shares a subscription's messages with its other consumers, at least once and in no order.

    Get one from `Client.open_queue_consumer`.
    """

    _engine_type = QueueEngine

    @trio.lowlevel.enable_ki_protection
    def nack(self, message: Message, *, delay: float = NACK_DELAY_SECONDS) -> None:
        """Have the message delivered again after `delay` seconds, with a higher count."""
        self._delivery_of(message)
        self._nack(message, require_seconds_or_zero("delay", delay))

    def _nack(self, message: Message, delay: float) -> None:
        self._nacks.add(message, delay)
        if self._processing is not None:
            self._processing.note_nack(message)

    @cached_property
    def _nacks(self) -> Nacks:
        return Nacks(self._pool.timers, self._engine.batch_index_acks)

    def _new_processing(self, handler: Handler, concurrency: int, attempts: int) -> Processing:
        def nack(message: Message) -> None:
            self._nacks.add(message, NACK_DELAY_SECONDS)

        return Processing(
            self,
            handler,
            concurrency,
            attempts,
            send_to_dead_letter=self._send_to_dead_letter,
            nack=nack,
        )


class StreamConsumer(Subscriber):
    """Shares a subscription's keys with its other members, at least once and each key in order.

    Get one from `Client.open_stream_consumer`. A message that is not acknowledged holds back its
    segment's children, and the hand-over of its keys to another member.
    """

    _engine_type = StreamEngine
