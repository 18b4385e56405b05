"""Statistics that a healthy broker does not give on demand."""

import json

import pytest

import dagwatch
from dagwatch._admin.samples import take_sample
from dagwatch._admin.stalls import explain_stalls
from dagwatch._admin.stats import decode_classic_stats, decode_cursors
from dagwatch._model.names import TopicName
from tests.support.responses import http
from tests.support.tap import open_listener


def topic_document(owner="broker", **share):
    consumer = {
        "consumerName": "a",
        "connected": True,
        "segmentIds": [1],
        "unackedMessages": -3,
        "availablePermits": -1,
    }
    subscription = {
        "type": "STREAM",
        "uncoveredSegmentIds": [],
        "segments": {"1": {"msgBacklog": 5, "consumerCount": 1} | share},
        "consumers": [consumer],
    }
    segment = {"state": "ACTIVE", "parentIds": [0], "ownerBroker": owner}  # 0 has been pruned
    return {"layout": {"segments": {"1": segment}}, "subscriptions": {"s": subscription}}


def segment_document(**fields):
    consumer = {"consumerName": "a", "unackedMessages": 0, "availablePermits": 1} | fields
    return {"subscriptions": {"s": {"msgBacklog": 1, "consumers": [consumer]}}}


async def stalls(topic_answer, segment_answer=None):
    async def serve(stream):
        async with stream:
            answer = (
                segment_answer if b"/segments/" in await stream.receive_some() else topic_answer
            )
            status, body = (404 if answer is None else 200), json.dumps(answer).encode()
            await stream.send_all(http(status, body))

    async with (
        open_listener(serve, memory=True) as address,
        dagwatch.open_admin(f"http://{address}") as admin,
    ):
        try:
            stats = (
                await take_sample(admin, TopicName.parse("t"), classic=False, exact=True)
            ).stats
        except dagwatch.ProtocolError as error:
            return str(error)
    return explain_stalls(stats, stats.subscriptions["s"])


async def test_the_topics_figures_do_when_a_segment_gives_none():
    assert await stalls(topic_document()) == {1: "waits for a (no permits)"}


async def test_a_segments_own_figures_are_preferred():
    consumer = {
        "consumerName": "a-seg-1",
        "unackedMessages": 50000,
        "availablePermits": 9,
        "blockedConsumerOnUnackedMsgs": True,
    }
    cursor = {"type": "Key_Shared", "msgBacklog": 60000, "consumers": [consumer]}
    assert await stalls(topic_document(), {"subscriptions": {"s": cursor}}) == {
        1: "waits for a (50,000 unacknowledged, the broker's limit)"
    }


async def test_the_zeros_of_a_segment_without_a_broker_are_not_believed():
    document = topic_document(owner=None, msgBacklog=0, consumerCount=0, blocked=True)
    assert await stalls(document) == {1: "waits for a broker to serve it"}


@pytest.mark.parametrize(
    "answers",
    [
        [[]],
        [{"layout": {"segments": {"x": {}}}}],
        [topic_document(msgBacklog="many")],
        [topic_document(msgBacklog=float("inf"))],
        [topic_document(), {"subscriptions": {"s": None}}],
        [topic_document(), {"subscriptions": {}, "storageSize": "large"}],
        [topic_document(), {"subscriptions": {}, "storageSize": 10**400}],
        [topic_document(), segment_document(connectedSince="yesterday")],
        [topic_document(), segment_document(connectedSince="9999-12-31T23:59:59-12:00")],
    ],
)
async def test_a_document_of_another_shape_is_a_protocol_error(answers):
    assert "sent an unexpected answer" in await stalls(*answers)


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("/10.0.0.7:52958", "10.0.0.7"),
        ("web-3/10.0.0.7:52958", "10.0.0.7"),
        ("/[0:0:0:0:0:0:0:1]:52958", "0:0:0:0:0:0:0:1"),
        ("10.0.0.7:52958", "10.0.0.7"),
        (None, None),
    ],
)
def test_the_host_is_read_from_each_form_of_address(address, host):
    assert decode_cursors(0, segment_document(address=address))["s"].attached[0].host == host


def test_a_topic_that_is_listed_in_place_of_its_partitions_is_not_taken_for_one():
    listed = {"persistent://public/default/t-1": {"subscriptions": {}}}
    document = {"metadata": {"partitions": 2}, "partitions": listed}
    segments = decode_classic_stats(TopicName.parse("t-1"), document).segments
    assert [segment.served for segment in segments.values()] == [False, False]
