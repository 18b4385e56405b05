"""A producer and all three consumers lose their broker."""

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.rounds import all_clients_at_work


async def test_every_client_goes_on_after_an_unload(backend, client, tap, admin, namespace):
    topic = (await admin.create(f"{namespace}/t", 2)).topic
    async with all_clients_at_work(client, topic):
        before = sorted(reply.producer_name for reply in tap.replies(schema.ProducerSuccess))
        await backend.unload(namespace)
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
