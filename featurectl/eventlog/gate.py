"""The gate. Every event passes it once: it is validated, dropped if it is a duplicate, and stamped.

A writer calls `validate`, then `stage`, and then `admit` within `Logs.commit`.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler import times
from featurectl.compiler.types import INT, TIMESTAMP
from featurectl.eventlog import duplicates, snapshots
from featurectl.eventlog.duck import Duck, rows_per_batch
from featurectl.eventlog.duplicates import Conflicts
from featurectl.eventlog.log import Log, Recorder
from featurectl.eventlog.reader import RECEIPT
from featurectl.eventlog.staging import NUMBER, Staged, stage, staged_names
from featurectl.eventlog.validation import stamp, validate
from featurectl.kernels.columns import TIME
from featurectl.platform.errors import InputError

__all__ = ["CONFLICT_REMEDY", "Conflicts", "admit", "stage", "stamp", "validate"]

CONFLICT_REMEDY = (
    "if they are two events, give each an id of its own. If the earlier one is wrong, take it back with "
    "`featurectl revert` or `ingest --replace`. If they are versions of one row, mark that column `@key`, not `@id`"
)


def _refuse(conflicts: Conflicts) -> None:
    _, problem = next(conflicts)
    raise InputError(str(problem), CONFLICT_REMEDY)


def admit(
    duck: Duck,
    log: Log,
    staged: Sequence[Staged],
    record: Recorder | None = None,
    on_conflicts: Callable[[Conflicts], None] = _refuse,
    receipt: str | None = None,
    cursor: str | None = None,
    snapshot_at: int | None = None,
    spared: Sequence[pa.Table] = (),
) -> int:
    """Commits the staged events that have no earlier twin, and what `record` gives. Returns how many events that is.

    If any differ from their twins, `on_conflicts` is called first. Unless it raises, they are left out. A `cursor` is
    committed with the events, even if there are none.

    With `snapshot_at`, the staged events are the whole table at that time, and `snapshots` says what they add. The rows
    whose keys are `spared` are not deleted. A snapshot with a `cursor` is its origin's latest word on every row.
    """
    staged = [file for file in staged if file.rows]
    if snapshot_at is not None:
        snapshot = snapshots.Snapshot(snapshot_at, cursor is not None, spared)
        added = snapshots.difference(duck, log, staged, snapshot)
        if added:
            stamped = _stamped(duck, log, added.events, receipt)
            return log.append(stamped, log.end + added.next_number, record, cursor=cursor)
    if not staged:
        return log.append([], log.end, record, cursor=cursor)
    events, conflicts = duplicates.drop_from_staged(duck, log, staged)
    first_conflict = next(conflicts, None)
    if first_conflict is not None:
        on_conflicts(chain([first_conflict], conflicts))
    end = log.end + max(file.next_number for file in staged)
    absent = {name for file in staged for name in file.absent}
    return log.append(_stamped(duck, log, events, receipt), end, record, absent, cursor)


def _stamped(duck: Duck, log: Log, events: str, receipt: str | None) -> Iterator[pa.Table]:
    """Yields the staged events in the order of their times, as the log stores them."""
    source = log.source
    columns = staged_names(source)
    now = pa.scalar(times.now(), TIME)
    types = [*(column.type for column in source.logged_columns), INT, TIMESTAMP]
    for batch in duck.stream(f"FROM {events} ORDER BY {columns[source.time]}, {NUMBER}", rows_per_batch(types)):
        table = pa.table({name: batch[staged] for name, staged in columns.items()})
        table = stamp(source, table, pa.repeat(now, len(batch)), pc.add(batch[NUMBER], log.end))
        if receipt:
            table = table.append_column(RECEIPT, pa.repeat(receipt, len(batch)))
        yield table
