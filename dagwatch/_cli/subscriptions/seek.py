"""`dagwatch subscriptions seek`, which says what `Admin.seek` will do, and checks what it did."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import click

from ..._admin.client import Admin
from ..._admin.positions import Position, Target, read_positions, targets_by_segment, why_not_moved
from ..._admin.seeking import MOVED_IN_PART, require_seekable
from ..._admin.stalls import enumerate_briefly
from ..._admin.stats import SubscriptionStats, TopicStats
from ..._cursors.entries import options_for
from ..._cursors.seek import Seek
from ..._model.errors import DagwatchError
from ..._model.layout import Segment
from ..._model.names import TopicName, parse_subscription
from ..._model.times import time_to_ms
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..finding import describe_consumers, find_stats, find_subscription
from ..output import examples, format_count, format_table, json_option, one_line, warn
from ..reading import parse_start
from ..units import format_duration, format_size


class _Move(NamedTuple):
    """One segment's backlog before and after the seek, and what speaks against its success."""

    segment_id: int
    before: int | None
    after: int | None = None
    problem: str | None = None

    @property
    def outcome(self) -> str:
        if self.problem:
            return f"not confirmed: {self.problem}"
        if self.before is None or self.after is None:
            return "no cursor"
        change = self.after - self.before
        return f"{abs(change):,} {'more' if change > 0 else 'fewer'}" if change else "the same"


