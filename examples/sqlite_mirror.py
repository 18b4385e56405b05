"""Copy a topic into SQLite exactly once, however often this program is killed.

    python examples/sqlite_mirror.py pulsar://localhost:6650 orders orders.db [--stop-at-end]

Each batch of rows is stored in one transaction with the checkpoint that follows it, so the two can
never disagree. The table has no unique key: a repeat would show.
"""

import sqlite3
import sys
from contextlib import closing

import trio

import dagwatch

SCHEMA = """
    CREATE TABLE IF NOT EXISTS messages (key TEXT, value BLOB, published TEXT);
    CREATE TABLE IF NOT EXISTS position (id INTEGER PRIMARY KEY, checkpoint BLOB);
"""


def store(db: sqlite3.Connection, batch: list[dagwatch.Message], checkpoint: bytes) -> None:
    rows = [(message.key, message.value, message.publish_time.isoformat()) for message in batch]
    with db:
        db.executemany("INSERT INTO messages VALUES (?, ?, ?)", rows)
        db.execute("REPLACE INTO position VALUES (1, ?)", (checkpoint,))


async def mirror(url: str, topic: str, db: sqlite3.Connection, stop_at_end: bool) -> None:
    db.executescript(SCHEMA)
    saved = db.execute("SELECT checkpoint FROM position").fetchone()
    async with (
        dagwatch.open_client(url) as client,
        client.open_checkpoint_consumer(
            topic,
            start=dagwatch.Checkpoint.from_bytes(saved[0]) if saved else "earliest",
            stop_at_end=stop_at_end,
        ) as consumer,
    ):
        while batch := await consumer.receive_batch(100, max_wait=0.1):
            await trio.to_thread.run_sync(store, db, batch, consumer.checkpoint().to_bytes())
            print(f"stored {len(batch)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[4:] not in ([], ["--stop-at-end"]):
        sys.exit(__doc__)
    try:
        with closing(sqlite3.connect(sys.argv[3], check_same_thread=False)) as database:
            trio.run(mirror, sys.argv[1], sys.argv[2], database, bool(sys.argv[4:]))
    except (dagwatch.DagwatchError, sqlite3.Error, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
