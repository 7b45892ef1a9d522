"""One generation of a view's rows, in this process's memory.

Each row is kept as the store has it. Beside that, each feature that is a number, a time or a bool has a column of
*finished* values, in one array in which a row's values lie side by side. Each row also has its *span*: the stretch of
time in which no tile leaves any of its windows, so that those values hold. Outside its span, and for the other
features, a row's tiles are merged when it is read.
"""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import View
from featurectl.compiler.types import INT_MAX, INT_MIN
from featurectl.kernels.columns import Bools, Ints, known_in
from featurectl.kernels.finished import Spans, gather
from featurectl.online.keys import Key, KeyColumn, is_text, key_array, spelled, split
from featurectl.online.replica.columns import FeatureReader, Picked, column_names
from featurectl.online.replica.key_index import NO_ROW, KeyIndex, Objects, objects
from featurectl.online.rows import DamagedRowError, damaged

_ROWS_PER_READ = 10_000
_MOST_READERS = 100
_OVERHEAD = 120
"""The size of the header of a row's bytes, and of what the allocator wastes."""
_NEWEST, _SINCE, _UNTIL = range(3)
"""The places in a row's line of `_times`: its newest event, and the start and the end of its span."""
_DAMAGED = (times.EARLIEST, INT_MAX, INT_MAX)
"""The line of a damaged row, whose span never comes."""
_REFRESH_PAUSE = times.SECOND // 5
_NO_ROWS = np.empty(0, np.int64)
_Packed = Sequence[bytes]
"""Rows as the store has them. Inside the class, `bytes` is the name of a property."""


