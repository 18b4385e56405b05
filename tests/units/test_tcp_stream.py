"""The client's own TCP stream, and the writer that puts frames on it from two tasks."""

import itertools
import os
import socket
from types import SimpleNamespace

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from dagwatch._net.tcp import TcpStream
from dagwatch._net.writer import Writer
from dagwatch._protocol import schema
from dagwatch._protocol.frames import Frame
from dagwatch._protocol.pulsar_codec import PulsarCodec
from tests.support.waiting import PATIENCE

MORE_THAN_FITS = bytes(range(256)) * 1000


@pytest.fixture
async def streams():
    ours, theirs = trio.socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    async with TcpStream(trio.SocketStream(ours)) as stream, trio.SocketStream(theirs) as peer:
        yield stream, peer


async def read(stream, count):
    data = b""
    while len(data) < count:
        data += await stream.receive_some()
    return data


async def test_bytes_pass_in_both_directions_until_the_end(streams, nursery):
    stream, peer = streams
    for sender, receiver in (streams, streams[::-1]):
        nursery.start_soon(sender.send_all, MORE_THAN_FITS)
        assert await read(receiver, len(MORE_THAN_FITS)) == MORE_THAN_FITS
    await peer.send_all(b"abc")
    await peer.aclose()
    assert [await stream.receive_some(2) for _ in range(3)] == [b"ab", b"c", b""]


async def test_a_read_and_a_large_write_let_other_tasks_run(streams):
    stream, peer = streams
    stream._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 100_000)
    await peer.send_all(b"there already")
    with assert_checkpoints():
        await stream.receive_some()
    with assert_checkpoints():
        await stream.send_all(bytes(20_000))


async def test_a_peer_that_has_gone_breaks_the_stream_with_the_systems_error(streams):
    stream, peer = streams
    await stream.send_all(b"left unread, which makes the close a reset")
    await peer.aclose()
    with pytest.raises(trio.BrokenResourceError) as reading:
        await stream.receive_some()
    assert stream.send_nowait(b"late") == b"late"
    with pytest.raises(trio.BrokenResourceError) as writing:
        await stream.send_all(b"late")
    assert isinstance(reading.value.__cause__, ConnectionError)
    assert isinstance(writing.value.__cause__, ConnectionError)


async def test_a_close_ends_the_calls_that_wait_and_all_later_ones(streams):
    async def refused(call, *arguments):
        with pytest.raises(trio.ClosedResourceError):
            await call(*arguments)

    stream, _ = streams
    async with trio.open_nursery() as nursery:
        nursery.start_soon(refused, stream.receive_some)
        nursery.start_soon(refused, stream.send_all, MORE_THAN_FITS)
        await wait_all_tasks_blocked()
        await stream.aclose()
    await refused(stream.receive_some)
    await refused(stream.send_all, b"late")
    await refused(stream.wait_send_all_might_not_block)


async def test_a_cancelled_call_moves_no_byte_and_a_cancelled_close_closes(streams):
    stream, peer = streams
    await peer.send_all(b"kept")
    with trio.CancelScope() as scope:
        scope.cancel()
        for call in (lambda: stream.send_all(b"small"), stream.receive_some):
            with pytest.raises(trio.Cancelled):
                await call()
    assert await stream.receive_some() == b"kept"
    await trio.aclose_forcefully(stream)
    assert await peer.receive_some() == b""


def frame(number, size):
    return Frame(schema.Send(producer_id=1, sequence_id=number), bytes([number]) * size)


@pytest.mark.parametrize("is_full", [False, True], ids=["taken in part", "refused"])
@pytest.mark.parametrize(
    "sizes", [[20_000], [200_000], [20_000] * 4, [20_000, 200_000, 10]], ids=str
)
async def test_what_a_write_at_once_leaves_goes_before_all_later_frames(
    streams, nursery, is_full, sizes
):
    (stream, peer), writer, codec = streams, Writer(lambda: None), PulsarCodec()
    wire = SimpleNamespace(codec=codec, send=stream.send_all, send_nowait=stream.send_nowait)
    nursery.start_soon(writer.run, wire)
    await wait_all_tasks_blocked()
    expected = MORE_THAN_FITS[: -len(stream.send_nowait(MORE_THAN_FITS))] if is_full else b""
    numbers, received = itertools.count(), b""
    # The second turn finds the writer woken, and the third finds it waiting for the socket.
    for turn in range(3):
        for size in sizes:
            writer.add(each := frame(next(numbers), size), wake=False)
            expected += codec.encode(each)
        writer.write_at_once(wire)
        if turn == 1:
            await wait_all_tasks_blocked()
        elif turn == 0:  # this makes room, into which a later frame could be written too soon
            received += os.read(peer.socket.fileno(), len(expected))
    with trio.fail_after(PATIENCE):
        assert received + await read(peer, len(expected) - len(received)) == expected


async def test_a_small_frame_is_written_before_its_caller_yields(streams, nursery):
    (stream, peer), writer, codec = streams, Writer(lambda: None), PulsarCodec()
    wire = SimpleNamespace(codec=codec, send=None, send_nowait=stream.send_nowait)
    nursery.start_soon(writer.run, wire)
    await wait_all_tasks_blocked()
    writer.add(frame(1, 10), wake=False)
    writer.write_at_once(wire)
    assert await peer.receive_some() == codec.encode(frame(1, 10))
