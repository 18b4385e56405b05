"""The steps and the traps of docs/migrating.md, with pulsar-client as the old side."""

import itertools
import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import pytest
import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.classic_peer import in_thread, open_classic_peer
from tests.support.traffic import KEYS, assert_keys_in_order, segment_of, send_to_all_keys
from tests.support.waiting import PATIENCE, take, until, values

pytestmark = pytest.mark.pulsar

PARTITIONS = 4


async def take_one_by_one(consumer, count):
    """A segment is handed out only once its parents are acknowledged."""
    return [(await take(consumer, 1))[0] for _ in range(count)]


def is_kept_out(member):
    return "waits for another consumer to release it" in (member.statistics().waiting_for or "")


@pytest.fixture
async def topic(standalone):
    name = f"topic-{secrets.token_hex(6)}"
    http = HttpClient(parse_admin_url(standalone.admin_url), 30, 30)
    path = f"/admin/v2/persistent/public/default/{name}/partitions"
    response = await http.request("PUT", path, b"%d" % PARTITIONS)
    assert response.status < 300, response
    return name


@pytest.fixture
def old(standalone):
    with open_classic_peer(standalone.url) as peer:
        yield peer


@pytest.fixture
async def client(standalone, events):
    url, admin_url = standalone.url, standalone.admin_url
    async with dagwatch.open_client(url, admin_url=admin_url, on_event=events) as client:
        yield client


@pytest.fixture
async def admin(standalone):
    async with dagwatch.open_admin(standalone.admin_url) as admin:
        yield admin


class Handled(NamedTuple):
    by: str
    key: str
    value: bytes
    segment: int  # a partition keeps its number as a segment


class Journal(list):
    """What all consumers have handled, in the order in which they did."""

    def note_old(self, message):
        partition = int(message.topic_name().rpartition("-")[2])
        self.append(Handled("old", message.partition_key(), message.data(), partition))

    def note(self, name, message):
        self.append(Handled(name, message.key, message.value, segment_of(message.id)))

    def distinct(self, *fields):
        return {tuple(getattr(each, field) for field in fields) for each in self.copy()}


class Rounds:
    """Sends 0, 1, 2 and so on to every key, through the producer that has the key at the time."""

    def __init__(self, send):
        self.senders = dict.fromkeys(KEYS, send)
        self.done = 0
        self._is_stopping, self._stopped = False, trio.Event()

    async def run(self):
        while not self._is_stopping:
            senders = self.senders.copy()
            async with trio.open_nursery() as nursery:
                for send in set(senders.values()):
                    keys = [key for key in KEYS if senders[key] is send]
                    nursery.start_soon(send, b"%d" % self.done, keys)
            self.done += 1
            await trio.sleep(0.02)
        self._stopped.set()

    async def stop(self):
        self._is_stopping = True
        await self._stopped.wait()

    async def pass_some(self):
        goal = self.done + 4
        await until(lambda: self.done >= goal)

    async def hand_over(self, keys, send):
        """A round ends with all its receipts, so a key never has sends under way in both."""
        self.senders |= dict.fromkeys(keys, send)
        await self.pass_some()


async def send_through(producer, value, keys):
    for key in keys:
        await producer.enqueue(value, key=key)
    await producer.flush()


@asynccontextmanager
async def processing(opening, handle):
    async with opening as consumer, trio.open_nursery() as nursery:
        nursery.start_soon(consumer.process, handle)
        yield consumer
        consumer.stop()


