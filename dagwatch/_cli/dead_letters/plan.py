"""Decides which letters a replay sends, where to and under which schema. It changes nothing.

A letter's origin is only a property, which anybody who may write to the dead-letter topic can set,
while the replay has the operator's rights. So an origin must be an ordinary topic of the same
tenant that exists already. A letter that cannot be sent stays, and so do the later letters of its
key, which would otherwise overtake it.
"""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

import click

from ..._admin.settings import RETENTION, SettingsReader
from ..._admin.stalls import enumerate_briefly
from ..._cursors.entries import StoredMessage
from ..._dead_letters.properties import TOPIC, Origin
from ..._model.errors import (
    AuthError,
    BrokerError,
    CorruptError,
    MessageNotFoundError,
    TopicNotFoundError,
)
from ..._model.message import Message
from ..._model.message_id import MessageId
from ..._model.names import TopicName
from ..._produce.options import ClassicHashing
from ..._schemas.base import SchemaInfo
from ..output import explain, warn
from ..progress import progress_bar
from ..topics.asking import if_permitted
from .id_set import IdSet
from .listing import shorten
from .waiting import Letters, subscriptions_of
from .writers import LetterSchemas, UnknownSchemaError


@dataclass(frozen=True)
class Request:
    """The arguments of one replay. No `ids` means all letters."""

    ids: frozenset[MessageId] = frozenset()
    to: TopicName | None = None
    all_subscriptions: bool = False
    dry_run: bool = False
    schema_version: int | None = None
    classic_hashing: ClassicHashing = "murmur3"
    as_json: bool = False


@dataclass(eq=False)
class Target:
    """A topic that letters go to.

    Attributes:
        subscriptions: All that it has, or the reason why they are not known.
        failed_in: Of the letters whose origin it is, the subscriptions that they name.
    """

    topic: TopicName
    subscriptions: list[str] | str
    is_classic: bool
    count: int = 0
    failed_in: set[str | None] = field(default_factory=set)

    def objection(self) -> str | None:
        """Why sending to it needs `--all-subscriptions`, if it does."""
        if not self.failed_in:
            return None
        if isinstance(self.subscriptions, str):
            return f"whether {self.topic} has other subscriptions is unknown ({self.subscriptions})"
        if others := [name for name in self.subscriptions if self.failed_in - {name}]:
            names = enumerate_briefly([repr(name) for name in others])
            return f"{names} of {self.topic} would get messages again that did not fail there"
        return None


class Route(NamedTuple):
    target: Target
    schema: SchemaInfo | None


