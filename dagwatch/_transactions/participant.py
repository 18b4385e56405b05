"""What a transaction asks of each producer and consumer that it has been passed to."""

import enum

from .._model.errors import TransactionAbortedError


class Outcome(enum.Enum):
    """How a transaction has ended at the broker."""

    COMMITTED = enum.auto()
    ABORTED = enum.auto()
    UNKNOWN = enum.auto()  # the broker has forgotten it, or the client closed before it could say


class Participant:
    """One producer's sends or one consumer's acks in one transaction.

    A commit calls `store_sends` on all, then `send_acks` on all, and then sends COMMIT. An abort
    calls `note_abort` and `prepare_abort`, and then sends ABORT. Both finish with `end`.

    A participant that has any doubt calls `Transaction._abort`, which cancels a commit's steps.
    """

    async def store_sends(self) -> None:
        """Write what lingers, and wait until every send has its receipt."""

    async def send_acks(self) -> None:
        """Send the acks, which were kept in the client until now, and wait for every response."""

    def use_the_wait(self) -> None:
        """Prepare for the next transaction while COMMIT is on its way. It may come after `end`."""

    def note_abort(self, error: TransactionAbortedError) -> None:
        """It is now certain that the transaction will not commit. The broker does not know yet."""

    async def prepare_abort(self) -> None:
        """Do what must come before ABORT. It can follow a COMMIT that went unanswered."""

    def end(self, outcome: Outcome) -> None:
        """The broker has ended the transaction. This is called exactly once."""
