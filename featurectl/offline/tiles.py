"""Batch tiles: a view's rows, computed from its log."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import View
from featurectl.kernels.columns import whole
from featurectl.kernels.tiles import Tiles, build_tiles
from featurectl.offline.buckets import read_buckets
from featurectl.offline.duck import Duck, field
from featurectl.offline.log import Log, Range

KeyedTiles = tuple[list[pa.Array], Tiles]


def all_tiles(duck: Duck, log: Log, view: View, until: int | None, clock: int) -> Iterator[KeyedTiles]:
    layout = layout_of(view)
    for bucket in read_buckets(duck, log, [key.column for key in view.keys], view.features, Range(until=until)):
        yield bucket.keys, build_tiles(layout, bucket, clock)


def touched_keys(duck: Duck, log: Log, view: View, position: int, limit: int) -> pa.Table:
    """Up to `limit` keys that have events from `position` on, with the `oldest` such event's time in a last column."""
    columns = [key.column for key in view.keys]
    events = duck.events(log, [*columns, log.source.time], Range(position=position))
    if events is None:
        return pa.table({})
    keys = [field(log, name) for name in columns]
    return duck.fetch(
        f"SELECT {', '.join(f'{key} AS k{i}' for i, key in enumerate(keys))}, "
        f"epoch_us(min({field(log, log.source.time)})) AS oldest FROM {events} "
        f"WHERE {' AND '.join(f'{key} IS NOT NULL' for key in keys)} GROUP BY ALL LIMIT {limit:d}"
    )


def touched_tiles(duck: Duck, log: Log, view: View, touched: pa.Table, clock: int) -> Iterator[KeyedTiles]:
    """Every tile that the new events fall in, made whole from all of its events, and perhaps some others."""
    if not touched.num_rows:
        return
    layout = layout_of(view)
    since = None
    if layout.expiry is not None:
        step = max(series.window.step for series in layout.series if series.window)
        since = pc.min(touched["oldest"]).as_py() // step * step
    keys = [whole(column) for column in touched.columns[:-1]]
    for bucket in read_buckets(duck, log, [key.column for key in view.keys], view.features, Range(since), keys):
        yield [column.take(bucket.keys[0]) for column in keys], build_tiles(layout, bucket, clock)
