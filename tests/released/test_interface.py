"""Whatever a release offered is still offered. `record.py` says how a release is recorded."""

import dataclasses
from typing import Literal

import click
import pytest

import dagwatch
from tests.released.compare import RELEASES, find_breaks, read_record
from tests.released.interface import describe_command, describe_interface, describe_name


@pytest.fixture(scope="module")
def today():
    return describe_interface()


def test_the_first_release_is_recorded():
    assert "0.1.0-cc654c9" in RELEASES


@pytest.mark.parametrize("release", RELEASES)
def test_the_interface_of_a_release_is_still_there(release, today):
    breaks = find_breaks(read_record(release, "interface"), today)
    assert not breaks, "\n".join([f"Code written for {release} would break:", *breaks])


# The rest shows that the comparison tells a compatible change from one that is not.


def breaks_between(before, after, describe=describe_name):
    return find_breaks(dict(describe("it", before)), dict(describe("it", after)))


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, *, c=False, new=None: 0, []),
        (lambda a=None, b=1.0, c=False: 0, []),
        (lambda a, b=1: 0, ["it(c) is gone"]),
        (lambda z, b=1, *, c=False: 0, ["it(a) is gone", "it(z) is newly required"]),
        (lambda a, b=2, *, c=False: 0, ["it(b): default was 1, and is 2"]),
        (lambda a, b=1, *, c=0: 0, ["it(c): default was False, and is 0"]),
        (lambda a, new=0, b=1, *, c=False: 0, ["it(b): position was 1, and is 2"]),
        (lambda a, *, b=1, c=False: 0, ["it(b): position was 1, and is gone"]),
        (lambda a, /, b=1, *, c=False: 0, ["it(a): by_keyword was True, and is gone"]),
        (lambda a, b=1, *, c=False, new: 0, ["it(new) is newly required"]),
    ],
)
def test_a_change_of_arguments_is_named_unless_it_is_compatible(changed, expected):
    assert breaks_between(lambda a, b=1, *, c=False: 0, changed) == expected


def test_a_function_stays_async_and_keeps_its_choices():
    async def before(mode: Literal["a", "b"] | None): ...
    async def wider(mode: Literal["a", "b", "c"] | None): ...
    def broken(mode: Literal["a"] | None): ...

    assert breaks_between(before, wider) == []
    assert breaks_between(before, broken) == [
        "it: async was True, and is False",
        "it(mode): choices was ['a', 'b'], and is ['a']",
    ]


def test_a_change_inside_a_default_is_named():
    usual, slower = dagwatch.Backoff(), dagwatch.Backoff(maximum=60)
    assert breaks_between(lambda backoff=usual: 0, lambda backoff=slower: 0) == [
        "it(backoff): default: maximum was 30.0, and is 60"
    ]


def test_a_class_keeps_its_fields_members_and_public_bases():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Before(dagwatch.Event):
        reason: str = ""

        @property
        def age(self): ...

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class After:
        topic: str
        source: str

        def age(self): ...

    assert breaks_between(Before, After) == [
        "it: bases was ['dagwatch.Event'], and is []",
        "it(reason) is gone",
        "it.age: kind was 'attribute', and is 'method'",
        "it.reason is gone",
    ]


def program(*flags, name="run", **options):
    usual = {"type": click.IntRange(1, 9), "default": 1, "envvar": "COUNT"}
    count = click.Option(flags or ["--count", "-n"], **usual | options)
    return click.Group(commands=[click.Command(name, params=[count])])


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (program("--count", "-n", "--number", type=int), None),
        (program(name="go"), "$ it run is gone"),
        (program("--number"), "$ it run --count is gone"),
        (program("--count"), "$ it run --count: spellings was ['--count', '-n'], and is ['--c"),
        (program(default=2), "$ it run --count: default was 1, and is 2"),
        (program(envvar=None), "$ it run --count: environment was ['COUNT'], and is gone"),
        (program(type=click.IntRange(1, 8)), "$ it run --count: highest was 9, and is 8"),
        (program(required=True), "$ it run --count is newly required"),
    ],
)
def test_a_change_of_a_command_is_named_unless_it_is_compatible(changed, expected):
    breaks = breaks_between(program(), changed, describe_command)
    assert any(each.startswith(expected) for each in breaks) if expected else breaks == []
