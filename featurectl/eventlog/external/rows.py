"""Checks the rows of a user's table as they are read, since no gate has seen them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.compiler.types import TIMESTAMP
from featurectl.eventlog.validation import validate
from featurectl.formats.convert import Raw
from featurectl.formats.fields import flattened
from featurectl.formats.frames import frame_of
from featurectl.formats.values import epoch_unit
from featurectl.kernels.columns import arrow_type
from featurectl.platform.errors import InputError


class RowChecker:
    """Checks the batches of one read, which takes the named columns and those that place an event."""

    def __init__(self, source: Source, names: Iterable[str]) -> None:
        wanted = {*names, source.time, source.arrived, *source.key, source.changed, source.deleted}
        columns = tuple(column for column in source.columns if column.name in wanted)
        paths = tuple((name, path) for name, path in source.paths if name in wanted)
        self.source = replace(source, columns=columns, paths=paths)
        """The declaration, with only the columns that are read."""
        self._now = times.now()
        self._epoch_examples: dict[str, dict[str, Any]] = {}
        """For each column of epoch numbers, the first value that was seen in each unit."""

    def typed(self, batch: pa.RecordBatch, path: str, rows_before: int) -> pa.Table:
        """Returns a batch of the file at `path` as events. Raises an InputError for its first bad row."""
        source = self.source
        frame = flattened(frame_of(batch, path), source)
        raw: dict[str, Raw] = {}
        for column in source.columns:
            if column.name in frame.names:
                raw[column.name] = frame.column(column.name)
            else:
                raw[column.name] = pa.nulls(len(batch), arrow_type(column.type))
        events, problems = validate(source, raw, self._now)
        if problems:
            row = min(problems)
            hint = "correct or delete that row in the table"
            if problems[row].column in (source.time, source.changed):
                hint += "; a time without a zone is read as UTC"
            place = f"table {source.origin.address}, {path}, row {rows_before + row + 1}"
            raise InputError(f"{place}, {problems[row]}", hint)
        self._check_units(raw)
        return events

    def _check_units(self, raw: Mapping[str, Raw]) -> None:
        """Checks that a column of epoch numbers has one unit in all batches. `validate` has checked within this one."""
        for column in self.source.columns:
            values = raw[column.name]
            if column.type != TIMESTAMP or isinstance(values, list):
                continue
            if values.type not in (pa.int64(), pa.string()) or values.null_count == len(values):
                continue
            examples = self._epoch_examples.setdefault(column.name, {})
            first = values.drop_null()[0].as_py()
            unit = epoch_unit(first)
            if unit:
                examples.setdefault(unit, first)
            if "s" in examples and "ms" in examples:
                raise InputError(
                    f"table {self.source.origin.address}: `{column.name}` has epoch milliseconds, "
                    f"such as {examples['ms']}, and also {examples['s']}, which would be seconds",
                    "store that column as a timestamp",
                )
