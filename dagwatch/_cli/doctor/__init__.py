"""`dagwatch doctor`, which only reads.

way_in.py         the steps from a host's name to a segment's broker, and the admin service
owners.py         the lookups among those steps, and the search for the controller
risks.py          the settings that can lose or repeat messages
subscriptions.py  what keeps a topic's messages, and its dead letters
cures.py          the commands to paste
report.py         findings, and how they are printed
"""

import sys

import click

from ..._model.arguments import require_seconds
from ..._model.names import TopicName, parse_namespace
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..output import examples, json_option
from ..shutdown import run


@click.command(
    epilog=examples(
        "dagwatch doctor --url pulsar://broker:6650 --admin-url http://broker:8080",
        "dagwatch doctor shop/eu/orders --config client.conf",
        "dagwatch doctor shop/eu --config client.conf --json",
    )
)
@click.argument("topic", default="public/default")
@click.option(
    "--timeout",
    default=10.0,
    metavar="SECONDS",
    show_default=True,
    help="How long to wait for each answer.",
)
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def doctor(topic: str, timeout: float, cluster: Cluster, as_json: bool) -> None:
    """Check the way to a cluster, and what can lose or repeat messages there.

    TOPIC may also be a namespace, and is public/default if left out. The settings need an admin
    URL. Each risk comes with the command that cures it, and nothing is changed. The exit status is
    1 if a step is broken or a setting is a risk.
    """
    from .cures import Cures
    from .report import Report
    from .risks import SETTINGS_CHECKS, check_settings
    from .way_in import WayIn

    async def examine() -> None:
        require_seconds("--timeout", timeout)
        name = None if topic.count("/") == 1 else TopicName.parse(topic)
        namespace = name.namespace if name else parse_namespace(topic)
        cures = Cures(cluster)
        way = WayIn(cluster, namespace, name, timeout, report, cures)
        await way.check_brokers()
        if (admin := await way.check_admin()) is None:
            report.skip(SETTINGS_CHECKS, "they need the admin service")
        elif way.missing:
            report.skip(SETTINGS_CHECKS, f"they need the {way.missing}")
        else:
            await check_settings(admin, namespace, name, timeout, report, cures)

    report = Report(as_json=as_json)
    run(examine, if_stopped="stopped; the rest was not checked")
    report.summarize()
    if report.has_failed:
        sys.exit(1)
