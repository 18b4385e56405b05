"""The faults that act on single commands: `latency`, `delay`, `drop` and `refuse_next`.

A test sets them here. Each connection consults them as it reads and writes, so they apply to all
clients and brokers alike.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from dagwatch._protocol import schema
from dagwatch._protocol.codes import NO_REQUEST_ID, LookupResult, ServerError
from dagwatch._protocol.frames import Command

PushOrReceipt: TypeAlias = Literal[
    "layouts",
    "assignments",
    "send_receipts",
    "ack_receipts",
    "schemas",
    "new_txn_receipts",
    "end_txn_receipts",
]
RequestKind: TypeAlias = Literal[
    "connect",
    "lookup",
    "watch",
    "producer",
    "send",
    "subscribe",
    "join",
    "ack",
    "get_schema",
    "get_or_create_schema",
    "new_txn",
    "end_txn",
]

PUSHES_AND_RECEIPTS: dict[type[Command], PushOrReceipt] = {
    schema.ScalableTopicUpdate: "layouts",
    schema.ScalableTopicAssignmentUpdate: "assignments",
    schema.SendReceipt: "send_receipts",
    schema.AckResponse: "ack_receipts",
    schema.GetSchemaResponse: "schemas",
    schema.NewTxnResponse: "new_txn_receipts",
    schema.EndTxnResponse: "end_txn_receipts",
}
_REQUESTS: dict[type[Command], RequestKind] = {
    schema.Connect: "connect",
    schema.Lookup: "lookup",
    schema.ScalableTopicLookup: "watch",
    schema.Producer: "producer",
    schema.Send: "send",
    schema.Subscribe: "subscribe",
    schema.ScalableTopicSubscribe: "join",
    schema.Ack: "ack",
    schema.GetSchema: "get_schema",
    schema.GetOrCreateSchema: "get_or_create_schema",
    schema.NewTxn: "new_txn",
    schema.EndTxn: "end_txn",
}


class CommandFaults:
    """Which pushes and receipts are delayed or dropped now, and which requests will be refused."""

    def __init__(self) -> None:
        # These are counts and lists, not flags, because the blocks that set them can overlap.
        self.latencies: list[float] = []
        self._dropping: Counter[PushOrReceipt] = Counter()
        self._delaying: Counter[PushOrReceipt] = Counter()
        self._delayed: dict[PushOrReceipt, list[Callable[[], None]]] = {}
        self._refusals: dict[RequestKind, deque[ServerError]] = {}

    @contextmanager
    def dropping(self, kind: PushOrReceipt) -> Iterator[None]:
        self._dropping[kind] += 1
        try:
            yield
        finally:
            self._dropping[kind] -= 1

    @contextmanager
    def delaying(self, kind: PushOrReceipt) -> Iterator[None]:
        self._delaying[kind] += 1
        try:
            yield
        finally:
            self._delaying[kind] -= 1
            if not self._delaying[kind]:
                for send in self._delayed.pop(kind, ()):
                    send()

    def pass_on(self, kind: PushOrReceipt, send: Callable[[], None]) -> None:
        """Call `send` now, later or never, as the faults in force for this kind demand."""
        if self._dropping[kind]:
            return
        if self._delaying[kind]:
            self._delayed.setdefault(kind, []).append(send)
        else:
            send()

    def refuse_next(self, request: RequestKind, error: ServerError) -> None:
        self._refusals.setdefault(request, deque()).append(error)

    def forget_refusals(self) -> None:
        self._refusals.clear()

    def take_refusal(self, command: Command) -> ServerError | None:
        """Use up the next refusal that waits for this kind of command, if there is one.

        An ack that asks for no receipt cannot be refused, and leaves the refusal waiting.
        """
        request = _REQUESTS.get(type(command))
        waiting = self._refusals.get(request) if request else None
        if not waiting or (request == "ack" and not command.HasField("request_id")):
            return None
        return waiting.popleft()


def refusal_of(command: Any, error: ServerError) -> Command:
    """The reply by which Pulsar refuses this kind of command."""
    why: dict[str, Any] = {"error": error, "message": "Refused by the test"}
    match command:
        case schema.Connect():
            return schema.Error(request_id=NO_REQUEST_ID, **why)
        case schema.Lookup():
            failed = LookupResult.FAILED
            return schema.LookupResponse(request_id=command.request_id, response=failed, **why)
        case schema.ScalableTopicLookup():
            return schema.ScalableTopicUpdate(session_id=command.session_id, **why)
        case schema.Send():
            highest = max(command.sequence_id, command.highest_sequence_id)
            return schema.SendError(producer_id=command.producer_id, sequence_id=highest, **why)
        case schema.ScalableTopicSubscribe():
            return schema.ScalableTopicSubscribeResponse(request_id=command.request_id, **why)
        case schema.GetSchema():
            return schema.GetSchemaResponse(request_id=command.request_id, **why)
        case schema.GetOrCreateSchema():
            return schema.GetOrCreateSchemaResponse(request_id=command.request_id, **why)
        case schema.NewTxn():
            return schema.NewTxnResponse(request_id=command.request_id, **why)
        case schema.EndTxn():
            return schema.EndTxnResponse(request_id=command.request_id, **why)
        case schema.Ack():
            return schema.AckResponse(
                consumer_id=command.consumer_id, request_id=command.request_id, **why
            )
    return schema.Error(request_id=command.request_id, **why)
