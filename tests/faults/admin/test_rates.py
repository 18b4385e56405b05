"""The rates of `watch` and `lag`, and how they are shown."""

import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trio
from rich.cells import cell_len
from rich.console import Console

import dagwatch
from dagwatch._admin.rates import History, Rates
from dagwatch._admin.samples import take_sample
from dagwatch._cli.monitoring.drawing import _View
from dagwatch._cli.monitoring.figures import describe_backlog, describe_traffic, format_bytes_in
from dagwatch._cli.monitoring.lag_report import report
from dagwatch._cli.monitoring.polling import Poller, Unavailable
from dagwatch._model.names import TopicName
from tests.support.admin_faults import DENIED, answering
from tests.support.tap import open_listener
from tests.support.waiting import take

HOSTILE = "a\x1b[2J\n[red]" + "帳簿" * 30


@pytest.fixture
async def admin(sim):
    async with dagwatch.open_admin(sim.admin_url) as admin:
        yield admin


@pytest.fixture
def look(admin):
    """Samples a topic, a second after the last time."""
    history = History()

    async def look(topic="orders", *, classic=False):
        await trio.sleep(1)
        name = TopicName.parse(topic)
        return history.add(await take_sample(admin, name, classic=classic, exact=True))

    return look


def append(sim, entries, segment_id=0, topic="orders"):
    for _ in range(entries):
        sim.append(topic, segment_id, [b"x" * 100] * 2)


def trend(rates):
    return describe_backlog(rates, rates.stats.subscriptions["work"])


def screen(view, width, height=24):
    console = Console(width=width, height=height, color_system=None)
    with console.capture() as capture:
        console.print(view.render(console))
    return [line.rstrip() for line in capture.get().splitlines()]


async def test_a_backlog_grows_stays_and_shrinks(sim, consumer, look):
    assert (await look()).bytes_in == {}
    append(sim, 60)
    rates = await look()
    assert trend(rates) == "backlog 60, growing by 60/s"
    assert rates.messages_in == {0: pytest.approx(120)}
    for _ in range(10):
        rates = await look()
    assert (trend(rates), describe_traffic(rates)) == ("backlog 60, steady", "in: 0 B/s")
    await take(consumer, 40)
    await consumer.commit()
    assert trend(await look()) == "backlog 40, shrinking by 2/s, about 20 s to go"


async def test_a_backlog_that_moves_on_to_new_segments_is_not_shrinking(sim, consumer, look):
    append(sim, 20)
    await look()
    sim.split("orders", 0)
    await take(consumer, 40)
    await consumer.commit()
    append(sim, 20, 1)
    rates = await look()
    assert trend(rates) == "backlog 20, steady"
    assert describe_traffic(rates).endswith(" ~40 messages/s, 100% of it to segment 1")


async def test_a_backlog_that_is_partly_unknown_has_no_trend(sim, look):
    async with dagwatch.open_client(sim.url) as client:
        async with client.open_queue_consumer("orders", "work", create=True):
            pass  # which leaves it unregistered, so that it gets no position in the children
    append(sim, 20)
    sim.split("orders", 0)
    await look()
    append(sim, 500, 1)
    assert trend(await look()) == "backlog 20+"


async def test_a_segment_that_gives_no_figures_any_more_has_no_rate(sim, consumer, look):
    await look()
    append(sim, 9)
    assert (await look()).bytes_in
    with answering("/segments/0/stats", lambda: DENIED):
        assert describe_traffic(await look()) == "in: not known"


async def test_figures_show_their_age_between_the_looks_of_a_long_interval(watch, look):
    view = _View(watch.layout)
    view.apply(await look())
    assert "old" not in "".join(screen(view, 80))
    await trio.sleep(300)
    assert "these figures are 5 min old" in screen(view, 80)


@pytest.mark.parametrize("classic", [False, True])
async def test_a_total_that_falls_gives_no_rate_and_spoils_no_later_one(sim, look, classic):
    sim.create_classic("t") if classic else sim.create("t")
    look = partial(look, "t", classic=classic)
    append(sim, 9, topic="t")
    await look()
    sim.unload("t") if classic else sim.trim("t", 0)
    assert describe_traffic(await look()) == "in: not known"
    append(sim, 3, topic="t")
    assert (await look()).messages_in == {0: pytest.approx(6)}


@pytest.mark.parametrize(
    ("rate", "text"),
    [
        (0, "0 B/s"),
        (999.4, "999 B/s"),
        (999.6, "1.0 kB/s"),
        (9_960, "10 kB/s"),
        (2e12, "2000 GB/s"),
    ],
)
def test_a_rate_has_about_three_digits(rate, text):
    assert format_bytes_in(rate) == text


