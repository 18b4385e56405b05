"""The operations of an administrator, who changes topics and policies under running clients."""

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
    """The part of `Simulator` that does what `pulsar-admin` and a broker's own upkeep would."""

    @operation
    def create(
        self, topic: str, segments: int = 1, *, properties: Mapping[str, str] | None = None
    ) -> None:
        """Create a scalable topic.

        Args:
            topic: A short name such as "orders", or a full one.
            segments: How many segments share its hash range at first. Their ids count from 0.
            properties: The topic's properties, by which a namespace watch can filter.

        Raises:
            ValueError: The topic exists, its name is invalid, or `segments` is not from 1 to 65536.
        """
        self._cluster.create(path_of(topic), segments, properties or {})

    @operation
    def create_classic(self, topic: str, partitions: int = 0) -> None:
        """Create a classic, `persistent://` topic.

        Args:
            topic: A short name such as "orders", or a full one.
            partitions: How many partitions it has. With 0 it is not partitioned.

        Raises:
            ValueError: The topic exists, an argument is invalid, or the namespace is at its limit.
        """
        self._cluster.create_classic(path_of(topic), partitions)

    @operation
    def migrate(self, topic: str) -> None:
        """Turn a classic topic into a scalable one.

        Its partitions become sealed segments, and as many new segments follow them.

        Raises:
            ValueError: There is no such classic topic, it is scalable already, or a client that
                does not know scalable topics is attached to it.
        """
        self._cluster.migrate(path_of(topic))

    @operation
    def split(self, topic: str, segment_id: int) -> None:
        """Seal an active segment, and give each half of its hash range to a new one.

        Its producers are closed at once, and watches get the new layout after `push_delay`.

        Raises:
            ValueError: There is no such topic or segment, or it is sealed or only one hash wide.
        """
        self._cluster.change(path_of(topic), lambda lineage: lineage.split(segment_id))

    @operation
    def merge(self, topic: str, a: int, b: int) -> None:
        """Seal the active segments with the ids `a` and `b`, and give their ranges to one new one.

        Raises:
            ValueError: The topic or a segment does not exist, one is sealed, or they are not
                adjacent.
        """
        self._cluster.change(path_of(topic), lambda lineage: lineage.merge(a, b))

    @operation
    def rebucket(self, topic: str, segment_id: int, buckets: int) -> None:
        """Seal an active segment, and give its range to a new one with that many entry buckets.

        The number of buckets is how many members of a stream can share the segment.

        Raises:
            ValueError: There is no such active segment, or `buckets` is its present number or not
                from 1 to 1024.
        """
        if not isinstance(buckets, int):
            raise ValueError(f"buckets must be a whole number, not {buckets!r}")
        self._cluster.change(path_of(topic), lambda lineage: lineage.rebucket(segment_id, buckets))

    @operation
    def prune(self, topic: str, segment_id: int) -> None:
        """Delete a sealed segment with its messages, whether or not they have been read.

        Raises:
            ValueError: There is no such topic or segment, or it is active or still has a parent.
        """
        self._cluster.prune(path_of(topic), segment_id)

    @operation
    def prune_drained(self, topic: str) -> list[int]:
        """Delete the sealed segments that are drained, as a broker without retention does.

        Pulsar does this once a minute, and the simulator only when asked. Only a subscription that
        the admin service created, or that has a member now, holds a segment back.

        Returns:
            The ids of the deleted segments, parents first.

        Raises:
            ValueError: There is no such scalable topic.
        """
        return self._cluster.prune_drained(path_of(topic))

    @operation
    def delete(self, topic: str) -> None:
        """Delete a scalable topic, and close its producers and consumers.

        As on Pulsar, the watches on its layout are told nothing.

        Raises:
            ValueError: There is no such scalable topic.
        """
        self._cluster.delete(path_of(topic), force=True)

    @operation
    def rollover(self, topic: str, segment_id: int) -> None:
        """Close an active segment's current ledger and start another, unless it is empty.

        Call it between sends to give `trim` ledgers to remove.

        Raises:
            ValueError: There is no such topic or segment, or it is sealed.
        """
        log = self._log(topic, segment_id)
        log.require_active("roll over")
        log.ledgers.roll_over()

    @operation
    def trim(self, topic: str, segment_id: int, *, keep: int = 0) -> None:
        """Remove a segment's oldest ledgers, as retention does, whether or not they were read.

        Cursors jump over the removed entries, and their consumers are not told.

        Args:
            topic: A scalable or a classic topic.
            segment_id: The segment, or the partition's number.
            keep: How many of the newest ledgers with entries stay. By default none does.

        Raises:
            ValueError: There is no such topic or segment, or `keep` is negative.
        """
        if keep < 0:
            raise ValueError(f"keep must not be negative, not {keep!r}")
        self._log(topic, segment_id).trim(keep)

    @operation
    def set_policies(self, /, where: str, **policies: object) -> None:
        """Set or lift policies of a namespace or a topic.

        A topic's own policy overrides its namespace's. Each limit counts one segment or partition.

        Args:
            where: A namespace written "tenant/namespace", or a topic that exists.
            **policies: Pulsar's names in snake case, with values in its units. None lifts a policy.

        Raises:
            ValueError: There is no such topic, or a policy is unknown or has an invalid value.

        Example:
            sim.set_policies("public/default", max_consumers_per_topic=1)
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

        A segment that was sealed by that time is acknowledged whole, and keeps its consumers. The
        controller is not told, so it does not assign again a segment that it has seen drained.

        Args:
            topic: A scalable or a classic topic.
            subscription: The subscription's name.
            to: "earliest", "latest", or a publish time as an aware datetime.

        Raises:
            ValueError: There is no such topic or subscription, `to` is invalid, or the search by
                time fails as it would on Pulsar 5.0.1.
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
        """Raise a classic topic's number of partitions to `total`.

        Every partition gets the durable subscriptions of the first. Open watches are told nothing.

        Raises:
            ValueError: There is no such partitioned topic, or it has more than `total` partitions.
        """
        if type(total) is not int:
            raise ValueError(f"total must be a whole number, not {total!r}")
        self._cluster.add_partitions(path_of(topic), total)

    @operation
    def migrate_cluster(self, namespace: str, *, to: str) -> None:
        """Move a namespace to another cluster, for good. The simulator serves nothing there.

        Producers are sent on with TOPIC_MIGRATED, and so is each consumer once its subscription has
        no backlog.

        Args:
            namespace: Written "tenant/namespace".
            to: The other cluster's `pulsar://` or `pulsar+ssl://` URL.

        Raises:
            ValueError: The namespace or the URL is malformed.
        """
        if not is_namespace(namespace):
            raise ValueError(f"namespace must be written tenant/namespace, not {namespace!r}")
        url = urlsplit(to)
        if url.scheme not in ("pulsar", "pulsar+ssl") or not url.netloc:
            raise ValueError(f"to must be a pulsar:// or pulsar+ssl:// URL, not {to!r}")
        self._cluster.migrate_namespace(namespace, to)

    def _scopes(self, where: str) -> list[str]:
        """The scopes whose policies `where` means.

        A migrated topic has two: one for its new segments, and one for its old partitions.
        """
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
