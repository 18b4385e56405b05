"""The verbs of an operator who changes the rules, or moves things, under running clients."""

from collections.abc import Container, Mapping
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
    def create(
        self, topic: str, segments: int = 1, *, properties: Mapping[str, str] | None = None
    ) -> None:
        self._cluster.create(path_of(topic), segments, properties or {})

    @operation
    def create_classic(self, topic: str, partitions: int = 0) -> None:
        """Create a classic topic; with 0 partitions, one that is not partitioned."""
        self._cluster.create_classic(path_of(topic), partitions)

    @operation
    def migrate(self, topic: str) -> None:
        self._cluster.migrate(path_of(topic))

    @operation
    def split(self, topic: str, segment_id: int) -> None:
        self._cluster.change(path_of(topic), lambda lineage: lineage.split(segment_id))

    @operation
    def merge(self, topic: str, a: int, b: int) -> None:
        self._cluster.change(path_of(topic), lambda lineage: lineage.merge(a, b))

    @operation
    def rebucket(self, topic: str, segment_id: int, buckets: int) -> None:
        if not isinstance(buckets, int):
            raise ValueError(f"buckets must be a whole number, not {buckets!r}")
        self._cluster.change(path_of(topic), lambda lineage: lineage.rebucket(segment_id, buckets))

    @operation
    def prune(self, topic: str, segment_id: int) -> None:
        """Delete a sealed segment that has no parents left, whether or not it has been read."""
        self._cluster.prune(path_of(topic), segment_id)

    @operation
    def prune_drained(self, topic: str) -> list[int]:
        """Prune as a broker with no retention does once a minute, and return the segments' ids.

        Only a subscription that the admin service created, or that has a member now, holds a
        sealed segment back.
        """
        return self._cluster.prune_drained(path_of(topic))

    @operation
    def delete(self, topic: str) -> None:
        """Delete a scalable topic and disconnect its clients. Its watches are told nothing."""
        self._cluster.delete(path_of(topic), force=True)

    @operation
    def rollover(self, topic: str, segment_id: int) -> None:
        """Close an active segment's current ledger, unless that is empty."""
        log = self._log(topic, segment_id)
        log.require_active("roll over")
        log.ledgers.roll_over()

    @operation
    def trim(self, topic: str, segment_id: int, *, keep: int = 0) -> None:
        """Remove all of a segment's ledgers but the newest `keep` that hold entries.

        Cursors hold nothing back. They jump, and their consumers are not told.
        """
        if keep < 0:
            raise ValueError(f"keep must not be negative, not {keep!r}")
        self._log(topic, segment_id).trim(keep)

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