@asynccontextmanager
async def polling(url, watch, subscription=None):
    """Yields a function that gives the poller's next update."""
    sender, updates = trio.open_memory_channel(100)
    poller = Poller(dagwatch.open_admin(url), subscription, 2, sender.send_nowait)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(poller.run, watch)
        with trio.fail_after(100):
            yield updates.receive
        nursery.cancel_scope.cancel()


async def test_an_outage_is_told_once_marks_the_figures_and_is_not_averaged_over(sim, watch):
    view = _View(watch.layout)
    async with polling(sim.admin_url, watch) as update:
        view.apply(await update())
        view.apply(await update())
        with sim.outage():
            view.apply(await update())
            await trio.sleep(30)
            assert "○ stale: these figures are 32 s old" in screen(view, 80)
        view.apply(rates := await update())
        assert (type(rates), rates.seconds) == (Rates, 0)
        assert "stale" not in "".join(screen(view, 80))


async def test_a_service_that_says_nothing_is_reported_long_before_it_times_out(watch):
    async def say_nothing(_stream):
        await trio.sleep_forever()

    began = trio.current_time()
    async with (
        open_listener(say_nothing, memory=True) as address,
        polling(f"http://{address}", watch) as update,
    ):
        assert await update() == Unavailable("the admin service has not answered within 5 s")
        assert trio.current_time() - began == pytest.approx(5)


async def test_a_watch_waits_for_a_subscription_and_follows_a_migration(sim, client, admin):
    sim.create_classic("t")
    async with client.open_watch("t") as watch, polling(sim.admin_url, watch, "work") as update:
        assert "has no subscription 'work'; it has none" in (await update()).cause
        async with client.open_queue_consumer("t", "work"):
            assert (await update()).stats.classic
            sim.migrate("t")
            rates = await update()
            assert (rates.stats.classic, rates.seconds) == (False, 0)


@pytest.fixture
async def crowded(sim, client, admin, look):
    """Of 64 segments, 41 is busy, and the sealed 7 has the largest backlog."""
    sim.create("t", 63)
    for name in ("work", "b", "c", "d", "e"):
        await admin.create_subscription("t", name)
    sim._cluster.register("public/default/t", HOSTILE, "QUEUE")
    append(sim, 30, 7, "t")
    sim.split("t", 7)
    await look("t")
    append(sim, 10, 41, "t")
    async with client.open_watch("t") as watch:
        return watch.layout, await look("t")


async def test_the_busiest_segment_and_the_one_furthest_behind_stay_on_any_screen(crowded):
    layout, rates = crowded
    for width, height in (40, 16), (80, 24), (200, 50):
        lines = screen(_View(layout, rates=rates), width, height)
        assert len(lines) < height
        assert all(line.isprintable() and cell_len(line) <= width for line in lines)
        (busy,) = (line for line in lines if " kB/s " in line)
        assert " 41 " in busy
        assert busy.split()[-2:] == ["10", "+10/s"]
        assert [line.split()[-2:] for line in lines if "· 7" in line] == [["30", "0/s"]]
    (busy,) = (line for line in screen(_View(layout, rates=rates), 30) if " kB/s " in line)
    assert (busy.split()[1], busy.split()[-1]) == ("41", "10")
    assert screen(_View(layout, rates=rates), 1, 1)


async def test_a_narrow_report_loses_no_name_and_says_each_status_once(crowded):
    _, rates = crowded
    lines = report(rates, datetime.now(UTC), 40).splitlines()
    assert all(line.isprintable() and cell_len(line) <= 40 for line in lines)
    assert "帳簿" * 30 in "".join(line.strip() for line in lines)
    assert lines.count("7, 41: no consumer is connected") == 6
    assert lines.count("0-6, 8-40, 42-64: up to date") == 6


async def test_a_report_says_where_a_silent_member_is_and_since_when(sim, client, look):
    async def reported(seconds, width=200):
        rates = await look()
        return report(
            rates, datetime.fromtimestamp(time.time(), UTC) + timedelta(seconds=seconds), width
        )

    append(sim, 2)
    async with client.open_queue_consumer("orders", "work", name="alice") as alice:
        messages = await take(alice, 4, ack=False)
        assert "to acknowledge 4 messages\n" in await reported(0)
        assert "messages; no ack since it connected 3 min ago\n" in await reported(200)
        alice.ack(messages[0])
        await alice.commit()
        text = await reported(7200)
        assert "to acknowledge 3 messages; no ack for 2 h\n" in text
        assert "\nalice   127.0.0.1  2 h ago    2 h ago   dagwatch-" in text
        ahead = await reported(-60, 38)  # the broker's clock
        assert "alice on 127.0.0.1 has 0; connected\n  0 s ago, last ack 0 s ago" in ahead
