"""Making a model from parsed JSON.

Nothing makes a writer's JSON agree with its definition, so the model's shape says what to expect,
and each value is checked. The definition serves to tell a null that Java has left out from a field
that the writer does not have.
"""

from collections.abc import Callable
from typing import Any

from . import classes, scalars_in
from .misfits import MisfitError, OverLimitError
from .reading import Reading, Step, container, default_of, finishing, step
from .scalars_in import same, unexpected
from .shapes import DATETIMES, FLOATS, INTEGERS, NO_DEFAULT, Convert, Field, Shape
from .unions import best_branches, tags, unknown_record_error, unknown_records

UNKNOWN = Shape("unknown", "unknown")
"""Stands in for a writer's type where its definition says nothing of use."""

JAVA_DATES = ("java.util.Date", "java.sql.Date", "java.sql.Timestamp")
_NATIVE = ("null", "boolean", "string", "array", "map", "union", "record", *INTEGERS, *FLOATS)


def needs_exact_numbers(shape: Shape) -> bool:
    return any(each.kind in ("decimal", *DATETIMES) for each in shape.reachable())


def _null() -> None:
    return None


class JsonReading(Reading):
    """`classic` says that pulsar-client wrote the JSON."""

    def __init__(self, *, classic: bool) -> None:
        super().__init__()
        self._classic = classic
        self._needs_definition = False  # the writer's, which pydantic's parser does not know

    def pydantic_can_read(self, model: Shape) -> bool:
        """Whether pydantic's own parser either agrees with the converter just built, or fails."""
        return not self._needs_definition and all(map(_is_native, model.reachable()))

    def converter(self, written: Shape, shape: Shape) -> Convert:
        read = self._converter(written, shape)
        if unknown := unknown_records(written, shape):
            self._needs_definition = True
            return _refusing_records(unknown, written, read)
        return read

    def _converter(self, written: Shape, shape: Shape) -> Convert:
        if shape.kind != "union":
            return self._single(written, shape, lax=shape.validated)
        if len(shape.branches) == 1:
            read = self._converter(written, shape.branches[0])
        else:
            read = self._union(written, shape)
        if read is same or not shape.nullable:
            return finishing(shape, read)
        return finishing(shape, lambda value: None if value is None else read(value))

    def _single(self, written: Shape, shape: Shape, lax: bool) -> Convert:
        if shape.kind in DATETIMES and any(each.name in JAVA_DATES for each in written.branches):
            return finishing(shape, scalars_in.from_java_date)
        if shape.kind not in ("record", "array", "map"):
            return finishing(shape, scalars_in.from_json(shape, classic=self._classic, lax=lax))
        alike = [each for each in written.branches if each.kind == shape.kind]
        written = best_branches(shape, alike)[0] if alike else UNKNOWN
        if shape.kind == "record":
            return self._record(written, shape)
        read = self.converter(written.items if alike else UNKNOWN, shape.items)
        return finishing(shape, container(shape, read))

    def _union(self, written: Shape, union: Shape) -> Convert:
        """Choose a branch by a look at the value alone. To try each would take exponential time."""
        readers = {member: self._single(written, member, lax=False) for member in union.branches}
        array = next((read for member, read in readers.items() if member.kind == "array"), None)
        objects = [
            (tags(member), member.field_names, member.kind == "map", read)
            for member, read in readers.items()
            if member.kind in ("record", "map")
        ]
        simple = [member for member in readers if member.kind not in ("record", "map", "array")]
        order = ("boolean", "string", *INTEGERS, *FLOATS)
        simple.sort(key=lambda each: order.index(each.kind) if each.kind in order else len(order))

        def convert(value: Any) -> Any:
            if type(value) is list and array:
                return array(value)
            if type(value) is dict and objects:
                return min(objects, key=lambda each: _unlikeness(value, *each[:3]))[3](value)
            for member in simple:
                try:
                    return readers[member](value)
                except MisfitError:
                    continue
            raise unexpected(value, "a value of one of the types of its union")

        return convert

    def _plain_fields(self, written: Shape) -> Callable[[str, Any], Any]:
        return lambda _, value: value

    def _step(self, field: Field, written: Field | None, plain: bool) -> Step:
        read = self.converter(written.shape if written else UNKNOWN, field.shape)
        if field.has_before_validator and read is not same:
            read = _or_as_written(read)
        if written and left_out_if_null(written) and field.shape.nullable:
            self._needs_definition |= field.default is not None and field.default is not NO_DEFAULT
            return step(field, read, _null)
        return step(field, read, default_of(field, plain))


def _refusing_records(unknown: list[Shape], written: Shape, read: Convert) -> Convert:
    """Refuse an object that has exactly the fields of an unknown record, and of no known one."""
    by_fields = {record.field_names: record for record in unknown}
    for known in {*written.branches} - {*unknown}:
        by_fields.pop(known.field_names, None)

    def convert(value: Any) -> Any:
        if type(value) is dict and (record := by_fields.get(frozenset(value))):
            raise unknown_record_error(record)
        return read(value)

    return convert


def _or_as_written(read: Convert) -> Convert:
    """Leave to the field's validator what cannot be converted, such as a date in a local form."""

    def convert(value: Any) -> Any:
        try:
            return read(value)
        except MisfitError as misfit:
            # pydantic would keep an error for each wrong item of an array or an object.
            if isinstance(misfit, OverLimitError) or type(value) in (list, dict):
                raise
        return value

    return convert


def left_out_if_null(field: Field) -> bool:
    return field.shape.nullable and (field.default is None or field.default is NO_DEFAULT)


def _unlikeness(
    value: dict[str, Any], literals: dict[str, list[Any]], names: frozenset[str], is_map: bool
) -> tuple[int, ...]:
    wrong_tag = any(name in value and value[name] not in literals[name] for name in literals)
    shared = len(value.keys() & names)
    unknown = 0 if is_map else len(value) - shared
    return wrong_tag, unknown, is_map, len(names) - shared


def _is_native(shape: Shape) -> bool:
    if shape.kind not in _NATIVE or shape.dump or shape.load or len(shape.branches) > 1:
        return False
    if shape.kind != "record":
        return True
    if not (shape.cls and classes.is_base_model(shape.cls)):
        return False
    return (
        classes.config(shape.cls).get("extra") in (None, "ignore")
        and len(shape.fields) == len(classes.attributes(shape.cls))
        and all(field.name == field.keyword for field in shape.fields)
    )
