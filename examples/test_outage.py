"""Test your own code against an outage and against chaos, with no broker and no Java.

    pytest examples/test_outage.py

Installing dagwatch is all that the `simulator` fixture needs.
"""

import pytest
import trio

import broker_sim
import dagwatch
import dagwatch.blocking


@pytest.mark.simulator(brokers=3, deduplication=True)
def test_orders_placed_during_an_outage_are_billed(simulator: broker_sim.Simulator) -> None:
    audit = broker_sim.Audit(simulator)
    with (
        dagwatch.blocking.open_client(simulator.pulsar_url) as client,
        client.open_producer("orders", create=True) as producer,
        client.open_stream_consumer("orders", "billing") as consumer,
    ):
        with simulator.outage():
            simulator.split("orders", 0)
            for number in range(100):
                order, customer = b"order %d" % number, f"customer-{number % 7}"
                audit.sent(order, key=customer)
                producer.enqueue(order, key=customer)
        while audit.missing:
            message = consumer.receive(timeout=30)
            audit.received(message)
            consumer.ack(message)
    audit.assert_delivered(exactly_once=True)
    assert simulator.backlog("orders", "billing") == 0


async def bill_through_chaos(sim: broker_sim.Simulator) -> None:
    audit = broker_sim.Audit(sim)
    async with (
        dagwatch.open_client(sim.pulsar_url, admin_url=sim.admin_url) as client,
        client.open_producer("orders", create=True, send_timeout=None) as producer,
        client.open_stream_consumer("orders", "billing") as consumer,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(consumer.process, audit.received)
        with sim.chaos("orders"):
            for number in range(30):
                order, customer = b"order %d" % number, f"customer-{number % 7}"
                audit.sent(order, key=customer)
                await producer.enqueue(order, key=customer)
                await trio.sleep(0.5)
        await trio.sleep(120)  # calm, on a mock clock
        consumer.stop()
    audit.assert_delivered()


def test_no_order_is_lost_or_overtaken_in_chaos() -> None:
    broker_sim.simulate(bill_through_chaos, seeds=range(5), brokers=3)
