"""Finds the newest versions of a keyed source's rows, and keeps an origin's changes in the order of their commits.

Versions are ordered by `CHANGED`, and then by position. A row's own times may not follow the order in which it really
changed, as when an update leaves `updated_at` alone. An origin that knows the true order therefore never lets a version
take effect at or before the one that it replaces: such a version takes effect at its commit instead.

`pending` versions are those that have passed the Kafka gate and may not be in the log yet. They count as logged.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.plan import CHANGED, DELETED, Source
from featurectl.compiler.types import INT_MIN
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import Range
from featurectl.eventlog.staging import NUMBER, scan_given, scan_logged, staged_names
from featurectl.kernels.columns import TIME, arrow_type, raw_values, whole

RowKey = tuple[str | int, ...]
"""The values of a row's `@key` columns, with each time in microseconds."""


def row_keys(source: Source, events: pa.Table) -> list[RowKey]:
    """Returns the key of each event's row."""
    columns = [events[name] for name in source.key]
    plain = [column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column for column in columns]
    return list(zip(*(column.to_pylist() for column in plain), strict=True))


def changes_of(events: pa.Table) -> list[int]:
    """Returns when each version took effect, in microseconds."""
    changes: list[int] = raw_values(whole(events[CHANGED]), np.int64).tolist()
    return changes


def key_sql(source: Source) -> str:
    """Returns the SQL list of the staged columns of the `@key`."""
    columns = staged_names(source)
    return ", ".join(columns[name] for name in source.key)


def is_newest_sql(source: Source) -> str:
    """Returns the SQL test, for a QUALIFY, that a staged event is the newest version of its row."""
    changed = staged_names(source)[CHANGED]
    return f"row_number() OVER (PARTITION BY {key_sql(source)} ORDER BY {changed} DESC, {NUMBER} DESC) = 1"


def newest_versions(
    duck: Duck, log: Log, keys: pa.Table, pending: pa.Table | None = None, *, with_deletes: bool = True
) -> pa.Table:
    """Returns the newest logged version of each of these rows that has one, in no order.

    `keys` needs the `@key` columns, and may repeat a row. The result has the source's `logged_columns`.
    """
    source = log.source
    schema = pa.schema({column.name: arrow_type(column.type) for column in source.logged_columns})
    versions = _versions_of(duck, log, keys, schema.names, pending)
    if versions is None:
        return schema.empty_table()
    counts = "true" if with_deletes else f"NOT {staged_names(source)[DELETED]}"
    found = duck.fetch(f"SELECT * EXCLUDE ({NUMBER}) FROM {versions} WHERE {counts} QUALIFY {is_newest_sql(source)}")
    return found.rename_columns(schema.names).cast(schema)


def current_rows(duck: Duck, log: Log, pending: pa.Table | None, spared: pa.Table, most: int) -> pa.Table:
    """Returns the keys of at most so many rows whose newest version is no delete, other than the `spared` ones."""
    source = log.source
    versions = _all_versions(duck, log, [*source.key, CHANGED, DELETED], pending)
    keys = spared.select(source.key)
    if versions is None:
        return keys.slice(0, 0)
    key = key_sql(source)
    found = duck.fetch(f"""
        SELECT {key} FROM {versions} ANTI JOIN {_key_table(duck, source, keys)} USING ({key})
        QUALIFY {is_newest_sql(source)} AND NOT {staged_names(source)[DELETED]} LIMIT {most:d}
    """)
    return found.rename_columns(source.key).cast(keys.schema)


def later_changes(duck: Duck, log: Log, events: pa.Table, pending: pa.Table | None = None) -> dict[RowKey, int]:
    """Returns when the events' rows last changed in the log, for at least those that changed no earlier than they do.

    Most changes are later than all that is logged, and then no file is read.
    """
    if not events.num_rows:
        return {}
    source = log.source
    earliest = min(changes_of(events))
    files = [file for file in log.files(Range()) if file.may_hold(log.field_ids[CHANGED], ">=", earliest)]
    names = [*source.key, CHANGED]
    if pending is not None:
        pending = pending.filter(pc.greater_equal(pending[CHANGED], pa.scalar(earliest, TIME)))
    versions = _versions_of(duck, log.only(files), events, names, pending)
    if versions is None:
        return {}
    changed = staged_names(source)[CHANGED]
    found = duck.fetch(f"""
        SELECT {key_sql(source)}, max({changed}) FROM {versions}
        WHERE {changed} >= make_timestamptz({earliest:d}::BIGINT) GROUP BY ALL
    """).rename_columns(names)
    return dict(zip(row_keys(source, found), changes_of(found), strict=True))


def in_commit_order(
    duck: Duck, log: Log, events: pa.Table, committed: pa.Array, pending: pa.Table | None = None
) -> pa.Table:
    """Returns validated events, given in the order of their commits, with `CHANGED` moved so that it agrees with that.

    `committed` has the time of each event's commit. Call this within `Logs.commit`, before the events are staged.
    """
    return after_changes(log.source, events, committed, later_changes(duck, log, events, pending))


def after_changes(source: Source, events: pa.Table, committed: pa.Array, earlier: Mapping[RowKey, int]) -> pa.Table:
    """Does what `in_commit_order` does, given when each row last changed before these events."""
    commits = committed.cast(TIME).cast(pa.int64()).fill_null(INT_MIN).to_pylist()
    newest = dict(earlier)
    changes = []
    for key, own, commit in zip(row_keys(source, events), changes_of(events), commits, strict=True):
        replaced = newest.get(key, INT_MIN)
        newest[key] = own if own > replaced else max(commit, replaced)
        changes.append(newest[key])
    return with_changes(events, pa.array(changes, TIME))


def with_changes(events: pa.Table, changes: pa.Array) -> pa.Table:
    """Returns the versions with these as the times at which they take effect."""
    return events.set_column(events.schema.get_field_index(CHANGED), CHANGED, changes)


def _versions_of(duck: Duck, log: Log, keys: pa.Table, names: list[str], pending: pa.Table | None) -> str | None:
    """Returns the SQL for these columns of every version of those rows, as if staged, or None if there can be none."""
    versions = _all_versions(duck, log, names, pending) if keys.num_rows else None
    if versions is None:
        return None
    return f"(FROM {versions} SEMI JOIN {_key_table(duck, log.source, keys)} USING ({key_sql(log.source)}))"


def _all_versions(duck: Duck, log: Log, names: list[str], pending: pa.Table | None) -> str | None:
    logged = scan_logged(duck, log, names, Range())
    if pending is None or not pending.num_rows:
        return logged
    columns = staged_names(log.source)
    listed = ", ".join([*(columns[name] for name in names), NUMBER])
    given = f"(SELECT {listed} FROM {scan_given(duck, log.source, pending)})"
    return f"({logged} UNION ALL {given})" if logged else given


def _key_table(duck: Duck, source: Source, keys: pa.Table) -> str:
    columns = staged_names(source)
    return duck.table("row_keys", {columns[name]: keys[name] for name in source.key})
