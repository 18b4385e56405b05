"""Aids for the tests of consumers that read several topics."""

import dagwatch
from dagwatch._protocol import schema


def full(name):
    return f"topic://public/default/{name}"


def short(topic):
    return topic and topic.rpartition("/")[2]


def origins(messages):
    return sorted((short(message.topic), message.value) for message in messages)


def comings_and_goings(events, name):
    """The events of that topic: + for TopicAdded, - for a deletion and ! for a failure."""
    return "".join(
        "+" if isinstance(event, dagwatch.TopicAdded) else "!" if event.error else "-"
        for event in events.of((dagwatch.TopicAdded, dagwatch.TopicRemoved))
        if short(event.topic) == name
    )


def intercepting_subscribes(tap, name, code=None):
    """Refuse each SUBSCRIBE to a segment of that topic, or with no code leave it unanswered."""

    def intercept(line, frame):
        command = frame.command
        if f"/{name}/" not in command.topic:
            line.to_broker(frame)
        elif code is not None:
            line.to_client(schema.Error(request_id=command.request_id, error=code, message="no"))

    return tap.on_request(schema.Subscribe, intercept)
