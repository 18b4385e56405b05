"""Two workers read a namespace while its topics are created, split and deleted.

The Java client produces to one topic, and ours to the others. Meanwhile a database that the
handlers need is down: for a few seconds by default, and for a minute with DAGWATCH_FULL_RUN=1.
"""

import itertools
import os
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from functools import partial
from random import Random

import pytest
import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.java import open_java
from tests.support.several_topics import comings_and_goings, short
from tests.support.waiting import Events, take, until

pytestmark = [pytest.mark.pulsar, pytest.mark.timeout(600)]

OUTAGE_SECONDS = 60 if os.environ.get("DAGWATCH_FULL_RUN") else 2
NAMESPACE = "public/workers"
KEYS = 8


def is_poison(number):
    return number % 97 == 13


def identify(topic, message):
    """Message n of a topic has the value n and the key `k{n % KEYS}`, as Java's have."""
    return short(topic), int(message.value.split()[0])


class Shop:
    """The workers' application, which records what is done to each key and by whom."""

    def __init__(self):
        self.database_is_up = True
        self.done = defaultdict(list)  # the numbers, by topic and key
        self.finished = set()
        self.counts = Counter()
        self._busy_keys = set()

    async def handle(self, worker, message):
        topic, number = identify(message.topic, message)
        key = topic, message.key
        self.counts["overlaps"] += key in self._busy_keys
        self._busy_keys.add(key)
        try:
            await trio.sleep(0.001)
        finally:
            self._busy_keys.discard(key)
        if is_poison(number) and number % 2:
            raise dagwatch.Reject("no customer")
        if not self.database_is_up:
            self.counts["postponed"] += 1
            raise dagwatch.RetryLater(0.5)
        if is_poison(number):
            raise ValueError("it fails every time")
        if number % 50 == 0 and message.attempt == 1:
            raise TimeoutError("it fails once")
        self.done[key].append(number)
        self.finished.add((topic, number))
        self.counts[worker] += 1

    async def wait_until_done(self, topic, count):
        """It waits for each message in turn, so a busy machine may take as long as it needs."""
        for number in itertools.filterfalse(is_poison, range(count)):
            await until(partial(self.finished.__contains__, (topic, number)))


class Sources:
    """The topics that our client produces to, each until it is told to stop."""

    def __init__(self, nursery, client, admin):
        self.sent = Counter()
        self._nursery, self._client, self._admin = nursery, client, admin
        self._stops = {}

    async def create(self, name):
        await self._admin.create(f"{NAMESPACE}/{name}", segments=2)
        self._stops[name] = await self._nursery.start(self._produce, name)

    async def stop(self, name):
        stopping, stopped = self._stops.pop(name)
        stopping.set()
        await stopped.wait()

    async def _produce(self, name, task_status):
        stopping, stopped = trio.Event(), trio.Event()
        async with self._client.open_producer(f"{NAMESPACE}/{name}") as producer:
            for number in itertools.count():
                await producer.enqueue(b"%d" % number, key=f"k{number % KEYS}")
                self.sent[name] += 1
                if number == 20:
                    task_status.started((stopping, stopped))
                if stopping.is_set():
                    break
                await trio.sleep(0.01)
        stopped.set()


