"""Copy a topic into SQLite exactly once, however often this program is killed.

    python examples/sqlite_mirror.py pulsar://localhost:6650 orders orders.db [--stop-at-end]
    python examples/sqlite_mirror.py pulsar://localhost:6650 orders orders.db --group G [--name N]

Each batch of rows is stored in one transaction with the position that follows it, so the two can
never disagree. The table has no unique key: a repeat would show.

With `--group`, several processes share the topic's segments and the database. One that is killed
and started again under its `--name` goes on at once. Otherwise the others take over when the
broker's grace period ends.
"""

import sqlite3
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial

import dagwatch
from dagwatch import blocking

SCHEMA = """
    CREATE TABLE IF NOT EXISTS messages (key TEXT, value BLOB, published TEXT);
    CREATE TABLE IF NOT EXISTS position (id INTEGER PRIMARY KEY, checkpoint BLOB);
    CREATE TABLE IF NOT EXISTS group_positions (segment_id INTEGER PRIMARY KEY, position BLOB);
"""


class OvertakenError(Exception):
    """Another member has read on in a segment while this one was cut off from the broker."""


class Positions:
    """A `dagwatch.CheckpointStore`, which commits positions with the rows that wait for them.

    A group alone gives at least once, since a member that is cut off can still save. So within a
    transaction this refuses a position that has changed since this member last saw it.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.last_seen: dict[int, bytes | None] = {}

    def load(self, segment_id: int) -> bytes | None:
        query = "SELECT position FROM group_positions WHERE segment_id = ?"
        row = self.db.execute(query, [segment_id]).fetchone()
        position = bytes(row[0]) if row else None
        if self.db.in_transaction and position != self.last_seen.get(segment_id):
            raise OvertakenError("another member was ahead")
        self.last_seen[segment_id] = position
        return position

    def save(self, positions: Mapping[int, bytes]) -> None:
        with self.db:
            if not self.db.in_transaction:  # a receive saves that an empty segment has ended
                self.db.execute("BEGIN IMMEDIATE")
            for segment_id in positions:
                self.load(segment_id)
            self.db.executemany("REPLACE INTO group_positions VALUES (?, ?)", positions.items())
        self.last_seen.update(positions)


def insert(db: sqlite3.Connection, batch: list[dagwatch.Message]) -> None:
    rows = [(message.key, message.value, message.publish_time.isoformat()) for message in batch]
    db.executemany("INSERT INTO messages VALUES (?, ?, ?)", rows)


def mirror(client: blocking.Client, db: sqlite3.Connection, topic: str, stop_at_end: bool) -> None:
    if db.execute("SELECT * FROM group_positions").fetchone():
        sys.exit("a group has filled this database, so --group is needed to go on")
    saved = db.execute("SELECT checkpoint FROM position").fetchone()
    with client.open_checkpoint_consumer(
        topic,
        start=dagwatch.Checkpoint.from_bytes(saved[0]) if saved else "earliest",
        stop_at_end=stop_at_end,
    ) as consumer:
        while batch := consumer.receive_batch(100, max_wait=0.1):
            checkpoint = consumer.checkpoint().to_bytes()
            with db:
                insert(db, batch)
                db.execute("REPLACE INTO position VALUES (1, ?)", [checkpoint])
            print(f"stored {len(batch)}", flush=True)


def mirror_in_group(
    client: blocking.Client, db: sqlite3.Connection, topic: str, group: str, name: str | None
) -> None:
    if db.execute("SELECT * FROM position").fetchone():
        sys.exit("this database was filled without --group, and a group would repeat its rows")
    while True:
        try:
            with client.open_checkpoint_consumer(
                topic, group=group, store=Positions(db), name=name
            ) as consumer:
                while batch := consumer.receive_batch(100, max_wait=0.1):
                    with db:
                        insert(db, batch)
                        consumer.save()
                    print(f"stored {len(batch)}", flush=True)
        except (OvertakenError, dagwatch.ConnectError) as error:
            print(f"{error}; joining again", file=sys.stderr)
            time.sleep(0.5)


if __name__ == "__main__":
    match sys.argv[4:]:
        case [] | ["--stop-at-end"] as flag if len(sys.argv) > 3:
            run = partial(mirror, stop_at_end=bool(flag))
        case ["--group", group]:
            run = partial(mirror_in_group, group=group, name=None)
        case ["--group", group, "--name", name] | ["--name", name, "--group", group]:
            run = partial(mirror_in_group, group=group, name=name)
        case _:
            sys.exit(__doc__)
    url, topic, path = sys.argv[1:4]
    try:
        with closing(sqlite3.connect(path, timeout=60)) as db, blocking.open_client(url) as client:
            db.executescript(SCHEMA)
            run(client, db, topic)
    except (dagwatch.DagwatchError, sqlite3.Error, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
