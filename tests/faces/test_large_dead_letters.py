"""On `aio` and `blocking` too, the largest message becomes a dead letter that is kept."""

import dagwatch
from dagwatch._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES
from tests.support.poison import noise


def test_a_changed_message_near_the_limit_is_kept_as_it_was_sent(client, sim):
    def handle(message):
        message.key = message.value = None
        message.properties.clear()
        consumer.stop()
        raise dagwatch.Reject("why " * 1000)

    value, dead = noise(DEFAULT_MAX_MESSAGE_BYTES - 100), dagwatch.DeadLetter("dead")
    sim.append("orders", 0, [value], keys=["k"], properties=[{"a": "b"}])
    with client.open_queue_consumer("orders", "work", dead_letter=dead) as consumer:
        consumer.process(handle)
    (letter,) = sim.messages("dead")
    assert (letter.value == value, letter.key, letter.properties["a"]) == (True, "k", "b")
    assert (sim.backlog("orders", "work"), sim.backlog("dead", "dead-letters")) == (0, 1)
