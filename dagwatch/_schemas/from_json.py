"""Encodes a value that is given as JSON by a schema that a broker has stored.

It is the reverse of `Auto`. Bytes are given as base64, dates and times in ISO 8601, and a key/value
pair as an object of `key` and `value`. A decimal is text or a number, and a float may be "NaN",
"Infinity" or "-Infinity".
"""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import Any, TypeAlias

from .._protocol.codes import SchemaType
from .auto import MAX_PAIR_DEPTH
from .base import SchemaInfo, type_name
from .models import from_json as models
from .models.json_text import loader
from .models.misfits import MisfitError, as_misfit
from .models.scalars_in import EPOCH
from .models.shapes import Shape, scalar
from .pairs import is_separated, join_pair, pair_schemas
from .protobuf.from_json import protobuf_writer
from .scalars import FLOATS, INTEGERS, TIME_LAYOUTS

Writer: TypeAlias = Callable[[Any], bytes]

# The checks name Python's types, which mean nothing to someone who writes JSON.
_WRONG_TYPE = re.compile(r"must be (.+), not (\w+)")
_IN_JSON = {
    "None": "null",
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "Decimal": "a decimal number",
    "str": "a string",
    "bytes": "a string of base64",
    "UUID": "a UUID in a string",
    **dict.fromkeys(["datetime", "date", "time"], "a string in ISO 8601"),
    **dict.fromkeys(["list", "a list"], "an array"),
    **dict.fromkeys(["dict", "a dict"], "an object"),
}


class JsonEncoder:
    """Turns lines of JSON into messages of one schema.

    Attributes:
        sets_key: Whether a line also holds its message's key, as that of a SEPARATED pair does.

    Raises:
        ValueError: Nothing can be written by that schema.
        ImportError: It is of the type AVRO, and fastavro is not installed.
    """

    def __init__(self, schema: SchemaInfo) -> None:
        self.sets_key = schema.type == SchemaType.KEY_VALUE and is_separated(schema)
        self._parse = loader(exact=True)
        try:
            parts = pair_schemas(schema) if self.sets_key else (schema,)
            self._writers = [_writer_of(part, len(parts) - 1) for part in parts]
        except ImportError:
            raise
        except MisfitError as misfit:
            raise ValueError(misfit.describe("it")) from None
        except Exception as error:  # the definition is another client's, and may be anything
            raise ValueError(f"it cannot be loaded: {str(error)[:200]}") from None

    def encode(self, line: bytes) -> tuple[bytes | None, bytes | None]:
        """Return the key, if the line holds one, and the value. `null` is a null message.

        Raises a ValueError that says what does not fit.
        """
        try:
            value = self._parse(line)
            if self.sets_key:
                return _write_parts(self._writers, value)
            return None, None if value is None else self._writers[0](value)
        except Exception as error:
            misfit = as_misfit(error)
            if types := _WRONG_TYPE.fullmatch(misfit.reason):
                expected, found = (_IN_JSON.get(name, name) for name in types.groups())
                misfit.reason = f"must be {expected}, not {found}"
            # The caller knows which line of its input this is.
            raise ValueError(misfit.describe("it").replace(" at line 1, ", " at ")) from None


def _writer_of(schema: SchemaInfo, depth: int) -> Writer:
    """Return the writer of a value that lies within `depth` pairs."""
    match schema.type:
        case SchemaType.JSON | SchemaType.AVRO:
            return models.record_writer(schema)
        case SchemaType.PROTOBUF | SchemaType.PROTOBUF_NATIVE:
            return protobuf_writer(schema)
        case SchemaType.KEY_VALUE:
            if depth >= MAX_PAIR_DEPTH or is_separated(schema):
                raise MisfitError("nests key/value pairs in a way that cannot be read")
            writers = [_writer_of(part, depth + 1) for part in pair_schemas(schema)]
            return lambda pair: join_pair(*_write_parts(writers, pair))
        case kind if kind in _SCALARS:
            shape, pack = _SCALARS[kind]
            check = models.scalar_reader(shape)
            return lambda value: pack(check(value))
    raise MisfitError(f"is of the type {type_name(schema.type)}, which dagwatch cannot write")


def _write_parts(writers: list[Writer], pair: Any) -> tuple[bytes | None, bytes | None]:
    if not isinstance(pair, dict) or pair.keys() != {"key", "value"}:
        raise MisfitError('must be a pair, as in {"key": ..., "value": ...}')

    def part(name: str, write: Writer) -> bytes | None:
        try:
            return None if pair[name] is None else write(pair[name])
        except Exception as error:
            raise as_misfit(error).under(name) from None

    return part("key", writers[0]), part("value", writers[1])


def _milliseconds(instant: datetime) -> tuple[int]:
    return ((instant - EPOCH) // timedelta(milliseconds=1),)


def _seconds_and_nanoseconds(instant: datetime) -> tuple[int, int]:
    return (instant - EPOCH) // timedelta(seconds=1), 1000 * instant.microsecond


def _days(day: date) -> tuple[int]:
    return (day.toordinal() - EPOCH.toordinal(),)


def _nanoseconds(of_day: time | datetime) -> tuple[int]:
    seconds = (of_day.hour * 60 + of_day.minute) * 60 + of_day.second
    return (1000 * (seconds * 10**6 + of_day.microsecond),)


def _time_writer(kind: SchemaType, numbers_of: Callable[[Any], tuple[int, ...]]) -> Writer:
    return lambda value: TIME_LAYOUTS[kind].pack(*numbers_of(value))


_TIMES: dict[SchemaType, tuple[str, Callable[[Any], tuple[int, ...]]]] = {
    SchemaType.DATE: ("instant", _milliseconds),
    SchemaType.TIME: ("instant", _milliseconds),
    SchemaType.TIMESTAMP: ("instant", _milliseconds),
    SchemaType.INSTANT: ("instant", _seconds_and_nanoseconds),
    SchemaType.LOCAL_DATE: ("date", _days),
    SchemaType.LOCAL_TIME: ("time", _nanoseconds),
    SchemaType.LOCAL_DATE_TIME: ("local-datetime", lambda at: _days(at) + _nanoseconds(at)),
}

_SCALARS: dict[int, tuple[Shape, Writer]] = {
    SchemaType.NONE: (scalar("bytes"), bytes),
    SchemaType.STRING: (scalar("string"), str.encode),
    SchemaType.BOOLEAN: (scalar("boolean"), lambda value: bytes([value])),
    SchemaType.FLOAT: (scalar("float"), FLOATS[SchemaType.FLOAT].pack),
    SchemaType.DOUBLE: (scalar("double"), FLOATS[SchemaType.DOUBLE].pack),
    **{
        kind: (Shape("long", "long", size=8 * layout.size), layout.pack)
        for kind, layout in INTEGERS.items()
    },
    **{kind: (scalar(name), _time_writer(kind, how)) for kind, (name, how) in _TIMES.items()},
}
