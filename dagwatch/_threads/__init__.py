"""What `aio` and `blocking` share: a thread that runs the core, and the ways across to it."""
