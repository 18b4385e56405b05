"""What `dagwatch lag` makes of a broker's figures."""

import pytest

from dagwatch._admin.stalls import enumerate_briefly, explain_stalls
from dagwatch._admin.stats import (
    AttachedConsumer,
    ConsumerStats,
    Cursor,
    SegmentStats,
    SubscriptionStats,
    SubscriptionType,
    TopicStats,
)

ALONE = {0: ()}
SPLIT = {0: (), 1: (0,), 2: (0,)}
MERGED = {0: (), 1: (), 2: (0, 1)}
CHAIN = {0: (), 1: (0,), 2: (1,)}

NOBODY = "no consumer is connected"
POLL = "waits for the controller's next drain poll"


def member(name, *segments, connected=True):
    return ConsumerStats(name, frozenset(segments), connected)


def explain(parents, mode, cursors, *members, blocked=(), unserved=()):
    """A cursor may be given as just its backlog."""
    sealed = {parent for listed in parents.values() for parent in listed}
    segments = {n: SegmentStats(n, n in sealed, parents[n], n not in unserved) for n in parents}
    cursors = {n: Cursor(c) if isinstance(c, int) else c for n, c in cursors.items()}
    subscription = SubscriptionStats("s", mode, cursors, members, frozenset(blocked))
    stats = TopicStats("t", segments, {"s": subscription})
    return list(explain_stalls(stats, subscription).values())


def test_a_stream_has_a_parent_gate_even_before_anyone_joins_and_a_queue_has_none():
    backlogs = {0: 1204, 1: 5, 2: 0}
    gate = "waits for its parent 0 (1,204 unacknowledged)"
    assert explain(SPLIT, "stream", backlogs) == [NOBODY, gate, gate]
    assert explain(SPLIT, "queue", backlogs) == [NOBODY, NOBODY, None]


def test_a_merged_segment_names_only_the_parents_that_hold_it_back():
    both = explain(MERGED, "stream", {0: 3, 2: 1}, member("a", 0, 1), blocked=[2])
    assert both[2] == "waits for its parents 0 (3 unacknowledged) and 1 (not yet subscribed to)"
    one = explain(MERGED, "stream", {0: 3, 1: 0, 2: 1}, member("a", 0, 1), blocked=[2])
    assert one == ["waits for a to attach", None, "waits for its parent 0 (3 unacknowledged)"]


def test_the_gate_reaches_past_an_empty_parent():
    stalls = explain(CHAIN, "stream", {0: 7, 1: 0, 2: 1}, member("a", 0), blocked=[1, 2])
    assert stalls[1:] == [
        "waits for its parent 0 (7 unacknowledged)",
        "waits for its ancestor 0 (7 unacknowledged)",
    ]


def test_a_drained_parent_and_its_child_wait_for_the_poll_but_older_ones_do_not():
    stalls = explain(CHAIN, "stream", {0: 0, 1: 0, 2: 4}, member("a", 0, 1), blocked=[2])
    assert stalls == [None, f"is drained, and {POLL}", f"{POLL}, as its ancestors are drained"]


def test_the_poll_is_not_blamed_when_nobody_is_there_to_be_assigned():
    stalls = explain(SPLIT, "stream", {0: 0, 1: 4, 2: 0}, blocked=[1, 2])
    assert stalls == [None, NOBODY, None]


def test_a_member_that_attached_early_does_not_wait_for_the_poll():
    cursors = {0: 0, 1: 0, 2: Cursor(4, (AttachedConsumer("a"),), SubscriptionType.EXCLUSIVE)}
    stalls = explain(CHAIN, "stream", cursors, member("a", 1, 2), blocked=[2])
    assert stalls == [None, None, "waits for a to acknowledge what it was sent"]


@pytest.mark.parametrize(
    "parent", [Cursor(9), Cursor(9, (AttachedConsumer("a"),), SubscriptionType.EXCLUSIVE)]
)
def test_stream_members_are_gated_under_the_label_of_a_queue(parent):
    stalls = explain(SPLIT, "queue", {0: parent, 1: 1, 2: 1}, member("a", 0))
    assert stalls[1:] == ["waits for its parent 0 (9 unacknowledged)"] * 2


