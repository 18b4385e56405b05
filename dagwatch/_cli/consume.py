"""`dagwatch consume`."""

import math
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import trio

from .._checkpoint.checkpoint import BeforeNewest
from .._checkpoint.start import Start
from .._client import Client
from .._consume.consumer import Consumer
from .._consume.options import ClassicMode, End, OnCorrupt, OnGap
from .._model.errors import GapError
from .._model.events import Corrupt, Disconnected, Event, Gap, Reconnected
from .._model.message import Message
from .._model.names import TopicName
from .checkpoint_file import CheckpointFile
from .cluster import ADMIN, BROKERS, Cluster, connects_to
from .common import examples, explain, json_option, run
from .message_output import as_json_line, as_text_line, write_lines
from .times import parse_duration, parse_time

_BATCH_MESSAGES = 1000
_SAVE_INTERVAL_SECONDS = 1.0


@click.command(
    epilog=examples(
        "dagwatch consume orders --start 10m",
        "dagwatch consume orders --stop-at-end --checkpoint orders.position --json",
        "dagwatch consume orders --mode queue --subscription billing --ack",
    )
)
@click.argument("topic")
@click.option(
    "--start",
    metavar="X",
    help="earliest (the default), latest, an ISO time, or a while ago such as 10m.",
)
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

    It changes nothing on the broker, unless --mode joins a subscription.
    """
    request = _Request(**options)
    request.check()

    async def work() -> None:
        TopicName.parse(request.topic)  # before anything is dialled
        read = request.prepare()
        async with cluster.open_client(
            registers=request.mode is not None, on_event=_tell
        ) as client:
            await read(client)

    with suppress(BrokenPipeError):
        run(work)


@dataclass
class _Request:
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

    def check(self) -> None:
        if (self.mode is None) != (self.subscription is None):
            raise click.UsageError("give both --mode and --subscription, or neither")
        if self.ack and self.mode is None:
            raise click.UsageError("--ack needs --mode and --subscription")
        if self.classic_mode and self.mode != "stream":
            raise click.UsageError("--classic-mode needs --mode stream and --subscription")
        if self.start is not None and self.window is not None:
            raise click.UsageError("give --start or --window, not both")
        if self.mode and (self.window or self.stop_at_end or self.checkpoint or not self._end()):
            raise click.UsageError(
                "with --mode the broker keeps the position, so --start may only be earliest or "
                "latest, and --window, --stop-at-end and --checkpoint do not apply"
            )

    def prepare(self) -> Callable[[Client], Any]:
        if self.mode is not None:
            return self._join
        start: Start
        if self.window is not None:
            start = BeforeNewest(parse_duration(self.window))
        else:
            start = self._end() or parse_time(self.start or "")
        file = CheckpointFile(self.checkpoint) if self.checkpoint else None
        return partial(self._read, (file and file.read()) or start, file)

    def _end(self) -> End | None:
        ends: dict[str, End] = {"earliest": "earliest", "latest": "latest"}
        return "earliest" if self.start is None else ends.get(self.start.strip().lower())

    async def _join(self, client: Client) -> None:
        stream = partial(client.open_stream_consumer, classic_mode=self.classic_mode or "exclusive")
        opener = client.open_queue_consumer if self.mode == "queue" else stream
        async with opener(
            self.topic,
            self.subscription or "",
            start=self._end() or "earliest",
            # Without acks, an eviction would only print the same messages again.
            max_poll_interval=300 if self.ack else None,
            on_gap=self.on_gap or "continue",
            on_corrupt=self.on_corrupt,
        ) as consumer:
            await self._print(consumer, consumer.ack_all if self.ack else lambda _: None)

    async def _read(self, start: Start, file: CheckpointFile | None, client: Client) -> None:
        async with client.open_checkpoint_consumer(
            self.topic,
            start=start,
            stop_at_end=self.stop_at_end,
            on_gap=self.on_gap,
            on_corrupt=self.on_corrupt,
        ) as consumer:
            if consumer.statistics().probe_fell_back:
                _warn("found no newest message to measure the window from; starting at earliest")
            if file is None:
                await self._print(consumer, lambda _: None)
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
                    await self._print(consumer, note_printed)
                    nursery.cancel_scope.cancel()
            finally:
                file.write(printed)

    async def _print(self, consumer: Consumer, then: Callable[[list[Message]], None]) -> None:
        as_line = as_json_line if self.as_json else as_text_line
        left = math.inf if self.count is None else self.count
        earlier_handler = signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
        try:
            while left and (batch := await consumer.receive_batch(int(min(left, _BATCH_MESSAGES)))):
                await write_lines([as_line(message) for message in batch])
                then(batch)
                left -= len(batch)
            then([])  # a segment may have finished, or a gap have passed, since the last batch
        except GapError as error:
            raise click.ClickException(f"{error}; to go on, add --on-gap continue") from None
        finally:
            signal.signal(signal.SIGTERM, earlier_handler)


def _tell(event: Event) -> None:
    match event:
        case Disconnected(cause=cause):
            _warn(f"disconnected: {cause}")
        case Reconnected():
            _warn("reconnected")
        case Gap(segment_id=segment_id, certain=certain):
            _warn(f"segment {segment_id} {'has' if certain else 'may have'} lost unread messages")
        case Corrupt(segment_id=segment_id, position=position, reason=reason):
            _warn(f"entry {position} of segment {segment_id} cannot be read: {reason}")


def _warn(text: str) -> None:
    click.echo(explain(text), err=True)
