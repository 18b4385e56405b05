"""Chaos with the faults of the network, under a real client."""

import pytest
import trio

import broker_sim
import dagwatch

NETWORK = {"proxy_outage", "bandwidth", "publish_rate"}


def drawn(sim):
    return {what.partition("(")[0] for _, what in sim.history}


def history_of(scenario, seed, **options):
    async def run(sim):
        await scenario(sim)
        histories.append(sim.history)

    histories = []
    broker_sim.simulate(run, seeds=[seed], brokers=2, **options)
    return histories[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, set()), ({"listeners": True}, NETWORK - {"proxy_outage"}), ({"proxy": True}, NETWORK)],
)
async def test_the_default_faults_follow_the_options_and_all_end(options, expected):
    async with broker_sim.open_simulator(in_memory=True, brokers=2, **options) as sim:
        sim.create("orders")
        with sim.chaos("orders"):
            await trio.sleep(300)
        assert drawn(sim) & NETWORK == expected
        ends = [what.rpartition(" ")[2] for _, what in sim.history]
        assert ends.count("begins") == ends.count("ends")


async def test_a_bare_cluster_draws_limits_by_name_but_no_outage_of_a_proxy(sim):
    with sim.chaos("orders", faults=NETWORK):
        await trio.sleep(50)
    assert drawn(sim) & NETWORK == {"bandwidth", "publish_rate"}
    with pytest.raises(ValueError, match="None of proxy_outage can be done"):
        sim.chaos("orders", faults=["proxy_outage"]).__enter__()


def test_a_seed_recorded_on_a_bare_cluster_draws_what_it_did():
    async def scenario(sim):
        sim.create("orders")
        with sim.chaos("orders"):
            await trio.sleep(8)

    operations = [
        what.partition("(")[0] for _, what in history_of(scenario, 7) if "ends" not in what
    ]
    assert " ".join(operations) == (
        "create refuse_next chaos move_segment storage_failure refuse_next latency restart silence "
        "move_controller restart latency cut"
    )


@pytest.mark.parametrize("way_in", ["proxy", "listeners"])
def test_a_client_loses_nothing_and_its_seed_repeats_exactly(wire, way_in):
    async def scenario(sim):
        url = sim.url if wire == "ws" else sim.pulsar_url
        audit = broker_sim.Audit(sim)
        sim.create("orders", 2)
        async with (
            dagwatch.open_client(url, listener="external") as client,
            client.open_producer("orders", send_timeout=None) as producer,
            client.open_stream_consumer("orders", "work") as consumer,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(consumer.process, audit.received)
            with sim.chaos("orders", interval=0.5, faults=[*NETWORK, "split", "outage", "cut"]):
                for number in range(60):
                    value, key = b"%d " % number + bytes(5000), f"k{number % 4}"
                    audit.sent(value, key=key)
                    await producer.enqueue(value, key=key)
                    await trio.sleep(0.1)
            await producer.flush()
            moments.append(trio.current_time())
            await trio.sleep(120)
            consumer.stop()
        audit.assert_delivered()

    for seed in range(3):
        moments, options = [], {way_in: True, "deduplication": True}
        assert history_of(scenario, seed, **options) == history_of(scenario, seed, **options)
        assert moments[0] == moments[1]
