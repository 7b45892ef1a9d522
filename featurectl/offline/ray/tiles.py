"""Batch tiles on Ray: deal a view's events by key, and build each bucket's tiles."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from featurectl.compiler.layout import Layout, layout_of
from featurectl.compiler.plan import View
from featurectl.eventlog.reader import SourceReader
from featurectl.kernels.columns import Bytes
from featurectl.kernels.partial_tiles import PartialTiles
from featurectl.kernels.tiles import build_tiles
from featurectl.offline.ray import shuffle
from featurectl.offline.ray.session import in_order, start
from featurectl.offline.ray.shuffle import Dealer, Events, unpacked
from featurectl.offline.ray.versions import Versions
from featurectl.offline.tiles import KeyedTiles, held_range
from featurectl.platform.settings import Settings

_Result = TypeVar("_Result")


def tiles_on_ray(
    reader: SourceReader,
    view: View,
    until: int | None,
    clock: int,
    settings: Settings,
    finish: Callable[[KeyedTiles], _Result],
) -> Generator[_Result]:
    """Yields what `finish` makes of each bucket's tiles. It runs on Ray too, and more than once if a worker dies."""
    layout = layout_of(view)
    key_columns = [key.column for key in view.keys]
    # At worst every event has tiles of its own, but most share theirs, or are in none that is still live.
    tile_bytes = sum(series.tile_bytes(1) for series in layout.series) // 4
    kind = Versions if reader.source.key else Events
    events = kind(reader, key_columns, view.features, held_range(reader, until), extra_bytes_per_row=tile_bytes)
    dealer = Dealer.sized(events.total_bytes, settings)
    job = _Build(layout, events.none(), clock, finish)
    results = []
    for share in shuffle.shares(events.deal(dealer, settings)):
        spans = share.spans(dealer.task_bytes)
        result = None
        for number, [pieces] in enumerate(spans, 1):
            goes_on = number < len(spans)
            [result] = start(_build_tiles, 1, job, result, goes_on, *pieces)
        results.append(result)
    # The largest buckets were started first, but will be the last to finish.
    return in_order(reversed(results))


@dataclass(frozen=True)
class _Build:
    """What all the tasks of one build share."""

    layout: Layout
    no_events: pa.Table
    clock: int
    finish: Callable[[KeyedTiles], Any]


class _SoFar(NamedTuple):
    """What a bucket's spans so far hand to the next: their keys, and those keys' live tiles."""

    keys: list[pa.Array]
    tiles: PartialTiles


def _build_tiles(job: _Build, earlier: _SoFar | None, goes_on: bool, *pieces: Bytes | None) -> list[Any]:
    """The task for one span of a bucket. Returns what the next needs if the bucket `goes_on`, and else the result."""
    events = unpacked(*pieces) or job.no_events
    keys, [by_event] = shuffle.sort_together(earlier.keys if earlier else [], events)
    bucket = shuffle.bucket_of(events, by_event)
    if not earlier and not goes_on:
        return [job.finish((keys, build_tiles(job.layout, bucket, job.clock)))]
    before = earlier.tiles if earlier else PartialTiles.empty(job.layout)
    tiles = before.after(bucket, job.clock)
    if goes_on:
        return [_SoFar(keys, tiles)]
    return [job.finish((keys, tiles.tiles()))]
