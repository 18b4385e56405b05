"""A dead letter is the message as it was sent, is written once, and is kept."""

import pickle
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.waiting import take, until, values

DEAD = dagwatch.DeadLetter("dead")


def reject(message):
    raise ValueError("poison")


@asynccontextmanager
async def working(client, handler=reject, dead_letter=DEAD, topic="orders"):
    opening = client.open_stream_consumer(
        topic, "work", dead_letter=dead_letter, max_poll_interval=None
    )
    async with opening as consumer, trio.open_nursery() as nursery:
        nursery.start_soon(consumer.process, handler)
        yield consumer
        consumer.stop()


async def all_acknowledged(sim, topic="orders"):
    await until(lambda: sim.backlog(topic, "work") == 0)


def subscribed_names(tap):
    return {each.subscription for each in tap.requests(schema.Subscribe) if each.durable} - {"work"}


async def test_a_letter_has_none_of_the_handlers_changes(sim, client, producer):
    def handle(message):
        message.key, message.value = 7, "parsed"
        message.properties["added"] = message.properties.pop("trace").encode()
        assert list(message.properties) == ["added"]
        raise ValueError("poison")

    moment = datetime(2024, 2, 29, tzinfo=UTC)
    await producer.send(b"poison", key="k", properties={"trace": "7"}, event_time=moment)
    async with working(client, handle):
        await all_acknowledged(sim)
    async with client.open_queue_consumer("dead", "dead-letters") as review:
        (letter,) = await take(review, 1)
    assert (letter.key, letter.value, letter.event_time) == ("k", b"poison", moment)
    assert (letter.properties["trace"], "added" in letter.properties) == ("7", False)
    assert letter.properties["ERROR"] == "ValueError('poison')"


async def test_a_letter_of_a_letter_names_its_last_failure_and_does_not_grow(sim, client):
    sim.append("orders", 0, [b"poison"])
    async with (
        working(client),
        working(client, topic="dead", dead_letter=dagwatch.DeadLetter("deader")),
    ):
        await until(lambda: sim.messages("deader"))
    (first,), (second,) = sim.messages("dead"), sim.messages("deader")
    assert second.properties.keys() == first.properties.keys()
    assert second.properties["REAL_TOPIC"] == "topic://public/default/dead"


async def test_any_error_text_is_cut_and_made_writable(sim, client):
    sim.append("orders", 0, [b"poison"])
    async with client.open_queue_consumer("orders", "work", dead_letter=DEAD) as consumer:
        await consumer._send_to_dead_letter(await consumer.receive(), "\ud800" + "é" * 5000)
    assert sim.messages("dead")[0].properties["ERROR"] == "\\ud800" + "é" * 999


# Written once.


@pytest.mark.parametrize("fault", ["lost", "late", "cut", "unload", "split", "never written"])
@pytest.mark.parametrize("earlier", [[], [b"earlier"]], ids=["first", "later"])
async def test_a_letter_without_a_receipt_is_written_once_and_says_what_it_waits_for(
    sim, tap, client, events, fault, earlier
):
    obstacle = {
        "late": tap.holding(schema.SendReceipt),
        "never written": tap.on_request(schema.Send),
    }.get(fault, tap.on_reply(schema.SendReceipt))
    async with working(client) as consumer:
        if earlier:
            sim.append("orders", 0, earlier)
            await all_acknowledged(sim)
        with obstacle:
            sim.append("orders", 0, [b"poison"])
            await trio.sleep(10)
            assert sim.backlog("orders", "work") == 1
            assert "default/dead waits for a receipt" in consumer._explain_dead_letters()
            assert client.statistics().stalled_for > 9
            if fault == "cut":
                tap.data.cut()
            elif fault == "unload":
                sim.unload("dead")
            elif fault == "split":
                sim.split("dead", 0)
            await trio.sleep(60)  # two times request_timeout
        await all_acknowledged(sim)
    assert values(sim.messages("dead")) == [*earlier, b"poison"]
    assert events.of(dagwatch.SendFailed) == []


