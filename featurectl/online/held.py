"""One generation of a view's rows, held in this process.

Each row is kept as the store has it. Beside it, each feature that is a number, a time or a bool has a column of
finished values, and each row the stretch of time for which those hold. All else is made from the row when it is read.
"""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import Feature, View
from featurectl.compiler.types import BOOL, INT_MAX, INT_MIN
from featurectl.kernels.columns import Bools, Ints, arrow_type, bitmap, from_slots, known_in, to_slots
from featurectl.kernels.finished import Spans, drifts, gather
from featurectl.kernels.fold import TileReader
from featurectl.kernels.tiles import Tiles
from featurectl.online.keys import Key, key_array, split
from featurectl.online.rows import RowFormat, damaged

NO_ROW = 0
"""The number of every key that has no row. It reads as an entity with no events."""
_ROWS_PER_READ = 10_000
# What Python spends on a row: its key, its number, their entry in a dict, and the header of its bytes.
_OVERHEAD = 130
_Objects = NDArray[Any]


def _is_kept(feature: Feature) -> bool:
    return not (feature.type.is_blob or feature.type.item or drifts(feature))


class Features:
    """Some of a view's features, prepared for reading from any `HeldRows` of that view's version."""

    def __init__(self, view: View, names: Sequence[str]) -> None:
        layout, features = layout_of(view), [view.feature(name) for name in dict.fromkeys(names)]
        self.view, self.format = view, RowFormat(view.name, layout)
        self._kept, self._made = [f for f in features if _is_kept(f)], [f for f in features if not _is_kept(f)]
        self._kept_reader, self._made_reader = TileReader(layout, self._kept), TileReader(layout, self._made)
        order = sorted(feature.name for feature in view.features if _is_kept(feature))
        self.columns = np.array([order.index(feature.name) for feature in self._kept], np.int64)
        self._types = list({feature.type for feature in self._kept} - {BOOL})
        self._parents = [-1 if f.type == BOOL else self._types.index(f.type) for f in self._kept]

    def finish(self, tiles: Tiles, time: int) -> tuple[Ints, Bools]:
        """A line for each of `columns`."""
        shape = len(self._kept), len(tiles.newest)
        slots, known = np.empty(shape, np.int64), np.empty(shape, np.bool_)
        for at, array in enumerate(self._fold(self._kept_reader, tiles, time)):
            slots[at], known[at] = to_slots(array, self._kept[at].type)[0], known_in(array)
        return slots, known

    def read(self, picked: "Picked", time: int) -> dict[str, pa.Array]:
        slots, known, size = picked.slots, picked.known, len(picked.packed)
        passed = np.flatnonzero((picked.until <= time) | (picked.since > time))
        if len(passed) and self._kept:
            tiles = picked.tiles if len(passed) == size else self.format.unpack(picked.packed[passed].tolist())
            slots[:, passed], known[:, passed] = self.finish(tiles, time)
        buffers = [bitmap(known.reshape(-1)), pa.py_buffer(slots.reshape(-1))]
        parents = [pa.Array.from_buffers(arrow_type(type_), slots.size, buffers) for type_ in self._types]
        arrays = {
            feature.name: parents[parent].slice(at * size, size)
            if parent >= 0
            else from_slots(slots[at], known[at], BOOL)
            for at, (feature, parent) in enumerate(zip(self._kept, self._parents, strict=True))
        }
        if self._made:
            arrays.update(
                zip((f.name for f in self._made), self._fold(self._made_reader, picked.tiles, time), strict=True)
            )
        return arrays

    def _fold(self, reader: TileReader, tiles: Tiles, time: int) -> list[pa.Array]:
        try:
            return reader.read(tiles, np.arange(len(tiles.newest)), time)
        except ValueError:
            raise damaged(self.view.name) from None


