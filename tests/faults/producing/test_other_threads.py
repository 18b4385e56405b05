"""The I/O thread's half of a face's producer: it collects staged messages and wakes their callers.

The tests play the callers on that same thread, so that the mock clock times every step.
"""

from contextlib import asynccontextmanager, suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import dagwatch
from dagwatch._protocol import schema
from dagwatch._threads.portal import BeforeSleep
from dagwatch._threads.producer import ProducerBridge
from tests.support.traffic import KEYS, stored_values
from tests.support.waiting import until


class Face:
    """A bridge with a portal that makes each call at once, and counts them."""

    is_inherited = False

    def __init__(self, producer):
        self.producer, self.woken, self.crossings = producer, [], 0
        self.before_sleep = BeforeSleep()
        trio.lowlevel.add_instrument(self.before_sleep)
        self.bridge = ProducerBridge(self, producer, self.woken.extend)

    def call(self, function):
        function()

    def call_soon(self, function, *arguments):
        self.crossings += 1
        function(*arguments)

    def enqueue(self, value, key=None):
        return self.bridge.enqueue(self.bridge.checker.check(value, key))

    def wait_for_all(self, values, keys):
        """Each message has a caller of its own, who is known by its value."""
        queued = dict(zip(values, map(self.enqueue, values, keys), strict=True))
        for value in values:
            self.bridge.waits.add(queued[value], value)
        return queued

    def id_of(self, queued):
        batch, index = self.bridge.locate(queued)
        return batch.message_id(index)

    def waiting_callers(self):
        return [caller for callers in self.bridge.waits._callers.values() for caller in callers]

    async def offer_room(self):
        """Returns a waiter that has yet to accept, in a buffer that holds one large message."""
        self.enqueue(b"1" * 9000)
        offer = self.bridge.wait_for_offer(waiter := self.enqueue(b"2" * 9000))
        await until(lambda: offer.is_done)
        return waiter


@asynccontextmanager
async def open_face(client, **options):
    async with client.open_producer("orders", **options) as producer:
        yield Face(producer)


async def stored_ids(client):
    async with client.open_checkpoint_consumer("orders", stop_at_end=True) as reader:
        return {message.value: message.id async for message in reader}


@pytest.mark.parametrize("move", ["split", "size", "size and split"])
async def test_callers_follow_their_messages_and_are_woken_once(sim, tap, client, move):
    values = [b"%100d" % number for number in range(len(KEYS) * 2)]
    async with open_face(client) as face:
        if "size" in move:
            sim.set_policies("orders", max_message_size=500)
        if "split" in move:
            sim.split("orders", 0)
        with tap.holding(schema.SendReceipt):
            queued = face.wait_for_all(values, sorted(KEYS * 2))
            face.bridge.waits.remove(queued[values[0]], values[0])
            await trio.sleep(1)
            staged, number = queued[values[1]]
            assert staged.locate(number)[0].moved_to
            face.bridge.waits.remove(queued[values[1]], values[1])
            assert (face.woken, sorted(face.waiting_callers())) == ([], values[2:])
        await face.producer.flush()
        assert (sorted(face.woken), face.bridge.waits._callers) == (values[2:], {})
    assert {value: face.id_of(queued[value]) for value in values} == await stored_ids(client)


@pytest.mark.parametrize("ending", ["send_timeout", "close", "fatal error"])
async def test_callers_are_woken_when_their_messages_fail(sim, tap, client, ending):
    with tap.on_request(schema.Send), suppress(dagwatch.DagwatchError):
        async with open_face(client, send_timeout=5 if ending == "send_timeout" else None) as face:
            queued = face.wait_for_all([b"1", b"2"], KEYS[:2])
            if ending == "fatal error":
                sim.delete("orders")
    await wait_all_tasks_blocked()
    assert sorted(face.woken) == [b"1", b"2"]
    assert all(face.bridge.locate(each)[0].failure for each in queued.values())


