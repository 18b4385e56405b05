from datetime import datetime
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.traffic import (
    KEYS,
    assert_keys_in_order,
    send_to_all_keys,
    stored_values,
    traffic_between,
)
from tests.support.waiting import until

LOW_KEY, HIGH_KEY = "a", "ab"  # in the lower and the upper half of the ring


async def start_sends(nursery, producer, key, numbers):
    for number in numbers:
        nursery.start_soon(partial(producer.send, b"%d" % number, key=key))
        await wait_all_tasks_blocked()


def fail_sends(code):
    def fail(line, frame):
        about = {"producer_id": frame.command.producer_id, "sequence_id": frame.command.sequence_id}
        line.to_client(schema.SendError(error=code, message="no", **about))

    return fail


async def test_sends_wait_for_a_layout_that_comes_long_after_the_seal(sim, tap, producer, events):
    async with trio.open_nursery() as nursery:
        with tap.holding(schema.ScalableTopicUpdate):
            sim.split("orders", 0)
            await start_sends(nursery, producer, LOW_KEY, range(300))
            await trio.sleep(0.9)
    assert stored_values(sim) == [b"%d" % number for number in range(300)]
    assert len(tap.requests(schema.Producer)) < 10
    assert events == []


async def test_a_layout_that_is_never_pushed_is_asked_for(sim, tap, producer):
    with tap.on_reply(schema.ScalableTopicUpdate):
        sim.split("orders", 0)
        await trio.sleep(0.05)  # past the push
    await producer.send(b"")
    assert sim.messages("orders")[0].segment_id != 0


async def test_newer_sends_wait_behind_those_of_a_sealed_segment_and_other_keys_do_not(
    sim, tap, producer
):
    sim.split("orders", 0)
    await send_to_all_keys(producer, b"0")
    async with trio.open_nursery() as nursery:
        with tap.holding(schema.Success):
            with tap.on_request(schema.Send):
                await start_sends(nursery, producer, LOW_KEY, [0, 1])
            sim.split("orders", 1)
            await trio.sleep(0.05)  # past the push
            await start_sends(nursery, producer, LOW_KEY, [2])
            with trio.fail_after(0.01):
                await producer.send(b"0", key=HIGH_KEY)
    assert [m.value for m in sim.messages("orders") if m.key == LOW_KEY] == [b"0", b"1", b"2"]


async def test_a_receipt_that_comes_after_the_new_layout_still_counts(sim, tap, producer):
    async with trio.open_nursery() as nursery:
        with tap.holding(schema.SendReceipt, schema.CloseProducer, schema.Success):
            await start_sends(nursery, producer, LOW_KEY, [0])
            await until(lambda: tap.replies(schema.SendReceipt))
            sim.split("orders", 0)
            await trio.sleep(1)
    assert (stored_values(sim), tap.requests(schema.Subscribe)) == ([b"0"], [])


async def test_unconfirmed_sends_are_resent_in_order_after_a_cut(sim, tap, producer):
    async with trio.open_nursery() as nursery:
        with tap.on_request(schema.Send):
            await start_sends(nursery, producer, LOW_KEY, range(5))
        tap.cut()
        await start_sends(nursery, producer, LOW_KEY, range(5, 10))
    assert stored_values(sim) == [b"%d" % number for number in range(10)]


async def test_a_send_that_times_out_in_an_outage_is_never_stored(sim, tap, producer, events):
    with tap.outage():
        await events.wait_for(dagwatch.Disconnected)
        start = trio.current_time()
        with pytest.raises(
            dagwatch.SendError, match=r"was not stored: it could not be sent.*waits for a broker"
        ) as caught:
            await producer.send(b"late", key="k")
    assert trio.current_time() - start == pytest.approx(30)
    assert (caught.value.key, caught.value.value, caught.value.maybe_stored) == (
        "k",
        b"late",
        False,
    )
    await events.wait_for(dagwatch.Reconnected)
    await producer.send(b"next")
    assert stored_values(sim) == [b"next"]
    assert (producer.statistics().failed, producer.statistics().pending_bytes) == (1, 0)


async def test_a_send_whose_receipt_is_lost_may_have_been_stored(sim, tap, producer):
    with (
        tap.on_reply(schema.SendReceipt),
        pytest.raises(dagwatch.SendError, match="may have") as caught,
    ):
        await producer.send(b"v")
    assert caught.value.maybe_stored
    await producer.send(b"next")
    assert stored_values(sim) == [b"v", b"next"]


async def test_the_failure_of_a_cancelled_send_is_raised_on_leaving(tap, producer, events):
    with tap.on_reply(schema.SendReceipt):
        with trio.move_on_after(1):
            await producer.send(b"v")
        failed = await events.wait_for(dagwatch.SendFailed)
    with pytest.raises(dagwatch.SendError) as caught:
        await producer.aclose()
    assert vars(caught.value) == vars(failed.error)


async def test_a_rejected_entry_fails_alone(sim, tap, producer):
    with tap.on_request(schema.Send, fail_sends(ServerError.NotAllowedError)):
        with pytest.raises(dagwatch.SendError, match="was not stored"):
            await producer.send(b"rejected")
    await producer.send(b"next")
    assert stored_values(sim) == [b"next"]


