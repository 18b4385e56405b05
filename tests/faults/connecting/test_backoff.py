import logging
from contextlib import AsyncExitStack
from itertools import pairwise
from random import Random

import pytest
import trio

import dagwatch
from dagwatch import Disconnected, Reconnected, Reconnecting
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from dagwatch.testing import force_close
from tests.support.layouts import dag
from tests.support.waiting import epoch, until

HOUR = 3600


def assert_doubling_from_100_ms_to_30_s(delays):
    assert len(delays) > 20
    for number, delay in enumerate(delays):
        ceiling = min(0.2 * 2**number, 30)
        assert ceiling / 2 - 1e-6 <= delay <= ceiling + 1e-6, number


def delays(events):
    return [event.delay for event in events.of(Reconnecting)]


async def test_an_hours_outage_shows_growing_delays_that_reset_on_the_repush(sim, watch, events):
    with sim.outage():
        sim.split("orders", 0)
        await trio.sleep(HOUR)
        assert watch.layout.epoch == 0
        assert len(events.of(Disconnected)) == 1
    with trio.fail_after(30.01):
        await epoch(watch, 1)
    attempts = events.of(Reconnecting)
    assert_doubling_from_100_ms_to_30_s(delays(events))
    assert [event.attempt for event in attempts] == list(range(1, len(attempts) + 1))

    await force_close(watch)
    await events.wait_for(Reconnected, 2)
    assert events[-2].attempt == 1
    assert 0.1 <= events[-2].delay <= 0.2


async def test_the_announced_delays_are_the_ones_that_are_waited(tap, watch, events):
    with tap.outage():
        await trio.sleep(600)
    waits = [b - a for a, b in pairwise(tap.dial_times)]
    assert waits == pytest.approx(delays(events)[: len(waits)])


def hang_up(line, frame):
    line.hang_up()


def refuse_handshake(line, frame):
    line.to_client(
        schema.Error(request_id=2**64 - 1, error=ServerError.ServiceNotReady, message="")
    )


@pytest.mark.parametrize(
    "misbehave",
    [
        lambda tap: tap.answering_watches(error=ServerError.ServiceNotReady),
        lambda tap: tap.answering_watches(error=4242),
        lambda tap: tap.answering_watches(dag=dag()),
        lambda tap: tap.on_request(schema.ScalableTopicLookup, hang_up),
        lambda tap: tap.on_request(schema.Connect, refuse_handshake),
    ],
    ids=["refuses", "unknown error", "invalid layout", "hangs up", "refuses the handshake"],
)
async def test_a_broker_that_accepts_and_then_refuses_causes_no_hot_loop(
    sim, tap, watch, events, misbehave
):
    with misbehave(tap):
        await force_close(watch)
        await trio.sleep(HOUR)
        assert not watch.statistics().connected
    # The first delay is the connection's; a refused watch then starts its own.
    assert_doubling_from_100_ms_to_30_s(delays(events)[len(tap.lines) == 2 :])
    assert len(tap.lines) + len(tap.requests(schema.ScalableTopicLookup)) < 2 * HOUR / 15

    sim.split("orders", 0)
    await epoch(watch, 1)
    assert watch.statistics().reconnects == 1


async def test_a_bad_frame_behind_every_good_layout_causes_no_hot_loop(tap, watch, events):
    def follow_with_garbage(line, frame):
        line.to_client(frame)
        line.to_client(b"\xc1" * 8)

    with tap.on_reply(schema.ScalableTopicUpdate, follow_with_garbage):
        await force_close(watch)
        await trio.sleep(HOUR)
    assert_doubling_from_100_ms_to_30_s(delays(events))


async def test_a_segment_that_is_closed_after_every_subscribe_backs_off_and_is_reported(
    tap, consumer, events
):
    def close(line, frame):
        line.to_client(schema.CloseConsumer(consumer_id=frame.command.consumer_id, request_id=0))

    with tap.on_request(schema.Flow, close):
        tap.data.cut()
        await trio.sleep(600)
    assert len(tap.requests(schema.Subscribe)) < 60
    assert "keeps being closed" in str(events.of(Reconnecting)[-1].cause)


