"""A producer's name that is wanted while its holder's connection is half open."""

import pytest
import trio

from dagwatch._protocol import schema
from tests.support.raw import open_raw
from tests.support.raw_consuming import first_segment, open_line

SEGMENT = first_segment("orders")
HOLD = schema.Producer(topic=SEGMENT, producer_name="p", producer_id=1, request_id=1)


async def test_a_producer_takes_its_name_from_a_half_open_connection(url, client):
    async with open_line(url) as mute:
        await mute.try_to_produce(SEGMENT, producer_name="billing-seg-0")
        with trio.fail_after(6):
            async with client.open_producer("orders", name="billing") as producer:
                assert await producer.send(b"")


async def test_a_holder_that_leaves_frees_its_name_at_once(url):
    async with open_line(url) as line:
        async with open_raw(url) as holder:
            await holder.attach(HOLD)
            await line.send(HOLD)
            await line.catch_up()
        with trio.fail_after(1):
            await line.take(lambda reply: isinstance(reply, schema.ProducerSuccess))


@pytest.mark.parametrize("how", ["closes", "leaves"])
async def test_a_contender_that_gives_up_does_not_get_the_name(url, how):
    async with open_raw(url) as holder, open_line(url) as line:
        await holder.attach(HOLD)
        async with open_line(url) as contender:
            await contender.send(HOLD)
            await contender.catch_up()
            if how == "closes":
                await contender.request(schema.CloseProducer(producer_id=1))
                await trio.sleep(6)
                assert contender.take_nowait(lambda _: True) == []
        await trio.sleep(6)
        with trio.fail_after(1):
            _, reply = await line.try_to_produce(SEGMENT, producer_name="p")
    assert isinstance(reply, schema.ProducerSuccess)
