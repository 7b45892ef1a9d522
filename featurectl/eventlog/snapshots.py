"""Turns a snapshot, which is a whole table at one time, into the versions that a keyed source's log lacks.

- A row that equals its current version adds nothing.
- Any other row is a new version. It takes effect at its own time, unless that is not after the version that it
  replaces, and then at the snapshot's.
- A current row that the snapshot lacks is deleted at the snapshot's time.
- If a later snapshot is in the log already, it goes on being true: what this one changes is changed back at its time.

Rows are compared by their hashes, in tables that spill to disk, so a snapshot may be far larger than memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED, DELETED
from featurectl.compiler.types import INT, TIMESTAMP
from featurectl.eventlog import twins
from featurectl.eventlog.duck import Duck, rows_per_batch
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import Range
from featurectl.eventlog.staging import NUMBER, Staged, scan_logged, scan_staged, staged_names
from featurectl.eventlog.versions import is_newest_sql, key_sql
from featurectl.kernels.columns import TIME, raw_values
from featurectl.platform.errors import InputError, shown

_PICK = np.dtype([("is_picked", np.bool_), ("number", np.int64), ("effect", np.int64)])


@dataclass(frozen=True)
class Snapshot:
    """What is known of a snapshot, apart from its rows."""

    time: int
    is_latest: bool = False
    """Whether it is known to come after all that is logged, even a version whose own time is later."""
    spared: Sequence[pa.Table] = ()
    """The keys of the rows that it has but could not give. They stay as they are."""


class Difference(NamedTuple):
    """The versions that a snapshot adds."""

    events: str
    """The SQL for them, as staged events."""
    next_number: int


def difference(duck: Duck, log: Log, staged: Sequence[Staged], snapshot: Snapshot) -> Difference | None:
    """Returns what the staged rows add to the log, or None if both are empty. No two may have the same key."""
    names = [column.name for column in log.source.logged_columns]
    logged = scan_logged(duck, log, names, Range())
    given = scan_staged(duck, staged) if staged else None
    if given is None and logged is None:
        return None
    no_rows = f"(FROM {given or logged} LIMIT 0)"
    comparison = _Comparison(duck, log, given or no_rows, logged or no_rows, snapshot)
    return comparison.difference(max((file.next_number for file in staged), default=0))


class _Comparison:
    """The queries that set a snapshot beside a log. Each table that they keep has a key and a few numbers a row."""

    def __init__(self, duck: Duck, log: Log, given: str, logged: str, snapshot: Snapshot) -> None:
        self._duck = duck
        self._source = log.source
        self._end = log.end
        self._given = given
        self._logged = logged
        self._snapshot = snapshot
        self._columns = staged_names(log.source)
        self._key = key_sql(log.source)
        self._changed = self._columns[CHANGED]
        self._deleted = self._columns[DELETED]
        self._digest = twins.digest_sql(log.source, twins.compared(log.source))
        self._time = _time_sql(snapshot.time)
        taken = [] if snapshot.is_latest else [load.snapshot_at for load in log.loads.standing]
        self._next_time = min((time for time in taken if time is not None and time > snapshot.time), default=None)
        """The time of the first later snapshot that the log has."""

    def difference(self, first_number: int) -> Difference:
        """Returns the new versions. Those that are not among the staged rows are numbered from `first_number`."""
        duck = self._duck
        rows = duck.keep("snapshot_rows", self._rows())
        self._refuse_repeated_key(rows)
        changes = duck.keep("snapshot_changes", self._changes(rows))
        made = duck.keep("snapshot_made", self._made(changes, first_number))
        new = f"SELECT staged_number, staged_number, effect FROM {changes} WHERE staged_number IS NOT NULL"
        copies = f"SELECT copied_number, {NUMBER}, effect FROM {made} WHERE copied_number IS NOT NULL"
        queries = [
            f"FROM (FROM {self._given} LIMIT 0)",  # It gives each column its type.
            f"SELECT {self._delete_columns()}, {NUMBER} FROM {made} WHERE copied_number IS NULL",
            self._picked("snapshot_new", self._given, range(first_number), new),
            self._picked("snapshot_copies", self._logged, range(-self._end, 0), copies),
        ]
        events = " UNION ALL BY NAME ".join(filter(None, queries))
        return Difference(f"({events})", first_number + duck.fetch_value(f"SELECT count(*) FROM {made}"))

    def _picked(self, name: str, events: str, numbers: range, picks: str) -> str | None:
        """Returns a query for some of the events, or None for none. `picks` has each one's number, new number and time.

        They are looked up in an array on disk. A join of whole rows would run out of a small memory.
        """
        duck = self._duck
        if not duck.fetch(f"{picks} LIMIT 1").num_rows:
            return None
        chosen = np.memmap(duck.scratch / f"{name}.picks", _PICK, "w+", shape=len(numbers))
        for batch in duck.stream(picks, rows_per_batch([INT, INT, TIMESTAMP])):
            places, new_numbers, effects = (raw_values(column, np.int64) for column in batch.columns)
            places = places - numbers.start
            chosen["is_picked"][places] = True
            chosen["number"][places] = new_numbers
            chosen["effect"][places] = effects

        path = duck.scratch / f"{name}.parquet"
        schema = duck.fetch(f"FROM {events} LIMIT 0").schema
        types = [column.type for column in self._source.logged_columns]
        with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer:
            for batch in duck.stream(f"FROM {events}", rows_per_batch(types)):
                found = chosen[raw_values(batch[NUMBER], np.int64) - numbers.start]
                columns = dict(zip(schema.names, batch.columns, strict=True))
                columns |= {NUMBER: pa.array(found["number"]), self._changed: pa.array(found["effect"], TIME)}
                writer.write_table(pa.table(columns).cast(schema).filter(found["is_picked"]))
        return f"FROM {duck.parquet(name, [str(path)])}"

    def _rows(self) -> str:
        """Returns a query for the snapshot's rows, each with its own time.

        A row that is in the table has taken effect, so only a stated `@changed` can be after the snapshot's time.
        """
        stated = self._columns[self._source.changed] if self._source.changed else "NULL"
        return f"""
            SELECT {self._key}, {NUMBER} AS staged_number, {self._deleted} AS is_delete, {self._digest} AS new_digest,
                CASE WHEN {stated} IS NULL THEN least({self._changed}, {self._time}) ELSE {self._changed} END AS own
            FROM {self._given}
        """

    def _refuse_repeated_key(self, rows: str) -> None:
        query = f"SELECT {self._key} FROM {rows} GROUP BY ALL HAVING count(*) > 1 ORDER BY min(staged_number) LIMIT 1"
        repeated = self._duck.fetch(query)
        if not repeated.num_rows:
            return
        pairs = zip(self._source.key, repeated.columns, strict=True)
        key = " and ".join(f"`{name}` {_spelled(column[0])}" for name, column in pairs)
        raise InputError(
            f"the snapshot of `{self._source.name}` has more than one row with {key}",
            "a snapshot has each row once: remove the repeats, or mark each column of the table's key with `@key`. "
            "Nothing was stored",
        )

    def _changes(self, rows: str) -> str:
        """Returns a query for each row that changes: when it does, its staged version if any, and the one replaced."""
        key = self._key
        changed = self._changed
        is_by_then = "true" if self._snapshot.is_latest else f"{changed} <= greatest({self._time}, own)"
        versions = f"""(
            SELECT {key}, {changed}, {NUMBER}, NOT {self._deleted} AS was_there, {self._digest} AS old_digest
            FROM {self._logged}
        )"""
        current = f"""(
            SELECT {key}, {changed} AS replaced, {NUMBER} AS replaced_number, was_there, old_digest
            FROM {versions} LEFT JOIN {rows} USING ({key}) WHERE {is_by_then} QUALIFY {is_newest_sql(self._source)}
        )"""
        return f"""
            SELECT {key}, staged_number, replaced, replaced_number, was_there,
                if(replaced IS NULL OR own > replaced, own, greatest({self._time}, replaced)) AS effect
            FROM (FROM {current}{self._without_spared(rows)}) FULL JOIN {rows} USING ({key})
            WHERE CASE
                WHEN is_delete IS NOT false THEN was_there
                ELSE was_there IS NOT true OR old_digest != new_digest
            END
        """

    def _without_spared(self, rows: str) -> str:
        """Returns the SQL that leaves out the spared rows, unless the snapshot has a good row with that key too."""
        if not self._snapshot.spared:
            return ""
        keys = pa.concat_tables(self._snapshot.spared)
        spared = self._duck.table("spared_rows", {self._columns[name]: keys[name] for name in self._source.key})
        return f" ANTI JOIN (FROM {spared} ANTI JOIN {rows} USING ({self._key})) USING ({self._key})"

    def _made(self, changes: str, first_number: int) -> str:
        """Returns a query for the versions that no staged row gives: deletes, and copies of logged versions."""
        key = self._key
        made = f"SELECT {key}, effect, NULL::BIGINT AS copied_number FROM {changes} WHERE staged_number IS NULL"
        if self._next_time is not None:
            next_time = _time_sql(self._next_time)
            between = f"""(
                SELECT {key}, max({self._changed}) AS latest FROM {self._logged}
                WHERE {self._changed} <= {next_time} GROUP BY ALL
            )"""
            made += f"""
                UNION ALL SELECT {key}, {next_time}, CASE WHEN was_there THEN replaced_number END
                FROM {changes} LEFT JOIN {between} USING ({key})
                WHERE effect <= {next_time} AND latest IS NOT DISTINCT FROM replaced
            """
        number = f"{first_number - 1:d} + row_number() OVER (ORDER BY effect, {key})"
        return f"SELECT *, {number} AS {NUMBER} FROM ({made})"

    def _delete_columns(self) -> str:
        """Returns the SQL list of the columns that a delete has values in."""
        source = self._source
        values = dict.fromkeys((source.time, source.changed, source.arrived, CHANGED), "effect")
        values |= dict.fromkeys((source.deleted, DELETED), "true")
        values |= {name: self._columns[name] for name in source.key}
        return ", ".join(f"{value} AS {self._columns[name]}" for name, value in values.items() if name)


def _time_sql(time: int) -> str:
    return f"make_timestamptz({time:d}::BIGINT)"


def _spelled(value: pa.Scalar) -> str:
    return times.format_time(value.value) if pa.types.is_timestamp(value.type) else shown(value.as_py())
