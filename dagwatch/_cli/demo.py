"""`dagwatch demo`: a producer and a consumer carry on through splits and disconnects."""

import secrets
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import click
import trio

from .._admin.client import Admin
from .._consume.subscription_consumers import StreamConsumer
from .._model.events import Disconnected, Event, Reconnected, Reconnecting
from .._produce.producer import Producer
from .._topic.watches import Watch
from ..testing import force_close
from .client_conf import ClientConf
from .cluster import ADMIN, BROKERS, Cluster, connects_to
from .common import describe_layout, examples, json_option, print_line, run
from .tally import Count, Tally

if TYPE_CHECKING:
    from broker_sim import Simulator

_KEYS = [f"customer-{n}" for n in range(24)]
_SUBSCRIPTION = "demo"
_PAUSE_SECONDS = 0.02
_MESSAGES_PER_SCENE = 400
_ATTEMPTS_IN_THE_OUTAGE = 4
_PATIENCE_SECONDS = 60


@click.command(
    epilog=examples(
        "dagwatch demo", "dagwatch demo --url pulsar://broker:6650 --admin-url http://broker:8080"
    )
)
@connects_to(optional=(BROKERS, ADMIN))
@json_option
def demo(cluster: Cluster, as_json: bool) -> None:
    """Send and receive through splits and outages, then count what was lost.

    It runs on an embedded simulator. With --url and --admin-url, or --config, it uses those
    brokers instead, where it creates one topic and deletes it at the end. It exits with 1 if
    anything was lost or came out of its key's order.
    """
    if cluster.names(BROKERS) != cluster.names(ADMIN):
        raise click.UsageError("give both --url and --admin-url, or neither for the simulator")
    count = run(partial(_stage, cluster, as_json))
    verdict = (
        f"\n{count.sent:,} sent, {count.received:,} received: {count.lost:,} lost, "
        f"{count.duplicated:,} repeated, {count.out_of_order:,} out of key order, "
        f"through {count.reconnects} reconnects."
    )
    print_line(verdict, asdict(count), as_json=as_json)
    sys.exit(1 if count.lost or count.out_of_order else 0)


async def _stage(cluster: Cluster, as_json: bool) -> Count:
    narrator = _Narrator(as_json)
    topic = f"dagwatch-demo-{secrets.token_hex(4)}"
    async with AsyncExitStack() as stack:
        sim = None
        if not cluster.names(BROKERS):
            from broker_sim import open_simulator

            sim = await stack.enter_async_context(open_simulator())
            cluster = Cluster(
                {BROKERS: sim.url, ADMIN: sim.admin_url}, None, None, ClientConf(None)
            )
        admin = await stack.enter_async_context(cluster.open_admin())
        client = await stack.enter_async_context(
            cluster.open_client(registers=True, on_event=narrator.on_event)
        )
        await admin.create(topic)
        stack.push_async_callback(_delete, admin, topic)
        story = _Story(
            topic,
            admin,
            sim,
            narrator,
            await stack.enter_async_context(client.open_watch(topic)),
            await stack.enter_async_context(client.open_producer(topic)),
            await stack.enter_async_context(client.open_stream_consumer(topic, _SUBSCRIPTION)),
        )
        where = f"a simulator at {sim.url}" if sim else cluster.url(BROKERS)
        narrator.scene(f"A producer sends {len(_KEYS)} keys to a consumer, on {where}")
        return await story.tell()


async def _delete(admin: Admin, topic: str) -> None:
    with trio.move_on_after(5, shield=True):  # after Ctrl-C too
        await admin.delete(topic)


