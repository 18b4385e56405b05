"""The `dagwatch` command.

Each command has a module or a package of its name, but `export` and `import` are in `exports`, and
`lag` and `watch` in `monitoring`. They share these:

    connect.py       the connection options, and the client or admin that they open
    client_conf.py   Pulsar's client.conf
    credentials.py   token files, certificates and OAuth 2 parameters
    input.py         files, lines, durations and times
    output.py        errors, layouts and tables
    reading.py       --start, --until and --decrypt, a consumer's batches, and its events
    showing.py       a message as text and as JSON
    json_values.py   the JSON form of a decoded value
    streams.py       bulk data to and from files and pipes
    progress.py      the progress bar
    sending.py       the options of the commands that send
    copying.py       the producer that sends stored messages again
    attaching.py     a look at a subscription, and who is in its way
    typed_topics.py  encoding by a topic's schema, and the warnings without that
    finding.py       topics and subscriptions by name, and what exists instead
    units.py         durations and sizes for people
    shutdown.py      the event loop, and what a signal does to it

The exit status is 0 on success, 1 on a failure and 2 on wrong usage. Only a bug shows a traceback.
"""

import errno
import io
import os
import sys
from typing import Any

import click

from .._model.version import __version__
from .consume import consume
from .dead_letters import dead_letters
from .demo import demo
from .doctor import doctor
from .exports.export import export
from .exports.import_ import import_
from .monitoring.lag import lag
from .monitoring.watch import watch
from .output import examples, explain, flush_or_discard, reword
from .produce import produce
from .schemas import schemas
from .subscriptions import subscriptions
from .topics import topics


class Program(click.Group):
    """The group of all commands. It turns what any of them raises into a message and a status."""

    def invoke(self, ctx: click.Context) -> Any:
        _prepare_streams()
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # before or after the work that `Shutdown` covers
            sys.exit(130)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.ClickException as error:
            reword(error)
            raise
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click ends quietly
            flush_or_discard()
            raise click.ClickException(explain(error)) from None


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks


@click.group(
    cls=Program,
    epilog=examples(
        "dagwatch demo",
        "dagwatch watch orders --config client.conf",
        'eval "$(_DAGWATCH_COMPLETE=bash_source dagwatch)"  # completion in bash',
    ),
    commands=[
        consume,
        dead_letters,
        demo,
        doctor,
        export,
        import_,
        lag,
        produce,
        schemas,
        subscriptions,
        topics,
        watch,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="dagwatch")
def main() -> None:
    """Watch, change, write and read Apache Pulsar 5 scalable topics. Try `dagwatch demo` first."""
