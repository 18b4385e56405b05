"""The properties that say where a dead letter came from and why, as they are written and read.

Pulsar's other clients write the first three too, with an id of their own form. Only dagwatch adds
the error and the schema version, so in another client's letter those names are the message's own.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self

from .._model.message import Message
from .._model.names import PARTITION_SUFFIX, TopicName

TOPIC, SUBSCRIPTION, MESSAGE_ID = "REAL_TOPIC", "REAL_SUBSCRIPTION", "ORIGIN_MESSAGE_ID"
ERROR, SCHEMA_VERSION = "ERROR", "ORIGIN_SCHEMA_VERSION"

_OURS = frozenset([TOPIC, SUBSCRIPTION, MESSAGE_ID, ERROR, SCHEMA_VERSION])
# Classic clients count a message's retries in the last two. One that kept them would get no more.
_OTHER_CLIENTS = frozenset([TOPIC, SUBSCRIPTION, MESSAGE_ID, "RECONSUMETIMES", "DELAY_TIME"])
_MAX_ERROR_CHARACTERS = 1000
_VERSION = re.compile(r"[0-9]{1,18}")
_OUR_ID = re.compile(r"[0-9]+(?::[0-9]+){3}")


def letter_properties(
    own: Mapping[str, str], message: Message[object], subscription: str, error: str
) -> dict[str, str]:
    """The properties of a message's dead letter, given those that the message was sent with."""
    properties = {
        **own,
        TOPIC: message.topic,
        SUBSCRIPTION: subscription,
        MESSAGE_ID: str(message.id),
        ERROR: error[:_MAX_ERROR_CHARACTERS].encode(errors="backslashreplace").decode(),
    }
    properties.pop(SCHEMA_VERSION, None)  # the message may itself be a dead letter
    if message.schema_version is not None:
        properties[SCHEMA_VERSION] = str(message.schema_version)
    return properties


class Origin(NamedTuple):
    """What a letter says of its message. Whoever may write to its topic can have written any of it.

    Attributes:
        is_from_dagwatch: Whether it has dagwatch's form, in which no `schema_version` means none.
    """

    topic: str | None
    subscription: str | None
    message_id: str | None
    error: str | None = None
    schema_version: int | None = None
    is_from_dagwatch: bool = False

    @classmethod
    def of(cls, properties: Mapping[str, str]) -> Self:
        common = properties.get(TOPIC), properties.get(SUBSCRIPTION), properties.get(MESSAGE_ID)
        if ERROR not in properties or not _OUR_ID.fullmatch(common[2] or ""):
            return cls(*common)
        version = _VERSION.fullmatch(properties.get(SCHEMA_VERSION, ""))
        number = int(version[0]) if version else None
        return cls(*common, properties[ERROR], number, is_from_dagwatch=True)

    @property
    def topic_name(self) -> TopicName | None:
        """The origin, or None if the letter names none that is valid."""
        return None if self.topic is None else _parse_topic(self.topic)

    def own_properties(self, properties: Mapping[str, str]) -> dict[str, str]:
        """The letter's properties without those that it gained as a letter."""
        gained = _OURS if self.is_from_dagwatch else _OTHER_CLIENTS
        return {name: text for name, text in properties.items() if name not in gained}


@lru_cache(maxsize=64)
def _parse_topic(text: str) -> TopicName | None:
    # Classic clients name the partition. A scalable topic has none, so there it is another topic.
    if not text.startswith("topic://"):
        text = PARTITION_SUFFIX.sub("", text)
    try:
        return TopicName.parse(text)
    except ValueError:
        return None
