"""`dagwatch topics`."""

import click

from .common import admin_options, ask_admin, print_layout, print_line

_SEGMENT_ID = click.IntRange(min=0)


@click.group()
def topics() -> None:
    """List, create, split, merge and delete scalable topics."""


@topics.command("list")
@click.argument("namespace", default="public/default")
@admin_options
def list_(namespace: str, admin_url: str, as_json: bool) -> None:
    """List the topics of NAMESPACE, by default public/default."""
    for name in ask_admin(admin_url, lambda admin: admin.topics(namespace)):
        print_line(name, {"topic": name}, as_json=as_json)


@topics.command()
@click.argument("topic")
@click.option("--segments", default=1, show_default=True, help="How many to start with.")
@admin_options
def create(topic: str, segments: int, admin_url: str, as_json: bool) -> None:
    """Create TOPIC."""
    print_layout(ask_admin(admin_url, lambda admin: admin.create(topic, segments)), as_json=as_json)


@topics.command()
@click.argument("topic")
@click.argument("segment", type=_SEGMENT_ID)
@admin_options
def split(topic: str, segment: int, admin_url: str, as_json: bool) -> None:
    """Split the SEGMENT of that id in two."""
    print_layout(ask_admin(admin_url, lambda admin: admin.split(topic, segment)), as_json=as_json)


@topics.command()
@click.argument("topic")
@click.argument("a", type=_SEGMENT_ID)
@click.argument("b", type=_SEGMENT_ID)
@admin_options
def merge(topic: str, a: int, b: int, admin_url: str, as_json: bool) -> None:
    """Merge the neighbouring segments A and B."""
    print_layout(ask_admin(admin_url, lambda admin: admin.merge(topic, a, b)), as_json=as_json)


@topics.command()
@click.argument("topic")
@admin_options
def delete(topic: str, admin_url: str, as_json: bool) -> None:
    """Delete TOPIC with all its messages, and disconnect its clients."""
    ask_admin(admin_url, lambda admin: admin.delete(topic))
    print_line(f"deleted {topic}", {"deleted": topic}, as_json=as_json)
