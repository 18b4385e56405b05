"""The commands by which a client finds things: lookups, partition counts and watches.

A lookup names the broker that owns a log, and gives the log an owner if it has none. A layout watch
is sent a topic's whole layout, at first and at each change. A namespace watch is sent a snapshot of
the topics' names, and then differences.
"""

from collections.abc import Callable

from dagwatch._protocol import schema
from dagwatch._protocol.codes import LookupResult, MetadataResult, SegmentState, ServerError

from .._model.cluster import Cluster
from .._model.lineage import Lineage, Segment
from .._model.names import is_namespace, without_partition
from .peer import Peer, parse_or_close


def look_up(peer: Peer, command: schema.Lookup) -> None:
    deployment, listener = peer.deployment, command.advertised_listener_name.strip()
    owner, result = find_owner(peer.cluster, command.topic, peer.broker, command.authoritative)
    reply = schema.LookupResponse(request_id=command.request_id)
    if listener and listener not in deployment.listeners:
        broker_id = deployment.internal_urls[owner]["http"].partition("://")[2]
        reply.response, reply.error = LookupResult.FAILED, ServerError.ServiceNotReady
        reply.message = f"The broker '{broker_id}' does not have '{listener}' listener configured."
    else:
        reply = schema.LookupResponse(
            request_id=command.request_id,
            response=result,
            brokerServiceUrl=peer.url_of(owner, listener),
            brokerServiceUrlTls=peer.tls_url_of(owner, listener),
            authoritative=True,
            # A standalone broker sets this flag, and the brokers of a cluster do not.
            proxy_through_service_url=len(deployment.urls) == 1
            and deployment.urls == deployment.internal_urls,
        )
    peer.send(reply)


def find_owner(
    cluster: Cluster, topic: str, asked: int, authoritative: bool
) -> tuple[int, LookupResult]:
    """What the broker `asked` answers to a lookup: the owner, or the broker to ask next.

    For a log without an owner, it picks the next broker in turn and redirects there. That broker,
    asked with `authoritative`, takes the log.
    """
    scheme, path = parse_or_close(topic)
    log = cluster.logs.get(f"{scheme}://{path}")
    # Pulsar names an owner even for a topic that does not exist.
    if log is None:
        return asked, LookupResult.CONNECT
    if log.owner is None:
        chosen = asked if authoritative else cluster.choose_broker()
        if chosen is not None and chosen != asked:
            return chosen, LookupResult.REDIRECT
        log.owner = asked
    return log.owner, LookupResult.CONNECT


def count_partitions(peer: Peer, command: schema.PartitionedMetadata) -> None:
    path = parse_or_close(command.topic)[1]
    partitions = peer.cluster.classic_partitions.get(path)
    may_create = command.metadata_auto_creation_enabled and peer.cluster.creates_topics(path)
    reply = schema.PartitionedMetadataResponse(request_id=command.request_id)
    if partitions is None and not may_create:
        reply.response, reply.error = MetadataResult.FAILED, ServerError.TopicNotFound
    else:
        reply.response, reply.partitions = MetadataResult.SUCCESS, partitions or 0
    peer.send(reply)


