"""The JSON form of a decoded value, whose types are more than JSON has."""

import math
from base64 import b64encode
from datetime import date, time
from typing import Any


def base64_of(data: bytes) -> str:
    return b64encode(data).decode()


def to_json(value: Any) -> Any:
    """Return a value of `Auto()` in JSON's own types. What JSON cannot hold becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, bytes):
        return base64_of(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, tuple):
        return {"key": to_json(value[0]), "value": to_json(value[1])}
    return str(value)  # a Decimal or a UUID
