"""Readers for the payloads that are one scalar: text, a truth value, a number or a time.

Their schemas have no definition, so the type alone decides how a payload is read. A payload may
have been encrypted, so no error here holds a part of it, not even as its `__context__`.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from struct import Struct
from typing import Any

from .._model.errors import DecodeError
from .._protocol.codes import SchemaType

INTEGERS = {
    SchemaType.INT8: Struct(">b"),
    SchemaType.INT16: Struct(">h"),
    SchemaType.INT32: Struct(">i"),
    SchemaType.INT64: Struct(">q"),
}
FLOATS = {SchemaType.FLOAT: Struct(">f"), SchemaType.DOUBLE: Struct(">d")}

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NANOSECONDS_IN_A_DAY = 86_400 * 10**9


def _read_text(payload: bytes) -> str:
    try:
        return payload.decode()
    except UnicodeDecodeError as error:
        position = error.start
    raise DecodeError(f"a STRING value is UTF-8, and this one is not, at byte {position}")


def _read_bool(payload: bytes) -> bool:
    if payload not in (b"\0", b"\1"):
        raise DecodeError("a BOOLEAN value is one byte, 0 or 1, and this one is not")
    return payload == b"\1"


def _wrong_size(kind: SchemaType, layout: Struct, payload: bytes) -> DecodeError:
    return DecodeError(
        f"a value of type {kind.name} has a length of {layout.size}, and this one of {len(payload)}"
    )


def _number_reader(kind: SchemaType, layout: Struct) -> Callable[[bytes], object]:
    size, unpack = layout.size, layout.unpack

    def read(payload: bytes) -> object:
        if len(payload) != size:
            raise _wrong_size(kind, layout, payload)
        return unpack(payload)[0]

    return read


def _time_reader(kind: SchemaType, build: Callable[..., Any]) -> Callable[[bytes], Any]:
    layout = TIME_LAYOUTS[kind]

    def read(payload: bytes) -> object:
        if len(payload) != layout.size:
            raise _wrong_size(kind, layout, payload)
        with suppress(OverflowError):
            return build(*layout.unpack(payload))
        raise DecodeError(f"the {kind.name} value is out of the range of Python's dates and times")

    return read


def _from_milliseconds(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


def _instant(seconds: int, nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(seconds=seconds, microseconds=nanoseconds // 1000)


def _local_date(days: int) -> date:
    return _EPOCH.date() + timedelta(days=days)


def _local_time(nanoseconds: int) -> time:
    if not 0 <= nanoseconds < _NANOSECONDS_IN_A_DAY:
        raise OverflowError
    return _instant(0, nanoseconds).time()


def _local_date_time(days: int, nanoseconds: int) -> datetime:
    return datetime.combine(_local_date(days), _local_time(nanoseconds))


# Java's Date, Time and Timestamp are all an instant, whatever their names suggest.
_TIMES: dict[SchemaType, Callable[..., Any]] = {
    SchemaType.DATE: _from_milliseconds,
    SchemaType.TIME: _from_milliseconds,
    SchemaType.TIMESTAMP: _from_milliseconds,
    SchemaType.INSTANT: _instant,
    SchemaType.LOCAL_DATE: _local_date,
    SchemaType.LOCAL_TIME: _local_time,
    SchemaType.LOCAL_DATE_TIME: _local_date_time,
}
TIME_LAYOUTS = dict.fromkeys(_TIMES, Struct(">q")) | {
    SchemaType.INSTANT: Struct(">qi"),
    SchemaType.LOCAL_DATE_TIME: Struct(">qq"),
}

SCALAR_READERS: dict[int, Callable[[bytes], object]] = {
    SchemaType.STRING: _read_text,
    SchemaType.BOOLEAN: _read_bool,
    **{kind: _number_reader(kind, layout) for kind, layout in (INTEGERS | FLOATS).items()},
    **{kind: _time_reader(kind, build) for kind, build in _TIMES.items()},
}
