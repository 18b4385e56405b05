"""`dagwatch import`, which sends the messages of an export as their producers wrote them.

A file is read twice: first to check all of it, so that nothing of a bad one is sent. A pipe can
only be checked as it comes. The messages of one piece of input are sent together, and the next
piece is read when each has its outcome. Nothing is sent after a bad line or a piece that failed,
since it would overtake a message of its key.
"""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import click
import trio

from ..._model.errors import DagwatchError, SchemaError
from ..._model.names import TopicName
from ..._produce.copies import Copier, Copy
from ..._produce.options import ClassicHashing, CompressionName
from ..._produce.producer import Receipt
from ..._schemas.base import SchemaInfo
from ..connect import BROKERS, Cluster, connects_to
from ..copying import open_copier
from ..output import examples, json_option, one_line, print_summary, warn
from ..progress import progress_bar
from ..reading import report_event
from ..sending import classic_hashing_option, compression_option, create_option
from ..shutdown import Shutdown
from ..streams import read_piece
from ..typed_topics import warn_of_untyped_export
from .reader import BadExportError, ExportReader


@click.command(
    "import",
    epilog=examples(
        "dagwatch import orders orders.jsonl --create",
        "zcat orders.jsonl.gz | dagwatch import orders --config other-cluster.conf",
        "dagwatch import orders orders.jsonl --from-line 52001  # go on where it stopped",
    ),
)
@click.argument("topic")
@click.argument("file", type=click.File("rb"), default="-")
@create_option
@click.option(
    "--from-line",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Pass over the messages before line N, to go on where an import stopped.",
)
@click.option(
    "--allow-incomplete", is_flag=True, help="Accept an export that is truncated or has lost lines."
)
@compression_option
@classic_hashing_option
@connects_to(BROKERS)
@json_option
def import_(as_json: bool, **options: Any) -> None:
    """Send the messages of an export, from FILE or standard input, to TOPIC.

    Each keeps its keys, properties, event time and schema, and each key's stay in order. A file is
    checked before anything is sent. If the import stops, it says at which line to go on.
    """
    shutdown = Shutdown()
    run = _Import(shutdown, **options)
    if run.file.isatty():
        raise click.UsageError("give FILE, or pipe an export to standard input")
    with shutdown:
        try:
            shutdown.run(run.work)
        finally:
            if run.has_begun or shutdown.signal:
                run.report(as_json=as_json)


