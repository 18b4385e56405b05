"""What the handlers of `process` have done with one topic's messages."""

from bisect import bisect_left

# OpenTelemetry's advice for `messaging.process.duration`, continued for jobs that take minutes.
HANDLER_SECONDS_BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0),
    *(30.0, 60.0, 300.0, 900.0, 3600.0),
)


class HandlerStatistics:
    """The counts, and a histogram of how long each attempt took.

    Any thread may read it. The workers of `process` write it, one at a time, except for
    `dead_letters`, which the client's loop writes.

    Attributes:
        buckets: For each of the bounds, how many attempts took at most that long and longer than
            the bound before it. One more bucket holds those beyond the last bound.
        seconds: The time of all attempts together.
    """

    __slots__ = ("buckets", "dead_letters", "failures", "handled", "seconds")

    def __init__(self) -> None:
        self.handled = self.failures = self.dead_letters = 0
        self.buckets = [0] * (len(HANDLER_SECONDS_BOUNDS) + 1)
        self.seconds = 0.0

    def count_time(self, seconds: float) -> None:
        self.buckets[bisect_left(HANDLER_SECONDS_BOUNDS, seconds)] += 1
        self.seconds += seconds
