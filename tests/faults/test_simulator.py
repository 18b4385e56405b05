"""The simulator's own promises."""

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._model import layout
from dagwatch._produce import backlog, batch
from dagwatch._protocol import schema
from tests.support.raw import open_raw
from tests.support.traffic import send_to_all_keys


@pytest.mark.parametrize(
    ("module", "name", "mistake", "rule"),
    [
        (layout, "ring_point", lambda key_hash: key_hash & 0xFFFF, "high 16 bits"),
        (backlog, "bisect_right", lambda *_: 0, "one bucket only"),
        (batch, "bucket_point", lambda _: 0, "stamped"),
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


async def test_a_verb_that_cannot_be_done_says_why(sim):
    for verb, words in [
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
            verb()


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
