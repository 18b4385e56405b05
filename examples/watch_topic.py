"""Print each change to a topic's segments, through any outage, until Ctrl-C.

python examples/watch_topic.py pulsar://localhost:6650 orders
"""

import sys

import trio

import dagwatch


def report(event: dagwatch.Event) -> None:
    match event:
        case dagwatch.Reconnecting(attempt=attempt, delay=delay, cause=cause):
            print(f"attempt {attempt} in {delay:.1f} s: {cause}", flush=True)
        case dagwatch.Reconnected():
            print("reconnected", flush=True)


async def main(url: str, topic: str) -> None:
    async with (
        dagwatch.open_client(url, on_event=report) as client,
        client.open_watch(topic, create=True) as watch,
    ):
        earlier = watch.layout
        async for layout in watch:
            change = layout.changes_since(earlier)
            print(
                f"epoch {layout.epoch}:",
                f"sealed {[segment.id for segment in change.sealed]},",
                f"added {[segment.id for segment in change.added]};",
                f"customer-7 goes to segment {layout.segment_for('customer-7').id}",
                flush=True,
            )
            earlier = layout


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        trio.run(main, sys.argv[1], sys.argv[2])
    except (dagwatch.DagwatchError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
