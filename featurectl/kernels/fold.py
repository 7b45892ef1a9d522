"""Merges the tiles inside a window into a feature's value."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from featurectl.compiler.aggregates import AGGREGATES, form_of
from featurectl.compiler.aggregates.contract import State, Table
from featurectl.compiler.layout import START, Layout
from featurectl.compiler.plan import Feature
from featurectl.compiler.types import ANY, BOOL, INT_MIN, SCALARS, Type
from featurectl.kernels.columns import Bools, Ints, arrow_type, bitmap, from_slots
from featurectl.kernels.heaps import copier
from featurectl.kernels.jit import Kernel, compile_kernel, load, store
from featurectl.kernels.tables.stored import TableReader
from featurectl.kernels.tiles import Tiles


class TileReader:
    """Reads some features of a view from its tiles."""

    def __init__(self, layout: Layout, features: Sequence[Feature]) -> None:
        self._types = [feature.type for feature in features]
        self._tables: dict[int, TableReader] = {}
        # Columns that are just their slots are cut from one array per type, which is far quicker than making each.
        self._plain = [
            None if f.type.is_blob or f.type == BOOL or isinstance(form_of(f).state, Table) else arrow_type(f.type)
            for f in features
        ]
        self._plain_types = list({type_ for type_ in self._plain if type_})
        self._parents = [self._plain_types.index(type_) if type_ else -1 for type_ in self._plain]
        reads: dict[Kernel, list[list[int]]] = {}
        for column, feature in enumerate(features):
            form, window = form_of(feature), feature.window
            index, series = next(item for item in enumerate(layout.series) if feature.name in item[1].offsets)
            offset = series.offsets[feature.name]
            if isinstance(form.state, Table):
                self._tables[column] = TableReader(feature, index, series.width, offset)
                continue
            stamp = START if form.state.time_slot is None else offset + form.state.time_slot
            length, step = (window.length, window.step) if window else (0, 0)
            reads.setdefault(_folder(form.state, form.finish), []).append(
                [column, index, series.width, offset, stamp, length, step]
            )
        self._reads = [(fold, np.array(table)) for fold, table in reads.items()]

    def read(self, tiles: Tiles, rows: Ints, time: int) -> list[pa.Array]:
        """Each feature at `time`, for each of `rows`. Row -1 is a null key."""
        size = len(rows)
        slots = np.empty(len(self._types) * size, np.int64)
        known = np.empty(len(slots), np.bool_)
        for fold, reads in self._reads:
            fold(tiles.slots, tiles.first, tiles.count, reads, rows, time, slots, known)
        buffers = [bitmap(known), pa.py_buffer(slots)]
        parents = [pa.Array.from_buffers(type_, len(slots), buffers) for type_ in self._plain_types]
        return [
            parents[parent].slice(column * size, size)
            if parent >= 0
            else self._tables[column].read(tiles.slots, tiles.first, tiles.count, tiles.heap, rows, time)
            if column in self._tables
            else from_slots(
                slots[column * size :][:size], known[column * size :][:size], self._types[column], tiles.heap
            )
            for column, parent in enumerate(self._parents)
        ]


def compile_all() -> None:
    copier()
    for aggregate in AGGREGATES.values():
        parameter = aggregate.parameter and aggregate.parameter.least
        for type_ in [t for t in (*SCALARS.values(), Type("vector", 1)) if t in (aggregate.accepts or ANY)]:
            form = aggregate.form(type_, parameter)
            if isinstance(form.state, Table):
                TableReader.compile(form)
            else:
                _folder(form.state, form.finish)


@cache
def _folder(state: State, finish: Kernel) -> Kernel:
    merge, empty = state.merge, state.empty

    def fold(
        slots: Ints, first: Ints, count: Ints, reads: Ints, rows: Ints, time: int, out: Ints, known: Bools
    ) -> None:
        for read in range(len(reads)):
            series, width, offset, stamp = reads[read, 1], reads[read, 2], reads[read, 3], reads[read, 4]
            length, step = reads[read, 5], reads[read, 6]
            since = (time - length) // step * step if step else INT_MIN
            for r in range(len(rows)):
                row, at = rows[r], reads[read, 0] * len(rows) + r
                if row < 0:
                    out[at], known[at] = 0, False
                elif r and row == rows[r - 1]:
                    out[at], known[at] = out[at - 1], known[at - 1]
                else:
                    merged, oldest = empty, first[series, row]
                    tile = oldest + (count[series, row] - 1) * width
                    while tile >= oldest and load(slots, tile + stamp, (0,))[0] >= since:
                        merged = merge(load(slots, tile + offset, empty), merged)
                        tile -= width
                    value, known[at] = finish(merged, time)
                    store(out, at, (value,))

    return compile_kernel(fold, "int[] int[][] int[][] int[][] int[] int int[]! bool[]!", merge, finish)
