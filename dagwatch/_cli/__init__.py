"""The `dagwatch` command."""

import click

from .._model.version import __version__
from .common import examples
from .consume import consume
from .demo import demo
from .lag import lag
from .produce import produce
from .program import Program
from .subscriptions import subscriptions
from .topics import topics
from .watch import watch


@click.group(
    cls=Program,
    epilog=examples(
        "dagwatch demo",
        "dagwatch watch orders --config client.conf",
        'eval "$(_DAGWATCH_COMPLETE=bash_source dagwatch)"  # completion in bash',
    ),
    commands=[consume, demo, lag, produce, subscriptions, topics, watch],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="dagwatch")
def main() -> None:
    """Watch, change, write and read Apache Pulsar 5 scalable topics. Try `dagwatch demo` first."""
