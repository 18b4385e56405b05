"""`fail_fast=False`: a service starts while the broker is down."""

from contextlib import asynccontextmanager

import pytest
import trio

import broker_sim
import dagwatch
from tests.support.traffic import KEYS
from tests.support.waiting import take, until, values

CONSUMERS = {"queue": ["work"], "stream": ["work"], "checkpoint": []}


@pytest.fixture
def open_client(sim, url, events):
    return lambda: dagwatch.open_client(
        url, admin_url=sim.admin_url, fail_fast=False, on_event=events
    )


def open_consumer(client, kind, topic="orders", **options):
    return getattr(client, f"open_{kind}_consumer")(topic, *CONSUMERS[kind], **options)


@asynccontextmanager
async def started_in_an_outage(sim, open_client, open_object):
    """Yields the object, and a function that ends the outage."""
    async with trio.open_nursery() as nursery:
        ended = trio.Event()

        async def outage(task_status):
            with sim.outage():
                task_status.started()
                await ended.wait()

        await nursery.start(outage)
        began = trio.current_time()
        async with open_client() as client, open_object(client) as it:
            assert trio.current_time() == began
            yield it, ended.set
        ended.set()


async def test_sends_made_before_the_first_layout_are_stored_in_key_order(sim, open_client, events):
    sim.split("orders", 0)
    async with started_in_an_outage(
        sim, open_client, lambda client: client.open_producer("orders", send_timeout=None)
    ) as (producer, end_outage):
        for number in range(3):
            await producer.enqueue_many([b"%d" % number] * len(KEYS), keys=KEYS)
            receipt = await producer.enqueue(b"no key")
            await trio.sleep(600)
        statistics = producer.statistics()
        assert (statistics.connected, statistics.error) == (False, None)
        assert "waits for a broker" in statistics.waiting_for
        assert max(event.delay for event in events.of(dagwatch.Reconnecting)) > 15
        end_outage()
        assert await receipt.wait()
        await producer.flush()
        assert producer.statistics().connected
        assert producer.statistics().possible_duplicates == 0
    for key in KEYS:
        assert [m.value for m in sim.messages("orders") if m.key == key] == [b"0", b"1", b"2"]


async def test_a_send_still_ends_within_its_timeout(sim, open_client):
    async with started_in_an_outage(
        sim, open_client, lambda client: client.open_producer("orders", send_timeout=5)
    ) as (producer, end_outage):
        with trio.fail_after(5.1), pytest.raises(dagwatch.SendError) as raised:
            await producer.send(b"late")
        assert not raised.value.maybe_stored
        end_outage()
        await until(lambda: producer.statistics().connected)
        await producer.send(b"in time")
    assert values(sim.messages("orders")) == [b"in time"]


@pytest.mark.parametrize("kind", CONSUMERS)
async def test_a_consumer_creates_its_topic_and_reads_once_the_broker_is_up(sim, open_client, kind):
    async with started_in_an_outage(
        sim, open_client, lambda client: open_consumer(client, kind, "new", create=True)
    ) as (consumer, end_outage):
        await trio.sleep(3600)
        assert consumer.receive_nowait() is None
        assert not consumer.statistics().connected
        end_outage()
        await until(lambda: consumer.statistics().connected)
        sim.append("new", 0, [b"first"])
        assert values(await take(consumer, 1, ack=False)) == [b"first"]


@pytest.mark.parametrize("kind", CONSUMERS)
@pytest.mark.parametrize("start", ["earliest", "latest"])
@pytest.mark.parametrize("wire", ["pulsar"])
async def test_a_crash_after_any_request_of_a_late_open_is_survived(sim, tap, kind, start):
    for requests in range(1, 100):
        sim.create(topic := f"t{requests}")
        sim.append(topic, 0, [b"old"])
        sim.split(topic, 0)
        tap.lines.clear()
        async with (
            dagwatch.open_client(tap.url, admin_url=sim.admin_url, fail_fast=False) as client,
            open_consumer(client, kind, topic, start=start) as consumer,
        ):
            while len(tap.requests(object)) < requests and not consumer.statistics().connected:
                await trio.lowlevel.checkpoint()
            was_open = consumer.statistics().connected
            with sim.outage():
                await trio.sleep(1)
            await until(lambda it=consumer: it.statistics().connected or it.statistics().error)
            sim.append(topic, 1, [b"new"])
            expected = [b"new"] if start == "latest" else [b"new", b"old"]
            received = [(await take(consumer, 1, ack=kind != "checkpoint"))[0] for _ in expected]
            assert sorted(values(received)) == expected, requests
        if was_open:
            break
    assert 4 < requests < 99


