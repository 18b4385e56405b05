"""What a reader sees when a segment loses its oldest ledgers, in single frames."""

import json
import secrets
from contextlib import AsyncExitStack

import pytest
import trio

import broker_sim
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.raw_consuming import EARLIEST, LATEST, first_segment, open_line, reader_at
from tests.support.waiting import PATIENCE

END = schema.ReachedEndOfTopic


class Segment:
    """In a namespace with no retention, where only an idle subscription keeps its entries."""

    def __init__(self, line, admin_url, sim):
        self.line, self._sim = line, sim
        self._http = HttpClient(parse_admin_url(admin_url), 30, 30)
        self._namespace = f"public/trimmed-{secrets.token_hex(6)}"
        self._topic = f"{self._namespace}/t"
        self.name = first_segment("t", self._namespace)

    async def create(self):
        nothing = {"retentionTimeInMinutes": 0, "retentionSizeInMB": 0}
        policies = {"bundles": {"numBundles": 1}, "retention_policies": nothing}
        await self._rest("PUT", f"namespaces/{self._namespace}", json.dumps(policies).encode())
        await self._rest("PUT", f"scalable/{self._topic}")
        await self._rest("PUT", f"scalable/{self._topic}/subscriptions/keeper")

    async def publish(self, entries):
        return await self.line.publish(self.name, *[1] * entries)

    async def unload(self):
        await self._rest("PUT", f"namespaces/{self._namespace}/unload")

    async def seal(self):
        await self._rest("POST", f"scalable/{self._topic}/split/0")

    async def trim(self, *, after, keep):
        """Until that entry is gone. Pulsar keeps its current ledger: say 0 if that is empty."""
        if self._sim:
            self._sim.trim(self._topic, 0, keep=keep)
        else:
            await self.mark_at(EARLIEST)  # loads it
            # The loss of a cursor makes Pulsar trim now, and not at its next check in two minutes.
            await self._rest("DELETE", f"scalable/{self._topic}/subscriptions/keeper")
        with trio.fail_after(PATIENCE):
            while await self.mark_at(EARLIEST) < after:  # noqa: ASYNC110
                await trio.sleep(0.02)

    async def mark_at(self, start):
        return await self.line.mark_at(self.name, start)

    async def read(self, start, permits=0):
        return await self.line.read(self.name, start, permits)

    async def _rest(self, method, path, body=b""):
        response = await self._http.request(method, f"/admin/v2/{path}", body)
        assert response.status < 300, response


@pytest.fixture
async def segment(backend_choice):
    async with AsyncExitStack() as stack:
        if isinstance(backend_choice, str):
            sim = await stack.enter_async_context(broker_sim.open_simulator())
            url = sim.url if backend_choice == "sim-ws" else sim.pulsar_url
        else:
            sim, url = None, backend_choice.url
        line = await stack.enter_async_context(open_line(url))
        segment = Segment(line, (sim or backend_choice).admin_url, sim)
        await segment.create()
        yield segment


async def test_a_new_readers_mark_tells_a_trim_from_a_rollover(segment):
    old = await segment.publish(2)
    await segment.unload()
    new = await segment.publish(2)
    assert await segment.mark_at(old[1]) == old[0]
    await segment.trim(after=old[1], keep=1)
    for start in (EARLIEST, *old, new[0]):
        assert await segment.mark_at(start) == (new[0][0], -1)
    assert await (await segment.read(old[1], permits=100)).entries(2) == new


async def test_an_attached_reader_jumps_with_no_warning(segment):
    old = await segment.publish(3)
    await segment.unload()
    new = await segment.publish(2)
    reader = await segment.read(EARLIEST, permits=1)
    assert await reader.entries(1) == old[:1]
    await segment.trim(after=old[2], keep=1)
    assert await reader.mark() == old[2]
    assert "already mark-deleted" in (await reader.ack(old[0], cumulative=True)).message
    await reader.flow(100)
    assert await reader.entries(2) == new
    assert await reader.unread(schema.CloseConsumer) == []


async def test_a_wholly_trimmed_segment_remembers_its_end_until_a_reload(segment):
    _, last = await segment.publish(2)
    await segment.unload()
    await segment.trim(after=last, keep=0)
    reader = await segment.read(last)
    ledger, entry = await reader.mark()
    assert (ledger > last[0], entry) == (True, -1)
    assert await reader.last_message_id() == (-1, -1, -1)
    assert await segment.mark_at(LATEST) == last
    await segment.unload()
    assert await segment.mark_at(LATEST) == await segment.mark_at(EARLIEST) > (ledger, -1)


async def test_a_wholly_trimmed_sealed_segment_ends_and_is_then_like_an_empty_one(segment):
    first, last = await segment.publish(2)
    await segment.unload()
    await segment.seal()
    reader = await segment.read(EARLIEST, permits=1)
    assert await reader.entries(1) == [first]
    await segment.trim(after=last, keep=0)
    assert await reader.unread(END) == []
    await reader.flow(1)
    assert await reader.next(END)
    await segment.unload()
    refusal = await segment.line.refusal(segment.name, **reader_at(EARLIEST))
    assert refusal == ServerError.UnknownError
    assert await segment.mark_at(first) == await segment.mark_at(LATEST) > last
