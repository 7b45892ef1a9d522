"""What an aggregate must define.

Its state is of one of two kinds. A `State` is a tuple of ints and floats, each of which takes one 64-bit slot of a
tile. A `Table` is a bounded, sorted list of entries, which the engines know how to merge.

`lift`, `merge` and `finish` are plain functions in the subset of Python that Numba compiles. The kernels compile
them, so the join, the tile builder and the lookup all run the same arithmetic, while the compiler can read this
package without Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, Literal

from featurectl.compiler.types import STRING, Family, Type

TABLE_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class State:
    name: str
    """Features with the same state name, argument and condition share slots. Part of the row format."""
    empty: tuple[int | float, ...]
    lift: Callable[[Any, bool, int, int], Any]
    """(value, whether the value is not null, event time, `parameter`) to the state of that one event."""
    merge: Callable[[Any, Any], Any]
    """(older, newer) to one state. Associative, with `empty` as its identity."""
    sql_lift: tuple[str, ...] = field(compare=False)
    """`lift` in Flink SQL: one expression for each slot, of `{value}` and `{time}`."""
    sql_merge: tuple[str, ...] = field(compare=False)
    """`merge` in Flink SQL: one aggregate for each slot, of the slots `{0}`, `{1}`, ... and the log's `{position}`.
    It meets the states in any order, and null stands for `empty`."""
    takes_floats: bool = False
    """The argument is converted to a float. Otherwise it comes as 64 bits: an int, or a stand-in for the value."""
    keeps_nulls: bool = False
    value_slot: int | None = None
    """The slot that holds an argument unchanged. For a string or a vector it refers to bytes kept beside the tile."""
    time_slot: int | None = None
    """The slot with the time of the one event that matters. Such a state needs one tile and has an exact window."""
    parameter: int = field(default=0, compare=False)
    """States that differ only in this share their compiled kernels, but not their slots."""

    @property
    def identity(self) -> str:
        return f"{self.name} {self.parameter}" if self.parameter else self.name


class Rule(IntEnum):
    """What becomes of two entries with the same key. `Functions.java` has these numbers too."""

    SET = 0
    """They are one, and have no weight."""
    SUM = 1
    """Their weights are added, and so are the vectors that they hold."""
    BYTE_MAX = 2
    """Each byte of the weight is the larger of the two."""
    ORDER = 3
    """Both stay, in the order of their weights."""


@dataclass(frozen=True)
class Table:
    """The first `cap` entries by key. That does not depend on the order of merging, so all engines agree exactly.

    An entry is a key, a weight, and any value that it `holds`. A tile has one slot, which refers to the table's
    bytes: the number of entries, the entries, and then their strings.
    """

    name: str
    cap: int
    rule: Rule
    lift: Callable[[int, int, int, int], tuple[int, int]]
    """(value, event time, order among equal times, `cap`) to a key and a weight.

    The value comes as its *rank*, an int that sorts as it does. A string's has only its first eight bytes."""
    sql_lift: tuple[str, str]
    """`lift` in Flink SQL, of `{value}`, `{time}` and `{position}`."""
    holds: Type | None = None
    """The argument's type, if entries hold it: as its rank, its bytes or its floats. Strings break ties of keys."""
    descending: bool = False
    distinct: bool = False
    """Of the entries that hold one value, only the first stays."""
    spills: bool = False
    """The last entry takes on the weights of those beyond the cap."""
    hashes: bool = False
    """The value comes as a 64-bit hash instead. Only strings can collide."""
    takes_floats: bool = False
    empty: ClassVar[tuple[int]] = (0,)
    keeps_nulls: ClassVar[bool] = False
    time_slot: ClassVar[None] = None

    @property
    def identity(self) -> str:
        return f"{self.name} {self.cap}"

    @property
    def width(self) -> int:
        """Of an entry, in slots."""
        return 1 + (self.rule != Rule.SET) + (self.holds.size or 1 if self.holds else 0)

    @property
    def characters(self) -> int:
        """A string that it holds is cut to this many, so that a tile always fits in a Kafka message."""
        return TABLE_CHARACTERS // self.cap

    @property
    def options(self) -> tuple[int, ...]:
        """All that an engine needs to merge it."""
        flags = self.distinct, self.spills, self.holds == STRING
        return self.cap, self.width, int(self.rule), -1 if self.descending else 1, *map(int, flags)


@dataclass(frozen=True)
class Form:
    """An aggregate, for one type of argument and one parameter."""

    state: State | Table
    finish: Callable[..., Any]
    """For a State: (state, the request's time) to (value, whether the value is not null).

    For a Table: (its entries' slots, their width, the parameter as floats, `out`) to the number of slots written to
    `out`. Those are ranks: a list's items, a map's keys and counts in turn, one value, or none for null."""
    result: Type


@dataclass(frozen=True)
class Parameter:
    """A constant that comes after the argument."""

    name: str
    least: int = 1
    most: int = 0
    default: int | None = None
    kind: Literal["count", "duration", "shares"] = "count"
    """`shares` is a fraction, or a list of them."""


@dataclass(frozen=True)
class Aggregate:
    name: str
    accepts: Family | None
    """None if it takes no argument."""
    form: Callable[[Type, Any], Form]
    parameter: Parameter | None = None
    needs_argument: bool = True
    ordered: bool = False
    """The result depends on the order of events that have the same time."""
