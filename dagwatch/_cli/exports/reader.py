"""Reads an export as its bytes arrive, and checks that it is one and that it is whole."""

from collections.abc import Callable, Iterator
from typing import NoReturn

import click

from ..._produce.copies import Copy
from ..._schemas.base import SchemaInfo
from ..input import Line, LineSplitter
from ..output import one_line
from .format import (
    HEADER,
    MAX_LINE_BYTES,
    NotJsonError,
    Record,
    check_header,
    copy_in,
    parse_line,
    required,
    schema_in,
)

_MOST_BYTES_BEFORE_A_HEADER = 1024 * 1024
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\x03\x04")


class BadExportError(click.ClickException):
    """The input is no export, is not whole, or has a bad line."""


class ExportReader:
    """Turns the bytes of an export, or of several in a row, into schemas and messages.

    Args:
        name: What errors call the input.
        from_line: Messages before this line are passed over, and so are bad lines.
        allow_incomplete: Whether missing lines get a warning in place of an error.
        warn: Is told what the export lacks.

    Attributes:
        next_line: The number of the first line that has not been dealt with.
        passed_over: How many messages and bad lines it has passed over for `from_line`.
    """

    def __init__(
        self, name: str, *, from_line: int, allow_incomplete: bool, warn: Callable[[str], None]
    ) -> None:
        self._has_begun, self.next_line, self.passed_over = False, 1, 0
        self._name, self._from_line = name, from_line
        self._allow_incomplete, self._warn = allow_incomplete, warn
        self._splitter, self._bytes_read = LineSplitter(MAX_LINE_BYTES), 0
        self._schemas: dict[int, SchemaInfo | None] = {}
        self._messages, self._has_ended = 0, True
        # Only what follows a line that is not JSON tells whether it is bad, or was cut short.
        self._unparsed: BadExportError | None = None

    def feed(self, data: bytes) -> Iterator[tuple[int, Copy | SchemaInfo]]:
        """Yield what the lines hold, each with its number. Empty `data` is the end of the input."""
        if not self._bytes_read and data.startswith(_COMPRESSED):
            self._refuse("it is compressed; unpack it, or pipe it in through a tool such as zcat")
        self._bytes_read += len(data)
        for line in self._splitter.feed(data):
            if self._unparsed is not None:
                raise self._unparsed
            self.next_line = line.number
            if (item := self._read(line)) is not None:
                yield line.number, item
        if self._unparsed is None:
            self.next_line = self._splitter.count + 1
        if not self._has_begun and not data:
            self._refuse("it is empty")
        if not self._has_begun and self._bytes_read > _MOST_BYTES_BEFORE_A_HEADER:
            self._refuse("it does not begin with an export's header")
        if self._splitter.is_over_limit and self.next_line >= self._from_line:
            raise self._unparsed or self._bad_line(f"it is longer than {MAX_LINE_BYTES:,} bytes")
        if not data and not self._has_ended:
            cut = f"line {self.next_line} is cut short, and " if self._unparsed else ""
            self._lacks(f"is truncated: {cut}no end line follows its {self._messages:,} messages")
        if not data and self._from_line > (last := self._splitter.count):
            raise click.UsageError(
                f"--from-line is {self._from_line}, but {self._name} has {last} lines"
            )

    def _read(self, line: Line) -> Copy | SchemaInfo | None:
        if not self._has_begun:
            self._require_header(line)
        record: Record = {}
        try:
            if line.fault:
                raise NotJsonError(line.fault)
            record = parse_line(line.text)
            if self._has_ended and record.get("kind") != HEADER:
                raise ValueError("it comes after the export's end line")
            if "kind" in record:
                return self._read_about(record)
            copy = copy_in(record, self._schemas)
        except ValueError as error:
            if line.number < self._from_line and record.get("kind") != HEADER:
                self._messages += "kind" not in record
                self.passed_over += 1
            elif isinstance(error, NotJsonError) and not self._has_ended:
                self._unparsed = self._bad_line(error)
            else:
                raise self._bad_line(error) from None
            return None
        self._messages += 1
        if line.number >= self._from_line:
            return copy
        self.passed_over += 1
        return None

    def _read_about(self, record: Record) -> SchemaInfo | None:
        """Read a line that is no message."""
        kind, where = required(record, "kind", str), f"line {self.next_line}"
        if kind == HEADER:
            check_header(record)
            if not self._has_ended:
                self._lacks(f"is truncated: another export begins at {where}, before an end line")
            self._has_begun, self._has_ended, self._messages, self._schemas = True, False, 0, {}
        elif kind == "schema":
            version = required(record, "version", int)
            schema = self._schemas[version] = schema_in(record)
            if schema is None:
                self._warn(f"{where}: schema version {version} was deleted; its messages get none")
            return schema
        elif kind == "loss":
            self._warn(f"{where}: not exported: {one_line(required(record, 'reason', str))}")
        elif kind == "end":
            counted, self._has_ended = required(record, "messages", int), True
            counts = f"{where} counts {counted:,} messages, and {self._messages:,} come before it"
            if self._messages < counted:
                self._lacks(f"has lost lines: {counts}")
            elif self._messages > counted:
                self._warn(f"{self._name} has gained lines: {counts}")
        elif kind != "checkpoint":
            raise ValueError(f"an export has no lines of the kind {kind[:80]!r}")
        return None

    def _require_header(self, line: Line) -> None:
        try:
            record = parse_line(line.text)
        except ValueError:
            record = {}
        if record.get("kind") == HEADER:
            return
        if record.keys() >= {"value", "publish_time", "id"}:
            self._refuse(
                "it is the output of `dagwatch consume --json`, which lacks the schemas and some "
                "fields; make one with `dagwatch export`"
            )
        if "publish_time_ms" in record or record.get("kind") in ("schema", "checkpoint", "end"):
            self._refuse("it has the lines of one, but has lost the first, which is its header")
        if line.text.strip() in (b"{", b"[") or line.text.startswith(b'[{"kind"'):
            self._refuse("it is JSON, but not one object a line; `jq -c` undoes such formatting")
        self._refuse(
            f"line {line.number} is not an export's header; to send lines as they are, "
            "use `dagwatch produce`"
        )

    def _refuse(self, why: str) -> NoReturn:
        raise BadExportError(f"{self._name} is not an export: {why}")

    def _bad_line(self, why: object) -> BadExportError:
        return BadExportError(f"line {self.next_line} of {self._name}: {why}")

    def _lacks(self, what: str) -> None:
        if not self._allow_incomplete:
            raise BadExportError(f"{self._name} {what}; --allow-incomplete accepts it as it is")
        self._warn(f"{self._name} {what}")
