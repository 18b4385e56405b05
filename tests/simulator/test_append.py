"""`append` stores the properties and event times that a handler is to see."""

from datetime import UTC, datetime

import pytest

import broker_sim
import dagwatch
from tests.support.waiting import take

MOMENT = datetime(2024, 2, 29, 12, 0, 0, 123000, tzinfo=UTC)
FIELDS = {"properties": [{"é": "", "a": "b"}, None, {}], "event_times": [None, MOMENT, None]}
EXPECTED = [({"é": "", "a": "b"}, None), ({}, MOMENT), ({}, None)]


async def test_a_consumer_gets_each_messages_own_fields(sim):
    sim.append("orders", 0, [b"0", None, b"2"], **FIELDS)
    async with (
        dagwatch.open_client(sim.url) as client,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        messages = await take(consumer, 3)
    assert [(message.properties, message.event_time) for message in messages] == EXPECTED


def test_the_simulator_on_a_thread_takes_them_too():
    with broker_sim.blocking.open_simulator() as sim:
        sim.create("orders")
        sim.append("orders", 0, [b"0", None, b"2"], **FIELDS)
    assert [message.properties for message in sim.messages("orders")] == [p for p, _ in EXPECTED]


@pytest.mark.parametrize(
    "wrong",
    [
        {"properties": {"a": "b"}},
        {"properties": [{}, {}]},
        {"properties": [{"a": 1}]},
        {"properties": ["a"]},
        {"event_times": MOMENT},
        {"event_times": [5]},
        {"event_times": [MOMENT.replace(tzinfo=None)]},
        {"event_times": [datetime(1970, 1, 1, tzinfo=UTC)]},
    ],
)
async def test_a_wrong_field_is_named_and_nothing_is_stored(sim, wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must"):
        sim.append("orders", 0, [b""], **wrong)
    assert sim.messages("orders") == []
