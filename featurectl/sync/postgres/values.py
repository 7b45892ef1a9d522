"""Turns rows of PostgreSQL's texts into a Frame. The snapshot and the stream both come through here.

Most texts mean the same to `formats/`, which converts them as it would a file's. The others are rewritten first.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from featurectl.compiler.plan import Source
from featurectl.formats.fields import given_columns
from featurectl.formats.frames import Frame, PerRow, frame_of
from featurectl.sync.postgres.table import Table, TableColumn

CHUNK_ROWS = 50_000
CHUNK_BYTES = 16 << 20
"""With `CHUNK_ROWS`, how much is kept in memory before it is passed on."""
_BOOL = 16
_MONEY = 790
_PADDED_TEXT = 1042
REWRITTEN_TYPES = frozenset({_BOOL, _MONEY, _PADDED_TEXT})
"""The OIDs of the types whose texts are rewritten, whatever they are declared as."""


def columns_of(table: Table, rows: Sequence[Sequence[str | None]]) -> dict[str, list[Any]]:
    """Returns the values of at least one row, by the names that the source reads them under."""
    columns: dict[str, list[Any]] = {}
    for column, texts in zip(table.columns, zip(*rows, strict=True), strict=True):
        rewrite = _rewriter(table, column)
        columns[column.declared_as] = [text and rewrite(text) for text in texts] if rewrite else list(texts)
    return columns


def frame_of_columns(source: Source, columns: dict[str, list[Any]]) -> Frame:
    """Returns the Frame of such values, among which some may have been converted already."""
    return frame_of({name: _raw(values) for name, values in columns.items()}, "the table", given_columns(source))


def _raw(values: list[Any]) -> pa.Array | PerRow:
    is_text = set(map(type, values)) <= {str, type(None)}
    return pa.array(values, pa.string()) if is_text else PerRow(values)


def _rewriter(table: Table, column: TableColumn) -> Callable[[str], str | None] | None:
    if column.base_type == _BOOL:
        return {"t": "true", "f": "false"}.get
    if column.base_type == _MONEY:
        return partial(_money, table.money_scale)
    if column.base_type == _PADDED_TEXT:
        return _unpadded
    declared = {reader.type.kind for reader in column.readers}
    if "vector" in declared and column.item_type:
        return _array_as_json
    return _finite_time if "timestamp" in declared else None


def _money(scale: int, text: str) -> str:
    """Returns an amount as a number. In any locale, its text has every digit of the fraction."""
    digits = re.sub(r"[^0-9]", "", text)
    sign = "-" if "-" in text or "(" in text else ""
    return f"{sign}{digits[:-scale]}.{digits[-scale:]}" if scale else sign + digits


def _unpadded(text: str) -> str:
    return text.rstrip(" ")


def _array_as_json(text: str) -> str:
    """Returns an array of numbers as JSON's. One that does not count from 1 starts with its bounds, as `[0:1]=`."""
    return text.rpartition("=")[2].replace("{", "[").replace("}", "]").replace("NULL", "null")


def _finite_time(text: str) -> str | None:
    """Returns None for a time that is infinite, as an infinite float is null too."""
    return None if text in ("infinity", "-infinity") else text
