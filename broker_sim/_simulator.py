"""The simulator's public face."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import get_args

from ._model.contents import Damage, damage, make_batch, read
from ._model.entry import count_messages
from ._model.log import Log, Transaction
from ._model.names import split_name
from ._model.placement import find_stray_key
from ._serving.broker import Broker
from ._serving.site import Site
from ._verbs import Actor, lasting_verb, verb

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class StoredMessage:
    key: str | None
    value: bytes | None
    properties: Mapping[str, str]
    segment_id: int


class Simulator(Actor):
    """A Pulsar cluster in memory. Get one from `open_simulator`.

    Its verbs act at once, during an outage too, and raise ValueError for what cannot be done.
    """

    def __init__(self, site: Site, brokers: list[Broker]) -> None:
        self._site, self._cluster, self._brokers = site, site.cluster, brokers

    @property
    def url(self) -> str:
        """The `ws://` or `wss://` URL of all brokers."""
        return self._url_of_all("ws")

    @property
    def pulsar_url(self) -> str:
        """The `pulsar://` or `pulsar+ssl://` URL of all brokers."""
        return self._url_of_all("pulsar")

    @property
    def admin_url(self) -> str:
        """The `http://` or `https://` URL of the first broker."""
        return self._site.urls[0]["http"]

    @property
    def violations(self) -> list[str]:
        """The rules that clients have broken. Clear it to forgive them."""
        return self._site.violations

    @verb
    def create(
        self, topic: str, segments: int = 1, *, properties: Mapping[str, str] | None = None
    ) -> None:
        self._cluster.create(_path(topic), segments, properties or {})

    @verb
    def create_classic(self, topic: str, partitions: int = 0) -> None:
        """Create a classic topic; with 0 partitions, one that is not partitioned."""
        self._cluster.create_classic(_path(topic), partitions)

    @verb
    def migrate(self, topic: str) -> None:
        self._cluster.migrate(_path(topic))

    @verb
    def split(self, topic: str, segment_id: int) -> None:
        self._cluster.change(_path(topic), lambda lineage: lineage.split(segment_id))

    @verb
    def merge(self, topic: str, a: int, b: int) -> None:
        self._cluster.change(_path(topic), lambda lineage: lineage.merge(a, b))

    @verb
    def rebucket(self, topic: str, segment_id: int, buckets: int) -> None:
        self._cluster.change(_path(topic), lambda lineage: lineage.rebucket(segment_id, buckets))

    @verb
    def prune(self, topic: str, segment_id: int) -> None:
        """Delete a sealed segment that has no parents left, whether or not it has been read."""
        self._cluster.prune(_path(topic), segment_id)

    @verb
    def prune_drained(self, topic: str) -> list[int]:
        """Prune as a broker with no retention does once a minute, and return the segments' ids.

        Only a subscription that the admin service created, or that has a member now, holds a
        sealed segment back.
        """
        return self._cluster.prune_drained(_path(topic))

    @verb
    def unload(self, topic: str, segment_id: int | None = None) -> None:
        """Close the producers and consumers of a topic or one segment, as when segments move."""
        logs = self._cluster.logs_of(_path(topic))
        for log in logs.values() if segment_id is None else [self._log(topic, segment_id)]:
            log.unload()

    @verb
    def delete(self, topic: str) -> None:
        """Delete a scalable topic and disconnect its clients. Its watches are told nothing."""
        self._cluster.delete(_path(topic), force=True)

    @verb
    def expire_token(self, token: str) -> None:
        """End the life of one of `tokens` now. Its connections are challenged within a second."""
        self._site.tokens.expire(token)

    @lasting_verb
    def outage(self, broker: int | None = None) -> Iterator[None]:
        """Crash all brokers, or the one of that number (from 0), until the block ends.

        Data and ports are kept. Segments of a crashed broker move to any that is still up.
        """
        if broker is not None and broker not in range(len(self._brokers)):
            raise ValueError(f"broker must be from 0 to {len(self._brokers) - 1}, not {broker!r}")
        with ExitStack() as outages:
            for each in self._brokers if broker is None else [self._brokers[broker]]:
                outages.enter_context(each.down())
            yield

    @lasting_verb
    def storage_failure(self, topic: str, segment_id: int) -> Iterator[None]:
        """Close one segment's producers and consumers, and refuse new ones until the block ends."""
        log = self._log(topic, segment_id)
        log.unload()
        log.storage_failures += 1
        try:
            yield
        finally:
            log.storage_failures -= 1

    @verb
    def append(
        self,
        topic: str,
        segment_id: int,
        values: Sequence[bytes | None],
        *,
        keys: Sequence[str | None] | None = None,
        publish_time: datetime | None = None,
        transaction: Transaction | None = None,
    ) -> None:
        """Store one batch in an active segment, with no producer.

        An "aborted" batch is never delivered. An "open" one holds back itself and all after it
        until `end_transactions`.
        """
        log = self._log(topic, segment_id)
        log.require_active("append to")
        if not values or not all(value is None or isinstance(value, bytes) for value in values):
            raise ValueError("values must be a list of bytes or None, with at least one item")
        keys = [None] * len(values) if keys is None else keys
        if isinstance(keys, str) or len(keys) != len(values):
            raise ValueError(f"keys must be a list as long as values, not {keys!r}")
        if (segment := log.routed_segment) and (key := find_stray_key(segment, keys)) is not None:
            raise ValueError(f"The key {key!r} does not belong to segment {segment_id}")
        if transaction not in (None, *get_args(Transaction)):
            raise ValueError(f"transaction must be None, 'aborted' or 'open', not {transaction!r}")
        publish_ms = _epoch_ms(publish_time) if publish_time else self._cluster.world.clock_ms()
        sequence_id = count_messages(log.ledgers.entries)
        log.append(make_batch(keys, values, sequence_id, publish_ms), transaction)

    @verb
    def end_transactions(self, topic: str, *, commit: bool) -> None:
        """Commit or abort every open batch of a topic, in sealed segments too."""
        for log in self._cluster.logs_of(_path(topic)).values():
            log.end_transactions(commit=commit)

    @verb
    def rollover(self, topic: str, segment_id: int) -> None:
        """Close an active segment's current ledger, unless that is empty."""
        log = self._log(topic, segment_id)
        log.require_active("roll over")
        log.ledgers.roll_over()

    @verb
    def trim(self, topic: str, segment_id: int, *, keep: int = 0) -> None:
        """Remove all of a segment's ledgers but the newest `keep` that hold entries.

        Cursors hold nothing back. They jump, and their consumers are not told.
        """
        if keep < 0:
            raise ValueError(f"keep must not be negative, not {keep!r}")
        self._log(topic, segment_id).trim(keep)

    @verb
    def corrupt(
        self, topic: str, segment_id: int, entry: int = -1, *, kind: Damage = "checksum"
    ) -> None:
        """Damage an entry for all later deliveries. `entry` indexes those stored, like a list."""
        ledgers = self._log(topic, segment_id).ledgers
        if entry not in range(-(count := len(ledgers.stored)), count):
            raise ValueError(f"Segment {segment_id} has no entry {entry!r}; it stores {count:,}")
        index = ledgers.stored[entry]
        ledgers.replace(index, damage(ledgers.entries[index].content, kind))

    @verb
    def messages(self, topic: str) -> list[StoredMessage]:
        """All that a new consumer could read now, segment by segment, parents first."""
        stored = []
        for segment_id, log in self._cluster.logs_of(_path(topic)).items():
            batches = (read(entry.content) for entry in log.ledgers.deliverable())
            for keys, values, extras in filter(None, batches):
                for index, (key, value) in enumerate(zip(keys, values, strict=True)):
                    properties = extras[index].properties if index in extras else {}
                    stored.append(StoredMessage(key, value, properties, segment_id))
        return stored

    @verb
    def backlog(self, topic: str, subscription: str) -> int:
        """How many messages a subscription has yet to acknowledge, whether delivered or not.

        A segment on which it has no cursor counts whole.
        """
        logs = self._cluster.logs_of(_path(topic)).values()
        if not any(subscription in log.cursors for log in logs):
            raise ValueError(f"Subscription not found: {subscription}")
        return sum(log.backlog(subscription) for log in logs)

    def _log(self, topic: str, segment_id: int) -> Log:
        return self._cluster.log_of(_path(topic), segment_id)

    def _url_of_all(self, scheme: str) -> str:
        authorities = (urls[scheme].partition("://")[2] for urls in self._site.urls)
        return self._site.url(scheme, ",".join(authorities))


def _path(topic: str) -> str:
    return split_name(topic)[1]


def _epoch_ms(moment: datetime) -> int:
    if moment.utcoffset() is None or moment < _EPOCH:
        raise ValueError(f"publish_time must be an aware datetime from 1970 on, not {moment!r}")
    return (moment - _EPOCH) // timedelta(milliseconds=1)
