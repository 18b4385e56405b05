"""Peeking and skipping, where entries, brokers or workers go wrong."""

import pytest
import trio

import dagwatch
from dagwatch._cursors.entries import options_for
from dagwatch._cursors.skip import Skip
from dagwatch._model.names import TopicName
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.chunks import altered, cut, store
from tests.support.interleaving import expected
from tests.support.peeking import id_of, peek, shown
from tests.support.raw_consuming import first_segment, open_line
from tests.support.waiting import take, until, values


@pytest.fixture
async def client(client):
    await client._admin.create_subscription("orders", "work")
    return client


async def skip(client, message_id, *, whole_batch=False, **how):
    name, options = TopicName.parse("orders"), options_for("work", "skip")
    call = Skip(client._pool, name, message_id, options, whole_batch=whole_batch)
    async with client._adopt(call):
        return await call.acknowledge(**how)


@pytest.mark.parametrize(
    "kind", ["checksum", "payload", "count_high", "count_low", "count_zero", "size"]
)
async def test_a_corrupt_entry_is_skipped_by_the_position_in_its_error(sim, client, log, kind):
    await log.store("abc d")
    sim.corrupt("orders", 0, 0, kind=kind)
    async with client.open_stream_consumer("orders", "work", on_corrupt="raise") as consumer:
        with pytest.raises(dagwatch.CorruptError) as raised:
            await consumer.receive()
    message_id = dagwatch.MessageId.parse(f"0:{raised.value.position}:0")
    seen = await peek(client, count=2)
    assert (shown(seen), seen[0].messages[0].id) == ([None, b"d"], message_id)
    await client.skip("orders", "work", message_id)
    assert shown(await peek(client)) == [b"d"]


@pytest.mark.parametrize("chunk", ["A0", "A1", "A2"])
async def test_any_chunk_names_its_whole_message_across_ledgers(client, log, chunk):
    await log.store("x A0 | B0 y y y y y A1 A1 B1 | z A2 B2")
    await client.skip("orders", "work", id_of(log.ids[chunk]))
    assert shown(await peek(client)) == expected("xyyyyyzB")


@pytest.mark.parametrize("position", range(6))
async def test_a_message_that_repeats_a_uuid_stays(sim, client, position):
    chunks = [*cut(b"first!", 3, uuid="u"), *cut(b"second", 3, uuid="u")]
    async with open_line(sim.pulsar_url) as line:
        ids = await store(line, first_segment("orders"), *chunks)
    await client.skip("orders", "work", id_of(ids[position]))
    [seen] = await peek(client)
    assert (shown([seen]), seen.backlog) == ([b"second" if position < 3 else b"first!"], 3)


async def test_messages_that_are_too_large_or_lack_chunks_are_shown_once_and_skipped(sim, client):
    huge = [altered(each, total_chunk_msg_size=2**30) for each in cut(b"abcdef", 3)]
    async with open_line(sim.pulsar_url) as line:
        await store(line, first_segment("orders"), *huge, *cut(b"abcdef", 3)[:2])
    [seen] = await peek(client)
    too_large, incomplete = seen.messages
    assert "over max_message_bytes" in too_large.fault
    assert "only 2 of the 3 chunks" in incomplete.fault
    for each in seen.messages:
        await client.skip("orders", "work", each.id)
    assert (await peek(client))[0].backlog == 0


async def test_a_batch_of_several_words_keeps_all_its_other_messages(sim, client):
    sent = [b"%d" % n for n in range(130)]
    sim.append("orders", 0, sent)
    [seen] = await peek(client, count=130)
    for index in 0, 63, 64, 129:
        await client.skip("orders", "work", seen.messages[index].id)
    assert shown(await peek(client, count=130)) == sent[1:63] + sent[65:129]
    assert shown(await peek(client, count=2)) == sent[1:3]


async def test_a_broker_that_drops_acks_within_batches_is_not_believed(sim, client, log):
    sim.set_policies("public/default", acknowledgment_at_batch_index_level_enabled=False)
    await log.store("abc d e")
    for dry_run in True, False:
        with pytest.raises(dagwatch.CommitError, match="acknowledgmentAtBatchIndexLevelEnabled"):
            await skip(client, id_of(log.ids["abc"], 1), dry_run=dry_run)
    await client.skip("orders", "work", id_of(log.ids["d"]))
    assert shown(await peek(client)) == expected("abce")
    assert await skip(client, id_of(log.ids["abc"], 1), whole_batch=True)
    assert shown(await peek(client)) == expected("e")
    await client.skip("orders", "work", id_of(log.ids["abc"], 1))  # nothing is left to refuse


async def test_a_skip_without_a_receipt_fails_and_leaves_no_consumer(sim, tap, client, log):
    await log.store("a")
    with tap.on_request(schema.Ack, lambda *_: None), pytest.raises(dagwatch.RequestTimeoutError):
        await client.skip("orders", "work", id_of(log.ids["a"]))
    async with client.open_stream_consumer("orders", "work") as consumer:
        assert values(await take(consumer, 1)) == [b"a"]