@pytest.mark.parametrize("kind", CONSUMERS)
async def test_an_object_that_never_opened_closes_at_once_and_ends_its_readers(
    sim, open_client, kind
):
    async with started_in_an_outage(
        sim, open_client, lambda client: open_consumer(client, kind)
    ) as (consumer, _):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(anext, consumer, None)
            await trio.sleep(100)
            with trio.fail_after(0.001):
                await consumer.aclose()
        assert consumer.statistics().error is None


async def test_a_checkpoint_taken_before_the_open_is_the_one_that_was_given(sim, open_client):
    sim.append("orders", 0, [b"1", b"2"])
    async with open_client() as client, client.open_checkpoint_consumer("orders") as consumer:
        await consumer.receive()
        given = consumer.checkpoint()
    async with started_in_an_outage(
        sim, open_client, lambda client: open_consumer(client, "checkpoint", start=given)
    ) as (consumer, end_outage):
        assert consumer.checkpoint() == given
        end_outage()
        assert (await consumer.receive()).value == b"2"


@pytest.mark.parametrize(("start", "expected"), [("earliest", [b"old"]), ("latest", [])])
async def test_a_checkpoint_taken_before_the_open_restores_as_its_start(
    sim, open_client, start, expected
):
    sim.append("orders", 0, [b"old"])
    async with started_in_an_outage(
        sim, open_client, lambda client: open_consumer(client, "checkpoint", start=start)
    ) as (consumer, _):
        saved = dagwatch.Checkpoint.from_bytes(consumer.checkpoint().to_bytes())
    async with open_client() as client:
        async with open_consumer(client, "checkpoint", start=saved, stop_at_end=True) as consumer:
            assert [message.value async for message in consumer] == expected


async def test_dead_letters_are_kept_after_a_late_open(sim, open_client):
    sim.append("orders", 0, [b"bad"])
    dead = dagwatch.DeadLetter("dead", subscription="review")
    async with started_in_an_outage(
        sim, open_client, lambda client: open_consumer(client, "queue", dead_letter=dead)
    ) as (consumer, end_outage):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(consumer.process, lambda _: 1 / 0)
            await trio.sleep(100)
            end_outage()
            await until(
                lambda: consumer.statistics().received and not consumer.statistics().unacked
            )
            consumer.stop()
    assert sim.backlog("dead", "review") == 1


async def test_dead_letters_reach_a_stream_consumer_that_has_their_subscription(sim, open_client):
    sim.append("orders", 0, [b"bad"])
    dead = dagwatch.DeadLetter("dead", subscription="work")
    async with open_client() as client, open_consumer(client, "stream", "dead", create=True) as ops:
        await until(lambda: ops.statistics().connected)
        async with open_consumer(client, "queue", dead_letter=dead) as consumer:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(consumer.process, lambda _: 1 / 0)
                assert values(await take(ops, 1)) == [b"bad"]
                consumer.stop()


async def test_a_consumer_waits_for_an_admin_service_that_is_down(sim, url, caplog):
    async with broker_sim.open_simulator(in_memory=True) as admin_side:
        admin_side.create("orders")
        options = {"admin_url": admin_side.admin_url, "fail_fast": False}
        async with started_in_an_outage(
            admin_side,
            lambda: dagwatch.open_client(url, **options),
            lambda client: open_consumer(client, "queue"),
        ) as (consumer, end_outage):
            await trio.sleep(600)
            assert (consumer.statistics().connected, consumer.statistics().error) == (False, None)
            assert "is not registered" in caplog.text
            assert admin_side.admin_url in consumer.statistics().waiting_for
            end_outage()
            await until(lambda: consumer.statistics().connected)
        assert admin_side.backlog("orders", "work") == 0


async def test_a_watch_is_entered_with_its_first_layout(sim, open_client):
    async def end_outage_later(task_status):
        with sim.outage():
            task_status.started()
            await trio.sleep(3600)

    async with trio.open_nursery() as nursery:
        await nursery.start(end_outage_later)
        async with open_client() as client, client.open_watch("orders") as watch:
            assert watch.layout.epoch == 0


async def test_a_missing_topic_fails_that_object_alone(open_client, events):
    async with open_client() as client, client.open_producer("missing") as producer:
        failed = await events.wait_for(dagwatch.Failed)
        assert isinstance(failed.error, dagwatch.TopicNotFoundError)
        with pytest.raises(dagwatch.TopicNotFoundError):
            await producer.send(b"")
        assert client.statistics().error is None


async def test_a_refused_token_is_not_retried_for_ever():
    async with broker_sim.open_simulator(in_memory=True, tokens={"good": 3600}) as sim:
        async with dagwatch.open_client(sim.url, token="wrong", fail_fast=False) as client:
            await until(lambda: client.statistics().error)
            with pytest.raises(dagwatch.AuthError):
                await client.aclose()
