"""Compares a column of times with a bound, in SQL, however the database keeps those times.

A comparison may let too many rows through, and never too few: each row's time is read again once it has been fetched.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

from featurectl.compiler import times
from featurectl.compiler.types import TIMESTAMP
from featurectl.formats import epochs
from featurectl.formats.convert import Raw
from featurectl.formats.values import BadValue, epoch_unit, read_value
from featurectl.sync.sql.drivers import Driver

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_JULIAN_EPOCH = 2_440_587.5
_STARTS_WITH_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class StampColumn:
    """A column of times, as the database can compare it."""

    column: str
    sql: str
    """Its value, which is null if the database cannot tell."""
    newest: int | None
    bound: Callable[[int], str] | None
    """Gives the SQL for a value that is no later than a time. It is None if the values do not sort as their times."""
    time_of: Callable[[Any], int]
    """Gives the time that a value of `sql` stands for."""
    is_exact: bool = False
    """Whether `bound` is close enough to count rows by."""

    def since(self, time: int) -> str:
        """Returns the SQL test that a row may be of this time or later."""
        return f"{self.sql} >= {self.bound(time)}" if self.bound else f"{self.sql} IS NOT NULL"


def stamp_column(driver: Driver, relation: str, column: str) -> StampColumn:
    """Looks at the greatest value of a column, to learn how it keeps its times."""
    if driver.is_sqlite:
        seconds = _sqlite_seconds(column)
        greatest = first_value(driver, f"SELECT max({seconds}) FROM {relation}")
        newest = None if greatest is None else _from_seconds(greatest)
        return StampColumn(column, seconds, newest, _as_seconds, _from_seconds, is_exact=True)
    greatest = first_value(driver, f"SELECT max({column}) FROM {relation}")
    try:
        newest = _time_of(greatest)
    except BadValue:
        newest = None
    return StampColumn(
        column, column, newest, _bound_like(greatest, driver), _time_of, is_exact=not isinstance(greatest, str)
    )


def first_value(driver: Driver, query: str) -> Any:
    """Returns the result of a query that has one row and one column."""
    return first_row(driver, query)[0]


def first_row(driver: Driver, query: str) -> tuple[Any, ...]:
    """Returns the result of a query that has one row."""
    [row] = [row for columns in driver.batches(query) for row in zip(*map(_listed, columns), strict=True)]
    return row


def _listed(column: Raw) -> list[Any]:
    values: list[Any] = column if isinstance(column, list) else column.to_pylist()
    return values


def _time_of(value: Any) -> Any:
    return read_value(value, TIMESTAMP)


def _as_seconds(time: int) -> str:
    return f"{time / times.SECOND:.3f}"


def _from_seconds(seconds: float) -> int:
    return round(float(seconds) * 1_000) * 1_000


def _sqlite_seconds(column: str) -> str:
    """Returns the SQL for a time in seconds. One column may have text in several spellings and zones, and numbers."""
    return f"""(CASE
        WHEN typeof({column}) = 'text' AND {column} GLOB '[0-9][0-9][0-9][0-9]-*'
            THEN round((julianday({column}) - {_JULIAN_EPOCH}) * 86400, 3)
        WHEN typeof({column}) NOT IN ('integer', 'real') THEN NULL
        WHEN {column} >= {epochs.FIRST_MILLIS} THEN round({column} / 1000.0, 3)
        WHEN {column} >= {epochs.FIRST_SECONDS} THEN round({column}, 3)
    END)"""


def _bound_like(example: Any, driver: Driver) -> Callable[[int], str] | None:
    if isinstance(example, datetime):
        zone = UTC if example.tzinfo else None
        return lambda time: driver.literal(_moment(time).replace(tzinfo=zone))
    if isinstance(example, date):
        return lambda time: driver.literal(_moment(time).date())
    if isinstance(example, str):
        # Such text sorts by its date, which is that of its own zone.
        return (lambda time: f"'{_moment(time - times.DAY).date()}'") if _STARTS_WITH_DATE.match(example) else None
    unit = epoch_unit(example)
    if unit is None:
        return None
    return lambda time: str(time // epochs.to_micros(1, unit))


def _moment(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=max(time, times.EARLIEST))
