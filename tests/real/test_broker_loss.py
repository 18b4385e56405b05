"""Real brokers, killed as in a crash."""

import json

import pytest
import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.pulsar import Cluster, Standalone
from tests.support.rounds import all_clients_at_work
from tests.support.traffic import traffic_between
from tests.support.waiting import epoch, first

pytestmark = [pytest.mark.pulsar, pytest.mark.slow]


@pytest.fixture
def own_standalone(tmp_path):
    # Without this a crash may lose confirmed messages, through no fault of the client.
    with Standalone(tmp_path, "journalSyncData=true") as broker:
        yield broker


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


async def test_watches_and_traffic_survive_a_kill_and_restart(own_standalone, events):
    broker = own_standalone
    async with (
        dagwatch.open_admin(broker.admin_url) as admin,
        dagwatch.open_client(broker.url, admin_url=broker.admin_url, on_event=events) as client,
        client.open_watch("orders", create=True) as watch,
        client.open_namespace_watch("public/default") as topics,
        client.open_producer("orders", send_timeout=None) as producer,
        client.open_queue_consumer("orders", "work") as consumer,
        traffic_between(producer, consumer) as traffic,
    ):
        await admin.split("orders", 0)
        before, session_id = await epoch(watch, 1), watch.session_id
        await traffic.flows()

        await admin.create("rounds", 2)
        async with all_clients_at_work(client, "rounds"):
            await trio.to_thread.run_sync(broker.kill)
            await events.wait_for(dagwatch.Reconnecting, 12)
            assert (watch.layout, watch.statistics().connected) == (before, False)
            await trio.to_thread.run_sync(broker.start)

        await traffic.flows()
        await admin.merge("orders", 1, 2)
        assert not (await epoch(watch, 2)).changes_since(before).replaced
        await admin.create("newcomer")
        await first(topics, lambda names: len(names) == 3)
        assert (watch.session_id, watch.statistics().reconnects) == (session_id, 1)


async def wait_until_served_without(cluster, broker):
    """Until the dead broker's session has expired, the other one redirects changes to it."""
    http = HttpClient(parse_admin_url(cluster.admin_url), 10, 10)
    with trio.fail_after(90):
        while True:
            try:
                response = await http.request(
                    "GET", "/admin/v2/scalable/public/default/orders/stats"
                )
                if (
                    response.status == 200
                    and f":{cluster.ports[broker] + 1}"
                    not in json.loads(response.body)["controllerBroker"]
                ):
                    return
            except (dagwatch.ConnectError, dagwatch.RequestTimeoutError):
                pass
            await trio.sleep(0.2)


async def test_a_watch_and_traffic_survive_the_loss_of_either_broker_of_a_cluster(cluster, events):
    async with (
        dagwatch.open_admin(cluster.admin_url) as admin,
        dagwatch.open_client(cluster.url, admin_url=cluster.admin_url, on_event=events) as client,
    ):
        await admin.create("orders", 4)
        async with (
            client.open_watch("orders") as watch,
            client.open_producer("orders", send_timeout=None) as producer,
            client.open_queue_consumer("orders", "work") as consumer,
            traffic_between(producer, consumer) as traffic,
        ):
            # The watch starts on broker 1 and moves to 2, so it loses its own broker both times.
            for broker in (1, 2):
                await trio.to_thread.run_sync(cluster.kill_broker, broker)
                await traffic.flows()
                await wait_until_served_without(cluster, broker)
                await admin.split("orders", broker)
                await epoch(watch, broker)
                assert watch.statistics().reconnects == broker
                if broker == 1:
                    await trio.to_thread.run_sync(cluster.start_broker, broker)
