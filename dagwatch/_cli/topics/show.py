"""`dagwatch topics show`, which puts what the admin service knows of a topic on one screen."""

import json
from dataclasses import dataclass
from typing import Any

import click

from ..._admin.client import Admin
from ..._admin.settings import RETENTION, SettingsReader
from ..._model.errors import TopicNotFoundError
from ..._model.layout import Layout
from ..._model.names import TopicName
from ..._model.schema_version import SchemaVersion
from ..connect import ADMIN, Cluster, connects_to
from ..finding import find_stats
from ..output import examples, format_count, format_table, hash_range, json_option, segment_facts
from .asking import if_permitted
from .retention import Kept

_DENIED = "this role may not read it"
_NO_RETENTION = {"retention": None, "retention_set_by": None}


@dataclass(kw_only=True)
class _Details:
    """What is known of a topic. A classic one has partitions, and a scalable one a layout."""

    name: str
    partitions: int | None = None
    layout: Layout | None = None
    properties: dict[str, str] | None = None
    # Each of the following is None if the role may not read it.
    auto_scaling: bool | None = None
    retention: Kept | None = None
    schemas: list[SchemaVersion] | None = None
    backlogs: dict[str, int] | None = None


@click.command(
    epilog=examples("dagwatch topics show orders", "dagwatch topics show shop/eu/orders --json")
)
@click.argument("topic")
@connects_to(ADMIN)
@json_option
def show(topic: str, cluster: Cluster, as_json: bool) -> None:
    """Show TOPIC's settings, segments and subscriptions."""
    details = cluster.ask_admin(lambda admin: _fetch(admin, topic))
    click.echo(json.dumps(_facts(details)) if as_json else _describe(details))


async def _fetch(admin: Admin, topic: str) -> _Details:
    name = TopicName.parse(topic)
    try:
        details = _Details(name=str(name), layout=await admin.layout(topic))
    except TopicNotFoundError:
        details = _Details(name=name.classic, partitions=await admin._classic_partitions(name))
        if details.partitions is None:
            await find_stats(admin, topic)  # for its error, which lists the topics that exist
            raise
    else:
        details.properties = await admin._properties(name)
        details.auto_scaling = await if_permitted(admin.auto_scaling(topic))
    reader = SettingsReader(admin, name.namespace)
    if setting := await if_permitted(reader.in_force(RETENTION, None if details.layout else name)):
        details.retention = Kept(setting.value, setting.level)
    details.schemas = await if_permitted(admin.schemas(topic))
    details.backlogs = await if_permitted(admin.backlog(topic))
    return details


def _facts(details: _Details) -> dict[str, Any]:
    layout, schemas = details.layout, details.schemas
    return {
        "topic": details.name,
        "classic": layout is None,
        "partitions": details.partitions,
        "epoch": layout and layout.epoch,
        "segments": layout and segment_facts(layout),
        "properties": details.properties,
        "auto_scaling": details.auto_scaling,
        **(details.retention.facts() if details.retention else _NO_RETENTION),
        "schemas": schemas and [{"version": each.version, "type": each.type} for each in schemas],
        "backlog": details.backlogs,
    }


def _describe(details: _Details) -> str:
    rows = [["topic", details.name]]
    if details.layout is None:
        rows += [["kind", f"classic, partitions: {details.partitions or 'none'}"]]
    else:
        scaling = {True: "on", False: "off", None: _DENIED}[details.auto_scaling]
        rows += [["kind", f"scalable, epoch {details.layout.epoch}"], ["auto-scaling", scaling]]
    rows += [["retention", str(details.retention or _DENIED)], ["schema", _schema(details.schemas)]]
    rows += [["property", f"{k}={v}"] for k, v in sorted((details.properties or {}).items())]
    if not details.backlogs:
        rows += [["subscriptions", _DENIED if details.backlogs is None else "none"]]
    tables = [format_table(rows)]
    if details.layout:
        tables.append(_segment_table(details.layout))
    if details.backlogs:
        rows = [[name, format_count(n)] for name, n in sorted(details.backlogs.items())]
        tables.append(format_table([["SUBSCRIPTION", "BACKLOG"], *rows], right=[1]))
    return "\n\n".join(tables)


def _schema(versions: list[SchemaVersion] | None) -> str:
    if not versions:
        return _DENIED if versions is None else "none"
    return f"{versions[-1].type}, version {versions[-1].version}"


def _segment_table(layout: Layout) -> str:
    rows = [
        [
            str(segment.id),
            "partition" if segment._is_partition else hash_range(segment),
            "sealed" if segment.sealed else "active",
            " ".join(map(str, segment.parents)) or "-",
        ]
        for segment in layout.segments.values()
    ]
    return format_table([["SEGMENT", "RANGE", "STATE", "PARENTS"], *rows], right=[0])
