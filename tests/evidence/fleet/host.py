"""The machine of one process, which can lose its network or die.

A cancelled client still says goodbye: it aborts its transactions and leaves its groups. So a crash
first takes the network away, and no broker hears of what the client does after that.
"""

from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from unittest.mock import patch

import trio

from dagwatch._protocol import in_memory
from dagwatch._protocol.pulsar_codec import PulsarCodec

# A client's tasks inherit it from the task that opened the client.
current_host = ContextVar("current_host")


@contextmanager
def dialling_from_hosts():
    """Have every connection to the open simulators belong to the host that dials it."""

    def dial(connect):
        return current_host.get().dial(connect)

    dials = {address: partial(dial, each) for address, each in in_memory.listeners.items()}
    with patch.dict(in_memory.listeners, dials):
        yield


class Host:
    """`on_command` is called with each command just before it is sent, and may still kill it."""

    def __init__(self, nursery, on_command):
        self.is_dead, self.on_command = False, on_command
        self.sockets, self.last_used = {}, None
        self._nursery, self._isolations = nursery, 0

    def dial(self, connect):
        if self.is_dead or self._isolations:
            raise OSError("Network is unreachable")
        return _Socket(self, connect())

    def kill(self):
        """As by SIGKILL, after which the kernel closes the connections."""
        self.is_dead = True
        self._drop_sockets(is_noticed=True)

    def lose_power(self):
        """Brokers keep its connections until their keepalive fails."""
        self.is_dead = True
        self._drop_sockets(is_noticed=False)

    def reset(self):
        """Cut the connection that has carried the last command, and leave the others."""
        if self.last_used in self.sockets:
            del self.sockets[self.last_used]
            self._nursery.start_soon(self.last_used.pipe.aclose)

    async def isolate(self, seconds):
        self._isolations += 1
        self._drop_sockets(is_noticed=True)
        await trio.sleep(seconds)
        self._isolations -= 1

    def _drop_sockets(self, *, is_noticed):
        sockets, self.sockets = self.sockets, {}
        for socket in sockets if is_noticed else ():
            self._nursery.start_soon(socket.pipe.aclose)


class _Socket(trio.abc.Stream):
    def __init__(self, host, pipe):
        self.pipe, self._host = pipe, host
        self._codec, self._is_http = PulsarCodec(), None
        host.sockets[self] = None

    async def send_all(self, data):
        self._require_network()
        if self._is_http is None:
            self._is_http = bytes(data[:1]).isalpha()  # a frame begins with its size
        for frame in () if self._is_http else list(self._codec.feed(bytes(data))):
            self._host.last_used = self
            self._host.on_command(frame.command)
            self._require_network()
        with self._noticing_a_drop():
            await self.pipe.send_all(data)

    async def receive_some(self, max_bytes=None):
        with self._noticing_a_drop():
            return await self.pipe.receive_some(max_bytes)

    async def wait_send_all_might_not_block(self):
        await self.pipe.wait_send_all_might_not_block()

    async def aclose(self):
        if self in self._host.sockets:
            del self._host.sockets[self]
            await self.pipe.aclose()

    @contextmanager
    def _noticing_a_drop(self):
        self._require_network()
        try:
            yield
        except trio.ClosedResourceError:
            self._require_network()
            raise
        self._require_network()

    def _require_network(self):
        if self not in self._host.sockets:
            raise trio.BrokenResourceError("Connection reset")
