"""Joins a consumer to the producer of its dead letters."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from ._consume.subscription_consumers import QueueConsumer
from ._model.dead_letter import DeadLetter
from ._model.errors import DagwatchError
from ._model.message import Message
from ._produce.options import ProducerOptions
from ._produce.producer import Producer
from ._protocol.refusals import is_held_by_another

_MAX_ERROR_CHARACTERS = 1000


def producer_options(name: str, max_buffer_bytes: int) -> ProducerOptions:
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
        """Create the subscription that keeps the dead letters."""
        if self._is_prepared:
            return
        producer = self._producer  # which creates the topic, and may still be opening
        await producer._status.wait_until(
            lambda: producer._status.has_opened or producer._status.is_closed
        )
        topic, subscription = self._target.topic, self._target.subscription
        try:
            async with self._open_consumer(topic, subscription, max_buffer_bytes=1) as consumer:
                status = consumer._status
                await status.wait_until(
                    lambda: (
                        status.has_opened
                        or consumer._status.is_closed
                        or any(map(is_held_by_another, status.obstacles))
                    )
                )
        except DagwatchError as error:
            if not is_held_by_another(error):  # a stream consumer has it, and so it exists
                raise
        self._is_prepared = True

    async def send_to_dead_letter(self, message: Message, error: Exception) -> None:
        await self.prepare()
        # The first three are the names that Pulsar's other clients use.
        origin = {
            "REAL_TOPIC": message.topic,
            "REAL_SUBSCRIPTION": self._source_subscription,
            "ORIGIN_MESSAGE_ID": str(message.id),
            "ERROR": ascii(error)[:_MAX_ERROR_CHARACTERS],
        }
        await self._producer.send(
            message.value,
            key=message.key,
            properties={**message.properties, **origin},
            event_time=message.event_time,
        )
