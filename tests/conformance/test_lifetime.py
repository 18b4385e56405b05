"""How a client begins and ends."""

import pytest

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.tap import open_tap


async def test_a_broker_without_scalable_topics_is_sent_nothing_but_the_handshake():
    def withhold_the_feature(line, frame):
        frame.command.feature_flags.supports_scalable_topics = False
        line.to_client(frame)

    async with broker_sim.open_simulator(in_memory=True) as sim, open_tap(sim.pulsar_url) as tap:
        with (
            tap.on_reply(schema.Connected, withhold_the_feature),
            pytest.raises(dagwatch.UnsupportedBrokerError),
        ):
            async with dagwatch.open_client(tap.url) as client, client.open_watch("orders"):
                pass
    assert [type(command) for line in tap.lines for command in line.requests] == [schema.Connect]


async def test_a_close_flushes_and_a_second_one_does_nothing():
    async with (
        broker_sim.open_simulator(in_memory=True) as sim,
        dagwatch.open_client(sim.url) as client,
        client.open_producer("orders", create=True, linger=5) as producer,
        client.open_stream_consumer("orders", "work") as consumer,
    ):
        await producer.enqueue(b"lingering")
        for each in (producer, consumer, client) * 2:
            await each.aclose()
        assert [message.value for message in sim.messages("orders")] == [b"lingering"]
