"""`first` and `last`: the value of one event, even when it is null."""

from featurectl.compiler.aggregates.contract import Aggregate, Form, State
from featurectl.compiler.types import ANY

NO_EVENT, NULL_VALUE, VALUE = 0, 1, 2
First = tuple[int, int]
Last = tuple[int, int, int]


def lift_first(value: int, known: bool, time: int) -> First:
    return VALUE if known else NULL_VALUE, value


def merge_first(older: First, newer: First) -> First:
    return newer if older[0] == NO_EVENT else older


def lift_last(value: int, known: bool, time: int) -> Last:
    return VALUE if known else NULL_VALUE, value, time


def merge_last(older: Last, newer: Last) -> Last:
    return older if newer[0] == NO_EVENT else newer


def finish(state: First | Last) -> tuple[int, bool]:
    return state[1], state[0] == VALUE


FIRST = State("first", (NO_EVENT, 0), lift_first, merge_first, keeps_nulls=True, value_slot=1)
LAST = State("last", (NO_EVENT, 0, 0), lift_last, merge_last, keeps_nulls=True, value_slot=1, time_slot=2)
AGGREGATES = [
    Aggregate("first", ANY, lambda type_: Form(FIRST, finish, type_), ordered=True),
    Aggregate("last", ANY, lambda type_: Form(LAST, finish, type_), ordered=True),
]
