"""The simulator's bandwidth and publish rates, as a bare connection meets them."""

import math

import pytest
import trio

import broker_sim
from dagwatch._protocol import schema
from tests.support.gateways import open_bare
from tests.support.raw_consuming import Line, first_segment, open_line
from tests.support.replay import SEED

SEGMENT = first_segment("orders")
MEGABYTE = 1_000_000
RATE = 100_000


async def seconds_for(awaitable):
    start = trio.current_time()
    await awaitable
    return trio.current_time() - start


def upload(line, size=MEGABYTE):
    return line.publish(SEGMENT, None, payload=bytes(size))


async def ping(line):
    await line.send(schema.Ping())
    await line.take(lambda command: isinstance(command, schema.Pong))


@pytest.fixture
async def line(url):
    async with open_line(url) as line:
        yield line


@pytest.mark.parametrize(
    ("limit", "up", "down"),
    [({"up": RATE}, 10, 0), ({"down": RATE}, 0, 10), ({"up": RATE, "down": 2 * RATE}, 10, 5)],
)
async def test_each_direction_takes_its_own_time_until_the_block_ends(sim, line, limit, up, down):
    consumer = await line.subscribe(SEGMENT)
    with sim.bandwidth(**limit):
        assert await seconds_for(upload(line)) == pytest.approx(up, abs=0.1)
        await consumer.flow(1)
        assert await seconds_for(consumer.next()) == pytest.approx(down, abs=0.1)
    assert await seconds_for(upload(line)) < 0.1
    assert [len(message.value) for message in sim.messages("orders")] == [MEGABYTE] * 2


async def test_connections_share_the_link_and_a_ping_waits_for_no_other(sim, url, line):
    async with open_line(url) as second, open_line(url) as third:
        with sim.bandwidth(up=RATE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(upload, line)
                nursery.start_soon(upload, second)
                await trio.sleep(5)
                assert await seconds_for(ping(third)) < 0.1
    assert trio.current_time() == pytest.approx(20, abs=0.1)


async def test_a_sender_waits_once_its_buffer_is_full(sim, line):
    def lookup_of(size):
        return line.send(schema.Lookup(topic="t" * size, request_id=1))

    with sim.bandwidth(up=RATE):
        assert await seconds_for(lookup_of(50_000)) == 0
        assert 8 < await seconds_for(lookup_of(MEGABYTE)) < 10


async def test_the_lowest_limit_holds_and_the_rest_goes_at_once_when_it_ends(sim, line):
    with sim.bandwidth(up=10 * RATE):
        async with trio.open_nursery() as nursery:
            with sim.bandwidth(up=RATE):
                nursery.start_soon(upload, line)
                await trio.sleep(5)
    assert trio.current_time() == pytest.approx(5.5, abs=0.1)


async def test_a_sender_that_waits_for_room_hears_of_a_cut(sim, url):
    with sim.bandwidth(up=1000), pytest.raises(ConnectionResetError):  # noqa: PT012
        async with open_line(url) as line:
            sim._cluster.env.call_later(5, sim.cut)
            await upload(line)
    assert trio.current_time() < 6


@pytest.mark.parametrize("where", ["public/default", "orders", "topic://public/default/orders"])
async def test_over_its_rate_a_whole_connection_is_not_read_until_the_debt_is_paid(
    sim, url, line, where
):
    with sim.publish_rate(where, 10):
        assert await seconds_for(line.publish(SEGMENT, 4, 4)) < 0.1
        async with open_line(url) as other, trio.open_nursery() as nursery:
            nursery.start_soon(line.publish, SEGMENT, 202)  # which ends with a CLOSE_PRODUCER
            await trio.sleep(1)
            assert len(sim.messages("orders")) == 210
            assert await seconds_for(ping(other)) == 0
    assert trio.current_time() == pytest.approx(20, abs=0.1)


async def test_each_segment_has_its_own_rate_and_other_topics_have_none(sim, line):
    sim.create("orders-too")
    sim.create_classic("classic", 2)
    with sim.publish_rate("orders", 10), sim.publish_rate("classic", 10):
        await line.publish(first_segment("orders-too"), 1000)
        await line.publish("persistent://public/default/classic-partition-0", 9)
        await line.publish("persistent://public/default/classic-partition-1", 9)
        assert trio.current_time() < 0.1
        await line.publish("persistent://public/default/classic-partition-1", 51)
        assert trio.current_time() == pytest.approx(5, abs=0.1)


async def test_a_broker_pings_but_keeps_a_connection_that_it_is_not_reading(sim, line):
    pings = 0

    async def count_pings():
        nonlocal pings
        while True:
            frames = await line._raw._wire.receive()
            pings += sum(isinstance(frame.command, schema.Ping) for frame in frames)

    producer, _ = await line.try_to_produce(SEGMENT)
    with sim.publish_rate("orders", 1):
        with trio.move_on_after(1):
            await line.publish(SEGMENT, 1000)
        with trio.move_on_after(160):
            await count_pings()
    assert pings == 5
    assert await seconds_for(producer.close()) < 0.1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda sim: sim.bandwidth(), "needs up, down or both"),
        (lambda sim: sim.bandwidth(up=0), "up must be a number of bytes a second from 1 up"),
        (lambda sim: sim.bandwidth(up=1, down="1MB"), "down must be a number"),
        (lambda sim: sim.bandwidth(up=math.nan), "up must be a number"),
        (lambda sim: sim.bandwidth(down=True), "down must be a number"),
        (lambda sim: sim.publish_rate("orders", -1), "rate must be a number of messages"),
        (lambda sim: sim.publish_rate("orders", None), "rate must be a number"),
        (lambda sim: sim.publish_rate("missing", 1), "not found"),
        (lambda sim: sim.publish_rate("", 1), "not a topic name"),
        (lambda sim: sim.publish_rate(100, "orders"), "where must be a topic or"),
    ],
)
async def test_a_mistake_is_named_and_limits_nothing(sim, mistake, words):
    with pytest.raises(ValueError, match=words), mistake(sim):
        pass
    assert not sim._deployment.is_slowed


async def test_both_limits_hold_behind_a_proxy(wire):
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, proxy=True) as sim:
        sim.create("orders")
        async with open_bare(sim.url if wire == "ws" else sim.pulsar_url, bridge="") as bare:
            with sim.bandwidth(up=RATE):
                assert await seconds_for(upload(Line(bare))) == pytest.approx(10, abs=0.1)
            with sim.publish_rate("orders", 10):
                assert await seconds_for(Line(bare).publish(SEGMENT, 60)) == pytest.approx(
                    5, abs=0.1
                )
