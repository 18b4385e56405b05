"""Writing JSON or Avro from parsed JSON, where text stands for what JSON cannot hold."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from ..._protocol.codes import SchemaType
from ..base import SchemaInfo
from . import avro_binary, definitions, json_text, scalars_in, scalars_out
from .misfits import MisfitError
from .reading_json import JAVA_DATES
from .shapes import DATETIMES, FLOATS, Convert, Shape, scalar
from .writing import Writing

_GIVEN_AS_TEXT = ("bytes", "uuid", "decimal", "date", "time", *DATETIMES, *FLOATS)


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
    from_text = scalars_in.from_json(shape, classic=False, lax=False)

    def parse(value: Any) -> Any:
        if type(value) is Decimal and shape.kind in FLOATS:
            if math.isinf(number := float(value)):
                raise MisfitError("is out of range")
            return number
        return from_text(value) if type(value) is str else value

    return parse


class _FromJson(Writing):
    """Builds the converters of a definition whose values are parsed JSON."""

    def _single(self, shape: Shape, target: Shape) -> Convert:
        # In JSON, Java writes these two otherwise than its definition says, and reads them so.
        if self._as_json and shape.name in JAVA_DATES:
            return scalar_reader(scalar("long"))
        if self._as_json and shape.kind in FLOATS:
            read = scalar_reader(shape)
            return lambda value: n if math.isfinite(n := read(value)) else json.dumps(n)
        parse, write = _parser(shape), super()._single(shape, target)
        return write if parse is scalars_in.same else lambda value: write(parse(value))
