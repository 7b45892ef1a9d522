"""Notices files that repeat earlier events. Rows with no `@id` all count, so such a file would double the history.

Where times are coarse, some rows are equal by chance, so equal rows alone prove nothing. A data set, which is a file or
a folder, is refused only if its rows that equal earlier ones are:

- all of its rows, or all of an earlier ingest's; or
- half of what either side has, in the span of time that both cover; or
- ten more than three times what chance would give, judged by how often each side repeats itself.

Among the parts of one folder, they must be over three times what chance would give, and be a whole part or ten rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from featurectl.eventlog import twins
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import POSITION
from featurectl.eventlog.staging import NUMBER, Staged, scan_logged, scan_staged, span_of, staged_names

_FEWEST = 10
_MARGIN = 3
_MOST_WEIGHED = 20
_Batch = Sequence[Staged]
"""Files that are weighed as one. A batch goes by the number of its first row."""


@dataclass(frozen=True)
class Overlap:
    """The evidence that some staged files repeat earlier events."""

    rows: int
    """How many rows equal earlier events."""
    example: int
    """The number of one of those staged rows."""


@dataclass(frozen=True)
class _Suspect:
    """A batch of rows, some of which equal earlier ones. Each side is counted in the span of time that both cover."""

    equal: int
    example: int
    is_whole: bool
    """All of it equals earlier rows, or it repeats all of an earlier batch."""
    rows: int
    repeats: int
    """How many of its rows equal another of its own."""
    earlier_rows: int
    earlier_repeats: int

    @property
    def by_chance(self) -> float:
        """How many rows the two sides would share, if those were equal as often as each side's own are."""
        pairs_within = (self.rows**2 + self.earlier_rows**2) / 2
        return (self.repeats + self.earlier_repeats) * self.rows * self.earlier_rows / pairs_within

    def repeats_another_data_set(self) -> bool:
        is_half = 2 * self.equal >= min(self.rows, self.earlier_rows)
        return self.is_whole or is_half or self.equal >= _FEWEST + _MARGIN * self.by_chance

    def repeats_another_part(self) -> bool:
        """A data set's own equal rows may lie in any of its parts, so this takes more evidence."""
        return self.equal > _MARGIN * self.by_chance and (self.is_whole or self.equal >= _FEWEST)


def find(duck: Duck, log: Log, data_sets: Sequence[Sequence[Staged]]) -> Overlap | None:
    """Returns the first overlap that is too large for chance, or None.

    Each data set is compared with the log and the sets before it, and each of its parts with the parts before it.
    """
    if log.source.key:  # A version that comes again replaces itself.
        return None
    for suspect in _suspects(duck, log, data_sets, with_log=True):
        if suspect.repeats_another_data_set():
            return Overlap(suspect.equal, suspect.example)
    for parts in data_sets:
        for suspect in _suspects(duck, log, [[part] for part in parts], with_log=False):
            if suspect.repeats_another_part():
                return Overlap(suspect.equal, suspect.example)
    return None


def first_unlogged(duck: Duck, log: Log, file: Staged) -> int | None:
    """Returns the number of the file's first row that equals no event of the log, or None if all do."""
    names = _comparable(log, [file], with_log=True)
    logged = scan_logged(duck, log, names, span_of([file]))
    if not logged:
        return file.first_number
    digest = twins.digest_sql(log.source, names)
    is_unlogged = f"{digest} NOT IN (SELECT {digest} FROM {logged})"
    number: int | None = duck.fetch_value(f"SELECT min({NUMBER}) FROM {scan_staged(duck, [file])} WHERE {is_unlogged}")
    return number


