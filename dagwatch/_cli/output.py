"""What the commands print: help, errors, layouts and tables.

Data goes to standard output, and everything else to standard error. Names and error texts come
from the broker and from other clients, so whatever could drive a terminal is escaped.
"""

import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import combining, east_asian_width

import click

from .._model.layout import Layout, Segment

# The library's remedies name its arguments, which someone at a shell cannot pass.
_SHELL_TERMS = {
    "with OAuth2's ssl_context=": 'with "trustCertsFilePath" in authParams',
    "with ssl_context=": "with --ca-file",
    "so ssl_context=": "so a CA file or a client certificate",
    "with token=": "with --token-file",
    "a token given as a function is renewed": "a file given with --token-file is read again",
    "pass a private key as decrypt=": "give its private key with --decrypt NAME=PEM",
    "pass its private key as decrypt=": "give its private key with --decrypt NAME=PEM",
    "decrypt= has only": "--decrypt has only",
    "pass force=True": "add --force",
    "pass encrypt=, or": "this command does not encrypt, so use the library, or",
    "pass schema=, or": "send with `dagwatch produce --encode`, or",
    "with create=True or Admin.create": "with `dagwatch topics create`",
    "name it with issuer_url=": 'give "issuerUrl" in authParams',
    "Admin.schemas shows": "`dagwatch schemas list` shows",
    "add it with Admin.add_schema": "add it with the library's `add_schema`",
    "remove it with Admin.delete_schemas": "remove it with the library's `delete_schemas`",
    "open the producer with chunking=True to send it": "this command sends no chunks",
    "Auto() cannot decode this: ": "",
    "Auto() cannot read; its bytes are in message.data": "cannot be decoded",
    "; Protobuf with the message class does not need it": "",
    "datetime.UTC, or the hint pydantic.NaiveDatetime": "Z or +01:00",
    "max_poll_interval": "this command's limit on a stalled output",
    "max_message_bytes": "this command's limit",
}
# The arguments that have a flag of the same name, each with the values that a remedy may suggest.
_ARGUMENT = re.compile(
    r"""(?<![\w-])(admin_url|classic_hashing|classic_mode|listener|reader_prefix)="""
    r'("[\w-]+"(?:(?:,| or) "[\w-]+")*)?'
)
_KEY = re.compile(r"\b(decrypt|encrypt)\['([^']*)'\]")
_PROTOBUF_TYPE = re.compile(r"pass native=(\w+ to Protobuf)?")

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")


def examples(*commands: str) -> str:
    """Format the examples that end a command's help. The \\b keeps click from wrapping them."""
    return "\n  ".join(["\b\nExamples:", *commands])


def explain(error: object) -> str:
    """Return an error's text, made printable and with flags in place of the library's arguments."""
    text = printable(error)
    if _takes("--create"):
        text = text.replace("with create=True or Admin.create", "with --create")
    for in_python, in_shell in _SHELL_TERMS.items():
        text = text.replace(in_python, in_shell)
    text = _PROTOBUF_TYPE.sub("use another topic", _KEY.sub(r"the file of --\1 \2", text))
    return _ARGUMENT.sub(_as_flag, text)


def _takes(flag: str) -> bool:
    """Whether the command that is running has this option."""
    context = click.get_current_context(silent=True)
    return context is not None and any(flag in each.opts for each in context.command.params)


def _as_flag(argument: re.Match[str]) -> str:
    name, values = argument.groups("")
    return f"--{name.replace('_', '-')} {values}".replace('"', "").rstrip()


def reword(error: click.ClickException) -> click.ClickException:
    """Make an error's message fit to be shown, in place."""
    # The message may quote any argument, and one of them may be a misplaced token.
    vars(error)["message"] = _JWT.sub("<hidden>", explain(error.message))
    return error


def warn(text: object) -> None:
    """Write a line to standard error. If that is closed, the command carries on without it."""
    with suppress(OSError):
        click.echo(explain(text), err=True)
    flush_or_discard()


def flush_or_discard() -> None:
    """Flush both output streams, and send one that cannot be written to the null device.

    Python would otherwise try again as it exits, print its own report and exit with 120.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def printable(text: object, *, keep: str = "\n") -> str:
    """Escape every character that is not printable, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(text))


def one_line(text: str) -> str:
    """Like `printable`, but escape line breaks too, so that a name cannot forge a line."""
    return printable(text, keep="")


def print_line(text: str, facts: dict[str, Any], *, as_json: bool) -> None:
    """Print one line of data: `text`, or with `--json` the object `facts`."""
    click.echo(json.dumps(facts) if as_json else printable(text))


def print_summary(text: str, facts: dict[str, Any], *, as_json: bool, is_bad_news: bool) -> None:
    """Like `print_line`. Bad news that cannot be printed goes to standard error instead."""
    try:
        print_line(text, facts, as_json=as_json)
    except OSError:
        if is_bad_news:
            warn(text)
        raise


def segment_facts(layout: Layout) -> list[dict[str, Any]]:
    return [
        {
            "id": segment.id,
            "start": segment.start,
            "end": segment.end,
            "sealed": segment.sealed,
            "parents": segment.parents,
            "children": segment.children,
        }
        for segment in layout.segments.values()
    ]


def print_layout(layout: Layout, *, as_json: bool) -> None:
    facts = {"event": "layout", "topic": layout.topic, "epoch": layout.epoch}
    print_line(
        describe_layout(layout),
        facts | {"classic": layout.classic, "segments": segment_facts(layout)},
        as_json=as_json,
    )


def describe_layout(layout: Layout) -> str:
    if layout.classic:
        return f"classic topic, partitions: {len(layout.active)}"
    active = " ".join(f"{segment.id}[{hash_range(segment)}]" for segment in layout.active)
    return f"epoch {layout.epoch}: {active}"


def hash_range(segment: Segment) -> str:
    return f"{segment.start:04x}-{segment.end:04x}"


def format_table(rows: Sequence[Sequence[str]], *, right: Collection[int] = ()) -> str:
    """Align rows in columns of plain text. The columns indexed in `right` align to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _width(cell))
        return padding + cell if column in right else cell + padding

    return "\n".join("  ".join(pad(*item) for item in enumerate(row)).rstrip() for row in cells)


def format_count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _width(text: str) -> int:
    """Count the terminal cells that `text` takes up."""
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if not combining(c))
