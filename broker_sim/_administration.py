"""The verbs of an operator who changes the rules, or moves things, under running clients."""

from collections.abc import Container
from datetime import UTC, datetime, timedelta
from typing import Literal
from urllib.parse import urlsplit

from ._faults import Faults, path_of
from ._model.cluster import seek_classic, seek_scalable
from ._model.errors import NoSuchTopicError
from ._model.names import is_namespace
from ._operations import operation

_EPOCH = datetime.fromtimestamp(0, UTC)
_NAMED_TIMES = {"earliest": 0, "latest": 2**63 - 1}


class Administration(Faults):
    @operation
    def set_policies(self, /, where: str, **policies: object) -> None:
        """Set policies of a namespace, written "tenant/namespace", or of a topic that exists.

        The keywords are Pulsar's names in snake case, as in `max_consumers_per_topic=1`, and the
        values are in its units. None lifts a policy. A topic's own overrides its namespace's.
        """
        if not policies:
            raise ValueError("set_policies needs a policy, such as max_consumers_per_topic=1")
        for scope in self._scopes(where):
            self._cluster.set_policies(scope, policies)

    @operation
    def seek(
        self, topic: str, subscription: str, to: Literal["earliest", "latest"] | datetime
    ) -> None:
        """Move a subscription as the admin service does, which closes its consumers.

        `to` may be a publish time. A segment that was sealed by then keeps its consumers. The
        controller is not told, so it deals no segment again that it has seen drained.
        """
        if not (isinstance(to, datetime) or to in ("earliest", "latest")):
            raise ValueError(f"to must be 'earliest', 'latest' or a datetime, not {to!r}")
        publish_ms = epoch_ms("to", to) if isinstance(to, datetime) else _NAMED_TIMES[to]
        path = path_of(topic)
        logs = self._cluster.logs_of(path).values()
        if not any(subscription in log.cursors for log in logs):
            raise ValueError(f"Subscription not found: {subscription}")
        if path in self._cluster.topics:
            seek_scalable(self._cluster, path, subscription, publish_ms)
        else:
            seek_classic(logs, subscription, publish_ms)

    @operation
    def add_partitions(self, topic: str, total: int) -> None:
        """Raise a classic topic's number of partitions to `total`. Its watches are told nothing."""
        if type(total) is not int:
            raise ValueError(f"total must be a whole number, not {total!r}")
        self._cluster.add_partitions(path_of(topic), total)

    @operation
    def migrate_cluster(self, namespace: str, *, to: str) -> None:
        """Move a namespace to the cluster at the URL `to`, for good. Nothing is served there.

        Producers are sent on with TOPIC_MIGRATED, and so is each consumer once its subscription
        has no backlog.
        """
        if not is_namespace(namespace):
            raise ValueError(f"namespace must be written tenant/namespace, not {namespace!r}")
        url = urlsplit(to)
        if url.scheme not in ("pulsar", "pulsar+ssl") or not url.netloc:
            raise ValueError(f"to must be a pulsar:// or pulsar+ssl:// URL, not {to!r}")
        self._cluster.migrate_namespace(namespace, to)

    def _scopes(self, where: str) -> list[str]:
        """A migrated topic has two: its new segments, and its old partitions."""
        if is_namespace(where):
            return [where]
        path, cluster = path_of(where), self._cluster
        known: dict[str, Container[str]] = {
            "topic": cluster.topics,
            "persistent": cluster.classic_partitions,
        }
        if scopes := [f"{scheme}://{path}" for scheme, paths in known.items() if path in paths]:
            return scopes
        raise NoSuchTopicError(f"Topic not found: {path}; create it, or name its namespace")


def epoch_ms(name: str, moment: datetime) -> int:
    if moment.utcoffset() is None or moment < _EPOCH:
        raise ValueError(f"{name} must be an aware datetime from 1970 on, not {moment!r}")
    return (moment - _EPOCH) // timedelta(milliseconds=1)
