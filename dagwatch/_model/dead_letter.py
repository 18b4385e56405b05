"""The `dead_letter` option of a consumer."""

from dataclasses import KW_ONLY, dataclass

from .names import TopicName, parse_subscription


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """Where `process` sends a message whose handler has failed on every attempt.

    The dead letter has the message's value, key, event time and properties. It also gets the
    properties `REAL_TOPIC`, `REAL_SUBSCRIPTION`, `ORIGIN_MESSAGE_ID` and `ERROR`.

    Attributes:
        topic: The topic for the dead letters. It is created if it is missing.
        subscription: A subscription to create on it before the first dead letter is sent. Name
            one, because a broker may delete messages that no subscription waits for.

    Raises:
        ValueError: Either name is not valid.

    Example:
        dead_letter = DeadLetter("orders-dead", subscription="review")
        client.open_queue_consumer("orders", "billing", dead_letter=dead_letter)
    """

    topic: str
    _: KW_ONLY
    subscription: str | None = None

    def __post_init__(self) -> None:
        TopicName.parse(self.topic, create=True)
        if self.subscription is not None:
            parse_subscription(self.subscription)
