from featurectl.compiler.aggregates.contract import Aggregate, Form, State
from featurectl.compiler.types import ANY, INT


def lift(value: int, known: bool, time: int, parameter: int) -> tuple[int]:
    return (1,)


def merge(older: tuple[int], newer: tuple[int]) -> tuple[int]:
    return (older[0] + newer[0],)


def finish(state: tuple[int], time: int) -> tuple[int, bool]:
    return state[0], True


COUNT = Form(State("count", (0,), lift, merge, ("1",), ("SUM({0})",)), finish, INT)
AGGREGATES = [Aggregate("count", ANY, lambda *_: COUNT, needs_argument=False)]
