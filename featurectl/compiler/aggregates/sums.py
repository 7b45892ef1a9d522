"""`sum` and `avg`, which share a state."""

import math
from typing import Any

from featurectl.compiler.aggregates.contract import Aggregate, Form, Rule, State, Table
from featurectl.compiler.types import FLOAT, INT, Family, Type

Floats = tuple[int, float]
# Count, high part, low 32 bits. The total is exact to 96 bits, so only the final value can overflow.
Ints = tuple[int, int, int]
LOW = 0xFFFF_FFFF


def lift_float(value: float, known: bool, time: int, parameter: int) -> Floats:
    return 1, value


def merge_floats(older: Floats, newer: Floats) -> Floats:
    return older[0] + newer[0], older[1] + newer[1]


def sum_floats(state: Floats, time: int) -> tuple[float, bool]:
    return state[1], math.isfinite(state[1])


def avg_floats(state: Floats, time: int) -> tuple[float, bool]:
    return state[1] / max(state[0], 1), state[0] > 0 and math.isfinite(state[1])


def lift_int(value: int, known: bool, time: int, parameter: int) -> Ints:
    return 1, value >> 32, value & LOW


def merge_ints(older: Ints, newer: Ints) -> Ints:
    low = older[2] + newer[2]
    return older[0] + newer[0], older[1] + newer[1] + (low >> 32), low & LOW


def sum_ints(state: Ints, time: int) -> tuple[int, bool]:
    return (state[1] << 32) | state[2], -(2**31) <= state[1] < 2**31


def avg_ints(state: Ints, time: int) -> tuple[float, bool]:
    return (state[1] * 2.0**32 + state[2]) / max(state[0], 1), state[0] > 0


FLOATS = State(
    "float_sum", (0, 0.0), lift_float, merge_floats, ("1", "{value}"), ("SUM({0})", "SUM({1})"), takes_floats=True
)
_SQL_LOW = "MOD(MOD({value}, 4294967296) + 4294967296, 4294967296)"
_SQL_LOWS = "SUM(CAST({2} AS DECIMAL(10, 0)))"  # As a BIGINT it would wrap after 2^31 events.
INTS = State(
    "int_sum",
    (0, 0, 0),
    lift_int,
    merge_ints,
    ("1", f"({{value}} - {_SQL_LOW}) / 4294967296", _SQL_LOW),
    (
        "SUM({0})",
        f"SUM({{1}}) + ({_SQL_LOWS} - MOD({_SQL_LOWS}, 4294967296)) / 4294967296",
        f"MOD({_SQL_LOWS}, 4294967296)",
    ),
)


def lift_vector(value: int, time: int, order: int, cap: int) -> tuple[int, int]:
    return 0, 1


def avg_vectors(table: Any, width: int, parameters: Any, out: Any) -> int:
    sums, means = table[2:].view(parameters.dtype), out.view(parameters.dtype)
    for index in range(len(sums)):
        means[index] = sums[index] / table[1]
    return len(sums)


def _sum(type_: Type, _: None) -> Form:
    return Form(FLOATS, sum_floats, FLOAT) if type_ == FLOAT else Form(INTS, sum_ints, INT)


def _avg(type_: Type, _: None) -> Form:
    if type_.size:
        return Form(Table("vector_sum", 1, Rule.SUM, lift_vector, ("0", "1"), type_), avg_vectors, type_)
    return Form(FLOATS, avg_floats, FLOAT) if type_ == FLOAT else Form(INTS, avg_ints, FLOAT)


AGGREGATES = [
    Aggregate("sum", Family("a number or a bool", ("int", "float", "bool")), _sum),
    Aggregate("avg", Family("a number, bool or vector", ("int", "float", "bool", "vector")), _avg),
]
