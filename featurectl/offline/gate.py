"""The gate. Every event passes it once: it is validated, dropped if it is a duplicate, and stamped.

Nothing downstream validates or deduplicates again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.compiler.types import INT, TIMESTAMP
from featurectl.kernels.columns import TIME, Bools, raw_values, whole
from featurectl.offline.duck import Duck, rows_per_batch
from featurectl.offline.log import Log, Range
from featurectl.offline.scans import field, scan_events
from featurectl.offline.validation import stamp, validate

__all__ = ["Staged", "admit", "in_log", "stage", "stamp", "validate"]


@dataclass(frozen=True)
class Staged:
    """Validated events in a scratch file. Column `s{i}` is the source's i-th, and `n` numbers the rows."""

    path: Path
    rows: int
    next_number: int
    oldest: int
    newest: int


def stage(source: Source, events: Iterable[pa.Table], path: Path, first_number: int = 0) -> Staged:
    rows, oldest, newest = 0, times.LATEST, times.EARLIEST
    writer = None
    try:
        for table in events:
            if not table.num_rows:
                continue
            stamps = raw_values(whole(table[source.time]), np.int64)
            oldest, newest = min(oldest, int(stamps.min())), max(newest, int(stamps.max()))
            table = table.rename_columns([f"s{i}" for i in range(table.num_columns)])
            table = table.append_column("n", pa.array(first_number + rows + np.arange(table.num_rows)))
            writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False, write_statistics=False)
            writer.write_table(table, 125_000)
            rows += table.num_rows
    finally:
        if writer:
            writer.close()
    return Staged(path, rows, first_number + rows, oldest, newest)


def admit(duck: Duck, log: Log, staged: Sequence[Staged], digests: Iterable[str] = ()) -> int:
    """Commits the staged events that are not duplicates. Returns how many that is."""
    staged = [file for file in staged if file.rows]
    end = log.end + max((file.next_number for file in staged), default=0)
    return log.append(_stamped(duck, log, staged) if staged else [], end, digests)


def _stamped(duck: Duck, log: Log, staged: Sequence[Staged]) -> Iterator[pa.Table]:
    source = log.source
    names = [column.name for column in source.columns]
    time = f"s{names.index(source.time)}"
    events = duck.parquet("staged_files", [str(file.path) for file in staged])
    if source.id:
        id_ = f"s{names.index(source.id)}"
        repeats = f"SELECT n FROM {events} WHERE {id_} IS NOT NULL QUALIFY n > min(n) OVER (PARTITION BY {id_}, {time})"
        span = Range(min(file.oldest for file in staged), max(file.newest for file in staged) + 1)
        if logged := scan_events(duck, log, [source.id, source.time], span):
            same = f"{id_} = {field(log, source.id)} AND {time} = {field(log, source.time)}"
            repeats += f" UNION ALL SELECT n FROM {events} SEMI JOIN {logged} ON {same}"
        events += f" ANTI JOIN ({repeats}) USING (n)"
    now = times.now()
    types = [*(column.type for column in source.columns), INT, TIMESTAMP]
    for batch in duck.stream(f"SELECT * FROM {events} ORDER BY {time}, n", rows_per_batch(types)):
        columns = dict(zip(names, batch.columns, strict=False))
        yield stamp(source, pa.table(columns), pa.repeat(pa.scalar(now, TIME), len(batch)), pc.add(batch["n"], log.end))


def in_log(duck: Duck, log: Log, events: pa.Table) -> Bools:
    """Which of these events have a twin in the log."""
    source, found = log.source, np.zeros(events.num_rows, np.bool_)
    if not source.id or not events.num_rows:
        return found
    stamps = raw_values(whole(events[source.time]), np.int64)
    if logged := scan_events(duck, log, [source.id, source.time], Range(int(stamps.min()), int(stamps.max()) + 1)):
        given = duck.table("given", {"id": events[source.id], "t": events[source.time], "n": np.arange(len(found))})
        same = f"id = {field(log, source.id)} AND t = {field(log, source.time)}"
        found[duck.fetch(f"SELECT n FROM {given} SEMI JOIN {logged} ON {same}")["n"].to_numpy()] = True
    return found
