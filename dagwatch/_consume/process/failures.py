"""What a handler's exception means for its message.

This runs beside the handler, since an exception's attributes and its text are the application's
code, which the client's loop must not run.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..._model.arguments import require_seconds_or_zero
from ..._model.errors import TransactionUnknownError
from ..._model.message import Message
from ..._model.retries import Reject, RetryLater
from ..._transactions.participant import Outcome
from ..._transactions.transaction import Transaction


class Failure(NamedTuple):
    """An attempt that has ended with an exception."""

    error: Exception
    retry_after: float | None = None  # the seconds that a `RetryLater` asks for
    is_final: bool = False  # no other attempt follows
    text: str = ""  # for the dead letter, if it is final


class ConcealedError(Exception):
    """Stands in the log for a handler's exception, whose text may quote a decrypted value."""


def may_quote_a_secret(message: Message) -> bool:
    """Whether the message's consumer decrypts, so that no exception's text may be passed on."""
    source = getattr(message._info, "source", None)
    return source is not None and source.context.options.decryptor is not None


def fit_for_the_log(error: Exception, message: Message) -> Exception:
    """The exception itself, unless it may quote a secret."""
    return concealed(error) if may_quote_a_secret(message) else error


def concealed(error: BaseException) -> ConcealedError:
    """An exception that has only the other's traceback, and the name of its class."""
    text = f"{type(error).__name__}, whose text is left out because of decrypt="
    return ConcealedError(text).with_traceback(error.__traceback__)


def why_not_committed(transaction: Transaction) -> Exception | None:
    """The failure of a handler that has returned, after it acknowledged in this transaction."""
    if transaction._error is not None:
        return transaction._error
    if transaction._block_has_ended and transaction._outcome is not Outcome.COMMITTED:
        return TransactionUnknownError(f"transaction {transaction._id} may not have committed")
    return None


def judge(error: Exception, message: Message, *, is_last_attempt: bool) -> Failure:
    # A handler that uses a nursery or a task group raises its verdict inside an exception group.
    errors = list(_leaves(error))
    postponements = [each for each in errors if isinstance(each, RetryLater)]
    if len(postponements) == len(errors):
        with suppress(Exception):  # a subclass may lack a valid delay, and is then a plain failure
            delays = [require_seconds_or_zero("delay", each.delay) for each in postponements]
            return Failure(error, retry_after=float(max(delays)))
    if is_last_attempt or any(isinstance(each, Reject) for each in errors):
        text = type(error).__name__ if may_quote_a_secret(message) else _text_of(error)
        return Failure(error, is_final=True, text=text)
    return Failure(error)


def _leaves(error: Exception) -> Iterator[Exception]:
    if isinstance(error, ExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error


def _text_of(error: Exception) -> str:
    try:
        return ascii(error)
    except Exception:
        return ascii(type(error))
