"""What the commands read: files of settings, lines to send, durations and times."""

import codecs
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import click

from .._model.text import DETECTION_BYTES, decode_text, text_decoder

MAX_LINE_BYTES = 64 * 1024 * 1024
_MAX_FILE_BYTES = 4 * 1024 * 1024

_LINE_END = re.compile(r"\r\n|\n|\r")
_ASCII_LINE = re.compile(rb"[ -~]+\r?\n")

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) *(ms|s|m|h|d|w) *")


def read_text(path: Path, called: str) -> str:
    """Read a small text file, such as a token or `client.conf`.

    An error names the file as `called` and quotes nothing of it, since it may hold a secret.
    """
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise click.UsageError(f"cannot read {called}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise click.UsageError(f"{called} is over {_MAX_FILE_BYTES:,} bytes; is it the right file?")
    # A comment in a legacy encoding is no reason to refuse a file.
    return decode_text(data, errors="replace")


def _mark_undecodable(error: UnicodeError) -> tuple[str | bytes, int]:
    """Stand in for bytes that a decoder rejects, so that they spoil no other line.

    Bytes that are not UTF-8 are escaped, and `_end_line` restores them. Damaged UTF-16 or UTF-32
    has no bytes worth restoring, so it becomes a surrogate that `_end_line` cannot encode.
    """
    assert isinstance(error, UnicodeDecodeError)
    if error.encoding == "utf-8":
        return codecs.lookup_error("surrogateescape")(error)
    return "\ud800", error.end


codecs.register_error("dagwatch.mark", _mark_undecodable)


class Line(NamedTuple):
    """One line of input, numbered from 1. If it cannot be sent, `fault` says why."""

    number: int
    text: bytes
    fault: str | None = None


class LineSplitter:
    """Splits input into lines as it arrives, in pieces of any size.

    A line ends in LF, CRLF or CR. UTF-16 and UTF-32 become UTF-8, and any other bytes pass as they
    are. A line is yielded as soon as its end arrives, which `io.TextIOWrapper` does not do for CR.
    """

    def __init__(self, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self.count = 0  # of the lines that have ended, blank ones included
        self._start = b""  # the input so far, until it is enough to choose the decoder
        self._decoder: codecs.IncrementalDecoder | None = None
        self._pieces: list[str] = []  # of the line that has not ended yet
        self._length = 0  # of that line, including any pieces dropped for being over the limit
        self._after_cr = False

    @property
    def is_over_limit(self) -> bool:
        """Whether the line that has not ended yet is too long already."""
        return self._length > self._limit

    def feed(self, data: bytes) -> Iterator[Line]:
        """Yield the lines that are complete and not blank. Empty `data` is the end of the input."""
        if text := self._decode(data):
            # A CRLF may be cut in two, and its CR has then ended the line already.
            rest_of_crlf, self._after_cr = self._after_cr and text[0] == "\n", text[-1] == "\r"
            text = text[1:] if rest_of_crlf else text
        *complete, rest = _LINE_END.split(text) if "\r" in text else text.split("\n")  # faster
        for piece in complete:
            self._append(piece)
            yield from self._end_line()
        self._append(rest)
        if not data and self._length:
            yield from self._end_line()

    def _decode(self, data: bytes) -> str:
        final = not data
        if self._decoder is None:
            data = self._start = self._start + data
            # A first line such as "a\n" is too short for detection, but must not be kept waiting.
            if not (len(data) >= DETECTION_BYTES or final or _ASCII_LINE.fullmatch(data)):
                return ""
            self._decoder = text_decoder(data, "dagwatch.mark")
        return self._decoder.decode(data, final)

    def _append(self, piece: str) -> None:
        self._length += len(piece)
        if self._length <= self._limit:  # a character takes at least one byte
            self._pieces.append(piece)

    def _end_line(self) -> Iterator[Line]:
        self.count += 1
        text, too_long = "".join(self._pieces), self._length > self._limit
        self._pieces, self._length = [], 0
        if too_long:
            yield Line(self.count, b"", f"it is longer than {self._limit:,} bytes")
            return
        try:
            # Files that were concatenated have a byte order mark each, so any line may have one.
            data = text.removeprefix("\ufeff").encode(errors="surrogateescape")
        except UnicodeEncodeError:
            yield Line(self.count, b"", "it is not valid in the file's encoding")
            return
        if data.strip():
            yield Line(self.count, data)


def parse_pairs(flag: str, pairs: Iterable[str], form: str) -> dict[str, str]:
    """Parse the values of an option that is repeated as NAME=VALUE. An error quotes no value."""
    parsed = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise click.UsageError(f"{flag} takes {form}")
        if name in parsed:
            raise click.UsageError(f"{flag} names {name!r} twice")
        parsed[name] = value
    return parsed


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "90", "10m" or "1h30m"."""
    plain = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", plain):
        return float(plain)
    if not plain or _DURATION_PART.sub("", plain):
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 1h30m or 2d")
    return sum(
        float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(plain)
    )


def parse_time(text: str) -> datetime:
    """Parse an ISO time, which is local unless it names a zone, or a duration as that long ago."""
    plain = text.strip()
    try:
        if plain[-1:].isalpha() and plain[-1] not in "Zz":
            return datetime.now(UTC) - timedelta(seconds=parse_duration(plain))
        return datetime.fromisoformat(plain.upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not earliest, latest, a time such as 2026-01-31T09:30:00Z, "
            "or a duration such as 10m"
        ) from None
