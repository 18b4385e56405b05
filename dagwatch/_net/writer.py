"""The queue of what a connection is to send, and the task that joins and writes it."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

import trio

from .._protocol.frames import Frame, join_frames
from .wire import Wire

Source: TypeAlias = Frame | Iterator[Frame]

_JOINED_WRITE_BYTES, _AT_ONCE_BYTES = 1024 * 1024, 32 * 1024


class Writer:
    """Writes frames in the order in which they were queued, and those of iterators in turns.

    `on_traffic` is called for each frame that comes from an iterator.
    """

    def __init__(self, on_traffic: Callable[[], None]) -> None:
        self._on_traffic = on_traffic
        # It needs no limit: a producer queues one iterator, and not its messages.
        self._queue: deque[Source] = deque()
        self._unwritten: deque[bytes] = deque()  # what `write_at_once` has left to the task
        self._error: Exception | None = None  # what it has met there
        self._idle = trio.lowlevel.ParkingLot()

    def add(self, source: Source, *, wake: bool) -> None:
        self._queue.append(source)
        if wake:
            self._idle.unpark()

    def write_at_once(self, wire: Wire) -> None:
        """Write the first few frames from the caller's task, unless the writer's own is at work."""
        if self._idle:
            try:
                self._write_first_frames(wire)
            except Exception as error:  # a bug, which must end the client as it would in the task
                self._error = error
        if self._queue or self._unwritten or self._error:
            self._idle.unpark()

    def clear(self) -> None:
        self._queue.clear()
        self._unwritten.clear()

    @trio.lowlevel.enable_ki_protection
    async def run(self, wire: Wire) -> None:
        while True:
            while not (self._queue or self._unwritten):
                await self._idle.park()
                if self._error is not None:
                    raise self._error
            while self._unwritten:
                await wire.send(self._unwritten.popleft())
            for data in join_frames(wire.codec, self._drain(), _JOINED_WRITE_BYTES):
                await wire.send(data)

    def _write_first_frames(self, wire: Wire) -> None:
        data = b""
        for frame in self._drain():
            encoded = wire.codec.encode(frame)
            if data and len(encoded) > _AT_ONCE_BYTES:
                # Joined to the others, it could be over the limit of a WebSocket message.
                self._unwritten.append(encoded)
                break
            data += encoded
            if len(data) > _AT_ONCE_BYTES:
                break
        if data and (rest := wire.send_nowait(data)):
            self._unwritten.appendleft(rest)

    def _drain(self) -> Iterator[Frame]:
        while self._queue:
            source = self._queue.popleft()
            if isinstance(source, Frame):
                yield source
            elif frame := next(source, None):
                self._queue.append(source)
                self._on_traffic()
                yield frame
