"""A replay of dead letters, when the letters, the topics or the brokers are at fault."""

import json
import pickle
import re
from dataclasses import make_dataclass

import click
import pytest
import trio
from click.testing import CliRunner

import dagwatch
from dagwatch import schemas
from dagwatch._cli import main
from dagwatch._cli.dead_letters import listing, replaying
from dagwatch._cli.dead_letters.id_set import IdSet
from dagwatch._cli.dead_letters.plan import Request
from dagwatch._cli.dead_letters.waiting import open_letters
from dagwatch._cli.shutdown import Shutdown
from dagwatch._cursors import backlog
from dagwatch._model.names import TopicName
from dagwatch._protocol import schema
from tests.support.chunks import altered, cut, store
from tests.support.dead_letters import says, stored
from tests.support.keys import key_pair
from tests.support.poison import make_dead_letters
from tests.support.raw_consuming import first_segment, open_line
from tests.support.waiting import until

Old = make_dataclass("Order", [("a", int)])
New = make_dataclass("Order", [("a", int), ("b", int, 0)])
OLD, NEW = schemas.Avro(Old), schemas.Avro(New)
VALUES = [b"%d" % n for n in range(6)]


class Operator:
    """Runs what the commands do, on the test's clock."""

    def __init__(self, client, capsys):
        self.client, self.admin, self._capsys = client, client._admin, capsys
        self.shutdown = Shutdown()

    def open(self, topic, subscription, **options):
        return open_letters(
            self.client, self.admin, TopicName.parse(topic), subscription, **options
        )

    async def replay(self, *ids, topic="dead", subscription=None, to=None, **options):
        """Returns all that it prints, with any error."""
        request = Request(frozenset(ids), to and TopicName.parse(to), **options)
        run = replaying.Replay(request, self.shutdown)
        try:
            async with self.open(topic, subscription) as letters:
                await run.run(letters)
        except (click.ClickException, dagwatch.DagwatchError) as error:
            print("Error:", error)
        finally:
            run.report()
        return "".join(self._capsys.readouterr())

    async def list(self, as_json=False, version=None, **options):
        async with self.open("dead", None, only_shows=True, **options) as letters:
            await listing.list_letters(letters, None, as_json=as_json, schema_version=version)
        return "".join(self._capsys.readouterr())

    async def write(self, value, properties=None, key="k", topic="dead", **options):
        async with self.client.open_producer(topic, **options) as producer:
            properties = says() if properties is None else properties
            return await producer.send(value, key=key, properties=properties)


@pytest.fixture
async def operator(sim, client, capsys, monkeypatch):
    async def write_lines(lines):
        print(*lines, sep="\n")

    for module in listing, replaying:
        monkeypatch.setattr(module, "write_lines", write_lines)  # a thread has no mock clock
    monkeypatch.setattr(backlog, "_BATCH_MESSAGES", 2)
    sim.create("dead")
    await client._admin.create_subscription("orders", "work")
    await client._admin.create_subscription("dead", "dead-letters")
    return Operator(client, capsys)


@pytest.fixture
def six(sim, operator):
    for value in VALUES:
        sim.append("dead", 0, [value], keys=["k"], properties=[says()])


def arrived(sim, topic="orders"):
    return [each.value for each in sim.messages(topic)]


def from_java(origin_id):
    return {"REAL_TOPIC": "orders", "REAL_SUBSCRIPTION": "work", "ORIGIN_MESSAGE_ID": origin_id}


# Interruptions.