class ReplicaTable:
    """A view's rows, by number. Any thread may read them, and only their replica's thread writes.

    A key keeps its row number for as long as this object lives, even if its row is removed and comes back. Numbers
    count up from 1, with no gaps. Arrays of them are int64.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.size = 1
        """One more than the highest row number."""
        self.count = 0
        """The number of rows that have not been removed."""
        self.revision = 0
        """It goes up with every change."""
        self.lock = threading.RLock()
        """Nothing changes while a thread has this lock. Keep that short."""
        self._all_columns = FeatureReader(view, column_names(view))
        self._spans = Spans(layout_of(view), view.features)
        self._readers: dict[tuple[str, ...], FeatureReader] = {}
        self._key_index = KeyIndex()
        self._has_text = is_text([key.type for key in view.keys])

        # Each of these arrays has an item or a line for every row number, and starts with that of NO_ROW.
        self._keys: NDArray[Any] = objects([None]) if self._has_text else np.zeros(1, np.int64)
        self._packed = objects([b""])
        self._revised = np.zeros(1, np.int64)
        """The revision at which each row last changed."""
        self._due = np.full(1, INT_MAX)
        """The earliest time at which the store may expire each row."""
        self._times = np.array([[INT_MIN, INT_MIN, INT_MAX]])
        # With a line for each feature instead, a lookup would miss the cache for every value that it reads.
        slots, known = self._all_columns.finish(self._all_columns.format.unpack([b""]), 0)
        self._slots = slots.T.copy()
        self._known = known.T.copy()

        self._damaged = _NO_ROWS
        self._object_bytes = 0
        self._next_until = INT_MAX
        """No row's span ends before this time."""
        self._next_due = INT_MAX
        """No row is due before this time."""
        self._refreshed_at = 0
        any_key = "" if self._has_text else 0
        self.pick(self.numbers([any_key]), self._all_columns, 0)  # This compiles the kernels of a lookup.

    # Reading

    @property
    def bytes(self) -> int:
        """An estimate of the memory that the table takes."""
        # Seven words in the arrays above, and for each column a slot and a flag.
        bytes_per_number = 7 * 8 + 9 * len(self._all_columns.columns)
        return self._object_bytes + self._key_index.bytes + len(self._keys) * bytes_per_number

    def numbers(self, keys: KeyColumn | Sequence[Key]) -> Ints:
        """Returns the row number of each key, as `online.keys.combine` spells them.

        It is `NO_ROW` for a key that is null, or has never had a row.
        """
        array = spelled(keys, self._has_text)
        if array.null_count:
            rows = np.zeros(len(array), np.int64)
            rows[known_in(array)] = self.numbers(array.drop_null())
            return rows
        with self.lock:
            return self._key_index.find(array)

    def present(self) -> Ints:
        """Returns the numbers of all rows that have not been removed, in ascending order."""
        with self.lock:
            return np.flatnonzero(self._times[: self.size, _NEWEST] != INT_MIN)

    def damaged(self) -> Ints:
        """Returns the numbers of the rows that are damaged. They are among those present, but cannot be read."""
        return self._damaged

    def keys(self, rows: Ints) -> list[Key]:
        """Returns the key of each of these rows, none of which may be `NO_ROW`."""
        keys: list[Key] = self._keys[rows].tolist()
        return keys

    def key_columns(self, rows: Ints) -> dict[str, pa.Array]:
        """Returns these rows' keys as a request has them: a column for each part of the view's key."""
        types = [key.type for key in self.view.keys]
        parts = split(self.keys(rows), types) if self._has_text else [pa.array(self._keys[rows], mask=rows == NO_ROW)]
        return {key.name: key_array(part, key.type) for key, part in zip(self.view.keys, parts, strict=True)}

    def newest(self, rows: Ints) -> Ints:
        """Returns the time of each row's newest event, or INT_MIN for a row that has been removed."""
        return self._times[:, _NEWEST][rows]

    def read(self, names: Sequence[str], rows: Ints | None = None, at: int | None = None) -> dict[str, pa.Array]:
        """Returns these features, now or at a given time, as a lookup gives them.

        Without `rows` it reads every number below `size`, so that a value's place is its row's number.
        `kernels.columns` turns the arrays into NumPy's: see `matrix_of`, `raw_values` and `known_in`.
        It raises DamagedRowError if one of the rows is damaged.
        """
        reader = self._reader_of(tuple(names))
        rows = np.arange(self.size) if rows is None else np.ascontiguousarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.size:
            raise IndexError(f"view `{self.view.name}` has no such row")
        parts = []
        for start in range(0, max(len(rows), 1), _ROWS_PER_READ):  # Even no rows give arrays of the right types.
            with self.lock:
                time = times.now() if at is None else at
                picked = self.pick(rows[start : start + _ROWS_PER_READ], reader, time)
                if picked.has_damage:
                    raise damaged(self.view.name, self.keys(np.intersect1d(rows, self._damaged)))
            parts.append(reader.read(picked))
        if len(parts) == 1:
            return parts[0]
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}

    def _reader_of(self, names: tuple[str, ...]) -> FeatureReader:
        reader = self._readers.get(names)
        if reader is None:
            reader = FeatureReader(self.view, names)
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            self._readers[names] = reader
        return reader

    def pick(self, rows: Ints, reader: FeatureReader, time: int) -> Picked:
        """Copies out what the reader needs of these rows. Take the lock before `time` is read off the clock."""
        newest, since, until = self._times.take(rows, 0).T
        outdated = np.flatnonzero((until <= time) | (since > time)) if len(reader.columns) else _NO_ROWS
        packed = self._packed[rows if reader.needs_tiles else rows[outdated]]
        slots, known = gather(self._slots, self._known, reader.columns, rows)
        has_damage = len(self._damaged) > 0 and INT_MAX in since
        return Picked(time, newest.copy(), slots, known, outdated, packed, has_damage)

    def changed(self, revision: int) -> tuple[int, Ints, Ints]:
        """Returns the revision now, the rows that may have changed since the given one, and those removed since."""
        with self.lock:
            now = times.now()
            if revision == self.revision and now < self._next_until:
                return revision, _NO_ROWS, _NO_ROWS
            is_revised = self._revised[: self.size] > revision
            is_outdated = self._times[: self.size, _UNTIL] <= now
            rows = np.flatnonzero(is_revised | is_outdated)
            is_gone = self.newest(rows) == INT_MIN
            return self.revision, rows[~is_gone], rows[is_gone]

    # Writing

    def put(self, keys: Sequence[Key], packed: _Packed, life: int | None) -> None:
        """Sets the rows of these keys, which must be distinct. An empty row removes its key's.

        The store keeps a row for at least `life` after its newest event, or for ever if that is None.
        """
        rows = self.numbers(keys)
        lengths = np.fromiter(map(len, packed), np.int64, len(keys))
        is_new = (rows == NO_ROW) & (lengths > 0)
        new_keys = objects(keys)[is_new].tolist()
        rows[is_new] = np.arange(self.size, self.size + len(new_keys))
        has_number = rows != NO_ROW  # An empty row of an unknown key needs none.
        rows = rows[has_number]

        self._make_room(self.size + len(new_keys))
        old_lengths = list(map(len, self._packed[rows]))
        newest = self._set_rows(rows, objects(packed)[has_number], new_keys)

        self._object_bytes += int(lengths.sum()) - sum(old_lengths)
        self._object_bytes += sum(map(sys.getsizeof, new_keys)) + _OVERHEAD * len(new_keys)
        self.count += int(np.count_nonzero(lengths)) - sum(map(bool, old_lengths))
        if life is not None:
            self.postpone(rows, np.where(newest == INT_MIN, INT_MAX, newest + life))

    def refresh(self, most: int) -> bool:
        """Finishes again some of the rows in which a tile has left a window. Returns whether there may be more."""
        now = times.now()
        if now < self._next_until or 0 <= now - self._refreshed_at < _REFRESH_PAUSE:
            return False
        rows = np.flatnonzero(self._times[: self.size, _UNTIL] <= now)[:most]
        self._set_rows(rows, self._packed[rows], [])
        if len(rows) == most:
            return True
        self._next_until = int(self._times[: self.size, _UNTIL].min())
        self._refreshed_at = now
        return False

    def due(self, most: int) -> Ints:
        """Returns some of the rows that the store may have expired by now."""
        if times.now() < self._next_due:
            return _NO_ROWS
        self._next_due = int(self._due[: self.size].min())
        return np.flatnonzero(self._due[: self.size] <= times.now())[:most]

    def postpone(self, rows: Ints, due: Ints) -> None:
        """Notes the earliest time at which the store may expire each of these rows."""
        self._due[rows] = due
        self._next_due = int(due.min(initial=self._next_due))

    def _set_rows(self, rows: Ints, packed: Objects, new_keys: list[Key]) -> Ints:
        """Finishes the rows, and then shows them to readers all at once. Returns their newest events' times."""
        slots, known, row_times = self._finish(packed.tolist(), times.now())
        is_damaged = row_times[:, _SINCE] == INT_MAX
        with self.lock:
            self.revision += 1
            if len(self._damaged) or is_damaged.any():
                self._damaged = np.union1d(np.setdiff1d(self._damaged, rows), rows[is_damaged])
            self._slots[rows] = slots
            self._known[rows] = known
            self._times[rows] = row_times
            self._packed[rows] = packed
            self._revised[rows] = self.revision
            self._next_until = int(row_times[:, _UNTIL].min(initial=self._next_until))
            if new_keys:
                self._keys[self.size : self.size + len(new_keys)] = objects(new_keys)
                self._key_index.add(spelled(new_keys, self._has_text))
                self.size += len(new_keys)
        return row_times[:, _NEWEST]

    def _finish(self, packed: _Packed, now: int) -> tuple[Ints, Bools, Ints]:
        """Returns each row's line of `_slots`, `_known` and `_times`. A damaged row is found by halving."""
        try:
            tiles = self._all_columns.format.unpack(packed)
            values, flags = self._all_columns.finish(tiles, now)
        except DamagedRowError:
            if len(packed) == 1:
                return self._slots[[NO_ROW]], self._known[[NO_ROW]], np.array([_DAMAGED])
        else:
            return values.T, flags.T, np.column_stack([tiles.newest, *self._spans.around(tiles, now)])
        half = len(packed) // 2
        slots, known, row_times = zip(self._finish(packed[:half], now), self._finish(packed[half:], now), strict=True)
        return np.concatenate(slots), np.concatenate(known), np.concatenate(row_times)

    def _make_room(self, size: int) -> None:
        # This needs no lock, as each array is the same as its replacement in every row that can be read.
        if size <= len(self._keys):
            return
        more = size + size // 4 - len(self._keys)

        def grown(array: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate([array, array[[NO_ROW]].repeat(more, 0)])

        self._keys = grown(self._keys)
        self._packed = grown(self._packed)
        self._times = grown(self._times)
        self._revised = grown(self._revised)
        self._due = grown(self._due)
        self._slots = grown(self._slots)
        self._known = grown(self._known)
