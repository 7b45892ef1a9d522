"""What `ingest` makes of a file that the log has had before."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.eventlog import overlap
from featurectl.eventlog.corrections import integers
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.file_events import FileEvents, FileOptions
from featurectl.eventlog.log import Log
from featurectl.eventlog.replacing import Span
from featurectl.eventlog.staging import Staged, staged_names
from featurectl.formats.convert import Problem
from featurectl.platform.errors import InputError

_WITH_FLAGS = ".flags"


def recorded_digests(digest: str, options: FileOptions) -> list[str]:
    """Returns what the log records of a file: its digest, that it was read with flags if so, and with which."""
    flags = options.flags()
    if not flags:
        return [digest]
    return [digest, digest + _WITH_FLAGS, f"{digest}.{flags}"]


def had_other_flags(log: Log, digest: str, options: FileOptions) -> bool:
    """Returns whether the log has this file from an ingest whose flags were not these."""
    if not log.has_file(digest):
        return False
    flags = options.flags()
    if flags:
        return not log.has_file(f"{digest}.{flags}")
    return log.has_file(digest + _WITH_FLAGS)


def has_snapshot(log: Log, digests: Collection[str], options: FileOptions) -> bool:
    """Returns whether the log's latest snapshot of this time was of just these files, and had these flags."""
    same_time = [load for load in log.loads.standing if load.snapshot_at == options.snapshot_at]
    if not same_time:
        return False
    logged = {digest for file in same_time[-1].files if not file.is_released for digest in file.digests}
    return logged == {recorded for digest in digests for recorded in recorded_digests(digest, options)}


def require_logged(duck: Duck, log: Log, events: FileEvents, staged: Staged) -> None:
    """Refuses a file that was ingested with other flags, unless the log has these staged events of it already."""
    number = overlap.first_unlogged(duck, log, staged) if staged.rows else None
    if number is None:
        return
    problem = Problem("", None, "the file was ingested with other flags, and the log has no such event")
    hint = "leave the file out; or, to read it with these flags, `featurectl revert` its load first"
    row = next(events.located(iter([(number - staged.first_number, problem)])))
    raise InputError(str(row), f"{hint}. Nothing was ingested")


def split(log: Log, staged: Staged, span: Span) -> tuple[Staged, Staged | None]:
    """Returns the staged events in the span, and those outside it if there are any. Both keep their numbers."""
    since, until = span
    if not staged.rows or (since <= staged.oldest and staged.newest < until):
        return staged, None
    time = staged_names(log.source)[log.source.time]
    inside = staged.path.with_suffix(".inside")
    outside = staged.path.with_suffix(".outside")
    with pq.ParquetFile(staged.path) as file, _writer(inside, file) as within, _writer(outside, file) as without:
        for rows in _row_groups(file):
            event_times = integers(rows, time)
            is_inside = (since <= event_times) & (event_times < until)
            within.write_table(rows.filter(is_inside))
            without.write_table(rows.filter(~is_inside))
    oldest = min(max(staged.oldest, since), until - 1)
    newest = max(min(staged.newest, until - 1), since)
    return replace(staged, path=inside, oldest=oldest, newest=newest), replace(staged, path=outside)


def _writer(path: Path, like: pq.ParquetFile) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, like.schema_arrow, use_dictionary=False, write_statistics=False)


def _row_groups(file: pq.ParquetFile) -> Iterator[pa.Table]:
    return map(file.read_row_group, range(file.num_row_groups))
