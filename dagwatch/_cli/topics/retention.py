"""`dagwatch topics retention`, which shows and sets what a namespace keeps."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import click

from ..._admin.client import Admin
from ..._admin.policies import round_retention
from ..._admin.settings import RETENTION, SET_BY, Level, SettingsReader
from ..._model.names import parse_namespace
from ..._model.retention import Retention
from ..connect import ADMIN, Cluster, connects_to
from ..input import parse_duration
from ..output import examples, json_option, print_line, warn
from ..units import format_duration, format_size, parse_size
from .asking import confirm, if_permitted

Limit: TypeAlias = float | Literal["unlimited"]


class Kept(NamedTuple):
    """A retention and the level that sets it. It is None if that level may not be read."""

    value: Retention | None
    level: Level

    @property
    def is_nothing(self) -> bool:
        return self.value is not None and 0 in self.value

    def facts(self) -> dict[str, Any]:
        limits = self.value and self.value._asdict()
        return {"retention": limits, "retention_set_by": self.level}

    def __str__(self) -> str:
        if self.value is None:
            return f"{SET_BY[self.level]}, which this role may not read"
        seconds, max_bytes = self.value
        age = "for ever" if seconds is None else format_duration(seconds)
        size = "any size" if max_bytes is None else f"up to {format_size(max_bytes)} a segment"
        return f"{'none' if self.is_nothing else f'{age}, {size}'} ({SET_BY[self.level]})"


def _parse_age(text: str) -> float:
    seconds = parse_duration(text)
    # Elsewhere a bare number is seconds, but Pulsar's policy counts minutes, and people days.
    if seconds and not text.strip()[-1].isalpha():
        raise ValueError(f"{text!r} is not a time with a unit, such as 90m or 7d")
    return seconds


def _limit(parse: Callable[[str], float]) -> Callable[[Any, Any, str | None], Limit | None]:
    def convert(_context: object, _option: object, text: str | None) -> Limit | None:
        if text is None:
            return None
        if text.strip().lower() in ("unlimited", "-1"):  # the second is pulsar-admin's spelling
            return "unlimited"
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(f"{error}, nor unlimited") from None

    return convert


@click.command(
    epilog=examples(
        "dagwatch topics retention shop/eu",
        "dagwatch topics retention shop/eu --time 7d --size unlimited",
        "dagwatch topics retention shop/eu --size 10G --dry-run",
    )
)
@click.argument("namespace", default="public/default")
@click.option(
    "--time",
    "age",
    metavar="TIME",
    callback=_limit(_parse_age),
    help="Keep messages this long, such as 7d, or unlimited. With 0, keep nothing.",
)
@click.option(
    "--size",
    metavar="SIZE",
    callback=_limit(parse_size),
    help="Keep this much of each segment, such as 10G, or unlimited.",
)
@click.option("--unset", is_flag=True, help="Remove the policy, so the broker's default applies.")
@click.option("--force", is_flag=True, help="Make the change although it can delete messages.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@connects_to(ADMIN)
@json_option
def retention(
    namespace: str,
    age: Limit | None,
    size: Limit | None,
    unset: bool,
    force: bool,
    dry_run: bool,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Show or set how long acknowledged messages are kept.

    It holds for all topics of NAMESPACE, by default public/default. Only what is kept can be read
    again. A limit that is not given stays, and a change that can delete messages needs --force.
    """
    changes = unset or age is not None or size is not None
    if unset and (age is not None or size is not None):
        raise click.UsageError("--unset removes both limits, so it takes no --time or --size")
    if (force or dry_run) and not changes:
        raise click.UsageError("give the change with --time, --size or --unset")

    async def work(admin: Admin) -> None:
        before = await _in_force(admin, parse_namespace(namespace))
        facts: dict[str, Any] = {"namespace": namespace}
        if not changes:
            print_line(
                f"retention of {namespace}: {before}", facts | before.facts(), as_json=as_json
            )
            return
        after = await _default(admin, namespace) if unset else _revised(before, age, size)
        deletes = _can_delete(before, after)
        warn(f"retention of {namespace} so far: {before}")
        if deletes:
            warn(
                f"changing it to {after} can delete messages for good, in all its topics: those "
                "that are acknowledged, or that no subscription waits for"
            )
        if not dry_run:
            if deletes and not force:
                raise click.ClickException("nothing was changed; add --force to go ahead")
            await _change(admin, namespace, None if unset else after.value)
        print_line(
            f"retention of {namespace}{' would be' if dry_run else ''}: {after}",
            facts | after.facts() | {"can_delete": deletes, "dry_run": dry_run},
            as_json=as_json,
        )

    cluster.ask_admin(work, changes=changes and not dry_run)


async def _in_force(admin: Admin, namespace: str) -> Kept:
    own = await admin.retention(namespace)
    return await _default(admin, namespace) if own is None else Kept(own, "namespace")


async def _default(admin: Admin, namespace: str) -> Kept:
    reading = SettingsReader(admin, namespace).of_the_broker(RETENTION.default)
    return Kept(await if_permitted(reading), "broker")


def _revised(before: Kept, age: Limit | None, size: Limit | None) -> Kept:
    """Return the policy with these limits. One that is not given stays, unless it kept nothing."""
    seconds: float | None
    seconds, max_bytes = (None, None) if before.is_nothing else before.value or (None, None)
    if 0 in (age, size):
        if age != 0 or size not in (0, None):
            raise click.UsageError(
                "a limit of 0 keeps nothing, whatever the other one is; "
                "give unlimited for no limit, or --time 0 alone to keep nothing"
            )
        max_bytes = 0
    if age is not None:
        seconds = None if age == "unlimited" else age
    if size is not None:
        max_bytes = None if size == "unlimited" else math.ceil(size)
    try:
        return Kept(round_retention(seconds, max_bytes), "namespace")
    except ValueError:
        raise click.UsageError("that limit is more than a broker takes; give unlimited") from None


def _can_delete(before: Kept, after: Kept) -> bool:
    """Whether `after` may keep less. A default that cannot be read is assumed to be the worst."""
    if before.is_nothing or before == after:
        return False
    limits = zip(before.value or (None, None), after.value or (0, 0), strict=True)
    return any(new is not None and (old is None or new < old) for old, new in limits)


async def _change(admin: Admin, namespace: str, wanted: Retention | None) -> None:
    if wanted is None:
        await admin._remove_retention(namespace)
    else:
        await admin.set_retention(namespace, seconds=wanted.seconds, max_bytes=wanted.max_bytes)
    if not await confirm(lambda: admin.retention(namespace), wanted):
        raise click.ClickException(
            f"the broker accepted the change, but shows {await _in_force(admin, namespace)}"
        )
