"""`decayed_sum` and `decayed_count`, in which an event's weight halves with each half-life of its age."""

import math
from collections.abc import Callable

from featurectl.compiler.aggregates.contract import Aggregate, Form, Parameter, State
from featurectl.compiler.types import FLOAT, Family, Type

# The half-life, which is 0 with no events; the newest event's time; and the total as it stood then.
Decayed = tuple[int, int, float]


def lift_value(value: float, known: bool, time: int, half_life: int) -> Decayed:
    return half_life, time, value


def lift_one(value: int, known: bool, time: int, half_life: int) -> Decayed:
    return half_life, time, 1.0


def merge(older: Decayed, newer: Decayed) -> Decayed:
    if older[0] == 0 or newer[0] == 0:
        return newer if older[0] == 0 else older
    return newer[0], newer[1], older[2] * 2.0 ** ((older[1] - newer[1]) / newer[0]) + newer[2]


def finish(state: Decayed, time: int) -> tuple[float, bool]:
    return state[2] * 2.0 ** (min(0, state[1] - time) / max(1, state[0])), math.isfinite(state[2])


def _decayed(name: str, accepts: Family | None, lift: Callable[..., Decayed], sql: str) -> Aggregate:
    def form(_: Type, half_life: int) -> Form:
        lifted, merged = (str(half_life), "{time}", sql), ("MAX({0})", "MAX({1})", "featurectl_decayed({0}, {1}, {2})")
        state = State(name, (0, 0, 0.0), lift, merge, lifted, merged, bool(accepts), parameter=half_life)
        return Form(state, finish, FLOAT)

    return Aggregate(name, accepts, form, Parameter("half-life", kind="duration"), needs_argument=bool(accepts))


AGGREGATES = [
    _decayed("decayed_sum", Family("a number or a bool", ("int", "float", "bool")), lift_value, "{value}"),
    _decayed("decayed_count", None, lift_one, "1"),
]
