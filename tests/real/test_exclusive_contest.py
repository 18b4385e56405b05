"""Exclusive producers that take a topic from each other, while it is changed, unloaded and cut."""

import os
import secrets
import time
from collections import Counter
from random import Random

import pytest
import trio

import dagwatch
from tests.contract.conftest import Backend
from tests.support.changes import change_layout
from tests.support.contest import Contest
from tests.support.replay import SEED
from tests.support.rivals import read_all
from tests.support.tap import open_tap
from tests.support.waiting import until

pytestmark = pytest.mark.pulsar

FAULTS = int(os.environ.get("DAGWATCH_CONTEST_FAULTS", "5"))


async def test_nothing_is_stored_that_a_producer_sent_after_its_successor_had_opened(
    standalone, monkeypatch
):
    monkeypatch.setattr(time, "time_ns", time.time_ns)
    backend, rng = Backend(standalone.url, standalone.admin_url, []), Random(SEED)
    namespace = f"public/contest-{secrets.token_hex(6)}"
    topic = f"{namespace}/orders"
    faults = rng.choices(["change", "cut", "unload"], [5, 1, 1], k=FAULTS)
    await backend.rest("PUT", f"namespaces/{namespace}", b'{"bundles": {"numBundles": 1}}')
    async with open_tap(backend.url) as tap, dagwatch.open_admin(backend.admin_url) as admin:
        await admin.create(topic, segments=2)
        contest = Contest(tap.url, topic, rng, pace=0.05)
        async with trio.open_nursery() as nursery:
            contest.start(nursery)
            await until(lambda: contest.reigns > 1)
            for fault in faults:
                await trio.sleep(rng.expovariate(1))
                if fault == "change":
                    await change_layout(admin, topic, rng)
                elif fault == "cut":
                    tap.cut()
                else:
                    await backend.unload(namespace)
            contest.is_over = True
    async with dagwatch.open_client(backend.url) as client:
        contest.check(await read_all(client, topic))
    late = sum(send.is_late for send in contest.sends.values())
    print(f"{Counter(faults)}: {contest.reigns} reigns, {len(contest.sends)} sends, {late} late")
