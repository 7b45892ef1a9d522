"""The gate's work on each event alone: its checks, and its stamps."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED, DELETED, Source
from featurectl.eventlog.reader import ARRIVED, POSITION
from featurectl.formats.convert import Converter, Problem, Raw, convert_columns
from featurectl.kernels.columns import TIME, Ints, known_in, raw_values


def validate(
    source: Source, raw: Mapping[str, Raw], now: int, convert: Converter = convert_columns
) -> tuple[pa.Table, dict[int, Problem]]:
    """Returns the good rows with their declared types, and the first problem of each bad row, in the rows' order.

    The rows have the source's `logged_columns`. An origin that knows when it committed each change, or which changes
    are deletes, gives that in `raw` as Arrow arrays, under `CHANGED` and `DELETED`.
    """
    columns, problems = convert(raw, source.columns)
    if source.id and source.id in columns:
        columns[source.id] = _without_blanks(columns[source.id])
    if source.key:
        columns |= _version_columns(source, columns, raw)

    time = columns[source.time]
    has_time = known_in(time)
    for row in np.flatnonzero(~has_time).tolist():
        problems.setdefault(row, Problem(source.time, None, "is not allowed: every event needs a time"))

    arrivals = _arrivals(source, columns, now)
    is_ahead = has_time & (raw_values(time, np.int64) > arrivals + times.MAX_AHEAD)
    for row in np.flatnonzero(is_ahead).tolist():
        arrival = times.format_time(int(arrivals[row]))
        reason = f"is in the future: more than 5 minutes ahead of the event's arrival at {arrival}"
        problems.setdefault(row, Problem(source.time, times.format_time(time[row].value), reason))

    table = pa.table(columns)
    if problems:
        is_good = np.ones(table.num_rows, np.bool_)
        is_good[list(problems)] = False
        table = table.filter(is_good)
    return table, dict(sorted(problems.items()))


def _version_columns(source: Source, columns: Mapping[str, pa.Array], raw: Mapping[str, Raw]) -> dict[str, pa.Array]:
    """Returns `CHANGED` and `DELETED`, and the time column, in which a delete that has no time takes its `CHANGED`."""
    time = columns[source.time]
    committed = raw.get(CHANGED, pa.nulls(len(time), TIME))
    deleted_by_origin = raw.get(DELETED, pa.repeat(False, len(time)))
    deleted = deleted_by_origin
    if source.deleted:
        deleted = pc.or_(deleted, columns[source.deleted].fill_null(False))
    stated = pc.if_else(deleted_by_origin, None, columns[source.changed]) if source.changed else committed
    changed = pc.coalesce(stated, committed, time)
    return {source.time: pc.if_else(deleted, pc.coalesce(time, changed), time), CHANGED: changed, DELETED: deleted}


def _arrivals(source: Source, columns: Mapping[str, pa.Array], now: int) -> Ints:
    """Returns when each event arrived at the latest: now, unless it states an earlier time."""
    if not source.arrived:
        return np.full(len(columns[source.time]), now)
    stated = columns[source.arrived].fill_null(pa.scalar(now, TIME))
    return raw_values(stated, np.int64).clip(max=now)


def _without_blanks(ids: pa.Array) -> pa.Array:
    """Returns the ids with null for each blank one. Were they kept, all such events at one time would be twins."""
    if ids.type != pa.string():
        return ids
    is_blank = pc.or_(pc.equal(pc.binary_length(ids), 0), pc.ascii_is_space(ids))
    return pc.if_else(is_blank, None, ids) if is_blank.true_count else ids


def stamp(source: Source, events: pa.Table, entered: pa.Array, positions: pa.Array) -> pa.Table:
    """Returns the events with their `ARRIVED` and `POSITION` columns.

    `entered` is when each event passed the gate, which is its arrival unless it states its own.
    """
    arrived = pc.coalesce(events[source.arrived].cast(TIME), entered) if source.arrived else entered
    return events.append_column(ARRIVED, arrived).append_column(POSITION, positions)
