"""Checks for arguments, so that a mistake is named at the call that made it.

Each raises TypeError for a wrong type and ValueError for a wrong value, and calls the argument
`name`. Most return the checked value, so that a check can stand where the value is used.
"""

import math
from collections.abc import Mapping

_MAX_FILTER_CHARACTERS = 4096


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value}")
    return value


def require_seconds_or_zero(name: str, value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of seconds, 0 or more, not {value}")
        return value
    return require_seconds(name, value)


def require_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}")


def require_int(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= value <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return value


def require_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def require_str(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return value


def require_bytes(name: str, value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"{name} is bytes, not {type(value).__name__}")
    return bytes(value)


def require_utf8(name: str, value: object) -> bytes:
    try:
        return require_str(name, value).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} cannot be written as UTF-8: {error.reason}") from None


def require_properties(properties: object) -> dict[str, str]:
    """Return a copy of a mapping of text to text. None counts as empty."""
    if properties is None:
        return {}
    if type(properties) is not dict and not isinstance(properties, Mapping):  # which is slow
        raise TypeError(f"properties must be a mapping, not {type(properties).__name__}")
    pairs = dict(properties)
    try:
        "".join([*pairs, *pairs.values()]).encode()
    except (TypeError, UnicodeEncodeError):  # one check covers all, so now find the bad one
        for key, value in pairs.items():
            require_utf8("a property's name", key)
            require_utf8(f"the property {key!r}", value)
    return pairs


def require_filters(properties: object) -> dict[str, str]:
    """Check the properties that topics are selected by, which must also be short."""
    filters = require_properties(properties)
    if sum(len(key) + len(value) for key, value in filters.items()) > _MAX_FILTER_CHARACTERS:
        raise ValueError(f"properties to filter by may hold {_MAX_FILTER_CHARACTERS} characters")
    return filters
