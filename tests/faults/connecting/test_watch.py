"""What a broker, or something posing as one, can do to an open watch."""

import struct

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import dagwatch
from dagwatch import Disconnected, Failed, Reconnected
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from dagwatch._protocol.frames import DEFAULT_MAX_FRAME_BYTES, Frame
from dagwatch.testing import force_close
from tests.support.layouts import INVALID_DAGS, dag, segment
from tests.support.waiting import epoch, first, until


def push(tap, watch, **fields):
    tap.service.to_client(schema.ScalableTopicUpdate(session_id=watch.session_id, **fields))


async def test_a_silent_connection_is_dropped_after_twice_the_keepalive(sim, tap, watch, events):
    start, tap.service.silent = trio.current_time(), True
    sim.split("orders", 0)
    await epoch(watch, 1)
    assert events.time_of(events.of(Disconnected)[0]) - start == pytest.approx(20)


async def test_a_pong_that_comes_while_the_loop_is_blocked_counts(tap, watch, events):
    for _ in range(10):  # the order of tasks is left to chance
        with tap.holding(schema.Pong) as pongs:
            await until(lambda: pongs)
        trio.lowlevel.current_clock().jump(15)
        await trio.sleep(1)
    assert events == []


@pytest.mark.parametrize("keepalive", [10, 10_000], ids=["we ping", "only the broker pings"])
async def test_an_idle_connection_stays_open(tap, events, keepalive):
    async with dagwatch.open_client(tap.url, keepalive=keepalive, on_event=events) as client:
        async with client.open_watch("orders"):
            await trio.sleep(3600)
    assert (events, len(tap.dial_times)) == ([], 1)


async def test_a_watch_that_nobody_reads_delays_nothing_and_skips_ahead(sim, watch, events):
    layouts = aiter(watch)
    await anext(layouts)
    for number in range(50):
        sim.rebucket("orders", number, 5 + number)
        await trio.sleep(10)
    assert (await anext(layouts)).epoch == 50
    assert events == []


async def test_a_repeated_layout_wakes_no_reader(tap, watch):
    layouts = aiter(watch)
    await anext(layouts)
    again = tap.replies(schema.ScalableTopicUpdate)[0].dag
    again.controller_broker_url = "pulsar://elected:6650"
    push(tap, watch, dag=again)
    await force_close(watch)
    with trio.move_on_after(60) as nothing_new:
        await anext(layouts)
    assert nothing_new.cancelled_caught


async def test_the_last_layouts_before_a_hang_up_are_not_dropped(tap, watch, events):
    for number in range(1, 9):
        push(tap, watch, dag=dag(segment(number), epoch=number))
    tap.service.hang_up()
    await events.wait_for(Disconnected)
    assert watch.layout.epoch == 8


async def test_a_pushed_error_reopens_the_watch_on_the_same_connection(sim, tap, watch, events):
    push(tap, watch, error=ServerError.MetadataError, message="store hiccup")
    await events.wait_for(Reconnected)
    sim.split("orders", 0)
    await epoch(watch, 1)
    assert events[0].cause.reason == "store hiccup"
    assert [type(command).__name__ for command in tap.service.requests] == [
        "Connect",
        "ScalableTopicLookup",
        "ScalableTopicClose",
        "ScalableTopicLookup",
    ]


async def test_an_unanswered_lookup_is_repeated(sim, tap, watch):
    with tap.on_request(schema.ScalableTopicLookup):
        await force_close(watch)
        await trio.sleep(45)
    assert "did not answer" in watch.statistics().waiting_for
    sim.split("orders", 0)
    await epoch(watch, 1)


async def test_a_late_push_of_an_older_layout_is_not_believed(sim, tap, watch, events):
    sim.split("orders", 0)
    await epoch(watch, 1)
    tap.service.to_client(tap.replies(schema.ScalableTopicUpdate)[0])
    await wait_all_tasks_blocked()
    assert watch.layout.epoch == 1
    sim.split("orders", 1)
    await epoch(watch, 2)
    assert events == []


async def test_a_topic_recreated_at_the_same_epoch_is_noticed(sim, watch):
    old = watch.layout
    sim.delete("orders")
    sim.create("orders")
    new = await first(watch, lambda layout: layout != old)
    assert (new.epoch, new.changes_since(old).replaced) == (0, True)


async def test_pruning_removes_a_segment_from_its_childrens_parents(sim, watch):
    sim.split("orders", 0)
    before = await epoch(watch, 1)
    sim.prune("orders", 0)
    after = await epoch(watch, 2)
    assert [segment.id for segment in after.changes_since(before).removed] == [0]
    assert [segment.parents for segment in after.segments.values()] == [(), ()]


async def test_a_passing_not_found_is_no_deletion(sim, tap, watch, events):
    # Twice, with an outage between, for longer in all than it takes to call a topic deleted.
    with tap.answering_watches(error=ServerError.TopicNotFound):
        await force_close(watch)
        await trio.sleep(20)
        with tap.outage():
            await trio.sleep(600)
        refusals = len(tap.requests(schema.ScalableTopicLookup))
        await until(lambda: len(tap.requests(schema.ScalableTopicLookup)) > refusals)
    await events.wait_for(Reconnected)
    assert watch.statistics().error is None


