"""DAGs written by hand, including ones that no broker should send."""

from dagwatch._protocol import schema


def segment(number, start=0, end=0xFFFF, *, sealed=False, parents=(), children=(), **more):
    fields = {"state": int(sealed), "created_at_epoch": 0, "created_at_ms": 1, **more}
    return schema.SegmentInfo(
        segment_id=number,
        hash_start=start,
        hash_end=end,
        parent_ids=parents,
        child_ids=children,
        **fields,
    )


def dag(*segments, epoch=9):
    return schema.Dag(epoch=epoch, segments=segments)


PARTITION = "persistent://public/default/orders-partition-{}".format

# By the words that the error must hold.
INVALID_DAGS = {
    "no segment is active": dag(),
    "hash 0 belongs to no": dag(segment(0, 1)),
    "hash 100 belongs to no": dag(segment(0, 0, 99), segment(1, 101)),
    "hash 65535 belongs to no": dag(segment(0, 0, 0xFFFE)),
    "hash 99 belongs to two": dag(segment(0, 0, 99), segment(1, 99)),
    "hash 0 belongs to two": dag(segment(0), segment(1)),
    "range 0 to 65536": dag(segment(0, 0, 0x10000)),
    "range 5 to 4": dag(segment(0, 5, 4, sealed=True), segment(1)),
    "listed more than once": dag(segment(0, 0, 99), segment(0, 100)),
    "cycle 0 > 0": dag(segment(0, parents=[0])),
    "form the cycle": dag(
        segment(0, sealed=True, children=[1]), segment(1, sealed=True, children=[0]), segment(2)
    ),
    "active but has children": dag(segment(0, children=[1]), segment(1, sealed=True)),
    "bucket boundaries": dag(segment(0, entry_bucket_splits=[9, 9])),
    "unknown state 7": dag(segment(0, state=7)),
    "partition 0 is missing": dag(segment(1, legacy_topic_name=PARTITION(1))),
    "names the other topic": dag(segment(0, legacy_topic_name="a/b")),
}
