"""`process`: workers that take messages from the inbox, run the handler on them, and ack.

    the application's side                           the client's loop
    ----------------------                           -----------------
    workers run the handler        <---- inbox ----  `Processing` decodes entries when a worker asks
                                   ----- acks ---->
    `KeyScheduler` keeps each key  <-- failures -->  `Retries` takes what has failed
    in order                                         `HandlerWatchdog` tells of what takes long

The workers are tasks (`task_workers.py`, with `trio_workers.py` and `aio/_process.py`) or threads
(`blocking/_process.py`). Under `aio` and `blocking` the two sides are different threads, joined by
`_threads/process.py`. A message whose handler returns crosses no thread by itself: it is decoded
with many others, and its ack leaves with theirs. Under trio both sides are the same loop, and run
the same code.

Start reading at `key_scheduler.py`.
"""

from .processing import Processing

__all__ = ["Processing"]