class _Narrator:
    def __init__(self, as_json: bool) -> None:
        self.attempt = 0
        self._as_json = as_json
        self._start = trio.current_time()

    def scene(self, text: str) -> None:
        self._say("scene", text, indent="")

    def detail(self, event: str, text: str) -> None:
        self._say(event, text, indent="  ")

    def on_event(self, event: Event) -> None:
        # The producer's and the consumer's own watches go through the same.
        match event:
            case Disconnected(source="watch"):
                self.attempt = 0
                self.detail("disconnected", "disconnected")
            case Reconnecting(source="watch", attempt=attempt, delay=delay):
                self.attempt = attempt
                self.detail("reconnecting", f"attempt {attempt} in {delay:.2f} s")
            case Reconnected(source="watch"):
                self.detail("reconnected", "reconnected, under the same session id")

    def _say(self, event: str, text: str, indent: str) -> None:
        seconds = trio.current_time() - self._start
        facts = {"event": event, "seconds": round(seconds, 3), "text": text}
        print_line(f"{seconds:4.1f} s  {indent}{text}", facts, as_json=self._as_json)


class _Story:
    def __init__(
        self,
        topic: str,
        admin: Admin,
        sim: "Simulator | None",
        narrator: _Narrator,
        watch: Watch,
        producer: Producer,
        consumer: StreamConsumer,
    ) -> None:
        self._topic, self._admin, self._sim, self._narrator = topic, admin, sim, narrator
        self._watch, self._producer, self._consumer = watch, producer, consumer
        self._tally = Tally()
        self._sending = True

    async def tell(self) -> Count:
        async with trio.open_nursery() as listeners:
            listeners.start_soon(self._report_layouts)
            listeners.start_soon(self._receive)
            async with trio.open_nursery() as senders:
                for key in _KEYS:
                    senders.start_soon(self._send, key)
                await self._play_scenes()
                self._sending = False
            await self._await_empty_backlog()
            listeners.cancel_scope.cancel()
        return self._tally.count(self._watch.statistics().reconnects)

    async def _play_scenes(self) -> None:
        topic, admin, scene = self._topic, self._admin, self._narrator.scene
        await self._let_traffic_flow()

        scene("Segment 0 splits under load")
        await admin.split(topic, 0)
        await self._let_traffic_flow()

        scene("The watches' connection is forced closed, and segment 1 splits")
        await force_close(self._producer)
        await admin.split(topic, 1)
        await self._let_traffic_flow()

        if self._sim:
            scene("The broker goes down; segments 3 and 4 merge while it is away")
            with self._sim.outage():
                self._sim.merge(topic, 3, 4)
                await _until(lambda: self._narrator.attempt >= _ATTEMPTS_IN_THE_OUTAGE)
            scene("The broker is back")
        else:
            scene("It is forced closed again, and segments 3 and 4 merge")
            await force_close(self._consumer)
            await admin.merge(topic, 3, 4)
        await self._let_traffic_flow()

    async def _let_traffic_flow(self) -> None:
        await _until(lambda: self._watch.statistics().connected)
        target = self._tally.sent + _MESSAGES_PER_SCENE
        await _until(lambda: self._tally.sent >= target)
        self._narrator.detail(
            "traffic", f"{self._tally.sent:,} sent, {self._tally.received:,} received"
        )

    async def _await_empty_backlog(self) -> None:
        # Only the broker knows whether a repeat, or anything else, is still to come.
        with trio.move_on_after(_PATIENCE_SECONDS):
            while (await self._admin.backlog(self._topic)).get(_SUBSCRIPTION):  # noqa: ASYNC110
                await trio.sleep(_PAUSE_SECONDS)

    async def _send(self, key: str) -> None:
        number = 0
        while self._sending:
            await self._producer.send(b"%d" % number, key=key)
            self._tally.note_sent(key, number)
            number += 1
            await trio.sleep(_PAUSE_SECONDS)

    async def _receive(self) -> None:
        async for message in self._consumer:
            self._tally.note_received(message.key, int(message.value or b""))
            self._consumer.ack(message)

    async def _report_layouts(self) -> None:
        async for layout in self._watch:
            self._narrator.detail("layout", describe_layout(layout))


async def _until(condition: Callable[[], bool]) -> None:
    with trio.move_on_after(_PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(_PAUSE_SECONDS)
        return
    raise click.ClickException(f"the demo made no progress for {_PATIENCE_SECONDS} s")
