"""Reads a log's events sorted by key and time, one bucket of whole keys after another."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.aggregates import AGGREGATES
from featurectl.compiler.plan import Feature
from featurectl.compiler.types import INT, TIMESTAMP
from featurectl.kernels.columns import Ints, arrow_type, flags, raw_values, whole
from featurectl.kernels.events import Bucket
from featurectl.offline.duck import Duck, field, types_in
from featurectl.offline.log import POSITION, Log, Range


def read_buckets(
    duck: Duck,
    log: Log,
    key_columns: Sequence[str],
    features: Sequence[Feature],
    within: Range,
    only: Sequence[pa.Array] | None = None,
) -> Iterator[Bucket]:
    """Reads just the columns that `features` need. Events with a null key are left out.

    `only` lists the distinct keys to read, one array for each key column. A bucket's `keys` is then the one
    array of their indexes in that list, which sorts much faster than the keys do.
    """
    time, types = log.source.time, types_in(log)
    names = sorted({name for feature in features for name in feature.columns})
    ties = [POSITION] if any(AGGREGATES[feature.aggregate].ordered for feature in features) else []
    events = duck.events(log, [*key_columns, time, *names, *ties], within)
    if events is None:
        return
    keys = [field(log, name) for name in key_columns]
    if only is None:
        groups, group_types = keys, [types[name] for name in key_columns]
        events += f" WHERE {' AND '.join(f'{key} IS NOT NULL' for key in keys)}"
    else:
        groups, group_types = ["key_index"], [INT]
        wanted = {f"k{i}": array for i, array in enumerate(only)} | {
            "key_index": np.arange(len(only[0]), dtype=np.int32)
        }
        events += (
            f" JOIN {duck.table('wanted', wanted)} ON {' AND '.join(f'{key} = k{i}' for i, key in enumerate(keys))}"
        )
    selected = [*groups, *(field(log, name) for name in (time, *names))]
    query = (
        f"SELECT {', '.join(f'{column} AS s{i}' for i, column in enumerate(selected))} FROM {events} "
        f"ORDER BY {', '.join([*groups, *(field(log, name) for name in (time, *ties))])}"
    )
    batches = duck.stream(query, [*group_types, TIMESTAMP, *(types[name] for name in names)])
    for columns in _whole_keys(batches, len(groups)):
        group_columns, (times, *values) = columns[: len(groups)], columns[len(groups) :]
        starts = _key_starts(group_columns)
        yield Bucket(
            [column.take(starts) for column in group_columns],
            np.append(starts, len(times)),
            raw_values(times, np.int64),
            {name: array.cast(arrow_type(types[name])) for name, array in zip(names, values, strict=True)},
        )


def _whole_keys(batches: Iterable[pa.RecordBatch], keys: int) -> Iterator[list[pa.Array]]:
    """Holds back each batch's last key, which may go on in the next."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        cut = int(_key_starts(batch.columns[:keys])[-1]) if batch.num_rows else 0
        if cut:
            held.append(batch.slice(0, cut))
            yield _drain(held)
        if batch.num_rows:
            held.append(batch.slice(cut))
    if held:
        yield _drain(held)


def _drain(batches: list[pa.RecordBatch]) -> list[pa.Array]:
    columns = [whole(column) for column in pa.Table.from_batches(batches).columns]
    batches.clear()
    return columns


def _key_starts(columns: Sequence[pa.Array]) -> Ints:
    changed = reduce(pc.or_, (pc.not_equal(column[1:], column[:-1]) for column in columns))
    return np.concatenate(([0], np.flatnonzero(flags(changed)) + 1))
