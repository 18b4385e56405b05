"""Acks in transactions, by which a queue or stream consumer takes each message exactly once.

    consumer_transactions.py   a consumer's transactions, and the way of an ack into one
    participant.py             its acks in one transaction: kept, sent at the commit, and concluded
    aborted_inputs.py          how the messages of an aborted transaction come again
    segment_transactions.py    what a segment and its transactions must know of each other
    hidden_messages.py         messages that a dead consumer's transaction keeps from this one
    pending_acks.py            how to ask the broker about those
    refused_batches.py         how a batch comes again whose ack the broker has refused

Start reading at `participant.py`.
"""
