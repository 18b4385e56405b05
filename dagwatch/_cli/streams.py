"""Bulk data to and from files and pipes.

A thread does each read and write, so that a slow pipe cannot stop the client's heartbeats. Both go
past Python's buffers: a slow pipe's lines are sent as they come, and what is written is out.
"""

import io
import os
import sys
from collections.abc import Iterable
from functools import partial
from typing import BinaryIO

import click
import trio

from .shutdown import Shutdown

_READ_BYTES = 256 * 1024


async def read_piece(file: BinaryIO, shutdown: Shutdown) -> bytes | None:
    """Return the next piece of input: empty at its end, and None once a signal has come."""
    if shutdown.signal:
        return None
    descriptor = _descriptor(file)
    read = file.read if descriptor is None else partial(os.read, descriptor)
    data = None
    try:
        with trio.CancelScope() as reading:
            shutdown.on_stop = reading.cancel
            data = await trio.to_thread.run_sync(read, _READ_BYTES, abandon_on_cancel=True)
    except OSError as error:
        raise click.ClickException(f"cannot read {file.name}: {error.strerror}") from None
    # A signal to a whole pipeline also ends the program that writes our input, perhaps in the
    # middle of a line. That is not the end of the input, and the fragment must not be sent.
    return None if shutdown.signal and not data else data


async def write_lines(lines: Iterable[str], file: BinaryIO | None = None) -> None:
    """Write each line and a line feed, as `write_bytes` does."""
    await write_bytes("\n".join([*lines, ""]).encode(), file)


async def write_bytes(data: bytes, file: BinaryIO | None = None) -> None:
    """Write to a file, or to standard output. If it is cancelled, any part may get written."""
    target = file or sys.stdout.buffer
    await trio.to_thread.run_sync(_write_all, target, data, abandon_on_cancel=True)


def _write_all(file: BinaryIO, data: bytes) -> None:
    if (descriptor := _descriptor(file)) is None:
        file.write(data)
        return
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _descriptor(file: BinaryIO) -> int | None:
    """Return its file descriptor, or None for a file in memory, as under click's `CliRunner`."""
    try:
        return file.fileno()
    except io.UnsupportedOperation:
        return None
