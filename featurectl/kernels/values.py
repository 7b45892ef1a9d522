"""Reads one value, as a user may give it, as one of the language's types. `convert.py` does the same in bulk."""

import json
import math
import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from featurectl.compiler import times
from featurectl.compiler.types import INT, INT_MAX, INT_MIN, STRING, Type
from featurectl.kernels.columns import MAX_BLOB

NULL_WORDS = ("", "NA", "null", "NULL", "NaN", "nan")
"""Text that is null in a column of any type but string."""
BOOL_WORDS = {"true": True, "false": False, "t": True, "f": False, "yes": True, "no": False, "1": True, "0": False}
# As seconds or as milliseconds, these bounds are both 3 March 1973, so the two ranges do not overlap.
FIRST_EPOCH_SECONDS, FIRST_EPOCH_MILLIS = 10**8, 10**11
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
# Python takes any character between the date and the time, and a fraction after the hour for one of a second.
_TIME = re.compile(r"\d{4}-?\d\d-?\d\d([T ]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)? ?(Z|[+-]\d\d(:?\d\d)?)?)?", re.ASCII)
_DATE_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d([0-5]\d)?")
_NOT_FINITE = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)


class BadValue(Exception):
    """Its text completes the sentence "The value ..."."""


def read_value(value: Any, type_: Type) -> Any:
    """A bool, int, float, str, time in microseconds, list of floats, or None."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise BadValue("is not UTF-8 text") from None
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else _time(value.astype("datetime64[us]").item(), type_)
    if isinstance(value, np.generic) and not isinstance(value, np.timedelta64):  # That may give a bare count.
        value = value.item()
    if isinstance(value, str) and type_ != STRING:
        value = value.strip()
        if value in NULL_WORDS:
            return None
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Decimal) and value.is_snan():  # `math` raises on it.
        return None
    if isinstance(value, float | Decimal) and not math.isfinite(value):
        return None
    return _READERS[type_.kind](value, type_)


def _number(value: Any, wanted: str) -> int | float | Decimal:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        try:
            return Decimal(value)
        except InvalidOperation:
            raise BadValue("is too large") from None
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return value
    raise BadValue(f"is not {wanted}")


def _int(value: Any, type_: Type) -> int:
    number = _number(value, "an int")
    if not INT_MIN <= number <= INT_MAX:
        raise BadValue("does not fit in a 64-bit int")
    if number != int(number):
        raise BadValue("is not a whole number")
    if isinstance(number, float) and abs(number) > 2**53:
        raise BadValue("is a float too large to hold an int exactly")
    return int(number)


def _float(value: Any, type_: Type) -> float | None:
    if isinstance(value, str) and _NOT_FINITE.fullmatch(value):
        return None
    number = float(Decimal(_number(value, "a float")))
    return number if math.isfinite(number) else None


def _bool(value: Any, type_: Type) -> bool:
    if isinstance(value, str) and value.lower() in BOOL_WORDS:
        return BOOL_WORDS[value.lower()]
    if isinstance(value, int | float) and value in (0, 1):
        return bool(value)
    raise BadValue("is not true or false")


def _string(value: Any, type_: Type) -> str:
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    if isinstance(value, float | Decimal) and -(2**53) <= value <= 2**53 and value == int(value):
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(Decimal(value))
    if not isinstance(value, str):
        raise BadValue(f"is a {type(value).__name__}, not a string")
    try:
        if len(value.encode()) > MAX_BLOB:
            raise BadValue(f"is longer than {MAX_BLOB:,} bytes")
    except UnicodeEncodeError:
        raise BadValue("is not valid Unicode") from None
    return str.__str__(value)


def _time(value: Any, type_: Type) -> int:
    if type_.kind != "timestamp":
        raise BadValue(f"is a time, where the type is {type_}")
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        text = value.upper().removesuffix(" UTC")
        try:
            value = datetime.fromisoformat(text if _TIME.fullmatch(text) else "")
        except ValueError:
            raise BadValue("is not a time such as 2024-01-31T12:00:00Z") from None
    if isinstance(value, date):
        micros = times.to_micros(value if isinstance(value, datetime) else datetime.fromisoformat(value.isoformat()))
    else:
        micros = _epoch(_number(value, "a time"))
    if not times.EARLIEST <= micros <= times.LATEST:
        raise BadValue("is not a time in the years 1 to 9999")
    return micros


def _epoch(number: int | float | Decimal) -> int:
    if not -(10**15) < number < 10**15:
        raise BadValue("is too large for epoch seconds or milliseconds")
    if _DATE_DIGITS.fullmatch(str(number)):
        raise BadValue("could be epoch milliseconds or a date, so must be written such as 2024-01-31T12:00:00Z")
    if not -FIRST_EPOCH_MILLIS < number < FIRST_EPOCH_MILLIS:
        return round(Decimal(number) * 1_000)
    if number >= FIRST_EPOCH_SECONDS:
        return round(Decimal(number) * times.SECOND)
    raise BadValue(
        "could be seconds, milliseconds or a date, so must be written as a time such as 2024-01-31T12:00:00Z"
    )


def _vector(value: Any, type_: Type) -> list[float] | None:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadValue("is not a vector such as [0.1, 0.2]") from None
    items: Any = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not all(
        item is None or (isinstance(item, int | float | np.number) and not isinstance(item, bool)) for item in items
    ):
        raise BadValue("is not a list of numbers")
    numbers: list[Any] = list(items)
    if len(items) != type_.size:
        raise BadValue(f"has {len(items)} numbers, where the type is {type_}")
    floats = [math.nan if item is None or abs(item) > _LARGEST_FLOAT32 else float(item) for item in numbers]
    return floats if all(map(math.isfinite, floats)) else None


def _collection(value: Any, type_: Type) -> list[Any]:
    """As a training set has it in any frame or file. A map becomes its pairs."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
        if type_.item and type_.kind == "list" and isinstance(items, list | tuple | np.ndarray):
            return [read_value(item, type_.item) for item in items]
        if type_.item and type_.kind == "map":
            pairs = (
                items.items() if isinstance(items, dict) else (p.values() if isinstance(p, dict) else p for p in items)
            )
            read = [(read_value(key, type_.item), read_value(count, INT)) for key, count in pairs]
            # Saved from pandas, a map is a struct of every row's items, with null for those that this row lacks.
            if all(key is not None for key, _ in read):
                return [(key, count) for key, count in read if count is not None]
    except (ValueError, TypeError, RecursionError, BadValue):
        pass
    raise BadValue(f"is not a {type_}")


_READERS: dict[str, Callable[[Any, Type], Any]] = {
    "int": _int,
    "float": _float,
    "bool": _bool,
    "string": _string,
    "timestamp": _time,
    "vector": _vector,
    "list": _collection,
    "map": _collection,
}
