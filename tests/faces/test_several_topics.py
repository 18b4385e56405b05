"""Lists of topics and namespaces, on the two faces that have a thread."""

import pytest

import dagwatch
from tests.support.faces import eventually, force_close
from tests.support.several_topics import full, origins
from tests.support.waiting import PATIENCE


def test_a_list_of_topics_is_received_and_committed(sim, client):
    sim.create("refunds")
    with client.open_queue_consumer(["orders", "refunds"], "work") as consumer:
        force_close(consumer)
        for name in ("orders", "refunds"):
            sim.append(name, 0, [b"1"])
        messages = [consumer.receive(timeout=PATIENCE) for _ in range(2)]
        assert origins(messages) == [("orders", b"1"), ("refunds", b"1")]
        for message in messages:
            consumer.ack(message)
        consumer.commit()
        assert [sim.backlog(name, "work") for name in ("orders", "refunds")] == [0, 0]


def test_wrong_topics_are_refused(client):
    with pytest.raises(ValueError, match="empty"):
        client.open_stream_consumer([], "work")
    with pytest.raises(TypeError, match="only queue and stream consumers"):
        client.open_checkpoint_consumer(dagwatch.Namespace("public/default"))


def test_process_follows_a_namespace(sim, face):
    def handle(message):
        handled.append(message)
        if message.topic == full("orders"):
            sim.delete("orders")
            sim.create("later")
            sim.append("later", 0, [b"2"])
        else:
            consumer.stop()

    def changes():
        kinds = dagwatch.TopicAdded | dagwatch.TopicRemoved
        return {(type(each), each.topic) for each in list(events) if isinstance(each, kinds)}

    events, handled = [], []
    sim.append("orders", 0, [b"1"])
    with (
        face.open_client(sim.pulsar_url, admin_url=sim.admin_url, on_event=events.append) as client,
        client.open_stream_consumer(dagwatch.Namespace("public/default"), "work") as consumer,
    ):
        consumer.process(handle)
        consumer.commit()
        assert origins(handled) == [("later", b"2"), ("orders", b"1")]
        assert (sim.backlog("later", "work"), consumer.statistics().handled) == (0, 2)
        eventually(lambda: len(changes()) == 3)
    assert (dagwatch.TopicRemoved, full("orders")) in changes()
