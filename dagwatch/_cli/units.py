"""Durations and sizes for people, each in the largest unit that holds it exactly."""

import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60}
_BYTES = {"T": 2**40, "G": 2**30, "M": 2**20, "K": 2**10}


def format_duration(seconds: int) -> str:
    return _in_largest_unit(seconds, _SECONDS) or f"{seconds}s"


def format_size(size: int) -> str:
    return _in_largest_unit(size, _BYTES) or f"{size:,} bytes"


def parse_size(text: str) -> float:
    """Return the bytes in a size such as "500M" or "1.5GB". As in Pulsar, a K is 1,024 bytes."""
    # A bare number is refused, since Pulsar takes it as bytes in one place and as MB in another.
    size = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *([KMGT])(?:I?B)?|0", text.strip().upper())
    if size is None:
        raise ValueError(f"{text!r} is not a size such as 500M or 10G")
    return float(size[1]) * _BYTES[size[2]] if size[1] else 0


def _in_largest_unit(amount: int, units: dict[str, int]) -> str | None:
    fitting = (f"{amount // n}{unit}" for unit, n in units.items() if amount and not amount % n)
    return next(fitting, None)
