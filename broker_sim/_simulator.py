"""`Simulator`, with the operations that write, damage and read stored messages directly.

It inherits its other operations from `Administration` and `Faults`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeVar, get_args

from dagwatch._protocol.batches import encode_extras

from ._administration import Administration, epoch_ms
from ._chaos import Chaos, Fault, default_faults
from ._faults import path_of, require_one_of
from ._model.coordinator import State, Transaction
from ._model.entries import Damage, count_messages, damage, make_batch
from ._model.hashing import find_misrouted_key
from ._model.messages import read_messages
from ._operations import block_operation, operation, unrecorded_operation

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class StoredMessage:
    """A message as the simulator stores it. `Simulator.messages` returns these.

    Attributes:
        key: Its key, or None if it has none.
        value: Its payload, or None for a null value.
        properties: The properties that its producer gave it.
        segment_id: The segment that holds it, or the partition's number on a classic topic.
        encrypted: Whether `value` is ciphertext. An encrypted batch counts as one message.
        binary_key: The key if it was sent as bytes, in which case `key` is its base64.
        ordering_key: Its ordering key, or None if it has none.
        schema_version: The version of the topic's schema that it names, or None.
    """

    key: str | None
    value: bytes | None
    properties: Mapping[str, str]
    segment_id: int
    encrypted: bool = False
    binary_key: bytes | None = None
    ordering_key: bytes | None = None
    schema_version: int | None = None

    @property
    def key_bytes(self) -> bytes | None:
        """The key's own bytes: a binary key, or else the UTF-8 of `key`."""
        return (
            self.key.encode()
            if self.binary_key is None and self.key is not None
            else self.binary_key
        )


def _set_state(message: StoredMessage, state: list[Any]) -> None:
    """Load a pickle, which lacks the last fields if an earlier release wrote it."""
    StoredMessage.__init__(message, *state)


# In the class, Python 3.11.3 and earlier would replace it with that of `dataclass`.
StoredMessage.__setstate__ = _set_state  # type: ignore[attr-defined]


