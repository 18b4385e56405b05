"""The state that all brokers share, and every change to it.

This stands for Pulsar's metadata store, BookKeeper and load manager together. A broker keeps no
data of its own: it is a number that logs name as their owner, and topics as their controller. So a
crash loses nothing that was stored, and any other broker can take over at once.

A split, a merge or a rebucket happens in Pulsar's order, which clients must cope with:

1. The lineage gets the new segments, and each of them a log.
2. The old segments are sealed, which disconnects their producers.
3. Only after `push_delay` are the watches and the groups told of the new layout.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from .controller import Group
from .coordinator import Coordinator
from .environment import Environment
from .errors import ChangeError, ConflictError, NoSuchTopicError, RefusalError, UnprocessableError
from .lineage import Lineage, Segment
from .log import Log
from .names import namespace_of, partition_names, topic_of
from .policies import Policies, PolicyStore
from .schemas.registry import SchemaRegistry


@dataclass(eq=False)
class Topic:
    """The metadata of a scalable topic, and the groups that its controller keeps."""

    lineage: Lineage
    properties: dict[str, str]
    # The subscriptions that the admin service created, with their types.
    registered: dict[str, str] = field(default_factory=dict)
    # The number of the controller's broker. A new topic has none until something needs one.
    controller: int | None = None
    groups: dict[str, Group] = field(default_factory=dict)
    # It is only stored, as the admin service was given it. Nothing scales by itself here.
    auto_scale_policy: dict[str, object] | None = None

    @property
    def known_subscriptions(self) -> list[str]:
        """The subscriptions that the admin service created, or that have a member.

        Only these get a cursor on each new segment, and hold back pruning.
        """
        joined = [name for name, group in self.groups.items() if group.members]
        return list(dict.fromkeys([*self.registered, *joined]))


class Cluster:
    """All topics, logs, schemas and policies, and which brokers are up.

    Topics are keyed by their path, `tenant/namespace/topic`, and logs by their name with its
    scheme.
    """

    def __init__(self, brokers: int, env: Environment) -> None:
        self.env = env
        self.deduplication_by_namespace: dict[str, bool] = {}
        self.up = set(range(brokers))
        self.topics: dict[str, Topic] = {}
        self.classic_partitions: dict[str, int] = {}
        self.logs: dict[str, Log] = {}
        self.schemas = SchemaRegistry(env.clock_ms)
        self.coordinator = Coordinator(env)
        # The callbacks of the open watches, in the order of their arrival. Those under a path are
        # called when that topic changes, and those under a namespace when it gains or loses one.
        self.observers: dict[str, dict[Callable[[], None], None]] = {}
        self._policies = PolicyStore()
        # The URL of the cluster that each of these namespaces has moved to.
        self._migrations: dict[str, str] = {}
        self._brokers_in_turn = itertools.cycle(range(brokers))
        self._last_ms = 0

    def topic(self, path: str) -> Topic:
        if path not in self.topics:
            raise NoSuchTopicError(f"Scalable topic not found: topic://{path}")
        return self.topics[path]

    def lineage_for_classic_name(self, path: str) -> Lineage:
        """The layout that a watch on a classic name gets.

        It is the scalable topic's if there is one. Otherwise it is made up from the partitions,
        even if no such topic exists.
        """
        if path in self.topics:
            return self.topics[path].lineage
        synthetic = Lineage(path, self._now_ms)
        names = partition_names(path, self.classic_partitions.get(path, 0))
        synthetic.add_partitions(names, whole_ring=False)
        return synthetic

    def create(self, path: str, segments: int, properties: Mapping[str, str]) -> None:
        if path in self.topics:
            raise ConflictError(f"Scalable topic already exists: topic://{path}")
        lineage = Lineage(path, self._now_ms)
        lineage.begin(segments)
        self._add(Topic(lineage, dict(properties)))

    def create_classic(self, path: str, partitions: int) -> None:
        if path in self.classic_partitions:
            raise ConflictError("This topic already exists")
        if partitions < 0:
            raise ChangeError("The number of partitions cannot be negative")
        self._require_room(path, max(partitions, 1), ChangeError if partitions else ConflictError)
        self.classic_partitions[path] = partitions
        for name in partition_names(path, partitions):
            self._add_log(name)

    def add_partitions(self, path: str, total: int) -> None:
        """Grow a classic topic. Every partition gets the first one's durable subscriptions.

        No watch is told.
        """
        if not (before := self.classic_partitions.get(path)):
            raise ConflictError(f"Topic persistent://{path} is not the partitioned topic.")
        if total < before:
            raise UnprocessableError(
                f"Desired partitions {total} can't be less than the current partitions {before}."
            )
        self.classic_partitions[path] = total
        logs = [self.logs.get(name) or self._add_log(name) for name in self._classic_logs(path)]
        subscriptions = [name for name, cursor in logs[0].cursors.items() if cursor.durable]
        for log, subscription in itertools.product(logs, subscriptions):
            log.add_cursor(subscription)

    def set_policies(self, scope: str, changes: Mapping[str, object]) -> None:
        """Change the policies of a scope: a namespace, or a topic's name with its scheme."""
        self._policies.update(scope, changes)
        for name, log in self.logs.items():
            if scope in (log.namespace, topic_of(name)):
                log.set_policies(self.policies_of(name))

    def policies_of(self, name: str) -> Policies:
        """The policies for a topic, a segment or a partition of that name, which need not exist."""
        return self._policies.in_force(namespace_of(name), topic_of(name))

    def policies_set_on(self, scope: str) -> Mapping[str, object]:
        """The policies that a scope has of its own, without any default."""
        return self._policies.set_on(scope)

    def has_policy_anywhere(self, name: str, value: object) -> bool:
        return self._policies.has_anywhere(name, value)

    def creates_topics(self, path: str) -> bool:
        """Whether a client's use of this path may create the topic."""
        return self._policies.in_force(namespace_of(path)).auto_topic_creation

    def migrate_namespace(self, namespace: str, url: str) -> None:
        """Move a namespace to the cluster at `url`."""
        self._migrations[namespace] = url
        for log in self.logs.values():
            if log.namespace == namespace:
                log.migrate(url)

    def migrate(self, path: str) -> None:
        """Turn a classic topic into a scalable one, whose first segments follow its partitions."""
        if path in self.topics:
            raise ConflictError(f"Topic is already scalable: topic://{path}")
        names = self._classic_logs(path)
        if count := sum(len(self.logs[name].legacy_clients) for name in names if name in self.logs):
            raise ConflictError(
                f"{count} legacy v4 client connection(s) still attached to persistent://{path}"
            )
        lineage = Lineage(path, self._now_ms)
        lineage.add_partitions(names, whole_ring=True)
        lineage.begin(len(names))
        topic = Topic(lineage, {})
        self._add(topic)
        # A migration pushes its layout first and seals afterwards, unlike any other change.
        self.env.call_later(self.env.push_delay, lambda: self._seal(topic))

    def change(self, path: str, edit: Callable[[Lineage], None]) -> None:
        """Apply a split, a merge or a rebucket, in the order that the module describes."""
        topic = self.topic(path)
        edit(topic.lineage)
        self._elect(topic)
        self._create_logs(topic)
        self._seal(topic)
        self.env.call_later(self.env.push_delay, lambda: self._announce_layout(topic))

    def prune(self, path: str, segment_id: int) -> None:
        topic = self.topic(path)
        segment = topic.lineage.prune(segment_id)
        self._announce_layout(topic)
        self._delete_log(segment.name)

    def prune_drained(self, path: str) -> list[int]:
        """Prune the sealed segments that every known subscription has drained; return their ids."""
        topic, pruned = self.topic(path), []
        for segment in list(topic.lineage.segments.values()):  # parents come first
            needed = any(not self._is_drained(name, segment) for name in topic.known_subscriptions)
            if segment.sealed and not segment.parents and not needed:
                self.prune(path, segment.id)
                pruned.append(segment.id)
        return pruned

    def delete(self, path: str, *, force: bool) -> None:
        """Delete a scalable topic. Without `force`, the logs that have clients survive.

        Watches on the topic are told nothing, and those on its namespace are.
        """
        for segment in self.topic(path).lineage.segments.values():
            if segment.legacy_name is None and (force or not self.logs[segment.name].in_use):
                self._delete_log(segment.name)
        self._policies.forget(f"topic://{path}")
        self.schemas.of(path).delete(force=True)
        for group in self.topics.pop(path).groups.values():
            group.lose_controller()
        self._notify(path.rpartition("/")[0])

    def delete_classic(self, path: str) -> None:
        for name in self._classic_logs(path):
            self._delete_log(name)
        del self.classic_partitions[path]
        self._policies.forget(f"persistent://{path}")
        self.schemas.of(path).delete(force=True)

    def register(self, path: str, subscription: str, kind: str) -> None:
        """Create a subscription as the admin service does, with a cursor on each active segment."""
        topic = self.topic(path)
        topic.registered.setdefault(subscription, kind)
        for segment in topic.lineage.segments.values():
            if not segment.sealed:
                self.logs[segment.name].add_cursor(subscription)
        # Pulsar pushes the unchanged layout here, as it does on many occasions.
        self._notify(path)

    def unregister(self, path: str, subscription: str) -> None:
        """Delete a subscription. Its members are not told, and a cursor with consumers survives."""
        topic = self.topic(path)
        topic.registered.pop(subscription, None)
        if subscription in topic.groups:
            topic.groups.pop(subscription).lose_controller()
        for log in self.logs_of(path).values():
            if subscription in log.cursors and not log.cursors[subscription].consumers:
                del log.cursors[subscription]

    def group(self, topic: Topic, subscription: str) -> Group:
        if subscription not in topic.groups:
            is_drained = partial(self._is_drained, subscription)
            topic.groups[subscription] = Group(topic.lineage, is_drained, self.env)
        return topic.groups[subscription]

    def leave(self, topic: Topic, subscription: str, name: str, consumer_id: int) -> None:
        """Take a member out of its group.

        When the last one leaves, the controller forgets which segments were drained. When the last
        one is evicted, it does not.
        """
        if group := topic.groups.get(subscription):
            group.leave(name, consumer_id)
            if not group.members:
                topic.groups.pop(subscription).lose_controller()

    def logs_of(self, path: str) -> dict[int, Log]:
        """The logs of a scalable or a classic topic, by segment id."""
        if path not in self.classic_partitions:
            self.topic(path)
        segments = self.lineage_for_classic_name(path).segments
        return {n: self.logs[s.name] for n, s in segments.items() if s.name in self.logs}

    def classic_logs_of(self, path: str) -> list[Log]:
        """The logs of a classic topic, migrated or not, or the log of one partition."""
        if log := self.logs.get(f"persistent://{path}"):
            return [log]
        if path not in self.classic_partitions:
            raise NoSuchTopicError(f"Topic persistent://{path} not found")
        return [self.logs[name] for name in self._classic_logs(path) if name in self.logs]

    def log_of(self, path: str, segment_id: int) -> Log:
        logs = self.logs_of(path)
        if segment_id not in logs:
            raise ChangeError(f"Segment not found: {segment_id!r}")
        return logs[segment_id]

    def deduplicates(self, log: Log) -> bool:
        return self.deduplication_by_namespace.get(log.namespace, self.env.deduplication)

    def names_in(self, namespace: str, properties: Mapping[str, str]) -> set[str]:
        """The scalable topics of a namespace that have all of these properties."""
        return {
            f"topic://{path}"
            for path, topic in self.topics.items()
            if path.rpartition("/")[0] == namespace
            and properties.items() <= topic.properties.items()
        }

    def choose_broker(self) -> int | None:
        """The next broker in turn that is up, or None if all are down."""
        return next(n for n in self._brokers_in_turn if n in self.up) if self.up else None

    def elect_controller(self, topic: Topic, candidate: int | None = None) -> int | None:
        """Return the topic's controller. If it has none, elect `candidate` or the next broker."""
        if self._elect(topic, candidate):
            self._notify(topic.lineage.path)
        return topic.controller

    def lose_broker(self, broker: int) -> None:
        """Act on a broker's crash: its logs are unloaded, and its topics lose their controller."""
        self.up.discard(broker)
        for log in self.logs.values():
            if log.owner == broker or not self.up:
                log.unload()
        for path, topic in self.topics.items():
            if topic.controller == broker:
                self._remove_controller(topic)
                self._notify(path)

    def move_controller(self, path: str, broker: int) -> None:
        topic = self.topic(path)
        self._remove_controller(topic)
        self.elect_controller(topic, broker)

    def _remove_controller(self, topic: Topic) -> None:
        topic.controller = None
        for group in topic.groups.values():
            group.lose_controller()
        topic.groups = {name: each for name, each in topic.groups.items() if each.members}

    def _elect(self, topic: Topic, candidate: int | None = None) -> bool:
        """Elect a controller if there is none, without telling the watches. True if it did."""
        if topic.controller is not None or not self.up:
            return False
        topic.controller = self.choose_broker() if candidate is None else candidate
        for group in topic.groups.values():
            group.regain_controller()
        return True

    def _is_drained(self, subscription: str, segment: Segment) -> bool:
        """Whether a subscription has finished a sealed segment. Without a cursor it has not."""
        log = self.logs.get(segment.name)
        cursor = log.cursors.get(subscription) if log else None
        return cursor is not None and cursor.is_drained

    def _announce_layout(self, topic: Topic) -> None:
        self._notify(topic.lineage.path)
        for group in topic.groups.values():
            group.follow_layout()

    def _classic_logs(self, path: str) -> list[str]:
        if path not in self.classic_partitions:
            raise NoSuchTopicError(f"Topic does not exist: persistent://{path}")
        return partition_names(path, self.classic_partitions[path])

    def _require_room(self, path: str, count: int, refusal: type[ChangeError]) -> None:
        """Enforce `max_topics_per_namespace`, for which partitions count and segments do not."""
        namespace = namespace_of(path)
        if limit := self._policies.in_force(namespace).max_topics_per_namespace:
            existing = sum(name.startswith(f"persistent://{namespace}/") for name in self.logs)
            if existing + count > limit:
                raise refusal("Exceed maximum number of topics in namespace.")

    def _add_log(self, name: str) -> Log:
        log = self.logs[name] = Log(name, self.env)
        log.set_policies(self.policies_of(name))
        if url := self._migrations.get(log.namespace):
            log.migrate(url)
        return log

    def _delete_log(self, name: str) -> None:
        if name in self.logs:
            self.logs.pop(name).unload()

    def _add(self, topic: Topic) -> None:
        path = topic.lineage.path
        self.topics[path] = topic
        self._create_logs(topic)
        self._notify(path)
        self._notify(path.rpartition("/")[0])

    def _create_logs(self, topic: Topic) -> None:
        """Give each new segment a log, with a cursor for each known subscription."""
        for segment in topic.lineage.segments.values():
            log = self.logs.get(segment.name) or self._add_log(segment.name)
            if log.segment is not segment:
                log.segment = segment
                for subscription in topic.known_subscriptions:
                    log.add_cursor(subscription)

    def _seal(self, topic: Topic) -> None:
        for segment in topic.lineage.segments.values():
            log = self.logs.get(segment.name)
            if segment.sealed and log and log.segment is segment and not log.sealed:
                log.seal()

    def _notify(self, subject: str) -> None:
        for observer in list(self.observers.get(subject, ())):
            observer()

    def _now_ms(self) -> int:
        # Never the same twice, since clients tell a recreated topic by its time of creation.
        self._last_ms = max(self._last_ms + 1, self.env.clock_ms())
        return self._last_ms


