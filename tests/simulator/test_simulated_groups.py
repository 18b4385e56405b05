"""The simulated controller's timers and restarts, which a shared real broker cannot show."""

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.raw_consuming import by_bucket, first_segment, open_line, segment_ids

PARENT = first_segment("orders")


@pytest.fixture
async def line(url):
    async with open_line(url) as line:
        yield line


async def next_share(member):
    return segment_ids(await member.push())


async def split_and_drain(sim, line, member):
    await line.subscribe(PARENT)
    sim.split("orders", 0)
    assert [await next_share(member), await next_share(member)] == [[0], [1, 2]]


@pytest.mark.parametrize(("drained", "noticed"), [(0, 2), (3, 6), (7, 14), (16, 30), (35, 62)])
async def test_the_drain_poll_doubles_and_a_repeated_join_does_not_hasten_it(
    sim, line, drained, noticed
):
    member = await line.join("orders", "a")
    sim.split("orders", 0)
    await member.push()
    start = trio.current_time()
    await trio.sleep(drained)
    await line.subscribe(PARENT)
    await member.repeat()
    assert await next_share(member) == [1, 2]
    assert trio.current_time() - start == pytest.approx(noticed)


@pytest.mark.parametrize("news", ["a join", "a layout"])
async def test_news_resets_the_drain_poll(sim, line, news):
    member = await line.join("orders", "a")
    sim.split("orders", 0)
    await member.push()
    await trio.sleep(15)
    await line.subscribe(PARENT)
    if news == "a join":
        await line.join("orders", "b")
    else:
        sim.split("orders", 2)
    assert await next_share(member) == [0]
    start = trio.current_time()
    assert 1 in await next_share(member)
    assert trio.current_time() - start == pytest.approx(2)


async def test_a_drained_segment_does_not_clear_its_children_before_its_own_parent(sim, line):
    sim.rebucket("orders", 0, 2)
    sim.split("orders", 1)
    await line.subscribe("segment://public/default/orders/0000-ffff-1")
    member = await line.join("orders", "a")
    assert await next_share(member) == [0]
    await line.subscribe(PARENT)
    assert await next_share(member) == [2, 3]


async def test_both_periods_can_be_set():
    async with broker_sim.open_simulator(in_memory=True, grace_period=20, drain_poll=7) as sim:
        sim.create("orders")
        sim.split("orders", 0)
        async with open_line(sim.url) as line:
            await line.subscribe(PARENT)
            async with open_line(sim.url) as lost:
                await lost.join("orders", "a")
            start = trio.current_time()
            member = await line.join("orders", "b")
            assert (await next_share(member), trio.current_time() - start) == ([2], 7)
            assert (await next_share(member), trio.current_time() - start) == ([1, 2], 20)


@pytest.mark.parametrize("option", [{"grace_period": -1}, {"drain_poll": 0}])
async def test_an_impossible_period_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        await broker_sim.open_simulator(in_memory=True, **option).__aenter__()


async def test_an_eviction_keeps_what_is_known_to_be_drained(sim, url):
    async with open_line(url) as line:
        await split_and_drain(sim, line, await line.join("orders", "a"))
    await trio.sleep(6)
    async with open_line(url) as line:
        assert segment_ids((await line.join("orders", "b")).reply.assignment) == [1, 2]


async def test_members_outlast_a_crash_with_a_new_grace_but_what_was_drained_does_not(sim, url):
    async with open_line(url) as line:
        await split_and_drain(sim, line, await line.join("orders", "a"))
        await line.join("orders", "b")
    with sim.outage():
        await trio.sleep(600)
    await trio.sleep(600)  # the grace begins with the election, which waits for a request
    async with open_line(url) as line:
        start = trio.current_time()
        member = await line.join("orders", "a")
        assert segment_ids(member.reply.assignment) == [0]
        assert (await next_share(member), trio.current_time() - start) == ([1], pytest.approx(2))
        assert (await next_share(member), trio.current_time() - start) == ([1, 2], pytest.approx(5))


async def test_only_the_controllers_broker_takes_members_until_it_is_lost():
    async with broker_sim.open_simulator(in_memory=True, brokers=2) as sim:
        sim.create("orders", 2)
        urls = [f"ws://{host}" for host in sim.url.removeprefix("ws://").split(",")]
        async with open_line(urls[0]) as other:
            async with open_line(urls[1]) as leader:
                member = await leader.join("orders", "a", consumer_id=1)
                await other.send(schema.ScalableTopicLookup(session_id=1, topic="orders"))
                update = await other.take(lambda c: isinstance(c, schema.ScalableTopicUpdate))
                assert update.dag.controller_broker_url == urls[1]
                refused = await other.join("orders", "a", consumer_id=1)
                assert refused.reply.HasField("error")
                assert refused.reply.error == ServerError.UnknownError
                await refused.leave()
                await leader.join("orders", "b")
                assert await next_share(member) == [0]
            with sim.outage(1):
                assert segment_ids(await refused.repeat()) == [0]


async def test_pruning_spares_what_a_member_or_a_registration_has_not_drained(sim, line):
    ids = await line.publish(PARENT, 1)
    await line.subscribe(PARENT, subscription="only attached")
    member = await line.join("orders", "a")
    consumer = await line.subscribe(PARENT)
    async with dagwatch.open_admin(sim.admin_url) as admin:
        await admin.create_subscription("orders", "registered")
        sim.rebucket("orders", 0, 2)
        sim.split("orders", 1)
        await consumer.ack(*ids)
        assert sim.prune_drained("orders") == []
        await admin.delete_subscription("orders", "registered")
    assert sim.prune_drained("orders") == [0, 1]
    await consumer.wait_closed()
    assert await line.refusal(PARENT) == ServerError.TopicNotFound
    latest = (await member.unread())[-1]
    assert (latest.layout_epoch, segment_ids(latest)) == (4, [2, 3])


async def test_a_member_holds_pruning_back_until_it_leaves(sim, line):
    await line.publish(PARENT, 1)
    member = await line.join("orders", "a")
    await line.subscribe(PARENT)
    sim.split("orders", 0)
    assert sim.prune_drained("orders") == []
    await member.leave()
    assert sim.prune_drained("orders") == [0]


async def test_one_segment_can_be_unloaded(sim, line):
    sim.split("orders", 0)
    child = await line.subscribe("segment://public/default/orders/0000-7fff-1")
    parent = await line.subscribe(PARENT)
    sim.unload("orders", 1)
    await child.wait_closed()
    assert await parent.unread(schema.CloseConsumer) == []
    with pytest.raises(ValueError, match="Segment not found"):
        sim.unload("orders", 9)


async def test_the_backlog_counts_messages_even_where_there_is_no_cursor_yet(sim, line):
    ids = await line.publish(PARENT, 5, 5, 5)
    consumer = await line.subscribe(PARENT)
    await consumer.ack(ids[2])
    await consumer.ack(ids[1], ack_set=[0b00011])
    assert sim.backlog("orders", "work") == 7
    sim.split("orders", 0)
    await line.publish("segment://public/default/orders/0000-7fff-1", 3)
    assert sim.backlog("orders", "work") == 10
    with pytest.raises(ValueError, match="Subscription not found"):
        sim.backlog("orders", "misspelt")


async def test_a_type_that_is_not_simulated_is_refused(line):
    assert await line.refusal(PARENT, **by_bucket(flag=False)) == ServerError.NotAllowedError
