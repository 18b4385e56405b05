"""How a transaction begins and ends, whatever happens to the requests that do so."""

from contextlib import AsyncExitStack

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, TxnAction
from tests.support.traffic import stored_values
from tests.support.waiting import until

COMMIT, ABORT = TxnAction.COMMIT, TxnAction.ABORT


def actions(tap):
    return [command.txn_action for command in tap.requests(schema.EndTxn)]


async def send_one(client, producer, **options):
    async with client.open_transaction(**options) as transaction:
        await producer.send(b"one", transaction=transaction)


async def test_an_exception_aborts_and_comes_out_as_itself(sim, client, producer):
    mistake = KeyError("customer")

    async def fail():
        async with client.open_transaction() as transaction:
            await producer.send(b"one", transaction=transaction)
            raise mistake

    with pytest.raises(KeyError) as caught:
        await fail()
    assert caught.value is mistake
    assert (stored_values(sim), sim.open_transactions) == ([], 0)


@pytest.mark.parametrize("waits_inside", [True, False])
async def test_a_cancellation_aborts_even_if_nothing_in_the_block_notices_it(
    sim, client, producer, waits_inside
):
    with trio.CancelScope() as scope:
        async with client.open_transaction() as transaction:
            await producer.send(b"one", transaction=transaction)
            scope.cancel()
            if waits_inside:
                await trio.sleep_forever()
    assert scope.cancelled_caught
    assert (stored_values(sim), sim.open_transactions) == ([], 0)


async def test_a_cancellation_while_the_commit_waits_for_sends_aborts(sim, tap, client, producer):
    with tap.holding(schema.SendReceipt), trio.move_on_after(1) as scope:
        async with client.open_transaction() as transaction:
            await producer.enqueue(b"one", transaction=transaction)
    assert scope.cancelled_caught
    await until(lambda: not sim.open_transactions)
    assert (stored_values(sim), COMMIT in actions(tap)) == ([], False)


async def test_a_cancellation_after_the_commit_was_written_says_so_and_is_quick(
    sim, tap, client, producer
):
    began = trio.current_time()
    with tap.holding(schema.EndTxnResponse), trio.move_on_after(1):
        with pytest.raises(trio.Cancelled) as caught:
            await send_one(client, producer)
    assert trio.current_time() - began < 2
    assert "may have committed" in caught.value.__notes__[0]
    await trio.sleep(100)
    assert (stored_values(sim), actions(tap)) == ([b"one"], [COMMIT])


async def test_after_abort_the_block_ends_quietly_and_any_use_is_refused(sim, client, producer):
    async with client.open_transaction() as transaction:
        await producer.send(b"one", transaction=transaction)
        transaction.abort()
        transaction.abort()
        with pytest.raises(dagwatch.ClosedError):
            await producer.send(b"two", transaction=transaction)
    assert (stored_values(sim), sim.open_transactions) == ([], 0)


async def test_a_commit_cannot_be_taken_back(sim, tap, client, producer):
    async def abort_too_late():
        await until(lambda: held)
        with pytest.raises(dagwatch.ClosedError):
            transaction.abort()
        tap.service.to_client(held.pop()[1])

    with tap.holding(schema.EndTxnResponse) as held:
        async with trio.open_nursery() as nursery, client.open_transaction() as transaction:
            await producer.send(b"one", transaction=transaction)
            nursery.start_soon(abort_too_late)
    with pytest.raises(dagwatch.ClosedError):
        transaction.abort()
    with pytest.raises(dagwatch.ClosedError):
        await producer.send(b"two", transaction=transaction)
    assert stored_values(sim) == [b"one"]


async def test_the_end_of_its_lifetime_aborts_it_long_before_a_sweep(sim, client, producer):
    async def dawdle():
        async with client.open_transaction(lifetime=5) as transaction:
            await producer.send(b"one", transaction=transaction)
            await trio.sleep(6)
            assert not sim.open_transactions

    with pytest.raises(dagwatch.TransactionAbortedError, match="lifetime of 5 s") as caught:
        await dawdle()
    assert caught.value.retryable
    assert stored_values(sim) == []


