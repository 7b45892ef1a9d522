"""Takes a load back, and says beforehand what else that loses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED
from featurectl.eventlog import loads
from featurectl.eventlog.corrections import Correction, Draft
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.load_records import LoadedFile, LoadRecord
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import POSITION, Range
from featurectl.eventlog.replacing import KEPT_FOR, with_released
from featurectl.eventlog.restoring import restore
from featurectl.eventlog.staging import NUMBER, scan_logged, staged_names
from featurectl.eventlog.versions import key_sql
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
    warnings = [
        *_perhaps_not_its_own(duck, log, load),
        *_lost_duplicates(log, load),
        *_lost_outside_spans(log, load),
        *_lost_unchanged_rows(duck, log, load),
    ]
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
    records = restore(duck, log, draft, load)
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


def _perhaps_not_its_own(duck: Duck, log: Log, load: LoadRecord) -> Iterator[str]:
    """Yields a warning if the load may have had only duplicates, and format 1 have given it the next events' positions.

    That takes an `@id`, and earlier events.
    """
    source = log.source
    if log.loads.by_id[load.id].events is not None or not source.id or not 0 < load.start < load.stop:
        return
    which = "any that a `--replace` has removed"
    if load.events:
        logged = scan_logged(duck, log, [source.time], Range(position=load.start))
        time = f"epoch_us({staged_names(source)[source.time]})"
        is_in_span = f"{NUMBER} + {log.end:d} BETWEEN {load.start:d} AND {load.stop - 1:d}"
        span = duck.fetch_value(f"SELECT [min({time}), max({time})] FROM {logged} WHERE {is_in_span}")
        which = f"{load.events:,}, with times from {' to '.join(map(times.format_time, span))}"
    yield (
        f"the events that go with load {load.id} ({which}) may not be its own. If all of its rows were duplicates, "
        "the release that made it recorded the events that came next, such as pushes, in their place. "
        "Revert it only if its files have such events"
    )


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


def _lost_outside_spans(log: Log, load: LoadRecord) -> Iterator[str]:
    later = [record for record, _ in _read_again_in_part(log, load)]
    if later:
        yield (
            f"later events outside the span of a `--replace` were dropped as duplicates of load {load.id}'s, and go "
            f"with it. To get them back, ingest the files of {_named(later)} again, with the same `--replace`"
        )


def _lost_unchanged_rows(duck: Duck, log: Log, load: LoadRecord) -> Iterator[str]:
    """Yields a warning if a later snapshot added nothing for some rows, since they were as this load had left them."""
    later = _later_snapshots(log, load)
    logged = scan_logged(duck, log, [*log.source.key, CHANGED], Range(position=load.start)) if later else None
    if logged is None:
        return
    key = key_sql(log.source)
    changed = staged_names(log.source)[CHANGED]
    snapshots = duck.table("snapshot_times", {"taken": [one.snapshot_at for one in later]})
    # Those are the rows to which the next snapshot added nothing, and those that were still so at any one's time.
    rows = duck.fetch_value(f"""
        WITH versions AS (
            SELECT {key}, {NUMBER} + {log.end:d} AS position, epoch_us({changed}) AS since,
                lead(since, 1, {times.LATEST:d}) OVER (PARTITION BY {key} ORDER BY since, position) AS until,
                max(position) FILTER (position < {later[0].stop:d}) OVER (PARTITION BY {key}) AS last_position
            FROM {logged} WHERE position >= {load.start:d}
        )
        SELECT count(DISTINCT ({key})) FROM versions ASOF LEFT JOIN {snapshots} ON since <= taken
        WHERE position < {load.stop:d} AND (last_position < {load.stop:d} OR taken < until)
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
