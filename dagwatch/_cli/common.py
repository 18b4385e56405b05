"""What the commands share: options, output, and the way they end."""

import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click
import trio

from .._admin import Admin, open_admin
from .._model.errors import DagwatchError, first_error
from .._model.layout import Layout, Segment

T = TypeVar("T")
CommandT = TypeVar("CommandT", bound=Callable[..., object])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")


def url_option(default: str | None) -> Callable[[CommandT], CommandT]:
    return _address_option("--url", "DAGWATCH_URL", default, "The brokers.")


def admin_url_option(default: str | None) -> Callable[[CommandT], CommandT]:
    return _address_option("--admin-url", "DAGWATCH_ADMIN_URL", default, "Their admin service.")


def admin_options(command: CommandT) -> CommandT:
    """For a command that needs only the admin service."""
    return admin_url_option("http://localhost:8080")(json_option(command))


def _address_option(
    flag: str, variable: str, default: str | None, meaning: str
) -> Callable[[CommandT], CommandT]:
    return click.option(
        flag,
        metavar="URL",
        default=default,
        envvar=variable,
        show_default=True,
        show_envvar=True,
        help=meaning,
    )


def run(work: Callable[[], Awaitable[T]]) -> T:
    """Exit with 1 on a failure, 2 on a wrong argument and 130 on Ctrl-C, with no traceback."""
    try:
        try:
            # Elsewhere Ctrl-C could fall between sending a line and counting it.
            return trio.run(work, restrict_keyboard_interrupt_to_checkpoints=True)
        except BaseExceptionGroup as group:
            raise first_error(group.subgroup(KeyboardInterrupt) or group) from None
    except KeyboardInterrupt:
        sys.exit(130)
    except DagwatchError as error:
        raise click.ClickException(printable(error)) from None
    except ValueError as error:
        raise click.UsageError(printable(error)) from None


def ask_admin(admin_url: str, call: Callable[[Admin], Awaitable[T]]) -> T:
    async def work() -> T:
        async with open_admin(admin_url) as admin:
            return await call(admin)

    return run(work)


def printable(text: object, *, keep: str = "\n") -> str:
    """A broker's words must not be able to drive the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(text))


def one_line(text: str) -> str:
    """Nor must a name be able to forge a line of its own."""
    return printable(text, keep="")


def print_line(text: str, facts: dict[str, Any], *, as_json: bool) -> None:
    click.echo(json.dumps(facts) if as_json else printable(text))


def print_layout(layout: Layout, *, as_json: bool) -> None:
    segments = [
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
    facts = {"event": "layout", "topic": layout.topic, "epoch": layout.epoch}
    print_line(
        describe_layout(layout),
        facts | {"classic": layout.classic, "segments": segments},
        as_json=as_json,
    )


def describe_layout(layout: Layout) -> str:
    if layout.classic:
        return f"classic topic, partitions: {len(layout.active)}"
    active = " ".join(f"{segment.id}[{hash_range(segment)}]" for segment in layout.active)
    return f"epoch {layout.epoch}: {active}"


def hash_range(segment: Segment) -> str:
    return f"{segment.start:04x}-{segment.end:04x}"
