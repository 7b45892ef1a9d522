"""Orders the events that share a key and a time, for the aggregates that depend on order, such as `last`.

They go by their positions, unless their reader has a `tie_breaker` column, which then decides first. Among versions,
that is when they changed.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.aggregates import AGGREGATES
from featurectl.compiler.plan import CHANGED, Feature
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.reader import Range, SourceReader
from featurectl.kernels.columns import Ints, raw_values
from featurectl.kernels.sorting import sort_groups


def depend_on_order(features: Sequence[Feature]) -> list[Feature]:
    """Returns those of the features whose values depend on the order of the events."""
    return [feature for feature in features if AGGREGATES[feature.aggregate].ordered]


def tie_breaker(reader: SourceReader, features: Sequence[Feature]) -> str | None:
    """Returns the column that decides before the position does, if there is one and these features need it."""
    if not depend_on_order(features):
        return None
    return CHANGED if reader.source.key else reader.tie_breaker


def check_order(
    duck: Duck, reader: SourceReader, key_columns: Sequence[str], features: Sequence[Feature], within: Range
) -> None:
    """Raises an InputError if the features depend on an order that the source has lost."""
    ordered = depend_on_order(features)
    if ordered:
        columns = sorted({name for feature in ordered for name in feature.columns})
        reader.check_order(duck, key_columns, columns, within)


def as_ties(breaker: pa.Array) -> Ints:
    """Returns a `tie_breaker` column as ints. An event with no time there comes before those that have one."""
    return raw_values(breaker.cast(pa.int64()).fill_null(times.EARLIEST - 1), np.int64)


def sort_by_breaker(order: Ints, bounds: Ints, event_times: Ints, ties: Ints, positions: Ints) -> Ints:
    """Does as `sort_groups` does, by time, then by ties, and then by position."""
    sort_groups(order, bounds, ties, positions)
    return sort_groups(order, bounds, event_times, event_times)  # It is stable.
