"""What features mean, by brute force and in exact arithmetic. It shares no code with featurectl.

Events are dicts in log order. Their `t`, like a request's time, is in microseconds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
STEPS = ["1s", "5s", "15s", "1m", "5m", "15m", "1h", "6h", "1d"]


def micros(duration):
    return int(duration[:-1]) * SECONDS[duration[-1]] * 10**6


@dataclass(frozen=True)
class Term:
    """An expression, once in the language and once in Python."""

    text: str
    of: Callable


@dataclass(frozen=True)
class Feature:
    aggregate: str
    argument: Term | None = None
    where: Term | None = None
    window: str | None = None
    step: str | None = None

    @property
    def text(self):
        text = f"{self.aggregate}({self.argument.text if self.argument else ''})"
        text += f" where {self.where.text}" if self.where else ""
        return text + (f" over {self.window}" if self.window else "") + (f" step {self.step}" if self.step else "")

    def start(self, time):
        if not self.window:
            return -math.inf
        length = micros(self.window)
        if self.aggregate == "last":
            return time - length
        step = micros(self.step or ["1s", *(step for step in STEPS if micros(step) * 24 <= length)][-1])
        return (time - length) // step * step


def logged(events):
    """The events that count: without duplicates, with non-finite floats as null, oldest first."""
    seen, kept = set(), []
    for event in events:
        if event.get("id") is None or (event["id"], event["t"]) not in seen:
            seen.add((event.get("id"), event["t"]))
            kept.append({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in event.items()})
    return sorted(kept, key=lambda event: event["t"])


def answer(feature, events, key, time):
    """The value, and the size of the inputs that a float's error is relative to. `key` maps columns to values."""
    if None in key.values():
        return None, 0
    inputs = [
        feature.argument.of(event) if feature.argument else 1
        for event in events
        if all(event[column] == value for column, value in key.items())
        and feature.start(time) <= event["t"] < time
        and (not feature.where or feature.where.of(event) is True)
    ]
    if feature.aggregate in ("first", "last"):
        return (inputs[0 if feature.aggregate == "first" else -1] if inputs else None), 0
    inputs = [value for value in inputs if value is not None]
    if feature.aggregate == "count":
        return len(inputs), 0
    if feature.aggregate in ("min", "max"):
        return (min if feature.aggregate == "min" else max)(inputs, default=None), 0
    total, size = sum(map(Fraction, inputs)), float(max(map(abs, inputs), default=0))
    if feature.aggregate == "sum":
        if any(isinstance(value, float) for value in inputs):
            return float(total), size
        return (int(total) if -(2**63) <= total < 2**63 else None), 0
    if feature.aggregate == "avg":
        return (float(total / len(inputs)) if inputs else None), size
    if len(inputs) < 2:
        return None, 0
    variance = float(sum((Fraction(value) - total / len(inputs)) ** 2 for value in inputs) / (len(inputs) - 1))
    # Far tighter than the square of the inputs' size, which would let a variance that cancels pass.
    spread = math.sqrt(variance) + size * 1e-6
    return (variance, spread**2) if feature.aggregate == "variance" else (math.sqrt(variance), spread)


def agrees(found, expected, size):
    if size and found is not None and expected is not None:
        return abs(found - expected) <= 1e-9 * size
    return found == expected