async def test_a_deletion_is_raised_on_leaving_if_no_call_raised_it(sim, client, events):
    with pytest.raises(dagwatch.TopicNotFoundError):  # noqa: PT012
        async with client.open_watch("orders", create=True) as watch:
            sim.delete("orders")
            start = trio.current_time()
            await force_close(watch)
            failed = await events.wait_for(Failed)
    assert 30 <= events.time_of(failed) - start <= 61
    assert client.statistics().error is None


@pytest.mark.parametrize(
    ("reason", "fatal"), [("not allowed", True), ("Exception occurred while checking", False)]
)
async def test_a_denial_is_final_and_harms_no_other_watch(sim, tap, client, watch, reason, fatal):
    async with client.open_watch("orders") as other:
        push(tap, watch, error=ServerError.AuthorizationError, message=reason)
        await wait_all_tasks_blocked()
        sim.split("orders", 0)
        await epoch(other, 1)
    if fatal:
        for _ in range(2):
            with pytest.raises(dagwatch.AuthError):
                await epoch(watch, 1)
    else:
        await epoch(watch, 1)


@pytest.mark.parametrize("complaint", ["form the cycle", "hash 100 belongs to no"])
async def test_an_invalid_layout_keeps_the_last_good_one_and_the_connection(
    sim, tap, watch, events, complaint
):
    good = watch.layout
    push(tap, watch, dag=INVALID_DAGS[complaint])
    cause = (await events.wait_for(Disconnected)).cause
    assert isinstance(cause, dagwatch.ProtocolError)
    assert complaint in str(cause)
    assert watch.layout is good
    sim.split("orders", 0)
    await epoch(watch, 1)
    assert len(tap.dial_times) == 1


def truncated(line):
    line.to_client(line.make_codec().encode(Frame(schema.Ping()))[:-1])
    line.hang_up()


@pytest.mark.parametrize(
    "damage",
    [
        truncated,
        lambda line: line.to_client(Frame(schema.Ping(), bytes(DEFAULT_MAX_FRAME_BYTES))),
        lambda line: line.to_client(struct.pack(">II", 8, 4) + b"\xc1" * 4),
    ],
    ids=["truncated", "oversized", "undecodable"],
)
async def test_a_bad_frame_costs_one_connection(sim, tap, watch, producer, events, damage):
    good = watch.layout
    damage(tap.service)
    cause = (await events.wait_for(Disconnected)).cause
    assert isinstance(cause, dagwatch.ProtocolError)
    assert tap.url in str(cause)
    assert watch.layout is good
    sim.split("orders", 0)
    await epoch(watch, 1)
    await producer.send(b"")
    assert [line.carries_data for line in tap.lines].count(True) == 1
    assert len(tap.lines) == 3


@pytest.mark.parametrize("wire", ["ws"])
async def test_a_text_message_is_a_protocol_error(tap, watch, events):
    tap.service.to_client("hello")
    assert isinstance((await events.wait_for(Disconnected)).cause, dagwatch.ProtocolError)
    await events.wait_for(Reconnected)


@pytest.mark.parametrize("wire", ["pulsar"])
async def test_a_broker_can_announce_a_larger_frame_limit(tap, events):
    def enlarge(line, frame):
        frame.command.max_message_size *= 2
        line.to_client(frame)

    with tap.on_reply(schema.Connected, enlarge):
        async with dagwatch.open_client(tap.url, on_event=events):
            tap.service.to_client(Frame(schema.Ping(), bytes(DEFAULT_MAX_FRAME_BYTES)))
            await until(lambda: tap.requests(schema.Pong))
    assert events == []


async def test_commands_for_nobody_are_dropped(sim, tap, watch, events):
    tap.service.to_client(schema.ScalableTopicUpdate(session_id=999, dag=dag(segment(5))))
    tap.service.to_client(schema.Success(request_id=999))
    tap.service.to_client(schema.ReachedEndOfTopic(consumer_id=watch.session_id))
    sim.split("orders", 0)
    await epoch(watch, 1)
    assert events == []


async def test_a_namespace_watch_tolerates_redundant_diffs_and_reopens_after_an_error(
    sim, tap, client, events
):
    orders, ghost = "topic://public/default/orders", "topic://public/default/ghost"
    async with client.open_namespace_watch("public/default") as watch:
        watch_id = tap.requests(schema.WatchScalableTopics)[0].watch_id
        diff = schema.TopicsDiff(added=[orders, ghost], removed=[orders, "unknown"])
        tap.service.to_client(schema.WatchScalableTopicsUpdate(watch_id=watch_id, diff=diff))
        await first(watch, lambda names: names == {orders, ghost})
        tap.service.to_client(schema.WatchScalableTopicsUpdate(watch_id=watch_id, error=0))
        await first(watch, lambda names: names == {orders})
    assert [type(event) for event in events] == [Disconnected, dagwatch.Reconnecting, Reconnected]
