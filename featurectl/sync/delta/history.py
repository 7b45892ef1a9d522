"""What a keyed source's first sync needs to replay a Delta table's past: where to start, and when rows begin."""

from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED, DELETED
from featurectl.eventlog import versions
from featurectl.eventlog.declared import declared_columns
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import Log
from featurectl.eventlog.validation import validate
from featurectl.formats.fields import flattened
from featurectl.kernels.columns import TIME
from featurectl.platform.errors import InputError
from featurectl.sync.delta.table import Table
from featurectl.sync.origin import Rows


def earliest(duck: Duck, table: Table) -> Table:
    """Returns the earliest version that can be read, and from which the feed leads to this one. It may be this one."""
    if not table.has_feed or table.maps_columns:
        return table
    first = table.version
    while first > 0 and _can_go_before(table, first):
        first -= 1
    # Once old commits have been cleaned up, those that are left before the first checkpoint cannot be opened.
    start = next(filter(None, (_opened(table, version) for version in range(first, table.version))), table)
    # The feed would hide a repeated key, which a snapshot of the table as it is refuses only if it is still there.
    if start is table or _repeats_a_key(duck, table) or _repeats_a_key(duck, start):
        return table
    return start


def backdated(duck: Duck, log: Log, rows: Rows) -> Rows:
    """Returns the changes, with each row's first version as if committed at its `@time`, as a snapshot would give it.

    A row that has only got a new key is not new.
    """
    assert rows.committed is not None
    assert rows.rekeyed is not None
    source = log.source
    raw = declared_columns(flattened(rows.frame, source), source) | {CHANGED: rows.committed, DELETED: rows.deleted}
    events, problems = validate(source, raw, times.now())
    good = (row for row in range(rows.frame.rows) if row not in problems)
    own_times = events[source.time].cast(pa.int64()).to_pylist()
    commits = rows.committed.cast(pa.int64()).to_pylist()
    rekeyed = rows.rekeyed.to_pylist()
    seen = set(versions.row_keys(source, versions.newest_versions(duck, log, events)))
    for row, key, time in zip(good, versions.row_keys(source, events), own_times, strict=True):
        if key not in seen and not rekeyed[row]:
            commits[row] = min(commits[row], time)
        seen.add(key)
    return replace(rows, committed=pa.array(commits, TIME))


def _can_go_before(table: Table, version: int) -> bool:
    """Returns whether the version before has its files and today's columns, and the feed has the step from it."""
    commit = table.commit(version)
    if commit is None or not all(map(table.has_file, commit.past_files)):
        return False
    if not commit.alters_table:
        return True
    before = _opened(table, version - 1)
    return before is not None and before.has_feed and before.is_shaped_like(table)


def _opened(table: Table, version: int) -> Table | None:
    with suppress(DeltaError, InputError):
        return table.at(version)
    return None


def _repeats_a_key(duck: Duck, table: Table) -> bool:
    path = duck.scratch / "keys.parquet"
    keys = table.keys()
    with pq.ParquetWriter(path, keys.schema) as writer:
        for batch in keys:
            writer.write_batch(batch)
    given = f"{duck.parquet('keys', [str(path)])} WHERE COLUMNS(*) IS NOT NULL"
    repeats = duck.fetch(f"SELECT *, count(*) FROM {given} GROUP BY ALL HAVING count(*) > 1 LIMIT 1")
    path.unlink()
    return bool(repeats.num_rows)
