"""The file of `dagwatch consume --checkpoint`."""

import os
from pathlib import Path

import click

from .._checkpoint.checkpoint import Checkpoint
from .._model.errors import CheckpointError


class CheckpointFile:
    def __init__(self, path: Path) -> None:
        # A link keeps pointing to the file, which replacing the link itself would undo.
        self._shown, self._path = path, Path(os.path.realpath(path))
        self._saved: Checkpoint | None = None

    def read(self) -> Checkpoint | None:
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
        """A crash leaves the old file or the new one, and never a part."""
        if checkpoint == self._saved:
            return
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(checkpoint.to_bytes())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            raise click.ClickException(f"cannot write {self._shown}: {error.strerror}") from None
        finally:
            if draft.exists():
                draft.unlink()
        self._saved = checkpoint
