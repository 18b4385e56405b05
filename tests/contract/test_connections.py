"""The handshake, lookups, and what costs a client its connection, in single frames."""

import pytest
import trio

from dagwatch import ConnectError, ProtocolError
from dagwatch._model.addresses import parse_service_url
from dagwatch._net.dial import KeptAliveStream, dial
from dagwatch._net.handshake import connect_command
from dagwatch._net.wire import open_wire
from dagwatch._protocol import schema
from dagwatch._protocol.codes import LookupResult, ServerError
from dagwatch._protocol.frames import DEFAULT_MAX_FRAME_BYTES
from tests.support.raw import Raw, open_raw
from tests.support.raw_consuming import first_segment


async def answer_to_the_first(url, command):
    """None if the connection is closed instead."""
    (address,) = parse_service_url(url)
    stream = KeptAliveStream(await dial(address), address)
    answer = None
    try:
        async with stream, open_wire(stream, address) as wire:
            answer = await Raw(wire, answer_pings=False).ask(command)
    except* ConnectError:
        pass
    return answer


@pytest.mark.parametrize(("offered", "agreed"), [(20, 20), (21, 21), (99, 21)])
async def test_the_handshake_gives_the_lower_version_the_size_limit_and_the_feature(
    backend, offered, agreed
):
    connect = connect_command(None)
    connect.protocol_version = offered
    answer = await answer_to_the_first(backend.url, connect)
    assert (answer.protocol_version, answer.max_message_size) == (agreed, 5 * 2**20)
    assert answer.feature_flags.supports_scalable_topics


async def test_pings_that_two_tasks_send_at_once_are_both_answered(backend):
    async with open_raw(backend.url) as raw:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(raw.send, schema.Ping())
            nursery.start_soon(raw.send, schema.Ping())
        assert [await raw.receive(), await raw.receive()] == [schema.Pong(), schema.Pong()]


async def test_a_request_before_the_handshake_closes_the_connection(backend, topic):
    lookup = schema.Lookup(topic=first_segment(topic), request_id=1)
    assert await answer_to_the_first(backend.url, lookup) is None
    backend.violations.clear()


async def test_a_frame_over_the_limit_closes_the_connection(backend, segment):
    # Only a WebSocket says why it is closed.
    error = ProtocolError if backend.url.startswith("ws:") else ConnectionResetError
    with pytest.RaisesGroup(error, allow_unwrapped=True):
        async with open_raw(backend.url) as raw:
            await raw.attach(schema.Producer(topic=segment, producer_id=1, request_id=1))
            await raw.ask(schema.Send(producer_id=1, sequence_id=0), bytes(DEFAULT_MAX_FRAME_BYTES))
    backend.violations.clear()


async def test_a_send_after_the_clients_own_close_closes_the_connection(backend, segment):
    with pytest.RaisesGroup(ConnectionResetError, allow_unwrapped=True):
        async with open_raw(backend.url) as raw:
            await raw.attach(schema.Producer(topic=segment, producer_id=1, request_id=1))
            await raw.ask(schema.CloseProducer(producer_id=1, request_id=2))
            await raw.ask(schema.Send(producer_id=1, sequence_id=0))
    backend.violations.clear()


async def test_closing_what_was_never_open_is_harmless(line):
    await line.send(schema.ScalableTopicClose(session_id=7))
    await line.send(schema.WatchScalableTopicsClose(watch_id=7))
    for close in (schema.CloseProducer(producer_id=7), schema.CloseConsumer(consumer_id=7)):
        assert isinstance(await line.request(close), schema.Success)
    assert line.take_nowait(lambda _: True) == []


async def test_a_lone_broker_is_reached_through_its_service_url(backend, line, segment):
    owner = await line.request(schema.Lookup(topic=segment))
    assert (owner.response, owner.brokerServiceUrl) == (LookupResult.CONNECT, backend.url)
    assert owner.proxy_through_service_url


async def test_a_made_up_segment_has_an_owner_but_takes_no_client(line, segment):
    made_up = f"{segment}9"
    assert (await line.request(schema.Lookup(topic=made_up))).response == LookupResult.CONNECT
    assert (await line.try_to_produce(made_up))[1].error == ServerError.TopicNotFound
    assert await line.refusal(made_up, force_topic_creation=True) == ServerError.TopicNotFound


async def test_an_unloaded_segment_is_sure_to_take_a_producer_only_after_a_lookup(
    backend, admin, line, namespace
):
    await admin.create(f"{namespace}/t")
    segment = first_segment("t", namespace)
    await line.publish(segment, 1)
    await backend.unload(namespace)
    reply = await line.request(schema.Producer(topic=segment, producer_id=99))
    # Pulsar accepts it if anything else has looked into that part of the namespace meanwhile.
    if backend.sim or isinstance(reply, schema.Error):
        assert reply.error == ServerError.ServiceNotReady
    assert isinstance((await line.try_to_produce(segment))[1], schema.ProducerSuccess)
