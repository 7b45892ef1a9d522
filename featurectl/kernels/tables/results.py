"""Finishes tables, and makes a column of the results, whose size is not known beforehand."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import pyarrow as pa

from featurectl.compiler.aggregates import form_of
from featurectl.compiler.plan import Feature
from featurectl.compiler.types import FLOAT, Type
from featurectl.kernels import collections
from featurectl.kernels.columns import NO_HEAP, Bools, Bytes, Ints, from_slots, vectors_from
from featurectl.kernels.jit import Kernel, call, compile_callback, pointer
from featurectl.kernels.tables.entries import float_bits

_FIRST_SLOTS = 1 << 25


def finish_into(table: Ints, at: int, size: int, width: int, finisher: Ints, out: Ints, used: int) -> int:
    """For kernels. Returns how many slots the result has. If `out` lacks room for them, it spoils its last ones."""
    most = finisher[1]
    source, target = table.ctypes.data + 8 * at, out.ctypes.data + 8 * min(used, len(out) - most)
    written: int = call(finisher[0], (source, size, width, finisher.ctypes.data + 16, len(finisher) - 2, target, most))
    return written


@cache
def compile_finish(finish: Kernel) -> Any:
    def finish_table(table: int, size: int, width: int, parameters: int, count: int, out: int, most: int) -> Any:
        slots, target = numba.carray(pointer(table), size * width, np.int64), numba.carray(pointer(out), most, np.int64)
        return finish(slots, width, numba.carray(pointer(parameters), count, np.float64), target)

    return compile_callback(finish_table, 7, finish)


class Results:
    def __init__(self, feature: Feature) -> None:
        self._type = type_ = feature.type
        self._most = type_.size or type_.most * (1 + (type_.kind == "map")) or 1
        parameters = np.array(() if feature.parameter is None else feature.parameter, np.float64, ndmin=1)
        address = compile_finish(form_of(feature).finish).address
        self._finisher = np.concatenate(([address, self._most], parameters.view(np.int64)))

    def column(self, known: Bools, heap: Bytes, kernel: Callable[[Ints, Ints, Ints], int]) -> pa.Array:
        """`kernel(finisher, out, ends)` finishes each row into `out`, notes where it ends, and returns the last end."""
        bounds, room = np.zeros(len(known) + 1, np.int64), min(len(known) * self._most, _FIRST_SLOTS)
        while (used := kernel(self._finisher, out := np.empty(room + self._most, np.int64), bounds[1:])) > room:
            room = used
        if used < 0:
            raise ValueError("a table is damaged")
        return _column(self._type, out[:used].copy(), bounds, known, heap)


def empty_result(feature: Feature) -> pa.Array:
    """One row, of a window with no events."""

    def kernel(finisher: Ints, out: Ints, ends: Ints) -> int:
        ends[0] = form_of(feature).finish(out[:0], 1, finisher[2:].view(np.float64), out)
        return int(ends[0])

    return Results(feature).column(np.ones(1, np.bool_), NO_HEAP, kernel)


def _column(type_: Type, slots: Ints, bounds: Ints, known: Bools, heap: Bytes) -> pa.Array:
    if type_.item:
        is_map = type_.kind == "map"
        keys = np.ascontiguousarray(slots[:: 1 + is_map])
        items = _values(type_.item, keys, np.ones(len(keys), np.bool_), heap)
        return collections.from_parts(bounds >> is_map, known, items, pa.array(slots[1::2]) if is_map else None)
    known = known & (bounds[1:] > bounds[:-1])
    filled = np.zeros((len(known), type_.size or 1), np.int64)
    filled[known] = slots.reshape(-1, type_.size or 1)
    if type_.size:
        return vectors_from(filled.view(np.float64).astype(np.float32), known)
    return _values(type_, filled[:, 0], known, heap)


def _values(type_: Type, ranks: Ints, known: Bools, heap: Bytes) -> pa.Array:
    return from_slots(float_bits(ranks) if type_ == FLOAT else ranks, known, type_, heap)
