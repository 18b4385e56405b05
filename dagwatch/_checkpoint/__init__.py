"""The checkpoint consumer, which reads a whole topic from a position that the caller keeps.

It is a `Consumer` of `dagwatch/_consume`, with the same inbox and the same way of receiving. In
place of a subscription it has a reader on each segment, that is, a consumer with a non-durable
cursor. So the broker keeps nothing for it, and the client must know where each reader is, put
that into a `Checkpoint`, and notice when retention has deleted messages that were not yet read.

Start reading at `consumer.py`. `topic_reader.py` explains how a checkpoint is taken. `fetch.py`,
which gets one message by its id, and its base in `call.py` are here because they read in the same
way.

A member of a checkpoint group (`group_consumer.py`) has the same readers, for its share of the
segments. `group_reader.py` explains how members hand those over.
"""
