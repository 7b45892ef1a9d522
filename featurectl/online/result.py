"""The result of a lookup: its outputs, and what the fronts and the feature log need to know of how they were made."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler.plan import Plan, Service
from featurectl.compiler.types import INT_MIN, TIMESTAMP
from featurectl.kernels.columns import Bytes, Ints, from_slots, known_in
from featurectl.online.keys import Key, KeyColumn, key_array, key_values

# The status of one value of an output.
PRESENT = 1
NULL = 2
UNSEEN = 3
"""The value is a feature of an entity that has no row."""

EventCounter = Callable[[Ints], dict[str, pa.Array]]
"""Takes indexes of a view's rows, and returns how many events each has in the window of each series of tiles."""


class ViewRows(NamedTuple):
    """The rows of one view that a lookup read. Those from a replica may repeat."""

    name: str
    times: Ints
    """The time of each row's newest event or change, or INT_MIN for a key that has no row."""
    readings: dict[str, Ints]
    """By the view's name or alias, which of these rows each request row got: -1 if its key is null."""
    count_events: EventCounter

    @property
    def fetched(self) -> int:
        """How many rows were asked for."""
        return len(self.times)

    @property
    def missed(self) -> int:
        """How many of those do not exist."""
        return int(np.count_nonzero(self.times == INT_MIN))

    @property
    def newest(self) -> int:
        """The time of the newest event in any of the rows, or INT_MIN if there is none."""
        return int(self.times.max(initial=INT_MIN))


@dataclass(slots=True)
class LookupResult:
    """A service's outputs for each row of a request."""

    plan: Plan
    service: Service
    schema: pa.Schema
    rows: int
    arrays: list[pa.Array]
    """One array for each of the service's outputs."""
    time: int
    """The time that the values are for."""
    clock: int
    """When the rows were read. It is the same as `time`, unless the request gave one."""
    views: list[ViewRows]
    key_columns: dict[str, KeyColumn]
    inputs: dict[str, pa.Array]
    plan_version: int = 0

    @property
    def keys(self) -> dict[str, list[Key]]:
        """The request's keys as Python's values, by column."""
        return {name: key_values(column) for name, column in self.key_columns.items()}

    def slice(self, start: int, rows: int) -> "LookupResult":
        """Returns the result for some of the request's rows, such as one caller's part of a batch."""
        views = [
            view._replace(readings={name: chosen[start : start + rows] for name, chosen in view.readings.items()})
            for view in self.views
        ]
        return replace(
            self,
            rows=rows,
            arrays=[array.slice(start, rows) for array in self.arrays],
            views=views,
            key_columns={name: values[start : start + rows] for name, values in self.key_columns.items()},
            inputs={name: array.slice(start, rows) for name, array in self.inputs.items()},
        )

    def table(self) -> pa.Table:
        """Returns the outputs as a table."""
        return pa.Table.from_arrays(self.arrays, schema=self.schema)

    def newest(self) -> dict[str, Ints]:
        """Returns, by view or alias, the time of the newest event behind each request row, or INT_MIN."""
        # A null key has the index -1, and so gets the value that is appended.
        return {
            name: np.append(view.times, INT_MIN)[rows] for view in self.views for name, rows in view.readings.items()
        }

    def freshness(self) -> dict[str, pa.Array]:
        """Returns the times of `newest` as timestamps, with a null where there is no event."""
        return {name: from_slots(times, times != INT_MIN, TIMESTAMP) for name, times in self.newest().items()}

    def features(self) -> dict[str, pa.Array]:
        """Returns the outputs by name."""
        return {output.name: array for output, array in zip(self.service.outputs, self.arrays, strict=True)}

    def columns(self) -> dict[str, pa.Array]:
        """Returns the keys, the inputs and the outputs by name."""
        keys = {key.name: key_array(self.key_columns[key.name], key.type) for key in self.service.keys}
        return keys | self.inputs | self.features()

    def event_counts(self) -> dict[tuple[str, str], pa.Array]:
        """Returns how many events are behind each request row, by view or alias and counter, in the service's order."""
        by_reading = {name: view.count_events(rows) for view in self.views for name, rows in view.readings.items()}
        return {
            (lookup.name, counter): counts
            for lookup in self.service.lookups
            for counter, counts in by_reading[lookup.name].items()
        }

    def readings(self) -> list[str | None]:
        """Returns the view or alias that each output is a feature of, or None for a service's own expression."""
        outputs = self.service.outputs
        return [str(output.expr.value).partition(".")[0] if "__" in output.name else None for output in outputs]

    def statuses(self) -> list[Bytes]:
        """Returns the status of every value of each output. A null key gives NULL, not UNSEEN."""
        unseen = {
            name: np.append(view.times == INT_MIN, False)[rows]
            for view in self.views
            for name, rows in view.readings.items()
        }
        statuses = [np.where(known_in(array), PRESENT, NULL).astype(np.uint8) for array in self.arrays]
        for reading, codes in zip(self.readings(), statuses, strict=True):
            if reading:
                codes[unseen[reading]] = UNSEEN
        return statuses
