"""A slow link between the clients and the cluster, which all connections share.

Each direction carries one slice of bytes at a time, of about 20 ms at the present rate. A slice
books the link from the moment at which it is next free, so busy connections take turns. What a
client sends faster than that stays in its connection's buffer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

_SECONDS_PER_SLICE = 0.02
_MAX_SLICE_BYTES = 64 * 1024


class Direction:
    """One direction of the link. Where several limits are in force, the lowest holds."""

    def __init__(self) -> None:
        # In bytes a second. A list, since the blocks that cause them can overlap.
        self.limits: list[float] = []
        self._free_at = float("-inf")

    @contextmanager
    def limited_to(self, rate: float) -> Iterator[None]:
        self.limits.append(rate)
        try:
            yield
        finally:
            self.limits.remove(rate)

    @property
    def slice_bytes(self) -> int:
        return max(1, int(min(min(self.limits) * _SECONDS_PER_SLICE, _MAX_SLICE_BYTES)))

    async def carry(self, size: int) -> None:
        """Wait for as long as `size` bytes take to cross, behind those booked already."""
        # It may catch up by one slice, or a real clock's late wake-ups would lower the rate.
        start = max(self._free_at, trio.current_time() - _SECONDS_PER_SLICE)
        self._free_at = start + size / min(self.limits)
        await trio.sleep_until(self._free_at)


class Bandwidth:
    """The link: `up` is from the clients, and `down` is to them."""

    def __init__(self) -> None:
        self.up, self.down = Direction(), Direction()


class LimitedStream(trio.abc.Stream):
    """A server's end of a connection over that link. Without a limit it only passes calls on."""

    def __init__(self, stream: trio.abc.Stream, bandwidth: Bandwidth) -> None:
        self._stream, self._up, self._down = stream, bandwidth.up, bandwidth.down
        self._under_way = bytearray()  # read from the client, and yet to cross

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        while self._down.limits and len(data) > 0:
            view, size = memoryview(data), self._down.slice_bytes
            piece, data = view[:size], view[size:]
            await self._down.carry(len(piece))
            await self._stream.send_all(piece)
            if not data:
                return
        await self._stream.send_all(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        up, under_way = self._up, self._under_way
        if not under_way:
            data = await self._stream.receive_some(up.slice_bytes if up.limits else max_bytes)
            if not data or (not up.limits and len(data) <= (max_bytes or len(data))):
                return data
            under_way += data
        size = min(len(under_way), max_bytes or len(under_way))
        if up.limits:
            size = min(size, up.slice_bytes)
            await up.carry(size)
        else:
            await trio.lowlevel.checkpoint()
        data = bytes(under_way[:size])
        del under_way[:size]
        return data

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()
