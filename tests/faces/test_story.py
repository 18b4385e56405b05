"""Each face from end to end, on the simulator's two wires and on a real broker."""

import secrets
from itertools import islice

import pytest

from tests.support.faces import force_close

KEYS = [f"key-{number}" for number in range(20)]


@pytest.fixture(params=["sim-ws", "sim-pulsar", pytest.param("real", marks=pytest.mark.pulsar)])
def urls(request):
    broker = request.getfixturevalue("standalone" if request.param == "real" else "sim")
    return broker.pulsar_url if request.param == "sim-pulsar" else broker.url, broker.admin_url


def by_key(messages):
    return {key: [int(each.value) for each in messages if each.key == key] for key in KEYS}


@pytest.mark.parametrize("fail_fast", [True, False])
def test_all_three_consumers_get_everything_through_a_split_and_a_cut(face, urls, fail_fast):
    topic, expected = f"topic-{secrets.token_hex(6)}", {key: [0, 1, 2] for key in KEYS}
    with (
        face.open_admin(urls[1]) as admin,
        face.open_client(urls[0], admin_url=urls[1], fail_fast=fail_fast) as client,
        client.open_producer(topic, create=True) as producer,
        client.open_queue_consumer(topic, "queue", create=True) as queue,
        client.open_stream_consumer(topic, "stream", create=True) as stream,
    ):
        producer.enqueue_many([b"0"] * len(KEYS), keys=KEYS)
        producer.flush()
        assert len(admin.split(topic, 0).active) == 2
        for key in KEYS:
            producer.enqueue(b"1", key=key)
        producer.flush()
        force_close(producer)
        for key in KEYS:
            producer.send(b"2", key=key)

        streamed = []

        def handle(message):
            streamed.append(message)
            if len(streamed) == 60:
                stream.stop()

        stream.process(handle, concurrency=3)
        queued = list(islice(queue, 60))
        queue.ack_all(queued)
        queue.commit()
        with client.open_checkpoint_consumer(topic, stop_at_end=True) as reader:
            assert by_key(list(reader)) == expected
    assert by_key(streamed) == expected
    assert {key: sorted(numbers) for key, numbers in by_key(queued).items()} == expected
