"""Takes some tiles out of rows."""

from collections.abc import Callable

import numpy as np

from featurectl.compiler.layout import START, Layout
from featurectl.kernels.columns import Bools, Ints
from featurectl.kernels.tiles import Tiles


def only_tiles(layout: Layout, tiles: Tiles, is_kept: Callable[[Ints, Ints], Bools]) -> Tiles:
    """Returns the rows with only the tiles that `is_kept` chooses. It is given each tile's row, and its start."""
    rows = len(tiles.newest)
    parts = []
    first = np.empty_like(tiles.first)
    count = np.empty_like(tiles.count)
    base = 0
    for index, series in enumerate(layout.series):
        counts = tiles.count[index]
        owners = np.repeat(np.arange(rows), counts)
        place_in_row = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        offsets = tiles.first[index][owners] + place_in_row * series.width
        kept = is_kept(owners, tiles.slots[offsets + START])

        parts.append(tiles.slots[offsets[kept, None] + np.arange(series.width)].ravel())
        count[index] = np.bincount(owners[kept], minlength=rows)
        first[index] = base + (np.cumsum(count[index]) - count[index]) * series.width
        base += len(parts[-1])
    return Tiles(np.concatenate(parts), first, count, tiles.newest, tiles.heap)