async def test_a_topic_that_may_not_be_read_gets_a_resend_and_a_warning(sim, tap, client, caplog):
    async with working(client):
        with tap.on_reply(schema.SendReceipt):
            sim.append("orders", 0, [b"poison"])
            await trio.sleep(1)
        with tap.refusing_requests(schema.Subscribe, ServerError.AuthorizationError):
            sim.unload("dead")
            await all_acknowledged(sim)
    assert values(sim.messages("dead")) == [b"poison"] * 2
    assert "may be stored twice" in caplog.text


async def test_calls_for_one_message_share_its_letter_even_if_one_was_cancelled(sim, tap, client):
    sim.append("orders", 0, [b"poison", b"other"])
    async with client.open_queue_consumer("orders", "work", dead_letter=DEAD) as consumer:
        poison, other = await take(consumer, 2, ack=False)
        with tap.holding(schema.SendReceipt), trio.move_on_after(1):
            await consumer._send_to_dead_letter(poison, "cancelled")
        await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            for message in (poison, other, other):
                nursery.start_soon(consumer._send_to_dead_letter, message, "again")
    assert values(sim.messages("dead")) == [b"poison", b"other"]


async def test_a_full_backlog_holds_a_letter_up_and_fails_none(sim, tap, client, events):
    full = ServerError.ProducerBlockedQuotaExceededException, "backlog quota exceeded"
    async with working(client) as consumer:
        with tap.on_reply(schema.SendReceipt):
            sim.append("orders", 0, [b"poison"])
            await trio.sleep(1)
        with tap.refusing_requests(schema.Producer, *full):
            sim.unload("dead")
            await trio.sleep(100)
            assert "backlog quota" in consumer._explain_dead_letters()
        await all_acknowledged(sim)
    assert (values(sim.messages("dead")), events.of(dagwatch.SendFailed)) == ([b"poison"], [])


@pytest.mark.parametrize("was_written_before", [False, True])
async def test_a_refusal_is_retryable_only_if_the_letter_is_surely_not_stored(
    sim, tap, client, was_written_before
):
    async def lose_the_first_write():
        with tap.on_request(schema.Send):
            await trio.sleep(1)
        sim.unload("dead")

    sim.append("orders", 0, [b"poison"])
    async with (
        client.open_queue_consumer("orders", "work", dead_letter=DEAD) as consumer,
        trio.open_nursery() as nursery,
    ):
        message = await consumer.receive()
        sim.refuse_next("send", "ChecksumError")
        if was_written_before:
            nursery.start_soon(lose_the_first_write)
            await trio.sleep(0.1)
        with pytest.raises(dagwatch.SendError) as caught:
            await consumer._send_to_dead_letter(message, "")
    assert caught.value.retryable == (not was_written_before)


async def test_closing_with_a_letter_under_way_ends_its_call_and_acknowledges_nothing(
    sim, tap, client
):
    async def send(consumer, message):
        with pytest.raises(dagwatch.SendError, match="closed"):
            await consumer._send_to_dead_letter(message, "")

    async def leave_while_sending():
        async with client.open_queue_consumer("orders", "work", dead_letter=DEAD) as consumer:
            nursery.start_soon(send, consumer, await consumer.receive())
            await trio.sleep(1)

    sim.append("orders", 0, [b"poison"])
    async with trio.open_nursery() as nursery:
        with tap.on_request(schema.Send), pytest.raises(dagwatch.SendError):
            await leave_while_sending()
    assert sim.backlog("orders", "work") == 1


