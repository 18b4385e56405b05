"""The memory bound, where messages are decoded ahead for another thread."""

from tests.support.faces import eventually
from tests.support.retained import KIB, number_of, numbered, retained_bytes

BUDGET, LARGE = 256 * KIB, 32 * KIB


def retained_by(consumer):
    return retained_bytes(getattr(consumer, "_target", consumer))


def test_large_entries_after_a_small_one_stay_within_the_bound(sim, client):
    with client.open_stream_consumer("orders", "work", max_buffer_bytes=BUDGET) as consumer:
        sim.append("orders", 0, [numbered(0, 100)])
        consumer.ack(consumer.receive(timeout=30))
        empty = retained_by(consumer)
        for number in range(1, 61):
            sim.append("orders", 0, [numbered(number, LARGE)])
        for number in range(1, 61):
            if number % 10 == 1:
                assert retained_by(consumer) - empty <= 2 * BUDGET + 2 * LARGE
            consumer.ack(message := consumer.receive(timeout=30))
            assert (number_of(message), message.redelivery_count) == (number, 0)


def test_properties_count_in_what_one_crossing_decodes(client):
    with client.open_producer("orders", compression="zstd") as producer:
        for _ in range(60):
            producer.send(b"", properties={"p": "x" * 20_000})
    with client.open_checkpoint_consumer("orders", max_buffer_bytes=BUDGET) as consumer:
        empty = retained_by(consumer)
        eventually(lambda: sum(consumer.statistics().read_sizes.values()) == 60)
        consumer.receive(timeout=30)
        assert retained_by(consumer) - empty <= 2 * BUDGET + 20_000


def test_nacked_messages_cost_only_their_ids(sim, client):
    with client.open_queue_consumer("orders", "work", max_buffer_bytes=BUDGET) as consumer:
        empty = retained_by(consumer)
        for _ in range(40):
            sim.append("orders", 0, [bytes(LARGE)])
            consumer.nack(consumer.receive(timeout=30), delay=60)
        eventually(lambda: retained_by(consumer) - empty < 4 * LARGE)


def test_max_prefetch_includes_the_decoded_messages(sim, client):
    for _ in range(200):
        sim.append("orders", 0, [b"job"])
    with client.open_queue_consumer("orders", "work", max_prefetch=5) as consumer:
        for taken in range(1, 41):
            consumer.ack(consumer.receive(timeout=30))
            consumer.commit()
            assert sum(consumer.statistics().read_sizes.values()) - taken <= 5 + 1
