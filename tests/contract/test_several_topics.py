"""One consumer of several topics, and what a broker tells it when they are deleted."""

import pytest

import dagwatch
from tests.support.several_topics import comings_and_goings, origins
from tests.support.waiting import take, until


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    return getattr(client, f"open_{request.param}_consumer")


async def send(client, topic, value):
    async with client.open_producer(topic) as producer:
        await producer.send(value, key="k")


async def test_a_list_may_mix_scalable_and_classic_topics(backend, client, admin, subscribe, topic):
    scalable, classic = f"{topic}-a", f"{topic}-b"
    await admin.create(scalable)
    await backend.create_classic(classic, 2)
    for value in (b"1", b"2"):  # the first does not come again
        async with subscribe([scalable, classic], "work") as consumer:
            await send(client, scalable, value)
            await send(client, classic, value)
            assert origins(await take(consumer, 2)) == [(scalable, value), (classic, value)]


async def test_a_namespace_is_followed_through_a_deletion_and_a_new_topic_of_that_name(
    client, admin, subscribe, namespace, events
):
    orders, ours = f"{namespace}/orders", {"team": "pay"}
    source = dagwatch.Namespace(namespace, properties=ours)
    async with subscribe(source, "work", start="latest") as consumer:
        await admin.create(f"{namespace}/others")
        await admin.create(orders, properties=ours)
        await send(client, orders, b"old")
        [old] = await take(consumer, 1, ack=False)

        await admin.delete(orders)
        await until(lambda: comings_and_goings(events, "orders") == "+-")
        consumer.ack(old)
        await consumer.commit()

        await admin.create(orders, properties=ours)
        await send(client, orders, b"new")
        assert origins(await take(consumer, 1)) == [("orders", b"new")]
        await consumer.commit()
        assert await admin.backlog(orders) == {"work": 0}
        assert consumer.statistics().received == 2
    assert [comings_and_goings(events, name) for name in ("orders", "others")] == ["+-+", ""]
