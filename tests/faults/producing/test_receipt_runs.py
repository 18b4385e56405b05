"""Receipts that come in a row are read as one run, which nothing but the cost may show."""

import dataclasses
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._produce.segment_producer import SegmentProducer
from dagwatch._protocol import schema
from dagwatch._protocol.frames import Frame
from dagwatch._protocol.pulsar_codec import PulsarCodec
from tests.support.replay import SEED, run_replayably
from tests.support.tap import open_tap
from tests.support.traffic import stored_values

OPTIONS = {
    "plain": {},
    "chunks": {"chunking": True},
    "given ids": {"sequence_ids": True, "name": "billing"},
}


def mangled(receipts, random):
    """Some are repeated, lost or swapped, and some say that the broker has dropped a duplicate."""
    result = []
    for receipt in receipts:
        fate = random.choice(["kept"] * 6 + ["repeated", "lost", "swapped", "dropped"])
        if fate == "dropped":
            receipt.message_id.ledgerId = receipt.message_id.entryId = -1
        if fate != "lost":
            at = len(result) - (fate == "swapped")
            result[at:at] = [receipt] * (1 + (fate == "repeated"))
    return result


async def outcome_of(receipt):
    try:
        return await receipt.wait()
    except dagwatch.DagwatchError as error:
        return type(error), getattr(error, "maybe_stored", None)


async def story(kind, random):
    """Returns all that the application and the broker can see in the end."""
    options = {"in_memory": True, "seed": SEED, "deduplication": True}
    async with broker_sim.open_simulator(**options) as sim, open_tap(sim.pulsar_url) as tap:
        sim.create("orders")
        async with (
            dagwatch.open_client(tap.url) as client,
            client.open_producer("orders", linger=0, send_timeout=100, **OPTIONS[kind]) as producer,
        ):
            ids = iter(range(100) if kind == "given ids" else [None] * 100)
            if kind == "chunks":
                sim.set_policies("orders", max_message_size=2000)
            size = 9000 if kind == "chunks" else 900
            await producer.send(bytes(size), key="k", sequence_id=next(ids))  # for its trial
            receipts, held = [], []
            with tap.on_reply(schema.SendReceipt, lambda _, frame: held.append(frame.command)):
                for number in range(12):
                    value = b"%d" % number + bytes(size * (kind == "chunks" and number % 6 == 0))
                    receipts.append(await producer.enqueue(value, key="k", sequence_id=next(ids)))
                    await trio.sleep(random.choice([0, 0.01, 0.01]))
                await trio.sleep(0.1)
                if random.random() < 0.3:  # the broker then answers the resends as duplicates
                    held.clear()
                    tap.cut()
                while len(held) < 3 and trio.current_time() < 10:  # noqa: ASYNC110
                    await trio.sleep(0.5)
                await trio.sleep(0.1)
            frames = map(Frame, mangled(held, random))
            tap.data.to_client(b"".join(map(PulsarCodec().encode, frames)))
            await trio.sleep(0.001)
            at_once = producer.statistics()
            outcomes = [await outcome_of(receipt) for receipt in receipts]
            counts = [
                dataclasses.replace(each, stalled_for=0, waiting_for=None)
                for each in (at_once, producer.statistics())
            ]
        return outcomes, counts, stored_values(sim), len(tap.requests(schema.Send))


@pytest.mark.parametrize("kind", OPTIONS)
def test_receipts_in_runs_and_one_by_one_have_the_same_effect(kind, monkeypatch):
    def on_receipts(producer, run, original=SegmentProducer._on_receipts):
        lengths.append(len(run.sequence_ids))
        original(producer, run)

    def one_by_one(codec, data, with_runs, feed=PulsarCodec.feed_with_runs):
        return feed(codec, data, with_runs=False)

    def stories():
        lengths.clear()
        seeds = range(SEED, SEED + 8)
        return [run_replayably(lambda seed=seed: story(kind, Random(seed))) for seed in seeds]

    lengths = []
    monkeypatch.setattr(SegmentProducer, "_on_receipts", on_receipts)
    in_runs = stories()
    assert max(lengths) > 3
    monkeypatch.setattr(PulsarCodec, "feed_with_runs", one_by_one)
    assert stories() == in_runs
    assert max(lengths) == 1
