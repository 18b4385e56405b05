"""A bare connection, for asking a broker what no correct client would."""

from contextlib import asynccontextmanager

import trio

from dagwatch import ConnectError
from dagwatch._link.handshake import greeting
from dagwatch._link.streams import KeptAliveStream, dial
from dagwatch._link.wire import open_wire
from dagwatch._model.addresses import parse_service_url
from dagwatch._protocol import schema
from dagwatch._protocol.frames import Frame
from tests.support.waiting import PATIENCE


class Raw:
    def __init__(self, wire):
        self._wire, self._unread = wire, []

    async def send(self, command, entry=b""):
        await self._wire.send(self._wire.codec.encode(Frame(command, entry)))

    async def receive(self):
        with trio.fail_after(PATIENCE):
            while not self._unread:
                frames = await self._wire.receive()
                self._unread += [
                    f.command for f in frames if not isinstance(f.command, schema.Ping)
                ]
        return self._unread.pop(0)

    async def ask(self, command, entry=b""):
        await self.send(command, entry)
        return await self.receive()

    async def attach(self, command):
        """A PRODUCER or SUBSCRIBE, after the lookup that makes the broker own the segment."""
        await self.ask(schema.Lookup(topic=command.topic, request_id=99))
        return await self.ask(command)


@asynccontextmanager
async def open_raw(url):
    (address,) = parse_service_url(url)
    stream = KeptAliveStream(await dial(address), address, PATIENCE, lambda: False)
    try:
        async with stream, open_wire(stream, address) as wire:
            raw = Raw(wire)
            assert isinstance(await raw.ask(greeting(None)), schema.Connected)
            yield raw
    except* ConnectError:
        raise ConnectionResetError from None
