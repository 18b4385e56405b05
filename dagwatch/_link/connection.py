"""One connection to a broker: one reader, one writer, and plain calls for everything else."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import trio

from .._model.addresses import Address
from .._model.errors import ConnectError, DagwatchError, ProtocolError, first_error
from .._protocol import schema
from .._protocol.frames import (
    DEFAULT_MAX_MESSAGE_BYTES,
    FRAME_PADDING_BYTES,
    Command,
    Frame,
    join_frames,
)
from .handshake import accept_answer, greeting
from .requests import Reply, ReplyT, Requests
from .settings import Settings
from .streams import KeptAliveStream, dial
from .timers import Timers
from .wire import Wire, open_wire

_JOINED_WRITE_BYTES = 1024 * 1024

# The field that says whom a pushed command is for. One client never uses an id for two things.
_ADDRESSEE: dict[type[Command], str] = {
    schema.ScalableTopicUpdate: "session_id",
    schema.WatchScalableTopicsUpdate: "watch_id",
    schema.SendReceipt: "producer_id",
    schema.SendError: "producer_id",
    schema.CloseProducer: "producer_id",
    schema.Message: "consumer_id",
    schema.ReachedEndOfTopic: "consumer_id",
    schema.CloseConsumer: "consumer_id",
    schema.ScalableTopicAssignmentUpdate: "consumer_id",
}


class Connection:
    """The reader never waits for the application, and no caller can be cancelled in mid-write."""

    def __init__(
        self,
        address: Address,
        settings: Settings,
        timers: Timers,
        *,
        on_open: Callable[["Connection"], None],
        on_loss: Callable[[DagwatchError], None],
    ) -> None:
        self.address = address
        self.max_message_bytes = DEFAULT_MAX_MESSAGE_BYTES
        self.was_opened = False
        self._settings, self._timers = settings, timers
        self._on_open, self._on_loss = on_open, on_loss
        self._loss: DagwatchError | None = None
        self._scope = trio.CancelScope()
        self._requests = Requests(address, timers, settings.request_timeout)
        self._listeners: dict[int, Callable[[Frame], None]] = {}
        # It stays small: messages are pulled from their sources, and requests await replies.
        self._outbox: deque[Frame | Iterator[Frame]] = deque()
        self._idle_writer = trio.lowlevel.ParkingLot()

    def send(self, command: Command) -> None:
        self.send_from(Frame(command))

    def send_from(self, source: Frame | Iterator[Frame]) -> None:
        """An iterator is asked for each frame when that can be written, in turn with the others."""
        if self._loss is None:
            self._outbox.append(source)
            self._idle_writer.unpark()

    def request(
        self,
        command: Any,
        about: str,
        expected: type[ReplyT],
        on_outcome: Callable[[ReplyT | DagwatchError], None],
    ) -> None:
        if self._loss is not None:
            on_outcome(self._loss)
            return
        command.request_id = self._requests.open(about, expected, on_outcome)
        self.send(command)

    async def call(self, command: Command, about: str, expected: type[ReplyT]) -> ReplyT:
        """`request`, for a task."""
        put, outcomes = trio.open_memory_channel[ReplyT | DagwatchError](1)
        self.request(command, about, expected, put.send_nowait)
        outcome = await outcomes.receive()
        await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
        if isinstance(outcome, DagwatchError):
            raise outcome
        return outcome

    def listen(self, addressee: int, on_frame: Callable[[Frame], None]) -> None:
        self._listeners[addressee] = on_frame

    def stop_listening(self, addressee: int) -> None:
        self._listeners.pop(addressee, None)

    def abort(self, cause: DagwatchError) -> DagwatchError:
        """End the connection and report the loss at once. Returns the first cause."""
        if self._loss is None:
            self._loss = cause
            self._scope.cancel()
            self._listeners.clear()
            self._outbox.clear()
            if self.was_opened:
                self._on_loss(cause)
                self._requests.fail_all(cause)
        return self._loss

    async def run(self, proxy_to: Address | None, patience: float) -> DagwatchError:
        """Dial and shake hands within `patience` seconds, serve, and return why it ended."""
        self._scope.deadline = trio.current_time() + patience
        try:
            with self._scope:
                await self._serve(proxy_to)
        except* ProtocolError as errors:
            self.abort(ProtocolError(f"bad data from {self.address}: {first_error(errors)}"))
        except* DagwatchError as errors:
            self.abort(first_error(errors))
        # Only the deadline ends it without a cause.
        silence = f"{self.address} stayed silent for {patience:.3g} s; check that it is a broker"
        return self.abort(ConnectError(silence))

    async def _serve(self, proxy_to: Address | None) -> None:
        keepalive = self._settings.keepalive
        stream = KeptAliveStream(await dial(self.address), self.address, keepalive, self._ping)
        async with stream, open_wire(stream, self.address) as wire, trio.open_nursery() as nursery:
            nursery.start_soon(self._write, wire)
            self.send(greeting(proxy_to))
            while True:
                for frame in await wire.receive():
                    if self._loss is not None:
                        break
                    if self.was_opened:
                        self._dispatch(frame)
                    else:
                        self._open(frame.command, wire)

    @trio.lowlevel.enable_ki_protection
    async def _write(self, wire: Wire) -> None:
        while True:
            while not self._outbox:
                await self._idle_writer.park()
            for data in join_frames(wire.codec, self._drain_outbox(), _JOINED_WRITE_BYTES):
                await wire.send(data)

    def _drain_outbox(self) -> Iterator[Frame]:
        while self._outbox:
            source = self._outbox.popleft()
            if isinstance(source, Frame):
                yield source
            elif frame := next(source, None):
                self._outbox.append(source)
                yield frame

    def _open(self, answer: Command, wire: Wire) -> None:
        self.max_message_bytes = accept_answer(answer, self.address)
        announced = self.max_message_bytes + FRAME_PADDING_BYTES
        wire.codec.max_frame_bytes = max(wire.codec.max_frame_bytes, announced)
        self._scope.deadline = math.inf
        self.was_opened = True
        self._on_open(self)

    def _dispatch(self, frame: Frame) -> None:
        command = frame.command
        if field := _ADDRESSEE.get(type(command)):
            if on_frame := self._listeners.get(getattr(command, field)):
                on_frame(frame)
        elif isinstance(command, Reply):
            self._requests.answer(command)
        elif isinstance(command, schema.Ping):
            self.send(schema.Pong())

    def _ping(self) -> bool:
        # A broker closes on anything that comes before its answer to the handshake.
        if self.was_opened:
            self.send(schema.Ping())
        return self.was_opened
