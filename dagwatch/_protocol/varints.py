"""Protobuf's numbers as bytes, for code that joins serialised fields itself.

Sizes repeat, so protobuf is asked once for each, and its answer is cached.
"""

from collections.abc import Callable
from typing import TypeVar

from .schema import SingleMessageMetadata

K = TypeVar("K")
V = TypeVar("V")

_MAX_CACHE_ITEMS = 4096


class _Cache(dict[K, V]):
    """A dict that computes a missing value, and starts again empty when it is full."""

    def __init__(self, function: Callable[[K], V]) -> None:
        self._function = function

    def __missing__(self, key: K) -> V:
        if len(self) >= _MAX_CACHE_ITEMS:
            self.clear()
        value = self[key] = self._function(key)
        return value


def cached(function: Callable[[K], V]) -> Callable[[K], V]:
    """Cache a function of one argument. A call through `functools.lru_cache` costs double."""
    return _Cache(function).__getitem__


@cached
def varint_of(number: int) -> bytes:
    """A size or a tag, as it stands in front of a field's content."""
    return SingleMessageMetadata(payload_size=number).SerializeToString()[1:]