async def test_a_blocked_event_loop_does_not_let_it_commit_late(sim, client, producer):
    async def block_the_loop():
        async with client.open_transaction(lifetime=5) as transaction:
            await producer.send(b"one", transaction=transaction)
            trio.lowlevel.current_clock().jump(6)

    with pytest.raises(dagwatch.TransactionAbortedError, match="lifetime"):
        await block_the_loop()
    assert stored_values(sim) == []


async def test_a_commit_after_a_sweep_is_an_abort_which_is_sent_once_more(
    sim, tap, client, producer
):
    async def be_swept():
        async with client.open_transaction() as transaction:
            await producer.send(b"one", transaction=transaction)
            sim.expire_transactions()

    with pytest.raises(dagwatch.TransactionAbortedError, match="the broker has aborted"):
        await be_swept()
    assert (stored_values(sim), actions(tap)) == ([], [COMMIT, ABORT])


@pytest.mark.parametrize("lost", ["request", "reply"])
async def test_a_commit_is_repeated_after_a_lost_connection(sim, tap, client, producer, lost):
    def cut_once(line, frame):
        if len(actions(tap)) == 1:
            line.cut()
        else:
            (line.to_broker if lost == "request" else line.to_client)(frame)

    kind = schema.EndTxn if lost == "request" else schema.EndTxnResponse
    with getattr(tap, f"on_{lost}")(kind, cut_once):
        await send_one(client, producer)
    assert (stored_values(sim), actions(tap)) == ([b"one"], [COMMIT, COMMIT])


async def test_passing_refusals_of_the_beginning_and_the_end_are_repeated(sim, client, producer):
    sim.refuse_next("new_txn", "ServiceNotReady")
    sim.refuse_next("end_txn", "UnknownError")
    await send_one(client, producer)
    assert stored_values(sim) == [b"one"]


@pytest.mark.parametrize("lost", ["request", "reply"])
async def test_an_unanswered_commit_is_unknown_and_is_then_settled(
    sim, tap, client, producer, lost, caplog
):
    kind = schema.EndTxn if lost == "request" else schema.EndTxnResponse
    began = trio.current_time()
    with getattr(tap, f"on_{lost}")(kind):
        with pytest.raises(dagwatch.TransactionUnknownError, match="may or may not") as caught:
            await send_one(client, producer)
        assert trio.current_time() - began == pytest.approx(30, abs=1)
        await trio.sleep(2)
        assert "abort of transaction" in client.statistics().waiting_for
        assert client.statistics().stalled_for >= 2
    assert not caught.value.retryable
    await until(lambda: not client.statistics().waiting_for)
    assert (stored_values(sim), sim.open_transactions) == ([] if lost == "request" else [b"one"], 0)
    assert actions(tap)[-1] == (ABORT if lost == "request" else COMMIT)
    assert f"is {'aborted' if lost == 'request' else 'committed'}" in caplog.text


async def test_a_commit_that_never_found_a_connection_is_aborted_and_not_unknown(
    sim, tap, client, producer
):
    async def commit_in_an_outage():
        async with client.open_transaction(lifetime=600) as transaction:
            await producer.send(b"one", transaction=transaction)
            tap.service.cut()
            await until(lambda: not client.statistics().connected)

    with tap.refusing(), pytest.raises(dagwatch.TransactionAbortedError, match="no broker"):
        await commit_in_an_outage()
    await until(lambda: not sim.open_transactions)
    assert (stored_values(sim), actions(tap)) == ([], [ABORT])


