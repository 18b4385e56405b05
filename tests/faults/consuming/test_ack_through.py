"""`ack_through` covers what was handed out before a message, and nothing else."""

import pickle
from random import Random

import pytest
import trio

import dagwatch
from tests.support.waiting import take, values


@pytest.fixture
def subscribe(sim, client):
    sim.create("two", 2)
    return lambda **options: client.open_stream_consumer("two", "work", **options)


async def what_is_left(subscribe):
    async with subscribe() as consumer:
        with trio.move_on_after(5):
            return sorted(values(await consumer.receive_batch(10_000, max_wait=1)))
    return []


@pytest.mark.parametrize("seed", range(12))
async def test_it_covers_exactly_what_was_handed_out_before(sim, tap, subscribe, seed):
    rng, sent, handed_out, covered = Random(seed), set(), [], set()
    async with subscribe() as consumer:
        for _ in range(40):
            step = rng.choice(["append", "append", "take", "take", "ack", "through", "cut"])
            if step == "append":
                batch = [b"%d" % (len(sent) + n) for n in range(rng.randint(1, 5))]
                sim.append("two", rng.randrange(2), batch)
                sent.update(batch)
            elif step == "take":
                with trio.move_on_after(1):
                    handed_out += await consumer.receive_batch(rng.randint(1, 3))
            elif step == "cut":
                tap.cut()
                await trio.sleep(2)
            elif handed_out:
                last = rng.randrange(len(handed_out))
                (consumer.ack if step == "ack" else consumer.ack_through)(handed_out[last])
                covered.update(values(handed_out[last if step == "ack" else 0 : last + 1]))
    assert await what_is_left(subscribe) == sorted(sent - covered)


async def test_it_leaves_out_what_a_reconnect_withdrew_from_the_inbox(sim, subscribe):
    sim.append("two", 0, [b"taken", b"withdrawn"])
    async with subscribe() as consumer:
        await take(consumer, 1, ack=False)
        with sim.storage_failure("two", 0):
            sim.unload("two", 0)
            await trio.sleep(1)
            sim.append("two", 1, [b"later"])
            (later,) = await take(consumer, 1, ack=False)
            consumer.ack_through(later)
    assert later.value == b"later"
    assert await what_is_left(subscribe) == [b"withdrawn"]


async def test_it_is_refused_while_process_runs_and_leaves_out_what_that_put_back(sim, subscribe):
    async def handle(message):
        if message.value == b"hung":
            await trio.sleep_forever()
        with pytest.raises(RuntimeError, match=r"while process\(\) runs"):
            consumer.ack_through(message)
        finished.append(message)

    finished = []
    sim.append("two", 0, [b"first", b"hung", b"hung", b"finished"])
    async with subscribe() as consumer:
        await take(consumer, 1, ack=False)
        with trio.move_on_after(1):
            await consumer.process(handle, concurrency=3)
        consumer.ack_through(*finished)
        await consumer.commit()
        assert consumer.statistics().unacked == 0
        consumer.ack_through(await consumer.receive())
    assert await what_is_left(subscribe) == [b"hung"]


async def test_it_follows_the_new_order_of_what_a_failed_process_put_back(sim, client, producer):
    async def handle(message):
        await trio.sleep(2 if message.value == b"a0" else 1)
        if message.key != "a":
            raise KeyError

    async with client.open_stream_consumer("orders", "work") as consumer:
        for value in (b"a0", b"a1", b"b0", b"c0", b"d0"):
            await producer.send(value, key=chr(value[0]))
        with pytest.raises(KeyError):
            await consumer.process(handle, concurrency=3)
        again = await take(consumer, 4, ack=False)
        assert values(again[2:]) == [b"a1", b"d0"]
        consumer.ack_through(again[1])
        await consumer.commit()
        assert sim.backlog("orders", "work") == 2
        consumer.ack_through(again[2])
    assert sim.backlog("orders", "work") == 1


async def test_it_counts_after_an_eviction(sim, subscribe, events):
    sim.append("two", 0, [b"a", b"b", b"in the inbox"])
    async with subscribe(max_poll_interval=5) as consumer:
        messages = await take(consumer, 2, ack=False)
        await events.wait_for(dagwatch.Evicted)
        await trio.sleep(1)
        consumer.ack_through(messages[-1])
        await consumer.commit()
    assert await what_is_left(subscribe) == [b"in the inbox"]


async def test_its_books_stay_small_behind_a_message_that_is_held(sim, subscribe):
    for number in range(300):
        sim.append("two", 0, [b"%d" % number])
    async with subscribe() as consumer:
        await take(consumer, 1, ack=False)
        for _ in range(299):
            (last,) = await take(consumer, 1)
        assert len(consumer._shared.handed_out._runs) < 20
        consumer.ack_through(last)  # which is acknowledged already
    assert await what_is_left(subscribe) == []


async def test_it_refuses_what_ack_refuses(sim, subscribe, consumer):
    sim.append("orders", 0, [b""])
    sim.append("two", 0, [b""])
    async with subscribe() as stream:
        ours, theirs = await stream.receive(), await consumer.receive()
        with pytest.raises(ValueError, match="another consumer"):
            stream.ack_through(theirs)
        with pytest.raises(ValueError, match="pickled or deep copy"):
            stream.ack_through(pickle.loads(pickle.dumps(ours)))
        with pytest.raises(TypeError, match="must be a Message"):
            stream.ack_through([ours])
    with pytest.raises(dagwatch.ClosedError):
        stream.ack_through(ours)
    assert not hasattr(consumer, "ack_through")
