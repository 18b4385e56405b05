"""Writing JSON or Avro from parsed JSON, where text stands for what JSON cannot hold."""

import json
import math
from base64 import b64decode
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from ..._protocol.codes import SchemaType
from ..base import SchemaInfo
from . import avro_binary, definitions, json_text, scalars_in, scalars_out
from .misfits import MisfitError, as_misfit, wrong_type
from .reading_json import JAVA_DATES
from .shapes import DATETIMES, FLOATS, INTEGERS, Convert, Field, Shape, scalar
from .writing import Writing

_GIVEN_AS_TEXT = ("bytes", "uuid", "decimal", "date", "time", *DATETIMES, *FLOATS)
# Of a union's branches, the first of these kinds that fits takes a value of that type.
_PREFERRED: dict[type, tuple[str, ...]] = {
    str: ("enum", "string"),
    int: (*INTEGERS, "double"),
    float: ("double",),
    Decimal: ("double", "float"),
}


def record_writer(schema: SchemaInfo) -> Callable[[Any], bytes]:
    """Return the function that checks a value against a JSON or Avro definition, and writes it."""
    shape, as_json = definitions.parse(schema.definition), schema.type == SchemaType.JSON
    convert = _FromJson(as_json=as_json).converter(shape, shape)
    dump = json_text.dump if as_json else avro_binary.dumper(shape)
    return lambda value: dump(convert(value))


def scalar_reader(shape: Shape) -> Convert:
    """Return the function that checks a value that holds no others, and gives it as Python's."""
    parse, check = _parser(shape), scalars_out.converter(shape, shape, as_json=False)
    assert check is not None

    def read(given: Any) -> Any:
        check(value := parse(given))
        return value

    return read


def _parser(shape: Shape) -> Convert:
    """Convert text and fractions. The rest is left to the writer's checks, as defaults must be."""
    if shape.kind not in _GIVEN_AS_TEXT:
        return scalars_in.same
    lenient = scalars_in.from_json(shape, classic=False, lax=False)
    from_text = _base64 if shape.kind == "bytes" else lenient

    def parse(value: Any) -> Any:
        if type(value) is Decimal and shape.kind in FLOATS:
            if math.isinf(number := float(value)):
                raise MisfitError("is out of range")
            return number
        return from_text(value) if type(value) is str else value

    return parse


def _base64(text: str) -> bytes:
    """Insist on the padding and the standard alphabet, without which most words would pass."""
    try:
        return b64decode(text, validate=True)
    except ValueError:
        raise MisfitError("is not base64, with padding and the characters + and /") from None


def _candidates(branches: list[Shape], value: Any) -> list[Shape]:
    """Leave out the records whose fields suit an object less well than another record's do."""
    if type(value) is not dict:
        return branches
    records = [each for each in branches if each.kind == "record"]
    best = (
        [each for each in records if each.field_names == value.keys()]
        or [each for each in records if each.field_names >= value.keys()]
        or records
    )
    return best + [each for each in branches if each.kind != "record"]


def _label(branch: Shape) -> str:
    """Return what Avro's own JSON calls a branch."""
    return branch.name or branch.base


def _choose(fits: dict[Shape, Any], value: Any) -> Any:
    """Return what is written for the preferred branch, or refuse to guess."""
    for kind in _PREFERRED.get(type(value), ()):
        if preferred := {branch: each for branch, each in fits.items() if branch.kind == kind}:
            fits = preferred
            break
    first, *others = fits.values()
    if any(other != first for other in others):
        one, other, *_ = (json.dumps(_label(branch)[:80]) for branch in fits)
        raise MisfitError(
            f"could be {one} or {other} of its union; say which, as in {{{one}: ...}}"
        )
    return first


class _FromJson(Writing):
    """Builds the converters of a definition whose values are parsed JSON."""

    def _union(self, shape: Shape, target: Shape) -> Convert:
        """Choose the branch that a value can only mean, or that `{"its name": value}` names."""
        if len(branches := shape.branches) < 2:
            return super()._union(shape, target)
        writers = {branch: self.converter(branch, branch) for branch in branches}
        by_label = {_label(branch): branch for branch in branches}

        def write(branch: Shape, value: Any) -> Any:
            written = writers[branch](value)
            return written if self._as_json else (branch.tag, written)

        def convert(value: Any) -> Any:
            if value is None and shape.nullable:
                return None if self._as_json else ("null", None)
            fits, failure = {}, None
            for branch in _candidates(branches, value):
                try:
                    fits[branch] = write(branch, value)
                except Exception as error:
                    misfit = as_misfit(error)
                    if not failure and (misfit.kind is not TypeError or misfit.is_of_a_field):
                        failure = misfit
            if fits:
                return _choose(fits, value)
            if type(value) is dict and len(value) == 1 and by_label.keys() >= value.keys():
                [(label, named)] = value.items()
                return write(by_label[label], named)
            raise failure or wrong_type(value, "one of the types of its union")

        return convert

    def _step(self, field: Field | None, defined: Field, cls: Any) -> tuple[str, Convert, Convert]:
        name, get, write = super()._step(field, defined, cls)
        if len(defined.shape.branches) < 2:
            return name, get, write
        # A default leaves nothing to choose, since it is of the first branch that it fits.
        write_default = super()._union(defined.shape, defined.shape)
        return name, lambda r: (write if name in r else write_default)(get(r)), scalars_in.same

    def _single(self, shape: Shape, target: Shape) -> Convert:
        # In JSON, Java writes these two otherwise than its definition says, and reads them so.
        if self._as_json and shape.name in JAVA_DATES:
            return scalar_reader(scalar("long"))
        if self._as_json and shape.kind in FLOATS:
            read = scalar_reader(shape)
            return lambda value: n if math.isfinite(n := read(value)) else json.dumps(n)
        parse, write = _parser(shape), super()._single(shape, target)
        return write if parse is scalars_in.same else lambda value: write(parse(value))
