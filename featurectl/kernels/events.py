"""Sorted events, and what an aggregate reads from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler.aggregates.contract import State, Table
from featurectl.compiler.plan import Expr
from featurectl.compiler.types import FLOAT
from featurectl.kernels.columns import NO_HEAP, Bytes, Ints, flags, known_in, to_slots
from featurectl.kernels.expressions import Scope, evaluate

SKIP, NULL, KNOWN = 0, 1, 2


@dataclass(frozen=True)
class Bucket:
    """All the events of some keys, sorted by key, then time, then (where it matters) place in the log."""

    keys: Ints
    """Each key's index among those that were asked for, ascending."""
    bounds: Ints
    """Key `k` has the events from `bounds[k]` up to `bounds[k + 1]`."""
    times: Ints
    columns: dict[str, pa.Array]


class Inputs(NamedTuple):
    """For each event, an aggregate's argument as a slot, and a mark: SKIP, NULL or KNOWN."""

    values: Ints
    marks: Bytes
    heap: Bytes


def marked(bucket: Bucket, state: State | Table, argument: Expr | None, where: Expr | None) -> tuple[pa.Array, Bytes]:
    """Each event's argument, if there is one, and its mark."""
    scope, array = Scope(len(bucket.times), bucket.columns), None
    marks = np.full(scope.rows, KNOWN, np.uint8)
    if argument:
        array = evaluate(argument, scope)
        if array.null_count:
            marks[~known_in(array)] = NULL if state.keeps_nulls else SKIP
        if state.takes_floats:
            array = array.cast(pa.float64(), safe=False)
    if where:
        marks *= flags(evaluate(where, scope))
    return array, marks


def inputs_of(bucket: Bucket, state: State, argument: Expr | None, where: Expr | None, heap_start: int = 0) -> Inputs:
    (array, marks), values, heap = marked(bucket, state, argument, where), bucket.times, NO_HEAP
    if argument and (state.value_slot is not None or not argument.type.is_blob):
        values, heap = to_slots(array, FLOAT if state.takes_floats else argument.type, heap_start)
    return Inputs(values, marks, heap)
