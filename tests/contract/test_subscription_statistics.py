"""How the admin service labels a subscription, and a segment's own figures."""

import pytest

from dagwatch._protocol.codes import MemberType
from tests.support.raw_consuming import (
    EARLIEST,
    by_bucket,
    first_segment,
    open_line,
    read_stats,
)


@pytest.fixture
async def line(backend, admin, topic):
    await admin.create(topic)
    async with open_line(backend.url) as line:
        yield line


def blocked_by_segment(about):
    return {int(n): share["blocked"] for n, share in about["segments"].items()}


async def test_a_subscription_keeps_its_first_mode_and_a_queue_shows_nothing_blocked(
    backend, admin, topic, line
):
    for mode in ("queue", "stream"):
        await admin.create_subscription(topic, "work", mode=mode)
    await line.publish(first_segment(topic), 1)
    await admin.split(topic, 0)
    await line.join(topic, "a")
    about = (await read_stats(backend.admin_url, topic))["subscriptions"]["work"]
    assert (about["type"], blocked_by_segment(about)) == ("QUEUE", {0: False, 1: False, 2: False})


async def test_blocked_segments_are_listed_without_a_cursor_and_only_active_ones_are_uncovered(
    backend, admin, topic, line
):
    await admin.split(topic, 0)
    await admin.split(topic, 1)
    await line.join(topic, "a")
    await line.join(topic, "a", subscription="checkpoints", consumer_type=MemberType.CHECKPOINT)
    stats = (await read_stats(backend.admin_url, topic))["subscriptions"]
    assert blocked_by_segment(stats["work"]) == dict.fromkeys([1, 2, 3, 4], True)
    assert {share["msgBacklog"] for share in stats["work"]["segments"].values()} == {0}
    assert stats["work"]["uncoveredSegmentIds"] == [2, 3, 4]
    about = stats["checkpoints"]
    assert (about["type"], about["segments"], "uncoveredSegmentIds" in about) == (
        "STREAM",
        {},
        False,
    )


async def test_a_segment_reports_each_cursor_with_its_latest_type(backend, admin, topic, line):
    segment = first_segment(topic)
    await line.publish(segment, 2, 2)
    await admin.create_subscription(topic, "unused")
    await (await line.subscribe(segment, subscription="left")).close()
    reader = await line.read(segment, EARLIEST, 1, subscription="reader", consumer_name="r")
    keyed = await line.subscribe(segment, 1, subscription="keyed", consumer_name="k", **by_bucket())
    await reader.entries(1)
    await keyed.entries(1)
    stats = await read_stats(backend.admin_url, topic, 0)
    keys = "consumerName", "availablePermits", "unackedMessages", "blockedConsumerOnUnackedMsgs"
    assert {
        name: (
            about["type"],
            about["msgBacklog"],
            [[c[k] for k in keys] for c in about["consumers"]],
        )
        for name, about in stats["subscriptions"].items()
    } == {
        "unused": ("None", 2, []),
        "left": ("Shared", 2, []),
        "reader": ("Exclusive", 2, [["r", -1, 0, False]]),
        "keyed": ("Key_Shared", 2, [["k", -1, 2, False]]),
    }
