"""`dagwatch demo`, in which a producer and a consumer carry on through splits and outages.

Each key's messages are numbered from 0, which lets the demo count at the end what was lost,
repeated or out of order.
"""

import secrets
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

import click
import trio

from .._admin.client import Admin
from .._consume.subscription_consumers import StreamConsumer
from .._model.errors import DagwatchError
from .._model.events import Disconnected, Event, Reconnected, Reconnecting
from .._produce.producer import Producer
from .._topic.watches import Watch
from .client_conf import ClientConf
from .connect import ADMIN, BROKERS, Cluster, connects_to
from .output import describe_layout, examples, json_option, print_line, warn
from .shutdown import run

if TYPE_CHECKING:
    from broker_sim import Simulator

_KEYS = [f"customer-{n}" for n in range(24)]
_SUBSCRIPTION = "demo"
_PAUSE_SECONDS = 0.02
_MESSAGES_PER_STEP = 400
_ATTEMPTS_IN_THE_OUTAGE = 4
_STEP_TIMEOUT_SECONDS = 60
_DELETE_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Count:
    """The demo's result, which is also its last `--json` line."""

    sent: int
    received: int
    lost: int
    duplicated: int
    # First deliveries that came after a later one of their key.
    out_of_order: int
    reconnects: int


class Tally:
    """Compares what was sent with what was received.

    It uses nothing of the client's own accounting, so that it cannot share the client's mistakes.
    """

    def __init__(self) -> None:
        self.received = 0
        self._sent: set[tuple[str | None, int]] = set()
        self._deliveries: Counter[tuple[str | None, int]] = Counter()
        self._highest: dict[str | None, int] = {}
        self._out_of_order = 0

    @property
    def sent(self) -> int:
        return len(self._sent)

    def note_sent(self, key: str, number: int) -> None:
        self._sent.add((key, number))

    def note_received(self, key: str | None, number: int) -> None:
        highest = self._highest.get(key, number)
        self._out_of_order += number < highest and (key, number) not in self._deliveries
        self._highest[key] = max(highest, number)
        self._deliveries[key, number] += 1
        self.received += 1

    def count(self, reconnects: int) -> Count:
        return Count(
            sent=self.sent,
            received=self.received,
            lost=len(self._sent - self._deliveries.keys()),
            duplicated=self.received - len(self._deliveries),
            out_of_order=self._out_of_order,
            reconnects=reconnects,
        )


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
    if cluster.is_given(BROKERS) != cluster.is_given(ADMIN):
        raise click.UsageError("give both --url and --admin-url, or neither for the simulator")
    count = run(partial(_run_demo, cluster, as_json))
    summary = (
        f"\n{count.sent:,} sent, {count.received:,} received: {count.lost:,} lost, "
        f"{count.duplicated:,} repeated, {count.out_of_order:,} out of key order, "
        f"through {count.reconnects} reconnects."
    )
    print_line(summary, asdict(count), as_json=as_json)
    sys.exit(1 if count.lost or count.out_of_order else 0)


async def _run_demo(cluster: Cluster, as_json: bool) -> Count:
    reporter = _Reporter(as_json)
    topic = f"dagwatch-demo-{secrets.token_hex(4)}"
    async with AsyncExitStack() as stack:
        sim = None
        if not cluster.is_given(BROKERS):
            from broker_sim import open_simulator

            sim = await stack.enter_async_context(open_simulator())
            cluster = Cluster(
                {BROKERS: sim.url, ADMIN: sim.admin_url}, None, None, ClientConf(None)
            )
        admin = await stack.enter_async_context(cluster.open_admin())
        client = await stack.enter_async_context(
            cluster.open_client(registers=True, on_event=reporter.on_event)
        )
        await _create(admin, topic)
        stack.push_async_callback(_delete, admin, topic)
        scenario = _Scenario(
            topic,
            admin,
            sim,
            reporter,
            await stack.enter_async_context(client.open_watch(topic)),
            await stack.enter_async_context(client.open_producer(topic)),
            await stack.enter_async_context(client.open_stream_consumer(topic, _SUBSCRIPTION)),
        )
        where = f"a simulator at {sim.url}" if sim else cluster.url(BROKERS)
        reporter.step(f"A producer sends {len(_KEYS)} keys to a consumer, on {where}")
        return await scenario.run()


async def _create(admin: Admin, topic: str) -> None:
    try:
        await admin.create(topic)
    except trio.Cancelled:
        with suppress(DagwatchError):  # the broker may or may not have created it
            await _delete(admin, topic)
        raise