@pytest.mark.parametrize(
    "misbehave",
    [
        lambda tap: tap.on_request(schema.ScalableTopicLookup),
        lambda tap: tap.answering_watches(error=ServerError.ServiceNotReady),
    ],
    ids=["no answer", "not ready"],
)
async def test_a_watch_leaves_a_broker_that_answers_only_pings(sim, tap, url, misbehave):
    async with (
        dagwatch.open_client(f"{tap.url},{url}") as client,
        client.open_watch("orders") as watch,
    ):
        with misbehave(tap):
            tap.service.to_client(schema.ScalableTopicUpdate(session_id=watch.session_id, error=0))
            await trio.sleep(100)
            sim.split("orders", 0)
            await epoch(watch, 1)


async def test_a_connection_that_lasts_without_a_layout_resets_nothing(tap, watch, events):
    with tap.answering_watches(error=ServerError.ServiceNotReady):
        with tap.outage():
            await trio.sleep(600)
        await trio.sleep(600)
        await force_close(watch)
        await trio.testing.wait_all_tasks_blocked()
    assert events[-1].delay >= 15


async def test_the_clients_own_backoff_applies(url, sim, events):
    backoff = dagwatch.Backoff(initial=2, maximum=5, rng=Random(1))
    async with dagwatch.open_client(url, backoff=backoff, on_event=events) as client:
        async with client.open_watch("orders"):
            with sim.outage():
                await trio.sleep(60)
    rng = Random(1)
    assert delays(events)[:3] == [rng.uniform(2, 4), rng.uniform(2.5, 5), rng.uniform(2.5, 5)]


async def test_many_clients_stay_spread_out_at_the_cap(sim, events):
    async with AsyncExitStack() as stack:
        for seed in range(100):
            backoff = dagwatch.Backoff(rng=Random(seed))
            opening = dagwatch.open_client(sim.pulsar_url, backoff=backoff, on_event=events)
            await stack.enter_async_context(opening)
        with sim.outage():
            await trio.sleep(600)
    seconds = [int(events.time_of(event)) for event in events.of(Reconnecting)]
    assert max(seconds.count(second) for second in range(300, 600)) < 20


async def test_many_watches_share_one_dial_and_need_no_tasks(sim, tap, client):
    def tasks():
        return trio.lowlevel.current_statistics().tasks_living

    async with AsyncExitStack() as stack:
        before = tasks()
        watches = [await stack.enter_async_context(client.open_watch("orders")) for _ in range(200)]
        assert tasks() == before
        await force_close(watches[0])
        sim.split("orders", 0)
        await until(lambda: all(watch.layout.epoch == 1 for watch in watches))
    assert len(tap.dial_times) == 2
    assert len({watch.session_id for watch in watches}) == 200


async def test_an_outage_shows_in_statistics_and_in_the_log(sim, url, events, caplog):
    caplog.set_level(logging.INFO, "dagwatch")
    async with dagwatch.open_client(url, on_event=events) as client:
        async with client.open_watch("orders") as watch:
            with sim.outage():
                await events.wait_for(Reconnecting, 2)
                during = watch.statistics()
                assert not client.statistics().connected
            await events.wait_for(Reconnected)
    assert (during.connected, during.reconnects, during.error) == (False, 0, None)
    assert "the watch of topic://public/default/orders waits" in during.waiting_for
    assert f"cannot connect to {url}" in during.waiting_for

    lines = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert lines[0] == ("WARNING", f"disconnected: {url} closed the connection")
    assert lines[2] == (
        "INFO",
        f"reconnecting to {url} in {events[2].delay:.2f} s: {events[2].cause}",
    )
    assert lines[-1] == ("INFO", "the watch of topic://public/default/orders is reconnected")


async def test_a_client_with_nothing_open_reports_its_own_outages(tap, client, events):
    with tap.outage():
        await trio.sleep(600)
    await events.wait_for(Reconnected)
    assert {(event.source, event.topic) for event in events} == {("client", None)}
    await trio.sleep(31)
    tap.cut()
    await events.wait_for(Reconnected, 2)
    assert events[-2].delay <= 0.2
    assert client.statistics().reconnects == 2


async def test_the_client_reports_the_end_of_every_outage_that_it_began_to_report(
    tap, client, events
):
    with tap.outage():
        await trio.sleep(600)
    async with client.open_watch("orders"):
        assert (type(events[-1]), events[-1].source) == (Reconnected, "client")


async def test_an_event_handler_that_raises_harms_nothing(sim, url, caplog):
    async with dagwatch.open_client(url, on_event=lambda event: 1 / 0) as client:
        async with client.open_watch("orders") as watch:
            await force_close(watch)
            sim.split("orders", 0)
            await epoch(watch, 1)
    assert "ZeroDivisionError" in caplog.text
