"""`dagwatch produce`, which sends lines and accounts for every one of them.

The input is read a piece at a time. All the lines of a piece are enqueued, and the next piece is
read when each has its outcome. However the command ends, its summary says which lines up to the
last one dealt with were not stored, or may have been. No line after that one was sent.
"""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import BinaryIO

import click
import trio

from ..._client import Client
from ..._model.arguments import require_utf8
from ..._model.errors import DagwatchError
from ..._model.names import TopicName
from ..._produce.copies import StoredSchema
from ..._produce.options import ClassicHashing, CompressionName
from ..._produce.producer import Producer, Receipt
from ..._schemas.from_json import JsonEncoder
from ..connect import BROKERS, Cluster, connects_to
from ..input import LineSplitter, parse_pairs
from ..output import examples, explain, json_option, print_summary
from ..progress import progress_bar
from ..sending import classic_hashing_option, compression_option, create_option
from ..shutdown import Shutdown
from ..streams import read_piece
from ..typed_topics import find_encoder, warn_of_unchecked_lines
from .json_lines import check_first_line, key_of, refuse_an_array


@click.command(
    epilog=examples(
        "echo paid | dagwatch produce orders --create",
        "dagwatch produce orders orders.jsonl --key-field customer.id",
        "dagwatch produce orders orders.jsonl --encode --key c-7 --property source=backfill",
    )
)
@click.argument("topic")
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--key", metavar="K", help="Give every message this key.")
@click.option(
    "--key-field",
    metavar="F",
    help="Read JSON Lines, and take each key from this field. a.b is b within a.",
)
@click.option(
    "--property",
    "properties",
    metavar="K=V",
    multiple=True,
    help="Give every message this property. Repeat it for more.",
)
@click.option("--encode", is_flag=True, help="Read JSON Lines, and encode by the topic's schema.")
@create_option
@compression_option
@classic_hashing_option
@connects_to(BROKERS)
@json_option
def produce(
    topic: str,
    file: BinaryIO,
    key: str | None,
    key_field: str | None,
    properties: tuple[str, ...],
    encode: bool,
    create: bool,
    compression: CompressionName | None,
    classic_hashing: ClassicHashing,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Send each line of FILE, or of standard input, to TOPIC.

    Blank lines are skipped. A bad line is named and the others are sent; a failed send stops it.
    Without --encode a line is sent as it is, with no schema. Nothing is chunked or encrypted.
    """
    if key is not None and key_field is not None:
        raise click.UsageError("give --key or --key-field, not both")
    if encode and create:
        raise click.UsageError("give --encode or --create, not both: a new topic has no schema")
    summary, shutdown = _Summary(), Shutdown()
    fields = _Fields(key, key_field, parse_pairs("--property", properties, "K=V, as in retry=1"))

    async def work() -> None:
        TopicName.parse(topic, create=create)  # before anything is dialled
        fields.check()
        sender = _Sender(file, fields, summary, shutdown)
        try:
            async with cluster.open_client() as client:
                schema = await fields.encode_for(client, topic) if encode else None
                async with client.open_producer(
                    topic,
                    create=create,
                    compression=compression,
                    classic_hashing=classic_hashing,
                    schema=schema,
                ) as producer:
                    summary.has_begun = True
                    if not encode:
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


@dataclass
class _Fields:
    """What the options make of a line: its message's value, key and properties."""

    key: str | None
    key_field: str | None
    properties: dict[str, str]
    encoder: JsonEncoder | None = None

    def check(self) -> None:
        """Raise ValueError for an option that would spoil every line."""
        require_utf8("--key", self.key or "")
        for name, value in self.properties.items():
            require_utf8("--property", name + value)

    async def encode_for(self, client: Client, topic: str) -> StoredSchema:
        """Encode by the topic's latest schema from now on, and return that for the producer."""
        schema, self.encoder = await find_encoder(client, topic)
        if self.encoder.sets_key and (self.key, self.key_field) != (None, None):
            raise click.UsageError(
                "the topic's schema takes each message's key from its pair, so --key and "
                "--key-field do not apply"
            )
        return StoredSchema(schema)

    def of(self, line: bytes) -> tuple[str | bytes | None, bytes | None]:
        """Return the key and the value, or raise a ValueError that says what is wrong."""
        key = self.key if self.key_field is None else key_of(line, self.key_field)
        if self.encoder is None:
            return key, line
        key_of_pair, value = self.encoder.encode(line)
        return key_of_pair if self.encoder.sets_key else key, value


class _Sender:
    """Reads the input, enqueues its lines, and enters each outcome in the summary."""

    def __init__(
        self, file: BinaryIO, fields: _Fields, summary: "_Summary", shutdown: Shutdown
    ) -> None:
        self._file, self._fields, self._summary = file, fields, summary
        self._shutdown = shutdown
        self._receipts: deque[tuple[int, Receipt]] = deque()
        self._failure: DagwatchError | None = None

    async def send_all(self, producer: Producer, advance: Callable[[int, int], None]) -> None:
        """Send until the input ends, a send fails or a signal comes. `advance` is told of bytes."""
        splitter, fields, summary = LineSplitter(), self._fields, self._summary
        properties, is_first = fields.properties or None, True
        reads_json = fields.encoder is not None or fields.key_field is not None
        while (data := await read_piece(self._file, self._shutdown)) is not None:
            for number, line, fault in splitter.feed(data):
                if is_first:
                    is_first = False
                    check_first_line(line, reads_json=reads_json)
                try:
                    if fault:
                        raise ValueError(fault)
                    key, value = fields.of(line)
                    receipt = await producer.enqueue(value, key=key, properties=properties)
                except ValueError as error:
                    if reads_json:
                        refuse_an_array(number, line)
                    summary.note_bad(number, error)
                else:
                    self._receipts.append((number, receipt))
                summary.last_line = number
            summary.last_line, summary.reached_the_end = splitter.count, not data
            await self.settle()
            advance(len(data), summary.sent)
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
        is_bad_news = bool(self.failed) or not self.reached_the_end
        print_summary("; ".join(clauses), facts, as_json=as_json, is_bad_news=is_bad_news)


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """Return the first and last of each run of consecutive numbers."""
    groups = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [(run[0], run[-1]) for run in runs]
