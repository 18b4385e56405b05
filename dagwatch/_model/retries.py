"""The two exceptions by which a handler of `process` steers what becomes of its message."""

from .arguments import require_seconds_or_zero


class Reject(Exception):  # noqa: N818 (a verdict, and no error)
    """Raise it in a handler of `process` to give up on the message, with no further attempt.

    It acts as the failure of the last attempt does. So the message becomes a dead letter. Without
    a `dead_letter`, a queue consumer nacks it, and on a stream this comes out of `process`.

    Attributes:
        reason: Why. It goes into the dead letter's property `ERROR`.

    Example:
        if message.key is None:
            raise dagwatch.Reject("no customer")
    """

    def __init__(self, reason: object) -> None:
        super().__init__(reason)
        self.reason = reason


class RetryLater(Exception):  # noqa: N818 (a verdict, and no error)
    """Raise it in a handler of `process` to have it run again later, at the cost of no attempt.

    The message occupies no worker meanwhile, and on a stream the later messages of its key wait.
    The wait never causes an eviction. It ends early at a hand-over or a close, when the
    message goes to the next owner.

    Attributes:
        delay: The seconds to wait.

    Raises:
        ValueError, TypeError: `delay` is not a finite number of 0 or more.

    Example:
        except ConnectionError:
            raise dagwatch.RetryLater(10) from None
    """

    def __init__(self, delay: float) -> None:
        super().__init__(require_seconds_or_zero("delay", delay))
        self.delay = delay
