"""The messages that the application has and has not acknowledged."""

from .._model.message import Message
from .inbox import Delivery, Inbox


class HandedOut:
    """Follows a queue or stream consumer's deliveries, in the order in which they were decoded."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox

    def note_delivery(self, delivery: Delivery, messages: list[Message]) -> None:
        """These messages of one entry are about to enter the inbox."""

    def note_redelivery(self, message: Message) -> None:
        """This nacked message, which has a delivery of its own, is about to enter the inbox."""

    def note_take_back(self, message: Message) -> None:
        """This copy of a message will not be handled."""
