"""A survey harms nobody, and its lack of an answer is not taken for one."""

import pytest
import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ProducerAccessMode, ServerError
from tests.support.raw import open_raw
from tests.support.rivals import assert_fenced, assert_taken, attach_foreign, open_rival
from tests.support.traffic import stored_values
from tests.support.waiting import until


@pytest.mark.parametrize("code", ["UnknownError", "PersistenceError", "ServiceNotReady"])
async def test_an_old_holder_asks_a_sealed_segment_until_it_answers(sim, url, tap, client, code):
    def fail(line, frame):
        if frame.command.topic_epoch:
            line.to_broker(frame)
        else:
            request_id, error = frame.command.request_id, ServerError[code]
            line.to_client(schema.Error(request_id=request_id, error=error, message="loading"))

    async with client.open_producer("orders", access="exclusive") as old:
        async with open_rival(url, access="fence"):
            pass
        with tap.on_request(schema.Producer, fail):
            sim.split("orders", 0)
            await trio.sleep(2)
        await assert_fenced(old)
    assert stored_values(sim) == []


async def test_a_survey_evicts_nobody_from_a_topic_that_has_been_created_again(sim, url, tap):
    sim.split("orders", 0)
    async with trio.open_nursery() as nursery, open_raw(url, answer_pings=True) as raw:
        with tap.holding(schema.LookupResponse) as held:
            nursery.start_soon(assert_taken, tap.url)
            await until(lambda: held)
            sim.delete("orders")
            sim.create("orders")
            await attach_foreign(raw, sim, 0, ProducerAccessMode.SHARED)
        await until(lambda: len(nursery.child_tasks) == 0)
    modes = {request.producer_access_mode for request in tap.requests(schema.Producer)}
    assert modes == {ProducerAccessMode.EXCLUSIVE}


async def test_a_shared_open_waits_for_a_survey_to_end(sim, url):
    async def send():
        async with open_rival(url) as shared:
            await shared.send(b"")

    async with trio.open_nursery() as nursery, open_raw(url) as raw:
        await attach_foreign(raw, sim, 0, ProducerAccessMode.EXCLUSIVE, name="dagwatch-survey")
        nursery.start_soon(send)
        await trio.sleep(2)


async def test_a_survey_whose_client_has_died_holds_nobody_up(sim, url):
    async with open_raw(url) as raw:
        await attach_foreign(raw, sim, 0, ProducerAccessMode.EXCLUSIVE, name="dagwatch-survey")
        with trio.fail_after(3):
            async with open_rival(url, access="exclusive") as producer:
                await producer.send(b"")
