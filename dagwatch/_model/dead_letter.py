"""The `dead_letter` option of a consumer."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from .arguments import require_bool
from .names import TopicName, parse_subscription


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """Where `process` sends a message whose handler has failed on every attempt.

    The dead letter has the value, key, event time and properties that the message was sent with.
    It also gets the properties `REAL_TOPIC`, `REAL_SUBSCRIPTION`, `ORIGIN_MESSAGE_ID` and `ERROR`.

    Attributes:
        topic: The topic for the dead letters. It is created if it is missing.
        subscription: A subscription to create on it before the first dead letter is sent. If the
            broker refuses that, the consumer does not open.
        keep: Without `subscription`, whether to try to create one named `dead-letters`, because a
            broker deletes messages that no subscription waits for. With `admin_url` it is created
            only if the topic has no other. A refusal is logged as a warning.

    Raises:
        ValueError, TypeError: A name is not valid, or `keep` is no bool.

    Example:
        dead_letter = DeadLetter("orders-dead", subscription="review")
        client.open_queue_consumer("orders", "billing", dead_letter=dead_letter)
    """

    topic: str
    _: KW_ONLY
    subscription: str | None = None
    keep: bool = True

    def __post_init__(self) -> None:
        TopicName.parse(self.topic, create=True)
        if self.subscription is not None:
            parse_subscription(self.subscription)
        require_bool("keep", self.keep)


def _set_state(target: DeadLetter, state: list[Any]) -> None:
    """Load a pickle, which holds the fields by position. Release 0.1.0 stored only two."""
    names = (field.name for field in fields(target))
    DeadLetter.__init__(target, **dict(zip(names, state, strict=False)))


# In the class, Python 3.11.3 and earlier would replace it with that of `dataclass`.
DeadLetter.__setstate__ = _set_state  # type: ignore[attr-defined]
