"""A bare connection, for asking a broker what no correct client would."""

from contextlib import asynccontextmanager

import trio

from dagwatch import ConnectError
from dagwatch._model.addresses import parse_service_url
from dagwatch._net.dial import KeptAliveStream, dial
from dagwatch._net.handshake import connect_command
from dagwatch._net.wire import open_wire
from dagwatch._protocol import schema
from dagwatch._protocol.frames import Frame
from tests.support.waiting import PATIENCE


class Raw:
    def __init__(self, wire, answer_pings):
        self._wire, self._answer_pings, self._unread = wire, answer_pings, []
        self._sending = trio.Lock()  # a task that receives may be answering a ping just then

    async def send(self, command, entry=b""):
        async with self._sending:
            await self._wire.send(self._wire.codec.encode(Frame(command, entry)))

    async def receive(self):
        return (await self.receive_frame()).command

    async def receive_frame(self):
        with trio.fail_after(PATIENCE):
            while not self._unread:
                for frame in list(await self._wire.receive()):
                    if not isinstance(frame.command, schema.Ping):
                        self._unread.append(frame)
                    elif self._answer_pings:
                        await self.send(schema.Pong())
        return self._unread.pop(0)

    async def ask(self, command, entry=b""):
        await self.send(command, entry)
        return await self.receive()

    async def attach(self, command):
        """A PRODUCER or SUBSCRIBE, after the lookup that makes the broker own the segment."""
        await self.ask(schema.Lookup(topic=command.topic, request_id=99))
        return await self.ask(command)


@asynccontextmanager
async def open_raw(url, *, answer_pings=False, entry_metadata=False, token=None):
    (address,) = parse_service_url(url)
    stream = KeptAliveStream(await dial(address), address)
    try:
        async with stream, open_wire(stream, address) as wire:
            raw = Raw(wire, answer_pings)
            connect = connect_command(None)
            connect.feature_flags.supports_broker_entry_metadata = entry_metadata
            if token:
                connect.auth_method_name, connect.auth_data = "token", token.encode()
            assert isinstance(await raw.ask(connect), schema.Connected)
            yield raw
    except* ConnectError:
        raise ConnectionResetError from None
