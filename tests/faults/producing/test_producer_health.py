"""A producer says how old its oldest send without an outcome is, and what that waits for."""

import pytest
import trio

from dagwatch._produce import producer as producer_module
from dagwatch._protocol import schema
from tests.support.traffic import stored_values
from tests.support.waiting import until


@pytest.fixture(params=[None, 3600], ids=["no timeout", "timeout"])
def open_producer(request, client):
    return lambda **options: client.open_producer("orders", send_timeout=request.param, **options)


def assert_stalled(producer, since, words):
    state = producer.statistics()
    assert state.stalled_for == pytest.approx(trio.current_time() - since)
    assert words in state.waiting_for


def assert_healthy(producer):
    state = producer.statistics()
    assert (state.stalled_for, state.waiting_for) == (0, None)


async def test_a_broker_that_answers_pings_and_sends_no_receipt_shows_through_every_resend(
    tap, client, open_producer
):
    async with open_producer() as producer:
        await trio.sleep(100)
        assert_healthy(producer)
        with tap.on_reply(schema.SendReceipt):
            start = trio.current_time()
            for _ in range(40):
                await producer.enqueue(b"0", key="k")
                await trio.sleep(5)
                assert_stalled(producer, start, "segment 0 of topic://public/default/orders waits")
            await until(lambda: "waits for a receipt from" in producer.statistics().waiting_for)
            assert client.statistics().stalled_for == producer.statistics().stalled_for
        assert len(tap.requests(schema.Producer)) > 2
        await producer.flush()
        assert_healthy(producer)


async def test_a_send_that_is_briefly_under_way_has_an_age_and_needs_no_explanation(tap, producer):
    with tap.holding(schema.SendReceipt):
        await producer.enqueue(b"0")
        await trio.sleep(0.5)
        state = producer.statistics()
        assert (state.stalled_for, state.waiting_for) == (pytest.approx(0.5), None)


async def test_a_lingering_batch_names_the_option(open_producer):
    async with open_producer(linger=60) as producer:
        start = trio.current_time()
        for _ in range(3):
            await producer.enqueue(b"0")
            await trio.sleep(10)
        assert_stalled(producer, start, "linger=60")


async def test_a_staged_message_counts(open_producer, monkeypatch):
    monkeypatch.setattr(producer_module, "YIELD_INTERVAL_SECONDS", 1000)
    async with open_producer() as producer:
        await producer.enqueue(b"0")
        await producer.flush()
        producer._buffer.begin_staging()
        await producer.enqueue(b"1")
        trio.lowlevel.current_clock().jump(7)  # the caller keeps the loop busy
        assert_stalled(producer, trio.current_time() - 7, "event loop")


async def test_the_wait_for_memory_counts_before_and_after_the_message_is_let_in(
    tap, open_producer
):
    async with open_producer(max_buffer_bytes=10_000) as producer, trio.open_nursery() as nursery:
        with tap.holding(schema.SendReceipt) as held:
            first = trio.current_time()
            await producer.enqueue(bytes(5000))
            await trio.sleep(2)
            second = trio.current_time()
            nursery.start_soon(producer.enqueue, bytes(5000))
            await trio.sleep(5)
            assert_stalled(producer, first, "the buffer is full, and segment 0")
            line, receipt = held.pop()
            line.to_client(receipt)
            await trio.sleep(5)
            assert_stalled(producer, second, "waits for a receipt")


async def test_a_message_behind_a_batch_on_trial_keeps_its_age(tap, open_producer):
    async with open_producer() as producer:
        with tap.holding(schema.SendReceipt) as held:
            await producer.enqueue(bytes(5000))
            await trio.sleep(2)
            start = trio.current_time()
            await producer.enqueue(b"behind")
            await trio.sleep(5)
            assert len(tap.requests(schema.Send)) == 1
            line, receipt = held.pop()
            line.to_client(receipt)
            await trio.sleep(1)
            assert_stalled(producer, start, "waits for a receipt")


async def test_a_batch_that_is_divided_for_its_size_keeps_its_age(sim, tap, open_producer):
    sim.set_policies("orders", max_message_size=3000)
    async with open_producer() as producer:
        with tap.holding(schema.SendReceipt):
            with tap.holding(schema.SendError):
                start = trio.current_time()
                await producer.enqueue_many([bytes(1000)] * 4)
                await trio.sleep(5)
            await trio.sleep(5)
            assert len(tap.requests(schema.Send)) > 1
            assert_stalled(producer, start, "waits for a receipt")


async def test_a_message_keeps_its_age_through_each_step_of_a_split(sim, tap, open_producer):
    async with open_producer() as producer:
        with tap.on_request(schema.Send):
            start = trio.current_time()
            await producer.enqueue(b"0", key="k")
            await trio.sleep(2)
            with tap.holding(schema.ReachedEndOfTopic):
                with tap.holding(schema.Success):
                    sim.split("orders", 0)
                    await trio.sleep(2)
                    assert_stalled(producer, start, "waits for the broker's last receipts")
                await trio.sleep(2)
                assert_stalled(producer, start, "is read to learn which sends it stored")
            await trio.sleep(2)
            assert_stalled(producer, start, "waits for a receipt")
            assert "segment 0" not in producer.statistics().waiting_for
        await producer.flush()
        assert_healthy(producer)
    assert stored_values(sim) == [b"0"]


async def test_a_send_that_has_failed_or_a_closed_producer_is_no_stall(tap, client):
    async with client.open_producer("orders", send_timeout=5) as producer:
        with tap.on_request(schema.Send):
            await producer.enqueue(b"0")
            await trio.sleep(20)
        assert_healthy(producer)
        assert producer._pending_sends.take_unraised()
    assert_healthy(producer)
