"""Tables as bytes beside their tiles: writes them from events, and merges those of a window."""

from functools import cache, partial

import numpy as np
import pyarrow as pa

from featurectl.compiler.aggregates import form_of
from featurectl.compiler.aggregates.contract import Form, Table
from featurectl.compiler.layout import START
from featurectl.compiler.plan import Feature
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import LENGTH_BITS, MAX_BLOB, Bytes, Ints
from featurectl.kernels.jit import Kernel, compile_kernel, load, move
from featurectl.kernels.tables.entries import Entries
from featurectl.kernels.tables.merging import ADDING, CAP, HAS_TEXT, LIKE_OPTIONS, MERGING, WIDTH, Options, add, merge
from featurectl.kernels.tables.results import Results, compile_finish, finish_into


def fill_tables(entries: Entries, events: Ints, tiles: Ints, heap_start: int) -> tuple[Ints, Bytes]:
    """`tiles` has each of `events`' tile, ascending. Returns each tile's slot, and the bytes for `heap_start`."""
    cap, width = entries.options[[CAP, WIDTH]].tolist()
    sizes = np.minimum(np.bincount(tiles), cap)
    references = np.empty(len(sizes), np.int64)
    out = np.empty(8 * (len(sizes) + width * sizes.sum()) + len(entries.heap), np.uint8)
    used = _filler()(*entries, events, tiles, np.empty(1 + (cap + 1) * width, np.int64), heap_start, references, out)
    return references, out[:used]


class TableReader:
    def __init__(self, feature: Feature, series: int, tile_width: int, offset: int) -> None:
        table = form_of(feature).state
        assert isinstance(table, Table)
        self._window, self._series, self._place = feature.window, series, (tile_width, offset)
        self._options, self._room = np.array(table.options), 1 + (table.cap + 1) * table.width
        self._results, self._fold = Results(feature), _folder()

    @staticmethod
    def compile(form: Form) -> None:
        compile_finish(form.finish)
        _folder()

    def read(self, slots: Ints, first: Ints, count: Ints, heap: Bytes, rows: Ints, time: int) -> pa.Array:
        """Raises ValueError if a table is damaged."""
        since = self._window.start(time) if self._window else INT_MIN
        tiles = slots, first[self._series], count[self._series], *self._place, since, rows
        kernel = partial(self._fold, *tiles, self._options, heap, np.empty(3 * self._room, np.int64))
        return self._results.column(rows >= 0, heap, kernel)


@cache
def _filler() -> Kernel:
    def fill(
        entries: Ints, marks: Bytes, given: Ints, heap: Bytes, events: Ints, tiles: Ints,
        work: Ints, heap_start: int, references: Ints, out: Bytes,
    ) -> int:  # fmt: skip
        options = load(given, 0, LIKE_OPTIONS)
        width, kept, used = options[WIDTH], 0, 0
        for tile in range(len(references)):
            size = 0
            while kept < len(events) and tiles[kept] == tile:
                if marks[events[kept]]:
                    size = add(work, 1, size, entries, events[kept] * width, options, heap)
                kept += 1
            work[0], length = size, 8 * (1 + size * width) * (size > 0)
            slot_bytes = length
            for at in range(3, 3 + size * width * options[HAS_TEXT], width):
                text = work[at] & MAX_BLOB
                move(out, used + length, heap, work[at] >> LENGTH_BITS, text)
                work[at] = length << LENGTH_BITS | text
                length += text
            move(out, used, work, 0, slot_bytes)
            references[tile] = (heap_start + used) << LENGTH_BITS | length if size else 0
            used += length
        return used

    return compile_kernel(fill, "int[]! byte[] int[] byte[] int[] int[] int[]! int int[]! byte[]!", *ADDING)


def unpack(work: Ints, at: int, reference: int, options: Options, heap: Bytes) -> int:
    """Copies a stored table's entries to `at`. Returns how many, or -1 if it reaches outside its own bytes."""
    start, length, width = reference >> LENGTH_BITS, reference & MAX_BLOB, options[WIDTH]
    if length < 8:
        return -1 if length else 0
    move(work, at, heap, start, 8)
    size: int = work[at]
    if not 0 <= size <= options[CAP] or 8 * (1 + size * width) > length:
        return -1
    move(work, at, heap, start + 8, 8 * size * width)
    for slot in range(at + 2, at + 2 + size * width * options[HAS_TEXT], width):
        if work[slot] < 0 or (work[slot] >> LENGTH_BITS) + (work[slot] & MAX_BLOB) > length:
            return -1
        work[slot] += start << LENGTH_BITS
    return size


@cache
def _folder() -> Kernel:
    def fold(
        slots: Ints, first: Ints, count: Ints, tile_width: int, offset: int, since: int, rows: Ints,
        given: Ints, heap: Bytes, work: Ints, finisher: Ints, out: Ints, ends: Ints,
    ) -> int:  # fmt: skip
        options, room = load(given, 0, LIKE_OPTIONS), len(work) // 3
        used = size = 0
        whole, spare = room, 2 * room
        for r in range(len(rows)):
            if rows[r] >= 0 and (r == 0 or rows[r] != rows[r - 1]):
                size, oldest = 0, first[rows[r]]
                tile = oldest + (count[rows[r]] - 1) * tile_width
                while tile >= oldest and slots[tile + START] >= since:
                    own = unpack(work, 0, slots[tile + offset], options, heap)
                    if own < 0:
                        return -1
                    if own:
                        size = merge(work, spare, whole, size, 0, own, options, heap)
                        whole, spare = spare, whole
                    tile -= tile_width
            if rows[r] >= 0:
                used += finish_into(work, whole, size, options[WIDTH], finisher, out, used)
            ends[r] = used
        return used

    params = "int[] int[] int[] int int int int[] int[] byte[] int[]! int[] int[]! int[]!"
    return compile_kernel(fold, params, *MERGING, unpack, finish_into)
