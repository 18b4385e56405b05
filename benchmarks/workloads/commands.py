"""The commands that move messages in bulk, each between a topic and a temporary file."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.trial import Job
from dagwatch._cli import main

# What an export has beside a key and a value, at its usual length.
_ASSIGNED = (
    '"id":"0:1234:567:890","publish_time_ms":1767225600000,'
    '"producer_name":"billing-4242-0123456789abcdef-seg-0","sequence_id":1767225600000000'
)


def produce(job: Job, meter: Meter) -> None:
    """The messages have no keys, which is the cheapest way. Each value begins with its key."""

    def lines(count: int) -> Iterator[str]:
        return (key.ljust(job.trial.size, "x") for key in traffic.keys_of(count))

    _send(job, meter, "produce", lines)


def import_(job: Job, meter: Meter) -> None:
    def lines(count: int) -> Iterator[str]:
        yield '{"kind":"dagwatch-export","version":1}'
        for key in traffic.keys_of(count):
            yield f'{{"key":"{key}","value":"{key.ljust(job.trial.size, "x")}",{_ASSIGNED}}}'
        yield f'{{"kind":"end","messages":{count}}}'

    _send(job, meter, "import", lines)


def consume(job: Job, meter: Meter) -> None:
    with TemporaryDirectory() as folder:
        printed = Path(folder, "printed")
        _read(job, meter, printed, printed, "consume", "--json", "--stop-at-end")


def export(job: Job, meter: Meter) -> None:
    with TemporaryDirectory() as folder:
        file = Path(folder, "export")
        _read(job, meter, Path(folder, "printed"), file, "export", str(file))


def _send(job: Job, meter: Meter, command: str, lines: Callable[[int], Iterator[str]]) -> None:
    with TemporaryDirectory() as folder:
        for count in (job.trial.warm_up_count, job.trial.count):
            with (path := Path(folder, "input")).open("w") as file:
                file.writelines(f"{line}\n" for line in lines(count))
            meter.start()
            _run(job, Path(folder, "printed"), command, job.topic, str(path))
            meter.stop(count)


def _read(job: Job, meter: Meter, stdout: Path, result: Path, command: str, *more: str) -> None:
    _run(job, stdout, command, job.warm_up_topic, *more)
    meter.start()
    _run(job, stdout, command, job.topic, *more)
    meter.stop(job.trial.count)
    tally = traffic.new_tally()
    with result.open() as lines:
        for record in map(json.loads, lines):
            if "kind" not in record:
                tally[record["key"]] += len(b64decode(record["value_base64"]))
    traffic.require_all(tally, job.trial.size, job.trial.count)


def _run(job: Job, stdout: Path, *words: str) -> None:
    """Its exit status does not matter, since what it has delivered is checked."""
    with stdout.open("w") as file, redirect_stdout(file), suppress(SystemExit):
        main([*words, "--url", job.url])