@pytest.mark.parametrize(
    ("kind", "mode"), [("KeyShared", "key_shared"), ("Failover", "failover"), ("Shared", None)]
)
async def test_a_team_moves_one_service_at_a_time_under_traffic(
    old, client, admin, topic, events, kind, mode
):
    journal = Journal()
    is_held = False

    def new_consumer(name):
        async def handle(message):
            await until(lambda: not is_held)
            journal.note(name, message)

        if mode is None:
            return processing(client.open_queue_consumer(topic, "billing", name=name), handle)
        opening = client.open_stream_consumer(topic, "billing", name=name, classic_mode=mode)
        return processing(opening, handle)

    async def all_get_new_messages(*names):
        newer = rounds.done + 1
        await until(lambda: {h.by for h in journal.copy() if int(h.value) >= newer} >= set(names))

    async def migration_is_refused():
        words = f"still attached to .*{topic}.*close the classic clients"
        with pytest.raises(dagwatch.AdminError, match=words) as refusal:
            await admin.migrate(topic)
        assert (refusal.value.status, refusal.value.retryable) == (409, False)

    # The old consumer leaves in the middle, so it runs in a task of its own.
    async def run_old_consumer(task_status):
        async with old.consuming(topic, "billing", kind, journal.note_old):
            task_status.started()
            await dismissed.wait()
        has_left.set()

    dismissed, has_left = trio.Event(), trio.Event()
    async with (
        trio.open_nursery() as nursery,
        AsyncExitStack() as old_producer,
        AsyncExitStack() as new_services,
    ):
        # 1. The old services, whose producer batches by key.
        await nursery.start(run_old_consumer)
        by_key = {"batching_enabled": True, "batching_type": old.pulsar.BatchingType.KeyBased}
        rounds = Rounds(await old_producer.enter_async_context(old.producer(topic, **by_key)))
        nursery.start_soon(rounds.run)
        await all_get_new_messages("old")

        # 2. A new producer takes over half of the keys.
        opening = client.open_producer(topic, classic_hashing="boost")
        send = partial(send_through, await new_services.enter_async_context(opening))
        await rounds.hand_over(KEYS[::2], send)

        # 3. A new consumer joins the old one's subscription.
        await new_services.enter_async_context(new_consumer("new-1"))
        await all_get_new_messages("old", "new-1")

        # 4. The old clients leave. A single one is enough to prevent the migration.
        await rounds.hand_over(KEYS, send)
        await old_producer.aclose()
        await migration_is_refused()
        dismissed.set()
        await has_left.wait()
        await all_get_new_messages("new-1")
        await new_services.enter_async_context(new_consumer("new-2"))
        await all_get_new_messages("new-1", "new-2")
        async with old.producer(topic):
            await migration_is_refused()

        # 5. The consumers are held, so that a backlog lies on both sides of the migration.
        is_held = True
        await rounds.pass_some()
        layout = await admin.migrate(topic)
        await rounds.pass_some()
        is_held = False
        await all_get_new_messages("new-1", "new-2")

        # Now the topic can scale.
        parent = layout.segment_for(KEYS[0])
        child = (await admin.split(topic, parent.id)).segment_for(KEYS[0])
        await until(lambda: (child.id,) in journal.distinct("segment"))
        await rounds.pass_some()
        await rounds.stop()
        sent = {(key, b"%d" % number) for key in KEYS for number in range(rounds.done)}
        await until(lambda: journal.distinct("key", "value") == sent)

    print(f"{len(journal) - len(sent)} repeats among {len(sent)} messages")
    assert not events.of(dagwatch.Gap)
    # Both producers have put each key on the same partition.
    places = [key for key, segment in journal.distinct("key", "segment") if segment < PARTITIONS]
    assert sorted(places) == sorted(KEYS)
    if mode:
        assert_keys_in_order(journal)


async def test_only_the_matching_hashing_keeps_a_key_on_its_partition(old, client, topic):
    async def partitions_of_keys():
        return {m.key: segment_of(m.id) for m in await take(reader, len(KEYS), ack=False)}

    async with client.open_checkpoint_consumer(topic) as reader, old.producer(topic) as send:
        await send(b"", KEYS)
        theirs = await partitions_of_keys()
        for hashing in ("boost", "murmur3", "java_string"):
            async with client.open_producer(topic, classic_hashing=hashing) as producer:
                await send_to_all_keys(producer, b"")
            assert (await partitions_of_keys() == theirs) == (hashing == "boost")


@pytest.mark.parametrize("batching", [None, "Default", "KeyBased"])
async def test_an_old_producers_plain_batches_give_one_key_to_several_members(
    old, client, topic, batching
):
    journal, options = Journal(), {}
    if batching:
        batching_type = getattr(old.pulsar.BatchingType, batching)
        # Only a flush ends a batch, however slow the machine is.
        options = {"batching_max_publish_delay_ms": 60_000, "batching_type": batching_type}
        options["batching_enabled"] = True
    async with AsyncExitStack() as stack:
        for name in ("new-1", "new-2"):
            opening = client.open_stream_consumer(topic, "s", name=name, classic_mode="key_shared")
            await stack.enter_async_context(processing(opening, partial(journal.note, name)))
        send = await stack.enter_async_context(old.producer(topic, **options))
        for first in range(len(KEYS)):  # a plain batch is dealt by its first key
            await send(b"", KEYS[first:] + KEYS[:first])
        await until(lambda: len(journal) >= len(KEYS) ** 2)
    assert (len(journal.distinct("key", "by")) > len(KEYS)) == (batching == "Default")


async def test_a_member_takes_over_when_an_exclusive_old_consumer_leaves(old, client, topic):
    async with client.open_producer(topic) as producer, AsyncExitStack() as old_consumer:
        await old_consumer.enter_async_context(old.subscribed(topic, "s", "Exclusive"))
        await send_to_all_keys(producer, b"0")
        async with client.open_stream_consumer(topic, "s") as member:
            await until(lambda: is_kept_out(member))
            await old_consumer.aclose()
            assert {message.key for message in await take(member, len(KEYS))} == set(KEYS)