class Simulator(Administration):
    """A simulated Pulsar cluster. Get one from `open_simulator`.

    Give a client its `url` or `pulsar_url`, and then call its operations to change topics, inject
    faults and look at what is stored. They are synchronous, work during an outage too, and raise
    ValueError for what cannot be done. A topic is named as a client names it: "orders" is short for
    the topic of that name in public/default.

    Example:
        sim.create("orders", segments=2)
        with sim.outage():
            sim.split("orders", 0)
        values = [message.value for message in sim.messages("orders")]
    """

    @property
    def url(self) -> str:
        """The `ws://` or `wss://` URL, for dagwatch clients. It names all brokers, or the proxy."""
        return self._url_of_all("ws")

    @property
    def pulsar_url(self) -> str:
        """The `pulsar://` or `pulsar+ssl://` URL, which names all brokers, or the proxy."""
        return self._url_of_all("pulsar")

    @property
    def admin_url(self) -> str:
        """The admin service's `http://` or `https://` URL, at the first broker or the proxy.

        With `listeners` it names all brokers.
        """
        return (
            self._url_of_all("http")
            if self._deployment.listeners
            else self._deployment.urls[0]["http"]
        )

    @property
    def violations(self) -> list[str]:
        """The rules that clients have broken so far, such as sending a key to the wrong segment.

        With `strict`, any that are left at the end raise AssertionError. A test that breaks a rule
        on purpose can clear this list.
        """
        return self._deployment.violations

    @property
    def open_transactions(self) -> int:
        """How many transactions clients have begun that are neither committed nor aborted."""
        return self._call(lambda: len(self._cluster.coordinator.open_transactions))

    @property
    def history(self) -> list[tuple[float, str]]:
        """The changes and faults so far, oldest first, as `(seconds since the start, text)`."""
        return [(moment.seconds, moment.what) for moment in self._history.moments]

    @block_operation
    def chaos(
        self, topic: str, *, interval: float = 1, faults: Iterable[Fault] | None = None
    ) -> Iterator[None]:
        """Inject random faults until the `with` block ends. None of them destroys a message.

        They are drawn from the simulator's seed, and the first comes at once. At the end of the
        block all faults end too, except that silenced connections stay silent.

        Args:
            topic: The topic whose segments the faults act on.
            interval: About how many seconds lie between two faults, on average.
            faults: The names of the operations to draw from, such as `["split", "cut"]`. By default
                all that suit this simulator, except "expire_transactions".

        Raises:
            ValueError: There is no such topic, an argument is invalid, or none of the faults can be
                done now.

        Example:
            with sim.chaos("orders", interval=0.5):
                await send_many_messages()
        """
        self._cluster.logs_of(path_of(topic))
        if not (isinstance(interval, int | float) and 0 < interval < math.inf):
            raise ValueError(f"interval must be a number of seconds above 0, not {interval!r}")
        # They are sorted, because the order of a set would differ from one process to the next.
        chosen = sorted(default_faults(self) if faults is None else faults)
        if isinstance(faults, str) or not chosen:
            raise ValueError(f"faults must be a list of at least one fault's name, not {faults!r}")
        for fault in chosen:
            require_one_of("a fault", fault, get_args(Fault))
        chaos = Chaos(self, topic, chosen, interval)
        # Otherwise a short block could pass with no fault at all.
        chaos.inject_first()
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
        properties: Sequence[Mapping[str, str] | None] | None = None,
        event_times: Sequence[datetime | None] | None = None,
        publish_time: datetime | None = None,
        transaction: Literal["aborted", "open"] | None = None,
    ) -> None:
        """Store one batch in an active segment, without a producer.

        Args:
            topic: A scalable or a classic topic.
            segment_id: The segment, or the partition's number.
            values: The payload of each message, where None is a null value.
            keys: The key of each message, or None. On a scalable topic they must hash to this
                segment.
            properties: The properties of each message, or None.
            event_times: The event time of each message as an aware datetime, or None.
            publish_time: An aware datetime. By default it is now.
            transaction: An "aborted" batch is never delivered. An "open" one holds back itself and
                all after it until `end_transactions`.

        Raises:
            ValueError: There is no such active segment, a key belongs to another, the batch is too
                large, or an argument is invalid.
        """
        log = self._log(topic, segment_id)
        log.require_active("append to")
        if not values or not all(value is None or isinstance(value, bytes) for value in values):
            raise ValueError("values must be a list of bytes or None, with at least one item")
        keys = _one_for_each("keys", keys, len(values))
        fields = zip(
            _one_for_each("properties", properties, len(values)),
            _one_for_each("event_times", event_times, len(values)),
            strict=True,
        )
        extras = {index: _encode_extras(*each) for index, each in enumerate(fields)}
        if not all(key is None or isinstance(key, str) for key in keys):
            raise ValueError("keys must each be a str or None")
        if (segment := log.routed_segment) and (
            key := find_misrouted_key(segment, keys)
        ) is not None:
            raise ValueError(f"The key {key!r} does not belong to segment {segment_id}")
        if transaction not in (None, "aborted", "open"):
            raise ValueError(f"transaction must be None, 'aborted' or 'open', not {transaction!r}")
        now_ms = self._cluster.env.clock_ms()
        publish_ms = epoch_ms("publish_time", publish_time) if publish_time else now_ms
        sequence_id = count_messages(log.ledgers.entries)
        batch = make_batch(
            keys,
            values,
            sequence_id,
            publish_ms,
            extras=extras,
            max_bytes=self._cluster.env.max_message_size,
            set_partition_key=not segment,
        )
        state = State.OPEN if transaction == "open" else State.ABORTED
        log.append(batch, Transaction(state=state) if transaction else None)

    @operation
    def end_transactions(self, topic: str, *, commit: bool) -> None:
        """Commit or abort every batch that was appended as "open", in sealed segments too.

        The transactions of clients are left alone.

        Raises:
            ValueError: There is no such topic.
        """
        for log in self._cluster.logs_of(path_of(topic)).values():
            log.end_transactions(commit=commit)

    @operation
    def corrupt(
        self, topic: str, segment_id: int, entry: int = -1, *, kind: Damage = "checksum"
    ) -> None:
        """Damage a stored entry, for all its later deliveries.

        Args:
            topic: A scalable or a classic topic.
            segment_id: The segment, or the partition's number.
            entry: An index into the entries still stored, as for a list. By default the newest.
            kind: "checksum" fails the checksum, and "payload" does not decompress. "count_high",
                "count_low" and "count_zero" claim a wrong number of messages, and "size" claims to
                expand to 1 GiB. "chunked" and "encrypted" mark the entry as such. A true chunk or
                encrypted entry takes only "checksum".

        Raises:
            ValueError: There is no such entry, it is damaged already, or `kind` does not suit it.
        """
        ledgers = self._log(topic, segment_id).ledgers
        if entry not in range(-(count := len(ledgers.stored)), count):
            raise ValueError(f"Segment {segment_id} has no entry {entry!r}; it stores {count:,}")
        index = ledgers.stored[entry]
        ledgers.replace(index, damage(ledgers.entries[index].content, kind))

    @unrecorded_operation
    def messages(self, topic: str) -> list[StoredMessage]:
        """Return every message that a new consumer could read now, segment by segment.

        Parents come before their children, and chunks are put together. Damaged entries, messages
        that lack a chunk, aborted transactions and all that an open transaction holds back are left
        out.

        Raises:
            ValueError: There is no such topic.
        """
        return [
            StoredMessage(
                each.key,
                each.value,
                each.properties,
                segment_id,
                each.is_encrypted,
                each.binary_key,
                each.ordering_key,
                each.schema_version,
            )
            for segment_id, log in self._cluster.logs_of(path_of(topic)).items()
            for each in read_messages(log.ledgers.deliverable())
        ]

    @unrecorded_operation
    def backlog(self, topic: str, subscription: str) -> int:
        """Return how many messages a subscription has yet to acknowledge, delivered or not.

        A segment on which it has no cursor counts whole. The chunks of a message count as one, even
        if some are missing.

        Raises:
            ValueError: There is no such topic, or the subscription has no cursor on it.
        """
        logs = self._cluster.logs_of(path_of(topic)).values()
        if not any(subscription in log.cursors for log in logs):
            raise ValueError(f"Subscription not found: {subscription}")
        return sum(log.backlog(subscription) for log in logs)

    def _url_of_all(self, scheme: str) -> str:
        authorities = (urls[scheme].partition("://")[2] for urls in self._deployment.urls)
        return self._deployment.url(scheme, ",".join(authorities))


def _one_for_each(name: str, items: Sequence[T | None] | None, count: int) -> Sequence[T | None]:
    if items is None:
        return [None] * count
    if isinstance(items, str | Mapping) or not isinstance(items, Sized) or len(items) != count:
        raise ValueError(f"{name} must be a list as long as values, not {items!r}")
    return items


def _encode_extras(properties: object, event_time: object) -> bytes:
    pairs = {} if properties is None else properties
    if not isinstance(pairs, Mapping) or not all(
        isinstance(each, str) for each in (*pairs, *pairs.values())
    ):
        raise ValueError(f"properties must each be a mapping of str to str or None, not {pairs!r}")
    if event_time is None:
        return encode_extras(pairs, None)
    # On the wire, 0 means that there is no event time.
    if not isinstance(event_time, datetime) or not epoch_ms("event_times", event_time):
        raise ValueError(
            f"event_times must each be a datetime after 1970 began, not {event_time!r}"
        )
    return encode_extras(pairs, epoch_ms("event_times", event_time))
