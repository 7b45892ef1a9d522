"""Builds tiles from sorted events."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from featurectl.compiler.aggregates.contract import State, Table
from featurectl.compiler.layout import EVENTS, START, Layout, Series
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import NO_HEAP, Bytes, Ints
from featurectl.kernels.events import KNOWN, SKIP, Bucket, inputs_of
from featurectl.kernels.jit import Kernel, compile_kernel, load, store
from featurectl.kernels.tables.entries import entries_of
from featurectl.kernels.tables.stored import fill_tables


@dataclass(slots=True)
class Tiles:
    """The tiles of many rows. In series `s`, row `r` has `count[s, r]`, oldest first, from `slots[first[s, r]]` on."""

    slots: Ints
    first: Ints
    count: Ints
    newest: Ints
    heap: Bytes


def build_tiles(layout: Layout, bucket: Bucket, clock: int) -> Tiles:
    """One row for each key of the bucket, less the tiles that no lookup can reach any more."""
    cuts = [_cut(series, bucket, clock) for series in layout.series]
    slots = np.empty(
        sum(len(cut.starts) * series.width for series, cut in zip(layout.series, cuts, strict=True)), np.int64
    )
    first, heaps, base = [], [NO_HEAP], 0
    for series, cut in zip(layout.series, cuts, strict=True):
        tiles = slots[base : base + len(cut.starts) * series.width]
        tiles[START :: series.width] = cut.starts
        tiles[EVENTS :: series.width] = np.bincount(cut.tiles)
        for part in series.parts:
            state, heap_start = part.state, sum(map(len, heaps))
            if isinstance(state, Table):
                entries = entries_of(bucket, state, part.argument, part.where)
                tiles[part.offset :: series.width], heap = fill_tables(entries, cut.events, cut.tiles, heap_start)
            else:
                values, marks, heap = inputs_of(bucket, state, part.argument, part.where, heap_start)
                out = tiles[part.offset :], series.width, state.parameter
                _filler(state)(values, marks, bucket.times, cut.events, cut.tiles, *out)
            heaps.append(heap)
        first.append(base + (np.cumsum(cut.counts) - cut.counts) * series.width)
        base += len(tiles)
    newest = bucket.times[bucket.bounds[1:] - 1]
    return Tiles(slots, np.array(first), np.array([cut.counts for cut in cuts]), newest, np.concatenate(heaps))


class _Cut(NamedTuple):
    """The events that one series keeps and the tile of each; each tile's start; each key's number of tiles."""

    events: Ints
    tiles: Ints
    starts: Ints
    counts: Ints


def _cut(series: Series, bucket: Bucket, clock: int) -> _Cut:
    events, tiles, starts = (np.empty(len(bucket.times), np.int64) for _ in range(3))
    counts = np.empty(len(bucket.keys), np.int64)
    length, step = (series.window.length, series.window.step) if series.window else (0, 0)
    kept = _cutter()(bucket.times, bucket.bounds, length, step, clock, events, tiles, starts, counts)
    return _Cut(events[:kept], tiles[:kept], starts[: counts.sum()], counts)


def oldest_live(newest: int, clock: int, length: int, step: int) -> int:
    """The start of the oldest tile that a row keeps. Its own newest event counts as now, so that replays work."""
    return (min(newest, clock) - length) // step * step if step else INT_MIN


# Most tiles hold an event or two, so a branch at each tile's end would mostly be mispredicted. These two have none.
@cache
def _cutter() -> Kernel:
    def cut(
        times: Ints, bounds: Ints, length: int, step: int, clock: int,
        events: Ints, tiles: Ints, starts: Ints, counts: Ints,
    ) -> int:  # fmt: skip
        kept, tile = 0, -1
        for key in range(len(counts)):
            first, end = bounds[key + 1], bounds[key + 1]
            oldest = oldest_live(times[end - 1], clock, length, step)
            while first > bounds[key] and times[first - 1] >= oldest:
                first -= 1
            before, previous = tile, INT_MIN
            for event in range(first, end):
                start = times[event] // step * step if step else 0
                tile += start != previous
                events[kept], tiles[kept], starts[tile], previous = event, tile, start, start
                kept += 1
            counts[key] = tile - before
        return kept

    return compile_kernel(cut, "int[] int[] int int int int[]! int[]! int[]! int[]!", oldest_live)


@cache
def _filler(state: State) -> Kernel:
    lift, merge, empty = state.lift, state.merge, state.empty
    like = (0.0,) if state.takes_floats else (0,)

    def fill(
        values: Ints, marks: Bytes, times: Ints, events: Ints, tiles: Ints, out: Ints, width: int, given: int
    ) -> None:
        for at in range(0, len(out), width):
            store(out, at, empty)
        for kept in range(len(events)):
            event, at = events[kept], tiles[kept] * width
            if marks[event] != SKIP:
                one = lift(load(values, event, like)[0], marks[event] == KNOWN, times[event], given)
                store(out, at, merge(load(out, at, empty), one))

    return compile_kernel(fill, "int[] byte[] int[] int[] int[] int[]! int int", lift, merge)
