"""How a subscription attaches to a segment."""

from typing import NamedTuple

from .._protocol import schema
from .._protocol.codes import InitialPosition, KeySharedMode, SubType
from .._topic.segment import SegmentSession
from .options import ClassicMode, SubscriptionOptions


class SubscriptionType(NamedTuple):
    sub_type: SubType
    # Those of the whole segment. The broker spreads them among the members that share it.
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
CLASSIC_CLAIMS: dict[ClassicMode, SubscriptionType] = {
    "exclusive": EXCLUSIVE,
    "failover": SubscriptionType(SubType.FAILOVER),
    "key_shared": SubscriptionType(SubType.KEY_SHARED),
}


def claim_for(assigned: schema.AssignedSegment) -> SubscriptionType:
    buckets = tuple((bucket.start, bucket.end) for bucket in assigned.bucket_ranges)
    return SubscriptionType(SubType.KEY_SHARED, buckets) if buckets else EXCLUSIVE
