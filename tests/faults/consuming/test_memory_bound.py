"""The bound on a consumer's memory, for any order of sizes and any way of receiving."""

import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import broker_sim
import dagwatch
from tests.support.replay import SEED, run_replayably
from tests.support.retained import KIB, number_of, numbered, retained_bytes
from tests.support.waiting import epoch, take

# What a consumer's bookkeeping may grow by, and what a decoded message costs beside its bytes.
SLACK, MESSAGE_BYTES = 48 * KIB, 500

runs = st.lists(
    st.fixed_dictionaries(
        {
            "entries": st.sampled_from([1, 5, 30]),
            "batch": st.sampled_from([1, 1, 4]),
            "size": st.sampled_from([8, 8, 2 * KIB, 30 * KIB, 100 * KIB]),
            "where": st.sampled_from(["value", "value", "compressed", "properties"]),
            "then_take": st.sampled_from([0, 0, 1, 7]),
        }
    ),
    min_size=2,
    max_size=5,
)


@settings(max_examples=30)
@given(
    runs=runs,
    kind=st.sampled_from(["queue", "stream", "checkpoint"]),
    segments=st.sampled_from([1, 2]),
    budget=st.sampled_from([1, 64 * KIB, 256 * KIB]),
    acks_at_once=st.booleans(),
)
def test_a_consumer_stays_within_its_bound_and_gets_everything_once_and_in_order(**case):
    run_replayably(lambda: check(**case))


async def check(runs, kind, segments, budget, acks_at_once):
    async with (
        broker_sim.open_simulator(in_memory=True, seed=SEED) as sim,
        dagwatch.open_client(sim.pulsar_url, admin_url=sim.admin_url) as client,
        dagwatch.open_client(sim.pulsar_url) as sender,
    ):
        sim.create("orders", segments)
        async with sender.open_watch("orders") as watch:
            layout = await epoch(watch, 0)
        keys = list({layout.segment_for(f"k{n}").id: f"k{n}" for n in range(20)}.values())
        names = ("orders",) if kind == "checkpoint" else ("orders", "work")
        async with (
            getattr(client, f"open_{kind}_consumer")(*names, max_buffer_bytes=budget) as consumer,
            sender.open_producer("orders") as plain,
            sender.open_producer("orders", compression="zstd") as compressing,
        ):
            empty, sent, largest, received = retained_bytes(consumer), 0, 0, []

            async def receive(count):
                for _ in range(min(count, sent - len(received))):
                    (message,) = await take(consumer, 1, ack=acks_at_once and kind != "checkpoint")
                    assert message.redelivery_count == 0
                    received.append((message.key, number_of(message)))
                await trio.sleep(2)
                # The last message handed out is the application's, as are the unacknowledged.
                ours = retained_bytes(consumer) - empty - largest_message
                ours -= 0 if acks_at_once else len(received) * KIB
                assert ours <= 2 * budget + segments * largest + SLACK

            largest_message = 0
            for run in runs:
                largest_message = max(largest_message, run["size"])
                largest = max(largest, run["batch"] * (run["size"] + MESSAGE_BYTES))
                producer = plain if run["where"] == "value" else compressing
                in_value = run["where"] != "properties"
                for entry in range(run["entries"]):
                    for _ in range(run["batch"]):
                        await producer.enqueue(
                            numbered(sent, run["size"] if in_value else 8),
                            key=keys[entry % segments],
                            properties=None if in_value else {"p": "x" * run["size"]},
                        )
                        sent += 1
                    await producer.flush()
                await receive(0)
                await receive(run["then_take"])
            await receive(sent)
            assert consumer.receive_nowait() is None
            assert consumer.statistics().buffered_bytes == 0
    assert sorted(number for _, number in received) == list(range(sent))
    for key in keys:
        numbers = [number for each, number in received if each == key]
        assert numbers == sorted(numbers)
