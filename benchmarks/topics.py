"""The topics of one server: made, filled and checked outside the workers, and deleted after."""

import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from itertools import count, islice
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import trio

import dagwatch
from benchmarks import traffic
from benchmarks.settings import BATCH_MESSAGES
from benchmarks.trial import Trial, TrialError
from benchmarks.workloads.dagwatch_async import send_paced
from benchmarks.workloads.dagwatch_orders import schema_and_order
from dagwatch.schemas import Auto

_CLASSIC = "persistent://"
_BATCH_LIMIT = "dagwatch._produce.batching.MAX_BATCH_MESSAGES"
_FILL_GROUP = 20_000
_FILL_LINGER_SECONDS = 5  # so that batches are full, however busy the machine is
_ACK_PATIENCE_SECONDS = 10


class Topics:
    def __init__(self, client: dagwatch.Client, admin: dagwatch.Admin, admin_url: str) -> None:
        self.admin_url, self._client, self._admin = admin_url, client, admin
        self._prefix, self._numbers = f"bench-{secrets.token_hex(4)}", count()
        self._made: list[str] = []
        self._backlogs: dict[object, str] = {}
        self._targets: dict[Trial, str] = {}
        self._read_up_to: dict[str, dagwatch.Checkpoint] = {}

    def new_name(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    async def create(self, trial: Trial, name: str | None = None) -> str:
        if trial.backlog != "foreign" and (trial.is_ours or trial.client == "java"):
            topic = (await self._admin.create(name or self.new_name(), trial.segments)).topic
        else:
            topic = f"{_CLASSIC}public/default/{self.new_name()}"
            await trio.to_thread.run_sync(self._ask_of_classic, "PUT", topic)
        self._made.append(topic)
        return topic

    async def target(self, trial: Trial) -> str:
        """A producer's topic, the same in every round."""
        if trial not in self._targets:
            self._targets[trial] = await self.create(trial)
        return self._targets[trial]

    async def backlog(self, trial: Trial, fill_by_peer: Callable[[str], Awaitable[object]]) -> str:
        """A topic with exactly the trial's messages."""
        messages = trial.count, trial.size, trial.traced, trial.schema, trial.model
        entries = trial.batch_messages, trial.compression, trial.backlog
        shape = trial.is_ours, trial.segments, messages, entries
        if shape not in self._backlogs:
            topic = self._backlogs[shape] = await self.create(trial)
            await (fill_by_peer(topic) if trial.backlog == "foreign" else self._fill(topic, trial))
        return self._backlogs[shape]

    async def feed(self, topic: str, trial: Trial) -> None:
        assert trial.rate
        async with self._client.open_producer(topic, classic_batch_by_key=False) as producer:
            await send_paced(producer, traffic.value_of(trial.size), trial.count, trial.rate)

    async def require_stored(self, topic: str, trial: Trial) -> None:
        """Read back all that the topic has gained since the last check."""
        tally: dict[Any, int] = traffic.new_tally(traced=trial.traced)
        opening = self._client.open_checkpoint_consumer(
            topic,
            start=self._read_up_to.get(topic, "earliest"),
            stop_at_end=True,
            schema=Auto() if trial.schema else None,
        )
        async with opening as consumer:
            while batch := await consumer.receive_batch(_FILL_GROUP):
                for message in batch:
                    value: Any = message.value
                    key = message.key or value[: len(traffic.KEYS[0])].decode()
                    if not trial.traced or message.properties == traffic.traces()[key]:
                        tally[key] += value["quantity"] if trial.schema else len(value)
            self._read_up_to[topic] = consumer.checkpoint()
        traffic.require_all(
            tally, trial.size, trial.warm_up_count, trial.count, traced=trial.traced
        )

    async def require_acknowledged(self, topic: str, subscription: str) -> None:
        deadline = trio.current_time() + _ACK_PATIENCE_SECONDS
        while left := await self._unacknowledged(topic, subscription):
            if trio.current_time() > deadline:
                raise TrialError(f"{left:,} entries of {topic} were not acknowledged")
            await trio.sleep(0.1)

    async def delete_all(self) -> None:
        for topic in self._made:
            if topic.startswith(_CLASSIC):
                await trio.to_thread.run_sync(self._ask_of_classic, "DELETE", topic, "?force=true")
            else:
                await self._admin.delete(topic)

    async def _fill(self, topic: str, trial: Trial) -> None:
        """Write the same batches for either side, although the peer's topic is a classic one."""
        make_value = traffic.text_of if trial.compression else traffic.value_of
        schema, value = schema_and_order(trial) if trial.schema else (None, make_value(trial.size))
        opening = self._client.open_producer(
            topic,
            linger=_FILL_LINGER_SECONDS,
            schema=schema,
            compression=trial.compression,
            classic_batch_by_key=False,
        )
        messages = traffic.messages_of(trial, trial.count)
        # No option sets the size of a batch, since no application would want small ones.
        with patch(_BATCH_LIMIT, trial.batch_messages or BATCH_MESSAGES):
            async with opening as producer:
                while group := list(islice(messages, _FILL_GROUP)):
                    keys, properties = zip(*group, strict=True)
                    await producer.enqueue_many(
                        [value] * len(keys),
                        keys=keys,
                        properties=properties if trial.traced else None,
                    )
                await producer.flush()

    async def _unacknowledged(self, topic: str, subscription: str) -> int:
        if not topic.startswith(_CLASSIC):
            return (await self._admin.backlog(topic))[subscription]
        body = await trio.to_thread.run_sync(self._ask_of_classic, "GET", topic, "/stats")
        return int(json.loads(body)["subscriptions"][subscription]["msgBacklog"])

    def _ask_of_classic(self, method: str, topic: str, suffix: str = "") -> bytes:
        """`dagwatch.Admin` manages scalable topics only."""
        path = f"/admin/v2/persistent/{topic.removeprefix(_CLASSIC)}{suffix}"
        with closing(HTTPConnection(urlsplit(self.admin_url).netloc, timeout=60)) as connection:
            connection.request(method, path, headers={"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status >= 300:
                raise TrialError(f"{method} {path} was answered with {response.status}")
            return response.read()


@asynccontextmanager
async def open_topics(url: str, admin_url: str) -> AsyncIterator[Topics]:
    async with dagwatch.open_client(url) as client, dagwatch.open_admin(admin_url) as admin:
        topics = Topics(client, admin, admin_url)
        try:
            yield topics
        finally:
            with trio.move_on_after(60, shield=True):
                await topics.delete_all()