class Watches:
    """The layout watches and namespace watches that are open on one connection."""

    def __init__(self, peer: Peer) -> None:
        self._peer, self._cluster = peer, peer.cluster
        self._open: dict[tuple[str, int], tuple[str, Callable[[], None]]] = {}

    def watch_layout(self, command: schema.ScalableTopicLookup) -> None:
        scheme, path = parse_or_close(command.topic)
        cluster, session_id = self._cluster, command.session_id

        def refuse(code: ServerError, reason: str) -> None:
            self._peer.send(
                schema.ScalableTopicUpdate(session_id=session_id, error=code, message=reason)
            )

        def push() -> None:
            if scheme == "topic" and path not in cluster.topics:
                return  # deleted since the change
            dag = self._dag(cluster.lineage_for_classic_name(path))
            name = f"topic://{path}"
            self._peer.send(
                schema.ScalableTopicUpdate(session_id=session_id, dag=dag, resolved_topic_name=name)
            )

        if scheme not in ("topic", "persistent"):
            refuse(ServerError.NotAllowedError, f"{command.topic} cannot be a scalable topic")
            return
        missing = scheme == "topic" and path not in cluster.topics
        may_create = command.create_if_missing and cluster.creates_topics(path)
        if path != without_partition(path) or (missing and not may_create):
            refuse(ServerError.TopicNotFound, f"Scalable topic not found: topic://{path}")
            return
        if missing:
            # Pulsar creates it even if a classic topic has that name, which it then hides.
            cluster.create(path, 1, {})
        self._observe(("layout", session_id), path, push)
        push()

    def watch_namespace(self, command: schema.WatchScalableTopics) -> None:
        namespace, watch_id = command.namespace, command.watch_id
        if not is_namespace(namespace):
            code, reason = ServerError.InvalidTopicName, f"Invalid namespace: {namespace}"
            self._peer.send(
                schema.WatchScalableTopicsUpdate(watch_id=watch_id, error=code, message=reason)
            )
            return
        filters = {pair.key: pair.value for pair in command.property_filters}
        told = self._cluster.names_in(namespace, filters)

        def push_diff() -> None:
            nonlocal told
            before, told = told, self._cluster.names_in(namespace, filters)
            if told != before:
                diff = schema.TopicsDiff(added=sorted(told - before), removed=sorted(before - told))
                self._peer.send(schema.WatchScalableTopicsUpdate(watch_id=watch_id, diff=diff))

        self._observe(("namespace", watch_id), namespace, push_diff)
        snapshot = schema.TopicsSnapshot(
            topics=self._cluster.env.rng.sample(sorted(told), len(told))
        )
        self._peer.send(schema.WatchScalableTopicsUpdate(watch_id=watch_id, snapshot=snapshot))

    def close_layout(self, command: schema.ScalableTopicClose) -> None:
        self._close(("layout", command.session_id))

    def close_namespace(self, command: schema.WatchScalableTopicsClose) -> None:
        self._close(("namespace", command.watch_id))

    def close_all(self) -> None:
        for key in list(self._open):
            self._close(key)

    def _observe(self, key: tuple[str, int], subject: str, observer: Callable[[], None]) -> None:
        if key in self._open:
            # On a real broker both would go on pushing, and only the newer could be closed.
            self._peer.deployment.report(
                f"watch {key[1]} must be closed before its id is used again"
            )
            self._close(key)
        self._open[key] = subject, observer
        self._cluster.observers.setdefault(subject, {})[observer] = None

    def _close(self, key: tuple[str, int]) -> None:
        if key in self._open:
            subject, observer = self._open.pop(key)
            del self._cluster.observers[subject][observer]

    def _dag(self, lineage: Lineage) -> schema.Dag:
        # The segments are shuffled, because a real broker promises no order.
        segments = self._cluster.env.rng.sample(
            list(lineage.segments.values()), len(lineage.segments)
        )
        dag = schema.Dag(epoch=lineage.epoch, segments=map(_segment_info, segments))
        topic = self._cluster.topics.get(lineage.path)
        if topic is None:
            return dag
        if topic.controller is not None:
            dag.controller_broker_url = self._peer.url_of(topic.controller)
        for segment in segments:
            if not segment.sealed and (owner := self._cluster.logs[segment.name].owner) is not None:
                dag.segment_brokers.add(segment_id=segment.id, broker_url=self._peer.url_of(owner))
        return dag


def _segment_info(segment: Segment) -> schema.SegmentInfo:
    return schema.SegmentInfo(
        segment_id=segment.id,
        hash_start=segment.start,
        hash_end=segment.end,
        state=SegmentState.SEALED if segment.sealed else SegmentState.ACTIVE,
        parent_ids=segment.parents,
        child_ids=segment.children,
        created_at_epoch=segment.created_epoch,
        sealed_at_epoch=segment.sealed_epoch,
        created_at_ms=segment.created_ms,
        sealed_at_ms=segment.sealed_ms,
        legacy_topic_name=segment.legacy_name,
        entry_bucket_splits=segment.bucket_splits,
    )
