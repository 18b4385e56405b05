"""What an operator's seek to the earliest message must bring again."""

from broker_sim._model.messages import read_messages


def settled_messages(logs, subscription, consumers):
    """The key and value of each retained message that a seek just now is sure to bring again.

    The others may yet be acknowledged from an earlier delivery, and such an ack can count.
    """
    settled, in_play = set(), set()
    for number, log in logs.items():
        cursor, held = log.cursors.get(subscription), _places_held(consumers, number)
        for message in read_messages(log.ledgers.deliverable()):
            indexes = map(log.ledgers.index_of, message.positions)
            is_acked = cursor is not None and not any(map(cursor.acks.is_unacked, indexes))
            group = settled if is_acked and held.isdisjoint(message.positions) else in_play
            group.add((message.key, message.value))
    return settled - in_play, in_play


def _places_held(consumers, segment_id):
    """Of the entries that a consumer has fetched or handed out, or has no ack receipt for."""
    places = set()
    for consumer in consumers:
        if feed := consumer._topics[0].segment_consumers.get(segment_id):
            acks = feed.acks
            in_flight = [each for request in acks._in_flight.values() for each in request.entries]
            held = [*acks._entries.values(), *acks.unsent, *in_flight, *feed.prefetch]
            places.update(each.entry_id for each in held)
    return places
