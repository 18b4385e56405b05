"""Our exclusive producers against those of the Java client and of pulsar-client."""

import secrets

import pytest
import trio

import dagwatch
from tests.contract.conftest import Backend
from tests.support.classic_peer import open_classic_peer
from tests.support.java import open_java
from tests.support.rivals import assert_fenced, assert_taken, read_all
from tests.support.traffic import send_to_all_keys
from tests.support.waiting import until

pytestmark = pytest.mark.pulsar


@pytest.fixture
async def client(standalone):
    async with dagwatch.open_client(standalone.url) as client:
        yield client


@pytest.fixture
async def admin(standalone):
    async with dagwatch.open_admin(standalone.admin_url) as admin:
        yield admin


@pytest.fixture
async def topic(admin):
    await admin.create(topic := f"exclusive-{secrets.token_hex(6)}")
    return topic


def java_producer(standalone, topic, access):
    options = ["--access", access, "--count", 10**6, "--rate", 50, "--size", 0, "--receipts"]
    return open_java("produce", standalone.url, topic, *options, "--send-timeout", 5)


async def test_java_is_kept_out_and_then_fences_us_with_the_next_epoch(
    standalone, admin, client, topic
):
    async with client.open_producer(topic, access="exclusive") as ours:
        await admin.split(topic, 0)
        await send_to_all_keys(ours, b"ours")
        with pytest.raises(AssertionError, match="existing exclusive producer"):
            async with java_producer(standalone, topic, "exclusive"):
                pass
        async with java_producer(standalone, topic, "exclusive_with_fencing") as java:
            await assert_fenced(ours)
            await java.wait_until(lambda: java.lines)
    assert b"late" not in await read_all(client, topic)


async def test_we_wait_for_java_through_a_split(standalone, admin, client, topic):
    async def wait_and_send():
        async with client.open_producer(topic, access="wait") as ours:
            await send_to_all_keys(ours, b"ours")

    async with (
        trio.open_nursery() as nursery,
        java_producer(standalone, topic, "exclusive") as java,
    ):
        await assert_taken(standalone.url, topic)
        nursery.start_soon(wait_and_send)
        await until(lambda: "waits for the exclusive" in (client.statistics().waiting_for or ""))
        await admin.split(topic, 0)
        before = len(java.lines)
        await java.wait_until(lambda: len(java.lines) > before + 20)
    assert (await read_all(client, topic)).count(b"ours") == 32


async def test_we_keep_the_children_from_a_java_producer_that_we_have_fenced(
    standalone, admin, client, topic
):
    with pytest.raises(AssertionError, match=r"'failed': [1-9]"):  # noqa: PT012
        async with (
            java_producer(standalone, topic, "exclusive") as java,
            client.open_producer(topic, access="fence") as ours,
        ):
            await admin.split(topic, 0)
            await send_to_all_keys(ours, b"ours")
            before = len(java.lines)
            await java.wait_until(lambda: len(java.lines) > before + 20)
            await send_to_all_keys(ours, b"ours")
            latest = java.lines[-1]
    assert latest["error"]


@pytest.mark.parametrize("partitions", [0, 2])
async def test_we_and_pulsar_client_keep_each_other_off_a_classic_topic(
    standalone, client, partitions
):
    pulsar = pytest.importorskip("pulsar")
    modes, topic = pulsar.ProducerAccessMode, f"exclusive-{secrets.token_hex(6)}"
    await Backend(standalone.url, standalone.admin_url, []).create_classic(topic, partitions)
    with open_classic_peer(standalone.url) as peer:
        async with peer.producer(topic, access_mode=modes.Exclusive):
            await assert_taken(standalone.url, topic)
        async with client.open_producer(topic, access="exclusive") as ours:
            await ours.send(b"ours")
            with pytest.raises(pulsar.PulsarException, match="Fenced"):
                async with peer.producer(topic, access_mode=modes.Exclusive):
                    pass
            async with peer.producer(topic, access_mode=modes.ExclusiveWithFencing) as send:
                await assert_fenced(ours)
                await send(b"theirs", ["a"])
    assert sorted(await read_all(client, topic)) == [b"ours", b"theirs"]
