"""From keys to row numbers. A dict would miss the processor's cache four times for each key, one after another."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featurectl.kernels.columns import Ints
from featurectl.kernels.jit import Kernel, compile_kernel
from featurectl.online.keys import Key

NO_ROW = 0
"""The number of every key that has no row. It reads as an entity with no events."""
Objects = NDArray[Any]
_SCATTER = -0x61C8864680B583EB  # 2**64 over the golden ratio.


def objects(items: Sequence[Any]) -> Objects:
    return np.fromiter(items, object, len(items))


class Numbering:
    """A hash table of *codes*: an int is its own, and a string's is its hash. Not safe to share among threads."""

    def __init__(self, has_text: bool) -> None:
        self._has_text, self._used = has_text, 0
        self._table = np.zeros((2, 2), np.int64)
        self._collided: dict[Key, int] = {}

    @property
    def bytes(self) -> int:
        return self._table.nbytes

    def find(self, keys: Sequence[Key], by_number: Objects) -> Ints:
        """None of the keys is null."""
        rows = np.zeros(len(keys), np.int64)
        _prober()(self._table, self._codes(keys), rows)
        if self._has_text and (found := by_number[rows].tolist()) != keys:
            for at in np.flatnonzero((objects(found) != objects(keys)) & (rows != NO_ROW)).tolist():
                rows[at] = self._collided.get(keys[at], NO_ROW)
        return rows

    def add(self, keys: Sequence[Key], rows: Ints) -> None:
        self._used += len(keys)
        if 2 * self._used >= len(self._table):
            codes, numbers = self._table[self._table[:, 1] != NO_ROW].T.copy()
            self._table = np.zeros((2 << self._used.bit_length(), 2), np.int64)
            _prober()(self._table, codes, numbers)
        holders = rows.copy()
        _prober()(self._table, self._codes(keys), holders)
        self._collided.update((keys[at], int(rows[at])) for at in np.flatnonzero(holders != rows).tolist())

    def _codes(self, keys: Sequence[Key]) -> Ints:
        return np.fromiter(map(hash, keys) if self._has_text else keys, np.int64, len(keys))


@cache
def _prober() -> Kernel:
    def probe(table: Ints, codes: Ints, rows: Ints) -> None:
        """Sets each row to its code's. A code that has none is given that row, unless that is NO_ROW."""
        mask = len(table) - 1
        for r in range(len(codes)):
            mixed = (codes[r] ^ (codes[r] >> 32)) * _SCATTER
            at = (mixed ^ (mixed >> 32)) & mask
            while table[at, 1] != NO_ROW and table[at, 0] != codes[r]:
                at = (at + 1) & mask
            if table[at, 1] == NO_ROW and rows[r] != NO_ROW:
                table[at, 0], table[at, 1] = codes[r], rows[r]
            rows[r] = table[at, 1]

    return compile_kernel(probe, "int[][]! int[] int[]!")
