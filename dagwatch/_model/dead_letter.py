"""Where messages go whose handler keeps failing."""

from dataclasses import KW_ONLY, dataclass

from .names import TopicName, parse_subscription


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A topic for the messages that `process` gives up on. It is created if it is missing.

    A broker may delete what no subscription waits for. Name one in `subscription`, and it is
    created before the first dead letter is sent.
    """

    topic: str
    _: KW_ONLY
    subscription: str | None = None

    def __post_init__(self) -> None:
        TopicName.parse(self.topic, create=True)
        if self.subscription is not None:
            parse_subscription(self.subscription)
