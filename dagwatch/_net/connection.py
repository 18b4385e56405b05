"""One connection to a broker, from the dial until its loss. It is never opened a second time.

`run` does all the I/O, with these tasks:

    reader       The loop in `_serve`. It hands a reply to its request's callback, and a pushed
                 command to the callback that `listen` set for its id. It answers pings.
    writer       Takes frames from the write queue, joins them and writes them (`writer.py`).
    keepalive    Ends the connection if it stays silent (`pings.py`).
    challenges   Fetches a new token when the broker asks for one.

Everything else is a plain call that queues a frame or registers a callback. Even `write_at_once`
never waits, and leaves to the writer what the socket does not take. So no caller can be cancelled
in the middle of a write, and the reader never waits for the application.
"""

import enum
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import trio

from .._model.addresses import Address
from .._model.errors import ConnectError, DagwatchError, ProtocolError, first_error
from .._model.log import log
from .._protocol import schema
from .._protocol.codes import NO_REQUEST_ID
from .._protocol.frame_runs import FrameRun, MessageRun
from .._protocol.frames import (
    DEFAULT_MAX_MESSAGE_BYTES,
    FRAME_PADDING_BYTES,
    Command,
    Frame,
)
from .._protocol.refusals import refusal, rejects_credentials
from .auth.security import Security
from .auth.tokens import Token
from .dial import KeptAliveStream, dial, with_port_advice
from .handshake import (
    ProxyTarget,
    accept_answer,
    auth_response,
    connect_command,
    with_bridge_advice,
)
from .pings import Deadline, Keepalive, Pings
from .requests import Reply, ReplyT, Requests
from .timers import Timer, Timers
from .wire import Wire, open_wire
from .writer import Source, Writer

RunT = TypeVar("RunT", bound=FrameRun)

# The field that says whom a pushed command is for. One client never uses an id for two things.
_RECIPIENT_FIELD: dict[type[Command], str] = {
    schema.ScalableTopicUpdate: "session_id",
    schema.WatchScalableTopicsUpdate: "watch_id",
    schema.WatchTcAssignmentsUpdate: "watch_id",
    schema.SendReceipt: "producer_id",
    schema.SendError: "producer_id",
    schema.CloseProducer: "producer_id",
    schema.Message: "consumer_id",
    schema.ReachedEndOfTopic: "consumer_id",
    schema.CloseConsumer: "consumer_id",
    schema.ActiveConsumerChange: "consumer_id",
    schema.TopicMigrated: "resource_id",
    schema.ScalableTopicAssignmentUpdate: "consumer_id",
}
# The commands that carry a broker's own words, in which it may quote a token.
_WITH_A_REASON = frozenset(
    getattr(schema, body.message_type.name)
    for body in schema.Envelope.DESCRIPTOR.fields
    if body.message_type and "message" in body.message_type.fields_by_name
)


class Purpose(enum.Enum):
    """What a connection carries."""

    GENERAL = enum.auto()  # watches, consumers and lookups
    LOOKUPS = enum.auto()  # nothing else, so a proxy can serve it without a broker
    PUBLISHING = enum.auto()  # producers only, since a broker may stop reading it


# Finds open connections that can show whether the broker of a silent one is up.
FindOtherConnections = Callable[["Connection"], Awaitable[Sequence["Connection"]]]


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectionSettings:
    """The options of `open_client` that one connection needs."""

    security: Security
    connect_timeout: float
    request_timeout: float
    keepalive: float


