"""What ten times as many watches, segments or messages cost."""

from dataclasses import replace

from benchmarks.rows.row import FLAT, LINEAR, Row
from benchmarks.rows.trials import STREAM
from benchmarks.trial import Trial


def _watches(count: int) -> Trial:
    workload, calls = "dagwatch_growth.watches", "{count:,} watches"
    return Trial("trio", "many topics", workload, calls, count, server="simulator")


def _layout(segments: int) -> Trial:
    workload, calls = "dagwatch_growth.layout", "{count:,} segments"
    return Trial(
        "trio", "many segments", workload, calls, segments, server="simulator", max_rounds=3
    )


def _backlog(count: int) -> Trial:
    return replace(STREAM, count=count, calls="a stream of {count:,}", max_rounds=1)


GROWTH = [
    *(
        Row(f"watches-{figure}-{count}", _watches(count), None, most, figure=figure)
        for figure, most in (("bytes", 8192), ("dials", 1))
        for count in (1000, 10_000)
    ),
    *(
        Row(
            f"watches-{phase}",
            _watches(10_000),
            _watches(1000),
            LINEAR,
            figure=f"{phase} cpu",
            per="watch",
        )
        for phase in ("open", "reconnect", "close")
    ),
    *(
        Row(
            f"layout-{phase}",
            _layout(1000),
            _layout(100),
            LINEAR,
            figure=f"{phase} cpu",
            per="segment",
        )
        for phase in ("watch", "produce", "queue", "stream", "split")
    ),
    *(
        Row(f"backlog-{name}", _backlog(10_000_000), _backlog(1_000_000), most, figure=figure)
        for name, figure, most in (
            ("time", "time", LINEAR),
            ("cpu", "cpu", LINEAR),
            ("memory", "peak MiB", FLAT),
        )
    ),
]
