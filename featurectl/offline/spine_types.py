"""The types of a spine's own columns, in a file that states none. Each fits all of its column."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from featurectl.compiler.plan import Column
from featurectl.compiler.types import FLOAT, INT
from featurectl.errors import InputError, suggest_renaming
from featurectl.kernels.columns import whole
from featurectl.kernels.convert import Raw
from featurectl.offline.readers.base import Reader
from featurectl.offline.spelling import looks
from featurectl.offline.spelling.texts import text_of

MEND = "correct the value, or drop the row"


def csv_types(reader: Reader, columns: Sequence[Column], keep_text: bool) -> dict[str, Any]:
    required, told, seen = [column.name for column in columns], reader.style.decimal, dict[str, looks.Looks]()
    numbers = [column.name for column in columns if column.type in (INT, FLOAT)]
    for batch in reader.batches(None, required):
        for name in batch.frame.names:
            column = seen.setdefault(name, looks.Looks())
            if name in required and name not in numbers:
                column.left.clear()
            elif name in reader.unnamed or not (keep_text and reader.separator == "," and not told):
                column.see(whole(batch.frame.column(name)))
        # In CSV to CSV, only numbers with decimal commas are rewritten.
        shown = looks.shown_marks(seen.values())
        if keep_text and not (told or "," in shown or (reader.separator == ";" and not shown)):
            for column in seen.values():
                column.left.clear()
        is_sure = all(seen[name].has_values for name in reader.unnamed & seen.keys())
        if is_sure and not any(column.left for column in seen.values()):
            break
    found = _settled(reader, required, seen)
    return {name: look for name, look in found.items() if seen[name].has_values or name not in reader.unnamed}


def _settled(reader: Reader, required: Sequence[str], seen: Mapping[str, looks.Looks]) -> dict[str, looks.Look]:
    found = {n: looks.TEXT if n in required else look for n, look in looks.settled(seen, reader).items()}
    for name in [name for name, look in found.items() if not look]:
        reader.warn(f": `{name}` stays text, as nothing settles its decimal mark. `--decimal` names it")
    return {name: look or looks.TEXT for name, look in found.items()}


def record_types(reader: Reader, required: Sequence[str]) -> dict[str, Any]:
    """None for a column whose values have no type in common. It is written out as text."""
    types: dict[str, Any] = {}
    cells = defaultdict[str, _Cells](_Cells)
    for batch in reader.batches(None, required):
        for bad in batch.locate({}):
            raise InputError(str(bad), MEND)
        for name in batch.frame.names:
            so_far, types[name] = types.get(name, pa.null()), None
            values = batch.frame.column(name)
            if reader.is_sheet:
                cells[name].see(values)
            # Arrow would take true for 1.0 among floats, and Parquet has no struct without fields.
            with suppress(pa.ArrowException, OverflowError, TypeError):
                found = pa.array(values).type
                if not {bool, float} <= set(map(type, values)) and "struct<>" not in str(found):
                    schemas = [pa.schema({name: type_}) for type_ in (so_far, found)]
                    types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    for name, look in _settled(reader, required, {name: one.text for name, one in cells.items()}).items():
        types[name] = cells[name].look(look) or types[name]
    for name in required:
        if types and name not in types:
            raise InputError(f"{reader.path} has no column `{name}`", suggest_renaming(name, types))
    types = {name: type_ for name, type_ in types.items() if type_ != pa.null() or name not in reader.unnamed}
    return types or dict.fromkeys(required)


class _Cells:
    """A column of a sheet, in which numbers may be stored as text or have `NA` among them."""

    def __init__(self) -> None:
        self.text, self._kinds = looks.Looks(), set[type]()

    def see(self, values: Raw) -> None:
        self.text.see(text_of(values)[1])
        self._kinds |= {type(value) for value in values if value is not None}

    def look(self, of_text: looks.Look) -> looks.Look | None:
        """None unless it has text, and is all numbers."""
        type_, mark = of_text if self.text.has_values else (INT, "")
        is_numbers = type_ in (INT, FLOAT) and self._kinds <= {str, int, float}
        if not (is_numbers and str in self._kinds and (self.text.has_values or len(self._kinds) > 1)):
            return None
        return FLOAT if float in self._kinds else type_, mark
