"""Runs a trial once: prepares its topic, starts a worker, and checks what the worker did."""

import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

import broker_sim
from benchmarks.topics import Topics, open_topics
from benchmarks.trial import SUBSCRIBED, Figures, Job, Server, Trial, TrialError

_ROOT = Path(__file__).parent.parent
# A run that is slower than this, its filling and checking included, counts as stuck.
_SET_UP_SECONDS, _LEAST_RATE = 180, 10_000

# A broker's service URL and admin URL.
Urls = tuple[str, str]


@asynccontextmanager
async def _started(
    module: str, *arguments: str, checkout: str | None = None
) -> AsyncIterator[trio.Process]:
    command = [sys.executable, "-m", module, *arguments]
    # Python looks in the working folder first, so a dagwatch there hides this one.
    variables = os.environ | {"PYTHONPATH": str(_ROOT)}
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=checkout or _ROOT, env=variables
    )
    assert process.stdin is not None
    assert process.stdout is not None
    async with process.stdin, process.stdout:
        try:
            yield process
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


async def _work(job: Job, once_subscribed: Callable[[], Awaitable[None]] | None = None) -> Figures:
    output = b""
    async with _started("benchmarks.worker", job.to_json(), checkout=job.trial.checkout) as worker:
        assert worker.stdout is not None
        async for data in worker.stdout:
            output += data
            if once_subscribed and SUBSCRIBED.encode() in output:
                await once_subscribed()
                once_subscribed = None
        if status := await worker.wait():
            raise TrialError(f"{job.trial.workload} ended with status {status}: {output!r}")
    # pulsar-client logs its errors to the same stream.
    figures: Figures = json.loads([line for line in output.splitlines() if line[:1] == b"{"][-1])
    return figures


async def _fill_by_peer(job: Job, topic: str) -> None:
    trial = replace(job.trial, client="pulsar", workload="pulsar_client.fill")
    await _work(Job(trial, job.url, topic=topic))


async def _with_backlogs(job: Job, topics: Topics) -> Job:
    """The job with a topic of its messages, and a smaller one to warm up with."""
    trial, fill = job.trial, partial(_fill_by_peer, job)
    return replace(
        job,
        topic=await topics.backlog(trial, fill),
        warm_up_topic=await topics.backlog(replace(trial, count=trial.warm_up_count), fill),
    )


class Runner:
    """The simulator serves from this process, which does nothing else while a worker runs."""

    def __init__(
        self, stack: AsyncExitStack, simulator: broker_sim.Simulator, brokers: Mapping[Server, Urls]
    ) -> None:
        self._stack, self._simulator, self._brokers = stack, simulator, brokers
        self._topics: dict[Urls, Topics] = {}
        self._urls: dict[Server, str] = {"simulator ws": simulator.url}

    async def connect(self) -> None:
        for urls in {self._urls_of("simulator"), *self._brokers.values()}:
            self._topics[urls] = await self._stack.enter_async_context(open_topics(*urls))

    def _urls_of(self, server: Server) -> Urls:
        return self._brokers.get(server, (self._simulator.pulsar_url, self._simulator.admin_url))

    async def run(self, trial: Trial, profile_entries: int = 0) -> Figures:
        limit = _SET_UP_SECONDS + trial.count // _LEAST_RATE
        with trio.move_on_after(limit):
            topics = self._topics[self._urls_of(trial.server)]
            job = Job(
                trial,
                await self._url_for(trial),
                topics.admin_url,
                topic=topics.new_name(),
                subscription=topics.new_name(),
                profile_entries=profile_entries,
            )
            return await self._prepare_and_run(job, topics)
        raise TrialError(f"{trial.workload} did not end within {limit} s")

    async def _prepare_and_run(self, job: Job, topics: Topics) -> Figures:
        trial = job.trial
        if trial.client == "kafka" or trial.role == "import":
            return await _work(job)  # only Kafka's own client can fill and check its topics
        if trial.role == "produce":
            job = replace(job, topic=await topics.target(trial))
            figures = await _work(job)
            await topics.require_stored(job.topic, trial)
        elif trial.role == "consume":
            backlog = await topics.backlog(trial, partial(_fill_by_peer, job))
            topic = await topics.create(trial) if trial.rate else backlog
            job = replace(job, topic=topic, warm_up_topic=backlog)
            figures = await _work(job, partial(topics.feed, topic, trial) if trial.rate else None)
            await topics.require_acknowledged(topic, job.subscription)
        elif trial.role == "read":  # with no subscription, so the worker checks what it has got
            figures = await _work(await _with_backlogs(job, topics))
        elif trial.role == "copy":
            job = replace(await _with_backlogs(job, topics), sink=await topics.target(trial))
            figures = await _work(job)
            await topics.require_stored(job.sink, trial)
            await topics.require_acknowledged(job.topic, job.subscription)
        elif trial.role == "many topics":
            for name in (f"{job.topic}-{number}" for number in range(trial.count)):
                if trial.needs_broker:
                    await topics.create(trial, name)
                else:  # thousands of requests would take longer than the trial
                    self._simulator.create(name)
            figures = await _work(job)
        else:
            segments = trial.count if trial.role == "many segments" else 1
            topic = await topics.create(replace(trial, segments=segments))
            figures = await _work(replace(job, topic=topic))
        return figures

    async def _url_for(self, trial: Trial) -> str:
        if trial.server == "kafka mock" and trial.server not in self._urls:
            mock = await self._stack.enter_async_context(_started("benchmarks.kafka_mock"))
            assert mock.stdout is not None
            self._urls[trial.server] = (await mock.stdout.receive_some()).decode().strip()
        return self._urls.get(trial.server) or self._urls_of(trial.server)[0]


@asynccontextmanager
async def open_runner(brokers: Mapping[Server, Urls]) -> AsyncIterator[Runner]:
    """The simulator stands in for a broker that is not given."""
    async with broker_sim.open_simulator(strict=False) as simulator, AsyncExitStack() as stack:
        runner = Runner(stack, simulator, brokers)
        await runner.connect()
        yield runner
