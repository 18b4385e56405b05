"""What a broker does with the access modes and the topic epoch of one segment."""

import itertools

import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ProducerAccessMode, ServerError
from tests.support.raw import open_raw

SHARED, EXCLUSIVE, WAIT, FENCE = ProducerAccessMode
HELD = "Topic has an existing exclusive producer: "
_ids = itertools.count(100)


class Rival:
    """One producer id on a connection of its own."""

    def __init__(self, raw, segment, name):
        self.raw, self._segment, self._name = raw, segment, name

    async def attach(self, mode, epoch=None):
        command = schema.Producer(
            topic=self._segment,
            producer_id=1,
            request_id=next(_ids),
            producer_name=self._name,
            producer_access_mode=mode,
            topic_epoch=epoch,
        )
        return await self.raw.attach(command)

    async def close(self):
        await self.raw.ask(schema.CloseProducer(producer_id=1, request_id=next(_ids)))


@pytest.fixture
async def rivals(backend, segment):
    url = backend.url
    async with open_raw(url) as a, open_raw(url) as b, open_raw(url) as c:
        yield Rival(a, segment, "a"), Rival(b, segment, "b"), Rival(c, segment, "c")


def assert_refused(reply, ending, code=ServerError.ProducerFenced):
    assert (reply.error, reply.message[-len(ending) :]) == (code, ending)


async def test_a_refusal_names_the_holder_or_else_the_epoch(rivals):
    a, b, _ = rivals
    assert (await a.attach(EXCLUSIVE)).topic_epoch == 0
    assert_refused(await b.attach(EXCLUSIVE, 50), f"{HELD}a")
    assert_refused(await b.attach(SHARED), f"{HELD}a", ServerError.ProducerBusy)
    await a.close()
    assert (await b.attach(EXCLUSIVE, 2**62)).topic_epoch == 2**62
    await b.close()
    assert_refused(await a.attach(EXCLUSIVE, 0), f"Current epoch: {2**62}, Producer epoch: 0")
    assert (await b.attach(SHARED, 0)).topic_epoch == 2**62
    assert_refused(await a.attach(EXCLUSIVE), "Topic has existing shared producers")


async def test_a_fence_tells_the_waiters_and_not_the_holder(backend, segment, rivals):
    _, b, c = rivals
    with pytest.raises(ConnectionResetError):  # noqa: PT012
        async with open_raw(backend.url) as holder:
            await Rival(holder, segment, "holder").attach(EXCLUSIVE, 5)
            assert not (await c.attach(WAIT)).producer_ready
            assert (await b.attach(FENCE)).topic_epoch == 6
            assert_refused(await c.raw.receive(), "Fenced out")
            assert isinstance(await holder.ask(schema.Ping()), schema.Pong)
            await holder.ask(schema.Send(producer_id=1, sequence_id=0), b"\0\0\0\0")
    assert backend.violations == []


async def test_repeating_a_producer_shows_whether_it_is_still_attached(rivals):
    a, b, c = rivals
    await a.attach(EXCLUSIVE, 5)
    assert not (await a.attach(EXCLUSIVE, 5)).HasField("topic_epoch")
    # A fence evicts before it is refused, and the holder can then attach again.
    assert_refused(await b.attach(FENCE, 4), "Current epoch: 5, Producer epoch: 4")
    assert (await a.attach(EXCLUSIVE, 5)).topic_epoch == 5
    assert (await c.attach(FENCE, 5)).topic_epoch == 5
    assert_refused(await a.attach(EXCLUSIVE, 5), f"{HELD}c")


async def test_a_waiter_gets_a_second_answer_and_may_lower_the_epoch(rivals):
    a, b, _ = rivals
    await a.attach(EXCLUSIVE, 50)
    queued = await b.attach(WAIT, 3)
    await a.close()
    ready = await b.raw.receive()
    assert (ready.request_id, ready.producer_ready) == (queued.request_id, True)
    assert ready.topic_epoch == 3


async def test_a_sealed_segment_stays_held_and_tells_its_epoch_to_a_fence(admin, topic, rivals):
    a, b, c = rivals
    await a.attach(EXCLUSIVE, 50)
    await c.attach(WAIT)
    await admin.split(topic, 0)
    assert (await c.raw.receive()).error == ServerError.TopicTerminatedError
    assert_refused(await b.attach(FENCE, 0), "Current epoch: 51, Producer epoch: 0")
    assert_refused(await b.attach(EXCLUSIVE, 60), f"{HELD}c")
    assert_refused(await b.attach(SHARED), f"{HELD}c", ServerError.ProducerBusy)
