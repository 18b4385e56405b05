"""The file in which `consume --checkpoint` keeps its position."""

import os
from pathlib import Path

import click

from ..._checkpoint.checkpoint import Checkpoint
from ..._model.errors import CheckpointError


class CheckpointFile:
    """A file that holds the bytes of one `Checkpoint`."""

    def __init__(self, path: Path) -> None:
        # A symbolic link is resolved, so that a write replaces its target and not the link.
        self._shown, self._path = path, Path(os.path.realpath(path))
        self._saved: Checkpoint | None = None

    def read(self) -> Checkpoint | None:
        """Return the saved checkpoint, or None if there is no file yet."""
        try:
            self._saved = Checkpoint.from_bytes(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise click.ClickException(f"cannot read {self._shown}: {error.strerror}") from None
        except CheckpointError as error:
            raise CheckpointError(f"{self._shown}: {error}") from None
        return self._saved

    def write(self, checkpoint: Checkpoint) -> None:
        """Replace the file atomically, so that a crash leaves either the old one or the new one."""
        if checkpoint == self._saved:
            return
        temporary = self._path.with_name(f".{self._path.name}.{os.getpid()}.tmp")
        try:
            with temporary.open("wb") as file:
                file.write(checkpoint.to_bytes())
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._path)
        except OSError as error:
            raise click.ClickException(f"cannot write {self._shown}: {error.strerror}") from None
        finally:
            if temporary.exists():
                temporary.unlink()
        self._saved = checkpoint
