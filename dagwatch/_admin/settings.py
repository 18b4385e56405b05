"""Reads the settings that decide whether messages are lost or repeated, and where each is set.

The first of these levels that has a value counts:

    topic       Only a classic topic has policies of its own: the cluster's, then global ones.
    namespace   A tenant's administrators may read this level, and the one above.
    broker      The defaults in broker.conf, which only a superuser may read.

A level that cannot be read may hide a value, so that is an error and the next is not asked.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from .._model.errors import AuthError
from .._model.names import TopicName
from .._model.retention import Retention
from .._net.http import Response
from .._protocol.refusals import lacks_permission, permission_error
from .policies import decode_retention
from .requests import CLASSIC, NAMESPACES, AdminRequests, read_json

T = TypeVar("T")
Level: TypeAlias = Literal["topic", "namespace", "broker"]
SET_BY: dict[Level, str] = {
    "topic": "the topic's policy",
    "namespace": "the namespace's policy",
    "broker": "the broker's default",
}


@dataclass(frozen=True, slots=True)
class Setting(Generic[T]):
    """The value that is in force, and the level that sets it."""

    value: T
    level: Level


@dataclass(frozen=True, slots=True)
class Policy(Generic[T]):
    """Where a policy is, and how to read it from its route's JSON and from broker.conf."""

    route: str
    decode: Callable[[Any], T | None]
    default: Callable[[Mapping[str, str]], T]
    topic_route: str | None = None  # if it has another name there


class Quota(NamedTuple):
    """A backlog quota, in bytes or seconds. A negative limit is none."""

    limit: int
    policy: str

    @property
    def evicts(self) -> bool:
        return self.limit >= 0 and self.policy == "consumer_backlog_eviction"


def _switch(value: object) -> bool:
    return {"true": True, "false": False}[str(value).lower()]


def _default_retention(conf: Mapping[str, str]) -> Retention:
    minutes, size = conf["defaultRetentionTimeInMinutes"], conf["defaultRetentionSizeInMB"]
    return decode_retention({"retentionTimeInMinutes": minutes, "retentionSizeInMB": size})


def _quota(kind: str, limit: str, quotas: Any) -> Quota | None:
    quota = quotas.get(kind)
    return None if quota is None else Quota(int(quota[limit]), str(quota["policy"]))


def _default_size_quota(conf: Mapping[str, str]) -> Quota:
    gigabytes = float(conf["backlogQuotaDefaultLimitGB"])  # the older setting, which comes first
    limit = gigabytes * 2**30 if gigabytes > 0 else conf["backlogQuotaDefaultLimitBytes"]
    return Quota(int(limit), conf["backlogQuotaDefaultRetentionPolicy"])


def _default_age_quota(conf: Mapping[str, str]) -> Quota:
    limit = int(conf["backlogQuotaDefaultLimitSecond"])
    return Quota(limit, conf["backlogQuotaDefaultRetentionPolicy"])


RETENTION = Policy("retention", decode_retention, _default_retention)
TTL_SECONDS = Policy[int]("messageTTL", int, lambda conf: int(conf["ttlDurationDefaultInSeconds"]))
SIZE_QUOTA = Policy[Quota](
    "backlogQuotaMap", partial(_quota, "destination_storage", "limitSize"), _default_size_quota
)
AGE_QUOTA = Policy[Quota](
    "backlogQuotaMap", partial(_quota, "message_age", "limitTime"), _default_age_quota
)
EXPIRY_MINUTES = Policy[int](
    "subscriptionExpirationTime", int, lambda conf: int(conf["subscriptionExpirationTimeMinutes"])
)
DEDUPLICATION = Policy(
    "deduplication",
    _switch,
    lambda conf: _switch(conf["brokerDeduplicationEnabled"]),
    topic_route="deduplicationEnabled",
)


class SettingsReader:
    """Reads the settings of one namespace and its topics, and keeps each answer that it gets."""

    def __init__(self, admin: AdminRequests, namespace: str) -> None:
        self._admin, self._namespace = admin, namespace
        self._answers: dict[str, Response] = {}

    async def in_force(self, policy: Policy[T], classic: TopicName | None = None) -> Setting[T]:
        """Return a policy of the namespace, or of a classic topic in it."""
        places: list[tuple[Level, str]] = []
        if classic is not None:
            own = f"{CLASSIC}/{classic.path}/{policy.topic_route or policy.route}"
            places += [("topic", own), ("topic", f"{own}?isGlobal=true")]
        places.append(("namespace", f"{NAMESPACES}/{self._namespace}/{policy.route}"))
        for level, target in places:
            response = await self._get(
                target, f"the {level}'s policies", "a tenant's administrator"
            )
            if response.body and (value := read_json(response, policy.decode)) is not None:
                return Setting(value, level)
        return Setting(await self.of_the_broker(policy.default), "broker")

    async def keeps_acks_within_batches(self) -> bool:
        return await self.of_the_broker(
            lambda conf: _switch(conf["acknowledgmentAtBatchIndexLevelEnabled"])
        )

    async def of_the_broker(self, pick: Callable[[Mapping[str, str]], T]) -> T:
        """Return what `pick` takes from broker.conf. Never show the rest, which has secrets."""
        target = "/admin/v2/brokers/configuration/runtime"
        return read_json(await self._get(target, "the broker's settings", "a superuser"), pick)

    async def _get(self, target: str, what: str, who_may: str) -> Response:
        if target not in self._answers:
            try:
                self._answers[target] = await self._admin._demand("GET", target, f"reading {what}")
            except AuthError as error:
                if lacks_permission(error):  # the broker's words name only its own methods
                    raise permission_error(f"it takes {who_may} to read {what}") from None
                raise
        return self._answers[target]
