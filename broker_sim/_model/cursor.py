"""A subscription on one log: who may attach to it, and when it has reached its end."""

from collections.abc import Container, Sequence

from dagwatch._protocol import schema
from dagwatch._protocol.codes import KeySharedMode, ServerError, SubType

from .consumer import Consumer
from .dealers import BucketDealer, Dealer, ExclusiveDealer, SharedDealer, SharingDealer
from .errors import RefusalError
from .ledgers import Ledgers, Place
from .lineage import RING
from .progress import Progress


class Cursor:
    def __init__(
        self, ledgers: Ledgers, not_due: Container[int], start: Place, *, durable: bool
    ) -> None:
        self.durable = durable
        self.progress = Progress(ledgers, start)
        # That of its latest consumers, since the log was loaded.
        self.last_type: int | None = None
        # For the next SUBSCRIBE only.
        self.fenced = False
        self._not_due = not_due
        self._dealer: Dealer | None = None
        self._mode: tuple[object, ...] = ()

    @property
    def consumers(self) -> Sequence[Consumer]:
        return self._dealer.consumers if self._dealer else ()

    @property
    def is_shared(self) -> bool:
        return isinstance(self._dealer, SharingDealer)

    @property
    def is_drained(self) -> bool:
        return self.progress.ledgers.sealed and not self.progress.open_entries

    @property
    def moving_buckets(self) -> int:
        return self._dealer.moving_buckets if isinstance(self._dealer, BucketDealer) else 0

    def add(self, consumer: Consumer, command: schema.Subscribe) -> None:
        if self._dealer is None:
            self._dealer, self._mode = self._new_dealer(command), _mode(command)
        elif _mode(command) != self._mode:
            raise RefusalError(ServerError.ConsumerBusy, "Subscription is of different type")
        elif isinstance(self._dealer, BucketDealer) and (
            _bucket_starts(command) != self._dealer.starts
        ):
            reason = "Consumer declares different entry-bucket boundaries than the subscription"
            raise RefusalError(ServerError.ConsumerAssignError, reason)
        self._dealer.add(consumer)
        self.last_type = command.subType
        self.deal()

    def remove(self, consumer: Consumer) -> None:
        if self._dealer and len(self.consumers) > 1:
            self._dealer.remove(consumer)
            self.deal()
        else:
            self._dealer = None

    def evict_consumers(self) -> None:
        for consumer in self.consumers:
            consumer.permits = 0  # or each would be dealt what the one before it gives back
        for consumer in list(self.consumers):
            consumer.on_evicted()

    def move_to(self, place: Place) -> None:
        """In either direction, forgetting all acknowledgements."""
        assert not self.consumers
        self.progress = Progress(self.progress.ledgers, place)

    def flow(self, consumer: Consumer, permits: int) -> None:
        consumer.permits += permits
        self.settle()

    def acknowledge(self, index: int, still_open: int) -> None:
        """Call `settle` after the last of a command."""
        (self._dealer or self.progress).acknowledge(index, still_open)

    def acknowledge_before(self, index: int) -> None:
        while self.progress.first_open < index:
            self.acknowledge(self.progress.first_open, 0)

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        if self._dealer:
            self._dealer.redeliver(consumer, indexes)
            self.deal()

    def make_due(self, index: int) -> None:
        if isinstance(self._dealer, SharingDealer):
            self._dealer.make_due(index)
            self.deal()

    def deal(self) -> None:
        if self._dealer:
            self._dealer.deal()

    def settle(self) -> None:
        """Deal, and tell of the end. A seal, a FLOW or an ACK does that; attaching does not."""
        self.deal()
        if self.is_drained:
            for consumer in self.consumers:
                consumer.client.send(schema.ReachedEndOfTopic(consumer_id=consumer.id))

    def _new_dealer(self, command: schema.Subscribe) -> Dealer:
        if command.subType == SubType.EXCLUSIVE:
            return ExclusiveDealer(self.progress)
        if command.subType == SubType.SHARED:
            return SharedDealer(self.progress, self._not_due)
        if _mode(command) != (SubType.KEY_SHARED, KeySharedMode.STICKY, False, True):
            reason = "Only Exclusive, Shared, and Key_Shared by entry bucket are simulated"
            raise RefusalError(ServerError.NotAllowedError, reason)
        if (starts := _bucket_starts(command)) is None:
            reason = "Entry-bucket boundaries must tile the 16-bit ring"
            raise RefusalError(ServerError.UnknownError, reason)
        return BucketDealer(self.progress, self._not_due, starts)


def _mode(command: schema.Subscribe) -> tuple[object, ...]:
    """What all the consumers of a subscription must agree on."""
    if command.subType != SubType.KEY_SHARED:
        return (command.subType,)
    meta = command.keySharedMeta
    return (
        command.subType,
        meta.keySharedMode,
        meta.allowOutOfOrderDelivery,
        meta.entryBucketDispatch,
    )


def _bucket_starts(command: schema.Subscribe) -> list[int] | None:
    """None unless the ranges cover the ring in order. They need not be the segment's own."""
    ranges = command.keySharedMeta.hashRanges
    starts, afters = [each.start for each in ranges], [each.end + 1 for each in ranges]
    tiled = [0, *afters] == [*starts, RING] and all(each.start <= each.end for each in ranges)
    return starts if tiled else None
