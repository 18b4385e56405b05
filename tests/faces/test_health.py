"""A consumer's health and `ack_through`, where messages are taken on the caller's thread."""

import asyncio

import pytest

from dagwatch import aio
from dagwatch._consume import health
from tests.support.faces import eventually, on_asyncio, until

STALL_SECONDS = 0.1


@pytest.fixture
def wait_for_the_warning(monkeypatch, caplog):
    """It does not call `statistics()`, whose first call must be right without that help."""
    monkeypatch.setattr(health, "_INTERVAL_SECONDS", STALL_SECONDS / 5)
    monkeypatch.setattr(health, "EXPLAIN_AFTER_SECONDS", STALL_SECONDS)
    monkeypatch.setattr(health, "_WARN_AFTER_SECONDS", STALL_SECONDS)
    return lambda words: eventually(lambda: words in caplog.text)


def assert_stalled(consumer, words):
    now = consumer.statistics()
    assert now.stalled_for >= STALL_SECONDS
    assert words in now.waiting_for


@pytest.mark.usefixtures("wait_for_the_warning")
def test_a_message_without_an_ack_is_a_stall_until_an_ack_through_covers_it(sim, client):
    with client.open_stream_consumer("orders", "work") as consumer:
        sim.append("orders", 0, [b"a", b"b", b"c"])
        first, second, third = (consumer.receive() for _ in range(3))
        eventually(lambda: str(first.id) in (consumer.statistics().waiting_for or ""))
        consumer.ack_through(second)
        eventually(lambda: str(third.id) in (consumer.statistics().waiting_for or ""))
    with client.open_stream_consumer("orders", "work") as consumer:
        again = consumer.receive()
        assert again.value == b"c"
        consumer.ack_through(again)
        consumer.commit()
        assert consumer.statistics().stalled_for == 0


def test_messages_that_nobody_asks_for_are_a_stall(wait_for_the_warning, sim, client):
    sim.append("orders", 0, [b"a"])
    with client.open_checkpoint_consumer("orders") as consumer:
        wait_for_the_warning("with no receive")
        assert_stalled(consumer, "with no receive")


@pytest.mark.parametrize("call", ["receive", "process"])
@on_asyncio
async def test_a_blocked_loop_is_a_stall(wait_for_the_warning, sim, call):
    async with (
        aio.open_client(sim.pulsar_url, admin_url=sim.admin_url) as client,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        waiting = consumer.receive() if call == "receive" else consumer.process(print)
        task = asyncio.create_task(waiting)
        await until(lambda: call == "receive" or consumer._core._processing)
        await asyncio.sleep(0)
        sim.append("orders", 0, [b"a"])
        wait_for_the_warning("messages have waited")
        assert_stalled(consumer, "messages have waited")
        if call == "process":
            consumer.stop()
        await task
