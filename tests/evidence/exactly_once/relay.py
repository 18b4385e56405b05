"""The network between one worker and the brokers, where a fault can wait for its moment.

A relay has a port for each broker, and puts those ports in place of the brokers' own in every
command that a broker sends. So all connections of a worker cross it, whichever client that is.
Unlike the tests' tap it forwards the bytes that came, since Java sends commands that we lack.
"""

import enum
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from dagwatch._protocol import schema
from dagwatch._protocol.codes import TxnAction

_GONE = (OSError, EOFError, trio.BrokenResourceError, trio.ClosedResourceError)
# The numbers of Pulsar's commands.
_SEND, _SEND_RECEIPT, _ACK, _ACK_RESPONSE, _END_TXN, _END_TXN_RESPONSE = 6, 7, 10, 38, 56, 57
_TC_CLIENT_CONNECT = 62
_TC_CLIENT_CONNECT_RESPONSE_HEAD = b"\x08\x3f\xfa\x03"  # the type 63, and the tag of field 63


class Moment(enum.Enum):
    """A frame of a transaction that has left one side and not reached the other."""

    SEND = "a send"
    RECEIPT = "a receipt"
    ACK = "an ack"
    ACK_RESPONSE = "an ack's response"
    COMMIT = "the commit"
    COMMIT_RESPONSE = "the commit's response"


class Relay:
    """It holds each frame that is a `Moment` until `await on_moment(moment, line)` has returned."""

    def __init__(self, on_moment):
        self.url, self.on_moment = None, on_moment
        self.lines, self.partial_acks = set(), 0
        self._own_ports = {}  # by the broker's port

    def cut(self):
        for line in self.lines:
            line.cut()

    def with_own_ports(self, command):
        for theirs, ours in self._own_ports.items():
            command = command.replace(b"127.0.0.1:%d" % theirs, b"127.0.0.1:%d" % ours)
        return command

    async def listen(self, nursery, broker_ports):
        for port in broker_ports:
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            self._own_ports[port] = listeners[0].socket.getsockname()[1]
            assert len(str(port)) == len(str(self._own_ports[port])), "a frame must keep its size"
            await nursery.start(trio.serve_listeners, partial(self._serve, port), listeners)
        self.url = "pulsar://" + ",".join(f"127.0.0.1:{n}" for n in self._own_ports.values())

    async def _serve(self, port, worker):
        with suppress(*_GONE):
            async with worker, await trio.open_tcp_stream("127.0.0.1", port) as broker:
                self.lines.add(line := Line(self, worker, broker))
                try:
                    await line.run()
                finally:
                    self.lines.remove(line)


class Line:
    """One connection. A cut loses whatever is on its way, in both directions."""

    def __init__(self, relay, worker, broker):
        self._relay, self._worker, self._broker = relay, worker, broker
        self._locks = {worker: trio.StrictFIFOLock(), broker: trio.StrictFIFOLock()}
        self._awaited = {}  # the moment that a response will be, by its request's id
        self._scope = trio.CancelScope()

    def cut(self):
        self._scope.cancel()

    async def run(self):
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._forward, self._worker, self._broker)
                nursery.start_soon(self._forward, self._broker, self._worker)

    async def _forward(self, source, sink):
        with suppress(*_GONE):
            unread = bytearray()
            async for data in source:
                unread += data
                while len(unread) >= (size := 4 + int.from_bytes(unread[:4])):
                    end = 8 + int.from_bytes(unread[4:8])
                    command, entry = bytes(unread[8:end]), unread[end:size]
                    del unread[:size]
                    await self._pass_on(command, entry, sink)
        self.cut()

    async def _pass_on(self, command, entry, sink):
        fields = {
            each.field_number: each.data for each in UnknownFieldSet(Empty.FromString(command))
        }
        kind = fields[1]
        if kind == _TC_CLIENT_CONNECT:
            await self._write(self._worker, _welcome(fields[kind]))
            return
        if moment := self._moment_of(kind, fields.get(kind)):
            await self._relay.on_moment(moment, self)
        if sink is self._worker:
            command = self._relay.with_own_ports(command)
        await self._write(sink, command, entry)

    async def _write(self, sink, command, entry=b""):
        sizes = (4 + len(command) + len(entry)).to_bytes(4) + len(command).to_bytes(4)
        async with self._locks[sink]:
            await sink.send_all(sizes + command + entry)

    def _moment_of(self, kind, body):
        if kind == _SEND:
            return Moment.SEND
        if kind == _SEND_RECEIPT:
            return Moment.RECEIPT
        if kind == _ACK and (ack := schema.Ack.FromString(body)).HasField("txnid_most_bits"):
            self._relay.partial_acks += any(each.ack_set for each in ack.message_id)
            self._awaited[ack.request_id] = Moment.ACK_RESPONSE
            return Moment.ACK
        if (
            kind == _END_TXN
            and (end := schema.EndTxn.FromString(body)).txn_action == TxnAction.COMMIT
        ):
            self._awaited[end.request_id] = Moment.COMMIT_RESPONSE
            return Moment.COMMIT
        if kind in (_ACK_RESPONSE, _END_TXN_RESPONSE):
            response = schema.AckResponse if kind == _ACK_RESPONSE else schema.EndTxnResponse
            return self._awaited.pop(response.FromString(body).request_id, None)
        return None


def _welcome(request):
    """A successful response to TC_CLIENT_CONNECT, which only Java sends.

    Java sends it to a broker of its service URL, and never starts if that one does not lead the
    coordinator. The request has no other effect, and any broker serves the transactions.
    """
    request_id = next(iter(UnknownFieldSet(Empty.FromString(request)))).data
    body = schema.Success(request_id=request_id).SerializeToString()
    return _TC_CLIENT_CONNECT_RESPONSE_HEAD + bytes([len(body)]) + body


@asynccontextmanager
async def open_relay(broker_ports, on_moment):
    relay = Relay(on_moment)
    async with trio.open_nursery() as nursery:
        await relay.listen(nursery, broker_ports)
        yield relay
        nursery.cancel_scope.cancel()
