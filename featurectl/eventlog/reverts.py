"""Takes a load back, and says beforehand what else that loses.

Its events leave the log. If it had `--replace`, the events that it removed come back, as far as nothing else stands
against them: one stays out if its own load has been reverted, if another `--replace` covers it, or if it has been
logged again since.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.eventlog import loads, twins
from featurectl.eventlog.corrections import Correction, Draft, integers
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.load_records import LoadedFile, LoadRecord
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import POSITION, Range
from featurectl.eventlog.replacing import KEPT_FOR, have_events, with_released
from featurectl.eventlog.staging import NUMBER, scan_logged, span_of_times, staged_names
from featurectl.eventlog.versions import key_sql
from featurectl.kernels.columns import Bools
from featurectl.platform.errors import InputError, NotFoundError, shown

_MOST_NAMED = 3


@dataclass
class Reverted:
    """What `revert` did."""

    source: str
    id: int
    events: int = 0
    """How many events it removed."""
    restored: int = 0
    """How many it put back, which the load had replaced."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reversal:
    """What `revert` would do."""

    load: loads.Load
    replaced: int
    """How many events the load has replaced that are kept. They come back."""
    warnings: list[str]
    """What is lost beyond the load's own events."""


def find(duck: Duck, log: Log, id_: int | str) -> LoadRecord:
    """Returns the record of a load that can be reverted, or raises the error that says why there is none."""
    name = log.source.name
    hint = f"`featurectl loads {name}` lists those that can be reverted"
    record = log.loads.by_id.get(id_) if isinstance(id_, int) else None
    if record is None:
        raise NotFoundError(f"source `{name}` has no load {shown(id_)}", hint)
    if record.is_reverted:
        raise InputError(f"load {id_} of `{name}` has been reverted already", hint)
    [completed] = loads.completed(duck, log, [record])
    return completed


def consider(duck: Duck, log: Log, id_: int | str) -> Reversal:
    """Returns what reverting the load would do. It changes nothing."""
    load = find(duck, log, id_)
    warnings = [*_lost_duplicates(log, load), *_lost_unchanged_rows(duck, log, load)]
    if load.kept is None:
        warnings.append(
            f"the events that load {load.id} replaced ({load.replaced:,}) do not come back, as they are kept for only "
            f"{times.format_duration(KEPT_FOR)}. Ingest their files again"
        )
    return Reversal(loads.listed(load), load.replaced if load.kept else 0, warnings)


def revert(duck: Duck, log: Log, id_: int | str) -> tuple[Reverted, Correction | None]:
    """Takes the load back in one commit. Call it within `Logs.commit`."""
    load = find(duck, log, id_)
    draft = Draft(log)
    draft.remove_between(POSITION, load.start, load.stop)
    records = _restore(duck, log, draft, load)
    # The loads that leaned on this one have events to give now, so their files can be ingested again too.
    for later in [*_repeating(log, load), *_later_snapshots(log, load)]:
        record = records.get(later.id, later)
        records[later.id] = with_released(record, record.files, is_released=True)
    for later, files in _read_again_in_part(log, load):
        records[later.id] = with_released(records.get(later.id, later), files, is_released=True)
    # `sync` knows a reverted file by its digest. A name may have an entity's key in it, and is not needed.
    nameless = tuple(replace(file, name="") for file in load.files)
    records[load.id] = LoadRecord(load.id, nameless, load.start, load.stop, is_reverted=True)
    draft.corrected().append([], log.end, lambda *_: list(records.values()))
    removed, restored = (sum(file.rows for file in files) for files in (draft.removed, draft.restored))
    return Reverted(log.source.name, load.id, removed, restored), draft.correction()


def _read_again_in_part(log: Log, load: LoadRecord) -> Iterator[tuple[LoadRecord, list[LoadedFile]]]:
    """Yields each later load that has read some of this one's files again, for only a span, and those files."""
    own = {file.digests: file for file in load.files if file.digests}
    for later in log.loads.standing:
        pairs = [(file, own[file.digests]) for file in later.files if later.id > load.id and file.digests in own]
        files = [file for file, first in pairs if file.oldest > first.oldest or file.newest < first.newest]
        if files:
            yield later, files


# What else a revert loses


def _repeating(log: Log, load: LoadRecord) -> list[LoadRecord]:
    """Returns the later loads that dropped rows as duplicates of this one's events."""
    return [one for one in log.loads.standing if any(run.first <= load.id <= run.last for run in one.repeats)]


def _later_snapshots(log: Log, load: LoadRecord) -> list[LoadRecord]:
    if load.start == load.stop:
        return []
    return [one for one in log.loads.standing if one.id > load.id and one.snapshot_at is not None]


def _lost_duplicates(log: Log, load: LoadRecord) -> Iterator[str]:
    if not log.source.id or not load.events:
        return
    dropped = f"dropped as duplicates of load {load.id}'s"
    repeating = _repeating(log, load)
    if repeating:
        runs = [run for one in repeating for run in one.repeats if run.first <= load.id <= run.last]
        rows = sum(min(run.rows, load.events) for run in runs)
        at_most = "" if all(run.first == run.last for run in runs) else "up to "
        yield (
            f"later events ({at_most}{rows:,}) were {dropped}, and go with it. "
            f"To get them back, ingest the files of {_named(repeating)} again"
        )
    if load.repeated:
        yield f"later pushed events ({load.repeated:,}) were {dropped}, and go with it. To keep them, push them again"
    if log.loads.by_id[load.id].events is None:
        yield f"later events may have been {dropped}, which the release that made it did not record. Any go with it"
    if log.has_streamed:
        yield f"later events from Kafka may have been {dropped}, which the gate does not record. Any go with it"


