"""The messages that every client sends, and the check that all of them arrived."""

import json
import time
from collections.abc import Iterator
from enum import Enum
from functools import cache
from itertools import cycle, islice
from random import Random
from typing import Any

from benchmarks.trial import Trial, TrialError

KEYS = [f"key-{number:04}" for number in range(10_000)]
MESSAGES_PER_CALL = 500
_TICKS_PER_SECOND = 1000

# The bytes of value that have come, by key. It costs every side the same, and does not grow.
Tally = dict[str, int]
Properties = dict[str, str] | None


class Status(Enum):
    NEW = "NEW"
    PAID = "PAID"


def value_of(size: int) -> bytes:
    return Random(size).randbytes(size)


def text_of(size: int) -> bytes:
    """Lines of JSON, which lz4 compresses to about a fifth."""
    random, text = Random(size), b""
    while len(text) < size:
        numbers = {"id": random.randbytes(16).hex(), "total": random.randrange(10**9)}
        text += json.dumps(order_of(random.randrange(100)) | numbers, default=str).encode() + b"\n"
    return text[:size]


def order_of(size: int) -> dict[str, Any]:
    """The fields of a typed value. Its `quantity` stands for its size in a tally."""
    return {
        "id": "order-0001234",
        "customer": "customer-0042",
        "quantity": size,
        "total": 5_000_000_000,
        "price": 19.99,
        "paid": True,
        "note": None,
        "tags": ["gift", "express"],
        "status": Status.PAID,
        "address": {"city": "Oslo", "zip": 150},
    }


@cache
def traces() -> dict[str, Properties]:
    """The keys of a traced service, of 6 to 40 characters, each with its two properties."""
    random = Random(0)
    return {
        f"{number:04}-{'x' * random.randint(1, 35)}": {
            "type": random.choice(["order-placed", "order-paid", "customer-address-changed"]),
            "traceparent": f"00-{random.randbytes(16).hex()}-{random.randbytes(8).hex()}-01",
        }
        for number in range(len(KEYS))
    }


def messages_of(trial: Trial, count: int) -> Iterator[tuple[str, Properties]]:
    """The key and the properties of each message."""
    return islice(cycle((traces() if trial.traced else dict.fromkeys(KEYS)).items()), count)


def keys_of(count: int) -> Iterator[str]:
    return islice(cycle(KEYS), count)


def in_groups(count: int, per_group: int) -> Iterator[list[str]]:
    keys = keys_of(count)
    while group := list(islice(keys, per_group)):
        yield group


def paced(count: int, rate: int) -> Iterator[tuple[float, list[str]]]:
    """Each millisecond's keys, after the seconds to sleep first. A late sender catches up."""
    start = time.perf_counter()
    for tick, keys in enumerate(in_groups(count, rate // _TICKS_PER_SECOND)):
        yield max(0, start + tick / _TICKS_PER_SECOND - time.perf_counter()), keys


def new_tally(*, traced: bool = False) -> Tally:
    return dict.fromkeys(traces() if traced else KEYS, 0)


def require_all(tally: Tally, size: int, *counts: int, traced: bool = False) -> None:
    """Each count is one run of `keys_of` or `messages_of`."""
    expected = new_tally(traced=traced)
    for count in counts:
        laps, rest = divmod(count, len(KEYS))
        for index, key in enumerate(expected):
            expected[key] += size * (laps + (index < rest))
    if tally != expected:
        wrong = sum(tally.get(key) != total for key, total in expected.items())
        raise TrialError(
            f"{sum(tally.values()) // size:,} messages arrived of {sum(counts):,}, "
            f"and {wrong:,} keys have too few or too many"
        )