def seek_scalable(cluster: Cluster, path: str, subscription: str, publish_ms: int) -> None:
    """Move a subscription to a publish time on every segment, as the admin service does.

    A segment that was sealed by that time is acknowledged whole instead, which disconnects no
    consumer. No cursor is created, and the controller is not told.
    """
    segments = cluster.topic(path).lineage.segments
    to_reset = []
    for n, log in cluster.logs_of(path).items():
        segment = segments[n]
        if segment.sealed_ms is not None and segment.sealed_ms <= publish_ms:
            skip_all([log], subscription)
        elif segment.legacy_name is None and segment.created_ms >= publish_ms:
            to_reset.append((log, 0))
        else:
            to_reset.append((log, publish_ms))
    _reset(to_reset, subscription)


def seek_classic(logs: Iterable[Log], subscription: str, publish_ms: int) -> None:
    """Move a subscription to a publish time on those partitions that have its cursor."""
    _reset([(log, publish_ms) for log in logs], subscription)


def skip_all(logs: Iterable[Log], subscription: str) -> None:
    """Acknowledge everything. Consumers stay attached, and keep what they have been sent."""
    for log in logs:
        if cursor := log.cursors.get(subscription):
            cursor.skip(range(cursor.acks.first_unacked, len(log.ledgers.entries)))


def _reset(times: list[tuple[Log, int]], subscription: str) -> None:
    """Seek on each log. As on Pulsar, one whose search fails does not hold back the others."""
    failures = []
    for log, publish_ms in times:
        if subscription in log.cursors:
            try:
                log.seek(subscription, publish_ms)
            except RefusalError as refusal:
                failures.append(f"{log.name}: {refusal}")
    if failures:
        raise ChangeError("; ".join(failures))
