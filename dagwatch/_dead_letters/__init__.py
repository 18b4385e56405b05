"""Dead letters: the messages that a consumer's `process` has given up on, sent to another topic.

    producer.py      sends each one once, in a form that fits
    properties.py    writes and reads what a letter says of its origin
    subscription.py  creates the subscription that keeps them

The client opens that producer with the consumer, and gives the consumer its `send_to_dead_letter`.
"""
