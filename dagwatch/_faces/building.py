"""Calls the core's `open_client` and `open_admin` for a face, whatever loop the caller runs."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._link.running import for_a_face

T = TypeVar("T")


def build(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    token = for_a_face.set(True)
    try:
        return function(*arguments, **options)
    finally:
        for_a_face.reset(token)
