"""Who holds a sealed segment back, and how its loss shows, in single frames.

Pulsar prunes once a minute, so it takes part only with DAGWATCH_SLOW_TESTS=1.
"""

import pytest
import trio

from dagwatch._protocol.codes import ServerError
from tests.contract.conftest import SLOW_TESTS
from tests.support.raw_consuming import first_segment
from tests.support.waiting import PATIENCE

REAL = [pytest.param("real", marks=pytest.mark.pulsar)] if SLOW_TESTS else []


@pytest.fixture(params=["sim-ws", "sim-pulsar", *REAL])
def backend_choice(request):
    return request.getfixturevalue("standalone") if request.param == "real" else request.param


async def test_an_unread_segment_is_pruned_under_a_consumer_unless_registered_or_joined(
    backend, admin, line, namespace
):
    if not backend.sim:
        nothing = b'{"retentionTimeInMinutes": 0, "retentionSizeInMB": 0}'
        await backend.rest("POST", f"namespaces/{namespace}/retention", nothing)
    # Each topic has its own minute, so the one that shows a check to be over is begun last.
    names = ["registered", "joined", "attached"]
    topics = {name: (await admin.create(f"{namespace}/{name}")).topic for name in names}
    await admin.create_subscription(topics["registered"], "work")
    await line.join("joined", "a", namespace=namespace)
    consumers = {name: await line.subscribe(first_segment(name, namespace)) for name in names}
    for name in names:
        await line.publish(first_segment(name, namespace), 1)
        await admin.split(topics[name], 0)
    watch = await line.watch(topics["attached"])

    if backend.sim:
        for topic in topics.values():
            backend.sim.prune_drained(topic)
    dag = (await watch.wait_for_epoch(2))[-1].dag
    assert {s.segment_id: s.parent_ids for s in dag.segments} == {1: [], 2: []}
    await consumers["attached"].wait_closed()
    with trio.fail_after(PATIENCE):
        # The segment goes just after its consumers.
        while await line.refusal(first_segment("attached", namespace)) != ServerError.TopicNotFound:  # noqa: ASYNC110
            await trio.sleep(0.02)
    for name in ("registered", "joined"):
        assert 0 in (await admin.layout(topics[name])).segments