@click.command(
    epilog=examples(
        "dagwatch subscriptions seek orders billing --to 1h --dry-run",
        "dagwatch subscriptions seek orders billing --to 2026-01-31T09:30:00Z",
        "dagwatch subscriptions seek orders billing --to latest",
    )
)
@click.argument("topic")
@click.argument("subscription")
@click.option(
    "--to",
    required=True,
    metavar="X",
    help="earliest, latest, an ISO time, or a while ago such as 1h.",
)
@click.option("--force", is_flag=True, help="Move a stream even though it has members.")
@click.option("--dry-run", is_flag=True, help="Say what it would do, and change nothing.")
@connects_to(ADMIN, optional=(BROKERS,))
@json_option
def seek(
    topic: str,
    subscription: str,
    to: str,
    force: bool,
    dry_run: bool,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Move SUBSCRIPTION back or forward, to a publish time or to either end of TOPIC.

    What lies before that place counts as acknowledged, and the rest is delivered again. Stop a
    stream's members first. Queue consumers can keep running. Give --url too unless you are a
    superuser, since the admin service cannot always move a subscription for other roles.
    """

    async def move_as_a_consumer(segment: Segment, time_ms: int | None) -> None:
        options = options_for(subscription, "dagwatch-seek")
        async with cluster.open_client() as client:
            call = Seek(client._pool, "seek", TopicName.parse(topic), options)
            async with client._adopt(call):
                await call.move(segment, time_ms)

    async def work(admin: Admin) -> tuple[TopicStats, Target, list[_Move]]:
        parse_subscription(subscription)  # before anything is dialled
        if isinstance(target := parse_start(to), datetime):
            time_to_ms("--to", target)
            if target > datetime.now(UTC):  # which a mistaken time zone would make drop the backlog
                raise click.UsageError(
                    f"--to {_format(target)} is in the future; a time is local unless it names a "
                    "zone, and --to latest drops the backlog"
                )
        stats = await find_stats(admin, topic)
        found = find_subscription(stats, subscription)
        if not stats.classic:
            require_seekable(stats, subscription, force=force)
        before = await read_positions(admin, stats, subscription)
        retention = None if target == "latest" else await _describe_retention(admin, topic)
        for line in _plan(stats, found, target, before, retention, "would" if dry_run else "will"):
            warn(one_line(line))
        if dry_run:
            return stats, target, [_Move(n, _backlog(before, n)) for n in stats.segments]
        # A duration would mean a later time on the next run.
        again = f"repeat it with --to {_format(target)}"
        # A stream's members would keep us out of their segments, after others had been moved.
        can_attach = cluster.is_given(BROKERS) and not (found.mode == "stream" and found.consumers)
        try:
            mover = move_as_a_consumer if can_attach else None
            await admin._seek(topic, subscription, target, force=force, mover=mover)
        except DagwatchError as error:
            if MOVED_IN_PART not in getattr(error, "__notes__", ()):
                raise
            raise click.ClickException(f"{error}; it may be partly made, so {again}") from None
        try:
            stats = await find_stats(admin, topic)  # a segment may have been split or pruned
            after = await read_positions(admin, stats, subscription)
            targets = await targets_by_segment(admin, stats, target)
        except DagwatchError as error:
            raise click.ClickException(f"the seek is made, but not checked: {error}") from None
        return stats, target, [_compare(n, targets[n], before, after) for n in stats.segments]

    stats, target, moves = cluster.ask_admin(work, changes=not dry_run)
    if as_json:
        for move in moves:
            facts = {
                "topic": stats.topic,
                "subscription": subscription,
                "to": _format(target),
                "segment": move.segment_id,
                "backlog_before": move.before,
                "backlog_after": move.after,
                "problem": move.problem,
                "dry_run": dry_run,
            }
            click.echo(json.dumps(facts))
    else:
        _print_table(moves, dry_run=dry_run)
    if not dry_run:
        _conclude(target, moves)


def _plan(
    stats: TopicStats,
    found: SubscriptionStats,
    to: Target,
    positions: dict[int, Position],
    retention: str | None,
    will: str,
) -> Iterator[str]:
    backlog = sum(each.backlog or 0 for each in positions.values())
    yield f"This {will} move {found.name!r} of {stats.topic} to {_format(to)}."
    if to == "latest":
        yield f"All of its backlog {will} be dropped unread (entries: {backlog:,})."
    elif to == "earliest":
        yield f"Every message that is still stored {will} be delivered again. {retention}"
    else:
        yield f"What was published since then {will} be delivered again. {retention}"
        if backlog:
            yield f"If any of its backlog is older, that {will} be dropped unread."
    if found.consumers:
        yield (
            f"It {will} disturb {describe_consumers(found.consumers)}. Consumers are closed and "
            "reconnect, and an ack of a message that one has received before still counts."
        )
    if found.consumers and found.mode == "stream" and to != "latest":
        yield (
            "Java members that keep running drop all that they have acknowledged before, and their "
            "next ack undoes the rewind. Stop them first."
        )
    lacking = [str(n) for n, each in positions.items() if each.stored_bytes and not each.cursor]
    if lacking and to != "earliest":
        yield (
            f"It has no cursor to move on segment {enumerate_briefly(lacking)}, which its "
            "consumers may therefore read from the beginning."
        )


async def _describe_retention(admin: Admin, topic: str) -> str:
    namespace = TopicName.parse(topic).namespace
    bound = "Retention bounds that"
    with suppress(DagwatchError):  # a role may be allowed to seek, and not to read policies
        if (retention := await admin.retention(namespace)) is None:
            return f"{bound}: {namespace} sets none, and by default nothing acknowledged is kept."
        seconds, size = retention
        if seconds == 0:
            return f"{bound}: {namespace} keeps nothing that is acknowledged."
        age = "for ever" if seconds is None else f"for {format_duration(seconds)}"
        limit = "" if size is None else f", up to {format_size(size)} a segment"
        return f"{bound}: {namespace} keeps acknowledged messages {age}{limit}."
    return f"{bound}, and that of {namespace} could not be read."


def _backlog(positions: dict[int, Position], segment_id: int) -> int | None:
    return positions[segment_id].backlog if segment_id in positions else None


def _compare(n: int, to: Target, before: dict[int, Position], after: dict[int, Position]) -> _Move:
    if n in after:
        problem = why_not_moved(to, before.get(n, after[n]), after[n])
    else:
        problem = "no broker gives its statistics"
    return _Move(n, _backlog(before, n), _backlog(after, n), problem)


def _print_table(moves: list[_Move], *, dry_run: bool) -> None:
    rows = [["SEGMENT", "BACKLOG", "AFTERWARDS", "ENTRIES"]]
    for move in moves:
        backlogs = format_count(move.before), format_count(move.after)
        rows.append([str(move.segment_id), *backlogs, move.outcome])
    click.echo(format_table([row[:2] for row in rows] if dry_run else rows, right=(0, 1, 2)))


def _conclude(to: Target, moves: list[_Move]) -> None:
    if failed := [move for move in moves if move.problem]:
        which = enumerate_briefly([f"{move.segment_id} ({move.problem})" for move in failed])
        cure = "Repeat it"
        if any(move.before is None for move in failed):
            cure = "Consumers create the cursors that are missing, so start them and repeat it"
        raise click.ClickException(
            f"the seek is not confirmed on segment {which}. {cure} with --to {_format(to)}"
        )
    if to != "latest" and not any((move.after or 0) > (move.before or 0) for move in moves):
        warn(
            "No backlog has grown. So nothing acknowledged from that time on is still stored, or "
            "running consumers have read it again already."
        )


def _format(to: Target) -> str:
    return to if isinstance(to, str) else f"{to:%Y-%m-%dT%H:%M:%S}.{to.microsecond // 1000:03}Z"
