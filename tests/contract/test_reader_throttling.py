"""A checkpoint consumer tells a dispatch rate from an idle topic."""

import pytest

from dagwatch._protocol import schema
from tests.support.raw_policies import segment_under
from tests.support.waiting import take, until


@pytest.fixture(autouse=True)
def _asks_soon(monkeypatch):
    monkeypatch.setattr("dagwatch._checkpoint.throttle_check._INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("dagwatch._consume.health.EXPLAIN_AFTER_SECONDS", 0)


def answers(tap):
    replies = (reply for line in tap.lines for reply in line.replies)
    return sum(isinstance(reply, schema.GetLastMessageIdResponse) for reply in replies)


@pytest.mark.parametrize("start", ["earliest", "latest"])
async def test_a_reader_that_has_everything_is_not_stalled(
    client, tap, line, segment, topic, start
):
    await line.publish(segment, *[None] * 3)
    async with client.open_checkpoint_consumer(topic, start=start) as consumer:
        await take(consumer, 3 if start == "earliest" else 0, ack=False)
        before = answers(tap)
        await until(lambda: answers(tap) >= before + 3)
        statistics = consumer.statistics()
    assert (statistics.stalled_for, statistics.waiting_for) == (0, None)


async def test_a_reader_that_a_dispatch_rate_holds_back_says_so(backend, client, line, namespace):
    rate = {
        "dispatchThrottlingRateInMsg": 5,
        "dispatchThrottlingRateInByte": -1,
        "ratePeriodInSecond": 3600,
    }
    await line.publish(await segment_under(backend, namespace, dispatchRate=rate), *[None] * 20)
    async with client.open_checkpoint_consumer(f"{namespace}/t") as consumer:
        await take(consumer, 5, ack=False)
        await until(lambda: "dispatch rate" in (consumer.statistics().waiting_for or ""))
        assert consumer.statistics().stalled_for > 0
