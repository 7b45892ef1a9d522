"""Validated events wait in scratch files until the gate admits them to a log.

*Staged* events have a layout of their own: their columns are named by `staged_names`, and they have a `NUMBER`. Every
search for duplicates works on that layout, wherever the events come from.

DuckDB is imported only for the annotations, because `plan` reaches this module for a user's table.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.eventlog.reader import POSITION, Range, SourceReader
from featurectl.kernels.columns import Ints, raw_values, whole

if TYPE_CHECKING:
    from featurectl.eventlog.duck import Duck

NUMBER = "n"
"""The column that numbers the staged events, across all the files of one commit."""
_ROW_GROUP_ROWS = 125_000


@dataclass(frozen=True)
class Staged:
    """A scratch file of events, which does not exist if there are none."""

    path: Path
    rows: int
    next_number: int
    oldest: int
    newest: int
    absent: frozenset[str] = frozenset()
    """The declared columns that its file does not have, and that are null for that reason."""

    @property
    def first_number(self) -> int:
        return self.next_number - self.rows


def staged_names(source: Source) -> dict[str, str]:
    """Returns what each column is called in a staged file, so that no name of a user's is part of a query."""
    return {column.name: f"s{index}" for index, column in enumerate(source.logged_columns)}


def times_of(source: Source, events: pa.Table) -> Ints:
    """Returns the events' times, in microseconds."""
    return raw_values(whole(events[source.time]), np.int64)


def stage(source: Source, events: Iterable[pa.Table], path: Path, first_number: int = 0) -> Staged:
    """Writes validated events to a scratch file, and numbers them in order."""
    rows = 0
    oldest = times.LATEST
    newest = times.EARLIEST
    writer = None
    try:
        for table in events:
            if not table.num_rows:
                continue
            event_times = times_of(source, table)
            oldest = min(oldest, int(event_times.min()))
            newest = max(newest, int(event_times.max()))
            numbered = _as_staged(source, table, first_number + rows)
            if writer is None:
                writer = pq.ParquetWriter(path, numbered.schema, use_dictionary=False, write_statistics=False)
            writer.write_table(numbered, _ROW_GROUP_ROWS)
            rows += table.num_rows
    finally:
        if writer:
            writer.close()
    return Staged(path, rows, first_number + rows, oldest, newest)


def _as_staged(source: Source, events: pa.Table, first_number: int) -> pa.Table:
    columns = {staged: events[name] for name, staged in staged_names(source).items()}
    return pa.table({**columns, NUMBER: first_number + np.arange(events.num_rows)})


def span_of(files: Sequence[Staged]) -> Range:
    """Returns the span of time that the files cover."""
    return Range(min(file.oldest for file in files), max(file.newest for file in files) + 1)


def span_of_times(event_times: Ints) -> Range:
    """Returns the span that these times cover. There must be at least one."""
    return Range(int(event_times.min()), int(event_times.max()) + 1)


def scan_staged(duck: "Duck", files: Sequence[Staged]) -> str:
    """Returns the SQL for the events in these files."""
    return duck.parquet("staged_files", [str(file.path) for file in files])


def scan_given(duck: "Duck", source: Source, events: pa.Table) -> str:
    """Returns the SQL for events in memory as if they were staged, numbered from 0."""
    staged = _as_staged(source, events, 0)
    return duck.table("given", dict(zip(staged.column_names, staged.columns, strict=True)))


def scan_logged(duck: "Duck", log: SourceReader, names: Sequence[str], within: Range) -> str | None:
    """Returns the SQL for a log's events as if they were staged, with numbers below 0, or None if it has no such."""
    events = log.scan(duck, [*names, POSITION], within)
    if events is None:
        return None
    staged = staged_names(log.source)
    columns = ", ".join(f"{log.field(name)} AS {staged[name]}" for name in names)
    return f"(SELECT {columns}, {log.field(POSITION)} - {log.end:d} AS {NUMBER} FROM {events})"
