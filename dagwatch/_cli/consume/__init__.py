"""`dagwatch consume`, which prints messages from a checkpoint consumer or from a subscription.

It receives a batch, writes it out, and only then acknowledges it or moves the checkpoint past it.
So however the command ends, a message may be printed again by the next run but is never skipped.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import trio

from ..._checkpoint.checkpoint import BeforeNewest
from ..._checkpoint.start import Start
from ..._client import Client
from ..._consume.consumer import Consumer
from ..._consume.options import ClassicMode, End, OnCorrupt, OnGap
from ..._model.errors import GapError
from ..._model.message import Message
from ..._model.message_id import MessageId
from ..._model.names import TopicName
from ..._schemas.auto import Auto
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..input import parse_duration
from ..output import examples, json_option, warn
from ..reading import Batches, decrypt_option, parse_range, report_event, start_option, until_option
from ..showing import as_json_line, as_text_line
from ..shutdown import Shutdown
from ..streams import write_bytes, write_lines
from ..typed_topics import warn_of_undecoded_values
from . import joining
from .checkpoint_file import CheckpointFile

_SAVE_INTERVAL_SECONDS = 1.0


@click.command(
    epilog=examples(
        "dagwatch consume orders --start 10m",
        "dagwatch consume orders --start 2h --until 1h --json",
        "dagwatch consume orders --id 3:209:17:0 --raw",
        "dagwatch consume orders --stop-at-end --checkpoint orders.position --json",
        "dagwatch consume orders --mode queue --subscription billing --ack",
    )
)
@click.argument("topic")
@start_option
@click.option("--window", metavar="TIME", help="Start this long before the newest message.")
@until_option
@click.option("--stop-at-end", is_flag=True, help="End at what the topic holds now.")
@click.option("--count", type=click.IntRange(min=0), metavar="N", help="End after N messages.")
@click.option(
    "--checkpoint",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Keep the position in FILE. If it exists, it outranks --start and --window.",
)
@click.option(
    "--id", "ids", metavar="ID", multiple=True, help="Print just this message. Repeat it for more."
)
@click.option("--raw", is_flag=True, help="Write each value's bytes unescaped, to a file or pipe.")
@decrypt_option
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

    It changes nothing on the broker, unless --mode joins a subscription, or creates it. To look at
    a subscription's next message or to drop it, use `dagwatch subscriptions peek` and `skip`.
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
    until: str | None
    stop_at_end: bool
    count: int | None
    checkpoint: Path | None
    ids: tuple[str, ...]
    raw: bool
    decrypt: dict[str, str] | None
    mode: str | None
    subscription: str | None
    ack: bool
    classic_mode: ClassicMode | None
    on_gap: OnGap | None
    on_corrupt: OnCorrupt
    as_json: bool
    unwritten: int = 0  # the messages whose write was cancelled
    has_met_a_schema: bool = False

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
        if self.raw and self.as_json:
            raise click.UsageError("give --raw or --json, not both")
        of_a_range = [self.window, self.until, self.stop_at_end or None, self.checkpoint]
        if self.ids and any(
            x is not None for x in (*of_a_range, self.start, self.count, self.mode)
        ):
            raise click.UsageError(
                "--id names the messages, so --start, --window, --until, --stop-at-end, --count, "
                "--checkpoint and --mode do not apply"
            )
        if self.mode and any(x is not None for x in of_a_range):
            raise _broker_keeps_the_position()

    def prepare(self) -> Callable[[Client], Awaitable[None]]:
        """Work out what to read, before anything is dialled. Returns the function that reads."""
        if self.ids:
            return partial(self._fetch, [MessageId.parse(text) for text in self.ids])
        start, until = parse_range(self.start, self.until)
        if self.mode is not None:
            if isinstance(start, datetime):
                raise _broker_keeps_the_position()
            return partial(self._join, start)
        first = start if self.window is None else BeforeNewest(parse_duration(self.window))
        file = CheckpointFile(self.checkpoint) if self.checkpoint else None
        return partial(self._read, (file and file.read()) or first, until, file)

    @property
    def _schema(self) -> Auto | None:
        return Auto() if self.as_json else None

    async def _fetch(self, ids: list[MessageId], client: Client) -> None:
        """Print the messages of these ids, in the order given."""
        for message_id in ids:
            message = await client.fetch(
                self.topic, message_id, schema=self._schema, decrypt=self.decrypt
            )
            await self._write(client, [message])

    async def _join(self, start: End, client: Client) -> None:
        """Print from a subscription, whose position the broker keeps."""
        stream = partial(client.open_stream_consumer, classic_mode=self.classic_mode or "exclusive")
        opener = client.open_queue_consumer if self.mode == "queue" else stream
        subscription = self.subscription or ""
        opening = opener(
            self.topic,
            subscription,
            start=start,
            # Without acks, an eviction would only print the same messages again.
            max_poll_interval=300 if self.ack else None,
            on_gap=self.on_gap or "continue",
            on_corrupt=self.on_corrupt,
            schema=self._schema,
            decrypt=self.decrypt,
        )
        is_new = await joining.is_new(client, self.topic, subscription)
        async with opening as consumer:
            if self.count is not None and not is_new:
                joining.warn_of_joining_for_a_look(self.topic, subscription, ack=self.ack)
            if is_new is not False:
                joining.warn_of_new_subscription(self.topic, subscription, is_certain=bool(is_new))
            try:
                on_printed = consumer.ack_all if self.ack else lambda _: None
                await self._print(client, consumer, on_printed)
            except (trio.Cancelled, BrokenPipeError):
                await _close(consumer)
                raise
            await _close(consumer)

    async def _read(
        self, start: Start, until: datetime | None, file: CheckpointFile | None, client: Client
    ) -> None:
        """Print from a checkpoint consumer, and keep its position in `file` if there is one."""
        async with client.open_checkpoint_consumer(
            self.topic,
            start=start,
            until=until,
            stop_at_end=self.stop_at_end,
            on_gap=self.on_gap,
            on_corrupt=self.on_corrupt,
            schema=self._schema,
            decrypt=self.decrypt,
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
        self,
        client: Client,
        consumer: Consumer[Any],
        on_printed: Callable[[list[Message[Any]]], None],
    ) -> None:
        """Print batches until the end, and call `on_printed` with each once it is written."""
        try:
            async for batch in Batches(consumer, self.shutdown, self.count):
                await self._write(client, batch)
                on_printed(batch)
            # A segment may have finished, or a gap have passed, since the last batch.
            on_printed([])
        except GapError as error:
            raise click.ClickException(f"{error}; to go on, add --on-gap continue") from None

    async def _write(self, client: Client, batch: list[Message[Any]]) -> None:
        if self.as_json:
            writing = partial(write_lines, map(as_json_line, batch))
        elif self.raw and not sys.stdout.isatty():  # a value must never drive a terminal
            end = b"" if len(self.ids) == 1 else b"\n"
            writing = partial(write_bytes, b"".join((m.data or b"") + end for m in batch))
        else:
            if not self.has_met_a_schema and any(m.schema_version is not None for m in batch):
                self.has_met_a_schema = True
                await warn_of_undecoded_values(client, batch[0].topic)
            writing = partial(write_lines, map(as_text_line, batch))
        try:
            await writing()
        except trio.Cancelled:
            self.unwritten = len(batch)
            raise


def _broker_keeps_the_position() -> click.UsageError:
    return click.UsageError(
        "with --mode the broker keeps the position, so --start may only be earliest or latest, and "
        "--window, --until, --stop-at-end and --checkpoint do not apply"
    )


async def _close(consumer: Consumer[Any]) -> None:
    """Close the consumer, and raise CommitError for unconfirmed acks even when cancelled.

    A block that is left by an exception only logs that error, and the command shows no log.
    """
    try:
        await consumer.aclose()
    except trio.Cancelled:
        with trio.CancelScope(shield=True):  # it has closed all the same, so this does not wait
            await consumer.aclose()
        raise
