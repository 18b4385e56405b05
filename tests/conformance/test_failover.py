"""A producer and all three consumers lose their broker. Repeats are allowed."""

from contextlib import asynccontextmanager

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.rounds import ROUND, receiving, sending_rounds


@asynccontextmanager
async def all_clients_at_work(client, topic):
    async with (
        receiving(client.open_queue_consumer(topic, "queue")) as queue,
        receiving(client.open_stream_consumer(topic, "stream")) as stream,
        receiving(client.open_checkpoint_consumer(topic)) as checkpoint,
    ):
        async with (
            client.open_producer(topic, send_timeout=None) as producer,
            sending_rounds(producer) as rounds,
        ):
            yield
        for consumer in (queue, stream, checkpoint):
            await consumer.wait_for(rounds.begun * len(ROUND))
    assert {key: sorted(each) for key, each in queue.first_copies.items()} == rounds.sent
    assert stream.first_copies == checkpoint.first_copies == rounds.sent


async def test_every_client_goes_on_after_an_unload(backend, client, tap, admin, namespace):
    topic = (await admin.create(f"{namespace}/t", 2)).topic
    async with all_clients_at_work(client, topic):
        before = sorted(reply.producer_name for reply in tap.replies(schema.ProducerSuccess))
        await backend.rest("PUT", f"namespaces/{namespace}/unload")
    attached = [reply.producer_name for reply in tap.replies(schema.ProducerSuccess)]
    assert len(before) == 2
    assert sorted(set(attached[2:])) == before


async def test_every_client_goes_on_after_a_simulated_crash(events):
    async with (
        broker_sim.open_simulator() as sim,
        dagwatch.open_client(sim.pulsar_url, admin_url=sim.admin_url, on_event=events) as client,
    ):
        sim.create("orders", 2)
        async with all_clients_at_work(client, "orders"):
            with sim.outage():
                await events.wait_for(dagwatch.Reconnecting, 8)