@pytest.mark.parametrize("moment", range(5))
async def test_a_crash_loses_none_and_repeats_one_batch_at_most(sim, tap, operator, six, moment):
    def steps():
        return len(tap.requests(schema.Send)) + len(tap.replies(schema.AckResponse))

    with sim.latency(0.1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(operator.replay)
            await until(lambda: steps() > moment // 2)
            await trio.sleep(moment % 2 * 0.12)
            tap.cut()
            nursery.cancel_scope.cancel()
    await trio.sleep(60)
    assert "Error" not in await operator.replay()
    assert list(dict.fromkeys(arrived(sim))) == VALUES
    assert len(arrived(sim)) <= 8


async def test_a_letter_is_not_acknowledged_without_its_receipt(sim, operator, six):
    with sim.drop("send_receipts"), sim.storage_failure("orders", 0):
        said = await operator.replay()
    assert "Error" in said
    assert sim.backlog("dead", "dead-letters") == 6


async def test_a_refused_letter_ends_the_run_and_the_stored_ones_are_acknowledged(
    sim, tap, operator, six
):
    with sim.latency(0.1):
        async with trio.open_nursery() as nursery:

            async def refuse_the_second_batch():
                await until(lambda: tap.requests(schema.Ack))
                sim.refuse_next("send", "NotAllowedError")

            nursery.start_soon(refuse_the_second_batch)
            said = await operator.replay()
    assert "stopped at the letter 0:" in said
    assert "replayed 2 letters" in said
    assert "second time" not in said
    await operator.replay()
    assert arrived(sim) == VALUES


async def test_a_signal_lets_the_batch_under_way_finish(sim, tap, operator, six):
    async def signal():
        await until(lambda: tap.requests(schema.Send))
        operator.shutdown.on_stop()

    with sim.latency(0.1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(signal)
            assert "has not replayed 4 of its 6 letters" in await operator.replay()
    await operator.replay()
    assert arrived(sim) == VALUES


@pytest.mark.parametrize(
    ("fault", "request_kind"),
    [("cut", schema.Send), ("cut", schema.Ack), ("unload", schema.Flow), ("split", schema.Send)],
)
async def test_it_goes_on_through_a_fault_and_repeats_nothing(
    sim, tap, operator, six, fault, request_kind
):
    async def disturb():
        await until(lambda: tap.requests(request_kind))
        if fault == "cut":
            tap.cut()
        else:
            getattr(sim, fault)("dead", 0)

    with sim.latency(0.1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(disturb)
            said = await operator.replay()
    assert "Error" not in said
    assert arrived(sim) == VALUES
    assert sim.backlog("dead", "dead-letters") == 0


async def test_an_ack_that_is_never_confirmed_is_reported(sim, operator, six):
    with sim.drop("ack_receipts"):
        said = await operator.replay()
    assert "has stood still" in said
    assert "2 letters may have been sent without being acknowledged" in said


async def test_an_ack_that_is_confirmed_and_dropped_is_reported(tap, operator, six):
    def confirm(line, frame):
        ack = frame.command
        line.to_client(schema.AckResponse(consumer_id=ack.consumer_id, request_id=ack.request_id))

    with tap.on_request(schema.Ack, confirm):
        said = await operator.replay()
    assert "has not kept the ack" in said
    assert "replayed 0 letters" in said


async def test_a_schema_that_never_comes_ends_the_run(sim, operator):
    await operator.write(b"", from_java("1:0:-1"))
    with sim.drop("schemas"):
        assert "has not sent a letter's schema" in await operator.replay()


async def test_a_second_replay_is_kept_out_while_the_first_sends(sim, tap, operator, six):
    async with trio.open_nursery() as nursery:
        with sim.drop("send_receipts"):
            nursery.start_soon(operator.replay)
            await until(lambda: tap.requests(schema.Send))
            assert "is in use by" in await operator.replay()
        tap.cut()
    assert arrived(sim) == VALUES


async def test_letters_that_go_between_the_plan_and_the_sending_are_reported(
    sim, operator, six, monkeypatch
):
    prepare = replaying.Replay._prepare

    async def lose_one_and_prepare(*arguments):
        first = (await stored(operator.client, "dead"))[0]
        await operator.client.skip("dead", "dead-letters", first.id)
        await prepare(*arguments)

    monkeypatch.setattr(replaying.Replay, "_prepare", lose_one_and_prepare)
    assert "Error: 1 letter left 'dead-letters'" in await operator.replay()
    assert arrived(sim) == VALUES[1:]


async def test_nothing_is_acknowledged_if_the_origin_is_deleted_meanwhile(sim, tap, operator, six):
    async def delete():
        await until(lambda: tap.requests(schema.Send))
        await operator.admin.delete("orders")

    with sim.drop("send_receipts"):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(delete)
            assert "stopped at the letter" in await operator.replay()
    assert sim.backlog("dead", "dead-letters") == 6


async def test_letters_that_die_again_are_left_for_the_next_run(sim, client, operator, six):
    def reject(message):
        raise dagwatch.Reject("still no")

    again = dagwatch.DeadLetter("dead")
    with sim.latency(0.1):
        async with (
            client.open_queue_consumer("orders", "work", dead_letter=again) as consumer,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(consumer.process, reject)
            assert "replayed 6 letters" in await operator.replay()
            await until(lambda: len(sim.messages("dead")) == 12)
            consumer.stop()
    assert arrived(sim) == VALUES
    assert sim.backlog("dead", "dead-letters") == 6


async def test_a_reading_that_starts_again_shows_no_letter_twice(sim, operator, six):
    async with operator.open("dead", None) as letters:
        values = []
        async for batch in letters.backlog.batches():
            values += [each.message.value for each in batch]
            if len(values) == 4:
                sim.unload("dead", 0)
                await trio.sleep(1)
    assert values == VALUES


async def test_a_letter_that_comes_after_the_opening_is_not_read(sim, operator, six):
    await operator.replay()
    async with operator.open("dead", None) as letters:
        await operator.write(b"late")
        assert [batch async for batch in letters.backlog.batches()] == []


async def test_part_of_a_batch_is_refused_where_its_ack_would_be_dropped(sim, client, operator):
    sim.set_policies("public/default", acknowledgment_at_batch_index_level_enabled=False)
    sim.append("dead", 0, VALUES, properties=[says()] * 6)
    first = (await stored(client, "dead"))[0].id
    assert "only the acks of whole batches" in await operator.replay(first)
    assert "replayed 6 letters" in await operator.replay()
    assert arrived(sim) == VALUES


async def test_letters_that_lack_chunks_or_are_too_large_are_named_and_stay(sim, operator):
    huge = [altered(each, total_chunk_msg_size=2**30) for each in cut(b"abcdef", 3, key="huge")]
    async with open_line(sim.pulsar_url) as line:
        await store(line, first_segment("dead"), *cut(b"abcdef", 3, key="k")[:2], *huge)
    await operator.write(b"whole")
    await operator.write(b"later", key="huge")
    for said in await operator.list(), await operator.replay():
        assert said.count("only 2 of the 3 chunks") == said.count("this command's limit") == 1
    assert "Error: 3 letters cannot be replayed" in said
    assert arrived(sim) == [b"whole"]


def test_a_plan_tells_its_ids_from_their_neighbours_in_a_few_bits_each():
    ids = IdSet()
    for entry in range(0, 10_000, 2):
        ids.add(dagwatch.MessageId(1, 2, entry, 3))
    asked = (1, 2, 4096, 3), (0, 2, 4096, 3), (1, 3, 4096, 3), (1, 2, 4097, 3), (1, 2, 4096, 0)
    assert [dagwatch.MessageId(*each) in ids for each in asked] == [True, *[False] * 4]
    assert dagwatch.MessageId(1, 2, 3 * 4096, 3) not in ids
    assert len(pickle.dumps(ids)) < 2000


# Origins.


async def test_a_letter_with_a_bad_origin_stays_and_holds_up_no_other(sim, operator):
    sim.create("unread")
    reasons = {
        None: "lacks the property REAL_TOPIC",
        "topic://public/default/gone": "does not exist",
        "topic://public/default/dead": "is the dead-letter topic itself",
        "persistent://public/default/dead-partition-0": "is the dead-letter topic itself",
        "persistent://public/default/__change_events": "is a system topic",
        "topic://bank/default/payments": "belongs to another tenant",
        "topic://public/default/unread": "has no subscription",
        "topic://public/default/orders-partition-1": "is no topic's name",
        "topic://public/../x?y": "is no topic's name",
        "\x1b[2J\nreplayed" * 1000: "is no topic's name",
    }
    for origin in reasons:
        sim.append("dead", 0, [b"bad"], properties=[says(REAL_TOPIC=origin) if origin else {}])
    await operator.write(b"good")
    listed, said = await operator.list(), await operator.replay()
    for letter, why in zip(await stored(operator.client, "dead"), reasons.values(), strict=False):
        assert re.search(f"will leave .*{letter.id}.*{why}", said)
    assert "Error: 10 letters cannot be replayed" in said
    assert all(line.isprintable() and len(line) < 600 for line in (listed + said).split("\n"))
    assert "\nreplayed\\" not in listed + said
    assert (arrived(sim), arrived(sim, "unread")) == ([b"good"], [])

    assert "the broker may delete what is sent there" in await operator.replay(to="unread")
    assert not arrived(sim, "unread")
    await operator.admin.set_retention("public/default", seconds=3600)
    assert "only its retention keeps them" in await operator.replay(to="unread")
    assert (arrived(sim, "unread"), sim.backlog("dead", "dead-letters")) == ([b"bad"] * 10, 0)


async def test_each_letter_goes_to_its_own_origin_with_its_own_properties(sim, operator):
    sim.create_classic("old", 2)
    async with operator.client.open_queue_consumer("old", "work"):
        pass
    await operator.write(b"ours", says(a="b", RECONSUMETIMES="1"))
    theirs = {"REAL_TOPIC": "persistent://public/default/old-partition-1", "RECONSUMETIMES": "9"}
    await operator.write(b"theirs", from_java("5:0:-1:2") | theirs | {"ERROR": "its own"})
    await operator.replay()
    assert [[each.properties for each in sim.messages(name)] for name in ("orders", "old")] == [
        [{"a": "b", "RECONSUMETIMES": "1"}],
        [{"ERROR": "its own"}],
    ]


@pytest.mark.parametrize(
    ("case", "to"),
    [("another", "orders"), ("both failed", None), ("no admin", None), ("admin is down", None)],
)
async def test_other_subscriptions_need_the_flag_and_are_not_guessed_at(sim, operator, case, to):
    await operator.write(b"paid")
    if case == "no admin":
        operator.admin = None
    elif case == "admin is down":
        await operator.admin.aclose()
    else:
        await operator.admin.create_subscription("orders", "audit")
    if case == "both failed":
        await operator.write(b"paid", says(subscription="audit"))
    for dry_run in True, False:
        assert "Add --all-subscriptions" in await operator.replay(to=to, dry_run=dry_run)
    assert not arrived(sim)
    assert "Error" not in await operator.replay(to=to, all_subscriptions=True)
    assert arrived(sim)


# What the user gives.


async def test_an_origin_is_not_taken_for_its_dead_letter_topic(sim, operator):
    sim.create("orders-DLQ")
    assert "did you mean the topic 'orders-DLQ'" in await operator.replay(topic="orders")
    await operator.write(b"paid", {}, topic="orders")
    for to in None, "dead":
        said = await operator.replay(topic="orders", to=to)
        assert "are not dead letters" in said
        assert "'orders-DLQ'" in said
    assert (sim.backlog("orders", "work"), arrived(sim, "dead")) == (1, [])


async def test_a_wrong_name_or_id_changes_nothing(sim, operator):
    letter, origin_id = await operator.write(b"paid"), dagwatch.MessageId.parse("0:900:0:0")
    other = await operator.write(b"other", says(ORIGIN_MESSAGE_ID="0:901:0:0"))
    assert "has 'dead'" in await operator.replay(topic="daed")
    assert "has 'orders'" in await operator.replay(to="order")
    assert "it has 'dead-letters'" in await operator.replay(subscription="dead-leters")
    assert f"the letter of that message is {letter}" in await operator.replay(other, origin_id)
    assert not arrived(sim)


async def test_the_subscription_is_chosen_only_where_that_is_no_guess(sim, operator, six):
    admin = operator.admin
    await admin.create_subscription("dead", "review")
    assert "this is about 'dead-letters'" in await operator.list()
    await admin.delete_subscription("dead", "dead-letters")
    assert "6 letters in 'review'" in await operator.list()
    await admin.create_subscription("dead", "archive")
    assert "with --subscription" in await operator.replay()
    operator.admin = None
    assert "acknowledged or not" in await operator.list()
    assert "its others are unknown" in await operator.replay(all_subscriptions=True)
    await operator.replay(subscription="review", all_subscriptions=True)
    assert await admin.backlog("dead") == {"review": 0, "archive": 6}


async def test_all_is_listed_of_a_long_topic_without_a_subscription(
    sim, operator, six, monkeypatch
):
    monkeypatch.setattr(backlog, "_BATCH_BYTES", 1500)
    await operator.admin.delete_subscription("dead", "dead-letters")
    assert "6 letters in topic://" in await operator.list()
    assert await operator.admin.backlog("dead") == {}


async def test_a_subscription_that_cannot_be_registered_still_keeps_the_acks(sim, operator, six):
    await operator.admin.delete_subscription("dead", "dead-letters")
    await operator.admin.aclose()
    said = await operator.replay(subscription="dead-letters", all_subscriptions=True)
    assert "may not keep later letters" in said
    assert (arrived(sim), sim.backlog("dead", "dead-letters")) == (VALUES, 0)


@pytest.mark.parametrize(
    ("words", "why"),
    [("3:209", "is not a message id"), ("--to dead", "itself"), ("--to a/b", "must be a name")],
)
def test_wrong_usage_is_refused_before_anything_is_dialled(words, why):
    done = CliRunner().invoke(main, f"dead-letters replay dead {words} --url pulsar://")
    assert (done.exit_code, why in done.stderr) == (2, True)


# Encryption and schemas.


async def test_an_encrypted_letter_is_shown_with_its_key_and_never_sent(sim, operator):
    keys = key_pair("p256")
    secret = await operator.write(b"4111", encrypt={"ops": keys.public})
    await operator.write(b"plain", key="other")
    assert "encrypted for the key 'ops'" in await operator.list()
    assert "4111" in await operator.list(decrypt={"ops": keys.private})
    assert f"will leave {secret}: it is encrypted for the key 'ops'" in await operator.replay()
    assert (arrived(sim), sim.backlog("dead", "dead-letters")) == ([b"plain"], 1)


@pytest.mark.parametrize("keys", [{"key": "k"}, {"key": b"\xff"}, {"ordering_key": b"o"}])
async def test_a_plain_letter_overtakes_an_encrypted_one_only_if_it_is_named(
    sim, client, operator, keys
):
    async with client.open_producer("orders") as producer:
        await producer.send(b"secret", **keys)
    encrypted = dagwatch.DeadLetter("dead", encrypt={"ops": key_pair("p256").public})
    await make_dead_letters(client, "orders", encrypted, 1)
    async with client.open_producer("dead") as producer:
        plain = await producer.send(b"plain", properties=says(), **keys)
    assert f"will leave {plain}: it would overtake" in await operator.replay()
    assert "replayed 1 letter" in await operator.replay(plain)
    assert arrived(sim) == [b"secret", b"plain"]


@pytest.fixture
async def original(operator):
    """A message of the first of its topic's two schemas."""
    first = await operator.write(Old(a=1), {}, topic="orders", schema=OLD)
    await operator.write(New(a=2), {}, topic="orders", schema=NEW)
    return first


async def test_each_kind_of_letter_gets_its_writer_s_version_back(sim, operator, original):
    await operator.write(New(a=3), schema=NEW)  # which is version 0 there
    await operator.write(b"\x08", says(ORIGIN_SCHEMA_VERSION="0"))
    await operator.write(b"\x02", from_java(f"{original._ledger}:{original._entry}:-1:0"))
    await operator.write(b"bare")
    await operator.replay()
    assert [each.schema_version for each in sim.messages("orders")[2:]] == [1, 0, 0, None]


async def test_a_letter_that_names_no_schema_is_shown_by_its_origin_s(sim, operator, original):
    await operator.write(b"\x0e", from_java(f"{original._ledger}:{original._entry}:-1:0"))
    await operator.write(b"\x02\x04", from_java("77:0:-1"))
    said = await operator.list(schema=schemas.Auto())
    assert 'value   {"a": 7}' in said
    assert "(not decoded: it names no schema" in said
    lines = (await operator.list(as_json=True, version=1)).splitlines()
    assert [json.loads(line)["decoded"] for line in lines] == [{"a": 7}, {"a": 1, "b": 2}]
    with sim.drop("schemas"):
        said = await operator.list()
    assert (said.count("shown as they are stored"), "2 letters in" in said) == (1, True)


@pytest.mark.parametrize("properties", [from_java("77:0:-1"), says(ORIGIN_SCHEMA_VERSION="7")])
async def test_a_schema_is_not_guessed_and_its_key_keeps_its_order(
    sim, operator, original, properties
):
    await operator.write(b"first", properties)
    await operator.write(b"second")
    await operator.write(b"other", key="other")
    said = await operator.replay()
    assert "--schema-version" in said
    assert "would overtake" in said
    assert "has no schema version 5" in await operator.replay(schema_version=5)
    await operator.replay(schema_version=1)
    assert [(each.value, each.schema_version) for each in sim.messages("orders")[2:]] == [
        (b"other", None),
        (b"first", 1),
        (b"second", None),
    ]


@pytest.mark.parametrize("refused", [schemas.String(), None])
async def test_a_schema_that_is_refused_stops_it_before_any_send(sim, operator, original, refused):
    sim.set_policies("orders", schema_validation_enforced=True)
    await operator.write(b"\x02", says(ORIGIN_SCHEMA_VERSION="0"))
    await operator.write("text" if refused else b"bare", schema=refused)
    assert "nothing was replayed" in await operator.replay()
    assert len(arrived(sim)) == 2
