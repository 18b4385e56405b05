"""The file of an export that is under way.

It is written as FILE.partial, and takes the name FILE only once it is whole. So an export that
fails harms no earlier one, and a file of that name is never truncated. What is left of one that
stopped is valid up to its last checkpoint line, from which `--resume` goes on.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO, NoReturn

import click

from ..._model.errors import CheckpointError
from ..output import one_line
from .format import (
    HEADER,
    MAX_LINE_BYTES,
    Record,
    check_header,
    checkpoint_in,
    parse_line,
    required,
)
from .writer import Contents

_OWNER_ONLY = 0o600


class PartialFile:
    """FILE.partial, which one export at a time may have open.

    Attributes:
        name: What to call it in a message.
    """

    def __init__(self, path: Path) -> None:
        # A symbolic link is resolved, so that the export replaces its target and not the link.
        self._target = Path(os.path.realpath(path)) if path.is_symlink() else path
        self._path = self._target.with_name(f"{self._target.name}.partial")
        self.name = one_line(str(self._path))
        self._valid_bytes = 0

    @contextmanager
    def opened(self, *, resume: bool, private: bool = False) -> Iterator[BinaryIO]:
        """Create it, or open the one that is there. If it is left empty, it is deleted.

        Only its owner may read a `private` one. Any other takes the mode of the file to replace.
        """
        opener = partial(os.open, mode=_OWNER_ONLY if private else 0o666)
        try:
            self._file = open(self._path, "r+b" if resume else "xb", opener=opener)  # noqa: SIM115
        except FileExistsError:
            raise click.ClickException(
                f"{self.name} is there from an export that has not finished; "
                "add --resume to go on with that, or delete the file"
            ) from None
        except OSError as error:
            if resume and isinstance(error, FileNotFoundError):
                raise click.ClickException(f"there is no {self.name} to resume") from None
            raise click.ClickException(f"cannot write {self.name}: {error.strerror}") from None
        with self._file:
            self._lock()
            with suppress(OSError):  # there may be no file to replace, or no modes
                if private:
                    self._path.chmod(_OWNER_ONLY)
                elif not resume:  # an earlier run may have made it private
                    self._path.chmod(self._target.stat().st_mode & 0o777 | _OWNER_ONLY)
            try:
                yield self._file
            finally:
                if not self._file.closed and not os.fstat(self._file.fileno()).st_size:
                    self._path.unlink(missing_ok=True)

    def read(self) -> Contents:
        """Return what it holds up to its last checkpoint, or else up to its header."""
        contents, messages, losses, versions = Contents(), 0, 0, set[int]()
        for number, line in enumerate(iter(lambda: self._file.readline(MAX_LINE_BYTES), b""), 1):
            if not line.endswith(b"\n"):
                break
            if contents.topic is not None and line.startswith(b'{"key'):
                messages += 1
                continue
            try:
                kind = (record := parse_line(line)).get("kind")
                if kind == HEADER and number == 1:
                    contents = _contents_of(record)
                elif number == 1 or kind not in ("schema", "loss", "checkpoint", "end"):
                    raise ValueError("an export has no such line")
                elif kind == "checkpoint":
                    if required(record, "messages", int) != messages:
                        raise ValueError(f"it does not count the {messages:,} messages before it")
                    contents.checkpoint, contents.losses = checkpoint_in(record), losses
                    contents.messages = contents.resumable = messages
                    contents.schema_versions |= versions
                elif kind == "schema":
                    versions.add(required(record, "version", int))
            except (ValueError, CheckpointError) as error:
                self._refuse(f"line {number}: {error}")
            losses += kind == "loss"
            if kind in (HEADER, "checkpoint"):
                self._valid_bytes = self._file.tell()
        if contents.topic is None:
            self._refuse("it has no header")
        return contents

    def cut_to_what_was_read(self) -> None:
        """Drop all that follows the line at which `read` has ended, and write on from there."""
        os.ftruncate(self._file.fileno(), self._valid_bytes)
        os.lseek(self._file.fileno(), self._valid_bytes, os.SEEK_SET)

    def finish(self) -> None:
        """Give it its final name, once it would survive a power cut."""
        os.fsync(self._file.fileno())
        if sys.platform == "win32":  # which renames no file that is open
            self._file.close()
        self._path.replace(self._target)

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise click.ClickException(f"another export is writing {self.name}") from None
            except OSError:
                pass  # some network file systems have no locks

    def _refuse(self, why: str) -> NoReturn:
        raise click.ClickException(f"{self.name} cannot be resumed: {why}")


def _contents_of(header: Record) -> Contents:
    check_header(header)
    start, until = (
        datetime.fromisoformat(required(header, name, str)) if header.get(name) else None
        for name in ("start", "until")
    )
    return Contents(start, until, required(header, "topic", str))
