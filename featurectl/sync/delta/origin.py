"""Follows a Delta table from version to version.

With no `@key`, each commit's added files are new events. With one, the change feed gives the rows' versions. Where
either has gone, the whole table is set beside the log.

A keyed source's first sync is a replay: a snapshot of the earliest version that is left, the feed from there, and then
a snapshot of the latest, which mends whatever the feed got wrong while the table had a key twice.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
from deltalake.exceptions import DeltaError

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import Log
from featurectl.platform.errors import InputError, StoreError, first_line
from featurectl.platform.workspace import Workspace
from featurectl.sync import cursors
from featurectl.sync.delta import feed, history
from featurectl.sync.delta.table import Commit, Table
from featurectl.sync.options import SourceOptions
from featurectl.sync.origin import Batch, Cursor, Lag, Rows, SyncedOrigin

_MOST_VERSIONS = 100
_FEED_HAS_GONE = re.compile(r"not enabled|not have change data|not available|not found", re.IGNORECASE)
_ENABLE_FEED = "set the table's property `delta.enableChangeDataFeed` to true"


class DeltaOrigin(SyncedOrigin):
    """A Delta table. Its cursor has the table's id, the last `version` that has been read, and whether it `replays`."""

    def __init__(self, workspace: Workspace, source: Source, namespace: str) -> None:
        super().__init__(workspace, source, namespace)
        SourceOptions(workspace.settings, source).refuse_all_but(["allow_repeats"])
        self._from_start = f"`featurectl sync {source.name} --from-start`"
        self._goal: Table | None = None
        """The table as it was when this round began."""

    def read(self, duck: Duck, log: Log, cursor: Cursor | None) -> Batch | None:
        with _failures():
            table = self._goal or Table(self.workspace, self.source)
            batch = self._next_batch(duck, log, table, cursor)
        self._goal = table if batch and not batch.is_last else None
        return batch and replace(batch, rows=_guarded(batch))

    def lag(self, cursor: Cursor | None) -> Lag:
        with _failures():
            table = Table(self.workspace, self.source)
            reached = cursor["version"] if cursor and self._is_of(table, cursor) else -1
            if reached == table.version:
                return Lag(0, "version", 0)
            unread = table.commit(reached + 1)
        seconds = (times.now() - unread.time) / times.SECOND if unread and unread.time else None
        return Lag(table.version - reached, "version", seconds)

    def _next_batch(self, duck: Duck, log: Log, table: Table, cursor: Cursor | None) -> Batch | None:
        if cursor is None:
            # In a log that has events, old versions would be taken for the newest.
            replays = self.source.key and not log.end and not self.is_from_start
            start = history.earliest(duck, table) if replays else table
            return self._whole(table) if start is table else self._replayed(self._whole(start))
        if not self._is_of(table, cursor):
            if not self.source.key:
                raise self._refusal("the table has been made anew")
            return self._whole(table, "the table has been made anew, and so was read whole")
        if self.source.key and cursor["columns"] != cursors.declaration(self.source):
            return self._whole(table)
        if cursor["version"] == table.version:
            return self._whole(table) if cursor.get("replays") else None
        first = cursor["version"] + 1
        last = min(table.version, first + _MOST_VERSIONS - 1)
        if not self.source.key:
            return self._appends(table, first, last)
        batch = self._changes(duck, table, first, last)
        if not cursor.get("replays"):
            return batch
        if batch.kind == "changes":
            batch.rows = [history.backdated(duck, log, rows) for rows in batch.rows]
        return self._replayed(batch)

    def _replayed(self, batch: Batch) -> Batch:
        """Returns the batch as a step of the replay, which goes on from its cursor even after a kill."""
        remedy = (
            f"it may be in the table's history only. Once the table is right, {self._from_start} reads it as it is, "
            "without the rest of that history"
        )
        return replace(
            batch, cursor={**batch.cursor, "replays": True}, is_last=False, remedy=remedy, is_read_again=True
        )

    def _appends(self, table: Table, first: int, last: int) -> Batch:
        """Returns the rows that these versions added, up to one that removes rows."""
        commits: list[Commit] = []
        for version in range(first, last + 1):
            commit = table.commit(version)
            if commit is None:
                unseen = f"the table's log no longer has version {version}, so the table was read whole"
                return self._whole(table, f"{unseen}. Any rows that it has lost since then still count")
            if commit.removes_rows and not commits:
                raise self._refusal(f"version {version} ({commit.operation}) deletes or changes rows")
            if commit.removes_rows:
                break
            commits.append(commit)
        files = [added for commit in commits for added in commit.added]
        reached = first + len(commits) - 1
        if table.maps_columns or not all(map(table.has_file, files)):
            # The rows are elsewhere by now, and a later version must not be passed over for that.
            for version in range(reached + 1, table.version + 1):
                commit = table.commit(version)
                if commit and commit.removes_rows:
                    raise self._refusal(f"version {version} ({commit.operation}) deletes or changes rows")
            return self._whole(table)
        rows = (rows for added in files for rows in table.rows_of(added))
        remedy = f"correct it in the table, and run {self._from_start}"
        return Batch("new", rows, self._cursor(table, reached), is_last=reached == table.version, remedy=remedy)

    def _changes(self, duck: Duck, table: Table, first: int, last: int) -> Batch:
        """Returns the changes of these versions, or of as many as fit in memory."""
        if not table.has_feed:
            versions = range(first, table.version + 1)
            if all(commit and not commit.added and not commit.removes_rows for commit in map(table.commit, versions)):
                return Batch("new", [], self._cursor(table, table.version))
            only_ends = "the table has no change feed, so each sync reads it whole and misses the states in between"
            return self._whole(table, f"{only_ends}: {_ENABLE_FEED}")
        try:
            rows = feed.changes(duck, table, self.source, first, last)
        except (DeltaError, pa.ArrowException) as error:
            if not _FEED_HAS_GONE.search(str(error)):
                raise
            gap = f"the change feed lacks some versions from {first} on, so the table was read whole"
            return self._whole(table, f"{gap}. The states in between are not in the log")
        is_last = last == table.version
        if rows:
            remedy = f"correct it in the table, and run {self._from_start}"
            return Batch("changes", [rows], self._cursor(table, last), is_last=is_last, remedy=remedy)
        if first < last:
            return self._changes(duck, table, first, (first + last) // 2)
        return replace(self._whole(table.at(last)), is_last=is_last)

    def _whole(self, table: Table, warning: str = "") -> Batch:
        warnings = [f"source `{self.source.name}`: {warning}"] if warning else []
        cursor = self._cursor(table, table.version)
        if not self.source.key:
            return Batch("overlapping", table.rows(), cursor, warnings=warnings)
        commit = table.commit(table.version)
        return Batch("snapshot", table.rows(), cursor, (commit and commit.time) or times.now(), warnings=warnings)

    def _cursor(self, table: Table, version: int) -> Cursor:
        table.columns  # noqa: B018 - it raises for a dropped column, even where no row is read
        return {"table": table.id, "version": version, "columns": cursors.declaration(self.source)}

    def _is_of(self, table: Table, cursor: Cursor) -> bool:
        return bool(cursor["table"] == table.id and cursor["version"] <= table.version)

    def _refusal(self, cause: str) -> InputError:
        hint = (
            "to follow such changes, declare the source under a new name, with a `@key`. "
            f"To keep the events so far and add the table's other rows, run {self._from_start}"
        )
        return InputError(f"{cause}, and a source with no `@key` takes only appends", hint)


def _guarded(batch: Batch) -> Iterator[Rows]:
    with _failures():
        yield from batch.rows


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except (DeltaError, pa.ArrowException, OSError) as error:
        hint = "check that this user may read its files. If those of older versions are gone, pass `--from-start`"
        raise StoreError(f"the Delta table cannot be read: {first_line(error)}", hint) from None
