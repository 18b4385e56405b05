"""The retry policy of `aio` and `blocking` on the real broker, across a split."""

from collections import defaultdict
from contextlib import nullcontext

import pytest

import dagwatch
from dagwatch import Backoff, Reject, RetryLater, blocking
from tests.support.faces import awaited_aio
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.pulsar

COUNT, KEYS = 200, 10
REJECTED, ALWAYS_FAILING = 17, 123


@pytest.mark.parametrize("name", ["aio", "blocking"])
def test_only_poison_is_a_dead_letter_and_each_key_stays_in_order(standalone, name):
    def handle(message):
        number = int(message.value)
        attempts[number].append(message.attempt)
        if number == REJECTED:
            raise Reject("no such customer")
        if number == ALWAYS_FAILING or (number % 7 == 0 and message.attempt < 3):
            raise OSError("the database is down")
        if number % 11 == 0 and len(attempts[number]) == 1:
            raise RetryLater(0.01)
        finished[message.key].append(number)
        if sum(map(len, list(finished.values()))) == COUNT - 2:
            consumer.stop()

    topic, dead = f"retries-{name}", dagwatch.DeadLetter(f"retries-{name}-dead")
    attempts, finished = defaultdict(list), defaultdict(list)
    with (
        awaited_aio() if name == "aio" else nullcontext(blocking) as face,
        face.open_admin(standalone.admin_url) as admin,
        face.open_client(standalone.url, admin_url=standalone.admin_url) as client,
        client.open_producer(topic, create=True) as producer,
    ):
        with client.open_stream_consumer(topic, "work", dead_letter=dead) as consumer:
            for number in range(COUNT):
                if number == COUNT // 2:
                    producer.flush()
                    admin.split(topic, 0)
                producer.enqueue(b"%d" % number, key=f"key-{number % KEYS}")
            producer.flush()
            backoff = Backoff(initial=0.001, maximum=0.01)
            consumer.process(handle, concurrency=8, attempts=3, backoff=backoff)
            assert consumer.statistics().dead_letters == 2
        with client.open_checkpoint_consumer(dead.topic, start="earliest") as reader:
            letters = [int(reader.receive(timeout=PATIENCE).value) for _ in range(2)]

    good = [number for number in range(COUNT) if number not in (REJECTED, ALWAYS_FAILING)]
    assert finished == {f"key-{key}": [n for n in good if n % KEYS == key] for key in range(KEYS)}
    assert letters == [REJECTED, ALWAYS_FAILING]
    assert (attempts[REJECTED], attempts[ALWAYS_FAILING]) == ([1], [1, 2, 3])
    assert (attempts[7], attempts[11]) == ([1, 2, 3], [1, 1])
