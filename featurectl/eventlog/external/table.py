"""A user's own Iceberg table, read in place as a source's events.

DuckDB is imported only for the annotations, because `plan` opens tables and never scans one.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import types as iceberg
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan
from pyiceberg.manifest import DataFile
from pyiceberg.table import Table

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED, Source
from featurectl.compiler.types import INT_MAX, INT_MIN
from featurectl.eventlog import twins
from featurectl.eventlog.duplicates import Search
from featurectl.eventlog.external import table_columns, tie_order
from featurectl.eventlog.external.listing import Bounds, ExternalFile, list_files
from featurectl.eventlog.external.rows import RowChecker
from featurectl.eventlog.manifests import detached
from featurectl.eventlog.reader import ARRIVED, POSITION, Range, SourceReader
from featurectl.eventlog.staging import NUMBER, staged_names
from featurectl.eventlog.validation import stamp
from featurectl.kernels.columns import TIME
from featurectl.platform.errors import FeaturectlError, InputError, StoreError, first_line

if TYPE_CHECKING:
    from featurectl.eventlog.duck import Duck

_MICROSECONDS: dict[type, int] = {iceberg.TimestampType: 1, iceberg.TimestamptzType: 1, iceberg.DateType: times.DAY}
"""The unit of each type of time column whose bounds can be used."""


class ExternalTable(SourceReader):
    """Reads a user's table. Its events are in the order of the commits, then of the files' names, then of their rows.

    A mark is a hash of its files so far. So an append extends it, and a delete or a rewrite does not, whichever
    snapshots the table still has.
    """

    is_cheap_to_scan = False

    def __init__(self, table: Table, source: Source) -> None:
        self._table = table
        self._fields = table_columns.fields_of(table.schema(), source)
        self._needs_lost_history = False
        self.source = source
        # A rewrite moves rows about, and so changes their positions. Versions have `CHANGED` to order them.
        self.tie_breaker = None if source.key else source.arrived
        names = [*(column.name for column in source.logged_columns), ARRIVED, POSITION]
        self.field_ids = {name: field_id for field_id, name in enumerate(names)}
        with reading(source):
            self._history, listing = list_files(table)

        self._files: list[ExternalFile] = []
        self.end = 0
        for listed in listing:
            data = listed.task.file
            positions = Bounds(self.end, self.end + data.record_count - 1)
            bounds = {self.field_ids[POSITION]: positions}
            bounds[self.field_ids[source.time]] = self._time_bounds(data, source.time, source.changed)
            if source.key:
                bounds[self.field_ids[CHANGED]] = self._time_bounds(data, source.changed or source.time, source.time)
            self._files.append(ExternalFile(listed, bounds))
            self.end += data.record_count
        self._files_with_twins = self._files
        """The files that are searched for twins, which `only` keeps even if they are not read otherwise."""
        self.mark = self._mark(len(self._files))

    def grew_from(self, mark: str) -> bool:
        count, _, _ = mark.partition(":")
        return count.isdecimal() and self._mark(int(count)) == mark

    def files(self, within: Range) -> list[ExternalFile]:
        return self._select(self._files, within)

    def only(self, files: Sequence[ExternalFile]) -> "ExternalTable":
        reader = copy(self)
        reader._table = detached(self._table)
        reader._files = list(files)
        reader._files_with_twins = self._may_hold_twins_of(files, Range())
        return reader

    def file_bounds(self) -> list[int]:
        return [0, self.end]

    def as_known_from(self, earliest: int) -> "ExternalTable":
        reader = copy(self)
        reader._needs_lost_history = earliest <= self._history.since
        if reader._needs_lost_history and not self.source.arrived:
            raise self._history_is_lost("declare an `@arrived` column")
        return reader

    def check_order(self, duck: "Duck", key_columns: Sequence[str], columns: Sequence[str], within: Range) -> None:
        files = self.files(within)
        if self.tie_breaker or not tie_order.may_be_lost(files):
            return
        time_columns = [self.source.time, CHANGED] if self.source.key else [self.source.time]
        events = self.scan(duck, [*key_columns, *time_columns, POSITION, *columns], within)
        if events:
            tie_order.refuse_lost_order(duck, self, files, events, key_columns, time_columns, columns)

    def events_in(self, files: Iterable[ExternalFile], names: Iterable[str]) -> Iterator[pa.Table]:
        """Yields the named columns of the files, checked and stamped as by the gate, but with any duplicates."""
        checker = RowChecker(self.source, names)
        source = checker.source
        schema = self._table.schema().select(*{self._fields[column.name].name for column in source.columns})
        scan = ArrowScan(self._table.metadata, self._table.io, schema, AlwaysTrue())
        for file in files:
            first_position = file.least(self.field_ids[POSITION])
            committed = file.listed.committed
            must_state_arrivals = self._needs_lost_history and committed <= self._history.since
            rows_before = 0
            with reading(source):
                for batch in filter(len, scan.to_record_batches([file.listed.task])):
                    events = checker.typed(batch, file.path, rows_before)
                    if must_state_arrivals and events[source.arrived].null_count:
                        raise self._history_is_lost(f"give every row its `@arrived` column, `{source.arrived}`")
                    entered = pa.repeat(pa.scalar(committed, TIME), len(batch))
                    positions = pa.array(first_position + rows_before + np.arange(len(batch)))
                    yield stamp(source, events, entered, positions)
                    rows_before += len(batch)

    def _scan_files(
        self, duck: "Duck", files: Sequence[ExternalFile], names: Sequence[str], within: Range
    ) -> str | None:
        """Checks the wanted columns into scratch, and leaves out the duplicates, since no gate has seen these rows."""
        key = self.source.key
        ordering = [*key, CHANGED, POSITION] if key else [POSITION]
        events = self._spool(duck, "external_events", files, {name: self.field(name) for name in [*names, *ordering]})
        if events and key and tie_order.may_be_lost(files):  # The order of a row's versions matters to every feature.
            values = [name for name in names if name not in (POSITION, ARRIVED, self.source.arrived)]
            tie_order.refuse_lost_order(duck, self, files, events, key, [CHANGED], values)
        if events is None or not self.source.id:
            return events
        nearby = self._may_hold_twins_of(files, within)
        ids = self._spool(duck, "external_ids", nearby, self._as_staged(twins.identifying(self.source)))
        if ids is None:
            return events
        search = Search(duck, self.source, ids)
        if len(search.numbers):
            self._refuse_conflicts(duck, search, nearby)
        return search.firsts(events, self.field(POSITION))

    def _refuse_conflicts(self, duck: "Duck", search: Search, files: Sequence[ExternalFile]) -> None:
        rows = self._spool(duck, "external_twins", files, self._as_staged(twins.compared(self.source)))
        assert rows, "the search has found duplicates in these files"
        conflict = next(search.conflicts(rows, {}), None)
        if conflict is not None:
            _, problem = conflict
            hint = "delete the wrong one of the two rows from the table, or give each an id of its own"
            raise InputError(f"table {self.source.origin.address}, {problem}", hint)

    def _as_staged(self, names: Sequence[str]) -> dict[str, str]:
        """Returns what the search for duplicates calls these columns, and the position, which numbers the events."""
        staged = staged_names(self.source)
        return {name: staged[name] for name in names} | {POSITION: NUMBER}

    def _spool(self, duck: "Duck", name: str, files: Sequence[ExternalFile], columns: Mapping[str, str]) -> str | None:
        """Writes some columns to scratch, under new names. Returns the SQL that reads them, or None for no rows."""
        tables = (
            table.select(list(columns)).rename_columns(list(columns.values()))
            for table in self.events_in(files, columns)
        )
        first = next(tables, None)
        if first is None:
            return None
        path = duck.scratch / f"{name}.parquet"
        with pq.ParquetWriter(path, first.schema, use_dictionary=False, store_schema=False) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        return duck.parquet(name, [str(path)])

    def _may_hold_twins_of(self, files: Sequence[ExternalFile], within: Range) -> list[ExternalFile]:
        """Returns the files that may hold a twin of such an event of these files."""
        if not files or not self.source.id:
            return []
        time = self.field_ids[self.source.time]
        span = Range(min(file.least(time) for file in files), max(file.most(time) for file in files) + 1)
        nearby = self._select(self._files_with_twins, span)
        return self._select(nearby, Range(within.since, within.until))

    def _time_bounds(self, file: DataFile, name: str, otherwise: str | None) -> Bounds:
        """Returns the bounds of a column of times in which the column `otherwise` stands in for each null."""
        field = self._fields[name]
        nulls = (file.null_value_counts or {}).get(field.field_id)
        if otherwise is None or nulls == 0:
            return self._stated_bounds(file, name)
        other = self._stated_bounds(file, otherwise)
        own = other if nulls == file.record_count else self._stated_bounds(file, name)
        return Bounds(min(own.least, other.least), max(own.most, other.most))

    def _stated_bounds(self, file: DataFile, name: str) -> Bounds:
        field = self._fields[name]
        lower = (file.lower_bounds or {}).get(field.field_id)
        upper = (file.upper_bounds or {}).get(field.field_id)
        unit = _MICROSECONDS.get(type(field.field_type))
        if not (lower and upper and unit):
            return Bounds(INT_MIN, INT_MAX)
        least = int.from_bytes(lower, "little", signed=True)
        most = int.from_bytes(upper, "little", signed=True)
        return Bounds(least * unit, most * unit)

    def _mark(self, count: int) -> str:
        """Returns the mark of the first `count` files. Online rows store it, so how it is made must not change."""
        roles: tuple[object, ...] = (self.source.time, self.source.id, self.source.paths)
        if self.source.arrived:  # It breaks ties.
            roles += (self.source.arrived,)
        if self.source.key:
            roles += (self.source.key, self.source.changed, self.source.deleted)
        # A column that is dropped and added again is another field.
        fields = sorted((name, repr(field)) for name, field in self._fields.items())
        digest = hashlib.sha256(repr((roles, fields)).encode())
        for file in self._files[:count]:
            deletes = sorted(delete.file_path for delete in file.listed.task.delete_files)
            digest.update(repr((file.path, deletes)).encode())
        return f"{count}:{digest.hexdigest()[:16]}"

    def _history_is_lost(self, remedy: str) -> InputError:
        since = times.format_time(self._history.since)
        return InputError(
            f"source `{self.source.name}` cannot be joined as known up to {since}: "
            f"table {self.source.origin.address} no longer "
            "shows what it held then, because snapshots have expired or rows were deleted, rewritten or rolled back",
            f"{remedy}, or join only later rows. `--hindsight` also counts the events that had not arrived",
        )


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turns any failure to read the table into a StoreError. Each kind of catalog and storage has errors of its own."""
    try:
        yield
    except FeaturectlError:
        raise
    except Exception as error:
        message = f"source `{source.name}`: table {source.origin.address} cannot be read: {first_line(error)}"
        hint = "check the settings `lake_catalog` and `lake_options`, and that PyIceberg can read the table"
        raise StoreError(message, hint) from None
