"""Finds the entities whose online rows are stale, and how much of each row must be made again from the log.

New events, new versions and corrections all come down to this. No aggregate is ever reversed.

- Events that only add to windows need just the tiles that they fall in.
- So do removed events, unless an entity's newest event was among them. Its row then counts back from an earlier time,
  and needs tiles that it had dropped.
- Any other row is made whole: one with a tile of all history, a held one, and one of a keyed source.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.layout import Layout, layout_of
from featurectl.compiler.plan import CHANGED, View
from featurectl.compiler.types import INT_MAX, INT_MIN
from featurectl.eventlog.duck import Duck, connect
from featurectl.eventlog.reader import POSITION, Range, SourceReader
from featurectl.kernels.columns import Bools, Ints, whole
from featurectl.offline.tiles import KeyedTiles, held_range, tiles_of
from featurectl.platform.workspace import Workspace

_TABLE_NUMBERS = count()


class Entities(NamedTuple):
    """Some entities' keys, as one array for each key column, and the events that their whole rows are made from."""

    keys: list[pa.Array]
    within: Range


class Patch(NamedTuple):
    """Entities whose stored rows are right but for the tiles of some span of time."""

    entities: Entities
    within: Range
    """The events that make those tiles whole."""
    dropped: tuple[int, int] | None
    """The stored tiles that start in this span may have events that are gone. It is None if none is gone."""


class Stale(NamedTuple):
    """What one view needs, to be up to its log."""

    remade: Entities | None = None
    patched: Patch | None = None


class Changes:
    """What has happened to a source since some rows were made: its `new` events, and those that were `removed`."""

    def __init__(
        self, duck: Duck, reader: SourceReader, views: Sequence[View], new: Range, removed: Sequence[SourceReader]
    ) -> None:
        """`views` are all that will be asked about, so that one scan can serve them."""
        self._duck = duck
        self._reader = reader
        self._new = new
        self._removed = removed
        self._key_columns = list(dict.fromkeys(key.column for view in views for key in view.keys))
        self._versions: dict[int | None, str | None] = {}
        self._entities: dict[tuple[tuple[str, ...], Range, bool], pa.Table | None] = {}

    @property
    def only_adds(self) -> bool:
        """Whether every tile can only have gained events."""
        return not self._removed and not self._reader.source.key

    def are_more_than(self, events: int) -> bool:
        """Returns whether more events than that are new or removed."""
        events -= sum(reader.events for reader in self._removed)
        if self._reader.most_rows(self._new) <= events:
            return False
        new = self._reader.scan(self._duck, [POSITION], self._new)
        return new is None or bool(self._duck.fetch_value(f"SELECT count(*) FROM {new}") > events)

    def stale(self, view: View, until: int | None, limit: int) -> Stale | None:
        """Returns what is stale in a view's rows, which are held at `until` if that is given.

        It returns None if more than `limit` entities are touched.
        """
        layout = layout_of(view)
        within = held_range(self._reader, until)
        has_spans = layout.expiry is not None and until is None and not self._reader.source.key
        columns = tuple(key.column for key in view.keys)
        asked = (columns, within, has_spans)
        if asked not in self._entities:
            self._entities[asked] = self._touched_entities(columns, within, has_spans, limit + 1)
        touched = self._entities[asked]
        if touched is None or not touched.num_rows:
            return Stale()
        if touched.num_rows > limit:
            return None

        keys = list(map(whole, touched.columns[: len(columns)]))
        if not has_spans:
            return Stale(remade=Entities(keys, within))
        if self._removed:
            return _after_removals(layout, keys, touched)
        oldest = int(_times(touched, "oldest").min())
        entities = Entities(keys, _live_range(layout, oldest))
        return Stale(patched=Patch(entities, Range(_tile_start(layout, oldest)), None))

    def _touched_entities(self, columns: Sequence[str], within: Range, has_spans: bool, limit: int) -> pa.Table | None:
        """Returns the keys of the touched entities, and with `has_spans` the times that tell which tiles are stale."""
        reader = self._reader
        source = reader.source
        if not source.key:
            events = self._touched_events([*columns, source.time], within)
        elif set(columns) <= set(source.key):  # A row cannot move to another entity.
            events = self._touched_events(columns, Range())
        else:
            events = self._touched_versions(within.arrived)
        if events is None:
            return None

        keys = self._fields(columns)
        grouped = f"FROM {events} WHERE {reader.none_is_null(columns)} GROUP BY {keys} LIMIT {limit:d}"
        if not has_spans:
            return self._duck.fetch(f"SELECT {keys} {grouped}")
        time = reader.field(source.time)
        spans = f"SELECT {keys}, epoch_us(min({time})) AS oldest"
        if not self._removed:
            return self._duck.fetch(f"{spans} {grouped}")

        spans += f", epoch_us(max({time})) AS latest, epoch_us(max({time}) FILTER (is_removed)) AS latest_removed"
        touched = self._keep(f"{spans}, bool_or(NOT is_removed) AS has_new {grouped}")
        remaining = reader.scan(self._duck, [*columns, source.time], Range())
        if remaining is None:
            return self._duck.fetch(f"SELECT *, NULL::BIGINT AS newest FROM {touched}")
        theirs = f"{remaining} SEMI JOIN {touched} USING ({keys})"
        newest = f"(SELECT {keys}, epoch_us(max({time})) AS newest FROM {theirs} GROUP BY {keys})"
        return self._duck.fetch(f"FROM {touched} LEFT JOIN {newest} USING ({keys})")

    def _touched_events(self, names: Sequence[str], within: Range) -> str | None:
        """Returns a subquery of such events as are new or removed, with `is_removed`. It is good until a next scan."""
        names = list(dict.fromkeys(names))
        parts = self._removed_events(names, within)
        new = self._reader.scan(self._duck, names, replace(self._new, until=within.until, arrived=within.arrived))
        if new:
            parts.append(f"SELECT {self._fields(names)}, false AS is_removed FROM {new}")
        return _union(parts)

    def _removed_events(self, names: Sequence[str], within: Range) -> list[str]:
        """Returns, for each correction that has removed such events, a query of them that outlasts later scans."""
        queries = []
        for removed in self._removed:
            if events := removed.scan(self._duck, names, within):
                fields = ", ".join(f"{removed.field(name)} AS {self._reader.field(name)}" for name in names)
                queries.append(f"FROM {self._keep(f'SELECT {fields}, true AS is_removed FROM {events}')}")
        return queries

    def _touched_versions(self, arrived: int | None) -> str | None:
        """Returns a table of the versions that are new or removed, and of the one before each in its row's order.

        That one has been superseded or has come back, and may be another entity's.
        """
        if arrived not in self._versions:
            self._versions[arrived] = self._find_versions(Range(arrived=arrived))
        return self._versions[arrived]

    def _find_versions(self, within: Range) -> str | None:
        reader = self._reader
        row_key = self._fields(reader.source.key)
        touched = self._touched_events(reader.source.key, within)
        if touched is None:
            return None
        rows = self._keep(f"SELECT DISTINCT {row_key} FROM {touched}")

        names = list(dict.fromkeys([*reader.source.key, *self._key_columns, CHANGED, POSITION]))
        parts = self._removed_events(names, within)
        if logged := reader.scan(self._duck, names, within):
            theirs = f"{logged} SEMI JOIN {rows} USING ({row_key})"
            parts.append(f"SELECT {self._fields(names)}, false AS is_removed FROM {theirs}")
        is_touched = f"(is_removed OR {reader.field(POSITION)} >= {self._new.position or 0:d})"
        # A correction may also have put a version back, or changed it in its place. It is then here twice.
        in_order = f"PARTITION BY {row_key} ORDER BY {self._fields([CHANGED, POSITION])}, is_removed DESC"
        return self._keep(
            f"SELECT {self._fields(self._key_columns)} FROM {_union(parts)} "
            f"QUALIFY {is_touched} OR lead({is_touched}) OVER ({in_order})"
        )

    def _fields(self, names: Sequence[str]) -> str:
        return ", ".join(map(self._reader.field, dict.fromkeys(names)))

    def _keep(self, query: str) -> str:
        return self._duck.keep(f"stale_{next(_TABLE_NUMBERS)}", query)