async def test_a_cursor_that_never_loads_is_a_timeout(tap, client, log):
    def refuse_durable(line, frame):
        if frame.command.durable:
            error = schema.Error(
                request_id=frame.command.request_id, error=ServerError.ServiceNotReady, message="-"
            )
            line.to_client(error)
        else:
            line.to_broker(frame)

    await log.store("a")
    with tap.on_request(schema.Subscribe, refuse_durable), trio.fail_after(120):
        with pytest.raises(dagwatch.RequestTimeoutError):
            await client.skip("orders", "work", id_of(log.ids["a"]))


async def test_a_skip_that_attaches_and_fails_each_time_gives_up(tap, client, log):
    await log.store("a")
    with (
        tap.refusing_requests(schema.Ack, ServerError.UnknownError, "no disk"),
        trio.fail_after(600),
        pytest.raises(dagwatch.RequestTimeoutError, match="no disk"),
    ):
        await client.skip("orders", "work", id_of(log.ids["a"]))


async def test_waiting_gets_in_between_two_runs_of_a_crashing_member(sim, client, log):
    async def crash_again_and_again():
        while True:
            async with client.open_stream_consumer("orders", "work") as consumer:
                received.append((await consumer.receive()).value)
                # The first run is longer than any attempt to attach may take.
                await trio.sleep(45 if len(received) == 1 else 3)
            await trio.sleep(1)

    received = []
    await log.store("ab")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(crash_again_and_again)
        await trio.sleep(1)
        with pytest.raises(dagwatch.BrokerError, match="holds segment 0"):
            await skip(client, id_of(log.ids["ab"]), wait=3)
        assert shown(await peek(client, wait=60)) == [b"a", b"b"]
        await trio.sleep(2)
        assert await skip(client, id_of(log.ids["ab"]), wait=60)
        await until(lambda: len(received) == 3)
        nursery.cancel_scope.cancel()
    assert received == [b"a", b"a", b"b"]


async def test_beside_consumers_nothing_is_taken_and_no_acknowledged_entry_is_shown(
    sim, tap, client, log
):
    await log.store("a | A0 b A1 A2 c d")
    async with client.open_queue_consumer("orders", "work") as consumer:
        a, b, _, c, _ = await take(consumer, 5, ack=False)
        consumer.ack_all([a, b, c])
        await consumer.commit()
        [seen] = await peek(client)
    assert (shown([seen]), seen.backlog, seen.hides_later_ones) == (expected("A"), 4, True)
    ours = {
        each.consumer_id for each in tap.requests(schema.Subscribe) if "peek" in each.consumer_name
    }
    granted = {each.consumer_id for each in tap.requests(schema.Flow)}
    assert ours
    assert not ours & granted


async def test_a_peek_passes_aborted_entries_and_reports_those_held_back(sim, client):
    sim.append("orders", 0, [b"a"])
    sim.append("orders", 0, [b"aborted"], transaction="aborted")
    [seen] = await peek(client)
    assert (shown([seen]), seen.timeout) == ([b"a"], None)
    sim.append("orders", 0, [b"open"], transaction="open")
    [seen] = await peek(client)
    assert shown([seen]) == [b"a"]
    assert "an open transaction" in str(seen.timeout)


async def test_a_queue_consumer_that_opens_during_a_peek_waits_for_it(sim, client, events):
    sim.append("orders", 0, [b"a"])
    sim.append("orders", 0, [b"open"], transaction="open")  # so the peek stays as long as it may
    async with trio.open_nursery() as nursery:
        nursery.start_soon(peek, client)
        await trio.sleep(0.1)
        async with client.open_queue_consumer("orders", "work") as consumer:
            assert values(await take(consumer, 1)) == [b"a"]
    assert not events


async def test_a_peek_lets_go_of_a_segment_whose_entries_trickle_in(sim, client):
    sim.set_policies("public/default", dispatch_rate=(1, 1))
    for _ in range(30):
        sim.append("orders", 0, [b"a"])
    with trio.fail_after(6):
        [seen] = await peek(client)
    assert 0 < len(seen.messages) < 30
    assert "may keep consumers out" in str(seen.timeout)


async def test_they_work_where_a_policy_forbids_shared_consumers(sim, client, log):
    sim.set_policies("public/default", subscription_types_enabled=["Exclusive"])
    await log.store("ab")
    await client.skip("orders", "work", id_of(log.ids["ab"]))
    assert shown(await peek(client)) == [b"b"]


async def test_wrong_arguments_are_refused_before_anything_is_sent(tap, client):
    with pytest.raises(TypeError, match=r"MessageId\.parse"):
        await client.skip("orders", "work", "0:1:0:0")
    with pytest.raises(ValueError, match="subscription"):
        await client.skip("orders", "", id_of((1, 0)))
    assert not tap.requests(schema.Subscribe)
