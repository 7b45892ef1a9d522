"""Takes one batch of an origin's rows through the gate, and commits it with its cursor."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED, DELETED, Plan, Source
from featurectl.eventlog import gate, removed, versions
from featurectl.eventlog.declared import declared_columns, naming_columns
from featurectl.eventlog.duck import Duck, rows_per_batch
from featurectl.eventlog.duplicates import drop_from_staged
from featurectl.eventlog.log import Log
from featurectl.eventlog.staging import NUMBER, Staged, scan_staged, stage, staged_names
from featurectl.eventlog.validation import validate_typed
from featurectl.formats.convert import Problem, Raw, as_list, convert_columns
from featurectl.formats.fields import flattened
from featurectl.kernels.columns import TIME, arrow_type, whole
from featurectl.sync.bad_rows import BadRows
from featurectl.sync.origin import Batch, Rows
from featurectl.sync.unlogged import Unlogged, unlogged_events, unlogged_versions

_UPDATED = Problem("", None, "it has changed since it was read, and would count twice, as the source has no `@key`")
_DECLARE_KEY = "if the table's rows are updated, declare it under a new name, with a `@key`"
_ALLOW_REPEATS = "if it is another event, write `allow_repeats = true` under [sync_options.{source}]"


@dataclass
class Admission:
    """One batch on its way into the log, in two steps: `read`, which needs no lock, and `admit`."""

    duck: Duck
    plan: Plan
    source: Source
    batch: Batch
    bad_rows: BadRows
    allow_repeats: bool
    _commits: list[pa.Array] = field(default_factory=list)
    """The time of each staged change's commit."""
    _spared: list[pa.Table] = field(default_factory=list)
    """The keys of a snapshot's bad rows, which are not deleted for being bad."""
    _files: list[Path] = field(default_factory=list)

    def read(self, progress: Callable[[int], None]) -> Staged:
        """Validates the rows, and stages the good ones. `progress` is given the number of rows in each part."""

        def tables() -> Iterator[pa.Table]:
            for rows in self.batch.rows:
                if rows.frame.rows:
                    yield self._validated(rows)
                progress(rows.frame.rows)

        return self._staged(tables(), "read")

    def admit(self, log: Log, staged: Staged, cursor: Callable[[bool], str]) -> int:
        """Commits what the log lacks of the staged rows, and returns how many events that is.

        Call it within `Logs.commit`. `cursor` gives the text to commit, and is told whether events may go with it.
        """
        kind = self.batch.kind
        if staged.rows and kind == "changes":
            staged = self._staged(self._in_commit_order(log, staged), "in-order")
        if staged.rows and kind == "overlapping":
            staged = self._unlogged(log, staged)
        if staged.rows and kind in ("overlapping", "snapshot"):
            staged = self._without_removed(log, staged)
        if staged.rows and self.source.id and kind != "snapshot":
            staged = self._without_duplicates(log, staged)
        text = cursor(staged.rows > 0 or kind == "snapshot")
        if text == log.cursor and not staged.rows and kind != "snapshot":
            return 0
        return gate.admit(self.duck, log, [staged], cursor=text, snapshot_at=self.batch.at, spared=self._spared)

    def close(self) -> None:
        """Deletes its scratch files, since a follower keeps its scratch folder for as long as it runs."""
        for path in self._files:
            path.unlink(missing_ok=True)

    def _validated(self, rows: Rows) -> pa.Table:
        source = self.source
        raw = declared_columns(flattened(rows.frame, source), source)
        of_origin = {CHANGED: rows.committed, DELETED: rows.deleted}
        raw |= {name: column for name, column in of_origin.items() if column is not None}
        typed, problems = convert_columns(raw, source.columns)
        events, problems = validate_typed(source, typed, problems, raw, times.now())
        is_good = np.ones(rows.frame.rows, np.bool_)
        if problems:
            is_good[list(problems)] = False
            lasting = (row for row in problems if not (rows.is_superseded and rows.is_superseded(row)))
            self.bad_rows.meet(((_values_at(source, raw, row), problems[row]) for row in lasting), self.batch.remedy)
            if self.batch.kind == "snapshot":
                self._spared.append(pa.table({name: typed[name] for name in source.key}).filter(~is_good).drop_null())
        if rows.committed is not None:
            committed = whole(rows.committed).cast(TIME).filter(is_good)
            self._commits.append(committed)
            if rows.rekeyed is not None:
                changed = pc.if_else(rows.rekeyed.filter(is_good), committed, events[CHANGED])
                events = events.set_column(events.schema.get_field_index(CHANGED), CHANGED, changed)
        return events

    def _in_commit_order(self, log: Log, staged: Staged) -> Iterator[pa.Table]:
        """Yields the staged changes, none of which takes effect before the version that it replaces."""
        source = self.source
        commits = pa.concat_arrays(self._commits)
        newest: dict[versions.RowKey, int] = {}
        done = 0
        with pq.ParquetFile(staged.path) as file:
            for part in file.iter_batches():
                events = self._as_events(part)
                earlier = versions.later_changes(self.duck, log, events) | newest
                events = versions.after_changes(source, events, commits.slice(done, len(part)), earlier)
                done += len(part)
                if done < staged.rows:
                    newest.update(zip(versions.row_keys(source, events), versions.changes_of(events), strict=True))
                yield events

    def _unlogged(self, log: Log, staged: Staged) -> Staged:
        source = self.source
        found: Unlogged | None
        if source.key:
            found = unlogged_versions(self.duck, log, staged)
        else:
            naming = None if self.allow_repeats else naming_columns(self.plan, source)
            found = unlogged_events(self.duck, log, staged, naming)
        if found is None:
            return staged
        if found.updated:
            remedy = f"{_DECLARE_KEY}; {_ALLOW_REPEATS.format(source=source.name)}"
            was_removed = removed.was_removed_sql(self.duck, log) or "false"
            for events in self._events_of(f"(FROM {found.updated} WHERE NOT ({was_removed}))"):
                self.bad_rows.meet(((values, _UPDATED) for values in self._records(events)), remedy)
        return self._staged(self._events_of(found.new), "unlogged")

    def _without_removed(self, log: Log, staged: Staged) -> Staged:
        """Returns the staged events but for those that a correction has removed. A snapshot leaves their rows alone."""
        was_removed = removed.was_removed_sql(self.duck, log)
        if was_removed is None:
            return staged
        given = scan_staged(self.duck, [staged])
        if self.batch.kind == "snapshot":
            parts = self._events_of(f"(FROM {given} WHERE {was_removed})")
            self._spared += [events.select(self.source.key) for events in parts]
        others = self._events_of(f"(FROM {given} WHERE NOT ({was_removed}))")
        return self._staged(others, "not-removed")

    def _without_duplicates(self, log: Log, staged: Staged) -> Staged:
        """Returns the staged events that have no earlier twin. One that differs from its twin is a bad row.

        The gate would drop them too, but would commit each time that the origin gives them again.
        """
        given = scan_staged(self.duck, [staged])
        firsts = drop_from_staged(self.duck, log, [staged])
        problems = dict(firsts.conflicts)
        if problems:
            numbers = self.duck.table("conflicting", {NUMBER: list(problems)})
            parts = self._events_of(f"(FROM {given} SEMI JOIN {numbers} USING ({NUMBER}))")
            records = (values for events in parts for values in self._records(events))
            self.bad_rows.meet(zip(records, problems.values(), strict=True), _DECLARE_KEY)
        return staged if firsts.events == given else self._staged(self._events_of(firsts.events), "firsts")

    def _staged(self, events: Iterator[pa.Table], step: str) -> Staged:
        path = self.duck.scratch / f"{step}.parquet"
        self._files.append(path)
        return stage(self.source, events, path)

    def _events_of(self, staged_sql: str) -> Iterator[pa.Table]:
        """Yields the events of a query for staged ones, in the order of their numbers."""
        rows = rows_per_batch(column.type for column in self.source.logged_columns)
        return map(self._as_events, self.duck.stream(f"FROM {staged_sql} ORDER BY {NUMBER}", rows))

    def _as_events(self, staged: pa.RecordBatch) -> pa.Table:
        source = self.source
        schema = pa.schema({column.name: arrow_type(column.type) for column in source.logged_columns})
        return pa.table({name: staged[own] for name, own in staged_names(source).items()}).cast(schema)

    def _records(self, events: pa.Table) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = events.select([column.name for column in self.source.columns]).to_pylist()
        return records


def _values_at(source: Source, raw: Mapping[str, Raw], row: int) -> dict[str, Any]:
    return {column.name: as_list(raw[column.name][row : row + 1])[0] for column in source.columns}
