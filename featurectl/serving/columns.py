"""Moves Python's values into and out of a request's columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from featurectl.errors import InputError

INT, FLOAT, STRING, BOOL, TIMESTAMP, VECTOR, LIST, MAP = range(1, 9)
FIELDS = {INT: "ints", FLOAT: "floats", STRING: "strings", BOOL: "bools", TIMESTAMP: "ints", VECTOR: "vectors"}
_PYTHON: dict[type, tuple[int, Any]] = {int: (INT, 0), float: (FLOAT, 0.0), str: (STRING, ""), bool: (BOOL, False)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def write_request(columns: Any, data: Any) -> None:
    """The client does not know the declared types, so values go as what they are, and the server converts them."""
    for name, given in _named(data):
        is_single = isinstance(given, str | bytes | bytearray | Mapping) or not isinstance(given, Iterable)
        is_single = is_single or getattr(given, "ndim", 1) == 0
        try:
            columns.add(name=str(name), broadcast=is_single, **_fields([given] if is_single else _listed(given)))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"column `{name}` cannot be sent: {error}", "correct its values, or leave it out"
            ) from None


def _named(data: Any) -> Iterable[tuple[Any, Any]]:
    """A table may have a name twice, which the server refuses."""
    # The second is pandas, whose columns need not fit Arrow's types.
    if isinstance(data, Mapping) or (hasattr(data, "iloc") and hasattr(data, "columns")):
        return list(data.items())
    if hasattr(data, "iloc") and data.index.inferred_type == "string":  # One row of such a table.
        return [(name, [value]) for name, value in data.items()]
    if hasattr(data, "__arrow_c_stream__"):
        with suppress(pa.ArrowException):  # One column alone has such a stream too.
            table = pa.table(data)
            return zip(table.column_names, table.columns, strict=True)
    if isinstance(data, Sequence) and all(isinstance(record, Mapping) for record in data):
        return [(name, [record.get(name) for record in data]) for name in dict.fromkeys(chain.from_iterable(data))]
    hint = "give a dict of lists, a list of dicts, or a pandas, Polars or Arrow table"
    raise InputError(f"the request cannot be of type {type(data).__name__}", hint)


def _listed(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = values.astype("datetime64[us]")
    for method in ("to_pylist", "tolist"):
        if hasattr(values, method):
            return list(getattr(values, method)())
    return list(values)


def _fields(values: list[Any]) -> dict[str, Any]:
    kinds = set(map(type, values))
    if len(kinds) > 1 or not kinds <= _PYTHON.keys():
        values = list(map(_plain, values))
        kinds = set(map(type, values))
    nulls = [value is None for value in values] if type(None) in kinds else []
    kinds.discard(type(None))
    if kinds == {int, float} and all(abs(value) <= 2**53 for value in values if type(value) is int):
        kinds = {float}
    if kinds == {list}:
        return {"type": VECTOR, **_vectors(values), "nulls": nulls}
    if kinds == {datetime}:
        micros = [(value - _EPOCH) // timedelta(microseconds=1) if value else 0 for value in values]
        return {"type": TIMESTAMP, "ints": micros, "nulls": nulls}
    for kind in kinds - {*_PYTHON, datetime, Decimal}:
        raise TypeError(f"no type of the language takes a {kind.__name__} here")
    if len(kinds) == 1 and (kind := kinds.pop()) in _PYTHON:
        code, zero = _PYTHON[kind]
        filled = [zero if value is None else value for value in values] if nulls else values
        if code != INT or -(2**63) <= min(filled) <= max(filled) < 2**63:
            return {"type": code, FIELDS[code]: filled, "nulls": nulls}
    # A mixed column goes as text, which the server reads as it would a file's.
    texts = ["" if v is None else str(int(v) if type(v) is float and v.is_integer() else v) for v in values]
    return {"type": STRING, "strings": texts, "nulls": nulls}


def _vectors(values: list[list[Any] | None]) -> dict[str, Any]:
    sizes = {len(value) for value in values if value is not None}
    if len(sizes) > 1 or not (size := sizes.pop()):
        raise ValueError("its lists are empty, or differ in length")
    numbers = list(chain.from_iterable(value or [0.0] * size for value in values))
    if set(map(type, numbers)) != {float}:
        numbers = [math.nan if number is None else number for number in map(_plain, numbers)]
        if not set(map(type, numbers)) <= {int, float}:
            raise TypeError("its lists hold more than numbers")
    return {"vectors": numbers, "vector_size": size}


def _plain(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value):
        return None
    if isinstance(value, Decimal) and value.is_nan():
        return None
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.time(), value.tzinfo or UTC)
    if isinstance(value, bytes | str):
        return value.decode() if isinstance(value, bytes) else str.__str__(value)
    return list(value) if isinstance(value, tuple) else value.isoformat() if isinstance(value, date) else value


def read_request(columns: Iterable[Any]) -> dict[str, Any]:
    request: dict[str, Any] = {}
    for column in columns:
        if column.name in request:
            raise _malformed(column, "is given twice")
        values = _values(column)
        if column.broadcast and len(values) != 1:
            raise _malformed(column, f"is broadcast, but has {len(values)} values")
        request[column.name] = values[0] if column.broadcast else values
    return request


def _values(column: Any) -> list[Any]:
    filled = [name for name in dict.fromkeys(FIELDS.values()) if len(getattr(column, name))]
    field = FIELDS.get(column.type) or (filled or ["ints"])[0]
    if filled not in ([], [field]):
        raise _malformed(column, f"has values in {' and '.join(filled)}, where only {field} may have them")
    values: list[Any] = getattr(column, field)[:]
    if field == "vectors" and values:
        size = column.vector_size
        if not size or len(values) % size:
            raise _malformed(column, f"has {len(values)} numbers, which is no multiple of its vector_size, {size}")
        values = [values[start : start + size] for start in range(0, len(values), size)]
    if column.type == TIMESTAMP:
        values = list(np.array(values, "datetime64[us]"))
    if len(column.nulls) not in (0, len(values)):
        raise _malformed(column, f"has {len(values)} values, but {len(column.nulls)} entries in nulls")
    return [None if null else v for v, null in zip(values, column.nulls, strict=True)] if column.nulls else values


def _malformed(column: Any, fault: str) -> InputError:
    return InputError(f"column `{column.name}` {fault}", "features.proto describes a column")
