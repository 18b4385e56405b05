"""A connection in memory. trio's own takes twice the scheduler's steps, which is most of a run."""

import trio


class Pipe(trio.abc.Stream):
    """The broker's end, whose `other` is the client's. Their buffers have no limit."""

    def __init__(self, other: "Pipe | None" = None) -> None:
        self.other: Pipe = other or Pipe(self)
        # The broker's end need not: its writer waits for output between any two rounds.
        self._yields_to_send = other is not None
        self._unread = bytearray()
        self._is_closed = False
        self._reader = trio.lowlevel.ParkingLot()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._yields_to_send:
            await trio.lowlevel.checkpoint()
        if self._is_closed:
            raise trio.ClosedResourceError
        if self.other._is_closed:
            raise trio.BrokenResourceError("the other end has closed")
        self.other._unread += data
        self.other._reader.unpark()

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
        return data

    async def aclose(self) -> None:
        self._is_closed = True
        self._reader.unpark()
        self.other._reader.unpark()
        await trio.lowlevel.checkpoint()

    def _is_readable(self) -> bool:
        return bool(self._unread) or self._is_closed or self.other._is_closed
