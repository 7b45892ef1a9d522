"""Takes events out of a log, so that they count at no time. `revert`, `ingest --replace` and `erase` all do so here.

Only the files that hold such events are touched, and one that holds no others is not even read. No file is deleted,
so a join that is running goes on with the log as it was.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile

from featurectl.eventlog.log import Log, Swap
from featurectl.eventlog.manifests import LogFile
from featurectl.eventlog.reader import Correction, Range
from featurectl.kernels.columns import Ints, raw_values, whole

__all__ = ["Correction", "Draft", "files_between", "integers"]


class Draft:
    """A correction in the making. Use it within `Logs.commit`, and commit it by an `append` to its `corrected` log."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._old: list[LogFile] = []
        self._new: list[DataFile] = []
        self._swap = Swap(self._old, self._new)
        self.removed: list[LogFile] = []
        """Files of just the events that it removes."""
        self.restored: list[LogFile] = []
        """Files of just the events that it puts back."""

    def remove_between(self, column: str, start: int, stop: int) -> None:
        """Removes the events with `start <= column < stop`. The column is the time or the position."""
        log = self._log
        field = log.field_ids[column]
        for file in files_between(log, column, start, stop):
            if start <= file.least(field) and file.most(field) < stop:
                self._old.append(file)
                self.removed.append(file)
                continue
            values = integers(log.read(file, [column]), column)
            is_removed = (start <= values) & (values < stop)
            if is_removed.any():
                rows = log.read(file)
                self.swap_rows(file, rows.filter(is_removed), rows.filter(~is_removed))

    def swap_rows(self, file: LogFile, removed: pa.Table, left: pa.Table) -> None:
        """Removes some rows of a file, and has those that are `left` take its place."""
        self._old.append(file)
        self._new += self._log.write([left])
        self.removed += map(LogFile, self._log.write([removed]))

    def restore(self, rows: pa.Table) -> None:
        """Puts back rows that an earlier correction has removed, in the positions that they had."""
        files = self._log.write([rows])
        self._new += files
        self.restored += map(LogFile, files)

    def corrected(self) -> Log:
        """Returns the log as it will read."""
        return self._log.after(self._swap)

    def correction(self) -> Correction | None:
        """Returns what the online rows must be told once it is committed, or None if it changes no event."""
        changed = [*self.removed, *self.restored]
        return Correction(self._swap.mark, self._log.only(changed)) if changed else None


def files_between(log: Log, column: str, start: int, stop: int) -> Iterator[LogFile]:
    """Yields the files that may hold events with `start <= column < stop`."""
    if start >= stop:
        return
    field = log.field_ids[column]
    for file in log.files(Range()):
        if file.may_hold(field, ">=", start) and file.may_hold(field, "<", stop):
            yield file


def integers(rows: pa.Table, column: str) -> Ints:
    """Returns the stored rows' times or positions."""
    return raw_values(whole(rows[column]), np.int64)
