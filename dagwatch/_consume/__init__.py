"""Consumers: from a topic's segments to the application, and its acks back to the broker.

A consumer is three levels of objects:

    Consumer                 the public object: the inbox, the memory budget, receiving and acks
      TopicConsumer          the topic's part: its DAG watch and its segment consumers
        Assignment           decides which of the topic's segments are read now
        SegmentConsumer      one for each segment: a consumer on the broker that owns it

Which segments to read is decided apart from who keeps the position. Each public consumer is a
combination of the two:

    public class          which segments (Assignment)      who keeps the position (TopicConsumer)
    QueueConsumer         QueueAssignment: all unfinished  SubscribedTopic: the broker
    StreamConsumer        StreamAssignment: its share      SubscribedTopic: the broker
    CheckpointConsumer    LineageAssignment: parents first TopicReader: the caller's checkpoint

A checkpoint consumer has one topic. A queue or stream consumer has a `TopicSet` (`topic_sets.py`):
one topic, a list of them, or those of a namespace.

Start reading at `consumer.py` and `subscription.py`. `CheckpointConsumer` and `TopicReader` are in
`dagwatch/_checkpoint`. All of this runs on the client's trio loop, except the workers in `process`;
`access.py` lists the few calls that `aio` and `blocking` may make from other threads.
"""
