"""Finished values that are kept: how long they hold, and reading them back."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from featurectl.compiler.aggregates import decay, form_of
from featurectl.compiler.layout import START, Layout
from featurectl.compiler.plan import Feature
from featurectl.compiler.types import INT_MAX, INT_MIN
from featurectl.kernels.columns import Bools, Ints
from featurectl.kernels.jit import Kernel, compile_kernel
from featurectl.kernels.tiles import Tiles


def drifts(feature: Feature) -> bool:
    """Whether it changes at every instant, and not only when a tile leaves its window."""
    return form_of(feature).finish is decay.finish


class Spans:
    """For each row, the stretch of time around a given one in which no tile leaves any of the features' windows."""

    def __init__(self, layout: Layout, features: Sequence[Feature]) -> None:
        windows = set()
        for index, series in enumerate(layout.series):
            for feature in features:
                if feature.window and feature.name in series.offsets:
                    slot = form_of(feature).state.time_slot
                    stamp = START if slot is None else series.offsets[feature.name] + slot
                    windows.add((index, series.width, stamp, feature.window.length, feature.window.step))
        self._windows = np.array(sorted(windows), np.int64).reshape(-1, 5)

    def around(self, tiles: Tiles, time: int) -> tuple[Ints, Ints]:
        """Its first instant, and the first after it."""
        since, until = np.full(len(tiles.newest), INT_MIN), np.full(len(tiles.newest), INT_MAX)
        _spanner()(tiles.slots, tiles.first, tiles.count, self._windows, time, since, until)
        return since, until


def gather(slots: Ints, known: Bools, columns: Ints, rows: Ints) -> tuple[Ints, Bools]:
    """Those rows of those columns. It is given a line for each row, and gives one for each column."""
    out = np.empty((len(columns), len(rows)), np.int64), np.empty((len(columns), len(rows)), np.bool_)
    if len(columns):
        _gatherer()(slots.take(rows, 0), known.take(rows, 0), columns, *out)
    return out


@cache
def _spanner() -> Kernel:
    def span(slots: Ints, first: Ints, count: Ints, windows: Ints, time: int, since: Ints, until: Ints) -> None:
        for row in range(len(since)):
            for window in range(len(windows)):
                series, width, stamp = windows[window, 0], windows[window, 1], windows[window, 2]
                length, step = windows[window, 3], windows[window, 4]
                for tile in range(count[series, row]):
                    leaves = slots[first[series, row] + tile * width + stamp] + step + length
                    if leaves > time:
                        until[row] = min(until[row], leaves)
                        break
                    since[row] = max(since[row], leaves)

    return compile_kernel(span, "int[] int[][] int[][] int[][] int int[]! int[]!")


@cache
def _gatherer() -> Kernel:
    def gather_columns(slots: Ints, known: Bools, columns: Ints, out: Ints, out_known: Bools) -> None:
        for at in range(len(columns)):
            column = np.uint64(columns[at])  # Or each read would ask whether it counts from the end.
            for r in range(len(slots)):
                out[at, r] = slots[r, column]
            for r in range(len(slots)):
                out_known[at, r] = known[r, column]

    return compile_kernel(gather_columns, "int[][] bool[][] int[] int[][]! bool[][]!")