async def test_nothing_is_lost_each_key_is_in_order_and_only_poison_is_a_dead_letter(standalone):
    async def start_worker(name):
        client = await stack.enter_async_context(connect(on_event=events[name]))
        opening = client.open_stream_consumer(
            dagwatch.Namespace(NAMESPACE), "billing", name=name, dead_letter=dead_letter
        )
        consumer = await stack.enter_async_context(opening)
        backoff = dagwatch.Backoff(initial=0.01, maximum=0.05)
        options = {"concurrency": 8, "attempts": 3, "backoff": backoff}
        return consumer, partial(consumer.process, partial(shop.handle, name), **options)

    async def split(name):
        topic = f"{NAMESPACE}/{name}"
        await admin.split(topic, rng.choice((await admin.layout(topic)).active).id)
        shop.counts["splits"] += 1

    def poison():
        return {(name, n) for name in sent for n in range(sent[name]) if is_poison(n)}

    def dead_letters():
        return sum(consumer.statistics().dead_letters for consumer, _ in workers)

    shop, rng, events = Shop(), Random(3), {"a": Events(), "b": Events()}
    connect = partial(dagwatch.open_client, standalone.url, admin_url=standalone.admin_url)
    dead_letter = dagwatch.DeadLetter(f"{NAMESPACE}/dead", subscription="review")
    http = HttpClient(parse_admin_url(standalone.admin_url), 30, 30)
    assert (await http.request("PUT", f"/admin/v2/namespaces/{NAMESPACE}", b"{}")).status < 300
    java_options = ["--count", 10**6, "--keys", KEYS, "--rate", 100]

    async with AsyncExitStack() as stack:
        admin = await stack.enter_async_context(dagwatch.open_admin(standalone.admin_url))
        client = await stack.enter_async_context(connect())
        await admin.create(f"{NAMESPACE}/java", segments=2)
        workers = [await start_worker(name) for name in events]
        async with trio.open_nursery() as nursery:
            for _, process in workers:
                nursery.start_soon(process)
            sources = Sources(nursery, client, admin)
            java_topic = f"topic://{NAMESPACE}/java"
            async with open_java("produce", standalone.url, java_topic, *java_options) as java:
                for name in ("steady", "drained", "abandoned"):
                    await sources.create(name)
                await split("drained")
                await sources.stop("drained")
                await shop.wait_until_done("drained", sources.sent["drained"])

                shop.database_is_up = False
                up_at = trio.current_time() + OUTAGE_SECONDS
                await admin.delete(f"{NAMESPACE}/drained")
                await until(lambda: shop.counts["postponed"] > 2 * KEYS)
                # Its backlog is deleted with it, and its messages wait in `process` meanwhile.
                await sources.stop("abandoned")
                await admin.delete(f"{NAMESPACE}/abandoned")
                later = []
                while not later or trio.current_time() < up_at:
                    later.append(f"later-{len(later)}")
                    await sources.create(later[-1])
                    await split(later[-1])
                    await split("steady")
                    await trio.sleep_until(min(trio.current_time() + 10, up_at))
                shop.database_is_up = True

                await split("steady")
                for name in ["steady", *later]:
                    await sources.stop(name)
            sent = {**sources.sent, "java": java.summary["sent"]}
            del sent["abandoned"]
            for name, count in sent.items():
                await shop.wait_until_done(name, count)
            await until(lambda: dead_letters() >= len(poison()))
            for name in sent.keys() - {"drained"}:
                with trio.fail_after(60):
                    while await admin.backlog(f"{NAMESPACE}/{name}") != {"billing": 0}:  # noqa: ASYNC110
                        await trio.sleep(0.1)
            for consumer, _ in workers:
                consumer.stop()
        async with client.open_queue_consumer(dead_letter.topic, "review") as reviewer:
            letters = await take(reviewer, dead_letters())
        assert await admin.backlog(dead_letter.topic) == {"review": 0}
        evictions = sum(consumer.statistics().evictions for consumer, _ in workers)

    dead = Counter(identify(letter.properties["REAL_TOPIC"], letter) for letter in letters)
    repeats = sum(map(len, shop.done.values())) - len(shop.finished)
    print(f"{sum(sent.values())} sent to {len(sent)} topics, {len(letters)} dead letters,")
    print(f"{repeats} repeats, {dict(shop.counts)}")
    assert {each for each in dead if each[0] != "abandoned"} == poison()
    assert all(is_poison(number) and count == 1 for (_, number), count in dead.items())
    assert [key for key, numbers in shop.done.items() if numbers != sorted(numbers)] == []
    assert (shop.counts["overlaps"], evictions) == (0, 0)
    assert min(shop.counts["a"], shop.counts["b"]) > 0
    for heard in events.values():
        histories = [comings_and_goings(heard, name) for name in ("steady", "drained", "dead")]
        assert histories == ["+", "+-", ""]
