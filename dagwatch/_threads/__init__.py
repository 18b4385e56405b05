"""The boundary between an application's threads and the I/O thread, which runs the trio core.

    portal               the I/O thread; start here
    mailbox              the ordered queue of calls into it
    future               a result, a wake-up and a queue between threads
    handle               holds an object of the core open for a face
    producer, consumer   the bridges, which carry messages and acks across
    collector, outcomes  come for the messages that callers have staged, and wake those who wait
    transaction          holds a transaction open, and lets nothing but its caller commit it
    process              feeds the workers of `process`, which run on the caller's side
    callbacks            takes `on_event`, logging and token functions off the I/O thread

`aio` and `blocking` are built on this package, and both follow its rules:

1. The core belongs to the I/O thread. Other threads reach it through the `Portal`, whose calls run
   in the order in which they were made.
2. The exceptions are the few methods that `SendBuffer`, `Inbox`, `Status`, `Processing`,
   `Transaction` and `_consume/access.py` list as safe on any thread. They spare each message a
   crossing. A watch's properties may be read too, since each is one immutable value. ruff's SLF001
   keeps this package and both faces away from the core's private names.
3. The I/O thread runs none of the application's code, and takes none of its locks. Logging
   handlers, `on_event`, message handlers and token functions all run elsewhere.
4. The caller's own thread takes a message, so a receive that is cancelled or times out has lost
   none. A send that waits for memory is accepted or withdrawn, whichever happens first, so such an
   `enqueue` has queued nothing.
5. A caller keeps its own time: its timeout holds even if the I/O thread does not answer.
6. Ctrl-C or a signal handler can come between any two lines on the caller's side. So no lock is
   held across Python code there, except one that only the workers of one `process` share. Each
   change of shared state is one atomic step: assigning an attribute, `list.append`, `dict.pop`, or
   a `deque`'s `append`, `popleft`, `remove` or `copy`. CPython makes those atomic with and without
   the GIL; `StagedMessages.add` has the one exception. A sequence of steps is ordered so that it
   may stop anywhere: at worst, the next call's wake-up does the work of this one too.
7. The I/O thread and every blocking wait come from `host`, which knows whether gevent has patched
   the process. What a fork or an exit does to a portal is in `fork_and_exit`.

Two other things are shared between threads, on all three faces. An `OAuth2` has a lock of its own,
and `_metering` reads a client's statistics by a call on that client's loop.
"""
