"""Awkward behaviour that the client avoids, and that the simulator must share with Pulsar."""

import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import InitialPosition, ServerError, SubType
from tests.support.raw import open_raw
from tests.support.raw_consuming import first_segment


def watch(name, **fields):
    return schema.ScalableTopicLookup(session_id=1, topic=name, **fields)


@pytest.mark.parametrize(
    "command",
    [
        watch("a/b"),
        watch(""),
        schema.Send(producer_id=1, sequence_id=0),
        schema.Success(request_id=1),
    ],
    ids=["a name of two parts", "an empty name", "an unknown producer", "a broker's command"],
)
async def test_a_mistake_closes_the_whole_connection(backend, command):
    with pytest.RaisesGroup(ConnectionResetError, allow_unwrapped=True):
        async with open_raw(backend.url) as raw:
            await raw.ask(command)
    backend.violations.clear()


async def test_a_classic_name_gets_a_layout_where_nothing_exists(backend, topic):
    async with open_raw(backend.url) as raw:
        update = await raw.ask(watch(topic, create_if_missing=False))
    assert [s.legacy_topic_name for s in update.dag.segments] == [
        f"persistent://public/default/{topic}"
    ]


async def test_a_watch_creates_by_default_and_so_hides_a_classic_topic(backend, admin, topic):
    await backend.create_classic(topic, 2)
    async with open_raw(backend.url) as raw:
        update = await raw.ask(watch(f"topic://public/default/{topic}"))
    assert [segment.legacy_topic_name for segment in update.dag.segments] == [""]
    assert (await admin.layout(topic)).epoch == 0


async def test_a_seal_closes_a_producer_and_refuses_the_next(backend, admin, topic):
    await admin.create(topic)
    async with open_raw(backend.url) as raw:
        await raw.attach(schema.Producer(topic=first_segment(topic), producer_id=1, request_id=1))
        await admin.split(topic, 0)
        assert await raw.receive() == schema.CloseProducer(producer_id=1, request_id=2**64 - 1)
        reply = await raw.attach(
            schema.Producer(topic=first_segment(topic), producer_id=2, request_id=2)
        )
    assert reply.error == ServerError.TopicTerminatedError


@pytest.mark.unloads
async def test_an_empty_sealed_segment_cannot_be_read_from_its_start_after_a_reload(
    backend, admin, topic
):
    await admin.create(topic)
    await admin.split(topic, 0)
    await backend.unload()
    subscribe = schema.Subscribe(
        topic=first_segment(topic),
        subscription="new",
        subType=SubType.SHARED,
        initialPosition=InitialPosition.EARLIEST,
        consumer_id=1,
        request_id=1,
    )
    async with open_raw(backend.url) as raw:
        reply = await raw.attach(subscribe)
    assert (reply.error, reply.message) == (ServerError.UnknownError, "")
