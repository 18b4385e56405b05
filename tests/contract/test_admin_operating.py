"""`Admin`'s seeks, retention and automatic scaling, and its calls on classic topics."""

import json
from datetime import UTC, datetime

import pytest
import trio

import dagwatch
from dagwatch._admin.requests import SCALABLE
from tests.support.raw_policies import partitions_of, post, status_of
from tests.support.waiting import take, values

MB = 2**20


# The admin service is the same on both of the simulator's wires.
@pytest.fixture(params=["sim-pulsar", pytest.param("real", marks=pytest.mark.pulsar)])
def backend_choice(request):
    return request.getfixturevalue("standalone") if request.param == "real" else request.param


@pytest.fixture
def name(namespace):
    return f"{namespace}/t"


async def a_moment():
    """A time that is after everything so far and before everything to come, to the millisecond."""
    await trio.sleep(0.002)
    moment = datetime.now(UTC)
    await trio.sleep(0.002)
    return moment


async def send(client, name, *values):
    async with client.open_producer(name) as producer:
        for value in values:
            await producer.send(value, key="k")


async def backlogs_after(admin, name, *times):
    backlogs = []
    for to in times:
        await admin.seek(name, "a b?", to)
        backlogs.append((await admin.backlog(name))["a b?"])
    return backlogs


@pytest.mark.parametrize("kind", ["scalable", "classic", "partitioned", "migrated"])
async def test_a_seek_moves_a_subscription_back_and_forward(backend, client, admin, name, kind):
    if kind == "scalable":
        await admin.create(name)
    elif kind == "classic":
        await backend.rest("PUT", f"persistent/{name}")
    else:  # the key leaves one partition empty
        await backend.rest("PUT", f"persistent/{name}/partitions", b"2")
    async with client.open_queue_consumer(name, "a b?"):
        pass
    await send(client, name, b"0")
    early = await a_moment()
    await send(client, name, b"1", b"2")
    if kind == "scalable":
        await admin.split(name, 0)
    elif kind == "migrated":
        await admin.migrate(name)
        await admin.create_subscription(name, "a b?")
    await send(client, name, b"0")
    late = await a_moment()
    await send(client, name, b"0")
    assert await backlogs_after(admin, name, "latest", early, late, "earliest") == [0, 4, 1, 5]
    with pytest.raises(
        dagwatch.AdminError, match=r"no subscription 'ab'; it has 'a b\?'"
    ) as caught:
        await admin.seek(name, "ab", "earliest")
    assert caught.value.status == 404


async def test_a_seek_works_around_the_sealed_segments_that_a_broker_cannot_search(
    backend, client, admin, namespace, name
):
    await admin.create(name)
    await admin.create_subscription(name, "a b?", mode="stream")
    await send(client, name, b"0")
    within = await a_moment()
    await send(client, name, b"1")
    layout = await admin.split(name, 0)
    await backend.unload(namespace)
    # The search fails in the parent, which is then read from its start.
    assert await backlogs_after(admin, name, "latest", within) == [0, 2]

    (empty,) = {1, 2} - {layout.segment_for("k").id}
    after_the_parent = await a_moment()
    await send(client, name, b"0")
    await admin.split(name, empty)
    await backend.unload(namespace)
    assert await backlogs_after(admin, name, after_the_parent, "latest", "earliest") == [1, 0, 3]
    async with client.open_stream_consumer(name, "a b?") as consumer:
        assert values(await take(consumer, 2)) == [b"0", b"1"]
    assert backend.violations == []


async def test_the_topics_own_seek_fails_on_an_empty_sealed_segment_after_a_reload(
    backend, admin, namespace, name
):
    await admin.create(name)
    await admin.create_subscription(name, "s")
    await admin.split(name, 0)
    await backend.unload(namespace)
    await admin.backlog(name)  # which loads the segments
    segment = f"segments/{name}/0000-ffff-0/subscription"
    for path, status in [
        (f"{segment}/s/skip-all", 204),
        (f"{segment}/other/skip-all", 404),
        (f"{segment}/other/seek?timestamp=0", 404),
        (f"segments/{name}/0000-ffff-9/subscription/s/skip-all", 503),
        (f"scalable/{name}/subscriptions/s/seek?timestamp=0", 500),
    ]:
        assert await status_of(backend, "POST", path) == status, path
    assert len(backend.violations) == bool(backend.sim)
    backend.violations.clear()
    await admin.delete(name)


