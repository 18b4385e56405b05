"""Finds the letters that wait on a dead-letter topic.

They are those that one of its subscriptions has not acknowledged. The Java client creates no
subscription, and then all that the topic stores are waiting.
"""

import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click

from ..._admin.client import Admin
from ..._admin.stats import SubscriptionStats
from ..._admin.subscriptions import is_reader_name
from ..._client import Client, _given_or_unique
from ..._cursors.backlog import Backlog
from ..._cursors.cursor import is_held
from ..._cursors.entries import StoredMessage, options_for
from ..._dead_letters.producer import DEFAULT_SUBSCRIPTION
from ..._dead_letters.properties import TOPIC
from ..._model.errors import BrokerError, DagwatchError, TopicNotFoundError
from ..._model.names import TopicName, parse_subscription
from ..._schemas.base import Schema
from ..attaching import knows_admin
from ..connect import Cluster
from ..finding import describe_consumers, find_stats, suggest
from ..output import one_line, warn
from ..reading import report_event

_USUAL_NAME = re.compile("dead|dlq", re.IGNORECASE)


@asynccontextmanager
async def connect(cluster: Cluster) -> AsyncIterator[tuple[Client, Admin | None]]:
    """Open a client, and an admin unless its default URL could be another cluster's."""
    async with AsyncExitStack() as stack:
        admin = None
        if knows_admin(cluster):
            admin = await stack.enter_async_context(cluster.open_admin())
        yield await stack.enter_async_context(cluster.open_client(on_event=report_event)), admin


async def subscriptions_of(
    admin: Admin | None, topic: TopicName
) -> dict[str, SubscriptionStats] | str:
    """All the subscriptions of a topic by name, or the reason why they are not known.

    If there is no such topic, it fails with a message that lists those that exist.
    """
    if admin is None:
        return "no --admin-url is given"
    try:
        stats = await find_stats(admin, str(topic))
    except DagwatchError as error:
        return str(error)
    # A partition that no broker serves is one that has not been used yet.
    if not (stats.classic or all(each.served for each in stats.segments.values())):
        return "a segment's broker has not answered"
    return {name: each for name, each in stats.subscriptions.items() if not is_reader_name(name)}


@dataclass
class Letters:
    """The letters that wait in one subscription, which need not exist yet."""

    client: Client
    admin: Admin | None
    topic: TopicName
    subscription: str
    exists: bool
    backlog: Backlog

    @property
    def place(self) -> str:
        return f"{self.subscription!r} of {self.topic}" if self.exists else str(self.topic)

    @property
    def is_made_for_letters(self) -> bool:
        return self.exists and self.subscription == DEFAULT_SUBSCRIPTION

    async def require_letters(self, first_batch: list[StoredMessage]) -> None:
        """Refuse what looks like an ordinary topic, whose backlog may be long and is not ours."""
        messages = [each.message for each in first_batch if each.message]
        if messages and not (
            self.is_made_for_letters or any(TOPIC in m.properties for m in messages)
        ):
            raise click.ClickException(
                f"the messages in {self.place} are not dead letters, since they lack the property "
                f"{TOPIC}; give the dead-letter topic, and not the origin"
                + await _hint(self.admin, self.topic)
            )

    async def say_that_none_waits(self) -> None:
        warn(f"no letters wait in {self.place}{await _hint(self.admin, self.topic)}")


@asynccontextmanager
async def open_letters(
    client: Client,
    admin: Admin | None,
    topic: TopicName,
    subscription: str | None,
    *,
    schema: Schema[Any] | None = None,
    decrypt: dict[str, str] | None = None,
    only_shows: bool = False,
) -> AsyncIterator[Letters]:
    """Choose the subscription unless it is given, and fix the end up to which letters count."""
    given = None if subscription is None else parse_subscription(subscription)
    found = await subscriptions_of(admin, topic)
    # A checkpoint group keeps its position elsewhere, so nothing waits in it.
    names = [] if isinstance(found, str) else [n for n in found if found[n].mode != "checkpoint"]
    name = given or (names[0] if len(names) == 1 else DEFAULT_SUBSCRIPTION)
    if given is None and names and name not in names:
        raise click.ClickException(
            f"{topic} has the subscriptions {suggest(names, name)}; name the one in which the "
            f"letters wait with --subscription{await _hint(admin, topic)}"
        )
    options = options_for(name, _given_or_unique(None), schema, decrypt)
    async with AsyncExitStack() as stack:
        try:
            backlog = Backlog(client._pool, topic, options)
            await stack.enter_async_context(client._adopt(backlog))
        except TopicNotFoundError:
            raise click.ClickException(f"there is no {topic}") from None
        exists = backlog.has_a_cursor or name in names
        if not exists and name != DEFAULT_SUBSCRIPTION:
            others = "" if isinstance(found, str) else f"; it has {suggest(names, name) or 'none'}"
            raise click.ClickException(f"{topic} has no subscription {name!r}{others}")
        if given is None and not exists and isinstance(found, str):
            doubt = f"{topic} has no subscription {name!r}, and its others are unknown ({found})"
            if not only_shows:
                raise click.ClickException(
                    f"{doubt}; name the one in which the letters wait with --subscription, or give "
                    f"--subscription {name} to replay all that it stores"
                )
            warn(f"{doubt}; so this is all that it stores, acknowledged or not")
        if given is None and len(names) > 1:
            warn(f"{topic} has the subscriptions {suggest(names, name)}; this is about {name!r}")
        try:
            yield Letters(client, admin, topic, name, exists, backlog)
        except BrokerError as error:
            if not is_held(error):
                raise
            raise await _in_use(admin, topic, name) from None


async def _in_use(admin: Admin | None, topic: TopicName, name: str) -> click.ClickException:
    found = await subscriptions_of(admin, topic)
    consumers = () if isinstance(found, str) or name not in found else found[name].consumers
    who = one_line(describe_consumers(consumers)) if consumers else "another consumer"
    return click.ClickException(
        f"{name!r} of {topic} is in use by {who}, and a broker shows what waits there only to a "
        f"sole consumer; stop it, or let it finish{await _hint(admin, topic)}"
    )


async def _hint(admin: Admin | None, topic: TopicName) -> str:
    """The end of a sentence, for the user who may have given an origin."""
    names = []
    with suppress(DagwatchError):
        if admin is not None:
            names = [name.rpartition("/")[2] for name in await admin.topics(topic.namespace)]
    own = topic.local
    likely = [name for name in names if name.startswith(own) and _USUAL_NAME.search(name, len(own))]
    return f"; did you mean the topic {suggest(likely, own)}?" if likely else ""
