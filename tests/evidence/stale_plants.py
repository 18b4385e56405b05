"""Tells a planted fault that still fits the client from one that a change has made stale.

A plant names private parts of the client. When they are renamed, moved or bypassed, the plant may
do nothing, or it may crash, which looks like a fault that the simulation has caught. A plant fits
if all of these hold:

- Its target is a function or a property, and its fault takes the same arguments.
- A run of the simulation calls or reads the target.
- Each attribute that the fault reads or sets on an argument is there, even in a branch not taken.
- The run meets none of the errors that a wrong name or a wrong call raises.
"""

import ast
import inspect
import itertools
import operator
import re
import textwrap
import traceback
from contextlib import contextmanager, suppress

from .seeds import failure_of

_MISTAKES = (AttributeError, NameError, TypeError)
_MISTAKE_IN_TEXT = re.compile(rf"\b({'|'.join(kind.__name__ for kind in _MISTAKES)})\b.*")
_MOST_SEEDS_TO_REACH = 100


class StalePlantError(Exception):
    def __init__(self, plant, problem):
        target = f"{plant.owner.__name__}.{plant.method}"
        super().__init__(f"the plant {plant.fault.__name__} on {target} is stale: {problem}")


def seeds_for(plant, first=0):
    """The seeds that draw all that the plant needs, without end."""
    draw_plan = plant.scenario.draw_plan
    return (seed for seed in itertools.count(first) if plant.needs <= draw_plan(seed).features)


def check_plant(plant, most_seeds=_MOST_SEEDS_TO_REACH):
    """Raise `StalePlantError` unless the plant fits. It runs seeds only until that is shown."""
    watched = WatchedPlant(plant)
    for seed in itertools.islice(seeds_for(plant), most_seeds):
        watched.failure_of(seed)
        if watched.is_reached and not watched.attributes_not_found:
            return
    if not watched.is_reached:
        raise StalePlantError(plant, f"none of {most_seeds} seeds reaches the target")
    missing = ", ".join(sorted(watched.attributes_not_found))
    raise StalePlantError(plant, f"there is no {missing}")


class WatchedPlant:
    """Runs seeds with a plant in place, and notes what becomes of the plant in them."""

    def __init__(self, plant):
        _check_target(plant)
        self.is_reached = False
        self.attributes_not_found = _attributes_used_by(plant.fault)
        self._plant, self._mistakes = plant, []

    def failure_of(self, seed):
        """What that seed's run raises, or None. A crash of the plant raises `StalePlantError`."""
        run = self._plant.scenario(seed)
        with self._plant._replace(fault=self._call_fault).planted():
            error = failure_of(run)
        if self._mistakes:
            mistake = self._mistakes[0]
            raise StalePlantError(self._plant, f"seed {seed} met {mistake!r}") from mistake
        # A result of the wrong type crashes the caller instead. The client may wrap or log that
        # error, and the run then fails one of its checks, so only the text still tells.
        report = "\n".join([*run.problems, *(traceback.format_exception(error) if error else ())])
        if found := _MISTAKE_IN_TEXT.search(report):
            raise StalePlantError(self._plant, f"seed {seed} met {found[0]}") from error
        return error

    def _call_fault(self, true, *arguments, **options):
        def construct_and_look(*given, **named):
            true(*given, **named)
            self._look_for_attributes(true, *arguments, **options)

        self.is_reached = True
        with self._noting_mistakes():
            # Look before the fault runs, since its own assignment would create an attribute.
            if self._plant.method == "__init__":
                return self._plant.fault(construct_and_look, *arguments, **options)
            self._look_for_attributes(true, *arguments, **options)
            result = self._plant.fault(true, *arguments, **options)
        return self._await_fault(result) if inspect.iscoroutine(result) else result

    async def _await_fault(self, coroutine):
        with self._noting_mistakes():
            return await coroutine

    @contextmanager
    def _noting_mistakes(self):
        try:
            yield
        except _MISTAKES as mistake:
            self._mistakes.append(mistake)
            raise

    def _look_for_attributes(self, *arguments, **options):
        for path in list(self.attributes_not_found):
            call = inspect.signature(self._plant.fault).bind(*arguments, **options)
            call.apply_defaults()
            parameter, _, attributes = path.partition(".")
            # One call that has it is enough, since a part of the path can be None in others.
            with suppress(AttributeError):
                operator.attrgetter(attributes)(call.arguments[parameter])
                self.attributes_not_found.remove(path)


def _check_target(plant):
    target = inspect.getattr_static(plant.owner, plant.method, None)
    if target is None:
        raise StalePlantError(plant, "the target does not exist")
    function = target.fget if isinstance(target, property) else target
    if not inspect.isfunction(function):
        raise StalePlantError(plant, f"the target is {target!r}, not a function or a property")
    if inspect.iscoroutinefunction(plant.fault) and not inspect.iscoroutinefunction(function):
        raise StalePlantError(plant, "the fault is async, and the target is not")
    theirs, ours = inspect.signature(function), inspect.signature(plant.fault)
    by_position, by_name = [], {}
    for name, parameter in theirs.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            by_name[name] = None
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            by_position.append(None)
    try:
        ours.bind(target, *by_position, **by_name)
    except TypeError as error:
        names = ", ".join(theirs.parameters)
        raise StalePlantError(plant, f"the target takes ({names}): {error}") from None


def _attributes_used_by(fault):
    """The dotted paths in its source that begin at a parameter, such as "self.state.position"."""
    parameters = inspect.signature(fault).parameters
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(fault))))
    paths = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    return {
        path
        for path in paths
        if re.fullmatch(r"[\w.]+", path) and path.partition(".")[0] in parameters
    }