@pytest.mark.parametrize("answer", ["accept", "give up", "none"])
async def test_a_caller_behind_an_offer_is_woken_however_that_ends(sim, client, answer):
    async with open_face(client, max_buffer_bytes=16384, linger=20) as face:
        waiter = await face.offer_room()
        queued = face.wait_for_all([b"3", b"4"], [None, None])
        face.bridge.waits.remove(queued[b"4"], b"4")
        await trio.sleep(1)
        assert (face.woken, list(queued[b"3"][0].on_routed)) == ([], [b"3"])
        if answer == "accept":
            face.bridge.finish_waiting(waiter)
        elif answer == "give up":
            face.bridge.give_up(waiter, KeyboardInterrupt())
        await trio.sleep(30 if answer == "none" else 0.1)
        assert face.woken == [b"3"]
    firsts = b"".join(value[:1] for value in stored_values(sim))
    assert firsts == (b"1234" if answer == "accept" else b"134")


async def test_messages_behind_an_offer_need_no_timer_and_go_when_it_ends(sim, client):
    async with open_face(client, max_buffer_bytes=16384) as face:
        waiter = await face.offer_room()
        face.enqueue(b"3")
        await trio.sleep(1)
        assert not face.bridge._collector._timer.pending
        face.bridge.finish_waiting(waiter)
        await trio.sleep(0.1)
        assert [value[:1] for value in stored_values(sim)] == [b"1", b"2", b"3"]


@pytest.mark.parametrize("linger", [0.002, 0.01, 0.035])
async def test_a_steady_caller_wakes_the_thread_once_and_nothing_outstays_linger(
    tap, client, linger
):
    def note_write(line, frame):
        written_at.extend([trio.current_time()] * frame.command.num_messages)
        line.to_broker(frame)

    called_at, written_at = [], []
    async with open_face(client, linger=linger) as face:
        with tap.on_request(schema.Send, note_write):
            for _ in range(100):
                called_at.append(trio.current_time())
                face.enqueue(b"", "k")
                await trio.sleep(0.0007)
            await trio.sleep(1)
        assert face.crossings == 1
        assert not face.bridge._collector._timer.pending
        waits = [end - start for start, end in zip(called_at, written_at, strict=True)]
        assert max(waits) == pytest.approx(linger)


@pytest.mark.parametrize("linger", [0, 0.01, 0.035])
async def test_a_last_message_is_sent_after_a_pause_of_any_length(sim, client, linger):
    async with open_face(client, linger=linger) as face:
        for pause in range(25):
            for is_sent in (False, True):
                queued = face.enqueue(b"first", "k")
                if is_sent:
                    face.bridge.waits.add(queued, object())
                await trio.sleep(pause / 1000)
                staged, number = face.enqueue(b"last", "k")
                await trio.sleep(linger + 0.0001)
                assert staged.locate(number)[0].make_ready is None, pause
                await trio.sleep(0.1)
        assert len(sim.messages("orders")) == 100


async def test_a_full_batch_does_not_wait_out_a_long_linger(sim, client):
    async with open_face(client, linger=5) as face:
        for _ in range(1001):
            face.enqueue(b"", "k")
        await trio.sleep(0.02)
        assert len(sim.messages("orders")) == 1000
        await trio.sleep(1)
        assert face.producer.statistics().stalled_for == pytest.approx(1.02)


@pytest.mark.parametrize("is_awaited", [False, True])
async def test_a_message_after_a_stall_of_the_thread_has_its_whole_timeout(
    tap, client, events, is_awaited
):
    async with open_face(client, send_timeout=10) as face:
        face.enqueue(b"before")
        await trio.sleep(0.015)  # that one is collected, and the timer is set for the next
        trio.lowlevel.current_clock().jump(20)
        with tap.on_request(schema.Send):
            start, queued = trio.current_time(), face.enqueue(b"after")
            if is_awaited:
                face.bridge.waits.add(queued, object())
            failed = await events.wait_for(dagwatch.SendFailed)
        assert events.time_of(failed) - start == pytest.approx(10, abs=0.011)
        with pytest.raises(dagwatch.SendError):
            await face.producer.flush()
