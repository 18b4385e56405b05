import pickle
from contextlib import suppress

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

import broker_sim
import dagwatch
from dagwatch._model.names import TopicName
from dagwatch._protocol.layouts import decode_layout
from tests.support.layouts import INVALID_DAGS, PARTITION, dag, segment
from tests.support.waiting import epoch


def layout_of(*segments, topic="orders", **more):
    return decode_layout(TopicName.parse(topic), dag(*segments, **more))


def ids(segments):
    return [segment.id for segment in segments]


@pytest.mark.parametrize("complaint", INVALID_DAGS)
def test_an_invalid_layout_says_what_is_wrong(complaint):
    with pytest.raises(dagwatch.ProtocolError, match=complaint):
        decode_layout(TopicName.parse("orders"), INVALID_DAGS[complaint])


def test_the_order_of_the_brokers_lists_makes_no_difference():
    low = segment(0, 0, 9, sealed=True, children=[2])
    high = segment(1, 10, sealed=True, children=[2])
    one = layout_of(low, high, segment(2, parents=[0, 1]))
    other = layout_of(segment(2, parents=[1, 0]), high, low)
    assert one == other
    assert hash(one) == hash(other)
    assert list(other.segments) == [0, 1, 2]


def test_a_layout_is_a_frozen_value():
    layout = layout_of(segment(0))
    assert pickle.loads(pickle.dumps(layout)) == layout
    with pytest.raises(AttributeError):
        layout.epoch = 1
    with pytest.raises(TypeError):
        layout.segments[1] = layout.segments[0]


def test_a_long_lineage_needs_no_deep_recursion():
    chain = [segment(n, sealed=True, children=[n + 1]) for n in range(5000)]
    assert ids(layout_of(*chain, segment(5000)).active) == [5000]


@pytest.mark.parametrize(
    ("earlier", "later", "replaced"),
    [
        (layout_of(segment(0), epoch=0), layout_of(segment(0, created_at_ms=2), epoch=0), True),
        (layout_of(segment(7), epoch=5), layout_of(segment(0), epoch=0), True),
        (layout_of(segment(0), epoch=0), layout_of(segment(7), epoch=5), False),
        (layout_of(segment(0, legacy_topic_name=PARTITION(0))), layout_of(segment(0)), True),
        (
            layout_of(segment(0, legacy_topic_name=PARTITION(0))),
            layout_of(segment(0, legacy_topic_name=PARTITION(0), created_at_ms=2)),
            False,
        ),
    ],
    ids=[
        "recreated",
        "recreated after pruning",
        "pruned",
        "classic hidden",
        "classic looked up again",
    ],
)
def test_a_replaced_topic_is_told_from_a_changed_one(earlier, later, replaced):
    assert later.changes_since(earlier).replaced is replaced


def test_layouts_of_two_topics_cannot_be_compared():
    with pytest.raises(ValueError, match="cannot compare"):
        layout_of(segment(0)).changes_since(layout_of(segment(0), topic="other"))


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=5))
def test_a_layout_is_valid_exactly_when_it_covers_the_ring_once(spans):
    segments = [segment(n, a * 8192, b * 8192 + 8191) for n, (a, b) in enumerate(spans)]
    eighths = sorted(eighth for a, b in spans for eighth in range(a, b + 1))
    valid = False
    with suppress(dagwatch.ProtocolError):
        valid = bool(layout_of(*segments))
    assert valid == (eighths == list(range(8)) and all(a <= b for a, b in spans))


steps = st.tuples(
    st.sampled_from(["split", "merge", "rebucket", "prune"]), st.integers(0, 99), st.booleans()
)


@settings(max_examples=40)
@given(st.integers(1, 5), st.lists(steps, max_size=20), st.sampled_from(["url", "pulsar_url"]))
def test_a_watch_follows_any_history(initial, history, wire):
    def change(sim, layout, verb, choice):
        """Returns how many segments that must add, seal and remove."""
        active = layout.active
        chosen, neighbour = active[choice % len(active)], active[choice % len(active) - 1]
        prunable = [s for s in layout.segments.values() if s.sealed and not s.parents]
        if verb == "merge" and chosen.start:
            sim.merge("t", chosen.id, neighbour.id)
            return 1, 2, 0
        if verb == "prune" and prunable:
            sim.prune("t", prunable[choice % len(prunable)].id)
            return 0, 0, 1
        if verb == "split" and chosen.start < chosen.end:
            sim.split("t", chosen.id)
            return 2, 1, 0
        sim.rebucket("t", chosen.id, 1000 - layout.epoch * 7 - chosen.id % 2)
        return 1, 1, 0

    async def follow():
        async with (
            broker_sim.open_simulator(in_memory=True) as sim,
            dagwatch.open_admin(sim.admin_url) as admin,
            dagwatch.open_client(getattr(sim, wire)) as client,
        ):
            await admin.create("t", initial)
            async with client.open_watch("t") as watch:
                for verb, choice, disconnect in history:
                    before = watch.layout
                    if disconnect:
                        await dagwatch.testing.force_close(watch)
                    expected = change(sim, before, verb, choice)
                    after = await epoch(watch, before.epoch + 1)
                    seen = after.changes_since(before)
                    assert (len(seen.added), len(seen.sealed), len(seen.removed)) == expected
                    assert not seen.replaced
                    assert sum(s.end - s.start + 1 for s in after.active) == 65536
                    # A key either stays, or moves to a child of its old segment.
                    for key in "abcdefgh":
                        old, new = before.segment_for(key), after.segment_for(key)
                        assert new.id == old.id or old.id in new.parents
                assert watch.layout == await admin.layout("t")

    trio.run(follow, clock=trio.testing.MockClock(autojump_threshold=0))
