"""Closing and cancelling."""

import sys
from contextlib import AsyncExitStack, suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import dagwatch
from dagwatch._protocol import schema
from dagwatch._topic.dag_watch import DagWatch
from dagwatch.testing import force_close
from tests.support.waiting import epoch, take, until


def tasks():
    return trio.lowlevel.current_statistics().tasks_living


async def expect(error, call, outcomes):
    with pytest.raises(error) as caught:
        await call()
    outcomes.append(caught.value)


async def test_closing_with_every_broker_down_ends_waiters_and_leaves_no_task(sim, url, nursery):
    await wait_all_tasks_blocked()
    before, outcomes = tasks(), []
    async with (
        dagwatch.open_client(url) as client,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        nursery.start_soon(expect, dagwatch.ClosedError, consumer.receive, outcomes)
        with sim.outage():
            await trio.sleep(100)
            with trio.fail_after(0.01):
                for resource in (consumer, client, consumer, client):
                    await resource.aclose()
        await wait_all_tasks_blocked()
        assert (tasks(), len(outcomes)) == (before, 1)


async def test_after_a_close_iteration_ends_and_calls_raise(client, watch, producer, consumer):
    await producer.send(b"")
    (message,) = await take(consumer, 1)
    await client.aclose()
    assert [layout async for layout in watch] == [message async for message in consumer] == []
    assert (watch.layout.epoch, watch.statistics().connected) == (0, False)
    with pytest.raises(dagwatch.ClosedError):
        await producer.send(b"")
    with pytest.raises(dagwatch.ClosedError):
        consumer.ack(message)
    with pytest.raises(dagwatch.ClosedError):
        await force_close(watch)
    with pytest.raises(dagwatch.ClosedError):
        await client.open_watch("orders").__aenter__()


async def test_a_closed_watch_is_closed_on_the_broker_and_never_reopened(tap, watch, events):
    await watch.aclose()
    await until(lambda: tap.requests(schema.ScalableTopicClose))
    tap.cut()
    await trio.sleep(60)
    assert len(tap.requests(schema.ScalableTopicLookup)) == 1


async def test_closing_in_an_outage_is_no_reconnect(tap, watch, events):
    await force_close(watch)
    await watch.aclose()
    await trio.sleep(60)
    assert (watch.statistics().reconnects, events.of(dagwatch.Reconnected)) == (0, [])


async def test_blocks_may_end_in_any_order_and_in_any_task(sim, client):
    older, newer = AsyncExitStack(), AsyncExitStack()
    await older.enter_async_context(client.open_producer("orders"))
    watch = await newer.enter_async_context(client.open_watch("orders"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(older.aclose)
    sim.split("orders", 0)
    await epoch(watch, 1)
    await newer.aclose()


@pytest.mark.parametrize(
    "error", [KeyError("mine"), KeyboardInterrupt(), ExceptionGroup("", [OSError()])]
)
async def test_the_bodys_exception_comes_out_as_itself(url, error):
    with pytest.raises(type(error)) as caught:
        async with dagwatch.open_client(url) as client, client.open_producer("orders"):
            raise error
    assert caught.value is error


@pytest.mark.parametrize("moment", ["dialling", "sleeping"])
async def test_a_cancellation_while_reconnecting_comes_out_as_itself(tap, moment):
    with trio.CancelScope() as scope:
        async with dagwatch.open_client(tap.url) as client, client.open_watch("orders") as watch:
            with tap.on_request(schema.Connect):
                await force_close(watch)
                await trio.sleep(5 if moment == "dialling" else 0.05)
                scope.cancel()
                dials = len(tap.dial_times)
                await trio.sleep_forever()
    await trio.sleep(600)
    assert scope.cancelled_caught
    assert len(tap.dial_times) == dials


async def test_a_client_opened_in_a_cancelled_scope_leaves_nothing(url):
    await wait_all_tasks_blocked()
    before = tasks()
    with trio.CancelScope() as scope:
        scope.cancel()
        async with dagwatch.open_client(url):
            await trio.sleep_forever()
    await trio.sleep(60)
    assert (scope.cancelled_caught, tasks()) == (True, before)


async def test_a_cancelled_body_still_flushes_its_sends_and_acks(sim, url, producer):
    await producer.send(b"first")
    with trio.CancelScope() as scope:
        async with (
            dagwatch.open_client(url) as client,
            client.open_queue_consumer("orders", "work") as consumer,
            client.open_producer("orders") as own_producer,
        ):
            await take(consumer, 1)
            scope.deadline = trio.current_time()
            await own_producer.send(b"second")
    async with dagwatch.open_admin(sim.admin_url) as admin:
        assert await admin.backlog("orders") == {"work": 1}
    assert [message.value for message in sim.messages("orders")] == [b"first", b"second"]


@pytest.mark.parametrize(("cancel_after", "limit"), [(0, 1), (3, 4)], ids=["body", "close"])
async def test_a_cancelled_close_takes_a_second_at_most(tap, client, producer, cancel_after, limit):
    await producer.send(b"")
    start = trio.current_time()
    with tap.on_request(schema.Ack), trio.CancelScope() as scope:
        async with client.open_queue_consumer("orders", "work") as consumer:
            await take(consumer, 1)
            scope.deadline = start + cancel_after
            await trio.sleep(0.001)
    assert scope.cancelled_caught
    assert cancel_after < trio.current_time() - start <= limit


async def test_nested_blocks_share_that_second(tap):
    with trio.CancelScope() as scope:
        async with dagwatch.open_client(tap.url) as client, AsyncExitStack() as stack:
            for _ in range(8):
                await stack.enter_async_context(client.open_producer("orders"))
            start, tap.data.silent = trio.current_time(), True
            scope.cancel()
            await trio.sleep_forever()
    assert 0 < trio.current_time() - start <= 1


async def test_an_exit_from_the_event_handler_comes_out_as_itself(tap):
    # A stray Cancelled is caught too, since it would end this test without failing it.
    with pytest.raises((SystemExit, trio.Cancelled), match=r"^3$"):  # noqa: PT012
        async with dagwatch.open_client(tap.url, on_event=lambda event: sys.exit(3)):
            tap.cut()
            await trio.sleep_forever()


@pytest.mark.parametrize("closer", ["consumer", "client"])
async def test_unconfirmed_acks_are_raised_once_after_the_close_timeout(
    tap, client, producer, consumer, closer
):
    await producer.send(b"")
    await take(consumer, 1)
    start = trio.current_time()
    with tap.on_request(schema.Ack), pytest.raises(dagwatch.CommitError):
        await {"consumer": consumer, "client": client}[closer].aclose()
    assert trio.current_time() - start == pytest.approx(10)


async def test_unconfirmed_sends_are_raised_by_the_close_and_by_their_callers(
    tap, producer, nursery
):
    outcomes = []
    with tap.on_reply(schema.SendReceipt):
        nursery.start_soon(expect, dagwatch.SendError, lambda: producer.send(b"v"), outcomes)
        await wait_all_tasks_blocked()
        await expect(dagwatch.SendError, producer.aclose, outcomes)
    await wait_all_tasks_blocked()
    assert [(error.value, error.maybe_stored) for error in outcomes] == [(b"v", True)] * 2


async def test_closing_acks_nothing(client, producer):
    for number in range(12):
        await producer.send(b"%d" % number)
    async with client.open_queue_consumer("orders", "work") as consumer:
        await take(consumer, 1, ack=False)
        await until(lambda: consumer.statistics().buffered_bytes)
    async with client.open_queue_consumer("orders", "work") as consumer:
        assert len({message.value for message in await take(consumer, 12)}) == 12


async def test_a_receive_cancelled_at_any_moment_loses_nothing(producer, consumer, nursery):
    received = []
    for number in range(1000):
        nursery.start_soon(producer.send, b"%d" % number)
        async with trio.open_nursery() as race:

            async def receive():
                received.append(await consumer.receive())

            race.start_soon(receive)
            for _ in range(number % 25):
                await trio.lowlevel.checkpoint()
            race.cancel_scope.cancel()
    received += await take(consumer, 1000 - len(received))
    assert sorted(int(message.value) for message in received) == list(range(1000))


@pytest.mark.parametrize("wire", ["ws"])
@pytest.mark.parametrize("passes", range(6))
async def test_a_websocket_ping_during_the_close_raises_nothing(tap, nursery, passes):
    async def ping(socket):
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        with suppress(Exception):
            await socket.ping()

    async with dagwatch.open_client(tap.url) as client:
        nursery.start_soon(ping, tap.service.client_socket)
    assert client.statistics().error is None


async def test_a_bug_in_a_background_task_fails_every_object_and_cancels_nothing(
    sim, client, watch, monkeypatch
):
    monkeypatch.setattr(DagWatch, "_adopt", lambda *_: 1 / 0)
    sim.split("orders", 0)
    await trio.sleep(1)
    with pytest.raises(dagwatch.DagwatchError, match="a bug in dagwatch"):
        await epoch(watch, 1)
    with pytest.raises(dagwatch.DagwatchError, match="ZeroDivisionError"):
        await client.aclose()


async def test_a_bug_in_a_timer_does_not_look_like_the_end_of_the_messages(client, consumer):
    client._pool.timers.call_later(1, lambda: 1 / 0)
    with pytest.raises(dagwatch.DagwatchError, match="ZeroDivisionError"):
        await anext(consumer)
    with pytest.raises(dagwatch.DagwatchError, match="ZeroDivisionError"):
        await client.aclose()
