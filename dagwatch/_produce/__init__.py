"""The producer: everything between a call of `send` and the broker's receipt.

A message passes through these modules, from the top down:

    producer.py          the public calls
    messages.py          checks the arguments, and makes an `OutgoingMessage` of them
    buffer.py            lets it in, in the order of the calls, once there is memory for it
    staging.py           holds it for a moment, if it comes from a busy caller or another thread
    router.py            chooses its segment, and hands messages over when a segment is sealed
    batching.py          adds it to a `Batch` (batch.py) for its bucket of that segment
    segment_producer.py  writes the batch, reads the receipt, and resends after a reconnect
    pending.py           records the batch's outcome, and fails it at `send_timeout`

The others support them. memory_limit.py counts the bytes, size_limit.py finds out how large a batch
may be, and seal_recovery.py finds out what a sealed segment has stored. Only dead letters use
packing.py, which makes a large message fit, and resend_check.py, which spares a needless resend.
"""