# Kept.


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"dead-letters"}),
        ({"keep": False}, set()),
        ({"subscription": "review"}, {"review"}),
        ({"subscription": "review", "keep": False}, {"review"}),
    ],
)
async def test_which_subscription_is_created(tap, client, events, options, expected):
    async with working(client, dead_letter=dagwatch.DeadLetter("dead", **options)):
        assert subscribed_names(tap) == expected
    assert {event.topic for event in events} <= {"topic://public/default/orders"}


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize(
    "policy", [{"auto_subscription_creation": False}, {"max_subscriptions_per_topic": 1}]
)
async def test_a_refused_subscription_is_a_warning(sim, tap, events, caplog, policy, fail_fast):
    sim.create("other/ns/dead")
    sim.append("orders", 0, [b"poison"])
    async with dagwatch.open_client(tap.url, on_event=events, fail_fast=fail_fast) as client:
        async with client.open_queue_consumer("other/ns/dead", "theirs") as theirs:
            await until(lambda: theirs.statistics().connected)
        sim.set_policies("other/ns", **policy)
        async with working(client, dead_letter=dagwatch.DeadLetter("other/ns/dead")):
            await trio.sleep(600)
    assert (values(sim.messages("other/ns/dead")), sim.backlog("orders", "work")) == (
        [b"poison"],
        0,
    )
    assert caplog.text.count("the broker may delete dead letters") == 1
    assert ("ERROR" in caplog.text, events.of(dagwatch.Failed)) == (False, [])


async def test_a_refused_subscription_that_was_named_fails_the_open(sim, client):
    sim.set_policies("other/ns", auto_subscription_creation=False)
    named = dagwatch.DeadLetter("other/ns/dead", subscription="review")
    with pytest.raises(dagwatch.BrokerError, match="autoSubscriptionCreation"):
        async with client.open_queue_consumer("orders", "work", dead_letter=named):
            pass


async def test_a_subscription_that_meets_a_passing_fault_is_created_later(sim, tap, client):
    def refuse_ours(line, frame):
        if frame.command.subscription != "dead-letters":
            line.to_broker(frame)
            return
        code, request_id = ServerError.PersistenceError, frame.command.request_id
        line.to_client(schema.Error(request_id=request_id, error=code, message="no bookies"))

    async with trio.open_nursery() as nursery:
        with tap.on_request(schema.Subscribe, refuse_ours):
            nursery.start_soon(work_until, client, done := trio.Event())
            await trio.sleep(100)
            assert await subscriptions_of(sim, "dead") == set()
        await trio.sleep(100)
        assert await subscriptions_of(sim, "dead") == {"dead-letters"}
        done.set()


async def test_closing_the_client_ends_an_open_that_waits_for_the_subscription(tap, client, caplog):
    def swallow_ours(line, frame):
        if frame.command.subscription != "dead-letters":
            line.to_broker(frame)

    async def open_in_vain():
        with pytest.raises(dagwatch.ClosedError):
            await work_until(client, trio.Event())

    with tap.on_request(schema.Subscribe, swallow_ours), trio.fail_after(5):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(open_in_vain)
            await trio.sleep(1)
            await client.aclose()
    assert "may delete dead letters" not in caplog.text


async def work_until(client, done):
    async with working(client):
        await done.wait()


async def subscriptions_of(sim, topic):
    async with dagwatch.open_admin(sim.admin_url) as admin:
        return set(await admin.backlog(topic))


async def test_the_children_of_a_split_get_the_subscription_even_without_admin_url(sim, tap):
    async with dagwatch.open_client(tap.url) as client, working(client):
        sim.split("dead", 0)
        await trio.sleep(5)
    ours = [each for each in tap.requests(schema.Subscribe) if each.subscription == "dead-letters"]
    assert len({each.topic for each in ours}) == 3


async def test_a_namespace_without_shared_subscriptions_still_keeps_the_letters(sim, client):
    sim.set_policies("other/ns", subscription_types_enabled=["Exclusive"])
    async with working(client, dead_letter=dagwatch.DeadLetter("other/ns/dead")):
        assert await subscriptions_of(sim, "other/ns/dead") == {"dead-letters"}


def test_keep_is_checked_and_pickled():
    with pytest.raises(TypeError, match="keep must be True or False"):
        dagwatch.DeadLetter("dead", keep="no")
    target = dagwatch.DeadLetter("dead", subscription="review", keep=False)
    assert pickle.loads(pickle.dumps(target)) == target