def whole_tiles(
    workspace: Workspace, reader: SourceReader, view: View, until: int | None, keys: Sequence[pa.Array]
) -> Iterator[KeyedTiles]:
    """Yields all the tiles of these entities, for rows that are held at `until` if that is given."""
    with connect(workspace) as duck:
        yield from tiles_of(duck, reader, view, keys, held_range(reader, until), times.now())


def _after_removals(layout: Layout, keys: list[pa.Array], touched: pa.Table) -> Stale:
    """Sorts the entities of a view that has only windows into those to make whole, to patch, and to leave alone."""
    latest_removed = _times(touched, "latest_removed")
    newest = _times(touched, "newest")
    goes_back = newest < latest_removed

    # A row keeps no tile from before this, even if it was written while its newest event was ahead of the clock.
    reach = max(series.window.length + series.window.step for series in layout.series if series.window)
    oldest_kept = np.clip(newest, times.EARLIEST, times.now()) - times.MAX_AHEAD - reach
    has_new = touched["has_new"].to_numpy()
    is_patched = ~goes_back & (has_new | (latest_removed >= oldest_kept))

    def entities(chosen: Bools) -> Entities:
        least_newest = newest[chosen & (newest != INT_MIN)].min(initial=INT_MAX)
        return Entities([key.filter(chosen) for key in keys], _live_range(layout, int(least_newest)))

    patch = None
    if is_patched.any():
        since = _tile_start(layout, int(_times(touched, "oldest")[is_patched].min()))
        until = _tile_start(layout, int(_times(touched, "latest")[is_patched].max())) + _longest_step(layout)
        patch = Patch(entities(is_patched), Range(since, until), (since, until))
    return Stale(entities(goes_back) if goes_back.any() else None, patch)


def _times(table: pa.Table, name: str) -> Ints:
    """Returns a column of times, in which a null is before them all."""
    values: Ints = table[name].fill_null(INT_MIN).to_numpy()
    return values


def _live_range(layout: Layout, least_newest: int) -> Range:
    """Returns the events that can be in a row whose newest event is no older than this."""
    return Range(layout.first_counted(min(least_newest, times.now())))


def _longest_step(layout: Layout) -> int:
    return max(series.window.step for series in layout.series if series.window)


def _tile_start(layout: Layout, time: int) -> int:
    """Returns the start of the longest tile that this time falls in. A tile of every other series starts there too."""
    return time // _longest_step(layout) * _longest_step(layout)


def _union(queries: Sequence[str]) -> str | None:
    return f"({' UNION ALL '.join(queries)})" if queries else None
