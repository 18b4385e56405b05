"""`dagwatch topics`, whose subcommands each make one call of `Admin`."""

import click

from .connect import ADMIN, Cluster, connects_to
from .output import examples, json_option, print_layout, print_line

_SEGMENT_ID = click.IntRange(min=0)


@click.group(epilog=examples("dagwatch topics create orders", "dagwatch topics split orders 0"))
def topics() -> None:
    """List, create, split, merge and delete scalable topics."""


@topics.command(
    "list",
    epilog=examples(
        "dagwatch topics list", "dagwatch topics list shop/eu --config client.conf --json"
    ),
)
@click.argument("namespace", default="public/default")
@connects_to(ADMIN)
@json_option
def list_(namespace: str, cluster: Cluster, as_json: bool) -> None:
    """List the topics of NAMESPACE, by default public/default."""
    for name in cluster.ask_admin(lambda admin: admin.topics(namespace)):
        print_line(name, {"topic": name}, as_json=as_json)


@topics.command(
    epilog=examples(
        "dagwatch topics create orders", "dagwatch topics create shop/eu/orders --segments 4"
    )
)
@click.argument("topic")
@click.option("--segments", default=1, show_default=True, help="How many to start with.")
@connects_to(ADMIN)
@json_option
def create(topic: str, segments: int, cluster: Cluster, as_json: bool) -> None:
    """Create TOPIC."""
    layout = cluster.ask_admin(lambda admin: admin.create(topic, segments), changes=True)
    print_layout(layout, as_json=as_json)


@topics.command(epilog=examples("dagwatch topics split orders 0"))
@click.argument("topic")
@click.argument("segment", type=_SEGMENT_ID)
@connects_to(ADMIN)
@json_option
def split(topic: str, segment: int, cluster: Cluster, as_json: bool) -> None:
    """Split the SEGMENT of that id in two."""
    layout = cluster.ask_admin(lambda admin: admin.split(topic, segment), changes=True)
    print_layout(layout, as_json=as_json)


@topics.command(epilog=examples("dagwatch topics merge orders 1 2"))
@click.argument("topic")
@click.argument("a", type=_SEGMENT_ID)
@click.argument("b", type=_SEGMENT_ID)
@connects_to(ADMIN)
@json_option
def merge(topic: str, a: int, b: int, cluster: Cluster, as_json: bool) -> None:
    """Merge the neighbouring segments A and B."""
    layout = cluster.ask_admin(lambda admin: admin.merge(topic, a, b), changes=True)
    print_layout(layout, as_json=as_json)


@topics.command(epilog=examples("dagwatch topics delete orders --admin-url http://broker:8080"))
@click.argument("topic")
@connects_to(ADMIN)
@json_option
def delete(topic: str, cluster: Cluster, as_json: bool) -> None:
    """Delete TOPIC with all its messages, and disconnect its clients."""
    cluster.ask_admin(lambda admin: admin.delete(topic), changes=True)
    print_line(f"deleted {topic}", {"deleted": topic}, as_json=as_json)
