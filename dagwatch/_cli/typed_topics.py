"""What the commands do about a topic's schema: encode by it, or warn that they pass it over."""

from contextlib import suppress

import click
import trio

from .._client import Client
from .._model.errors import ConnectError, DagwatchError, TopicNotFoundError
from .._protocol.codes import SchemaType
from .._schemas.base import SchemaInfo, type_name
from .._schemas.from_json import JsonEncoder
from .._topic.schemas import get_schema
from .output import warn

_PATIENCE_SECONDS = 5  # no warning is worth holding up the messages for longer


async def find_encoder(client: Client, topic: str) -> tuple[SchemaInfo, JsonEncoder]:
    """Return the topic's latest schema and its encoder, for `--encode`."""
    try:
        async with client.open_watch(topic) as watch:
            topic = watch.layout.topic  # a schema is asked for by the full name, with its kind
    except TopicNotFoundError as error:  # creating it is no remedy, as it would have no schema
        raise click.ClickException(str(error).partition(", or create it")[0]) from None
    if (schema := await _latest_schema(client, topic)) is None:
        raise click.ClickException(
            f"{topic} has no schema to encode by; leave out --encode to send the lines as they are"
        )
    try:
        return schema, JsonEncoder(schema)
    except (ValueError, ImportError) as error:
        raise click.ClickException(f"cannot encode by the schema of {topic}: {error}") from None


async def warn_of_unchecked_lines(client: Client, topic: str) -> None:
    """Warn unless any line of text is a value of the topic's schema."""
    kind = await _schema_type(client, topic)
    if kind is not None and kind != SchemaType.STRING:
        warn(
            f"the topic has a schema of type {type_name(kind)}, but lines are sent as they are, "
            "unchecked and with no schema version, so consumers may misread them; --encode "
            "encodes lines of JSON by that schema"
        )


async def warn_of_untyped_export(client: Client, topic: str) -> None:
    """Warn if the topic has a schema, since the export that goes to it has none."""
    if (kind := await _schema_type(client, topic)) is not None:
        warn(
            f"the topic has a schema of type {type_name(kind)}, and the export has none, "
            "so consumers may misread its messages"
        )


async def warn_of_undecoded_values(client: Client, topic: str) -> None:
    """Warn unless the topic's schema stores its values as text."""
    kind = await _schema_type(client, topic)
    if kind is not None and kind not in (SchemaType.STRING, SchemaType.JSON):
        warn(
            f"the topic has a schema of type {type_name(kind)}, but values are printed as the "
            "bytes that are stored; --json also shows them decoded"
        )


async def _schema_type(client: Client, topic: str) -> int | None:
    """Return the type of the topic's latest schema, or None if it has none or that is unknown."""
    with suppress(DagwatchError), trio.move_on_after(_PATIENCE_SECONDS):
        if schema := await _latest_schema(client, topic):
            return schema.type
    return None


async def _latest_schema(client: Client, topic: str) -> SchemaInfo | None:
    if (connection := client._pool.service.connection) is None:
        raise ConnectError(f"the connection was lost before the schema of {topic} was read")
    latest = await get_schema(connection, topic, None)
    return latest[0] if latest else None