def _suspects(duck: Duck, log: Log, batches: Sequence[_Batch], *, with_log: bool) -> Iterator[_Suspect]:
    """Yields the batches that have rows equal to earlier ones, the likeliest copies first."""
    with_log = with_log and any(log.files(span_of(batch)) for batch in batches)
    if not with_log and not _share_times(batches):
        return
    counted = duck.keep("counted", _counting_query(duck, log, batches, with_log=with_log))
    matched = duck.fetch(f"""
        SELECT batch, sum(equal)::BIGINT AS equal, min(example) FILTER (equal > 0) AS example,
            sum(equal) = max(size) OR batch IN (
                SELECT min(next_batch) FROM {counted} WHERE next_batch >= 0 GROUP BY batch HAVING sum(rows) = max(size)
            ) AS is_whole
        FROM {counted} WHERE batch >= 0 GROUP BY batch HAVING sum(equal) > 0 ORDER BY batch
    """)
    # Each costs a pass over the rows, so of very many only the likeliest are weighed.
    likeliest = sorted(matched.to_pylist(), key=lambda match: (not match["is_whole"], -match["equal"]))
    for match in likeliest[:_MOST_WEIGHED]:
        batch = match["batch"]
        sides = duck.fetch(f"""
            WITH sides AS (SELECT time, digest, rows, batch = {batch} AS is_own FROM {counted} WHERE batch <= {batch}),
            spans AS (SELECT min(time) AS first, max(time) AS last FROM sides GROUP BY is_own)
            SELECT sum(rows)::BIGINT AS rows, (sum(rows) - count(DISTINCT digest))::BIGINT AS repeats FROM sides
            WHERE time BETWEEN (SELECT max(first) FROM spans) AND (SELECT min(last) FROM spans)
            GROUP BY is_own ORDER BY is_own
        """)
        earlier, own = sides.to_pylist()
        yield _Suspect(
            equal=match["equal"],
            example=match["example"],
            is_whole=match["is_whole"],
            rows=own["rows"],
            repeats=own["repeats"],
            earlier_rows=earlier["rows"],
            earlier_repeats=earlier["repeats"],
        )


def _share_times(batches: Sequence[_Batch]) -> bool:
    spans = sorted((min(file.oldest for file in batch), max(file.newest for file in batch)) for batch in batches)
    return any(newest >= next_oldest for (_, newest), (next_oldest, _) in pairwise(spans))


def _counting_query(duck: Duck, log: Log, batches: Sequence[_Batch], *, with_log: bool) -> str:
    """Returns a query for each batch's distinct rows that have no id: how many it has, and how many came earlier.

    The log's own ingests are batches too, and their numbers are negative.
    """
    source = log.source
    files = [file for batch in batches for file in batch]

    bounds = sorted({position - log.end for position in (0, *log.file_bounds()) if position != log.end})
    bounds += [batch[0].first_number for batch in batches]
    bounds.append(files[-1].next_number)
    sizes = duck.table("sizes", {"batch": bounds[:-1], "size": [end - start for start, end in pairwise(bounds)]})

    digest = twins.digest_sql(source, _comparable(log, files, with_log=with_log))
    columns = f"{staged_names(source)[source.time]} AS time, {digest} AS digest, {NUMBER}"
    has_no_id = f"NOT ({twins.has_id_sql(source)})"
    rows = f"SELECT {columns} FROM {scan_staged(duck, files)} WHERE {has_no_id}"
    if with_log:
        logged = scan_logged(duck, log, twins.compared(source), span_of(files))
        rows += f" UNION ALL SELECT {columns} FROM {logged} WHERE {has_no_id}"
    return f"""
        SELECT time, digest, batch, size, count(*) AS rows, min({NUMBER}) AS example,
            least(count(*), sum(count(*)) OVER equal_rows - count(*)) AS equal,
            min(batch) FILTER (batch >= 0) OVER (equal_rows ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING)
                AS next_batch
        FROM ({rows}) ASOF JOIN {sizes} ON {NUMBER} >= batch GROUP BY time, digest, batch, size
        WINDOW equal_rows AS (PARTITION BY digest ORDER BY batch)
    """


def _comparable(log: Log, files: Sequence[Staged], *, with_log: bool) -> list[str]:
    """Returns the columns to compare. One that some of the events never had would tell them from their own repeats."""
    names = [name for name in twins.compared(log.source) if not any(name in file.absent for file in files)]
    if not with_log:
        return names
    positions = [file.least(log.field_ids[POSITION]) for file in log.files(span_of(files))]
    return [name for name in names if all(position >= log.given_since(name) for position in positions)]
