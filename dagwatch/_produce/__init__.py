"""The producer: everything between a call of `send` and the broker's receipt.

A message passes through these modules, from the top down:

    producer.py          the public calls
    checker.py           checks the arguments, and makes an `OutgoingMessage` (messages.py) of them
    buffer.py            lets it in, in the order of the calls, once there is memory for it
    staging.py           holds it for a moment, if it comes from a busy caller or another thread
    router.py            chooses its segment, and hands messages over when a segment is sealed
    batching.py          adds it to a `Batch` (batch.py) for its bucket of that segment
    segment_producer.py  writes the batch, reads the receipt, and resends after a reconnect
    pending.py           records the batch's outcome, and fails it at `send_timeout`

The others support them:

    context.py           what the segments share, and the timer that ends lingering
    keys.py              which of a message's keys decides where it goes
    transactional.py     a producer's part in transactions
    sequence_ids.py      what differs when the application numbers the messages
    copies.py            sends stored messages again, each under its writer's schema
    encoding.py          makes the entry of a batch
    schema_versions.py   which schema version that entry names
    chunks.py            writes a message that is too large for one entry
    packing.py           puts such a message, or a dead letter, into an entry of its own
    preparation.py       compresses the one, and gets a schema version for the other
    memory_limit.py      counts the bytes
    size_limit.py        finds out how large an entry may be
    receipt_timer.py     notices that receipts have stopped
    seal_recovery.py     finds out what a sealed segment has stored
    resend_check.py      spares a copy a needless resend
    exclusive/           keeps other producers off the topic
"""