@dataclass
class _Import:
    """One run of the command: its options, its work, and the account of what is stored."""

    shutdown: Shutdown
    cluster: Cluster
    topic: str
    file: BinaryIO
    create: bool
    from_line: int
    allow_incomplete: bool
    compression: CompressionName | None
    classic_hashing: ClassicHashing
    has_begun: bool = False
    _is_complete: bool = False
    _sent: int = 0
    _passed_over: int = 0
    _next_line: int = 1  # the first from which nothing has been queued
    _receipts: deque[tuple[int, Receipt]] = field(default_factory=deque)
    _failed_line: int | None = None  # the first
    _repeats: int = 0  # how many messages from that line on are stored, or may be

    async def work(self) -> None:
        TopicName.parse(self.topic, create=self.create)  # before anything is dialled
        reader = self._new_reader(warn)
        if _is_regular(self.file):
            await self._check_the_file(reader)
            reader = self._new_reader(lambda _: None)
        # Nothing is dialled, or created, for a pipe that brings no export.
        first: list[tuple[int, Copy | SchemaInfo]] = []
        size, is_last = 0, False
        while not (first or is_last):
            if (data := await read_piece(self.file, self.shutdown)) is None:
                return
            with _before_any_send():
                first += reader.feed(data)
            size, is_last = size + len(data), not data
        try:
            async with (
                self.cluster.open_client(on_event=report_event) as client,
                open_copier(
                    client,
                    self.topic,
                    create=self.create,
                    compression=self.compression,
                    classic_hashing=self.classic_hashing,
                ) as copier,
            ):
                self.has_begun = True
                if first and not isinstance(first[0][1], SchemaInfo):  # which would come first
                    await warn_of_untyped_export(client, copier._status.topic or self.topic)
                with progress_bar("sent", reads=self.file) as advance:
                    await self._send(copier, reader, first)
                    advance(size, self._sent)
                    while not is_last:
                        if (data := await read_piece(self.file, self.shutdown)) is None:
                            return
                        await self._send(copier, reader, reader.feed(data))
                        advance(len(data), self._sent)
                        is_last = not data
                self._is_complete = True
        finally:
            self._passed_over = reader.passed_over
            with trio.CancelScope(shield=True):  # the producer is closed, so this does not wait
                await self._settle()

    def report(self, *, as_json: bool) -> None:
        text, line = f"{self._sent:,} imported", None
        if self._passed_over:
            text += f", and {self._passed_over:,} before line {self.from_line} passed over"
        if not self._is_complete:
            line = self._failed_line or max(self._next_line, self.from_line)
            text += f"; stopped. To go on, import the same export with --from-line {line}"
        if self._repeats:
            text += f", which may repeat {self._repeats:,} of the messages"
        facts = {
            "sent": self._sent,
            "passed_over": self._passed_over,
            "complete": self._is_complete,
            "next_line": line,
            "may_repeat": self._repeats,
        }
        print_summary(text, facts, as_json=as_json, is_bad_news=not self._is_complete)

    def _new_reader(self, warn: Callable[[str], None]) -> ExportReader:
        return ExportReader(
            self._name, from_line=self.from_line, allow_incomplete=self.allow_incomplete, warn=warn
        )

    @property
    def _name(self) -> str:
        name = getattr(self.file, "name", "<stdin>")
        return "standard input" if name == "<stdin>" else one_line(name)

    async def _check_the_file(self, reader: ExportReader) -> None:
        """Read to the end, or to a signal, and go back."""
        start = os.lseek(self.file.fileno(), 0, os.SEEK_CUR)
        with progress_bar("lines checked", reads=self.file) as advance:
            while (data := await read_piece(self.file, self.shutdown)) is not None:
                with _before_any_send():
                    deque(reader.feed(data), maxlen=0)
                advance(len(data), reader.next_line - 1)
                if not data:
                    break
        os.lseek(self.file.fileno(), start, os.SEEK_SET)

    async def _send(
        self, copier: Copier, reader: ExportReader, items: Iterable[tuple[int, Copy | SchemaInfo]]
    ) -> None:
        """Send what one piece of input holds, and wait until it is stored."""
        try:
            for number, item in items:
                self._next_line = number
                if isinstance(item, SchemaInfo):
                    await self._register(copier, item)
                    continue
                self._receipts.append((number, copier.add(item)))
        except BadExportError:
            self._next_line = reader.next_line
            raise
        except click.UsageError:  # --from-line is beyond the end, so there is nowhere to go on
            self.has_begun = False
            raise
        except ValueError as error:
            raise click.ClickException(f"line {self._next_line} of {self._name}: {error}") from None
        self._next_line = reader.next_line
        await copier.flush()
        self._sent += len(self._receipts)
        self._receipts.clear()

    async def _register(self, copier: Copier, schema: SchemaInfo) -> None:
        try:
            await copier.register(schema)
        except SchemaError as error:
            raise click.ClickException(f"line {self._next_line} of {self._name}: {error}") from None

    async def _settle(self) -> None:
        """Count the outcomes of the piece at which the import has stopped."""
        while self._receipts:
            number, receipt = self._receipts.popleft()
            try:
                await receipt.wait()
            except DagwatchError as error:
                self._failed_line = self._failed_line or number
                self._repeats += getattr(error, "maybe_stored", False)
            else:
                self._sent += 1
                self._repeats += self._failed_line is not None


@contextmanager
def _before_any_send() -> Iterator[None]:
    """Say so of a bad line, or the user might go on from that line and lose those before it."""
    try:
        yield
    except BadExportError as error:
        raise BadExportError(f"{error.message}. Nothing was sent") from None


def _is_regular(file: BinaryIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # a file in memory, as under click's `CliRunner`
        return False
