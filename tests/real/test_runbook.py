"""Each section of docs/runbook.md, with its own commands, on a real broker behind a proxy."""

import json
import re
from datetime import UTC, datetime

import pytest

import dagwatch
from dagwatch.schemas import String
from tests.support.cases import fresh_name
from tests.support.command_line import invoke
from tests.support.dead_letters import fail, stored
from tests.support.processes import ROOT
from tests.support.proxy import StandInProxy
from tests.support.waiting import take, values

# The strict broker is the other cluster.
pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("strict")]

_, *SECTIONS = (ROOT / "docs/runbook.md").read_text(encoding="utf-8").split("\n## ")
COMMANDS = {
    section.partition("\n")[0]: re.findall(r"^dagwatch (.*)", section, re.MULTILINE)
    for section in SECTIONS
}


class Runbook:
    """Runs a section's commands in their order, with the test's names for the page's."""

    def __init__(self, names):
        self.names, self.left = names, None

    def open(self, heading):
        self.left = list(COMMANDS[heading])

    async def next(self, beginning, status=0):
        command = self.left.pop(0)
        assert command.startswith(beginning)
        command = re.sub("|".join(self.names), lambda name: self.names[name[0]], command)
        return await invoke(command, status, DAGWATCH_CONFIG="client.conf")


def write_conf(path, cluster):
    path.write_text(f"brokerServiceUrl={cluster.url}\nwebServiceUrl={cluster.admin_url}\n")


def address(url):
    return url.partition("//")[2]


@pytest.fixture
def topic():
    return fresh_name("runbook")


@pytest.fixture
def runbook(standalone, topic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with StandInProxy([address(standalone.url)], [address(standalone.admin_url)]) as proxy:
        write_conf(tmp_path / "client.conf", proxy)
        ports = {"broker:6650": address(proxy.url), "broker:8080": address(standalone.admin_url)}
        yield (runbook := Runbook({"orders": topic, **ports}))
    assert runbook.left == []
    assert not proxy.unserved


@pytest.fixture
async def admin(standalone, topic):
    async with dagwatch.open_admin(standalone.admin_url) as admin:
        await admin.create(topic)
        yield admin


@pytest.fixture
async def client(standalone, admin):
    async with dagwatch.open_client(standalone.url, admin_url=standalone.admin_url) as client:
        yield client


async def send(client, topic, *texts, **options):
    """They go in one batch, with one key."""
    async with client.open_producer(topic, schema=String(), linger=10) as producer:
        return [await producer.enqueue(text, key="customer-7", **options) for text in texts]


def open_worker(client, topic):
    return client.open_stream_consumer(topic, "billing", name="worker-1", schema=String())


def test_every_section_has_a_test():
    assert len(COMMANDS) == sum(name.startswith("test_when_") for name in globals())


async def test_when_a_client_cannot_connect(runbook, admin):
    runbook.open("A client cannot connect")
    assert re.search("^BROKEN +handshake", (await runbook.next("doctor", 1)).stdout, re.MULTILINE)
    report = (await runbook.next("doctor", 1)).stdout
    assert "BROKEN" not in report
    assert re.search("^ok +lookup", report, re.MULTILINE)
    assert re.search("^RISK +deduplication.*\n.*pulsar-admin", report, re.MULTILINE)


async def test_when_a_subscription_is_stuck(runbook, client, topic):
    runbook.open("A subscription is stuck on a poison message")
    async with open_worker(client, topic) as worker:
        await send(client, topic, "before", "poison", "after")
        worker.ack((await take(worker, 3, ack=False))[0])
        await worker.commit()
        assert "waits for worker-1" in (await runbook.next("lag")).stdout
    _, first, second = (await runbook.next("subscriptions peek")).stdout.splitlines()
    assert ("poison" in first, "after" in second) == (True, True)
    runbook.names["0:32:7:1"] = first.split()[0]
    assert json.loads((await runbook.next("consume")).stdout)["value"] == "poison"
    assert "poison" in (await runbook.next("subscriptions skip")).stderr
    assert "is skipped" in (await runbook.next("subscriptions skip")).stdout
    async with open_worker(client, topic) as worker:
        assert values(await take(worker, 1)) == ["after"]
        await worker.commit()
        assert "backlog 0" in (await runbook.next("lag")).stdout


async def test_when_a_release_was_bad(runbook, client, admin, topic):
    runbook.open("A bad release needs the last hour again")
    async with open_worker(client, topic) as worker:
        await send(client, topic, "in the parent")
        await take(worker, 1)
        await worker.commit()
        await admin.split(topic, 0)
        await send(client, topic, "in a child")
        await take(worker, 1)
    assert "any size" in (await runbook.next("topics retention")).stdout
    await runbook.next("subscriptions seek")
    assert (await admin.backlog(topic))["billing"] == 0
    assert "1 more" in (await runbook.next("subscriptions seek")).stdout
    async with open_worker(client, topic) as worker:
        assert values(await take(worker, 1)) == ["in the parent"]
        assert values(await take(worker, 1)) == ["in a child"]


async def test_when_dead_letters_wait(runbook, client, topic):
    runbook.open("Dead letters need replaying")
    await send(client, topic, "first", "second", properties={"trace": "t"})
    await fail(client, topic, 2)
    assert (await runbook.next("dead-letters list")).stdout.count("ValueError") == 2
    await runbook.next("dead-letters replay")
    assert len(await stored(client, topic)) == 2
    assert "replayed 2 letters" in (await runbook.next("dead-letters replay")).output
    assert (await runbook.next("dead-letters list")).stdout == ""
    async with client.open_queue_consumer(topic, "work", schema=String()) as worker:
        again = [(m.value, dict(m.properties)) for m in await take(worker, 2)]
    assert again == [("first", {"trace": "t"}), ("second", {"trace": "t"})]


async def test_when_a_topic_is_copied(runbook, client, admin, topic, strict_standalone, tmp_path):
    def fields(messages):
        return [(m.value, m.key, dict(m.properties), m.event_time) for m in messages]

    runbook.open("A topic is copied to another cluster")
    write_conf(tmp_path / "other.conf", strict_standalone)
    await send(client, topic, "paid", "", event_time=datetime(2026, 1, 1, tzinfo=UTC))
    await admin.split(topic, 0)
    await send(client, topic, "sent", properties={"by": "post"})
    await runbook.next("topics create")
    await runbook.next("subscriptions create")
    assert "3 exported" in (await runbook.next("export")).output
    assert "3 imported" in (await runbook.next("import")).output
    assert "STRING" in (await runbook.next("topics show")).stdout
    async with (
        dagwatch.open_client(strict_standalone.url) as other,
        open_worker(other, topic) as worker,
    ):
        copy = await take(worker, 3)
    assert fields(copy) == fields(await stored(client, topic, schema=String()))
