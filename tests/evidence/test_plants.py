"""Every planted fault still fits the client, and one that does not is refused by name."""

import pytest

import dagwatch
from tests.evidence import traffic_plants
from tests.evidence.planted import PLANTS, hunt
from tests.evidence.plants import Plant
from tests.evidence.stale_plants import StalePlantError, check_plant


# Those of the other scenarios are all hunted, in test_copier_and_group.py.
@pytest.mark.parametrize("name", traffic_plants.plant)
def test_a_plant_fits_the_client(name):
    check_plant(PLANTS[name])


# These stale plants patch public names, so that no change of the client's inside affects them.


def changes_nothing(true, *arguments, **options):
    return true(*arguments, **options)


def takes_one_argument_more(true, self, gone):
    return true(self)


async def is_async(true, self):
    return true(self)


def sets_a_renamed_attribute(true, self, *arguments, **options):
    self._gone = None
    return true(self, *arguments, **options)


def sets_one_after_construction(true, self, *arguments, **options):
    true(self, *arguments, **options)
    self._gone = None


def has_a_stale_branch(true, self, *arguments, **options):
    if self is None:
        self.statistics.gone()
    return true(self, *arguments, **options)


def calls_a_renamed_method(true, self, *arguments, **options):
    self._gone()


async def passes_a_renamed_option(true, self, *arguments, **options):
    await true(self, *arguments, gone=True, **options)


def returns_the_wrong_type(*_, **__):
    return None


CRASHES = [
    ("flush", calls_a_renamed_method, "met AttributeError.*_gone"),
    ("flush", passes_a_renamed_option, "met TypeError.*gone"),
    ("flush", returns_the_wrong_type, "met TypeError.*await"),
]
MISFITS = [
    ("gone", changes_nothing, "does not exist"),
    ("__doc__", changes_nothing, "not a function or a property"),
    ("statistics", takes_one_argument_more, r"takes \(self\).*gone"),
    ("statistics", is_async, "the fault is async"),
    ("flush", sets_a_renamed_attribute, r"there is no self\._gone"),
    ("__init__", sets_one_after_construction, r"there is no self\._gone"),
    ("flush", has_a_stale_branch, r"there is no self\.statistics\.gone"),
]


@pytest.mark.parametrize(("method", "fault", "problem"), MISFITS + CRASHES)
def test_a_stale_plant_fails_by_name(method, fault, problem):
    plant = Plant(dagwatch.Producer, method, fault, frozenset())
    with pytest.raises(StalePlantError, match=f"{fault.__name__} on Producer.{method} .*{problem}"):
        check_plant(plant, most_seeds=1)


def test_a_plant_whose_target_is_bypassed_is_stale():
    class Unused(dagwatch.Producer):
        pass

    with pytest.raises(StalePlantError, match="reaches the target"):
        check_plant(Plant(Unused, "flush", changes_nothing, frozenset()), most_seeds=1)


@pytest.mark.parametrize(("method", "fault", "problem"), CRASHES)
def test_a_plant_that_crashes_does_not_count_as_caught(monkeypatch, method, fault, problem):
    monkeypatch.setitem(PLANTS, "stale", Plant(dagwatch.Producer, method, fault, frozenset()))
    with pytest.raises(StalePlantError, match=problem):
        hunt("stale")
