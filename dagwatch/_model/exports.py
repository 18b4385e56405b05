"""Gives public classes and functions the name of the module that users import them from."""

from collections.abc import Mapping
from inspect import isclass, isfunction
from typing import Any


def claim_exports(namespace: Mapping[str, Any]) -> None:
    """Set `__module__` on all that a package's `__all__` lists, given the package's globals.

    Tracebacks and pickles then name no private module, so files can move between releases.
    """
    for name in namespace["__all__"]:
        if isclass(value := namespace.get(name)) or isfunction(value):
            value.__module__ = namespace["__name__"]
