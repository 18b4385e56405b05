"""The simulator's public face."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from ._administration import Administration, epoch_ms
from ._chaos import Chaos, Fault, default_faults
from ._faults import path_of, require_one_of
from ._model.entries import Damage, count_messages, damage, make_batch, read
from ._model.hashing import find_misrouted_key
from ._model.log import Transaction
from ._operations import block_operation, operation, unrecorded_operation


@dataclass(frozen=True, slots=True)
class StoredMessage:
    key: str | None
    value: bytes | None
    properties: Mapping[str, str]
    segment_id: int


class Simulator(Administration):
    """A Pulsar cluster in memory. Get one from `open_simulator`.

    Its verbs act at once, during an outage too, and raise ValueError for what cannot be done.
    """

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
        """The `http://` or `https://` URL of the first broker, or of the proxy.

        With `listeners` it names all brokers.
        """
        return (
            self._url_of_all("http")
            if self._deployment.listeners
            else self._deployment.urls[0]["http"]
        )

    @property
    def violations(self) -> list[str]:
        """The rules that clients have broken. Clear it to forgive them."""
        return self._deployment.violations

    @property
    def history(self) -> list[tuple[float, str]]:
        """The verbs that have acted so far, each with its seconds since the start."""
        return [(moment.seconds, moment.what) for moment in self._history.moments]

    @block_operation
    def chaos(
        self, topic: str, *, interval: float = 1, faults: Iterable[Fault] | None = None
    ) -> Iterator[None]:
        """Draw faults from the seed: one at once, and then about one every `interval` seconds.

        `faults` names the verbs to draw from. None of them destroys a message.
        """
        self._cluster.logs_of(path_of(topic))
        if not (isinstance(interval, int | float) and 0 < interval < math.inf):
            raise ValueError(f"interval must be a number of seconds above 0, not {interval!r}")
        # Sorted, since the order of a set would differ from one process to the next.
        chosen = sorted(default_faults(self) if faults is None else faults)
        if isinstance(faults, str) or not chosen:
            raise ValueError(f"faults must be a list of at least one verb's name, not {faults!r}")
        for fault in chosen:
            require_one_of("a fault", fault, get_args(Fault))
        chaos = Chaos(self, topic, chosen, interval)
        chaos.inject_first()  # or a short block would pass with no fault at all
        chaos.start()
        try:
            yield
        finally:
            chaos.stop()

    @unrecorded_operation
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
        if not all(key is None or isinstance(key, str) for key in keys):
            raise ValueError("keys must each be a str or None")
        if (segment := log.routed_segment) and (
            key := find_misrouted_key(segment, keys)
        ) is not None:
            raise ValueError(f"The key {key!r} does not belong to segment {segment_id}")
        if transaction not in (None, *get_args(Transaction)):
            raise ValueError(f"transaction must be None, 'aborted' or 'open', not {transaction!r}")
        now_ms = self._cluster.env.clock_ms()
        publish_ms = epoch_ms("publish_time", publish_time) if publish_time else now_ms
        sequence_id = count_messages(log.ledgers.entries)
        batch = make_batch(keys, values, sequence_id, publish_ms, set_partition_key=not segment)
        log.append(batch, transaction)

    @operation
    def end_transactions(self, topic: str, *, commit: bool) -> None:
        """Commit or abort every open batch of a topic, in sealed segments too."""
        for log in self._cluster.logs_of(path_of(topic)).values():
            log.end_transactions(commit=commit)

    @operation
    def corrupt(
        self, topic: str, segment_id: int, entry: int = -1, *, kind: Damage = "checksum"
    ) -> None:
        """Damage an entry for all later deliveries. `entry` indexes those stored, like a list."""
        ledgers = self._log(topic, segment_id).ledgers
        if entry not in range(-(count := len(ledgers.stored)), count):
            raise ValueError(f"Segment {segment_id} has no entry {entry!r}; it stores {count:,}")
        index = ledgers.stored[entry]
        ledgers.replace(index, damage(ledgers.entries[index].content, kind))

    @unrecorded_operation
    def messages(self, topic: str) -> list[StoredMessage]:
        """All that a new consumer could read now, segment by segment, parents first."""
        stored = []
        for segment_id, log in self._cluster.logs_of(path_of(topic)).items():
            batches = (read(entry.content) for entry in log.ledgers.deliverable())
            for keys, values, extras in filter(None, batches):
                for index, (key, value) in enumerate(zip(keys, values, strict=True)):
                    properties = extras[index].properties if index in extras else {}
                    stored.append(StoredMessage(key, value, properties, segment_id))
        return stored

    @unrecorded_operation
    def backlog(self, topic: str, subscription: str) -> int:
        """How many messages a subscription has yet to acknowledge, whether delivered or not.

        A segment on which it has no cursor counts whole.
        """
        logs = self._cluster.logs_of(path_of(topic)).values()
        if not any(subscription in log.cursors for log in logs):
            raise ValueError(f"Subscription not found: {subscription}")
        return sum(log.backlog(subscription) for log in logs)

    def _url_of_all(self, scheme: str) -> str:
        authorities = (urls[scheme].partition("://")[2] for urls in self._deployment.urls)
        return self._deployment.url(scheme, ",".join(authorities))
