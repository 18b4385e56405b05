"""Joins a consumer to the producer of its dead letters."""

from ._model.message import Message
from ._produce.producer import Producer

_MAX_ERROR_CHARACTERS = 1000


async def bury(producer: Producer, subscription: str, message: Message, error: Exception) -> None:
    # The first three are the names that Pulsar's other clients use.
    origin = {
        "REAL_TOPIC": message.topic,
        "REAL_SUBSCRIPTION": subscription,
        "ORIGIN_MESSAGE_ID": str(message.id),
        "ERROR": ascii(error)[:_MAX_ERROR_CHARACTERS],
    }
    await producer.send(
        message.value,
        key=message.key,
        properties={**message.properties, **origin},
        event_time=message.event_time,
    )
