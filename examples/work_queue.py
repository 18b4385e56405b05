"""Work through a queue of JSON jobs, and set aside those that keep failing.

    python examples/work_queue.py pulsar://localhost:6650 http://localhost:8080 jobs

A job is such as {"divide": 6, "by": 3}. After three failed attempts it goes to `jobs-dead`, with
the error in its properties: see `dagwatch consume jobs-dead --json`.
"""

import json
import signal
import sys

import trio

import dagwatch


async def run_job(message: dagwatch.Message) -> None:
    job = json.loads(message.value or b"")
    print(f"{job['divide']} / {job['by']} = {job['divide'] / job['by']}", flush=True)


async def main(url: str, admin_url: str, topic: str) -> None:
    dead_letter = dagwatch.DeadLetter(f"{topic}-dead", subscription="review")
    async with (
        dagwatch.open_client(url, admin_url=admin_url) as client,
        client.open_queue_consumer(topic, "workers", create=True, dead_letter=dead_letter) as jobs,
    ):
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop_signal, lambda *_: jobs.stop())
        await jobs.process(run_job, concurrency=8, attempts=3)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        trio.run(main, sys.argv[1], sys.argv[2], sys.argv[3])
    except (dagwatch.DagwatchError, ValueError) as error:
        sys.exit(str(error))
