"""dagwatch with many watches or many segments. Every figure is for one of them."""

import gc
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack

import trio

import dagwatch
from benchmarks import traffic
from benchmarks.meter import Meter, memory_bytes
from benchmarks.trial import Job, TrialError
from benchmarks.workloads.dagwatch_async import read_and_ack
from dagwatch.testing import force_close

_OPENING_TASKS = 50
_LAYOUT_READS = 20
_SPLITS = 2
_MESSAGES_PER_SEGMENT = 10


class _Comeback:
    """Counts the process's dials, and waits for every watch to report that it is back."""

    def __init__(self, watches: int) -> None:
        self.dials, self.done, self._away = 0, trio.Event(), watches

    def on_event(self, event: dagwatch.Event) -> None:
        if isinstance(event, dagwatch.Reconnected):
            self._away -= 1
            if not self._away:
                self.done.set()

    def on_audit(self, event: str, _: object) -> None:
        if event == "socket.connect":
            self.dials += 1


async def watches(job: Job, meter: Meter) -> None:
    """Each watch has a topic of its own, named by the job's topic and a number."""

    async def open_some(numbers: Iterator[int]) -> None:
        for number in numbers:
            opening = client.open_watch(f"{job.topic}-{number}")
            opened.append(await stack.enter_async_context(opening))

    count, opened = job.trial.count, list[dagwatch.Watch]()
    comeback = _Comeback(count)
    async with dagwatch.open_client(job.url, on_event=comeback.on_event) as client:
        async with client.open_watch(f"{job.topic}-0"):
            gc.collect()
        before = memory_bytes("VmRSS")
        async with AsyncExitStack() as stack:
            meter.start()
            async with trio.open_nursery() as nursery:
                numbers = iter(range(count))
                for _ in range(_OPENING_TASKS):
                    nursery.start_soon(open_some, numbers)
            meter.stop(count, "open")
            meter.figures["bytes"] = (memory_bytes("VmRSS") - before) / count

            sys.addaudithook(comeback.on_audit)
            meter.start()
            await force_close(opened[0])
            await comeback.done.wait()
            meter.stop(count, "reconnect")
            meter.figures["dials"] = comeback.dials
            if not all(watch.statistics().connected for watch in opened):
                raise TrialError("some watches did not come back")
            meter.start()
        meter.stop(count, "close")


async def layout(job: Job, meter: Meter) -> None:
    segments, size = job.trial.count, job.trial.size
    count, value = segments * _MESSAGES_PER_SEGMENT, traffic.value_of(size)
    async with dagwatch.open_client(job.url) as client:
        async with client.open_watch(job.topic):
            meter.start()
        for _ in range(_LAYOUT_READS):
            async with client.open_watch(job.topic):
                pass
        meter.stop(segments * _LAYOUT_READS, "watch")

        meter.start()
        async with client.open_producer(job.topic) as producer:
            await producer.enqueue_many([value] * count, keys=traffic.keys_of(count))
        meter.stop(segments, "produce")

        for mode in ("queue", "stream"):
            tally = traffic.new_tally()
            meter.start()
            async with getattr(client, f"open_{mode}_consumer")(job.topic, mode) as consumer:
                await read_and_ack(consumer, tally, count)
            meter.stop(segments, mode)
            traffic.require_all(tally, size, count)

        await _follow_splits(client, job, meter)


async def _follow_splits(client: dagwatch.Client, job: Job, meter: Meter) -> None:
    """Each split lasts until a message has passed through one of its children."""
    async with (
        dagwatch.open_admin(job.admin_url) as admin,
        client.open_producer(job.topic) as producer,
        client.open_queue_consumer(job.topic, "queue") as consumer,
    ):
        current = await admin.layout(job.topic)
        meter.start()
        for key in traffic.keys_of(_SPLITS):
            current = await admin.split(job.topic, current.segment_for(key).id)
            await producer.send(b"", key=key)
            consumer.ack(await consumer.receive())
        meter.stop(job.trial.count * _SPLITS, "split")
