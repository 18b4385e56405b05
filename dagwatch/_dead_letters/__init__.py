"""Dead letters: the messages that a consumer's `process` has given up on, sent to another topic.

This needs both a consumer and a producer, whose layers do not import each other, so it lies above
them. The client opens the two, and gives the consumer `DeadLetters.send_to_dead_letter`.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from .._consume.subscription_consumers import QueueConsumer
from .._model.dead_letter import DeadLetter
from .._model.errors import DagwatchError
from .._model.message import Message
from .._produce.options import ProducerOptions
from .._produce.producer import Producer
from .._protocol.refusals import is_held_by_another
from .._session.lifecycle import status_of

_MAX_ERROR_CHARACTERS = 1000


def producer_options(name: str, max_buffer_bytes: int) -> ProducerOptions:
    """The options of a dead-letter producer, which are the defaults of `open_producer`."""
    return ProducerOptions(
        name=name,
        compression=None,
        linger=0.01,
        max_buffer_bytes=max_buffer_bytes,
        send_timeout=30,
        classic_batch_by_key=True,
        classic_hashing="murmur3",
    )


class DeadLetters:
    """Sends one consumer's dead letters, with properties that say where each came from and why."""

    def __init__(
        self,
        producer: Producer,
        source_subscription: str,
        target: DeadLetter,
        open_consumer: Callable[..., AbstractAsyncContextManager[QueueConsumer]],
    ) -> None:
        self._producer, self._source_subscription = producer, source_subscription
        self._target, self._open_consumer = target, open_consumer
        self._is_prepared = target.subscription is None

    async def prepare(self) -> None:
        """Create the subscription that keeps the dead letters, if one is named. It may be repeated.

        A subscription is created by opening a consumer on it, which is closed again at once.
        """
        if self._is_prepared:
            return
        # The producer creates the topic, and with `fail_fast=False` it may still be opening.
        producer = status_of(self._producer)
        await producer.wait_until(lambda: producer.has_opened or producer.is_closed)
        topic, subscription = self._target.topic, self._target.subscription
        try:
            async with self._open_consumer(topic, subscription, max_buffer_bytes=1) as consumer:
                status = status_of(consumer)
                await status.wait_until(
                    lambda: (
                        status.has_opened
                        or status.is_closed
                        or any(map(is_held_by_another, status.attach_errors))
                    )
                )
        except DagwatchError as error:
            if not is_held_by_another(error):  # a stream consumer has it, and so it exists
                raise
        self._is_prepared = True

    async def send_to_dead_letter(self, message: Message, error: str) -> None:
        """Return once the dead letter is stored. `error` is the text of what the handler raised."""
        await self.prepare()
        # The first three are the names that Pulsar's other clients use.
        origin = {
            "REAL_TOPIC": message.topic,
            "REAL_SUBSCRIPTION": self._source_subscription,
            "ORIGIN_MESSAGE_ID": str(message.id),
            "ERROR": error[:_MAX_ERROR_CHARACTERS],
        }
        await self._producer.send(
            message._payload,
            key=message.key,
            properties={**message.properties, **origin},
            event_time=message.event_time,
        )
