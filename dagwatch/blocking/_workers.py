"""Threads for the handlers of `process`."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

Job = Callable[[], None]


@contextmanager
def workers(count: int) -> Iterator[Callable[[Job], None]]:
    """Yields what runs a job: for one worker, this thread itself. Leaving waits for all jobs.

    A ThreadPoolExecutor would refuse jobs once the main thread has returned.
    """

    def work() -> None:
        for job in iter(jobs.get, None):
            job()

    if count == 1:
        yield lambda job: job()
        return
    jobs = queue.SimpleQueue[Job | None]()
    threads: list[threading.Thread] = []
    try:
        for _ in range(count):
            thread = threading.Thread(
                target=copy_context().run, args=(work,), name="dagwatch-handler", daemon=True
            )
            thread.start()
            threads.append(thread)
        yield jobs.put
    finally:
        for _ in range(count):
            jobs.put(None)
        for thread in threads:
            thread.join()
