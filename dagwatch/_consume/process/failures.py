"""What a handler's exception means for its message.

This runs beside the handler, since an exception's attributes and its text are the application's
code, which the client's loop must not run.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..._model.arguments import require_seconds_or_zero
from ..._model.retries import Reject, RetryLater


class Failure(NamedTuple):
    """An attempt that has ended with an exception."""

    error: Exception
    retry_after: float | None = None  # the seconds that a `RetryLater` asks for
    is_final: bool = False  # no other attempt follows
    text: str = ""  # for the dead letter, if it is final


def judge(error: Exception, *, is_last_attempt: bool) -> Failure:
    # A handler that uses a nursery or a task group raises its verdict inside an exception group.
    errors = list(_leaves(error))
    postponements = [each for each in errors if isinstance(each, RetryLater)]
    if len(postponements) == len(errors):
        with suppress(Exception):  # a subclass may lack a valid delay, and is then a plain failure
            delays = [require_seconds_or_zero("delay", each.delay) for each in postponements]
            return Failure(error, retry_after=float(max(delays)))
    if is_last_attempt or any(isinstance(each, Reject) for each in errors):
        return Failure(error, is_final=True, text=_text_of(error))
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
