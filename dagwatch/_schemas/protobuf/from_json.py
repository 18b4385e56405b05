"""Writes a Protobuf message from parsed JSON, in the form that `plain` reads it in.

That is not Protobuf's own JSON, which renames fields and has special forms for well-known types.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

from ..base import SchemaInfo
from ..models.from_json import scalar_reader
from ..models.misfits import MisfitError, as_misfit, quoted, wrong_type
from ..models.shapes import Convert, Shape, scalar
from .definitions import label_of
from .loading import load
from .parsing import make_limit

_KINDS = {
    FieldDescriptor.TYPE_BOOL: "boolean",
    FieldDescriptor.TYPE_STRING: "string",
    FieldDescriptor.TYPE_BYTES: "bytes",
    FieldDescriptor.TYPE_FLOAT: "float",
    FieldDescriptor.TYPE_DOUBLE: "double",
}
_ANY_INTEGER = Shape("long", "long", size=65)  # Protobuf itself checks the range of each type


def protobuf_writer(schema: SchemaInfo) -> Callable[[Any], bytes]:
    root, blanks = load(schema)
    message_class = message_factory.GetMessageClass(root)
    check_limit = make_limit(root, ValueError)

    def write(value: Any) -> bytes:
        _fill(message := message_class(), value, blanks)
        if unset := message.FindInitializationErrors():  # type: ignore[attr-defined]
            raise MisfitError("is missing, and is required").under(unset[0].rpartition(".")[2])
        check_limit(payload := message.SerializeToString())
        return payload

    return write


def _fill(message: Any, record: Any, blanks: Mapping[str, object]) -> None:
    if not isinstance(record, dict):
        raise wrong_type(record, "a dict")
    message.SetInParent()  # or an empty submessage would count as unset
    for name, value in record.items():
        if (field := message.DESCRIPTOR.fields_by_name.get(name)) is None:
            raise MisfitError(f"has the key {quoted(name)}, which the definition lacks")
        try:
            if value is not None:
                _set(message, field, value, blanks.get(name))
        except (ValueError, TypeError):
            raise MisfitError("is out of range").under(name) from None
        except Exception as error:
            raise as_misfit(error).under(name) from None


def _set(message: Any, field: Any, value: Any, blank: object) -> None:
    if label_of(field) == FieldDescriptor.LABEL_REPEATED:
        _extend(getattr(message, field.name), field, value)
        return
    if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
        raise MisfitError(f"is in one oneof with {quoted(other)}, so only one of them can be set")
    if field.message_type:
        _fill(getattr(message, field.name), value, {})
        return
    value = _scalar(field, value)
    # The type PROTOBUF does not say which fields share a oneof, and reads an unset one as its
    # blank. If that were written, it could displace the one that is set.
    if value != blank or str(value) == "-0.0" or label_of(field) == FieldDescriptor.LABEL_REQUIRED:
        setattr(message, field.name, value)


def _extend(container: Any, field: Any, items: Any) -> None:
    if field.message_type and field.message_type.GetOptions().map_entry:
        _update(container, field.message_type, items)
    elif not isinstance(items, list):
        raise wrong_type(items, "a list")
    elif field.message_type:
        for item in items:
            _fill(container.add(), item, {})
    else:
        container.extend([_scalar(field, item) for item in items])


def _update(container: Any, entry: Any, items: Any) -> None:
    if not isinstance(items, dict):
        raise wrong_type(items, "a dict")
    keys, values = entry.fields_by_number[1], entry.fields_by_number[2]
    for text, item in items.items():
        try:
            key = _scalar(keys, text if keys.type == keys.TYPE_STRING else json.loads(text))
        except (ValueError, MisfitError):
            raise MisfitError("has a key of the wrong type") from None
        if values.message_type:
            _fill(container[key], item, {})
        else:
            container[key] = _scalar(values, item)


def _scalar(field: Any, value: Any) -> Any:
    if field.enum_type and isinstance(value, str):
        if (member := field.enum_type.values_by_name.get(value)) is None:
            raise MisfitError(f"is no symbol of the enum {quoted(field.enum_type.name)}")
        return member.number
    return _reader(field.type)(value)


@cache
def _reader(field_type: int) -> Convert:
    return scalar_reader(scalar(_KINDS[field_type]) if field_type in _KINDS else _ANY_INTEGER)
