"""Puts back the events that a load has replaced, when that load is reverted.

An event stays out if its own load has been reverted, if another `--replace` covers it, or if it has been logged again.
The load that stands in its way then keeps it, so that it comes back if that one is reverted in turn.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.eventlog import twins
from featurectl.eventlog.corrections import Draft, integers
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.load_records import LoadRecord
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import POSITION, Range
from featurectl.eventlog.replacing import have_events, with_released
from featurectl.eventlog.staging import NUMBER, scan_logged, span_of_times, staged_names
from featurectl.kernels.columns import Bools, Ints
from featurectl.platform.errors import InputError

# What stands in an event's way is the id of a load, or one of these.
_NOTHING = 0
_NO_LOAD = -1


def restore(duck: Duck, log: Log, draft: Draft, load: LoadRecord) -> dict[int, LoadRecord]:
    """Adds the events that the load keeps to the draft. Returns the records that this changes, by id."""
    if not load.kept:
        return {}
    staying = draft.corrected().files(Range())
    others = [one for one in log.loads.standing if one.id != load.id]
    reverted = [one for one in log.loads.by_id.values() if one.is_reverted]
    records: dict[int, LoadRecord] = {}
    for location in load.kept:
        rows = log.read(location)
        rows = rows.filter(_loads_at(reverted, integers(rows, POSITION)) == _NO_LOAD)
        in_the_way = _covering(log, others, rows)
        in_the_way = np.where(in_the_way, in_the_way, _reading_again(log, others, rows))
        # Two of the kept files may have twins, so those that are back already count too.
        with_twins = _having_twins(duck, log.only([*staying, *draft.restored]), others, rows)
        in_the_way = np.where(in_the_way, in_the_way, with_twins)
        try:
            draft.restore(rows.filter(in_the_way == _NOTHING))
            for id_ in np.unique(in_the_way[in_the_way > 0]).tolist():
                records[id_] = _keeping(log, records.get(id_, log.loads.by_id[id_]), rows.filter(in_the_way == id_))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            message = f"the events that load {load.id} replaced no longer fit the types of `{log.source.name}`"
            raise InputError(message, "declare the columns as they were then. Nothing was reverted") from None

    released = [file for one in others for file in one.files if file.is_released]
    is_back = have_events(log, draft.restored, released)
    back = {file for file, has_events in zip(released, is_back, strict=True) if has_events}
    for one in others:
        if not back.isdisjoint(one.files):
            records[one.id] = with_released(records.get(one.id, one), back, is_released=False)
    return records


def _keeping(log: Log, load: LoadRecord, rows: pa.Table) -> LoadRecord:
    """Returns the record of a load that has replaced these rows too."""
    kept = None if load.kept is None else (*load.kept, *(file.file_path for file in log.write([rows])))
    return replace(load, kept=kept, replaced=load.replaced + rows.num_rows)


def _between(rows: pa.Table, column: str, start: int, stop: int) -> Bools:
    values = integers(rows, column)
    return (start <= values) & (values < stop)


def _loads_at(loads: Sequence[LoadRecord], positions: Ints) -> Ints:
    """Returns the id of the load that has each position, or `_NO_LOAD` if none of these does."""
    bounds = np.array([bound for one in loads for bound in (one.start, one.stop)], np.int64)
    ids = np.full(len(bounds) + 1, _NO_LOAD)
    ids[1::2] = [one.id for one in loads]
    return ids[np.searchsorted(bounds, positions, "right")]


def _covering(log: Log, standing: Sequence[LoadRecord], rows: pa.Table) -> Ints:
    """Returns for each row the first load whose `--replace` would have removed it, had it been there."""
    found = np.full(rows.num_rows, _NOTHING)
    event_times = integers(rows, log.source.time)
    oldest = event_times.min(initial=times.LATEST)
    newest = event_times.max(initial=times.EARLIEST)
    for load in reversed(standing):
        if load.replaces and load.replaces[0] <= newest and oldest < load.replaces[1]:
            found[_between(rows, log.source.time, *load.replaces) & (integers(rows, POSITION) < load.start)] = load.id
    return found


def _reading_again(log: Log, standing: Sequence[LoadRecord], rows: pa.Table) -> Ints:
    """Returns for each row a later load that has read it again, from the same file."""
    found = np.full(rows.num_rows, _NOTHING)
    if log.source.key:  # A version that is there twice does no harm.
        return found
    earlier_reads: dict[str, list[tuple[int, int]]] = {}
    for load in standing:
        for file in (file for file in load.files if file.digests and file.start < file.stop):
            spans = earlier_reads.setdefault(file.digests[0], [])
            for start, stop in spans:
                is_in_span = _between(rows, log.source.time, file.oldest, file.newest + 1)
                found[is_in_span & _between(rows, POSITION, start, stop)] = load.id
            spans.append((file.start, file.stop))
    return found


def _having_twins(duck: Duck, log: Log, standing: Sequence[LoadRecord], rows: pa.Table) -> Ints:
    """Returns for each row the load of its twin in the log."""
    source = log.source
    found = np.full(rows.num_rows, _NOTHING)
    if not source.id or not rows.num_rows:
        return found
    names = twins.identifying(source)
    logged = scan_logged(duck, log, names, span_of_times(integers(rows, source.time)))
    if logged:
        columns = {staged_names(source)[name]: rows[name] for name in names}
        given = duck.table("restored", columns | {"place": np.arange(rows.num_rows)})
        pairs = duck.fetch(f"SELECT place, {NUMBER} FROM {given} JOIN {logged} USING ({twins.identity_sql(source)})")
        found[pairs["place"].to_numpy()] = _loads_at(standing, pairs[NUMBER].to_numpy() + log.end)
    return found
