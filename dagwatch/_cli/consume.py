"""`dagwatch consume`, which prints messages from a checkpoint consumer or from a subscription.

It receives a batch, writes it out, and only then acknowledges it or moves the checkpoint past it.
So however the command ends, a message may be printed again by the next run but is never skipped.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import trio

from .._checkpoint.checkpoint import BeforeNewest, Checkpoint
from .._checkpoint.start import Start
from .._client import Client
from .._consume.consumer import Consumer
from .._consume.options import ClassicMode, End, OnCorrupt, OnGap
from .._model.errors import CheckpointError, GapError
from .._model.message import Message
from .._model.names import TopicName
from .._schemas.auto import Auto
from .connect import ADMIN, BROKERS, Cluster, connects_to
from .input import parse_duration, parse_time
from .output import examples, json_option, warn
from .reading import Batches, report_event, start_option
from .showing import as_json_line, as_text_line
from .shutdown import Shutdown
from .streams import write_lines
from .typed_topics import warn_of_undecoded_values

_SAVE_INTERVAL_SECONDS = 1.0


@click.command(
    epilog=examples(
        "dagwatch consume orders --start 10m",
        "dagwatch consume orders --stop-at-end --checkpoint orders.position --json",
        "dagwatch consume orders --mode queue --subscription billing --ack",
    )
)
@click.argument("topic")
@start_option
@click.option("--window", metavar="TIME", help="Start this long before the newest message.")
@click.option("--stop-at-end", is_flag=True, help="End at what the topic holds now.")
@click.option("--count", type=click.IntRange(min=0), metavar="N", help="End after N messages.")
@click.option(
    "--checkpoint",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Keep the position in FILE. If it exists, it outranks --start and --window.",
)
@click.option("--mode", type=click.Choice(["queue", "stream"]), help="Join a subscription.")
@click.option("--subscription", metavar="S", help="With --mode.")
@click.option("--ack", is_flag=True, help="With --mode: acknowledge what has been printed.")
@click.option(
    "--classic-mode",
    type=click.Choice(get_args(ClassicMode)),
    help="With --mode stream: the subscription's type on a classic topic. Default: exclusive.",
)
@click.option("--on-gap", type=click.Choice(get_args(OnGap)), help="Default: raise if resuming.")
@click.option(
    "--on-corrupt",
    type=click.Choice(get_args(OnCorrupt)),
    default="hold",
    help="For an entry that cannot be read. Default: hold.",
)
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def consume(cluster: Cluster, **options: Any) -> None:
    """Print the values of TOPIC, one a line and each key's in order.

    It changes nothing on the broker, unless --mode joins a subscription. It neither decodes a
    schema's values nor decrypts.
    """
    shutdown = Shutdown(sigterm_is_success=True)
    request = _Request(shutdown, **options)
    request.check()

    async def work() -> None:
        TopicName.parse(request.topic)  # before anything is dialled
        read = request.prepare()
        async with cluster.open_client(
            registers=request.mode is not None, on_event=report_event
        ) as client:
            await read(client)

    with shutdown, suppress(BrokenPipeError):
        try:
            shutdown.run(work)
        finally:
            # This waits until all is saved, since standard error may be the same stuck pipe.
            if request.unwritten:
                warn(
                    f"stopped while writing; the last {request.unwritten:,} of the messages may be "
                    "missing or cut short, and no ack or checkpoint covers them"
                )
    sys.exit(1 if request.unwritten else 0)


@dataclass
class _Request:
    """One run of the command: its options, and the reading that they ask for."""

    shutdown: Shutdown
    topic: str
    start: str | None
    window: str | None
    stop_at_end: bool
    count: int | None
    checkpoint: Path | None
    mode: str | None
    subscription: str | None
    ack: bool
    classic_mode: ClassicMode | None
    on_gap: OnGap | None
    on_corrupt: OnCorrupt
    as_json: bool
    unwritten: int = 0  # the messages whose write was cancelled

    def check(self) -> None:
        """Raise a usage error for options that do not go together."""
        if (self.mode is None) != (self.subscription is None):
            raise click.UsageError("give both --mode and --subscription, or neither")
        if self.ack and self.mode is None:
            raise click.UsageError("--ack needs --mode and --subscription")
        if self.classic_mode and self.mode != "stream":
            raise click.UsageError("--classic-mode needs --mode stream and --subscription")
        if self.start is not None and self.window is not None:
            raise click.UsageError("give --start or --window, not both")
        if self.mode and (
            self.window or self.stop_at_end or self.checkpoint or not self._named_start()
        ):
            raise click.UsageError(
                "with --mode the broker keeps the position, so --start may only be earliest or "
                "latest, and --window, --stop-at-end and --checkpoint do not apply"
            )

    def prepare(self) -> Callable[[Client], Any]:
        """Work out where to start, before anything is dialled. Returns the function that reads."""
        if self.mode is not None:
            return self._join
        start: Start
        if self.window is not None:
            start = BeforeNewest(parse_duration(self.window))
        else:
            start = self._named_start() or parse_time(self.start or "")
        file = _CheckpointFile(self.checkpoint) if self.checkpoint else None
        return partial(self._read, (file and file.read()) or start, file)

    def _named_start(self) -> End | None:
        """Return "earliest" or "latest" if `--start` means one of them, and otherwise None."""
        ends: dict[str, End] = {"earliest": "earliest", "latest": "latest"}
        return "earliest" if self.start is None else ends.get(self.start.strip().lower())

    async def _join(self, client: Client) -> None:
        """Print from a subscription, whose position the broker keeps."""
        stream = partial(client.open_stream_consumer, classic_mode=self.classic_mode or "exclusive")
        opener = client.open_queue_consumer if self.mode == "queue" else stream
        async with opener(
            self.topic,
            self.subscription or "",
            start=self._named_start() or "earliest",
            # Without acks, an eviction would only print the same messages again.
            max_poll_interval=300 if self.ack else None,
            on_gap=self.on_gap or "continue",
            on_corrupt=self.on_corrupt,
            schema=Auto() if self.as_json else None,
        ) as consumer:
            try:
                on_printed = consumer.ack_all if self.ack else lambda _: None
                await self._print(client, consumer, on_printed)
            except (trio.Cancelled, BrokenPipeError):
                await _close(consumer)
                raise
            await _close(consumer)

    async def _read(self, start: Start, file: "_CheckpointFile | None", client: Client) -> None:
        """Print from a checkpoint consumer, and keep its position in `file` if there is one."""
        async with client.open_checkpoint_consumer(
            self.topic,
            start=start,
            stop_at_end=self.stop_at_end,
            on_gap=self.on_gap,
            on_corrupt=self.on_corrupt,
            schema=Auto() if self.as_json else None,
        ) as consumer:
            if consumer.statistics().probe_fell_back:
                warn("found no newest message to measure the window from; starting at earliest")
            if file is None:
                await self._print(client, consumer, lambda _: None)
                return
            printed = consumer.checkpoint()

            def note_printed(_: object) -> None:
                nonlocal printed
                printed = consumer.checkpoint()

            async def keep_saving() -> None:
                while True:
                    await trio.sleep(_SAVE_INTERVAL_SECONDS)
                    file.write(printed)

            file.write(printed)
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(keep_saving)
                    await self._print(client, consumer, note_printed)
                    nursery.cancel_scope.cancel()
            finally:
                file.write(printed)

    async def _print(
        self, client: Client, consumer: Consumer, on_printed: Callable[[list[Message]], None]
    ) -> None:
        """Print batches until the end, and call `on_printed` with each once it is written."""
        as_line = as_json_line if self.as_json else as_text_line
        has_met_a_schema = False
        try:
            async for batch in Batches(consumer, self.shutdown, self.count):
                if not has_met_a_schema and any(m.schema_version is not None for m in batch):
                    has_met_a_schema = True
                    await warn_of_undecoded_values(client, batch[0].topic)
                try:
                    await write_lines([as_line(message) for message in batch])
                except trio.Cancelled:
                    self.unwritten = len(batch)
                    raise
                on_printed(batch)
            # A segment may have finished, or a gap have passed, since the last batch.
            on_printed([])
        except GapError as error:
            raise click.ClickException(f"{error}; to go on, add --on-gap continue") from None


async def _close(consumer: Consumer) -> None:
    """Close the consumer, and raise CommitError for unconfirmed acks even when cancelled.

    A block that is left by an exception only logs that error, and the command shows no log.
    """
    try:
        await consumer.aclose()
    except trio.Cancelled:
        with trio.CancelScope(shield=True):  # it has closed all the same, so this does not wait
            await consumer.aclose()
        raise


class _CheckpointFile:
    """The file of `--checkpoint`, which holds the bytes of one `Checkpoint`."""

    def __init__(self, path: Path) -> None:
        # A symbolic link is resolved, so that a write replaces its target and not the link.
        self._shown, self._path = path, Path(os.path.realpath(path))
        self._saved: Checkpoint | None = None

    def read(self) -> Checkpoint | None:
        """Return the saved checkpoint, or None if there is no file yet."""
        try:
            self._saved = Checkpoint.from_bytes(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise click.ClickException(f"cannot read {self._shown}: {error.strerror}") from None
        except CheckpointError as error:
            raise CheckpointError(f"{self._shown}: {error}") from None
        return self._saved

    def write(self, checkpoint: Checkpoint) -> None:
        """Replace the file atomically, so that a crash leaves either the old one or the new one."""
        if checkpoint == self._saved:
            return
        temporary = self._path.with_name(f".{self._path.name}.{os.getpid()}.tmp")
        try:
            with temporary.open("wb") as file:
                file.write(checkpoint.to_bytes())
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._path)
        except OSError as error:
            raise click.ClickException(f"cannot write {self._shown}: {error.strerror}") from None
        finally:
            if temporary.exists():
                temporary.unlink()
        self._saved = checkpoint
