"""One subscription on one log: who may attach to it, and when its consumers are told of the end.

A cursor stands for Pulsar's subscription together with its managed cursor. It has three parts with
different lifetimes:

- The `AckState` lasts until a seek. A durable cursor keeps it through unloads and crashes. A
  reader's cursor is not durable, and is deleted with its consumer.
- The `PendingAcks` last until their transactions end, or the log is unloaded.
- The `Dispatcher` lasts from the first consumer to the last. The first consumer decides its type,
  and a consumer that asks for another type meanwhile is refused.

A cursor is *drained* when its log is sealed and it has no backlog. Pulsar 5.0.1 then sends
REACHED_END_OF_TOPIC to all consumers, but only at these moments:

- at the seal, and when an open transaction ends;
- after each ACK;
- when permits first make it read past the last entry since the log was loaded, or since a rewind.

So a consumer that attaches to a drained cursor may never be told.
"""

from collections.abc import Iterable, Sequence

from dagwatch._protocol import schema
from dagwatch._protocol.codes import KeySharedMode, ResourceType, ServerError, SubType

from .acks import AckState
from .coordinator import State, Transaction
from .dispatchers import (
    Consumer,
    Dispatcher,
    ExclusiveDispatcher,
    MultiConsumerDispatcher,
    SharedDispatcher,
)
from .environment import LogContext, Timer
from .errors import RefusalError, topic_migrated
from .failover import FailoverDispatcher
from .key_shared import AutoSplitDispatcher, BucketDispatcher, KeySharedDispatcher
from .ledgers import Ledgers, ReadPosition
from .lineage import RING
from .pending_acks import Ack, PendingAcks