@pytest.mark.parametrize(
    ("earlier", "error"),
    [(0, dagwatch.TransactionAbortedError), (1, dagwatch.TransactionUnknownError)],
)
async def test_a_forgotten_transaction_is_unknown_only_if_an_earlier_commit_was_written(
    tap, client, producer, earlier, error
):
    def answer(line, frame):
        if len(actions(tap)) <= earlier:
            line.to_broker(frame)
            line.hang_up()
        else:
            code, request_id = ServerError.TransactionNotFound, frame.command.request_id
            line.to_client(schema.EndTxnResponse(request_id=request_id, error=code))

    with tap.on_request(schema.EndTxn, answer), pytest.raises(error, match="TransactionNotFound"):
        await send_one(client, producer)


async def test_a_commit_that_is_refused_for_good_ends_as_the_abort_reveals(sim, client, producer):
    sim.refuse_next("end_txn", "AuthorizationError")
    with pytest.raises(dagwatch.TransactionAbortedError, match="AuthorizationError"):
        await send_one(client, producer)
    assert (stored_values(sim), sim.open_transactions) == ([], 0)


@pytest.mark.parametrize("fault", ["outage", "lost replies"])
async def test_a_beginning_waits_for_as_long_as_it_takes_and_says_so(
    sim, tap, client, producer, fault
):
    async with trio.open_nursery() as nursery:
        with tap.outage() if fault == "outage" else tap.on_reply(schema.NewTxnResponse):
            nursery.start_soon(send_one, client, producer)
            await trio.sleep(200)
            assert client.statistics().stalled_for >= 199
            assert fault == "outage" or "a new transaction" in client.statistics().waiting_for
    assert stored_values(sim) == [b"one"]


@pytest.mark.parametrize("sends", [0, 1])
async def test_closing_the_client_aborts_at_the_broker(sim, url, sends):
    async def close_inside():
        async with client.open_transaction() as transaction:
            if sends:
                await producer.send(b"one", transaction=transaction)
            await client.aclose()
            assert not sim.open_transactions

    async with dagwatch.open_client(url) as client, AsyncExitStack() as stack:
        producer = sends and await stack.enter_async_context(client.open_producer("orders"))
        with pytest.raises(dagwatch.TransactionAbortedError, match="closed"):
            await close_inside()
    assert stored_values(sim) == []
    with pytest.raises(dagwatch.ClosedError):
        await send_one(client, producer)


@pytest.mark.parametrize(
    ("unanswered", "error"),
    [(schema.NewTxn, dagwatch.ClosedError), (schema.EndTxn, dagwatch.TransactionUnknownError)],
)
async def test_closing_the_client_ends_a_wait_for_the_coordinator(
    tap, client, producer, unanswered, error
):
    async def close():
        await until(lambda: tap.requests(unanswered))
        await client.aclose()

    began = trio.current_time()
    with tap.on_request(unanswered):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(close)
            with pytest.raises(error):
                await send_one(client, producer)
    assert trio.current_time() - began < 11


async def test_transactions_are_spread_over_the_coordinators(tap, client):
    for _ in range(30):
        async with client.open_transaction():
            pass
    assert 4 < len({command.tc_id for command in tap.requests(schema.NewTxn)}) <= 16
    assert len(tap.requests(schema.WatchTcAssignments)) == 1
    assert len(tap.requests(schema.WatchTcAssignmentsClose)) == 1


async def test_a_transaction_passes_through_a_proxy():
    async with (
        broker_sim.open_simulator(in_memory=True, brokers=2, proxy=True) as sim,
        dagwatch.open_client(sim.pulsar_url) as client,
        client.open_producer("orders", create=True) as producer,
    ):
        await send_one(client, producer)
        assert stored_values(sim) == [b"one"]


@pytest.mark.parametrize("lifetime", [0, -1, float("inf"), 86_401, None, "60", True])
async def test_a_wrong_lifetime_is_refused_at_the_call(client, lifetime):
    with pytest.raises((TypeError, ValueError), match="lifetime"):
        client.open_transaction(lifetime=lifetime)
