"""Batch tiles: a view's rows, computed from its source's events."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import View
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.reader import Range, SourceReader
from featurectl.kernels.columns import whole
from featurectl.kernels.tiles import Tiles, build_tiles
from featurectl.offline.buckets import read_buckets

KeyedTiles = tuple[list[pa.Array], Tiles]
"""Some entities' keys, as one array for each key column, and their tiles."""
_KEYS_PER_PASS = 5_000_000


def all_tiles(duck: Duck, reader: SourceReader, view: View, until: int | None, clock: int) -> Iterator[KeyedTiles]:
    """Yields the tiles of every key, from the events before `until`, or from all.

    The keys are kept in memory, so a source with very many is read in several passes.
    """
    within = held_range(reader, until)
    events = _events_with_keys(duck, reader, view, within)
    if events is None:
        return
    keys = _key_fields(reader, view)
    passes = 1
    if reader.events > _KEYS_PER_PASS:
        passes += duck.fetch_value(f"SELECT approx_count_distinct(hash({keys})) FROM {events}") // _KEYS_PER_PASS
    for number in range(passes):
        query = f"SELECT DISTINCT {keys} FROM {events}"
        if passes > 1:
            query += f" WHERE hash({keys}) % {passes} = {number}"
        yield from tiles_of(duck, reader, view, duck.fetch(query).columns, within, clock)


def held_range(reader: SourceReader, until: int | None) -> Range:
    """Returns the events of rows that are held at `until`. As in a join, those that state a later arrival are out."""
    return Range(until=until, arrived=until if reader.source.arrived else None)


def _key_fields(reader: SourceReader, view: View) -> str:
    return ", ".join(reader.field(key.column) for key in view.keys)


def _events_with_keys(duck: Duck, reader: SourceReader, view: View, within: Range) -> str | None:
    """Returns a subquery of the times and keys of such events as have a whole key, or None if no file has any."""
    key_columns = [key.column for key in view.keys]
    events = reader.scan(duck, [reader.source.time, *key_columns], within)
    if events is None:
        return None
    return f"(FROM {events} WHERE {reader.none_is_null(key_columns)})"


def tiles_of(
    duck: Duck, reader: SourceReader, view: View, key_arrays: Sequence[pa.ChunkedArray], within: Range, clock: int
) -> Iterator[KeyedTiles]:
    """Yields a row for each of these keys that has an event `within` the range. No key may be given twice.

    A keyed source's rows are made from the versions that were current at the range's end, and have a time in it. A key
    that once had such a version, and has none now, gets a row with no tiles.
    """
    layout = layout_of(view)
    keys = [whole(array) for array in key_arrays]
    key_columns = [key.column for key in view.keys]
    for bucket in read_buckets(duck, reader, key_columns, keys, view.features, within):
        yield [array.take(bucket.keys) for array in keys], build_tiles(layout, bucket, clock)