def _lost_unchanged_rows(duck: Duck, log: Log, load: LoadRecord) -> Iterator[str]:
    """Yields a warning if a later snapshot added nothing for some rows, since they were as this load had left them."""
    later = _later_snapshots(log, load)
    logged = scan_logged(duck, log, log.source.key, Range(position=load.start)) if later else None
    if logged is None:
        return
    position = f"{NUMBER} + {log.end:d}"
    rows = duck.fetch_value(f"""
        SELECT count(*) FROM (
            SELECT {key_sql(log.source)} FROM {logged} WHERE {position} < {later[0].stop:d}
            GROUP BY ALL HAVING max({position}) < {load.stop:d}
        )
    """)
    if rows:
        yield (
            f"a later snapshot's unchanged rows ({rows:,}) were dropped as duplicates of load {load.id}'s, and go back "
            f"to how they were before it. To mend that, ingest the snapshots of {_named(later)} again, oldest first"
        )


def _named(records: Sequence[LoadRecord]) -> str:
    names = [f"{one.id} ({one.files[0].name}{', ...' if one.files[1:] else ''})" for one in records[:_MOST_NAMED]]
    more = f" and {len(records) - len(names):,} more" if records[_MOST_NAMED:] else ""
    return f"{'loads' if records[1:] else 'load'} {', '.join(names)}{more}"


# Putting back what a load has replaced


def _restore(duck: Duck, log: Log, draft: Draft, load: LoadRecord) -> dict[int, LoadRecord]:
    """Adds the events that the load has replaced to the draft. Returns the records that this changes, by id."""
    if not load.replaces:
        return {}
    since, until = load.replaces
    without_load = draft.corrected()
    others = [one for one in log.loads.standing if one.id != load.id]
    covering = [(one, one.replaces) for one in others if one.replaces]
    covering = [(one, span) for one, span in covering if span[0] < until and since < span[1]]
    records: dict[int, LoadRecord] = {}
    for location in load.kept or ():
        rows = log.read(location)
        rows = rows.filter(~_of_reverted_loads(log, rows))
        for other, span in covering:
            # That load would have removed them, had they been there. They come back if it is reverted in turn.
            is_covered = _between(rows, log.source.time, *span) & (integers(rows, POSITION) < other.start)
            record = records.get(other.id, other)
            if is_covered.any() and record.kept is not None:
                kept = [file.file_path for file in log.write([rows.filter(is_covered)])]
                replaced = record.replaced + int(is_covered.sum())
                records[other.id] = replace(record, kept=(*record.kept, *kept), replaced=replaced)
            rows = rows.filter(~is_covered)
        rows = rows.filter(~_ingested_again(log, others, rows))
        rows = rows.filter(~_have_twins(duck, without_load, rows))
        try:
            draft.restore(rows)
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


def _between(rows: pa.Table, column: str, start: int, stop: int) -> Bools:
    values = integers(rows, column)
    return (start <= values) & (values < stop)


def _of_reverted_loads(log: Log, rows: pa.Table) -> Bools:
    reverted = (one for one in log.loads.by_id.values() if one.is_reverted)
    bounds = np.array([position for one in reverted for position in (one.start, one.stop)], np.int64)
    return np.asarray(np.searchsorted(bounds, integers(rows, POSITION), "right") % 2 == 1)


def _ingested_again(log: Log, standing: Sequence[LoadRecord], rows: pa.Table) -> Bools:
    """Returns which rows are from a file that a later load has read again."""
    found = np.zeros(rows.num_rows, np.bool_)
    earlier_reads: dict[str, list[tuple[int, int]]] = {}
    for file in (file for one in standing for file in one.files if file.digests and file.start < file.stop):
        spans = earlier_reads.setdefault(file.digests[0], [])
        if spans and not log.source.key:  # A version that is there twice does no harm.
            is_read_again = _between(rows, log.source.time, file.oldest, file.newest + 1)
            for start, stop in spans:
                found |= is_read_again & _between(rows, POSITION, start, stop)
        spans.append((file.start, file.stop))
    return found


def _have_twins(duck: Duck, log: Log, rows: pa.Table) -> Bools:
    source = log.source
    found = np.zeros(rows.num_rows, np.bool_)
    if not source.id or not rows.num_rows:
        return found
    names = twins.identifying(source)
    logged = scan_logged(duck, log, names, span_of_times(integers(rows, source.time)))
    if logged:
        columns = {staged_names(source)[name]: rows[name] for name in names}
        given = duck.table("restored", columns | {NUMBER: np.arange(rows.num_rows)})
        query = f"SELECT {NUMBER} FROM {given} SEMI JOIN {logged} USING ({twins.identity_sql(source)})"
        found[duck.fetch(query)[NUMBER].to_numpy()] = True
    return found
