"""`dagwatch schemas`, which shows the versions of a topic's schema."""

import json
from contextlib import suppress
from typing import Any

import click

from .._admin.stalls import enumerate_briefly
from .._model.names import TopicName
from .._model.schema_version import SchemaVersion
from .connect import ADMIN, Cluster, connects_to
from .output import examples, format_table, json_option, one_line, warn


@click.group(epilog=examples("dagwatch schemas list orders", "dagwatch schemas show orders"))
def schemas() -> None:
    """Show the schemas of a scalable or a classic topic."""


@schemas.command("list", epilog=examples("dagwatch schemas list orders"))
@click.argument("topic")
@connects_to(ADMIN)
@json_option
def list_(topic: str, cluster: Cluster, as_json: bool) -> None:
    """List the versions of TOPIC's schema, oldest first."""
    versions = cluster.ask_admin(lambda admin: admin.schemas(topic))
    if not versions:
        warn(_no_schema(topic))
    elif as_json:
        for each in versions:
            click.echo(json.dumps(_facts(each)))
    else:
        rows = [[str(each.version), each.type, *_outline(each)] for each in versions]
        click.echo(format_table([["VERSION", "TYPE", "NAME", "FIELDS"], *rows], right=[0]))


@schemas.command(
    epilog=examples("dagwatch schemas show orders", "dagwatch schemas show orders 0 --json")
)
@click.argument("topic")
@click.argument("version", type=click.IntRange(min=0), required=False)
@connects_to(ADMIN)
@json_option
def show(topic: str, version: int | None, cluster: Cluster, as_json: bool) -> None:
    """Print the definition of one VERSION of TOPIC's schema, by default the latest.

    Its number and type go to standard error, so the output can be saved as an .avsc file.
    """
    versions = {v.version: v for v in cluster.ask_admin(lambda admin: admin.schemas(topic))}
    if not versions:
        raise click.ClickException(_no_schema(topic))
    found = versions.get(max(versions) if version is None else version)
    if found is None:
        listed = enumerate_briefly([str(n) for n in sorted(versions, reverse=True)])
        raise click.ClickException(f"{topic} has no schema version {version}; it has {listed}")
    if as_json:
        click.echo(json.dumps(_facts(found)))
        return
    warn(one_line(f"version {found.version}: {found.type}"))
    for name, value in sorted(found.properties.items()):
        warn(one_line(f"  {name}={value}"))
    if found.definition:
        click.echo(_indented(found.definition))


def _no_schema(topic: str) -> str:
    return f"{TopicName.parse(topic).path} has no schema"


def _facts(version: SchemaVersion) -> dict[str, Any]:
    return {
        "version": version.version,
        "type": version.type,
        "definition": version.definition,
        "properties": dict(version.properties),
    }


def _outline(version: SchemaVersion) -> tuple[str, str]:
    """Return the name and the fields of a record, by which one tells the versions apart."""
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        record = json.loads(version.definition)
        if "rootMessageTypeName" in record:
            return str(record["rootMessageTypeName"]), "-"
        return str(record["name"]), ", ".join(str(field["name"]) for field in record["fields"])
    return "-", "-"


def _indented(definition: str) -> str:
    """Lay a definition out for reading. What is not printable is escaped, as JSON if it is that."""
    try:
        text = json.dumps(json.loads(definition), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        return one_line(definition)
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
