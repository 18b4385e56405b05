"""The `broker-sim` command, which serves a simulated cluster to other processes."""

import json
import logging
import signal
import sys
from contextlib import AbstractAsyncContextManager

import click
import trio

from ._opening import open_simulator
from ._simulator import Simulator

# The \b keeps click from filling the lines.
_EXAMPLES = """\b
Examples:
  broker-sim
  broker-sim --brokers 3 --port 0 --json
  broker-sim --brokers 2 --proxy"""


@click.command(epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--brokers", default=1, show_default=True, type=click.IntRange(1, 100), help="How many to run."
)
@click.option(
    "--port",
    default=6650,
    show_default=True,
    type=click.IntRange(0, 65535),
    help="The first of three for each broker: pulsar, ws, http. 0 picks free ones.",
)
@click.option("--proxy", is_flag=True, help="Let clients in only through a Pulsar Proxy.")
@click.option(
    "--listeners",
    is_flag=True,
    help='Advertise two listeners, of which only "external" can be reached.',
)
@click.option("--json", "as_json", is_flag=True, help="Print the URLs as JSON on a terminal too.")
@click.version_option(package_name="dagwatch", prog_name="broker-sim")
def main(brokers: int, port: int, proxy: bool, listeners: bool, as_json: bool) -> None:
    """Serve a simulated Pulsar cluster on 127.0.0.1 until stopped. It keeps nothing on disk."""
    logging.basicConfig(format="broker-sim: %(message)s")
    in_terminal = sys.stdout is not None and sys.stdout.isatty()
    opening = open_simulator(
        brokers=brokers, port=port, proxy=proxy, listeners=listeners, strict=False
    )
    try:
        stopped_by = trio.run(_serve, opening, as_json or not in_terminal)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        raise click.ClickException(str(error)) from None
    sys.exit(130 if stopped_by == signal.SIGINT else 0)


async def _serve(opening: AbstractAsyncContextManager[Simulator], as_json: bool) -> int:
    """Print the URLs, serve until SIGINT or SIGTERM, and return that signal's number."""
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with opening as sim:
            urls = {"url": sim.url, "pulsar_url": sim.pulsar_url, "admin_url": sim.admin_url}
            if as_json:
                click.echo(json.dumps(urls))
            else:
                click.echo("\n".join(f"{name:<11}{url}" for name, url in urls.items()))
                click.echo("Serving until Ctrl-C.", err=True)
            return await anext(signals)
