"""Load a time range of a typed topic into polars, with a column for each field of its records.

    python examples/data_frame.py pulsar://localhost:6650 orders 2026-01-31T09:00Z 2026-01-31T10:00Z

It needs `pip install polars`, and no model: each message is read by its writer's schema.
"""

import sys
from datetime import datetime

import polars

import dagwatch.blocking
from dagwatch.schemas import Auto


def load(url: str, topic: str, start: datetime, until: datetime) -> polars.DataFrame:
    with (
        dagwatch.blocking.open_client(url) as client,
        client.open_checkpoint_consumer(
            topic, start=start, until=until, stop_at_end=True, schema=Auto(), on_corrupt="raise"
        ) as consumer,
    ):
        rows = [{"_time": m.publish_time, "_key": m.key, **(m.value or {})} for m in consumer]
    # All rows decide the columns, since a later version of the schema may have added a field.
    return polars.DataFrame(rows, infer_schema_length=None)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    try:
        start, until = (datetime.fromisoformat(text).astimezone() for text in sys.argv[3:])
        print(load(sys.argv[1], sys.argv[2], start, until))
    except (dagwatch.DagwatchError, ValueError) as error:
        sys.exit(str(error))
    except TypeError as error:
        sys.exit(f"the values are not records of one kind, as JSON, Avro or Protobuf has: {error}")
