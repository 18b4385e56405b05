"""The rest of a batch whose ack is refused, when more goes wrong. A peer stays attached."""

import pytest
import trio

from dagwatch import TransactionAbortedError
from dagwatch._protocol import schema
from tests.support.raw_consuming import first_segment, open_line
from tests.support.transactional_acks import (
    commit,
    gets_nothing,
    open_consumer,
    publish,
    receive,
    take_the_first_two,
)
from tests.support.waiting import until, values

WARNING = "part of a refused batch may stay in the backlog"


@pytest.fixture
async def holding(sim, client, url):
    """A consumer with two batches of four. The peer has committed half of the first."""
    await publish(client, 4, 4)
    async with open_line(url) as line, open_consumer(client, "queue") as consumer:
        messages = await receive(consumer, 8)
        await take_the_first_two(line, await line.subscribe(first_segment("orders")), messages[:4])
        yield consumer, messages


async def fail_to_commit(client, consumer, messages):
    with pytest.raises(TransactionAbortedError):
        await commit(client, consumer, messages)


async def assert_the_rest_comes(consumer, messages):
    assert sorted(values(await receive(consumer, 6))) == values(messages[2:])
    assert await gets_nothing(consumer)


async def test_it_comes_although_the_refusal_aborts_another_transaction_too(client, holding):
    consumer, messages = holding
    async with trio.open_nursery() as nursery:
        for batch in messages[:4], messages[4:]:
            nursery.start_soon(fail_to_commit, client, consumer, batch)
    await assert_the_rest_comes(consumer, messages)


async def test_it_comes_although_a_cut_loses_the_empty_ack(client, tap, holding):
    (consumer, messages), lost = holding, []

    def cut_at_the_first_empty_ack(line, frame):
        if frame.command.message_id[0].ack_set and not lost:
            lost.append(frame)
            line.cut()
        else:
            line.to_broker(frame)

    with tap.on_request(schema.Ack, cut_at_the_first_empty_ack):
        await fail_to_commit(client, consumer, messages)
        await until(lambda: lost)
    await assert_the_rest_comes(consumer, messages)


async def test_a_refused_trial_is_logged_and_the_next_attachment_tries_again(
    sim, client, tap, holding, caplog
):
    consumer, messages = holding

    def refuse_the_next_transaction(line, frame):
        sim.refuse_next("new_txn", "NotAllowedError")
        line.to_broker(frame)

    with tap.on_request(schema.EndTxn, refuse_the_next_transaction):
        await fail_to_commit(client, consumer, messages)
    assert values(await receive(consumer, 4)) == values(messages[4:])
    assert WARNING in caplog.text
    tap.data.cut()
    await assert_the_rest_comes(consumer, messages)


async def test_a_consumer_that_is_closed_first_says_so(client, holding, caplog):
    consumer, messages = holding
    await fail_to_commit(client, consumer, messages)
    await consumer.aclose()
    assert WARNING in caplog.text


async def test_after_a_late_empty_ack_it_comes_with_the_next_commit(client, tap, holding):
    (consumer, messages), late = holding, []

    def hold_the_empty_ack(line, frame):
        if frame.command.message_id[0].ack_set:
            late.append((line, frame))
        else:
            line.to_broker(frame)

    with tap.on_request(schema.Ack, hold_the_empty_ack):
        await fail_to_commit(client, consumer, messages)
        others = await receive(consumer, 4)
    [(line, frame)] = late
    line.to_broker(frame)
    await commit(client, consumer, others)
    assert values(await receive(consumer, 2)) == values(messages[2:4])