async def _delete(admin: Admin, topic: str) -> None:
    with trio.move_on_after(_DELETE_TIMEOUT_SECONDS, shield=True):  # after a signal too
        await admin.delete(topic)
        return
    warn(f"the admin service did not answer, so the topic {topic} may be left")


class _Reporter:
    """Prints each step of the demo and what the client does about it, with the time elapsed."""

    def __init__(self, as_json: bool) -> None:
        self.attempt = 0
        self._as_json = as_json
        self._start = trio.current_time()

    def step(self, text: str) -> None:
        self._print("scene", text, indent="")

    def detail(self, event: str, text: str) -> None:
        self._print(event, text, indent="  ")

    def on_event(self, event: Event) -> None:
        # The producer and the consumer report the same outages, so only the watch's are shown.
        match event:
            case Disconnected(source="watch"):
                self.attempt = 0
                self.detail("disconnected", "disconnected")
            case Reconnecting(source="watch", attempt=attempt, delay=delay):
                self.attempt = attempt
                self.detail("reconnecting", f"attempt {attempt} in {delay:.2f} s")
            case Reconnected(source="watch"):
                self.detail("reconnected", "reconnected, under the same session id")

    def _print(self, event: str, text: str, indent: str) -> None:
        seconds = trio.current_time() - self._start
        facts = {"event": event, "seconds": round(seconds, 3), "text": text}
        print_line(f"{seconds:4.1f} s  {indent}{text}", facts, as_json=self._as_json)


class _Scenario:
    """Keeps messages flowing while it splits, merges and disconnects, one step after another."""

    def __init__(
        self,
        topic: str,
        admin: Admin,
        sim: "Simulator | None",
        reporter: _Reporter,
        watch: Watch,
        producer: Producer,
        consumer: StreamConsumer,
    ) -> None:
        self._topic, self._admin, self._sim, self._reporter = topic, admin, sim, reporter
        self._watch, self._producer, self._consumer = watch, producer, consumer
        self._tally = Tally()
        self._sending = True

    async def run(self) -> Count:
        async with trio.open_nursery() as receivers:
            receivers.start_soon(self._report_layouts)
            receivers.start_soon(self._receive)
            async with trio.open_nursery() as senders:
                for key in _KEYS:
                    senders.start_soon(self._send, key)
                await self._run_steps()
                self._sending = False
            await self._await_empty_backlog()
            receivers.cancel_scope.cancel()
        return self._tally.count(self._watch.statistics().reconnects)

    async def _run_steps(self) -> None:
        from ..testing import force_close  # imported late, since it brings asyncio with it

        topic, admin, step = self._topic, self._admin, self._reporter.step
        await self._let_traffic_flow()

        step("Segment 0 splits under load")
        await admin.split(topic, 0)
        await self._let_traffic_flow()

        step("The watches' connection is forced closed, and segment 1 splits")
        await force_close(self._producer)
        await admin.split(topic, 1)
        await self._let_traffic_flow()

        if self._sim:
            step("The broker goes down; segments 3 and 4 merge while it is away")
            with self._sim.outage():
                self._sim.merge(topic, 3, 4)
                await _until(lambda: self._reporter.attempt >= _ATTEMPTS_IN_THE_OUTAGE)
            step("The broker is back")
        else:
            step("It is forced closed again, and segments 3 and 4 merge")
            await force_close(self._consumer)
            await admin.merge(topic, 3, 4)
        await self._let_traffic_flow()

    async def _let_traffic_flow(self) -> None:
        await _until(lambda: self._watch.statistics().connected)
        target = self._tally.sent + _MESSAGES_PER_STEP
        await _until(lambda: self._tally.sent >= target)
        self._reporter.detail(
            "traffic", f"{self._tally.sent:,} sent, {self._tally.received:,} received"
        )

    async def _await_empty_backlog(self) -> None:
        # Only the broker knows whether a repeat, or anything else, is still to come.
        with trio.move_on_after(_STEP_TIMEOUT_SECONDS):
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
            self._reporter.detail("layout", describe_layout(layout))


async def _until(condition: Callable[[], bool]) -> None:
    with trio.move_on_after(_STEP_TIMEOUT_SECONDS):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(_PAUSE_SECONDS)
        return
    raise click.ClickException(f"the demo made no progress for {_STEP_TIMEOUT_SECONDS} s")
