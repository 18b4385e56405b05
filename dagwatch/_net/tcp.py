"""A TCP stream that spares a small write and a waiting read the steps that they do not need.

trio's own stream yields to the scheduler after each write, and tries each read before it waits. For
a connection that carries one awaited send at a time, those steps are a seventh of all its work.
"""

import _socket

import trio

# After a larger write it yields like any stream, so that a busy writer holds nobody up.
_SMALL_WRITE_BYTES = 16 * 1024
# A read allocates all that it asks for, so it asks for more only after it has got much.
_LEAST_READ_BYTES, _READ_GROWTH = 64 * 1024, 4


class TcpStream(trio.abc.Stream):
    """A stream on the socket that it has taken over from trio's, with the same errors."""

    def __init__(self, stream: trio.SocketStream) -> None:
        # The C type, since gevent leaves that alone.
        self._socket = _socket.socket(fileno=stream.socket.detach())
        self._socket.setblocking(False)
        self._read_bytes = _LEAST_READ_BYTES

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        if len(rest) > _SMALL_WRITE_BYTES:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await self.wait_send_all_might_not_block()
            except OSError as error:
                self._require_open()
                raise trio.BrokenResourceError from error

    def send_nowait(self, data: bytes) -> bytes:
        """Returns what the socket has not taken. An error is left for `send_all` to meet."""
        try:
            return data[self._socket.send(data) :]
        except OSError:
            return data

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._require_open())

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = min(self._read_bytes, max_bytes or _LEAST_READ_BYTES)
        while True:
            await trio.lowlevel.wait_readable(self._require_open())
            try:
                data = self._socket.recv(size)
            except BlockingIOError:
                continue
            except OSError as error:
                self._require_open()
                raise trio.BrokenResourceError from error
            self._read_bytes = max(_READ_GROWTH * len(data), _LEAST_READ_BYTES)
            return data

    async def aclose(self) -> None:
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()
        await trio.lowlevel.checkpoint()

    def _require_open(self) -> int:
        if (descriptor := self._socket.fileno()) == -1:
            raise trio.ClosedResourceError
        return descriptor
