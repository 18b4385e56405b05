"""Durations and sizes for people, each in the largest unit that holds it exactly."""

_SECONDS = {"d": 86400, "h": 3600, "m": 60}
_BYTES = {"T": 2**40, "G": 2**30, "M": 2**20, "K": 2**10}


def format_duration(seconds: int) -> str:
    return _in_largest_unit(seconds, _SECONDS) or f"{seconds}s"


def format_size(size: int) -> str:
    return _in_largest_unit(size, _BYTES) or f"{size:,} bytes"


def _in_largest_unit(amount: int, units: dict[str, int]) -> str | None:
    fitting = (f"{amount // n}{unit}" for unit, n in units.items() if amount and not amount % n)
    return next(fitting, None)
