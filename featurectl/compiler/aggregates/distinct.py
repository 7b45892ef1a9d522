"""`count_distinct`, and `approx_count_distinct` by HyperLogLog."""

import math
from typing import Any

from featurectl.compiler.aggregates.contract import Aggregate, Form, Parameter, Rule, Table
from featurectl.compiler.types import INT, INT_MAX, SCALAR, Type


def lift_hash(hashed: int, time: int, order: int, cap: int) -> tuple[int, int]:
    return hashed, 0


def count_entries(table: Any, width: int, parameters: Any, out: Any) -> int:
    out[0] = len(table)
    return 1


def _exact(_: Type, cap: int) -> Form:
    return Form(Table("hashes", cap, Rule.SET, lift_hash, ("{value}", "0"), hashes=True), count_entries, INT)


def lift_register(hashed: int, time: int, order: int, cap: int) -> tuple[int, int]:
    """An entry holds eight registers, a byte each."""
    rest, register = divmod(hashed & INT_MAX, 8 * cap)
    rank, bit = 1, (1 << 62) // (8 * cap)
    while bit > max(rest, 1):
        rank, bit = rank + 1, bit >> 1
    return register // 8, rank << 8 * (register % 8)


def estimate(table: Any, width: int, parameters: Any, out: Any) -> int:
    """Otmar Ertl's estimator, which needs no table of corrections for small counts."""
    registers, used, total = 2.0 ** parameters[0], 0, 0
    for at in range(1, len(table), width):
        for shift in range(0, 64, 8):
            rank = (table[at] >> shift) & 63
            used, total = used + (rank > 0), total + ((1 << 44) >> rank) * (rank > 0)
    power = sigma = 1 - used / registers
    for step in range(40):
        power *= power
        sigma += power * 2.0**step
    out[0] = round(registers**2 / (2 * math.log(2) * (registers * sigma + total / 2.0**44))) if used else 0
    return 1


def _approximate(_: Type, precision: int) -> Form:
    registers, positive = 1 << precision, f"(CASE WHEN {{value}} < 0 THEN {{value}} + {INT_MAX} + 1 ELSE {{value}} END)"
    rank = f"({64 - precision} - CHAR_LENGTH(BIN({positive} / {registers})))"
    sql = f"MOD({positive}, {registers}) / 8", f"{rank} * CAST(POWER(256, MOD({positive}, 8)) AS BIGINT)"
    return Form(Table("registers", registers // 8, Rule.BYTE_MAX, lift_register, sql, hashes=True), estimate, INT)


AGGREGATES = [
    Aggregate("count_distinct", SCALAR, _exact, Parameter("cap", 1, 100_000, 1_000)),
    Aggregate("approx_count_distinct", SCALAR, _approximate, Parameter("precision", 6, 16, 12)),
]
