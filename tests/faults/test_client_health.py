"""A client's statistics as the one health check of all that it has open."""

import pytest
import trio

import dagwatch
from tests.support.waiting import take, until


async def test_a_client_names_the_object_that_is_stalled_longest(sim, tap, client, consumer):
    sim.append("orders", 0, [b"1", b"2"])
    [message] = await take(consumer, 1, ack=False)
    await trio.sleep(10)
    async with client.open_queue_consumer("orders", "other"):
        await trio.sleep(10)
        now = client.statistics()
    assert now.stalled_for == pytest.approx(20, abs=1)
    assert "the consumer of topic://public/default/orders" in now.waiting_for
    assert str(message.id) in now.waiting_for
    consumer.ack_all([message, await consumer.receive()])
    await consumer.commit()
    assert (client.statistics().stalled_for, client.statistics().waiting_for) == (0, None)


@pytest.mark.parametrize("opener", ["watch", "stream_consumer", "checkpoint_consumer"])
async def test_an_object_that_has_failed_stalls_its_client_until_its_block_ends(
    sim, tap, client, opener
):
    arguments = ["work"] * (opener == "stream_consumer")
    opening = getattr(client, f"open_{opener}")("orders", *arguments)
    failed = await opening.__aenter__()
    sim.delete("orders")
    tap.cut()
    await until(lambda: failed.statistics().error)
    await trio.sleep(100)
    now = client.statistics()
    assert (now.error, round(now.stalled_for)) == (None, 100)
    assert f"has failed: {failed.statistics().error}" in now.waiting_for
    with pytest.raises(dagwatch.TopicNotFoundError):
        await opening.__aexit__(None, None, None)
    assert (client.statistics().stalled_for, client.statistics().waiting_for) == (0, None)


async def test_closing_an_object_that_has_failed_ends_the_stall(sim, tap, client, watch):
    sim.delete("orders")
    tap.cut()
    await until(lambda: watch.statistics().error)
    with pytest.raises(dagwatch.TopicNotFoundError):
        await watch.aclose()
    await trio.sleep(100)
    assert client.statistics().stalled_for == 0


async def test_an_object_that_was_closed_on_purpose_is_no_stall(client, consumer):
    await consumer.aclose()
    await trio.sleep(100)
    assert (client.statistics().stalled_for, client.statistics().waiting_for) == (0, None)
