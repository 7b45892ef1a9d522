"""Computes the values of features from versions, each of which counts only during its lifetime.

A key's requests are in time order, so those for which a version counts lie side by side. That run of requests is all
that the kernels need to know of it. No state is ever subtracted from, so every aggregate is exact.
"""

from collections.abc import Collection, Iterator
from functools import cache

import numpy as np
import pyarrow as pa

from featurectl.compiler.plan import Feature, Window
from featurectl.kernels.as_known import Changes
from featurectl.kernels.columns import Ints, raw_values
from featurectl.kernels.events import Bucket
from featurectl.kernels.jit import Kernel, compile_kernel
from featurectl.kernels.lifetimes import KNOWN_SINCE, KNOWN_UNTIL, SINCE, UNTIL
from featurectl.kernels.tables.entries import Entries
from featurectl.kernels.tables.runs import sweep_runs
from featurectl.kernels.windows import WindowReader


class VersionReader(WindowReader):
    """Answers requests for some features, all inclusive or all not, from a bucket of versions with their lifetimes.

    If the bucket has lifetimes for horizons too, give the requests' `horizons`. They must be one of the `chains`.
    """

    def __init__(
        self, bucket: Bucket, groups: Ints, times: Ints, features: Collection[Feature], horizons: Ints | None = None
    ) -> None:
        super().__init__(bucket, groups, times)
        [inclusive] = {feature.inclusive for feature in features}
        self._request_bounds = np.searchsorted(groups, np.arange(len(bucket.bounds)))
        since = np.maximum(self._column(SINCE), bucket.times)
        self._firsts, self._ends = self._runs(times + inclusive, since, self._column(UNTIL))
        """Each version counts for the requests from its first up to its end, as long as it is in their windows."""
        if horizons is not None:
            firsts, ends = self._runs(horizons + inclusive, self._column(KNOWN_SINCE), self._column(KNOWN_UNTIL))
            self._firsts = np.maximum(self._firsts, firsts)
            self._ends = np.minimum(self._ends, ends)
        self._changes = self._changes_in({feature.window for feature in features})

    def _read_table(self, feature: Feature, entries: Entries) -> pa.Array:
        starts, stops = self.ranges(feature)
        ends = np.minimum(self._ends, self._leavings(starts))
        return sweep_runs(entries, feature, self._firsts, ends, len(starts), int((stops - starts).max(initial=0)))

    def _column(self, name: str) -> Ints:
        return raw_values(self._bucket.columns[name], np.int64)

    def _runs(self, instants: Ints, since: Ints, until: Ints) -> tuple[Ints, Ints]:
        """Returns, for each version, its key's first request with an instant after `since`, and then after `until`."""
        firsts, ends = np.empty((2, len(since)), np.int64)
        cells = np.empty(int(np.diff(self._request_bounds).max()) + 2, np.int64)
        _runs_kernel()(instants, self._request_bounds, since, until, self._bucket.bounds, cells, firsts, ends)
        return firsts, ends

    def _leavings(self, starts: Ints) -> Ints:
        """Returns, for each version, the first request whose window starts after it."""
        count = len(self._bucket.times)
        return np.cumsum(np.bincount(starts, minlength=count + 1)[:count])

    def _changes_in(self, windows: Collection[Window | None]) -> Changes:
        leavings = self._leavings(np.minimum.reduce([self.starts(window) for window in windows]))
        seen = np.zeros(len(self._times) + 1, np.int64)
        events = np.empty(2 * len(leavings), np.int64)
        _changes_kernel()(self._firsts, self._ends, leavings, seen, events)
        return Changes(events, seen[self._request_bounds], np.arange(len(self._times)), seen[1:])


def chains(groups: Ints, horizons: Ints) -> Iterator[Ints]:
    """Parts requests that are sorted by key and time into the fewest chains in which no key's horizon goes back."""
    ranks = np.empty(len(groups), np.int64)
    ranks[np.lexsort((horizons, groups))] = np.arange(len(groups))
    left = np.arange(len(groups))
    while len(left):
        is_in_chain = ranks[left] == np.maximum.accumulate(ranks[left])
        yield left[is_in_chain]
        left = left[~is_in_chain]


def _first_after(instant: int, instants: Ints, first: int, end: int, cells: Ints, shift: int) -> int:
    """Returns the first of the requests from `first` up to `end` that is after the instant, or else `end`."""
    if instant >= instants[end - 1]:
        return end
    if instant < instants[first]:
        return first
    cell = (instant - instants[first]) >> shift
    low: int = cells[cell]
    high = cells[cell + 1]
    while low < high:
        middle = (low + high) >> 1
        is_after = instants[middle] > instant
        high = middle if is_after else high
        low = low if is_after else middle + 1
    return low


@cache
def _runs_kernel() -> Kernel:
    def find_runs(
        instants: Ints, request_bounds: Ints, since: Ints, until: Ints, bounds: Ints,
        cells: Ints, firsts: Ints, ends: Ints,
    ) -> None:  # fmt: skip
        """Fills `firsts` and `ends`.

        A key's span of time is cut into about as many equal cells as it has requests, and `cells` has where each
        cell's requests start. So a search seldom takes more than a step, even among the requests of a busy key.
        """
        for key in range(len(bounds) - 1):
            first = request_bounds[key]
            end = request_bounds[key + 1]
            if first == end:
                firsts[bounds[key] : bounds[key + 1]] = end
                ends[bounds[key] : bounds[key + 1]] = end
                continue
            shift = 0
            while (instants[end - 1] - instants[first]) >> shift >= end - first:
                shift += 1
            cells[: end - first + 1] = 0
            cells[0] = first
            for request in range(first, end):
                cells[1 + ((instants[request] - instants[first]) >> shift)] += 1
            for cell in range(end - first):
                cells[cell + 1] += cells[cell]
            for version in range(bounds[key], bounds[key + 1]):
                firsts[version] = _first_after(since[version], instants, first, end, cells, shift)
                ends[version] = _first_after(until[version], instants, first, end, cells, shift)

    return compile_kernel(find_runs, "int[] int[] int[] int[] int[] int[]! int[]! int[]!", _first_after)


@cache
def _changes_kernel() -> Kernel:
    def list_changes(firsts: Ints, ends: Ints, leavings: Ints, bounds: Ints, events: Ints) -> None:
        """Lists the changes before each request in `events`, and fills their `bounds`, which must start as zeros.

        A version that leaves every window before it ends need not be cleared. It is a counting sort, so each
        request's changes are in the order of their leaves, and share as many of their ancestors as they can.
        """
        for version in range(len(firsts)):
            if firsts[version] < min(ends[version], leavings[version]):
                bounds[firsts[version]] += 1
                bounds[ends[version]] += ends[version] < leavings[version]
        for request in range(1, len(bounds)):
            bounds[request] += bounds[request - 1]
        for version in range(len(firsts) - 1, -1, -1):
            if firsts[version] < min(ends[version], leavings[version]):
                bounds[firsts[version]] -= 1
                events[bounds[firsts[version]]] = version
                if ends[version] < leavings[version]:
                    bounds[ends[version]] -= 1
                    events[bounds[ends[version]]] = ~version

    return compile_kernel(list_changes, "int[] int[] int[] int[]! int[]!")
