"""Transactions: sends and acks that take effect together, or not at all.

    block.py         a client's transactions, and the `async with` block around each
    transaction.py   the public object, its stages, and the order of the steps that end it
    participant.py   what a transaction asks of the producers and consumers that take part
    spare.py         one that is begun ahead, for a loop of them
    coordinator.py   the requests that begin and end one

Producers and consumers have their own parts, in `_produce` and `_consume`.
"""
