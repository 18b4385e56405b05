"""One real cluster, reached only through a proxy or only through its external listeners.

The proxy is tests/support/proxy.py. The first tests show that it serves the official Java client.
"""

import json
import secrets
import subprocess
import sys

import pytest
import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from dagwatch._protocol import schema
from dagwatch._protocol.codes import LookupResult, ServerError
from tests.evidence.exactly_once.plan import Kind, Plan
from tests.evidence.exactly_once.run import Run
from tests.support.firewall import behind_the_firewall, closed_ports
from tests.support.gateways import assert_behaves_as_a_proxy, open_bare, request_once
from tests.support.groups import Group
from tests.support.hidden_cluster import HiddenCluster
from tests.support.java import open_java, run_java
from tests.support.processes import ROOT, environment
from tests.support.rounds import all_clients_at_work, numbers_by_key
from tests.support.waiting import PATIENCE, epoch, first, take, until

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("hidden")]

QUICK = dagwatch.Backoff(maximum=1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with HiddenCluster(tmp_path_factory.mktemp("hidden")) as cluster:
        yield cluster


@pytest.fixture
def walled_in(cluster):
    """No port of a broker is open, and nothing may even try one."""
    with closed_ports(cluster.all_ports) as tried:
        yield
    assert tried == []


@pytest.fixture
def proxy(cluster, walled_in):
    with cluster.proxy() as proxy:
        yield proxy
    assert proxy.unserved == []


@pytest.fixture
def outside(cluster):
    """Only the external listeners are open."""
    with closed_ports(cluster.internal_ports):
        yield


@pytest.fixture
def topic():
    return f"topic://public/default/t{secrets.token_hex(6)}"


async def operate(cluster, method, path, document=None, *, broker=None):
    """A request to the admin service from inside the cluster's network."""
    url = f"http://127.0.0.1:{cluster.ports[broker] + 1}" if broker else cluster.admin_url
    body = b"" if document is None else json.dumps(document).encode()
    with behind_the_firewall():
        return await HttpClient(parse_admin_url(url), 30, 30).request(
            method, f"/admin/v2/{path}", body
        )


async def controller_of(cluster, topic, *, elect=None):
    """The number of that broker. The first that is asked for statistics becomes it."""
    response = await operate(cluster, "GET", f"{path_of(topic)}/stats", broker=elect)
    port = int(json.loads(response.body)["controllerBroker"].rpartition(":")[2])
    return next(n for n in cluster.ports if cluster.ports[n] + 1 == port)


async def create(cluster, topic, segments=1, *, controller=1):
    path = f"{path_of(topic)}?numInitialSegments={segments}"
    assert (await operate(cluster, "PUT", path, broker=controller)).status == 204
    assert await controller_of(cluster, topic, elect=controller) == controller


def path_of(topic):
    return topic.replace("topic://", "scalable/")


def command_line(closed, *arguments, stdin=""):
    """The output of `dagwatch`, which cannot reach the `closed` ports."""
    firewall = [sys.executable, "-m", "tests.support.firewall", ",".join(map(str, closed))]
    done = subprocess.run(
        [*firewall, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=environment(),
    )
    return done.returncode, done.stdout, done.stderr


def java_consumer(url, topic, mode, count):
    options = ["--mode", mode, "--subscription", f"java-{mode}", "--count", count]
    return open_java("consume", url, topic, *options, "--idle", PATIENCE)


async def test_java_reads_each_copy_once_after_changes_cuts_aborts_and_kills(cluster, tmp_path):
    """The short form of `python -m tests.evidence.exactly_once`."""
    faults = {Kind.INPUT_CHANGE: 2, Kind.OUTPUT_CHANGE: 2, Kind.CUT: 3, Kind.KILL: 1}
    runs = []
    # Side by side, since each mostly waits: for a killed worker's transaction, or for a hand-over.
    async with trio.open_nursery() as nursery:
        for workers, mode in [(2, "queue"), (1, "stream")]:
            plan = Plan("dagwatch", mode, workers, 3000, faults, lifetime=5, abort_one_in=6)
            runs.append(run := Run(cluster, plan, tmp_path))
            nursery.start_soon(run.run)
    assert {run.plan.name: run.problems() for run in runs} == {run.plan.name: [] for run in runs}


async def test_the_firewall_keeps_a_client_and_a_command_from_the_brokers(cluster):
    with closed_ports(cluster.all_ports) as tried:
        with pytest.raises(dagwatch.ConnectError, match="refused"):
            async with dagwatch.open_client(cluster.url):
                pass
    assert set(tried) == set(cluster.ports.values())
    status, _, said = command_line(cluster.all_ports, "watch", "t", "--once", "--url", cluster.url)
    assert (status, "refused" in said) == (1, True)


async def test_the_stand_in_answers_as_the_simulators_proxy_does(cluster, walled_in, topic):
    await create(cluster, topic)
    with cluster.proxy() as proxy:
        await assert_behaves_as_a_proxy(proxy.url, topic.rpartition("/")[2])
        for _ in cluster.ports:  # of which one redirects
            path = f"/admin/v2/{path_of(topic)}/stats"
            assert (await request_once(proxy.admin_url, path)).status == 200


async def test_java_produces_and_consumes_in_each_mode_through_the_stand_in(cluster, topic):
    async def read_all(mode):
        async with java_consumer(proxy.url, topic, mode, 64) as job:
            await job.finish()
        assert sorted(map(int, job.values)) == list(range(64)), mode

    # Java joins a group at whichever broker the proxy picks, and only the controller accepts.
    await create(cluster, topic, 8)
    with cluster.proxy(any_broker=1) as proxy:
        await run_java("produce", proxy.url, topic, "--count", 64, "--size", 0)
        async with trio.open_nursery() as nursery:
            for mode in ("queue", "stream", "checkpoint"):
                nursery.start_soon(read_all, mode)
    assert set(proxy.bridges) == {"", *(f"127.0.0.1:{port}" for port in cluster.ports.values())}
    assert proxy.unserved == []


async def test_messages_cross_between_java_and_us_through_the_proxy(cluster, proxy, topic):
    await create(cluster, topic, 4)
    keys = [f"k{n % 16}" for n in range(64)]
    expected = numbers_by_key(zip(keys * 2, range(128), strict=True))
    await run_java("produce", proxy.url, topic, "--count", 64, "--size", 0)
    async with dagwatch.open_client(proxy.url) as client:
        async with client.open_producer(topic) as producer:
            await producer.enqueue_many([b"%d" % n for n in range(64, 128)], keys=keys)
        async with client.open_stream_consumer(topic, "ours") as consumer:
            assert numbers_by_key((m.key, m.value) for m in await take(consumer, 128)) == expected
    async with java_consumer(proxy.url, topic, "checkpoint", 128) as job:
        await job.finish()
    assert numbers_by_key((line["key"], line["value"]) for line in job.lines) == expected


def test_the_demo_loses_nothing_through_the_proxy(cluster, proxy):
    urls = ["--url", proxy.url, "--admin-url", proxy.admin_url]
    status, output, said = command_line(cluster.all_ports, "demo", "--json", *urls)
    assert (status, said) == (0, ""), output
    count = json.loads(output.splitlines()[-1])
    assert count["sent"] >= 1600
    assert (count["lost"], count["out_of_order"], count["reconnects"]) == (0, 0, 2)


def test_every_command_works_through_the_proxy_with_tls_and_a_token(
    cluster, walled_in, topic, tmp_path
):
    def output(*arguments, stdin=""):
        config = ["--config", tmp_path / "client.conf"]
        status, out, said = command_line(cluster.all_ports, *arguments, *config, stdin=stdin)
        assert status == 0, said
        return out

    with cluster.proxy(tls=True) as proxy:
        (tmp_path / "client.conf").write_text(
            f"brokerServiceUrl={proxy.url}\n"
            f"webServiceUrl={proxy.admin_url}\n"
            "authPlugin=org.apache.pulsar.client.impl.auth.AuthenticationToken\n"
            f"authParams=token:{cluster.token('admin')}\n"
            f"tlsTrustCertsFilePath={cluster.ca_file}\n"
        )
        output("topics", "create", topic)
        output("subscriptions", "create", topic, "work")
        output("produce", topic, stdin="paid\n")
        assert output("topics", "split", topic, 0) == "epoch 1: 1[0000-7fff] 2[8000-ffff]\n"
        assert output("watch", topic, "--once") == "epoch 1: 1[0000-7fff] 2[8000-ffff]\n"
        assert "work" in output("lag", topic)
        joining = ["--mode", "stream", "--subscription", "work", "--count", 1]
        assert output("consume", topic, *joining) == "paid\n"
        output("topics", "delete", topic)
        assert topic not in output("topics", "list")


async def test_everything_outlasts_a_restart_of_the_proxy(cluster, proxy, topic, events):
    await create(cluster, topic, 2, controller=2)
    options = {"admin_url": proxy.admin_url, "on_event": events, "backoff": QUICK}
    async with (
        dagwatch.open_admin(proxy.admin_url) as admin,
        dagwatch.open_client(proxy.url, **options) as client,
        client.open_watch(topic) as watch,
        client.open_namespace_watch("public/default") as topics,
        all_clients_at_work(client, topic),
    ):
        session_id = watch.session_id
        await admin.split(topic, 0)
        await epoch(watch, 1)
        with proxy.stopped():
            await until(lambda: not watch.statistics().connected)
            assert (await operate(cluster, "POST", f"{path_of(topic)}/split/1")).status == 204
            await events.wait_for(dagwatch.Reconnecting, 3)
        await epoch(watch, 2)
        await admin.create(f"{topic}-later")
        await first(topics, lambda names: f"{topic}-later" in names)
        assert (watch.session_id, watch.statistics().reconnects) == (session_id, 1)


@pytest.mark.parametrize("tls_to_brokers", [False, True])
async def test_tls_and_tokens_pass_through_the_proxy(cluster, walled_in, topic, tls_to_brokers):
    def as_role(role, **how):
        return {"token": cluster.token(role, **how), "ssl_context": cluster.authority.client()}

    await create(cluster, topic, 2, controller=2)
    permissions = "namespaces/public/default/permissions/app"
    assert (await operate(cluster, "POST", permissions, ["produce", "consume"])).status == 204
    with cluster.proxy(tls=True, tls_to_brokers=tls_to_brokers) as proxy:
        async with (
            dagwatch.open_admin(proxy.admin_url, **as_role("admin")) as admin,
            dagwatch.open_client(proxy.url, admin_url=proxy.admin_url, **as_role("app")) as client,
            all_clients_at_work(client, topic),
        ):
            await admin.split(topic, 0)

        with pytest.raises(dagwatch.AuthError, match="expired at"):
            async with dagwatch.open_client(proxy.url, **as_role("app", lifetime=-60)):
                pass
        async with (
            dagwatch.open_admin(proxy.admin_url, **as_role("nobody")) as admin,
            dagwatch.open_client(proxy.url, **as_role("nobody")) as client,
        ):
            with pytest.raises(dagwatch.AuthError, match="grant your role"):
                await admin.split(topic, 1)
            with pytest.raises(dagwatch.AuthError, match="grant your role"):
                async with client.open_producer(topic):
                    pass
    assert proxy.unserved == []


async def test_listeners_name_the_addresses_that_the_simulators_do(cluster, outside, topic):
    await create(cluster, topic, controller=2)
    inside = {f"pulsar://127.0.0.1:{port}" for port in cluster.ports.values()}
    external = {f"pulsar://127.0.0.1:{port}" for port in cluster.external.values()}
    async with open_bare(cluster.balancer_url) as bare:
        dag = (await bare.ask(schema.ScalableTopicLookup(session_id=1, topic=topic))).dag
    assert {dag.controller_broker_url, dag.segment_brokers[0].broker_url} <= inside

    segment = f"{topic.replace('topic', 'segment', 1)}/0000-ffff-0"
    async with open_bare(cluster.balancer_url) as bare:
        default, named, unknown = [
            await bare.ask(schema.Lookup(topic=segment, request_id=1, advertised_listener_name=n))
            for n in (None, "external", "other")
        ]
    assert default.brokerServiceUrl in inside
    assert named.brokerServiceUrl in external
    assert (unknown.response, unknown.error) == (LookupResult.FAILED, ServerError.ServiceNotReady)
    assert unknown.message.endswith("does not have 'other' listener configured.")

    admin_url = f"http://127.0.0.1:{cluster.external[1] + 1}"
    response = await request_once(admin_url, f"/admin/v2/{path_of(topic)}/stats")
    assert response.location.startswith(f"http://127.0.0.1:{cluster.ports[2] + 1}/")


@pytest.mark.parametrize("controller", [1, 2])
@pytest.mark.parametrize("way_in", ["external port", "balancer"])
async def test_everything_works_through_the_external_listeners(
    cluster, outside, topic, controller, way_in
):
    await create(cluster, topic, 4, controller=controller)
    if way_in == "balancer":
        url, listener = cluster.balancer_url, "external"
    else:  # the port tells a broker which listener is meant
        url, listener = f"pulsar://127.0.0.1:{cluster.external[1]}", None
    async with (
        dagwatch.open_admin(cluster.external_admin_url) as admin,
        dagwatch.open_client(url, listener=listener) as client,
        all_clients_at_work(client, topic),
    ):
        await admin.split(topic, 0)


async def test_an_unknown_listener_is_named_at_once(cluster, outside, topic):
    await create(cluster, topic)
    with pytest.raises(dagwatch.DagwatchError, match="'other'") as caught:
        async with (
            dagwatch.open_client(cluster.external_url, listener="other") as client,
            client.open_producer(topic),
        ):
            pass
    assert not caught.value.retryable


# The last, since it leaves a broker dead.
async def test_a_group_keeps_key_order_through_splits_and_a_killed_broker(cluster, proxy, topic):
    async def split(segment_id):
        """Until a dead broker's session has expired, the other one redirects changes to it."""
        with trio.fail_after(PATIENCE):
            while segment_id in [each.id for each in (await admin.layout(topic)).active]:
                try:
                    await admin.split(topic, segment_id)
                except dagwatch.DagwatchError:
                    await trio.sleep(0.2)
        await group.flows()

    await create(cluster, topic, 2, controller=2)
    async with (
        dagwatch.open_admin(proxy.admin_url) as admin,
        dagwatch.open_client(proxy.url, backoff=QUICK) as client,
        client.open_producer(topic, send_timeout=None) as producer,
        trio.open_nursery() as nursery,
    ):
        group = Group(nursery, proxy.url, proxy.admin_url, topic, producer)
        for name in "abc":
            await group.join(name)
        await split(0)
        await split(1)
        await trio.to_thread.run_sync(cluster.kill_broker, 2)
        await group.flows()
        await split(2)
        assert await controller_of(cluster, topic) == 1
        await group.finish()

    audit = group.audit()
    print(f"{sum(group.sent.values())} sent, {audit}")
    assert {handling.member for handling in group.handlings} == set("abc")
    assert (audit["lost"], audit["out_of_order"]) == (0, 0)
