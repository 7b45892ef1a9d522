"""`percentile`, from the number of values in each bucket. A bucket is a float rounded to seven significant bits.

No logarithm is taken, so every engine puts a value in the same bucket.
"""

import math
from typing import Any

from featurectl.compiler.aggregates.contract import Aggregate, Form, Parameter, Rule, Table
from featurectl.compiler.types import FLOAT, NUMBER, Type, list_of

UNIT = 1 << 46
LARGEST = 0x7FEF_FFFF_FFFF_FFFF


def lift(rank: int, time: int, order: int, cap: int) -> tuple[int, int]:
    return (abs(rank) + UNIT // 2) // UNIT * 2 + (rank < 0), 1


def finish(table: Any, width: int, shares: Any, out: Any) -> int:
    """The largest magnitudes come first, so the negative values are in order, and the others in reverse."""
    total = negative = 0
    for at in range(0, len(table), 2):
        total, negative = total + table[at + 1], negative + table[at + 1] * (table[at] & 1)
    if total <= 0:
        return 0
    for index in range(len(shares)):
        place = max(1, math.ceil(shares[index] * total * (1 - 1e-14)))
        sign = int(place <= negative)
        left, at = place if sign else total - place + 1, -2
        while left > 0 and at + 2 < len(table):
            at += 2
            left -= table[at + 1] * (table[at] & 1 == sign)
        out[index] = min(table[at] // 2 * UNIT, LARGEST) * (1 - 2 * sign)
    return len(shares)


_SQL = f"(ABS({{value}}) + {UNIT // 2}) / {UNIT} * 2 + CASE WHEN {{value}} < 0 THEN 1 ELSE 0 END", "1"
BUCKETS = Table("buckets", 4_096, Rule.SUM, lift, _SQL, takes_floats=True, descending=True, spills=True)


def _form(_: Type, shares: float | tuple[float, ...]) -> Form:
    return Form(BUCKETS, finish, list_of(FLOAT, len(shares)) if isinstance(shares, tuple) else FLOAT)


AGGREGATES = [Aggregate("percentile", NUMBER, _form, Parameter("share", 0, 1, kind="shares"))]