@dataclass
class Picked:
    """Some rows as they were at one moment, with the finished values of some `Features`."""

    format: RowFormat
    packed: _Objects
    newest: Ints
    since: Ints
    until: Ints
    slots: Ints
    known: Bools

    @cached_property
    def tiles(self) -> Tiles:
        return self.format.unpack(self.packed.tolist())


class HeldRows:
    """Any thread may read, and only its replica's writes.

    A key keeps its row number for as long as this object lives, even if its row is removed and comes back. Numbers
    count up from 1, with no gaps. Arrays of them are int64.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.size = 1
        """One more than the highest row number."""
        self.count = 0
        """Of the rows that have not been removed."""
        self.revision = 0
        self._all = Features(view, sorted(feature.name for feature in view.features if _is_kept(feature)))
        self._spans = Spans(layout_of(view), view.features)
        self._prepared: dict[tuple[str, ...], Features] = {}
        self._lock, self._numbers = threading.Lock(), dict[Key, int]()
        self._keys, self._packed = np.full(1, None, object), np.full(1, b"", object)
        self._newest, self._since, self._until = np.full(1, INT_MIN), np.full(1, INT_MIN), np.full(1, INT_MAX)
        self._revised, self._due = np.zeros(1, np.int64), np.full(1, INT_MAX)
        self._slots, self._known = self._all.finish(self._all.format.unpack([b""]), 0)
        self._object_bytes, self._next_until, self._next_due = 0, INT_MAX, INT_MAX
        self.pick([], self._all)  # Compiles.

    @property
    def bytes(self) -> int:
        return self._object_bytes + len(self._keys) * (7 * 8 + 9 * len(self._slots))

    def numbers(self, keys: Sequence[Key]) -> Ints:
        """Of keys as `online.keys.combine` spells them. `NO_ROW` for one that has never had a row."""
        return np.fromiter(map(self._numbers.get, keys, repeat(NO_ROW)), np.int64, len(keys))

    def present(self) -> Ints:
        """The numbers of all rows that have not been removed, ascending."""
        with self._lock:
            return np.flatnonzero(self._newest[: self.size] != INT_MIN)

    def keys(self, rows: Ints) -> list[Key]:
        """The reverse of `numbers`."""
        keys: list[Key] = self._keys[rows].tolist()
        return keys

    def key_columns(self, rows: Ints) -> dict[str, pa.Array]:
        """The keys as a request has them: a column for each of the view's."""
        parts = split(self.keys(rows), [key.type for key in self.view.keys])
        return {key.name: key_array(part, key.type) for key, part in zip(self.view.keys, parts, strict=True)}

    def newest(self, rows: Ints) -> Ints:
        """The time of each row's newest event. INT_MIN for one that is removed."""
        return self._newest[rows]

    def read(self, names: Sequence[str], rows: Ints | None = None, at: int | None = None) -> dict[str, pa.Array]:
        """Those features, now or at a given time, as a lookup gives them.

        Without `rows` it reads every number below `size`, so that a value's place is its row's number.
        `kernels.columns` turns the arrays into NumPy's: see `matrix_of`, `raw_values` and `known_in`.
        """
        features = self._prepared.get(tuple(names)) or Features(self.view, names)
        self._prepared = {**(self._prepared if len(self._prepared) < 100 else {}), tuple(names): features}
        rows = np.arange(self.size) if rows is None else np.ascontiguousarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.size:
            raise IndexError(f"view `{self.view.name}` has no such row")
        parts = []
        for start in range(0, len(rows) or 1, _ROWS_PER_READ):
            picked = self._pick(rows[start : start + _ROWS_PER_READ], features)
            parts.append(features.read(picked, times.now() if at is None else at))
        return parts[0] if len(parts) == 1 else {name: pa.concat_arrays([p[name] for p in parts]) for name in parts[0]}

    def pick(self, keys: Sequence[Key], features: Features) -> Picked:
        return self._pick(self.numbers(keys), features)

    def changed(self, revision: int) -> tuple[int, Ints, Ints]:
        """The revision now, the rows that may have changed since the given one, and those removed since."""
        with self._lock:
            now = times.now()
            if revision == self.revision and now < self._next_until:
                return revision, np.empty(0, np.int64), np.empty(0, np.int64)
            rows = np.flatnonzero((self._revised[: self.size] > revision) | (self._until[: self.size] <= now))
            is_gone = self._newest[rows] == INT_MIN
            return self.revision, rows[~is_gone], rows[is_gone]

    def put(self, keys: Sequence[Key], packed: Sequence[Any], life: int | None) -> None:
        """Distinct keys. An empty row removes its key's. The store keeps a row for `life` after its newest event."""
        rows, lengths = self.numbers(keys), np.fromiter(map(len, packed), np.int64, len(keys))
        is_new = (rows == NO_ROW) & (lengths > 0)
        rows[is_new] = np.arange(self.size, self.size + np.count_nonzero(is_new))
        given, values = np.empty((2, len(keys)), object)
        given[:], values[:] = keys, packed
        added, chosen = given[is_new].tolist(), rows != NO_ROW
        self._make_room(self.size + len(added))
        self._keys[rows[is_new]] = given[is_new]
        old = list(map(len, self._packed[rows[chosen]]))
        newest = self._finish(rows[chosen], values[chosen], len(added))
        self._numbers.update(zip(added, rows[is_new].tolist(), strict=True))
        self._object_bytes += int(lengths.sum()) - sum(old) + sum(map(sys.getsizeof, added)) + _OVERHEAD * len(added)
        self.count += int(np.count_nonzero(lengths)) - sum(map(bool, old))
        if life is not None:
            self.postpone(rows[chosen], np.where(newest == INT_MIN, INT_MAX, newest + life))

    def refresh(self, most: int) -> bool:
        """Finishes again some of the rows in which a tile has left a window. Whether there were any."""
        now = times.now()
        if now < self._next_until:
            return False
        rows = np.flatnonzero(self._until[: self.size] <= now)[:most]
        self._finish(rows, self._packed[rows], 0)
        self._next_until = int(self._until[: self.size].min())
        return len(rows) > 0

    def due(self, most: int) -> Ints:
        """Some of the rows that the store may have expired by now."""
        if times.now() < self._next_due:
            return np.empty(0, np.int64)
        self._next_due = int(self._due[: self.size].min())
        return np.flatnonzero(self._due[: self.size] <= times.now())[:most]

    def postpone(self, rows: Ints, due: Ints) -> None:
        self._due[rows] = due
        self._next_due = int(due.min(initial=self._next_due))

    def _pick(self, rows: Ints, features: Features) -> Picked:
        with self._lock:
            spans = self._newest[rows], self._since[rows], self._until[rows]
            values = gather(self._slots, self._known, features.columns, rows)
            return Picked(features.format, self._packed[rows], *spans, *values)

    def _finish(self, rows: Ints, packed: _Objects, added: int) -> Ints:
        tiles, now = self._all.format.unpack(packed.tolist()), times.now()
        (slots, known), (since, until) = self._all.finish(tiles, now), self._spans.around(tiles, now)
        with self._lock:
            self.revision += 1
            self._slots[:, rows], self._known[:, rows], self._packed[rows] = slots, known, packed
            self._newest[rows], self._since[rows], self._until[rows] = tiles.newest, since, until
            self._revised[rows], self._next_until = self.revision, int(until.min(initial=self._next_until))
            self.size += added
        return tiles.newest

    def _make_room(self, size: int) -> None:
        if size <= len(self._keys):
            return
        more = size + size // 4 - len(self._keys)
        for name in ("_keys", "_packed", "_newest", "_since", "_until", "_revised", "_due", "_slots", "_known"):
            array = getattr(self, name)
            setattr(self, name, np.concatenate([array, np.repeat(array[..., :1], more, -1)], -1))