def test_a_queue_consumer_that_has_missed_a_segment():
    cursors = {0: Cursor(2, (AttachedConsumer("a", 2),), SubscriptionType.SHARED), 1: 1}
    missed = "no connected consumer has attached to it"
    assert explain(SPLIT, "queue", cursors, member("a", 0))[1:] == [missed, missed]


def test_a_segment_without_a_cursor_or_without_a_broker():
    assert explain(ALONE, "queue", {}) == [f"{NOBODY}, and none has subscribed here yet"]
    assert explain(SPLIT, "stream", {1: 1, 2: 1}, unserved=[0])[:2] == [
        "waits for a broker to serve it",
        "waits for its parent 0 (served by no broker)",
    ]


def test_a_checkpoint_group_can_be_seen_to_wait_only_for_a_missing_member():
    members = member("a", 0, 1), member("b", 2, connected=False)
    assert explain(SPLIT, "checkpoint", {1: 5}, *members) == [
        None,
        None,
        "waits for b to reconnect, or for the grace period to end",
    ]


def test_a_hand_over_waits_for_the_old_owner():
    cursor = Cursor(5, (AttachedConsumer("a"),), SubscriptionType.EXCLUSIVE)
    stalls = explain(ALONE, "stream", {0: cursor}, member("a", 0), member("b", 0))
    assert stalls == ["waits for a to release it to b"]


FULL, READY = AttachedConsumer("a", 1000, has_permits=False), AttachedConsumer("b")


@pytest.mark.parametrize(
    ("cursor", "sentence"),
    [
        (Cursor(0, (FULL,), SubscriptionType.SHARED), None),
        (
            Cursor(5, (FULL,), SubscriptionType.SHARED),
            "waits for a (1,000 unacknowledged, no permits)",
        ),
        (
            Cursor(5, (FULL, READY), SubscriptionType.SHARED),
            "waits for a to acknowledge 1,000 messages",
        ),
        (
            Cursor(5, (FULL, READY), SubscriptionType.KEY_SHARED),
            "waits for a (1,000 unacknowledged, no permits)",
        ),
        (
            Cursor(5, (AttachedConsumer("a", has_permits=False),), SubscriptionType.EXCLUSIVE),
            "waits for a (no permits)",
        ),
        (
            Cursor(5, (AttachedConsumer("a", 3, at_unacked_limit=True),), SubscriptionType.SHARED),
            "waits for a (3 unacknowledged, the broker's limit)",
        ),
        (
            Cursor(5, (READY,), SubscriptionType.SHARED, at_unacked_limit=True),
            "waits for acknowledgements, as the subscription is at the broker's limit for them",
        ),
        (
            Cursor(
                5,
                (AttachedConsumer("a", 1), READY),
                SubscriptionType.KEY_SHARED,
                draining_buckets=2,
            ),
            "waits for a to acknowledge 1 message, before 2 buckets can change owner",
        ),
        (
            Cursor(5, (READY,), SubscriptionType.SHARED),
            "waits for the broker to deliver: a delay, an open transaction or a rate limit",
        ),
    ],
)
def test_what_attached_consumers_wait_for(cursor, sentence):
    mode = "queue" if cursor.type is SubscriptionType.SHARED else "stream"
    members = [member(consumer.name, 0) for consumer in cursor.attached]
    assert explain(ALONE, mode, {0: cursor}, *members) == [sentence]


def test_a_cycle_in_the_layout_ends_the_search():
    assert explain({0: (1,), 1: (0,)}, "stream", {0: 0, 1: 0}, blocked=[0, 1]) == [None, None]


@pytest.mark.parametrize(
    ("items", "text"),
    [("", ""), ("a", "a"), ("abcd", "a, b, c and d"), ("abcde", "a, b, c and 2 more")],
)
def test_a_long_list_is_cut_short(items, text):
    assert enumerate_briefly(items) == text
