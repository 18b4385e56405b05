"""A Java member shares a checkpoint group's dealing. It has no fence and no store."""

import secrets

import pytest

import dagwatch
from tests.support.checkpoint_groups import Store, has_handled, working
from tests.support.java import open_java
from tests.support.traffic import KEYS, assert_keys_in_order, segment_of

pytestmark = pytest.mark.pulsar


async def test_java_is_dealt_its_share_and_what_it_read_is_read_again(standalone, events):
    store, ours, topic = Store(), [], f"java-group-{secrets.token_hex(6)}"
    async with (
        dagwatch.open_admin(standalone.admin_url) as admin,
        dagwatch.open_client(standalone.url, on_event=events) as client,
    ):
        full_name = (await admin.create(topic, 2)).topic
        as_member = "--mode", "checkpoint", "--group", "--subscription", "mirror", "--name", "b"
        async with (
            client.open_producer(topic) as producer,
            working(client, store, "a", ours, topic),
        ):
            await events.wait_for(dagwatch.Assigned, 2)
            async with open_java("consume", standalone.url, full_name, *as_member) as java:
                assert (await events.wait_for(dagwatch.Revoked)).segment_id == 1
                await producer.enqueue_many([b"0"] * len(KEYS), keys=KEYS)
                await java.wait_until(lambda: len(java.lines) + len(ours) >= len(KEYS))
                assert {segment_of(message.id) for message in ours} == {0}
                assert {line["key"] for line in java.lines} == set(KEYS) - {m.key for m in ours}
            await producer.enqueue_many([b"1"] * len(KEYS), keys=KEYS)
            await has_handled(ours, 2 * len(KEYS))
    assert len(ours) == 2 * len(KEYS)
    assert_keys_in_order(ours)
