"""Builds the tiles of keys whose events do not fit in memory, and so come in spans of time, oldest first."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from featurectl.compiler.aggregates.contract import Table
from featurectl.compiler.aggregates.count import COUNT
from featurectl.compiler.layout import EVENTS, START, Layout, Part, Series
from featurectl.compiler.plan import Window
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import NO_HEAP, Bytes, Ints
from featurectl.kernels.events import Bucket
from featurectl.kernels.lifetimes import UNTIL, current
from featurectl.kernels.partial_state import PartialState
from featurectl.kernels.tables.stored import fill_tables
from featurectl.kernels.tiles import Tiles
from featurectl.kernels.windows import WindowReader


@dataclass(frozen=True)
class PartialTiles:
    """A view's tiles as they stand after the spans so far."""

    layout: Layout
    states: list[list[PartialState]]
    """For each series, the partial state of its count of events, which no tile lacks, and then that of each part."""
    newest: Ints
    """That of `Tiles`, for each key."""
    has_versions: bool = False

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        """Returns the tiles of no events."""
        return cls(layout, [_empty_states(series) for series in layout.series], np.zeros(0, np.int64))

    def after(self, bucket: Bucket, clock: int) -> Self:
        """Returns the tiles with the next span's events too. The bucket has all the keys so far, and then new ones."""
        newest = np.concatenate((self.newest, np.full(len(bucket.keys) - len(self.newest), INT_MIN)))
        has_versions = UNTIL in bucket.columns
        if has_versions:
            bucket, latest = current(bucket)
            newest = np.maximum(newest, latest)
        else:
            with_events = np.flatnonzero(np.diff(bucket.bounds))
            newest[with_events] = bucket.times[bucket.bounds[with_events + 1] - 1]
        now = np.minimum(newest, clock)
        states = []
        for series, earlier in zip(self.layout.series, self.states, strict=True):
            window = series.window
            # This is `tiles.oldest_live`, for all the keys at once.
            since = (now - window.length) // window.step * window.step if window else np.full(len(now), INT_MIN)
            states.append([state.after(bucket, since) for state in earlier])
        return replace(self, states=states, newest=newest, has_versions=has_versions)

    def tiles(self) -> Tiles:
        """Returns what `build_tiles` would have made of all the events at once."""
        blocks: list[Ints] = []
        first = []
        counts = []
        heap = NO_HEAP
        for series, (counter, *states) in zip(self.layout.series, self.states, strict=True):
            all_tiles = counter.items.as_bucket(len(self.newest))
            tiles = np.zeros((len(all_tiles.times), series.width), np.int64)
            if counter.step:
                tiles[:, START] = all_tiles.times // counter.step * counter.step
            tiles[:, EVENTS] = counter.items.slots[:, 0]
            tiles[:, series.revision_slot] = 0 if self.has_versions else tiles[:, EVENTS]
            for part, state in zip(series.parts, states, strict=True):
                heap = _fill_part(tiles, all_tiles, part, state, heap)
            first.append(sum(map(len, blocks)) + all_tiles.bounds[:-1] * series.width)
            counts.append(np.diff(all_tiles.bounds))
            blocks.append(tiles.reshape(-1))
        return Tiles(np.concatenate(blocks), np.array(first), np.array(counts), self.newest, heap)


def _empty_states(series: Series) -> list[PartialState]:
    step = series.window.step if series.window else 0
    parts = [PartialState.empty(part.state, part.argument, part.where, step) for part in series.parts]
    return [PartialState.empty(COUNT.state, None, None, step), *parts]


def _fill_part(tiles: Ints, all_tiles: Bucket, part: Part, partial: PartialState, heap: Bytes) -> Bytes:
    """Writes one part's partial state into `tiles`. Returns the heap, with any bytes that the part refers to added.

    `tiles` is a matrix with a row for each tile of the series, and `all_tiles` has the key and the time of each.
    """
    items = partial.items
    # A window of no length starts where the item's own tile does.
    own_tile = Window(0, partial.step) if partial.step else None
    tile_of_item = WindowReader(all_tiles, items.keys, items.times).starts(own_tile)
    if isinstance(part.state, Table):
        entries = items.as_entries(part.state)
        references, table_bytes = fill_tables(entries, np.arange(len(tile_of_item)), tile_of_item, len(heap))
        tiles[: len(references), part.offset] = references
        return np.concatenate((heap, table_bytes))
    items = partial.items_after_heap(heap)
    slots = tiles[:, part.offset : part.offset + len(part.state.empty)]
    slots[:] = [np.array(value).view(np.int64) for value in part.state.empty]
    slots[tile_of_item] = items.slots
    return heap if partial.blob_slot is None else items.heap
