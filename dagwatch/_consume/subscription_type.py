"""Which of Pulsar's subscription types a consumer uses on a segment.

    a queue consumer                               Shared
    a stream member with a segment to itself       Exclusive
    stream members that share a segment            Key_Shared, by the segment's buckets
    a stream member on a classic topic             as its `classic_mode` says

A bucket is a range of key hashes within a segment. Producers keep each batch within one bucket, so
a broker can spread whole entries among the members and still keep each key with one of them.
"""

from typing import NamedTuple

from .._protocol import schema
from .._protocol.codes import InitialPosition, KeySharedMode, SubType
from .._topic.segment import SegmentSession
from .options import ClassicMode, SubscriptionOptions


class SubscriptionType(NamedTuple):
    """A subscription type, with the hash ranges that Key_Shared needs on a scalable topic."""

    sub_type: SubType
    # All buckets of the segment, not only this member's. The broker spreads them among the members.
    buckets: tuple[tuple[int, int], ...] = ()

    @property
    def is_shared(self) -> bool:
        """Whether other consumers may get the segment's entries at the same time."""
        return self.sub_type in (SubType.SHARED, SubType.KEY_SHARED)

    def subscribe(
        self,
        session: SegmentSession,
        consumer_id: int,
        options: SubscriptionOptions,
        start: InitialPosition,
    ) -> schema.Subscribe:
        """Make the SUBSCRIBE command. `start` counts only if the segment has no cursor yet."""
        sharing = None
        if self.buckets:
            sharing = schema.KeySharedMeta(
                keySharedMode=KeySharedMode.STICKY,
                hashRanges=[schema.IntRange(start=low, end=high) for low, high in self.buckets],
                entryBucketDispatch=True,
            )
        elif self.sub_type == SubType.KEY_SHARED:
            sharing = schema.KeySharedMeta(keySharedMode=KeySharedMode.AUTO_SPLIT)
        return schema.Subscribe(
            topic=session.locate(),
            subscription=options.subscription,
            subType=self.sub_type,
            consumer_id=consumer_id,
            consumer_name=f"{options.name}-seg-{session.segment.id}",
            metadata=session.metadata,
            initialPosition=start,
            force_topic_creation=session.creates_partition,
            keySharedMeta=sharing,
        )


SHARED = SubscriptionType(SubType.SHARED)
EXCLUSIVE = SubscriptionType(SubType.EXCLUSIVE)
# On a classic topic's partitions, as classic clients subscribe.
CLASSIC_TYPES: dict[ClassicMode, SubscriptionType] = {
    "exclusive": EXCLUSIVE,
    "failover": SubscriptionType(SubType.FAILOVER),
    "key_shared": SubscriptionType(SubType.KEY_SHARED),
}


def subscription_type_for(assigned: schema.AssignedSegment) -> SubscriptionType:
    """The type for a segment that the controller has assigned to a stream member."""
    buckets = tuple((bucket.start, bucket.end) for bucket in assigned.bucket_ranges)
    return SubscriptionType(SubType.KEY_SHARED, buckets) if buckets else EXCLUSIVE
