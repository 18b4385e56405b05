"""Durations and start positions, as people type them."""

import re
from datetime import UTC, datetime, timedelta

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = re.compile(r"(\d+(?:\.\d+)?) *(ms|s|m|h|d|w) *")


def parse_duration(text: str) -> float:
    """Seconds, from such as "90", "10m" or "1h30m"."""
    plain = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", plain):
        return float(plain)
    if not plain or _PART.sub("", plain):
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 1h30m or 2d")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _PART.findall(plain))


def parse_time(text: str) -> datetime:
    """An ISO time, local unless it names a zone; or a duration, meaning that long ago."""
    plain = text.strip()
    try:
        if plain[-1:].isalpha() and plain[-1] not in "Zz":
            return datetime.now(UTC) - timedelta(seconds=parse_duration(plain))
        return datetime.fromisoformat(plain.upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not earliest, latest, a time such as 2026-01-31T09:30:00Z, "
            "or a duration such as 10m"
        ) from None
