"""`dagwatch produce`, which sends lines and accounts for every one of them.

The input is read a piece at a time. All the lines of a piece are enqueued, and the next piece is
read when each has its outcome. However the command ends, its summary says which lines up to the
last one dealt with were not stored, or may have been. No line after that one was sent.
"""

import sys
from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import BinaryIO, get_args

import click
import trio

from .._model.errors import DagwatchError
from .._model.names import TopicName
from .._produce.options import ClassicHashing, CompressionName
from .._produce.producer import Producer, Receipt
from .connect import BROKERS, Cluster, connects_to
from .input import Line, LineSplitter, key_of
from .output import examples, explain, json_option, print_line, warn
from .progress import progress_bar
from .shutdown import Shutdown
from .streams import read_piece
from .typed_topics import warn_of_unchecked_lines


@click.command(
    epilog=examples(
        "echo paid | dagwatch produce orders --create",
        "dagwatch produce orders orders.jsonl --key-field customer",
    )
)
@click.argument("topic")
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--key-field", metavar="F", help="Read JSON Lines, and take each key from this field."
)
@click.option("--create", is_flag=True, help="Create the topic if there is none.")
@click.option("--compression", type=click.Choice(get_args(CompressionName)), help="Default: none.")
@click.option(
    "--classic-hashing",
    type=click.Choice(get_args(ClassicHashing)),
    default="murmur3",
    help="How a key picks its partition on a classic topic. Default: murmur3.",
)
@connects_to(BROKERS)
@json_option
def produce(
    topic: str,
    file: BinaryIO,
    key_field: str | None,
    create: bool,
    compression: CompressionName | None,
    classic_hashing: ClassicHashing,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Send each line of FILE, or of standard input, to TOPIC.

    Blank lines are skipped. A bad line is named and the others are sent; a failed send stops it.
    A line is sent as it is: with no schema, in one piece and unencrypted.
    """
    summary, shutdown = _Summary(), Shutdown()

    async def work() -> None:
        TopicName.parse(topic, create=create)  # before anything is dialled
        sender = _Sender(file, key_field, summary, shutdown)
        try:
            async with (
                cluster.open_client() as client,
                client.open_producer(
                    topic, create=create, compression=compression, classic_hashing=classic_hashing
                ) as producer,
            ):
                summary.has_begun = True
                await warn_of_unchecked_lines(client, producer._status.topic or topic)
                with progress_bar("sent", reads=file) as advance:
                    await sender.send_all(producer, advance)
        finally:
            with trio.CancelScope(shield=True):  # the producer is closed, so this does not wait
                await sender.settle()

    with shutdown:
        try:
            shutdown.run(work)
        finally:
            if summary.has_begun or shutdown.signal:
                summary.print(as_json=as_json)
    sys.exit(1 if summary.failed else 0)


class _Sender:
    """Reads the input, enqueues its lines, and enters each outcome in the summary."""

    def __init__(
        self, file: BinaryIO, key_field: str | None, summary: "_Summary", shutdown: Shutdown
    ) -> None:
        self._file, self._key_field, self._summary = file, key_field, summary
        self._shutdown = shutdown
        self._receipts: deque[tuple[int, Receipt]] = deque()
        self._failure: DagwatchError | None = None

    async def send_all(self, producer: Producer, advance: Callable[[int, int], None]) -> None:
        """Send until the input ends, a send fails or a signal comes. `advance` is told of bytes."""
        splitter = LineSplitter()
        while (data := await read_piece(self._file, self._shutdown)) is not None:
            for line in splitter.feed(data):
                await self._enqueue(producer, line)
                self._summary.last_line = line.number
            self._summary.last_line, self._summary.reached_the_end = splitter.count, not data
            await self.settle()
            advance(len(data), self._summary.sent)
            if self._failure is not None:
                raise self._failure
            if not data:
                return

    async def settle(self) -> None:
        """Wait for the outcome of every line that has been enqueued, and count it."""
        while self._receipts:
            number, receipt = self._receipts[0]
            try:
                await receipt.wait()
            except DagwatchError as error:
                self._failure = self._failure or error
                self._summary.note_failed(
                    number, maybe_stored=getattr(error, "maybe_stored", False)
                )
            else:
                self._summary.sent += 1
            self._receipts.popleft()

    async def _enqueue(self, producer: Producer, line: Line) -> None:
        try:
            if line.fault:
                raise ValueError(line.fault)
            key = None if self._key_field is None else key_of(line.text, self._key_field)
            self._receipts.append((line.number, await producer.enqueue(line.text, key=key)))
        except ValueError as error:
            self._summary.note_bad(line.number, error)


class _Summary:
    """The account of which lines were stored, which were not, and how far the input was read."""

    def __init__(self) -> None:
        self.has_begun = self.reached_the_end = False
        self.sent = self.last_line = 0
        self._not_sent: list[int] = []
        self._maybe_sent: list[int] = []

    @property
    def failed(self) -> int:
        return len(self._not_sent) + len(self._maybe_sent)

    def note_bad(self, number: int, why: object) -> None:
        """Count a line that cannot be sent, and name it on standard error."""
        self._not_sent.append(number)
        # The progress bar replaces sys.stderr, and keeps what is printed there above itself.
        print(f"line {number}: {explain(why)}", file=sys.stderr)

    def note_failed(self, number: int, *, maybe_stored: bool) -> None:
        (self._maybe_sent if maybe_stored else self._not_sent).append(number)

    def print(self, *, as_json: bool) -> None:
        not_sent, maybe_sent = _runs(self._not_sent), _runs(self._maybe_sent)
        clauses = [f"{self.sent:,} sent, {self.failed:,} failed"]
        for what, runs in (("lines not sent", not_sent), ("lines that may be stored", maybe_sent)):
            if runs:
                listed = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
                clauses.append(f"{what}: {listed}")
        if not self.reached_the_end:
            clauses.append(f"stopped, and sent nothing after line {self.last_line}")
        facts = {
            "sent": self.sent,
            "failed": self.failed,
            "not_sent": not_sent,
            "maybe_sent": maybe_sent,
            "last_line": self.last_line,
            "complete": self.reached_the_end,
        }
        try:
            print_line("; ".join(clauses), facts, as_json=as_json)
        except OSError:
            if self.failed or not self.reached_the_end:  # that must not go unsaid
                warn("; ".join(clauses))
            raise


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """Return the first and last of each run of consecutive numbers."""
    groups = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [(run[0], run[-1]) for run in runs]