@dataclass
class Plan:
    """The letters to send by their route, and the requested ones that stay by their reason."""

    routes: defaultdict[Route, IdSet] = field(default_factory=lambda: defaultdict(IdSet))
    staying: dict[str, list[MessageId]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    @property
    def count(self) -> int:
        """How many letters it sends."""
        return sum(target.count for target in self.targets)

    def route_of(self, letter_id: MessageId) -> Route | None:
        for route, ids in self.routes.items():
            if letter_id in ids:
                return route
        return None


async def make_plan(letters: Letters, request: Request) -> Plan:
    return await _Planner(letters, request).make()


class _StaysError(Exception):
    """Why a letter cannot be sent."""


class _Planner:
    def __init__(self, letters: Letters, request: Request) -> None:
        self._letters, self._request = letters, request
        self._plan = Plan()
        self._schemas = LetterSchemas(letters, request.schema_version)
        self._targets: dict[TopicName, Target | str] = {}  # a text says why there is none
        # The keys of letters that stay, each with its target unless that is unknown.
        self._stopped_keys: set[tuple[Target | None, bytes | None]] = set()
        self._unseen = set(request.ids)
        self._by_origin_id: dict[str, MessageId] = {}  # the letters of messages that were named
        self._in_a_divided_batch: MessageId | None = None

    async def make(self) -> Plan:
        request, letters, read = self._request, self._letters, 0
        if request.to is not None:
            self._targets[request.to] = await self._check_named(request.to)
        with progress_bar("read") as advance:
            async with aclosing(letters.backlog.batches()) as batches:
                async for batch in batches:
                    if not (read or (request.ids and request.to)):
                        await letters.require_letters(batch)
                    await self._add(batch)
                    advance(len(batch), read := read + len(batch))
                    if request.ids and not self._unseen:
                        break
        await self._account_for_unseen_ids()
        divided = self._in_a_divided_batch
        if divided is not None and await letters.backlog.drops_partial_acks(divided):
            raise click.ClickException(
                f"{divided} shares a batch with letters that would stay, and the broker keeps only "
                "the acks of whole batches, so the next run would send it again; replay all or "
                "none of that batch, or have acknowledgmentAtBatchIndexLevelEnabled turned on"
            )
        targets = self._targets.values()
        self._plan.targets = [each for each in targets if isinstance(each, Target) and each.count]
        return self._plan

    async def _add(self, batch: list[StoredMessage]) -> None:
        plan, ids = self._plan, self._request.ids
        named = set(map(str, self._unseen))
        sent: list[MessageId] = []
        for letter in batch:
            if not ids or letter.id in ids:
                self._unseen.discard(letter.id)
                try:
                    route = await self._route(letter)
                except (_StaysError, UnknownSchemaError) as why:
                    plan.staying.setdefault(str(why), []).append(letter.id)
                else:
                    plan.routes[route].add(letter.id)
                    sent.append(letter.id)
            elif (
                letter.message and (was := Origin.of(letter.message.properties).message_id) in named
            ):
                self._by_origin_id[was or ""] = letter.id
        if len(sent) < len(batch):
            staying = set(map(_entry_of, {each.id for each in batch}.difference(sent)))
            for letter_id in sent:
                if _entry_of(letter_id) in staying:
                    self._in_a_divided_batch = letter_id

    async def _route(self, letter: StoredMessage) -> Route:
        if (message := letter.message) is None:
            self._stopped_keys.add((None, letter.entry_key))
            fault = explain((letter.fault or "").partition("; pass a private key")[0])
            raise _StaysError(f"{shorten(fault)}, and a replay sends only what it can read")
        origin = Origin.of(message.properties)
        target = await self._target_for(origin)
        key = _routing_key(message)
        if key is not None and not self._stopped_keys.isdisjoint([(target, key), (None, key)]):
            raise _StaysError("it would overtake an earlier letter of its key that stays")
        try:
            schema = await self._schemas.find(message, origin)
        except UnknownSchemaError:
            self._stopped_keys.add((target, key))
            raise
        target.count += 1
        if target.topic == origin.topic_name:
            target.failed_in.add(origin.subscription)
        return Route(target, schema)

    async def _target_for(self, origin: Origin) -> Target:
        request, topic = self._request, origin.topic_name
        if origin.topic is None:
            if not (request.to and (request.ids or self._letters.is_made_for_letters)):
                raise _StaysError(f"it lacks the property {TOPIC}; give its id and --to TOPIC")
        elif request.to is None and topic is None:
            raise _StaysError(f"its origin '{shorten(origin.topic)}' is no topic's name; use --to")
        name = request.to or topic
        assert name is not None
        if name not in self._targets:
            self._targets[name] = await self._check_origin(name)
        if isinstance(target := self._targets[name], str):
            raise _StaysError(f"its origin {name} {target}; use --to")
        return target

    async def _check_origin(self, topic: TopicName) -> Target | str:
        """The origin as a target, or the rest of a sentence on why nothing is sent there."""
        own = self._letters.topic
        if topic == own:
            return "is the dead-letter topic itself"
        if topic.local.startswith("__") or topic.namespace == "pulsar/system":
            return "is a system topic"
        if topic.namespace.partition("/")[0] != own.namespace.partition("/")[0]:
            return "belongs to another tenant"
        try:
            target = await self._look_at(topic)
        except (TopicNotFoundError, click.ClickException):
            return "does not exist"
        except (AuthError, BrokerError) as error:
            return f"cannot be opened ({error})"
        if target.subscriptions == []:
            return "has no subscription, so the broker may delete what is sent there"
        return target

    async def _check_named(self, topic: TopicName) -> Target:
        """The target of `--to`, which must keep the messages, since their letters will be gone."""
        try:
            target = await self._look_at(topic)
        except TopicNotFoundError:
            raise click.ClickException(f"there is no {topic}") from None
        if target.subscriptions == [] and not await self._has_retention(target):
            raise click.ClickException(
                f"nothing was replayed: {topic} has no subscription and no retention that can be "
                "read, so the broker may delete what is sent there. First create a subscription "
                "with `dagwatch subscriptions create`"
            )
        return target

    async def _has_retention(self, target: Target) -> bool:
        admin, topic = self._letters.admin, target.topic
        assert admin is not None  # it has listed the subscriptions
        reader = SettingsReader(admin, topic.namespace)
        found = await if_permitted(reader.in_force(RETENTION, topic if target.is_classic else None))
        return found is not None and 0 not in found.value

    async def _look_at(self, topic: TopicName) -> Target:
        found = await subscriptions_of(self._letters.admin, topic)
        names = found if isinstance(found, str) else list(found)
        async with self._letters.client.open_watch(str(topic)) as watch:  # needs no admin service
            return Target(topic, names, watch.layout.classic)

    async def _account_for_unseen_ids(self) -> None:
        """Pass over those that are acknowledged, so that a run can be repeated. Refuse the rest."""
        letters, unknown = self._letters, []
        for message_id in sorted(self._unseen):
            try:
                await letters.client.fetch(str(letters.topic), message_id)
            except MessageNotFoundError:
                letter = self._by_origin_id.get(str(message_id))
                note = f" (the letter of that message is {letter})" if letter else ""
                unknown.append(f"{message_id}{note}")
                continue
            except CorruptError:
                pass  # it is stored all the same
            warn(f"{message_id} no longer waits in {letters.place}")
        if unknown:
            raise click.ClickException(
                f"{letters.topic} has no letter {enumerate_briefly(unknown)}; nothing was replayed"
            )


def _routing_key(message: Message[object]) -> bytes | None:
    return message.key_bytes if message.ordering_key is None else message.ordering_key


def _entry_of(message_id: MessageId) -> tuple[int, int]:
    return message_id._ledger, message_id._entry
