"""Notices a file that repeats earlier events. Without an `@id` they all count, and the history doubles."""

from itertools import accumulate

from featurectl.offline.duck import Duck
from featurectl.offline.gate import Staged
from featurectl.offline.log import Log, Range
from featurectl.offline.scans import field, scan_events

_SAMPLE = 1_000
_MOST_READ = 1_000_000
# A few rows may be equal by chance, where times are dates.
_FEWEST = 10


def repeats_log(duck: Duck, log: Log, file: Staged) -> bool:
    """The sample is the file's earliest rows in the log's span of time, so that little of the log is read."""
    files = log.files(Range(file.oldest, file.newest + 1))
    if not files:
        return False
    time, names = log.field_ids[log.source.time], _compared(log)
    totals = accumulate(one.data.record_count for one in files)
    files = files[: 1 + sum(total < _MOST_READ for total in totals)]
    sample = _sample(duck, log, file, files[0].least(time), max(one.most(time) for one in files))
    events = sample and scan_events(duck, log, names.values(), sample[1])
    if not sample or not events:
        return False
    return _mostly_in(duck, file, sample[0], events, {own: field(log, name) for own, name in names.items()})


def repeats_file(duck: Duck, log: Log, file: Staged, other: Staged) -> bool:
    if other.oldest > file.newest or other.newest < file.oldest:
        return False
    sample, events = _sample(duck, log, file, other.oldest, other.newest), duck.parquet("other", [str(other.path)])
    return bool(sample and _mostly_in(duck, file, sample[0], events, {own: own for own in _compared(log)}))


def _compared(log: Log) -> dict[str, str]:
    """By their names in a staged file. Vectors are too large, and each export may have its own times of arrival."""
    columns = enumerate(log.source.columns)
    return {f"s{i}": c.name for i, c in columns if c.type.kind != "vector" and c.name != log.source.arrived}


def _sample(duck: Duck, log: Log, file: Staged, first: int, last: int) -> tuple[int, Range] | None:
    """Makes the table `sampled`. Returns how many rows it has, and their times."""
    names = _compared(log)
    [time] = (own for own, name in names.items() if name == log.source.time)
    span = f"{time} BETWEEN make_timestamptz({first:d}::BIGINT) AND make_timestamptz({last:d}::BIGINT)"
    staged = duck.parquet("sampled_file", [str(file.path)])
    rows = duck.fetch(f"SELECT {', '.join(names)} FROM {staged} WHERE {span} ORDER BY {time} LIMIT {_SAMPLE}")
    if not len(rows):
        return None
    duck.table("sampled", {name: rows[name] for name in names})
    return len(rows), Range(rows[time][0].value, rows[time][-1].value + 1)


def _mostly_in(duck: Duck, file: Staged, rows: int, events: str, columns: dict[str, str]) -> bool:
    same = " AND ".join(f"sampled.{own} IS NOT DISTINCT FROM earlier.{name}" for own, name in columns.items())
    equal = len(duck.fetch(f"SELECT 1 FROM sampled SEMI JOIN {events} AS earlier ON {same}"))
    return 2 * equal >= rows and equal >= min(_FEWEST, file.rows)
