"""A fault that can be patched into the client, and the decorator that collects such faults."""

from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from .scenario import Run


class Plant(NamedTuple):
    owner: type
    method: str
    fault: Callable  # it gets the true method first
    needs: frozenset  # only seeds with all these features are tried
    scenario: type = Run

    def planted(self):
        true = getattr(self.owner, self.method)

        def stand_in(*arguments, **options):
            return self.fault(true, *arguments, **options)

        is_property = isinstance(true, property)
        return patch.object(
            self.owner, self.method, property(stand_in) if is_property else stand_in
        )


class Plants(dict):
    """The plants of one scenario, by name. A call gives a decorator that adds one."""

    def __init__(self, scenario):
        super().__init__()
        self._scenario = scenario

    def __call__(self, owner, method, *needs):
        def register(fault):
            self[fault.__name__] = Plant(owner, method, fault, frozenset(needs), self._scenario)

        return register
