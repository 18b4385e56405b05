"""The simulator's own promises."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import broker_sim
import dagwatch
from dagwatch._model.addresses import parse_service_url
from dagwatch._net.dial import dial
from dagwatch._produce import batch, router
from dagwatch._produce import batching as backlog
from dagwatch._protocol import schema
from tests.support.raw import open_raw
from tests.support.tap import open_tap
from tests.support.traffic import send_to_all_keys
from tests.support.waiting import epoch


@pytest.mark.parametrize(
    ("module", "name", "mistake", "rule"),
    [
        (router, "bisect_right", lambda _, key_hash: key_hash >> 15 & 1, "high 16 bits"),
        (backlog, "buckets_by_point", lambda _: bytes(0x10000), "one bucket only"),
        (batch.Batch, "least_point", property(lambda _: 0xFFFF, lambda *_: None), "stamped"),
    ],
    ids=["segment", "bucket", "stamp"],
)
async def test_a_misrouted_key_fails_the_test_with_the_rule(
    monkeypatch, module, name, mistake, rule
):
    monkeypatch.setattr(module, name, mistake)
    with pytest.raises(AssertionError, match=rule):  # noqa: PT012
        async with broker_sim.open_simulator(in_memory=True) as sim:
            sim.create("t", 2)
            async with (
                dagwatch.open_client(sim.url) as client,
                client.open_producer("t") as producer,
            ):
                await send_to_all_keys(producer, b"")


async def test_reusing_an_open_watch_id_is_a_violation(sim, url):
    async with open_raw(url) as raw:
        for _ in range(2):
            await raw.ask(schema.ScalableTopicLookup(session_id=1, topic="orders"))
    assert sim.violations.pop() == "watch 1 must be closed before its id is used again"


async def test_a_mute_client_is_dropped_after_a_minute(url):
    start = trio.current_time()
    with pytest.raises(ConnectionResetError):
        async with open_raw(url) as raw:
            await raw.receive()
    assert trio.current_time() - start == 60


async def test_garbage_costs_the_simulator_one_connection(sim, watch):
    async with await dial(parse_service_url(sim.url)[0]) as stream:
        await stream.send_all(b"GET / HTTP/1.1\r\nHost: \xff\r\n\r\n")
        assert await stream.receive_some() == b""
    await wait_all_tasks_blocked()
    assert "could not serve" in sim.violations.pop()
    sim.split("orders", 0)
    await epoch(watch, 1)


async def test_a_topic_whose_partitions_are_gone_can_still_be_changed(sim):
    sim.create_classic("old", 1)
    sim.migrate("old")
    sim.prune("old", 0)
    sim.delete("old")
    sim.migrate("old")
    assert sim.messages("old") == []


@pytest.mark.parametrize("fault", ["split", "unload"])
async def test_a_fault_catches_writes_under_way_as_on_a_real_broker(fault):
    orders, unconfirmed = set(), set()
    for seed in range(12):
        async with broker_sim.open_simulator(in_memory=True, seed=seed, storage_delay=1) as sim:
            async with (
                open_tap(sim.pulsar_url) as tap,
                dagwatch.open_client(tap.url) as client,
                client.open_producer("t", create=True, linger=0) as producer,
            ):
                for _ in range(6):
                    await producer.enqueue(b"")
                    await trio.sleep(0.01)
                sim.split("t", 0) if fault == "split" else sim.unload("t")
                await wait_all_tasks_blocked()
                assert tap.replies(schema.CloseProducer)
                assert len(tap.replies(schema.ScalableTopicUpdate)) == 2  # not found, then created
                errors = [error.sequence_id for error in tap.replies(schema.SendError)]
                orders.add(errors == sorted(errors))
                unconfirmed.add(len(sim.messages("t")) > len(tap.replies(schema.SendReceipt)))
    assert (False in orders, True in unconfirmed) == (fault == "split", fault == "unload")


async def test_an_operation_that_cannot_be_done_says_why(sim):
    for operation, words in [
        (lambda: sim.create("orders"), "already exists"),
        (lambda: sim.create("a/b"), "not a topic name"),
        (lambda: sim.create("none", 0), "from 1 to"),
        (lambda: sim.split("other", 0), "not found"),
        (lambda: sim.merge("orders", 0, 0), "not adjacent"),
        (lambda: sim.prune("orders", 0), "must be sealed"),
        (lambda: sim.messages("other"), "not found"),
        (lambda: sim.outage(1).__enter__(), "from 0 to 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            operation()


async def test_an_outage_keeps_data_and_lasts_until_the_outermost_block_ends(sim, url, producer):
    await producer.send(b"v", key="k", properties={"a": "b"})
    with sim.outage():
        with sim.outage(0):
            pass
        with pytest.raises(dagwatch.ConnectError):
            await dagwatch.open_client(url).__aenter__()
    assert sim.messages("orders") == [broker_sim.StoredMessage("k", b"v", {"a": "b"}, 0)]


async def test_the_bodys_exception_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with broker_sim.open_simulator(in_memory=True):
            raise KeyError
