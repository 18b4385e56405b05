"""The audit's verdicts, and what `simulate` promises."""

import time
from types import SimpleNamespace

import pytest
import trio

import broker_sim
import dagwatch


def message(value, key="k", **more):
    return SimpleNamespace(key=key, value=value, **more)


def audit_of(sent, received, key="k"):
    audit = broker_sim.Audit()
    for value in sent.split():
        audit.sent(value.encode(), key=key)
    for value in received.split():
        audit.received(message(value.encode(), key))
    return audit


@pytest.mark.parametrize(
    ("received", "options", "verdict"),
    [
        ("a b a b c", {}, None),
        ("c b a", {"ordered": False}, None),
        ("a c", {}, "1 lost"),
        ("c a b", {}, "2 out of key order"),
        ("a b b c", {"exactly_once": True}, "1 repeated"),
        ("a b x", {}, "1 never sent, 1 lost"),
    ],
)
def test_a_verdict_counts_what_went_wrong(received, options, verdict):
    audit = audit_of("a b c", received)
    if verdict is None:
        audit.assert_delivered(**options)
    else:
        with pytest.raises(AssertionError, match=f"^Of 3 messages sent: {verdict}\n"):
            audit.assert_delivered(**options)


def test_messages_without_a_key_have_no_order():
    audit_of("a b", "b a", key=None).assert_delivered()


def test_a_failed_send_need_not_arrive_and_must_not_if_it_was_not_stored():
    audit = audit_of("a b c d", "a")
    for value, maybe_stored in ((b"b", True), (b"c", True), (b"d", False)):
        audit.failed(message(value, maybe_stored=maybe_stored))
    audit.received(message(b"b"))
    assert audit.missing == 0
    audit.assert_delivered()
    audit.received(message(b"d"))
    with pytest.raises(AssertionError, match="\"not stored\": b'd'"):
        audit.assert_delivered()


def test_a_message_may_be_sent_again_only_after_it_has_failed():
    audit = audit_of("a", "")
    with pytest.raises(ValueError, match="make each value unique"):
        audit.sent(b"a", key="k")
    audit.failed(message(b"a", maybe_stored=False))
    audit.sent(b"a", key="k")
    assert audit.missing == 1


@pytest.mark.parametrize("received", [[b"a", b"b"], [b"b", b"a"]])
def test_a_message_in_doubt_that_is_sent_again_may_come_at_either_place(received):
    audit = audit_of("a b", "")
    audit.failed(message(b"a", maybe_stored=True))
    audit.sent(b"a", key="k")
    audit.failed(message(b"a", maybe_stored=False))
    for value in received:
        audit.received(message(value))
    audit.assert_delivered()


@pytest.mark.parametrize("received", ["before after a", "a before after"])
def test_a_message_that_is_sent_again_must_come_between_its_neighbours(received):
    audit = audit_of("before a", "")
    audit.failed(message(b"a", maybe_stored=True))
    audit.sent(b"a", key="k")
    audit.sent(b"after", key="k")
    for value in received.split():
        audit.received(message(value.encode()))
    with pytest.raises(AssertionError, match="1 out of key order"):
        audit.assert_delivered()


def test_sending_again_does_not_hide_a_wrong_not_stored():
    audit = audit_of("a", "a")
    audit.failed(message(b"a", maybe_stored=False))
    audit.sent(b"a", key="k")
    with pytest.raises(AssertionError, match="not stored"):
        audit.assert_delivered()


def test_an_audit_of_nothing_fails_and_a_long_value_is_shown_by_both_ends():
    with pytest.raises(AssertionError, match="no message"):
        broker_sim.Audit().assert_delivered()
    with pytest.raises(AssertionError, match=r"lost: b'<x{99}'\.\.\.b'x{99}>' of key"):
        audit_of(f"<{'x' * 999}>", "").assert_delivered()


def test_a_scenario_that_waits_for_ever_ends_with_its_seed():
    async def wait(_):
        await trio.sleep_forever()

    with pytest.raises(TimeoutError, match=r"(?s)time_limit.*BROKER_SIM_SEED=4"):
        broker_sim.simulate(wait, seeds=[4])


async def test_a_loss_is_shown_among_the_faults_near_it(sim):
    audit = broker_sim.Audit(sim)
    for second in range(40):
        await trio.sleep(1)
        sim.cut() if second != 20 else sim.trim("orders", 0)
        if second == 19:
            await trio.sleep(0.5)
            audit.sent(b"paid", key="customer-7")
    with pytest.raises(AssertionError) as verdict:
        audit.assert_delivered()
    lines = str(verdict.value).splitlines()
    assert lines[2] == "lost: b'paid' of key 'customer-7'"
    assert [" ".join(line.split()) for line in lines[5:8]] == [
        "20.000 s cut()",
        "> 20.500 s sent",
        "21.500 s trim('orders', 0)",
    ]
    assert len(lines) == 13


def test_a_seed_repeats_made_up_names_times_and_yields_and_another_seed_does_not():
    runs = []

    async def scenario(sim):
        seen = []
        async with (
            dagwatch.open_client(
                sim.url, on_event=lambda event: seen.append(repr(event))
            ) as client,
            client.open_producer("t", create=True, send_timeout=None) as producer,
            client.open_stream_consumer("t", "s") as consumer,
        ):
            seen += sim._log("t", 0).producers
            with sim.chaos("t", faults=["cut", "split"]):
                for _ in range(5):
                    for _ in range(100):  # they are batched as the producer happens to yield
                        await producer.enqueue(b"", key="k")
                    await trio.sleep(1)
            for _ in range(500):
                each = await consumer.receive()
                seen.append((each.id, each.publish_time))
        runs.append((seen, sim.history))

    real = time.time_ns
    broker_sim.simulate(scenario, seeds=[1, 1, 2], brokers=2)
    assert runs[0] == runs[1] != runs[2]
    assert time.time_ns is real


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"seeds": 5}, ValueError, "as in range"),
        ({"seeds": []}, ValueError, "as in range"),
        ({"seed": 5}, TypeError, r"seeds=\[7\]"),
    ],
)
def test_simulate_names_a_wrong_option(options, error, words):
    with pytest.raises(error, match=words):
        broker_sim.simulate(trio.lowlevel.checkpoint, **options)


async def test_simulate_says_that_it_cannot_run_inside_trio():
    with pytest.raises(RuntimeError, match="from a plain function"):
        broker_sim.simulate(trio.lowlevel.checkpoint)


def test_a_message_of_an_aborted_transaction_must_not_arrive_until_it_is_sent_again():
    audit = audit_of("a b c", "")
    audit.aborted(b"a", key="k")
    audit.aborted(b"b", key="k")
    audit.aborted(b"c", key="k", maybe_committed=True)
    audit.sent(b"b", key="k")
    assert audit.missing == 1
    audit.received(message(b"c"))
    audit.received(message(b"b"))
    audit.assert_delivered(exactly_once=True)
    audit.received(message(b"a"))
    audit.sent(b"a", key="k")
    with pytest.raises(AssertionError, match=r"^Of 3 messages sent: 1 delivered though aborted\n"):
        audit.assert_delivered()
    with pytest.raises(ValueError, match="never given to sent"):
        audit.aborted(b"x")