class Cursor:
    """A subscription's acknowledgements on one log, and its consumers there."""

    def __init__(
        self, ledgers: Ledgers, context: LogContext, start: ReadPosition, *, durable: bool
    ) -> None:
        self.durable = durable
        self.pending_acks = PendingAcks()
        self.acks = AckState(ledgers, start, self.pending_acks.bits)
        # The subscription type of its latest consumers since the log was loaded, for the
        # statistics.
        self.last_type: int | None = None
        # Whether a seek has left it fenced, which refuses the next SUBSCRIBE only.
        self.fenced = False
        # Whether a read has found a sealed log's end, since the log was loaded.
        self.has_read_past_end = False
        self.idle_timer = Timer(context.env)
        self._context = context
        self._dispatcher: Dispatcher | None = None
        self._mode: tuple[object, ...] = ()

    @property
    def consumers(self) -> Sequence[Consumer]:
        return self._dispatcher.consumers if self._dispatcher else ()

    @property
    def active_consumer(self) -> Consumer | None:
        return self._dispatcher.active if self._dispatcher else None

    @property
    def is_shared(self) -> bool:
        """Whether it is Shared or Key_Shared at present."""
        return isinstance(self._dispatcher, MultiConsumerDispatcher)

    @property
    def is_blocked(self) -> bool:
        """Whether the subscription as a whole has reached its limit of unacknowledged messages."""
        return isinstance(self._dispatcher, MultiConsumerDispatcher) and self._dispatcher.blocked

    @property
    def is_drained(self) -> bool:
        return self.acks.ledgers.sealed and not self.acks.backlog_entries

    @property
    def draining_buckets(self) -> int:
        return (
            self._dispatcher.draining_slots
            if isinstance(self._dispatcher, KeySharedDispatcher)
            else 0
        )

    def add(self, consumer: Consumer, command: schema.Subscribe) -> None:
        """Attach a consumer, or raise RefusalError if it does not fit with those attached."""
        if self._dispatcher is None:
            self._dispatcher, self._mode = self._new_dispatcher(command), _mode(command)
        elif _mode(command) != self._mode:
            raise RefusalError(ServerError.ConsumerBusy, "Subscription is of different type")
        elif isinstance(self._dispatcher, BucketDispatcher) and (
            _bucket_starts(command) != self._dispatcher.starts
        ):
            reason = "Consumer declares different entry-bucket boundaries than the subscription"
            raise RefusalError(ServerError.ConsumerAssignError, reason)
        limit = self._context.policies.max_consumers_per_subscription
        if command.subType != SubType.EXCLUSIVE and 0 < limit <= len(self.consumers):
            raise RefusalError(ServerError.ConsumerBusy, "Subscription reached max consumers limit")
        self._dispatcher.add(consumer)
        self.last_type = command.subType
        self.dispatch()

    def remove(self, consumer: Consumer) -> None:
        if self._dispatcher and len(self.consumers) > 1:
            self._dispatcher.remove(consumer)
            self.dispatch()
        elif self._dispatcher:
            self._dispatcher.close()
            self._dispatcher = None

    def disconnect_consumers(self) -> None:
        _disconnect(list(self.consumers))

    def seek(self, position: ReadPosition) -> None:
        _disconnect(self._dispatcher.prepare_seek() if self._dispatcher else [])
        self.move_to(position)

    def move_to(self, position: ReadPosition) -> None:
        """Move forwards or backwards, and forget all acknowledgements."""
        self.acks = AckState(self.acks.ledgers, position, self.pending_acks.bits)
        if self._dispatcher:
            self._dispatcher.restart(self.acks)

    def skip(self, indexes: Iterable[int]) -> None:
        """Acknowledge entries on the broker's own behalf. No consumer is told of the end."""
        for index in indexes:
            self.acknowledge(index, 0)
        self.dispatch()

    def follow_policies(self) -> None:
        if isinstance(self._dispatcher, MultiConsumerDispatcher):
            self._dispatcher.follow_policies()
        self.dispatch()

    def flow(self, consumer: Consumer, permits: int) -> None:
        consumer.add_permits(permits)
        if self._dispatcher and self._dispatcher.reads_for(consumer):
            self._read_more()

    def acknowledge(self, index: int, still_unacked: int) -> None:
        """Acknowledge one entry. Call `dispatch_and_notify` after the last of an ACK command."""
        (self._dispatcher or self.acks).acknowledge(index, still_unacked)

    def acknowledge_before(self, index: int) -> None:
        while self.acks.first_unacked < index:
            self.acknowledge(self.acks.first_unacked, 0)

    def fails_on_plain_part(self, index: int) -> bool:
        """Whether a plain ack of part of this entry makes Pulsar 5.0.1 close the connection."""
        return self.pending_acks.is_pending_whole(index) and self.is_shared

    def acknowledge_in(self, transaction: Transaction, acks: list[Ack]) -> None:
        """Make the acks of one command pending, or raise RefusalError. Call `dispatch` next."""
        # Pulsar records an ack before it looks for a conflict, so it hears of the end either way.
        transaction.observers[self._settle_pending_acks] = None
        try:
            self.pending_acks.add(transaction, acks, self.acks, is_shared=self.is_shared)
        except RefusalError:
            if isinstance(self._dispatcher, MultiConsumerDispatcher):
                for index in (ack.entry for ack in acks if ack.left_out is None):
                    self._dispatcher.lose(index)
            raise
        if self._dispatcher:
            for ack in acks:
                self._dispatcher.note_pending_ack(ack.entry)

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        """Handle a negative ack of those entries, or of all that the consumer has been sent."""
        if self._dispatcher:
            self._dispatcher.redeliver(consumer, indexes)
            if self.is_shared or not self._dispatcher.reads_for(consumer):
                self.dispatch()
            # A rewind clears the stuck read that `_read_more` describes.
            else:
                self.has_read_past_end = False
                self._read_more()

    def make_due(self, index: int) -> None:
        """Release a delayed entry whose time has come."""
        if isinstance(self._dispatcher, MultiConsumerDispatcher):
            self._dispatcher.make_due(index)
            self.dispatch()

    def dispatch(self) -> None:
        if self._dispatcher:
            self._dispatcher.dispatch()

    def dispatch_and_notify(self) -> None:
        """Dispatch, and with no backlog left tell the consumers of the end or of a migration."""
        self.dispatch()
        if (url := self._context.migrated_to) and not self.acks.backlog_entries:
            for consumer in list(self.consumers):
                consumer.client.send(topic_migrated(url, ResourceType.CONSUMER, consumer.id))
                consumer.disconnect()
        elif self.is_drained:
            for consumer in self.consumers:
                consumer.client.send(schema.ReachedEndOfTopic(consumer_id=consumer.id))

    def _settle_pending_acks(self) -> None:
        """Act on an END_TXN. The acks of an abort are released a moment after its reply."""
        env = self._context.env
        env.call_later(env.storage_delay, self._release_aborted_acks)
        if committed := self.pending_acks.take_ended(State.COMMITTED, self.acks):
            for ack in committed:
                if ack.is_cumulative:
                    self.acknowledge_before(ack.entry)
                self.acknowledge(ack.entry, ack.left_out or 0)
            self.dispatch_and_notify()

    def _release_aborted_acks(self) -> None:
        aborted = self.pending_acks.take_ended(State.ABORTED, self.acks)
        if self._dispatcher and aborted:
            for index in sorted({ack.entry for ack in aborted}):
                self._dispatcher.take_back(index)
            self.dispatch()

    def _read_more(self) -> None:
        """Dispatch, and tell of the end if this is the first read to find it.

        In Pulsar 5.0.1 that read stays stuck in the cursor, and no later one gets so far.
        """
        self.dispatch()
        has_permits_left = any(consumer.is_ready for consumer in self.consumers)
        if self.acks.ledgers.sealed and has_permits_left and not self.has_read_past_end:
            self.has_read_past_end = True
            self.dispatch_and_notify()

    def _new_dispatcher(self, command: schema.Subscribe) -> Dispatcher:
        acks, context, meta = self.acks, self._context, command.keySharedMeta
        if command.subType == SubType.EXCLUSIVE:
            return ExclusiveDispatcher(acks, context)
        if command.subType == SubType.SHARED:
            return SharedDispatcher(acks, context)
        if command.subType == SubType.FAILOVER:
            return FailoverDispatcher(acks, context, self._read_more)
        if _mode(command)[:2] == (SubType.KEY_SHARED, KeySharedMode.AUTO_SPLIT):
            return AutoSplitDispatcher(acks, context, keeps_order=not meta.allowOutOfOrderDelivery)
        if _mode(command) != (SubType.KEY_SHARED, KeySharedMode.STICKY, False, True):
            reason = "Key_Shared is simulated with AUTO_SPLIT and by entry bucket only"
            raise RefusalError(ServerError.NotAllowedError, reason)
        if (starts := _bucket_starts(command)) is None:
            reason = "Entry-bucket boundaries must tile the 16-bit ring"
            raise RefusalError(ServerError.UnknownError, reason)
        return BucketDispatcher(acks, context, starts)


def _disconnect(consumers: list[Consumer]) -> None:
    for consumer in consumers:
        # Otherwise each consumer would be sent the entries that the one before it gives back.
        consumer.permits = 0
    for consumer in consumers:
        consumer.disconnect()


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
    """The first hash of each bucket that a consumer declares.

    Returns None unless its ranges cover the ring in order. A broker does not compare them with the
    segment's own buckets.
    """
    ranges = command.keySharedMeta.hashRanges
    starts, afters = [each.start for each in ranges], [each.end + 1 for each in ranges]
    tiled = [0, *afters] == [*starts, RING] and all(each.start <= each.end for each in ranges)
    return starts if tiled else None
