"""A loop of transactions begins each during the block before it."""

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.waiting import until


async def commit_some(client, producer, count, **options):
    for _ in range(count):
        async with client.open_transaction(**options) as transaction:
            await producer.enqueue(b"one", transaction=transaction)


async def test_the_third_in_a_row_does_not_wait_for_its_beginning(sim, tap, client, producer):
    await commit_some(client, producer, 2)
    with tap.on_request(schema.NewTxn), trio.fail_after(0.5):
        await commit_some(client, producer, 1)
    assert len(sim.messages("orders")) == 3


async def test_occasional_transactions_begin_none_ahead(tap, client, producer):
    for _ in range(4):
        await commit_some(client, producer, 1)
        await trio.sleep(2)
    assert len(tap.requests(schema.NewTxn)) == 4


@pytest.mark.parametrize("closes", [False, True])
async def test_one_that_nobody_takes_is_aborted(sim, client, producer, closes):
    await commit_some(client, producer, 5)
    assert sim.open_transactions == 1
    if closes:
        await client.aclose()
    else:
        await trio.sleep(1.1)
    assert sim.open_transactions == 0


async def test_it_has_its_whole_lifetime_and_only_that_which_was_asked_for(tap, client, producer):
    await commit_some(client, producer, 2, lifetime=5)
    async with client.open_transaction(lifetime=50):
        assert tap.requests(schema.NewTxn)[-1].txn_ttl_millis == 50_000
    await trio.sleep(0.9)
    async with client.open_transaction(lifetime=5):
        assert [each.txn_ttl_millis for each in tap.requests(schema.NewTxn)][2:] == [6000, 50_000]
        await trio.sleep(4.99)


async def test_tasks_never_share_one(tap, client, producer):
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(commit_some, client, producer, 10)
    ends = [(each.txnid_most_bits, each.txnid_least_bits) for each in tap.requests(schema.EndTxn)]
    assert len(set(ends)) == len(ends) == 50


async def test_if_it_fails_the_next_block_begins_its_own(sim, tap, client, producer):
    await commit_some(client, producer, 1)
    async with client.open_transaction():
        sim.refuse_next("new_txn", "AuthorizationError")
    await commit_some(client, producer, 1)
    with tap.refusing_requests(schema.NewTxn, 4):
        await until(lambda: not sim.open_transactions)
        with pytest.raises(dagwatch.AuthError):
            await commit_some(client, producer, 1)
    assert len(sim.messages("orders")) == 2
