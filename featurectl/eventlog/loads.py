"""Makes the records of a log's loads as events are appended, and lists them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from featurectl.compiler import times
from featurectl.eventlog import twins
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.load_records import LoadedFile, LoadRecord, Repeat
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import ARRIVED, POSITION, Range
from featurectl.eventlog.staging import NUMBER, Staged, scan_logged, scan_staged, span_of


@dataclass(frozen=True)
class Load:
    """One ingest, as `loads` lists it."""

    id: int
    time: datetime | None
    """When it was committed. That of an ingest by the first release may not be known."""
    files: list[str]
    events: int
    """How many events it added."""
    snapshot: datetime | None = None
    """The time at which its files were the whole table, if it had `--snapshot`."""
    replace: tuple[datetime, datetime] | None = None
    """The span of its `--replace`."""


@dataclass(frozen=True)
class StagedFile:
    """A file whose events are about to be admitted."""

    name: str
    digests: Sequence[str]
    staged: Staged


def new_load(
    duck: Duck, log: Log, files: Sequence[StagedFile], events: int, end: int, snapshot_at: int | None = None
) -> LoadRecord:
    """Returns the record of a load that adds so many of these files' events to the log, up to position `end`."""
    loaded = []
    for file in files:
        staged = file.staged
        start = min(log.end + staged.first_number, end)
        stop = min(log.end + staged.next_number, end)
        loaded.append(LoadedFile(_storable(file.name), tuple(file.digests), start, stop, staged.oldest, staged.newest))
    repeats: list[Repeat] = []
    repeated = _repeated_loads(duck, log, [file.staged for file in files], events) if snapshot_at is None else {}
    for id_, rows in repeated.items():
        if repeats and repeats[-1].last == id_ - 1:  # A file that grows each day repeats every load before it.
            repeats[-1] = Repeat(repeats[-1].first, id_, repeats[-1].rows + rows)
        else:
            repeats.append(Repeat(id_, id_, rows))
    return LoadRecord(
        log.loads.next_id, tuple(loaded), log.end, end, times.now(), events, snapshot_at, repeats=tuple(repeats)
    )


def _storable(name: str) -> str:
    """Returns a path with any bytes that are not UTF-8 spelled out."""
    return name.encode(errors="backslashreplace").decode()


def of_push(duck: Duck, log: Log, staged: Sequence[Staged], events: int, end: int) -> list[LoadRecord]:
    """Returns the changed records of the loads whose events a push has repeated. It is the push's `Recorder`."""
    records = []
    for id_, rows in _repeated_loads(duck, log, staged, events).items():
        record = log.loads.by_id[id_]
        records.append(replace(record, repeated=record.repeated + rows))
    return records


def _repeated_loads(duck: Duck, log: Log, staged: Sequence[Staged], admitted: int) -> dict[int, int]:
    """Returns, by load and in order, how many of its events have a twin among the staged ones."""
    source = log.source
    staged = [file for file in staged if file.rows]
    if not source.id or admitted == sum(file.rows for file in staged):
        return {}
    spans = _spans_sql(duck, log.loads.standing)
    logged = scan_logged(duck, log, twins.identifying(source), span_of(staged)) if spans else None
    if logged is None:
        return {}
    positions = f"""(
        SELECT {NUMBER} + {log.end:d} AS position
        FROM {logged} SEMI JOIN {scan_staged(duck, staged)} USING ({twins.identity_sql(source)})
    )"""
    found = duck.fetch(f"""
        SELECT id, count(*) AS rows FROM {positions} ASOF JOIN {spans} ON position >= start
        WHERE position < stop GROUP BY id ORDER BY id
    """)
    return dict(zip(found["id"].to_pylist(), found["rows"].to_pylist(), strict=True))


def _spans_sql(duck: Duck, records: Sequence[LoadRecord]) -> str | None:
    """Returns the SQL for the `id`, `start` and `stop` of those of the loads that have positions, or None for none."""
    used = [record for record in records if record.start < record.stop]
    if not used:
        return None
    columns = {name: [getattr(record, name) for record in used] for name in ("id", "start", "stop")}
    return duck.table("load_spans", columns)


def listing(duck: Duck, log: Log) -> list[Load]:
    """Returns the loads that have not been reverted, oldest first."""
    return [listed(record) for record in completed(duck, log, log.loads.standing)]


def listed(record: LoadRecord) -> Load:
    """Returns what a user is shown of a load."""
    time, snapshot = (None if one is None else times.to_datetime(one) for one in (record.time, record.snapshot_at))
    span = None
    if record.replaces:
        since, until = map(times.to_datetime, record.replaces)
        span = (since, until)
    return Load(record.id, time, [file.name for file in record.files], record.events or 0, snapshot, span)


def completed(duck: Duck, log: Log, records: Sequence[LoadRecord]) -> list[LoadRecord]:
    """Returns the records, with what format 1 left out of them worked out from their events.

    Unless they state their own arrival, the events of a load are all stamped with its time, and no others are. That
    also shows up a load of nothing but duplicates, whose positions have gone to later pushes. It is given none.
    One push of just as many rows cannot be told from it, so `reverts` warns of that.
    """
    spans = _spans_sql(duck, [record for record in records if record.events is None])
    events = log.scan(duck, [POSITION, ARRIVED], Range()) if spans else None
    found = {}
    if events:
        stamps = f"(SELECT {log.field(POSITION)} AS position, epoch_us({log.field(ARRIVED)}) AS stamp FROM {events})"
        rows = duck.fetch(f"""
            WITH spanned AS (
                SELECT id, count(*) AS events, min(stamp) AS time, max(stamp) AS last_time, max(stop) AS stop
                FROM {stamps} ASOF JOIN {spans} ON position >= start WHERE position < stop GROUP BY id
            )
            SELECT id, events, time, time = last_time AND max(position) < stop AS is_one_commit
            FROM spanned JOIN {stamps} ON stamp = time GROUP BY id, events, time, last_time, stop
        """)
        found = {row["id"]: row for row in rows.to_pylist()}

    def complete(record: LoadRecord) -> LoadRecord:
        row = found.get(record.id)
        if row is None:
            return record
        if row["is_one_commit"] and not log.source.arrived:
            return replace(record, events=row["events"], time=row["time"])
        if log.source.id and not log.source.arrived:
            return replace(record, stop=record.start)
        return replace(record, events=row["events"])

    return [complete(record) for record in records]
