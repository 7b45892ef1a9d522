"""`last_k`, `first_k` and `last_distinct`: the values of the events at one end of a window."""

from typing import Any

from featurectl.compiler.aggregates.contract import Aggregate, Form, Parameter, Rule, Table
from featurectl.compiler.types import SCALAR, Type, list_of


def lift(rank: int, time: int, order: int, cap: int) -> tuple[int, int]:
    return time, order


def finish(table: Any, width: int, parameters: Any, out: Any) -> int:
    for index in range(len(table) // width):
        out[index] = table[index * width + 2]
    return len(table) // width


def _sequence(name: str, descending: bool, distinct: bool) -> Aggregate:
    def form(type_: Type, k: int) -> Form:
        table = Table(name, k, Rule.ORDER, lift, ("{time}", "{position}"), type_, descending, distinct)
        return Form(table, finish, list_of(type_, k))

    return Aggregate(name, SCALAR, form, Parameter("k", 1, 1_000), ordered=True)


AGGREGATES = [
    _sequence("last_k", True, False),
    _sequence("first_k", False, False),
    _sequence("last_distinct", True, True),
]
