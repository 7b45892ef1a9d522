"""Sorts events by key and time, in linear time when they come nearly in time order, as a log's do."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurectl.kernels.columns import Ints, raw_values
from featurectl.kernels.jit import Kernel, compile_kernel


def number_keys(keys: list[pa.Array]) -> tuple[pa.Array, list[pa.Array]]:
    """Each row's index among the distinct keys, null if any part of its key is null, and those keys.

    They are numbered in the order in which they first come.
    """
    encoded = keys[0].dictionary_encode()
    distinct = [encoded.dictionary]
    for key in keys[1:]:
        part = key.dictionary_encode()
        size = max(len(part.dictionary), 1)
        encoded = pc.add(pc.multiply(encoded.indices.cast(pa.int64()), size), part.indices).dictionary_encode()
        earlier, latest = np.divmod(raw_values(encoded.dictionary, np.int64), size)
        distinct = [*(array.take(earlier) for array in distinct), part.dictionary.take(latest)]
    return encoded.indices, distinct


def group(labels: NDArray[np.int32], count: int) -> tuple[Ints, Ints]:
    """A stable counting sort of labels below `count`: the order of the rows, and each label's bounds in it."""
    bounds = np.zeros(count + 1, np.int64)
    order = np.empty(len(labels), np.int64)
    _placer()(labels, bounds, order)
    return order, bounds


def sort_groups(order: Ints, bounds: Ints, times: Ints, ties: Ints) -> Ints:
    """Rearranges `order` within each group by time, then by `ties`. Returns the times in that order."""
    sorted_times = times[order]
    spare = np.empty((2, int(np.diff(bounds).max(initial=0))), np.int64)
    _merge_sorter()(sorted_times, order, ties, bounds, spare[0], spare[1])
    return sorted_times


@cache
def _placer() -> Kernel:
    def place(labels: NDArray[np.int32], bounds: Ints, order: Ints) -> None:
        for label in labels:
            bounds[label] += 1
        for label in range(1, len(bounds)):
            bounds[label] += bounds[label - 1]
        for row in range(len(labels) - 1, -1, -1):
            bounds[labels[row]] -= 1
            order[bounds[labels[row]]] = row

    return compile_kernel(place, "int32[] int[]! int[]!")


@cache
def _merge_sorter() -> Kernel:
    def merge_sort(times: Ints, rows: Ints, ties: Ints, bounds: Ints, left_times: Ints, left_rows: Ints) -> None:
        for key in range(len(bounds) - 1):
            first, end, width = bounds[key], bounds[key + 1], 1
            while width < end - first:
                middle = first + width
                while middle < end:
                    a, b = middle - 1, middle
                    # Two runs that are in order already cost this one comparison.
                    if times[a] > times[b] or (times[a] == times[b] and ties[rows[a]] > ties[rows[b]]):
                        at, stop = middle - width, min(middle + width, end)
                        for a in range(width):
                            left_times[a], left_rows[a] = times[at + a], rows[at + a]
                        for a in range(width):
                            time, row = left_times[a], left_rows[a]
                            while b < stop and (times[b] < time or (times[b] == time and ties[rows[b]] < ties[row])):
                                times[at], rows[at] = times[b], rows[b]
                                at, b = at + 1, b + 1
                            times[at], rows[at] = time, row
                            at += 1
                    middle += 2 * width
                width *= 2

    return compile_kernel(merge_sort, "int[]! int[]! int[] int[] int[]! int[]!")
