"""Where servers listen: on loopback, or in memory.

Each network's `listen` starts to serve one scheme for one server, and returns the `host:port`.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import trio

from dagwatch._protocol import in_memory

from .deployment import Deployment
from .server import Server

# Each simulator in a process gets a host name of its own. A seeded run replaces this counter.
host_names: Iterator[str] = map("sim{}".format, itertools.count(1))
_BUFFER_BYTES = 128 * 1024


class LoopbackNetwork:
    """Real TCP ports on 127.0.0.1, which any client can reach. A `first_port` of 0 picks any."""

    def __init__(self, nursery: trio.Nursery, cleanup: ExitStack, first_port: int) -> None:
        self._nursery, self._cleanup = nursery, cleanup
        self._ports = itertools.count(first_port) if first_port else itertools.repeat(0)

    async def listen(self, server: Server, scheme: str) -> str:
        port = next(self._ports)
        try:
            (listener,) = await trio.open_tcp_listeners(port, host="127.0.0.1")
        except OSError as error:
            advice = "choose another port, or 0 for free ones"
            raise OSError(f"cannot listen on port {port}: {error.strerror}; {advice}") from None
        self._cleanup.callback(listener.socket.close)
        self._nursery.start_soon(trio.serve_listeners, partial(server.serve, scheme), [listener])
        return f"127.0.0.1:{listener.socket.getsockname()[1]}"


class MemoryNetwork:
    """Addresses that only dagwatch clients in the same `trio.run` can reach, with no sockets.

    Since no kernel is involved, a mock clock can tell when all tasks are idle and jump ahead.
    """

    def __init__(self, nursery: trio.Nursery, cleanup: ExitStack, deployment: Deployment) -> None:
        self._nursery, self._cleanup, self._deployment = nursery, cleanup, deployment
        self._host = next(host_names) + in_memory.HOST_SUFFIX
        self._ports = itertools.count(6650)

    async def listen(self, server: Server, scheme: str) -> str:
        def connect() -> trio.abc.Stream:
            if not server.is_up:
                raise ConnectionRefusedError("Connection refused")
            ours = Pipe(lambda: self._deployment.is_slowed)
            self._nursery.start_soon(server.serve, scheme, ours)
            return ours.other

        address = self._host, next(self._ports)
        in_memory.listeners[address] = connect
        self._cleanup.callback(in_memory.listeners.pop, address)
        return f"{self._host}:{address[1]}"


def unreachable_host(broker: int) -> str:
    """A name that nothing listens on, and that dagwatch does not even try to resolve."""
    return f"broker-{broker}.internal{in_memory.HOST_SUFFIX}"


class Pipe(trio.abc.Stream):
    """One end of a connection in memory. Making the broker's end makes the client's, as `other`.

    trio's own memory streams take twice the scheduler's steps, which are most of a run's cost.

    While `is_finite` says so, a send waits for room in a buffer, as on a socket. At other times it
    is taken whole, which saves steps where the other end reads at once anyway.
    """

    def __init__(self, is_finite: Callable[[], bool], other: "Pipe | None" = None) -> None:
        self.other: Pipe = other or Pipe(is_finite, self)
        self._is_finite = is_finite
        # Only the client's end yields to the scheduler at each send. The broker's writer yields
        # anyway, when it waits for more output.
        self._yields_to_send = other is not None
        self._unread = bytearray()
        self._is_closed = False
        self._reader = trio.lowlevel.ParkingLot()
        self._writer = trio.lowlevel.ParkingLot()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._yields_to_send:
            await trio.lowlevel.checkpoint()
        while self._is_finite() and len(data) > (room := self._room()):
            view = memoryview(data)
            self._put(view[:room])
            data = view[room:]
            await self._writer.park()
        self._put(data)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self._is_readable():
            await trio.lowlevel.checkpoint()
        while not self._is_readable():
            await self._reader.park()
        if self._is_closed:
            raise trio.ClosedResourceError
        data = bytes(self._unread[:max_bytes])
        del self._unread[:max_bytes]
        self.other._writer.unpark()
        return data

    async def aclose(self) -> None:
        self._is_closed = True
        for end in (self, self.other):
            end._reader.unpark()
            end._writer.unpark()
        await trio.lowlevel.checkpoint()

    def _room(self) -> int:
        return max(0, _BUFFER_BYTES - len(self.other._unread))

    def _put(self, data: bytes | bytearray | memoryview) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError
        if self.other._is_closed:
            raise trio.BrokenResourceError("the other end has closed")
        self.other._unread += data
        self.other._reader.unpark()

    def _is_readable(self) -> bool:
        return bool(self._unread) or self._is_closed or self.other._is_closed
