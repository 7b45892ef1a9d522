"""What an aggregate must define.

A state is a tuple of ints and floats, each of which takes one 64-bit slot of a tile. `lift`, `merge` and `finish`
are plain functions in the subset of Python that Numba compiles. The kernels compile them, so the join, the tile
builder and the lookup all run the same arithmetic, while the compiler can read this package without Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from featurectl.compiler.types import Family, Type


@dataclass(frozen=True)
class State:
    name: str
    """Features with the same state name, argument and condition share slots. Part of the row format."""
    empty: tuple[int | float, ...]
    lift: Callable[[Any, bool, int], Any]
    """(value, whether the value is not null, event time) to the state of that one event."""
    merge: Callable[[Any, Any], Any]
    """(older, newer) to one state. Associative, with `empty` as its identity."""
    sql_lift: tuple[str, ...]
    """`lift` in Flink SQL: one expression for each slot, of `{value}` and `{time}`."""
    sql_merge: tuple[str, ...]
    """`merge` in Flink SQL: one aggregate for each slot, of the slots `{0}`, `{1}`, ... and the log's `{position}`.
    It meets the states in any order, and null stands for `empty`."""
    takes_floats: bool = False
    """The argument is converted to a float. Otherwise it comes as 64 bits: an int, or a stand-in for the value."""
    keeps_nulls: bool = False
    value_slot: int | None = None
    """The slot that holds an argument unchanged. For a string or a vector it refers to bytes kept beside the tile."""
    time_slot: int | None = None
    """The slot with the time of the one event that matters. Such a state needs one tile and has an exact window."""


@dataclass(frozen=True)
class Form:
    """An aggregate, for one type of argument."""

    state: State
    finish: Callable[[Any], tuple[Any, bool]]
    """State to (value, whether the value is not null)."""
    result: Type


@dataclass(frozen=True)
class Aggregate:
    name: str
    accepts: Family
    form: Callable[[Type], Form]
    needs_argument: bool = True
    ordered: bool = False
    """The result depends on the order of events that have the same time."""
