"""Count each key's messages in a sliding window, keeping no state on disk.

    python examples/windowed_count.py pulsar://localhost:6650 orders 600

After a restart it rebuilds the counts from the window's messages alone, however long the topic is.
The window ends at the newest message, so it is the same after any downtime.
"""

import heapq
import json
import sys
from collections import Counter

import trio

import dagwatch


class Window:
    def __init__(self, seconds: float) -> None:
        self.counts: Counter[str] = Counter()
        self._seconds, self._newest = seconds, 0.0
        # A heap, since only the messages of one key come in order.
        self._members: list[tuple[float, str]] = []

    def add(self, message: dagwatch.Message) -> None:
        time, key = message.publish_time.timestamp(), message.key or ""
        self._newest = max(self._newest, time)
        heapq.heappush(self._members, (time, key))
        self.counts[key] += 1
        while self._members[0][0] < self._newest - self._seconds:
            expired = heapq.heappop(self._members)[1]
            self.counts[expired] -= 1
            if not self.counts[expired]:
                del self.counts[expired]


async def main(url: str, topic: str, seconds: float) -> None:
    window = Window(seconds)
    start: dagwatch.BeforeNewest | dagwatch.Checkpoint = dagwatch.BeforeNewest(seconds)
    async with dagwatch.open_client(url) as client:
        # The first pass restores the counts, and the second follows the topic from there.
        for restoring in (True, False):
            opening = client.open_checkpoint_consumer(topic, start=start, stop_at_end=restoring)
            async with opening as consumer:
                while batch := await consumer.receive_batch():
                    for message in batch:
                        window.add(message)
                    if not restoring:
                        print(json.dumps({"counts": window.counts}), flush=True)
            read, start = consumer.statistics().received, consumer.checkpoint()
            print(json.dumps({"restored_from": read, "counts": window.counts}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        trio.run(main, sys.argv[1], sys.argv[2], float(sys.argv[3]))
    except (dagwatch.DagwatchError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