async def test_a_stream_with_members_is_moved_only_by_force(client, admin, name):
    await admin.create(name)
    async with client.open_stream_consumer(name, "s", name="worker-1") as consumer:
        await send(client, name, b"0")
        await take(consumer, 1)
        await consumer.commit()
        with pytest.raises(dagwatch.AdminError, match=r"members: 'worker-1'.*force") as caught:
            await admin.seek(name, "s", "earliest")
        assert (caught.value.status, await admin.backlog(name)) == (409, {"s": 0})
        await admin.seek(name, "s", "earliest", force=True)
        assert values(await take(consumer, 1)) == [b"0"]


async def test_retention_is_rounded_up_and_unset_differs_from_none(admin, namespace):
    assert await admin.retention(namespace) is None
    for limits, stored in [
        ({"seconds": 0}, (0, 0)),
        ({"seconds": 0.001, "max_bytes": 1}, (60, MB)),
        ({"seconds": 61, "max_bytes": 2 * MB}, (120, 2 * MB)),
        ({"seconds": 3600}, (3600, None)),
        ({"seconds": None}, (None, None)),
    ]:
        await admin.set_retention(namespace, **limits)
        found = await admin.retention(namespace)
        assert (found.seconds, found.max_bytes) == stored
    await admin._remove_retention(namespace)
    assert await admin.retention(namespace) is None


async def test_a_broker_refuses_a_retention_that_is_half_zero_or_under_the_backlog_quota(
    backend, admin, namespace
):
    for minutes, size in [(0, 1), (1, 0), (0, -1), (-2, 1)]:
        body = json.dumps({"retentionTimeInMinutes": minutes, "retentionSizeInMB": size}).encode()
        assert await status_of(backend, "POST", f"namespaces/{namespace}/retention", body) == 400
    quota = {"limitSize": 2 * MB, "policy": "producer_exception"}
    await post(backend, f"namespaces/{namespace}/backlogQuota", quota)
    with pytest.raises(dagwatch.AdminError, match="must exceed configured backlog quota"):
        await admin.set_retention(namespace, seconds=60, max_bytes=2 * MB)
    await admin.set_retention(namespace, seconds=60, max_bytes=3 * MB)
    larger = json.dumps(quota | {"limitSize": 4 * MB}).encode()
    assert await status_of(backend, "POST", f"namespaces/{namespace}/backlogQuota", larger) == 412


async def test_switching_automatic_scaling_keeps_the_policys_other_fields(backend, admin, name):
    async def state():
        response = await admin._request("GET", f"{SCALABLE}/{name}/autoScalePolicy")
        return await admin.auto_scaling(name), json.loads(response.body or "null")

    await admin.create(name)
    await admin.set_auto_scaling(name, enabled=False)
    assert await state() == (False, {"enabled": False})
    await admin.set_auto_scaling(name, enabled=None)
    assert await state() == (False, None)  # as the tests' brokers are set
    await post(backend, f"scalable/{name}/autoScalePolicy", {"maxSegments": 7})
    await admin.set_auto_scaling(name, enabled=True)
    assert await state() == (True, {"enabled": True, "maxSegments": 7})
    await admin.set_auto_scaling(name, enabled=None)
    assert await state() == (False, {"maxSegments": 7})


async def test_each_classic_topic_is_listed_once(backend, admin, namespace):
    await partitions_of(backend, namespace, 2)
    await backend.rest("PUT", f"persistent/{namespace}/plain")
    await admin.create(f"{namespace}/scalable")
    listed = await admin._classic_topics(namespace)
    assert listed == [f"persistent://{namespace}/{name}" for name in ("plain", "t")]