class Connection:
    """A connection to one address, with its requests and its listeners.

    `on_open` is called after the handshake. If it was, `on_loss` is called once when the connection
    ends, before the open requests fail. `proxy_to` asks a proxy for a bridge (`handshake.py`).
    """

    def __init__(
        self,
        address: Address,
        settings: ConnectionSettings,
        timers: Timers,
        token: Token,
        *,
        proxy_to: ProxyTarget | None,
        purpose: Purpose,
        find_others: FindOtherConnections,
        on_open: Callable[["Connection"], None],
        on_loss: Callable[[DagwatchError], None],
    ) -> None:
        self.address, self.proxy_to, self._purpose = address, proxy_to, purpose
        self.max_message_bytes = DEFAULT_MAX_MESSAGE_BYTES
        self.was_opened = False
        self.entries_received = 0
        self.pings = Pings(lambda: self.send(schema.Ping()), timers)
        self._settings, self._timers = settings, timers
        self._find_others = find_others
        self._ping_after_traffic = 0  # the number of the first ping after the last send or push
        self._on_open, self._on_loss = on_open, on_loss
        self._tokens = deque([token], maxlen=2)  # a late refusal may still quote the older
        self._challenged = trio.Event()
        self._stream: KeptAliveStream | None = None
        self._wire: Wire | None = None  # once it is open
        self._loss: DagwatchError | None = None
        self._scope = trio.CancelScope()
        self._requests = Requests(address, self.set_deadline, settings.request_timeout)
        self._listeners: dict[int, Callable[[Frame], None]] = {}
        self._run_listeners: dict[int, tuple[type, Callable[[Any], None]]] = {}
        self._writer = Writer(self._note_traffic)

    @property
    def has_open_requests(self) -> bool:
        return len(self._requests) > 0

    @property
    def is_catching_up(self) -> bool:
        """Whether bytes are moving while a pong is still to come, so replies are merely queued."""
        return self._stream is not None and self._stream.alive_at > self.pings.unanswered_since

    @property
    def is_inside_a_frame(self) -> bool:
        """Whether only part of a frame has arrived, so that all else from the broker waits."""
        try:
            if self._wire is not None:
                self._wire.codec.finish()
        except ProtocolError:
            return True
        return False

    def has_outlasted(self, silent: "Connection") -> bool:
        """Whether this connection was already open when the silent one last showed life."""
        assert self._stream is not None
        assert silent._stream is not None
        return self._stream.opened_at <= silent._stream.alive_at

    def set_deadline(
        self, seconds: float, on_expiry: Callable[[], None], *, round_trips: int = 2
    ) -> Timer:
        """Start a timer for a reply. On a busy connection it also lasts that many round trips."""
        return Deadline(
            seconds,
            on_expiry,
            steps=round_trips,
            pings=self.pings,
            is_busy=self._is_busy,
            timers=self._timers,
        )

    def send(self, command: Command) -> None:
        """Queue a command. Once the connection is lost, it is dropped."""
        self.send_from(Frame(command))

    def send_from(self, source: Source, *, wake: bool = True) -> None:
        """Queue a frame, or an iterator of frames.

        The writer takes one frame from each iterator in turn, and only when it is about to write.
        So producers share the connection fairly, and a batch is encoded at the last moment.
        Unless this is to `wake` the writer, `write_at_once` must follow.
        """
        if self._loss is None:
            self._writer.add(source, wake=wake)

    def write_at_once(self) -> None:
        """Write what is queued without a switch of tasks, if it is little and the writer idle."""
        if self._wire is not None:
            self._writer.write_at_once(self._wire)

    def request(
        self,
        command: Any,
        about: str,
        expected: type[ReplyT],
        on_outcome: Callable[[ReplyT | DagwatchError], None],
    ) -> None:
        """Give a command a request id and send it. `on_outcome` gets the reply or an error, once.

        If the connection is lost already, that happens within this call. `about` names the request
        in errors.
        """
        if self._loss is not None:
            on_outcome(self._loss)
            return
        command.request_id = self._requests.open(about, expected, on_outcome)
        self.send(command)

    async def call(self, command: Command, about: str, expected: type[ReplyT]) -> ReplyT:
        """Send a request from a task. Return its reply, or raise its error."""
        put, outcomes = trio.open_memory_channel[ReplyT | DagwatchError](1)
        self.request(command, about, expected, put.send_nowait)
        outcome = await outcomes.receive()
        await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
        if isinstance(outcome, DagwatchError):
            raise outcome
        return outcome

    def listen(self, recipient_id: int, on_frame: Callable[[Frame], None]) -> None:
        """Pass on the commands that the broker pushes for a watch, producer or consumer id."""
        self._listeners[recipient_id] = on_frame

    def listen_for_runs(
        self, recipient_id: int, kind: type[RunT], on_run: Callable[[RunT], None]
    ) -> None:
        """Pass on runs of that kind whole. Any other goes to `listen`'s callback frame by frame."""
        self._run_listeners[recipient_id] = kind, on_run

    def stop_listening(self, recipient_id: int) -> None:
        self._listeners.pop(recipient_id, None)
        self._run_listeners.pop(recipient_id, None)

    def abort(self, cause: DagwatchError) -> DagwatchError:
        """End the connection and report the loss at once. Returns the first cause."""
        if self._loss is None:
            if (words := self._hide_tokens(str(cause))) != str(cause):
                cause.args = (words,)
            self._loss = cause
            self._scope.cancel()
            self._wire = None  # it may hold most of a large frame
            self._listeners.clear()
            self._run_listeners.clear()
            self._writer.clear()
            if self.was_opened:
                self._on_loss(cause)
                self._requests.fail_all(cause)
        return self._loss

    async def run(self, timeout_seconds: float) -> DagwatchError:
        """Dial and shake hands within the timeout, serve, and return why it ended."""
        self._scope.deadline = trio.current_time() + timeout_seconds
        try:
            with self._scope:
                await self._serve()
        except* ProtocolError as errors:
            fault = f"bad data from {self.address}: {first_error(errors)}"
            self.abort(ProtocolError(self._with_advice(fault)))
        except* ConnectError as errors:
            error = first_error(errors)
            error.args = (self._with_advice(str(error)),)
            self.abort(error)
        except* DagwatchError as errors:
            self.abort(first_error(errors))
        # Only the deadline ends it without a cause.
        silence = f"{self.address} stayed silent for {timeout_seconds:.3g} s"
        if self.proxy_to is not None and self._stream is not None:
            return self.abort(ConnectError(with_bridge_advice(silence, self.proxy_to)))
        return self.abort(ConnectError(f"{silence}; check that it is a broker"))

    def _with_advice(self, fault: str) -> str:
        """Add a remedy to a failure that came between the dial and the end of the handshake."""
        if self.was_opened or self._stream is None:
            return fault
        if self.proxy_to is not None:  # an earlier connection has shown that the port is right
            return with_bridge_advice(fault, self.proxy_to)
        return with_port_advice(fault, self.address, self._stream.first_bytes)

    async def _serve(self) -> None:
        security = self._settings.security
        dialled = await dial(self.address, security.context_for(self.address))
        stream = self._stream = KeptAliveStream(dialled, self.address)
        keepalive = Keepalive(stream, self._settings.keepalive, self.pings.send, self._ping_others)
        async with stream, open_wire(stream, self.address) as wire, trio.open_nursery() as nursery:
            nursery.start_soon(self._writer.run, wire)
            nursery.start_soon(self._answer_challenges)
            by_certificate = security.may_have_certificate
            self.send(
                connect_command(self.proxy_to, self._tokens[-1], by_certificate=by_certificate)
            )
            while True:
                for frame in await wire.receive(with_runs=True):
                    if self._loss is not None:
                        break
                    if not isinstance(frame, Frame):
                        self._dispatch_run(frame, wire, keepalive)
                        continue
                    if type(frame.command) in _WITH_A_REASON:
                        self._check_reason(frame.command)
                    if self.was_opened:
                        self._dispatch(frame, keepalive)
                    else:
                        self._open(frame.command, wire)
                        # A broker closes the connection on a ping that precedes its CONNECTED.
                        nursery.start_soon(keepalive.run)

    def _check_reason(self, command: Any) -> None:
        """Take tokens out of a broker's words, and raise if it has rejected the credentials."""
        if command.message:
            command.message = self._hide_tokens(command.message)
        if (
            isinstance(command, schema.Error)
            and rejects_credentials(command)
            and (command.request_id == NO_REQUEST_ID or not self.was_opened)
        ):
            refused = refusal(command.error, command.message, by=self.address, of="the connection")
            raise self._settings.security.explain_rejection(str(refused), self._tokens[-1])

    def _hide_tokens(self, text: str) -> str:
        for token in self._tokens:
            text = token.hide_in(text)
        return text

    @trio.lowlevel.enable_ki_protection
    async def _answer_challenges(self) -> None:
        """Renew the token on request. It is a task so that traffic goes on during a fetch."""
        while True:
            await self._challenged.wait()
            self._challenged = trio.Event()
            self._settings.security.tokens.discard(self._tokens[-1])
            token = await self._settings.security.tokens.fetch(self._settings.connect_timeout)
            self._tokens.append(token)
            self.send(auth_response(token))
            log.debug("renewed the credentials at %s", self.address)

    def _open(self, answer: Command, wire: Wire) -> None:
        self.max_message_bytes = accept_answer(
            answer, self.address, self.proxy_to, needs_broker=self._purpose is not Purpose.LOOKUPS
        )
        announced = self.max_message_bytes + FRAME_PADDING_BYTES
        wire.codec.max_frame_bytes = max(wire.codec.max_frame_bytes, announced)
        self._scope.deadline = math.inf
        self.was_opened, self._wire = True, wire
        self._on_open(self)

    def _dispatch(self, frame: Frame, keepalive: Keepalive) -> None:
        command = frame.command
        if field := _RECIPIENT_FIELD.get(type(command)):
            self._note_traffic()
            self.entries_received += type(command) is schema.Message
            if on_frame := self._listeners.get(getattr(command, field)):
                on_frame(frame)
        elif isinstance(command, Reply):
            self._requests.answer(command)
        elif isinstance(command, schema.Ping):
            keepalive.note_broker_ping()
            self.send(schema.Pong())
        elif isinstance(command, schema.Pong):
            self.pings.note_pong()
        elif isinstance(command, schema.AuthChallenge):
            self._challenged.set()

    def _dispatch_run(self, run: FrameRun, wire: Wire, keepalive: Keepalive) -> None:
        if not self.was_opened:
            self._open(next(run.frames()).command, wire)  # which raises
        kind, on_run = self._run_listeners.get(run.recipient_id, (None, None))
        if on_run is not None and kind is type(run):
            self._note_traffic()
            self.entries_received += len(run.entries) if isinstance(run, MessageRun) else 0
            on_run(run)
        else:
            for frame in run.frames():
                self._dispatch(frame, keepalive)

    def _note_traffic(self) -> None:
        self._ping_after_traffic = self.pings.sent + 1

    def _may_be_unread(self) -> bool:
        """Whether it has carried sends, and no pong has shown since that the broker is reading."""
        has_sent = self.pings.answered < self._ping_after_traffic
        return has_sent and self._purpose is Purpose.PUBLISHING

    def _is_busy(self) -> bool:
        """Whether other traffic could explain why a pong has not come."""
        return self._loss is None and (self.is_catching_up or self._may_be_unread())

    async def _ping_others(self) -> list[KeptAliveStream]:
        """If the broker may only be throttling, ping other connections; return their streams."""
        others = await self._find_others(self) if self._may_be_unread() else ()
        for other in others:
            other.pings.send()
        return [other._stream for other in others if other._stream]
