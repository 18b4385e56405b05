"""The command behind `make bench`."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import trio

from benchmarks import report
from benchmarks.rounds import measure, profile, trials_of
from benchmarks.rows import TABLES, Row
from benchmarks.runner import Urls, open_runner
from benchmarks.trial import Server, TrialError
from tests.support.pulsar import Standalone


def _choose(patterns: tuple[str, ...]) -> dict[str, list[Row]]:
    def matching(table: str, *patterns: str) -> list[Row]:
        return [
            row
            for row in TABLES[table]
            if any(pattern == table or fnmatchcase(row.name, pattern) for pattern in patterns)
        ]

    for pattern in patterns:
        if not any(matching(table, pattern) for table in TABLES):
            raise click.UsageError(f"no row or table is called {pattern!r}; --list names them")
    return {table: rows for table in TABLES if (rows := matching(table, *patterns or "*"))}


def _without_peer(row: Row) -> Row:
    if row.base is None or row.base.is_ours:
        return row
    return replace(row, base=None, must=None, aim=None)


def _against(row: Row, commit: str, checkout: str) -> Row:
    earlier = replace(row.ours, checkout=checkout, calls=f"at {commit}")
    return replace(row, base=earlier, must=None, aim=None)


@contextmanager
def _checkout_of(commit: str) -> Iterator[str]:
    """A folder that holds the package `dagwatch` as it was at that commit."""
    command = ["git", "archive", "--end-of-options", commit, "dagwatch"]
    archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        raise click.UsageError(f"--against {commit}: {archive.stderr.decode().strip()}")
    with TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        yield folder


def _require_installed(rows: list[Row]) -> None:
    for name in filter(None, {trial.distribution for trial in trials_of(rows)}):
        try:
            version(name)
        except PackageNotFoundError:
            raise click.UsageError(
                f"install the extra `bench` for {name}, or use --no-peers"
            ) from None


@contextmanager
def _brokers(given: Urls | None, rows: list[Row]) -> Iterator[dict[Server, Urls]]:
    """Those that the rows need. Transactions are off by default, and so for most rows."""
    brokers: dict[Server, Urls] = {}
    with ExitStack() as stack:
        for server in {trial.server for trial in trials_of(rows) if trial.needs_broker}:
            if given:
                brokers[server] = given
                continue
            folder = stack.enter_context(TemporaryDirectory())
            settings = [] if server == "broker" else ["transactionCoordinatorEnabled=true"]
            broker = stack.enter_context(Standalone(folder, *settings))
            brokers[server] = broker.url, broker.admin_url
        yield brokers


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("names", nargs=-1)
@click.option("--list", "only_list", is_flag=True, help="Name the tables and their rows.")
@click.option("--rounds", default=15, type=click.IntRange(1, 99), help="Slow rows have fewer.")
@click.option(
    "--scale",
    default=1.0,
    type=click.FloatRange(0, 1, min_open=True),
    help="Multiplies every count.",
)
@click.option(
    "--broker", nargs=2, metavar="URL ADMIN_URL", help="Use one that is running and warm."
)
@click.option("--no-peers", is_flag=True, help="Measure only dagwatch.")
@click.option("--against", metavar="COMMIT", help="Compare with dagwatch there, not with peers.")
@click.option("--profile", "profiling", is_flag=True, help="Profile our side once instead.")
@click.option("--top", default=20, type=click.IntRange(1), help="The entries of a profile.")
def main(
    names: tuple[str, ...],
    only_list: bool,
    rounds: int,
    scale: float,
    broker: Urls | None,
    no_peers: bool,
    against: str | None,
    profiling: bool,
    top: int,
) -> None:
    """Measure dagwatch beside its peers, and fail if a "must reach" is missed.

    NAMES are tables, rows or patterns such as 'aio-*'; the default is all. The results go to
    standard output as Markdown, and progress and profiles to standard error.
    """
    tables = _choose(names)
    if only_list:
        for name, rows in tables.items():
            click.echo(f"{name}: {' '.join(row.name for row in rows)}")
        return
    for name, rows in tables.items():
        rows = [row.scaled(scale) for row in rows]
        tables[name] = list(map(_without_peer, rows)) if no_peers or profiling else rows
    if against is not None:
        checkout = click.get_current_context().with_resource(_checkout_of(against))
        for name, rows in tables.items():
            tables[name] = [_against(row, against, checkout) for row in rows]
    rows = [row for each in tables.values() for row in each]
    _require_installed(rows)

    async def run(brokers: dict[Server, Urls]) -> report.Results:
        async with open_runner(brokers) as runner:
            if profiling:
                await profile(runner, rows, top)
                return {}
            return await measure(runner, rows, rounds, warm_up=broker is None)

    with _brokers(broker, rows) as brokers:
        try:
            results = trio.run(run, brokers)
        except TrialError as error:
            raise click.ClickException(str(error)) from None
    if profiling:
        return
    for name, each in tables.items():
        click.echo(f"### {name.capitalize()}\n\n{report.table(each, results)}\n")
    click.echo(f"Rounds: {rounds}. Scale: {scale:g}. Machine: {report.machine()}.\n")
    click.echo(report.settings(results))
    if missed := [row.name for row in rows if report.misses_its_must(row, results)]:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