async def test_failing_storage_causes_no_hot_loop(sim, tap, client):
    async with client.open_producer("orders", send_timeout=None) as producer:
        async with trio.open_nursery() as nursery:
            with tap.on_request(schema.Send, fail_sends(ServerError.PersistenceError)):
                nursery.start_soon(producer.send, b"v")
                await trio.sleep(600)
    assert len(tap.requests(schema.Send)) < 60
    assert stored_values(sim) == [b"v"]


async def test_receipts_that_never_come_are_not_awaited_for_ever(sim, tap, client, events):
    async with client.open_producer("orders", send_timeout=None) as producer:
        with tap.on_request(schema.Send):
            await producer.enqueue(b"v")
            await events.wait_for(dagwatch.Disconnected)
        await producer.flush()
    assert (type(events[0].cause), stored_values(sim)) == (dagwatch.RequestTimeoutError, [b"v"])


async def test_a_fatal_error_never_hides_that_a_message_may_be_stored(tap, producer):
    with tap.on_reply(schema.SendReceipt):
        written = await producer.enqueue(b"written")
        await trio.sleep(1)
    with tap.refusing_requests(schema.Producer, ServerError.AuthorizationError):
        tap.cut()
        await wait_all_tasks_blocked()
        with pytest.raises(dagwatch.AuthError):
            await producer.send(b"never written")
    with pytest.raises(dagwatch.SendError, match="may have been stored") as caught:
        await written.wait()
    assert caught.value.__cause__ is producer.statistics().error
    assert caught.value.__cause__.__notes__[0].startswith("1 unconfirmed")


async def test_an_earlier_run_under_the_same_name_does_not_pass_for_this_one(sim, tap, client):
    async with client.open_producer("orders", name="billing") as producer:
        await producer.send(b"earlier run")
    async with client.open_producer("orders", name="billing") as producer:
        with tap.on_request(schema.Send):
            await producer.enqueue(b"this run")
            await trio.sleep(1)
        sim.split("orders", 0)
    assert stored_values(sim) == [b"earlier run", b"this run"]


async def test_another_producers_entry_does_not_pass_for_ours(sim, tap, client, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 10**18)  # so that their sequence ids are the same
    async with client.open_producer("orders") as ours, client.open_producer("orders") as other:
        await other.send(b"theirs")
        with tap.on_request(schema.Send):
            await ours.enqueue(b"ours")
            await trio.sleep(1)
        sim.split("orders", 0)
    assert stored_values(sim) == [b"theirs", b"ours"]


async def test_a_seal_with_many_sends_pending_costs_by_the_segment(sim, tap, producer, caplog):
    caplog.set_level("INFO", "dagwatch")
    with tap.holding(schema.ScalableTopicUpdate):
        sim.split("orders", 0)
        for number in range(5000):
            await producer.enqueue(b"%d" % (number // 32), key=KEYS[number % 32])
        await trio.sleep(2)
    await producer.flush()
    assert len(tap.requests(schema.Producer)) + len(caplog.records) < 20
    assert len(sim.messages("orders")) == 5000
    assert_keys_in_order(sim.messages("orders"))


async def test_a_reply_to_an_earlier_attempt_changes_nothing(sim, tap, producer, events):
    with tap.holding(schema.LookupResponse) as late:
        tap.data.cut()
        await until(lambda: late)
        sim.split("orders", 0)
        await until(lambda: len(late) == 3)
    await send_to_all_keys(producer, b"")
    names = [command.producer_name[-5:] for command in tap.requests(schema.Producer)]
    assert sorted(names) == ["seg-0", "seg-1", "seg-2"]


async def test_keyless_messages_are_spread_over_the_segments(sim, producer):
    sim.split("orders", 0)
    await trio.sleep(0.05)  # past the push
    for _ in range(10):
        await producer.send(b"")
    assert [message.segment_id for message in sim.messages("orders")] == [1] * 5 + [2] * 5


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"value": "text"}, TypeError, "value must be bytes"),
        ({"value": b"", "deliver_at": 60}, TypeError, "deliver_at must be a datetime"),
        ({"value": b"", "key": 7}, TypeError, "key must be a str"),
        ({"value": b"", "key": "\ud800"}, ValueError, "key cannot be written as UTF-8"),
        ({"value": b"", "properties": {"n": 1}}, TypeError, "'n' must be a str"),
        ({"value": b"", "event_time": datetime.min}, ValueError, "time zone"),  # noqa: DTZ901
    ],
)
async def test_a_bad_message_is_refused_at_the_call(sim, producer, arguments, error, words):
    with pytest.raises(error, match=words):
        await producer.send(**arguments)
    await producer.send(b"next")
    assert stored_values(sim) == [b"next"]


@pytest.mark.parametrize("wire", ["ws", "pulsar"])
async def test_traffic_loses_nothing_while_each_broker_of_a_cluster_fails_in_turn(wire):
    async with broker_sim.open_simulator(brokers=3, in_memory=True) as sim:
        sim.create("orders", 3)
        async with (
            dagwatch.open_client(sim.url if wire == "ws" else sim.pulsar_url) as client,
            client.open_producer("orders") as producer,
            client.open_queue_consumer("orders", "work") as consumer,
            traffic_between(producer, consumer) as traffic,
        ):
            for broker in range(3):
                with sim.outage(broker):
                    sim.split("orders", broker)
                    await traffic.flows()
        assert producer.statistics().reconnects >= 3
        assert {message.key for message in sim.messages("orders")} == set(KEYS)
        assert_keys_in_order(sim.messages("orders"))