async def test_a_standby_begins_with_what_the_old_consumer_left_unacknowledged(old, client, topic):
    """Under traffic, the broker may send it newer entries before it goes back to those."""

    async def flood(producer):
        for number in itertools.count():
            await send_through(producer, b"%d" % number, KEYS)

    journal = Journal()
    async with (
        client.open_producer(topic) as producer,
        AsyncExitStack() as old_consumer,
        trio.open_nursery() as nursery,
    ):
        idle = await old_consumer.enter_async_context(old.subscribed(topic, "s", "Failover"))
        opening = client.open_stream_consumer(topic, "s", name="new", classic_mode="failover")
        async with processing(opening, partial(journal.note, "new")):
            nursery.start_soon(flood, producer)
            await in_thread(idle.receive, timeout_millis=PATIENCE * 1000)
            await old_consumer.aclose()
            await until(lambda: len(journal.distinct("key")) == len(KEYS))
        nursery.cancel_scope.cancel()
    assert_keys_in_order(journal)


async def test_old_clients_are_left_behind_for_good(old, client, admin, topic):
    await admin.migrate(topic)
    with pytest.raises(old.pulsar.TopicTerminated):
        async with old.producer(topic):
            pass
    async with (
        old.subscribed(topic, "forgotten", "KeyShared") as forgotten,
        client.open_stream_consumer(topic, "s") as member,
        client.open_producer(topic) as producer,
    ):
        await send_to_all_keys(producer, b"0")
        await take(member, len(KEYS))
        with pytest.raises(old.pulsar.Timeout):
            await in_thread(forgotten.receive, timeout_millis=500)
    with pytest.raises(dagwatch.TopicExistsError, match="already scalable"):
        await admin.migrate(topic)


async def test_an_old_consumer_that_comes_back_holds_up_the_members(old, client, admin, topic):
    async with client.open_producer(topic) as producer, AsyncExitStack() as old_consumer:
        async with old.subscribed(topic, "s", "KeyShared"):
            await send_to_all_keys(producer, b"0")
        await admin.migrate(topic)
        await send_to_all_keys(producer, b"1")
        await old_consumer.enter_async_context(old.subscribed(topic, "s", "KeyShared"))
        async with client.open_stream_consumer(topic, "s", classic_mode="key_shared") as member:
            await until(lambda: is_kept_out(member))
            assert "a classic client from before the migration" in member.statistics().waiting_for
            assert member.receive_nowait() is None
            await old_consumer.aclose()
            assert_keys_in_order(await take_one_by_one(member, 2 * len(KEYS)))


async def test_a_running_consumer_registers_at_the_migration_if_it_has_an_admin_url(
    standalone, client, admin, topic, caplog, monkeypatch
):
    async def register_and_tell(*arguments, register=dagwatch.Admin.create_subscription, **options):
        await register(*arguments, **options)
        registered.append(True)

    registered = []
    monkeypatch.setattr(dagwatch.Admin, "create_subscription", register_and_tell)
    async with (
        dagwatch.open_client(standalone.url) as without_admin_url,
        without_admin_url.open_queue_consumer(topic, "unregistered"),
        client.open_queue_consumer(topic, "registered"),
    ):
        assert "not registered" not in caplog.text
        layout = await admin.migrate(topic)
        await until(lambda: registered and "pass admin_url" in caplog.text)
    await admin.split(topic, layout.segment_for("k").id)
    async with client.open_producer(topic) as producer:
        await producer.send(b"", key="k")
    backlog = await admin.backlog(topic)
    assert (backlog["registered"], backlog.get("unregistered", 0)) == (1, 0)


async def test_an_offline_subscription_keeps_its_place_and_is_registered_by_hand(
    old, client, admin, topic
):
    async with client.open_producer(topic) as producer:
        async with old.subscribed(topic, "nightly", "Failover"):
            pass
        await send_to_all_keys(producer, b"0")
        async with client.open_stream_consumer(topic, "nightly") as member:
            await take(member, len(KEYS))
        await send_to_all_keys(producer, b"1")
        with pytest.raises(dagwatch.TopicNotFoundError):
            await admin.create_subscription(topic, "nightly", mode="stream")
        await admin.migrate(topic)
        for key in KEYS:  # singly, since a backlog counts batches
            await producer.send(b"2", key=key)
    assert await admin.backlog(topic) == {
        "nightly": len(KEYS)
    }  # the new segments know nothing of it
    await admin.create_subscription(topic, "nightly", mode="stream")
    assert await admin.backlog(topic) == {"nightly": 2 * len(KEYS)}
    async with client.open_stream_consumer(topic, "nightly") as member:
        messages = await take_one_by_one(member, 2 * len(KEYS))
    for key in KEYS:
        assert values(message for message in messages if message.key == key) == [b"1", b"2"]
