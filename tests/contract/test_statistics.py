"""The admin service's figures for a topic."""

from dagwatch._protocol.codes import SubType
from tests.support.raw_consuming import by_bucket, first_segment, open_line, read_stats


def pick(document, *keys):
    return tuple(document[key] for key in keys)


async def test_the_layout_leaves_out_what_a_segment_lacks(backend, admin, topic):
    await admin.create(topic)
    await admin.split(topic, 0)
    stats = await read_stats(backend.admin_url, topic)
    broker = backend.admin_url.removeprefix("http://")
    assert (stats["controllerBroker"], stats["layout"]["epoch"]) == (broker, 1)
    parent, child = pick(stats["layout"]["segments"], "0", "1")
    keys = "state", "terminated", "entryBuckets", "ownerBroker"
    assert pick(parent, *keys, "childIds") == ("SEALED", True, 4, broker, [1, 2])
    assert pick(child, *keys, "parentIds") == ("ACTIVE", False, 2, broker, [0])
    assert (parent["name"], parent["sealedAt"][-1]) == (first_segment(topic), "Z")
    assert ("parentIds" in parent, "childIds" in child, "sealedAt" in child) == (False,) * 3


async def test_a_backlog_counts_entries_and_only_sharers_count_what_they_hold(
    backend, admin, topic
):
    await admin.create(topic)
    segment = first_segment(topic)
    async with open_line(backend.url) as line:
        await line.join(topic, "a", subscription="stream")
        ids = await line.publish(segment, 5, 5, 5)
        queue = await line.subscribe(segment, 10, subscription="queue", consumer_name="q")
        exclusive = {"subType": SubType.EXCLUSIVE, "consumer_name": "a-seg-0"}
        stream = await line.subscribe(segment, 1, subscription="stream", **exclusive)
        await line.subscribe(segment, subscription="reader", durable=False, **exclusive)
        await queue.entries(2)
        await stream.entries(1)
        await queue.ack(ids[0])
        await queue.ack(ids[1], ack_set=[0b11100])
        await admin.split(topic, 0)
        stats = (await read_stats(backend.admin_url, topic))["subscriptions"]
    keys = "type", "msgBacklog", "unackedMessages", "uncoveredSegmentIds"
    assert {name: pick(about, *keys) for name, about in stats.items()} == {
        "queue": ("QUEUE", 2, 3, [1, 2]),
        "stream": ("STREAM", 3, 0, []),
        "reader": ("QUEUE", 3, 0, [1, 2]),
    }
    keys = "msgBacklog", "unackedMessages", "blocked", "consumerCount"
    assert pick(stats["queue"]["segments"]["0"], *keys) == (2, 3, False, 1)
    assert {n: pick(about, *keys) for n, about in stats["stream"]["segments"].items()} == {
        "0": (3, 0, False, 1),
        "1": (0, 0, True, 0),
        "2": (0, 0, True, 0),
    }
    keys = "consumerName", "connected", "segmentIds", "unackedMessages", "availablePermits"
    assert [pick(each, *keys) for each in stats["queue"]["consumers"]] == [("q", True, [0], 3, 0)]
    assert [pick(each, *keys) for each in stats["stream"]["consumers"]] == [("a", True, [0], 0, -4)]


async def test_a_bucket_that_waits_for_its_old_owner_is_counted(backend, admin, topic):
    await admin.create(topic)
    segment = first_segment(topic)
    async with open_line(backend.url) as line:
        await line.publish(segment, 1, entry_hash_min=0xFFFF, entry_hash_max=0xFFFF)
        await (await line.subscribe(segment, 1, consumer_name="a", **by_bucket())).entries(1)
        await line.subscribe(segment, consumer_name="b", **by_bucket())
        stats = await read_stats(backend.admin_url, topic)
    assert stats["subscriptions"]["work"]["segments"]["0"]["drainingBuckets"] == 1
