"""Computes the tables of requests from entries that each count for one run of them, as the versions of rows do.

An entry cannot be taken out of a table, since those that it pushed over the cap are gone. So a run is cut into blocks,
each a power of two long and starting at a multiple of its length. Any two blocks are then apart, or one is within the
other. The tables of the blocks around a request make a stack, in which each is the one below with its own entries
added, and leaving a block drops its table. An entry is added at most twice for each doubling of its run's length.
"""

from functools import cache, partial

import numpy as np
import pyarrow as pa

from featurectl.compiler.aggregates import form_of
from featurectl.compiler.aggregates.contract import Table
from featurectl.compiler.layout import SLOT_BYTES
from featurectl.compiler.plan import Feature
from featurectl.kernels.columns import Bytes, Ints
from featurectl.kernels.events import SKIP
from featurectl.kernels.jit import Kernel, compile_kernel, load, move
from featurectl.kernels.tables.entries import Entries
from featurectl.kernels.tables.merging import ADD_FUNCTIONS, OPTIONS_TYPE, WIDTH, add
from featurectl.kernels.tables.results import Results, finish_into

_NONE = -1


def sweep_runs(entries: Entries, feature: Feature, firsts: Ints, ends: Ints, requests: int, most: int) -> pa.Array:
    """Returns the feature's value for each request. Entry `e` counts for those from `firsts[e]` up to `ends[e]`.

    No request has more than `most` entries.
    """
    table = form_of(feature).state
    assert isinstance(table, Table)
    levels = requests.bit_length()
    tables = np.empty((levels + 1) * (min(table.cap, most) + 1) * table.width, np.int64)
    sizes, block_ends = np.empty((2, levels + 1), np.int64)
    lists = (np.empty(length, np.int64) for length in (requests, levels, len(firsts)))
    kernel = partial(_runs_kernel(), *entries, firsts, ends, *lists, tables, sizes, block_ends)
    return Results(feature).column(np.ones(requests, np.bool_), entries.heap, kernel)


@cache
def _runs_kernel() -> Kernel:
    def sweep_runs(
        entries: Ints, marks: Bytes, option_slots: Ints, heap: Bytes, firsts: Ints, run_ends: Ints,
        waiting: Ints, by_level: Ints, links: Ints, tables: Ints, sizes: Ints, block_ends: Ints,
        finisher: Ints, out: Ints, ends: Ints,
    ) -> int:  # fmt: skip
        """Finishes each request's table, as `Results.column` asks.

        An entry is in one list at a time, in which `links` leads to the next. `waiting` has the head of those whose
        next block starts at each request, and `by_level` of those whose block starts now and is `2 ** level` long.
        `tables`, `sizes` and `block_ends` are the stack, at the bottom of which is an empty table.
        """
        options = load(option_slots, 0, OPTIONS_TYPE)
        width = options[WIDTH]
        room = len(tables) // len(sizes)
        waiting[:] = _NONE
        by_level[:] = _NONE
        for entry in range(len(firsts)):
            if marks[entry] != SKIP and firsts[entry] < run_ends[entry]:
                links[entry] = waiting[firsts[entry]]
                waiting[firsts[entry]] = entry

        top = 0
        sizes[top] = 0
        block_ends[top] = len(waiting)
        used = 0
        for request in range(len(waiting)):
            while block_ends[top] <= request:
                top -= 1
            highest = 0
            while highest + 1 < len(by_level) and not request >> highest & 1:
                highest += 1

            entry = waiting[request]
            while entry != _NONE:
                following = links[entry]
                level = highest
                while request + (1 << level) > run_ends[entry]:
                    level -= 1
                links[entry] = by_level[level]
                by_level[level] = entry
                entry = following

            for level in range(highest, -1, -1):
                entry = by_level[level]
                if entry == _NONE:
                    continue
                by_level[level] = _NONE
                size = sizes[top]
                move(tables, (top + 1) * room, tables, top * room, SLOT_BYTES * size * width)
                top += 1
                block_end = request + (1 << level)
                while entry != _NONE:
                    following = links[entry]
                    size = add(tables, top * room, size, entries, entry * width, options, heap)
                    if block_end < run_ends[entry]:
                        links[entry] = waiting[block_end]
                        waiting[block_end] = entry
                    entry = following
                sizes[top] = size
                block_ends[top] = block_end

            used += finish_into(tables, top * room, sizes[top], width, finisher, out, used)
            ends[request] = used
        return used

    params = "int[]! byte[] int[] byte[] int[] int[]  int[]! int[]! int[]! int[]! int[]! int[]!  int[] int[]! int[]!"
    return compile_kernel(sweep_runs, params, *ADD_FUNCTIONS, finish_into)
