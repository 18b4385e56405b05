"""What a cluster knows: topics, logs and subscriptions. No I/O."""
