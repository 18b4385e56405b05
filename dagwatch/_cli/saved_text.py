"""Small text files, in whichever Unicode encoding an editor or a shell saved them."""

import json
from pathlib import Path

import click

_MAX_BYTES = 4 * 1024 * 1024


def read_text(path: Path, called: str) -> str:
    """An error names the file as `called`, and quotes nothing of it: it may hold a secret."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise click.UsageError(f"cannot read {called}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise click.UsageError(f"{called} is over {_MAX_BYTES:,} bytes; is it the right file?")
    # A comment in a legacy encoding is no reason to refuse a file.
    return data.decode(json.detect_encoding(data), errors="replace")
