"""Matching a broker's replies to the requests of one connection, by request id."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._model.addresses import Address
from .._model.errors import DagwatchError, ProtocolError, RequestTimeoutError
from .._protocol import schema
from .._protocol.codes import LookupResult, MetadataResult
from .._protocol.frames import Command
from .._protocol.refusals import refusal
from .timers import Timer

ReplyT = TypeVar("ReplyT", bound=Command)

Reply = (
    schema.Success
    | schema.Error
    | schema.ProducerSuccess
    | schema.LookupResponse
    | schema.PartitionedMetadataResponse
    | schema.AckResponse
    | schema.GetLastMessageIdResponse
    | schema.ConsumerStatsResponse
    | schema.GetSchemaResponse
    | schema.GetOrCreateSchemaResponse
    | schema.ScalableTopicSubscribeResponse
    | schema.NewTxnResponse
    | schema.EndTxnResponse
)


class _Request(NamedTuple):
    """A request that awaits its reply."""

    about: str
    expected: type[Command]
    on_outcome: Callable[[Any], None]
    timer: Timer


def timeout_error(address: Address, about: str, seconds: float) -> RequestTimeoutError:
    return RequestTimeoutError(f"{address} did not answer {about} within {seconds:g} s")


class Requests:
    """The open requests of a connection.

    Each gets exactly one outcome: its reply, a refusal, a timeout, or the loss of the connection.
    """

    def __init__(
        self,
        address: Address,
        set_deadline: Callable[[float, Callable[[], None]], Timer],
        timeout: float,
    ) -> None:
        self._address, self._set_deadline, self._timeout = address, set_deadline, timeout
        self._open: dict[int, _Request] = {}
        self._ids = itertools.count(1)

    def __len__(self) -> int:
        return len(self._open)

    def open(
        self,
        about: str,
        expected: type[ReplyT],
        on_outcome: Callable[[ReplyT | DagwatchError], None],
    ) -> int:
        """Register a request and start its deadline. Returns the request id to send it with."""
        request_id = next(self._ids)
        timer = self._set_deadline(self._timeout, partial(self._expire, request_id))
        self._open[request_id] = _Request(about, expected, on_outcome, timer)
        return request_id

    def answer(self, reply: Reply) -> None:
        """Complete the request that a reply is for. A reply after a timeout is ignored."""
        request = self._open.pop(reply.request_id, None)
        if request is None:
            return
        request.timer.cancel()
        if code_and_text := _refusal_in(reply):
            request.on_outcome(refusal(*code_and_text, by=self._address, of=request.about))
        elif isinstance(reply, request.expected):
            request.on_outcome(reply)
        else:
            wrong = f"{self._address} answered {request.about} with {reply.DESCRIPTOR.name}"
            request.on_outcome(ProtocolError(wrong))

    def fail_all(self, cause: DagwatchError) -> None:
        failed, self._open = self._open, {}
        for request in failed.values():
            request.timer.cancel()
            request.on_outcome(cause)

    def _expire(self, request_id: int) -> None:
        request = self._open.pop(request_id)
        request.on_outcome(timeout_error(self._address, request.about, self._timeout))


def _refusal_in(reply: Reply) -> tuple[int, str] | None:
    """The error code and text of a reply that is a refusal, or None if it is a success."""
    match reply:
        case (
            schema.Error()
            | schema.LookupResponse(response=LookupResult.FAILED)
            | schema.PartitionedMetadataResponse(response=MetadataResult.FAILED)
        ):
            return reply.error, reply.message
        case (
            schema.AckResponse()
            | schema.ConsumerStatsResponse()
            | schema.GetSchemaResponse()
            | schema.GetOrCreateSchemaResponse()
            | schema.ScalableTopicSubscribeResponse()
            | schema.NewTxnResponse()
            | schema.EndTxnResponse()
        ) if reply.HasField("error"):
            return reply.error, reply.message
    return None
