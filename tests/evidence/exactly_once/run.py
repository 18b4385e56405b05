"""One run: workers copy a topic through faults, and then the Java client reads the copy.

The input is fed one share at a time, a little ahead of the workers. Each share that they take arms
the next fault, so the faults are spread over the copying however fast the machine is. A fault
strikes the first worker that comes to its moment, while that worker's relay holds the frame.
"""

import json
import math
import secrets
import time
from collections import Counter
from contextlib import suppress
from random import Random

import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.changes import change_layout
from tests.support.java import open_java

from .plan import Kind
from .tally import END, KEYS, key_of, tally
from .worker import SUBSCRIPTION, Worker

_PATIENCE_SECONDS = 150  # without progress


class StallError(Exception):
    """The run has made no progress for too long."""


class Run:
    """After `await run.run()`, `struck` has the faults that happened and `tally` the verdict.

    If the workers stopped making progress, `stall` says where, and the rest is judged as it is.
    """

    def __init__(self, cluster, plan, folder):
        self.plan, self.struck, self.tally, self.stall = plan, [], None, None
        self._cluster, self._rng = cluster, Random(plan.seed)
        self._namespace = f"public/copy-{secrets.token_hex(4)}"
        self._source, self._sink = (f"topic://{self._namespace}/{name}" for name in ("in", "out"))
        self._taken = set()
        self.workers = [
            Worker(f"worker-{n}", plan, Random(plan.seed * 100 + n), folder, self._taken)
            for n in range(plan.workers)
        ]
        self._fed, self._feeding = 0, trio.Lock()
        self._armed, self._frames_to_spare = None, 0
        self._start = time.monotonic()

    @property
    def ends(self):
        return sum((worker.ends for worker in self.workers), Counter())

    async def run(self):
        cluster = self._cluster
        async with (
            dagwatch.open_admin(
                cluster.admin_url, request_timeout=_PATIENCE_SECONDS
            ) as self._admin,
            dagwatch.open_client(cluster.url, request_timeout=_PATIENCE_SECONDS) as client,
        ):
            await self._create_topics()
            async with (
                open_java(*self._reading("meanwhile", "queue")) as meanwhile,
                client.open_producer(self._source, send_timeout=None) as self._feeder,
                trio.open_nursery() as self._nursery,
            ):
                for worker in self.workers:
                    arguments = cluster, self._source, self._sink, self._on_moment
                    self._nursery.start_soon(worker.run, *arguments)
                try:
                    await self._copy()
                except StallError as error:
                    self.stall = str(error)
                    self._note(f"stalled: {error}")
                self._nursery.cancel_scope.cancel()
            await self._require_layout_changes()
            output = await self._read_output(client)
        self.tally = tally(self.plan.messages, output, meanwhile.lines)
        self._note(f"{self.tally}")

    def problems(self):
        """What was not exact, and what did not happen although the run was to show it."""
        tally, relays = self.tally, [worker.relay for worker in self.workers]
        found = {
            f"it stalled {self.stall}": self.stall,
            f"{tally.lost:,} messages were lost": tally.lost,
            f"{tally.repeated:,} messages were repeated": tally.repeated,
            f"{tally.out_of_order:,} were out of order": self.plan.keeps_order
            and tally.out_of_order,
            f"{tally.uncommitted:,} were read and never committed": tally.uncommitted,
            "a worker ended by itself": any(worker.crashes for worker in self.workers),
            "a worker committed nothing": not all(w.ends["committed"] for w in self.workers),
            "no transaction was given up": not self.ends["given up"],
            "no ack was for a part of an entry": not any(relay.partial_acks for relay in relays),
        }
        return [problem for problem, is_found in found.items() if is_found]

    def _note(self, what):
        print(f"{time.monotonic() - self._start:6.1f} s  {self.plan.name}: {what}", flush=True)

    async def _create_topics(self):
        # An unload is of a whole namespace, so each run has its own.
        policies = {"replication_clusters": ["cluster"], "bundles": {"numBundles": 16}}
        await self._put(f"namespaces/{self._namespace}", json.dumps(policies).encode())
        for topic in (self._source, self._sink):
            await self._admin.create(topic, 2)
        await self._admin.create_subscription(self._source, SUBSCRIPTION, mode=self.plan.mode)
        await self._admin.create_subscription(self._sink, "meanwhile", mode="queue")
        await self._admin.create_subscription(self._sink, "afterwards", mode="stream")

    async def _put(self, path, body=b""):
        http = HttpClient(parse_admin_url(self._cluster.admin_url), 10, _PATIENCE_SECONDS)
        response = await http.request("PUT", f"/admin/v2/{path}", body)
        assert response.status == 204, response

    # Copying.

    async def _copy(self):
        share, faults = self.plan.share, self.plan.faults(self._rng)
        await self._feed_up_to(2 * share)
        for number, fault in enumerate(faults, start=1):
            await self._until("the next share", lambda n=number: self._count_taken() >= n * share)
            self._armed, self._frames_to_spare = fault, self._rng.randrange(2)
            await self._feed_up_to((number + 2) * share)
            await self._until(fault.moment.value, lambda n=number: len(self.struck) == n)
        await self._feed_up_to(self.plan.messages)
        await self._until_acknowledged()

    def _count_taken(self):
        return len(self._taken)

    async def _feed_up_to(self, count):
        """In entries of many sizes, which the workers' batches begin and end inside."""
        rng = Random(self.plan.seed + count)
        async with self._feeding:
            while self._fed < count:
                numbers = range(self._fed, min(count, self._fed + rng.randint(1, self.plan.share)))
                values, keys = [b"%d" % n for n in numbers], list(map(key_of, numbers))
                await self._feeder.enqueue_many(values, keys=keys)
                with trio.fail_after(_PATIENCE_SECONDS):
                    await self._feeder.flush()
                self._fed = numbers.stop

    async def _until(self, what, condition, progress=None):
        progress = progress or self._count_taken
        while not condition():
            before = progress()
            with trio.move_on_after(_PATIENCE_SECONDS):
                while not condition() and progress() == before:  # noqa: ASYNC110
                    await trio.sleep(0.05)
                continue
            raise StallError(f"waiting for {what}, with {self._count_taken():,} messages taken")

    async def _until_acknowledged(self):
        """Only the broker knows whether a killed worker's last transaction has committed."""
        backlog = math.inf

        async def watch():
            nonlocal backlog
            while backlog:
                await trio.sleep(0.5)
                with suppress(dagwatch.BrokerError):
                    backlog = (await self._admin.backlog(self._source))[SUBSCRIPTION]

        self._nursery.start_soon(watch)
        await self._until(
            "the last acks", lambda: not backlog, lambda: (backlog, self._count_taken())
        )

    # Faults.

    async def _on_moment(self, worker, moment, line):
        if self._armed is None or self._armed.moment is not moment:
            return
        if self._frames_to_spare:
            self._frames_to_spare -= 1
            return
        fault, self._armed = self._armed, None
        # The fault has a task of its own, since it may end the line that waits for it.
        await (await self._nursery.start(self._strike, fault, worker, line)).wait()

    async def _strike(self, fault, worker, line, task_status):
        task_status.started(frame_may_pass := trio.Event())
        taken = self._count_taken()
        match fault.kind:
            case Kind.INPUT_CHANGE:
                await change_layout(self._admin, self._source, self._rng)
            case Kind.OUTPUT_CHANGE:
                await change_layout(self._admin, self._sink, self._rng)
            case Kind.CUT:
                self._rng.choice([line, worker.relay]).cut()
            case Kind.KILL:
                await worker.kill()
                worker.relay.cut()
            case Kind.UNLOAD:
                # The feeder is at least once too, and would put repeats in the input.
                async with self._feeding:
                    await self._put(f"namespaces/{self._namespace}/unload")
            case Kind.BROKER_KILL:
                broker = 1 + sum(earlier.kind is fault.kind for earlier in self.struck) % 2
                async with self._feeding:
                    await trio.to_thread.run_sync(self._cluster.kill_broker, broker)
                frame_may_pass.set()
                await trio.to_thread.run_sync(self._cluster.start_broker, broker)
        frame_may_pass.set()
        self.struck.append(fault)
        kind = fault.kind.name.lower().replace("_", " ")
        self._note(f"{taken:7,} taken: {kind} at {fault.moment.value} of {worker.name}")

    # Judging.

    async def _require_layout_changes(self):
        struck = Counter(fault.kind for fault in self.struck)
        for topic, kind in ((self._source, Kind.INPUT_CHANGE), (self._sink, Kind.OUTPUT_CHANGE)):
            assert (await self._admin.layout(topic)).epoch == struck[kind]

    def _reading(self, subscription, mode):
        options = "--mode", mode, "--subscription", subscription, "--idle", 10**6
        return "consume", self._cluster.url, self._sink, *options

    async def _read_output(self, client):
        """A stream gives a key's END after all else of that key, so no repeat can come later."""
        async with client.open_producer(self._sink) as producer:
            await producer.enqueue_many([END] * KEYS, keys=list(map(key_of, range(KEYS))))
            await producer.flush()
        async with open_java(*self._reading("afterwards", "stream")) as reader:
            ended, lines = set(), reader.lines
            read = 0

            def has_read_all():
                nonlocal read
                new = lines[read:]
                read += len(new)
                ended.update(line["key"] for line in new if line["value"].encode() == END)
                return len(ended) == KEYS

            await self._until("the Java reader", has_read_all, lambda: len(lines))
        return lines
