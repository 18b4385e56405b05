"""`dagwatch export`, which writes a topic's messages and schemas in the form that `import` reads.

It reads with a checkpoint consumer, so each key's messages are in order and the broker keeps
nothing.
"""

import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

import click

from ..._checkpoint.consumer import CheckpointConsumer
from ..._consume.options import OnGap
from ..._model.errors import CorruptError, GapError
from ..._model.events import Corrupt, Event, Gap
from ..._model.names import TopicName
from ..connect import BROKERS, Cluster, connects_to
from ..output import examples, one_line, print_summary, warn
from ..progress import progress_bar
from ..reading import Batches, decrypt_option, parse_range, report_event, start_option, until_option
from ..shutdown import Shutdown
from .partial_file import PartialFile
from .writer import Contents, ExportWriter


@click.command(
    epilog=examples(
        "dagwatch export orders orders.jsonl",
        "dagwatch export orders --start 2h --until 1h | gzip > orders.jsonl.gz",
        "dagwatch export orders orders.jsonl --resume  # go on where it stopped",
    )
)
@click.argument("topic")
@click.argument(
    "file",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    default="-",
)
@start_option
@until_option
@click.option("--resume", is_flag=True, help="Go on with FILE.partial, left by one that stopped.")
@click.option(
    "--on-gap",
    type=click.Choice(get_args(OnGap)),
    default="raise",
    help="For messages that are deleted before they are read. Default: raise.",
)
@click.option(
    "--on-corrupt",
    type=click.Choice(["raise", "skip"]),
    default="raise",
    help="For an entry that cannot be read. Default: raise.",
)
@decrypt_option
@connects_to(BROKERS)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as a JSON object.")
def export(start: str | None, until: str | None, as_json: bool, **options: Any) -> None:
    """Write what TOPIC holds now to FILE, or to standard output, for `dagwatch import`.

    The export is JSON Lines, with each message's keys, properties, event time and schema, and each
    key's messages in order. FILE is replaced only once the export is whole. It changes nothing on
    the broker.
    """
    shutdown = Shutdown()
    run = _Export(shutdown, **options)
    with ExitStack() as output:
        run.prepare(output, start, until)  # which can block, so a signal must still interrupt it
        with shutdown, output:  # the output is closed before a signal ends the process
            try:
                shutdown.run(run.work)
            finally:
                if run.has_begun or shutdown.signal:
                    run.report(as_json=as_json)


@dataclass
class _Export:
    """One run of the command: its options, its work, and the account of what is written."""

    shutdown: Shutdown
    cluster: Cluster
    topic: str
    file: Path
    resume: bool
    on_gap: OnGap
    on_corrupt: Literal["raise", "skip"]
    decrypt: dict[str, str] | None
    has_begun: bool = False
    _is_complete: bool = False
    _contents: Contents = field(default_factory=Contents)
    _output: BinaryIO | None = None  # None for standard output
    _partial: PartialFile | None = None
    _losses: list[Gap | Corrupt] = field(default_factory=list)  # that are not yet written

    def prepare(self, stack: ExitStack, start: str | None, until: str | None) -> None:
        """Check the options and open the output, before anything is dialled."""
        try:
            TopicName.parse(self.topic)
            first, end = parse_range(start, until)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if first == "latest":
            raise click.UsageError("an export ends at latest, so --start latest leaves nothing")
        if end is not None and end > datetime.now(UTC):
            warn("--until is still to come; the export ends at what the topic holds now")
        self._contents = Contents(first if isinstance(first, datetime) else None, end)
        is_stream = str(self.file) == "-" or (self.file.exists() and not self.file.is_file())
        if is_stream and self.resume:
            raise click.UsageError("--resume needs FILE, and goes on with FILE.partial")
        if not is_stream:
            self._partial = PartialFile(self.file)
            opened = self._partial.opened(resume=self.resume, private=bool(self.decrypt))
            self._output = stack.enter_context(opened)
        elif str(self.file) != "-":  # a device or a named pipe, which must not be replaced
            self._output = stack.enter_context(self.file.open("wb"))
        if self._partial and self.resume:
            self._contents = self._partial.read()
            if start or until:
                warn(f"{self._partial.name} keeps the --start and --until that it began with")
        if self.decrypt:
            where = ", to a file that only you may read" if self._partial else ""
            warn(f"values are written decrypted{where}, and an import does not encrypt them again")

    async def work(self) -> None:
        contents = self._contents
        async with (
            self.cluster.open_client(on_event=self._on_event) as client,
            client.open_checkpoint_consumer(
                self.topic,
                start=contents.checkpoint or contents.start or "earliest",
                until=contents.until,
                stop_at_end=True,
                on_gap=self.on_gap,
                on_corrupt=self.on_corrupt,
                decrypt=self.decrypt,
            ) as consumer,
        ):
            try:
                await self._export(consumer)
            except GapError as error:
                raise click.ClickException(f"{error}; --on-gap continue accepts that") from None
            except CorruptError as error:
                remedy = "; if it is damaged, --on-corrupt skip leaves it out"
                text = str(error) if self.on_corrupt == "skip" else f"{error}{remedy}"
                raise click.ClickException(text) from None
            except BrokenPipeError:
                raise
            except OSError as error:
                name = self._partial.name if self._partial else "the export"
                raise click.ClickException(f"cannot write {name}: {error.strerror}") from None

    def report(self, *, as_json: bool) -> None:
        contents, is_complete = self._contents, self._is_complete
        left = None if is_complete or contents.topic is None else self._partial
        count = contents.resumable if left else contents.messages
        text = f"{count:,} exported"
        if contents.losses:
            text += f"; gaps and entries left out: {contents.losses:,}"
        if left:
            text += f"; stopped. They are in {left.name}; to go on, run it again with --resume"
        elif contents.topic is None:
            text += "; stopped before it began"
        elif not is_complete:
            text += (
                "; stopped, so the output is truncated. Run it again; or if you have kept the "
                "output, name that FILE.partial, and export to FILE with --resume"
            )
        facts = {
            "exported": count,
            "losses": contents.losses,
            "complete": is_complete,
            "partial_file": left and left.name,
        }
        if self._partial is None:  # standard output may hold the export itself
            warn(json.dumps(facts) if as_json else text)
        else:
            print_summary(text, facts, as_json=as_json, is_bad_news=not is_complete)

    async def _export(self, consumer: CheckpointConsumer[Any]) -> None:
        contents, topic = self._contents, consumer._status.topic or self.topic
        if self._partial and contents.topic is not None:
            if contents.topic != topic:
                raise ValueError(f"{self._partial.name} is of {one_line(contents.topic)}")
            self._partial.cut_to_what_was_read()
        self.has_begun = True
        writer = ExportWriter(consumer, self._output, contents, self._losses)
        fills_the_terminal = self._output is None and sys.stdout.isatty()
        try:
            await writer.begin(topic)
            with progress_bar("exported", hidden=fills_the_terminal) as advance:
                async for batch in Batches(consumer, self.shutdown):
                    await writer.add(batch)
                    advance(len(batch), contents.messages)
            if not self.shutdown.signal:
                await writer.end()
                if self._partial:
                    self._partial.finish()
                self._is_complete = True
        finally:
            await writer.mark_the_stop()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Gap | Corrupt):
            if (self.on_gap if isinstance(event, Gap) else self.on_corrupt) == "raise":
                return  # the error says it
            self._losses.append(event)
        report_event(event)
