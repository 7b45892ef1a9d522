"""Finds for how long each version of a row is the one that counts.

A version counts for a request at `T` if `SINCE < T <= UNTIL`. Nothing here reads a version's time or its view's key,
because the version that ends it may have others.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurectl.compiler.types import INT_MAX, INT_MIN
from featurectl.kernels.columns import Ints, raw_values
from featurectl.kernels.events import Bucket
from featurectl.kernels.jit import Kernel, compile_kernel
from featurectl.kernels.sorting import group, number_keys, sort_groups

SINCE = "__since"
"""When a version starts to count."""
UNTIL = "__until"
"""When a later version takes its place, or `FOREVER`."""
KNOWN_SINCE = "__known_since"
"""With `KNOWN_UNTIL`, the same bounds for a request's horizon, where that is not its time."""
KNOWN_UNTIL = "__known_until"
ENDED_BY = "__ended_by"
"""The position of the version that arrived at `KNOWN_UNTIL`, if one did."""
LIFETIME_COLUMNS = (SINCE, UNTIL, KNOWN_SINCE, KNOWN_UNTIL, ENDED_BY)
FOREVER = INT_MAX
_SCRAMBLE = 0x2545_F491_4F6C_DD1D


class Histories(NamedTuple):
    """Some rows' versions, each row's in their order."""

    order: Ints
    """The indexes of the versions."""
    bounds: Ints
    """Where each row's start in `order`, and where the last row's end."""

    @classmethod
    def of(cls, keys: list[pa.Array], changed: Ints, positions: Ints) -> "Histories":
        """Orders versions by when they changed, and then by position. `keys` has the columns of their `@key`."""
        order, bounds = group(*_number_rows(keys))
        sort_groups(order, bounds, changed, positions)
        return cls(order, bounds)

    @property
    def oldest(self) -> Ints:
        """The index of each row's oldest version."""
        return self.order[self.bounds[:-1]]

    def ends(self, since: Ints) -> Ints:
        """Returns each version's `UNTIL`: the earliest `since` of its row's later versions.

        As known, that may be before its own. So a version that arrives after a newer one never counts.
        """
        until = np.empty(len(since), np.int64)
        _ends_kernel()(self.order, self.bounds, since, until)
        return until

    def regions(self, changed: Ints, arrived: Ints, positions: Ints) -> tuple[Ints, dict[str, Ints]]:
        """Returns the rectangles of times and horizons in which versions count: the version of each, and its columns.

        A version has several if a later one changed before it arrived, but there are at most two for each in all.
        """
        most = 2 * len(changed)
        versions, since, until, successors, stack = np.empty((5, most), np.int64)
        count = _regions_kernel()(self.order, self.bounds, changed, arrived, versions, since, until, successors, stack)
        versions = versions[:count]
        successors = successors[:count]
        return versions, {
            SINCE: since[:count],
            UNTIL: until[:count],
            KNOWN_SINCE: arrived[versions],
            KNOWN_UNTIL: np.where(successors < 0, FOREVER, arrived[successors]),
            ENDED_BY: positions[successors],
        }


def _number_rows(keys: list[pa.Array]) -> tuple[NDArray[np.int32], int]:
    """Returns each version's index among the distinct rows, and how many rows there are."""
    if [key.type for key in keys] != [pa.int64()]:
        indexes, distinct = number_keys(keys)
        return raw_values(indexes, np.int32), len(distinct[0])
    # Most keys are one int. Arrow takes several times as long for those, as it grows its table from nothing.
    ids = raw_values(keys[0], np.int64)
    bits = (3 * len(ids) // 2 + 1).bit_length()
    labels = np.empty(len(ids), np.int32)
    count = _number_ints_kernel()(ids, bits, np.full(1 << bits, -1, np.int32), np.empty_like(ids), labels)
    return labels, count


def current(bucket: Bucket) -> tuple[Bucket, Ints]:
    """Returns a bucket of only the versions that nothing has ended, in which some keys may have none.

    It also returns, for each key, the latest time or change that has affected it, or INT_MIN if none has.
    """
    until = raw_values(bucket.columns[UNTIL], np.int64)
    is_current = until == FOREVER
    moments = np.where(is_current, np.maximum(bucket.times, raw_values(bucket.columns[SINCE], np.int64)), until)
    newest = np.full(len(bucket.keys), INT_MIN)
    with_versions = np.flatnonzero(np.diff(bucket.bounds))
    newest[with_versions] = np.maximum.reduceat(moments, bucket.bounds[with_versions])
    return bucket.only(np.flatnonzero(is_current)), newest


@cache
def _number_ints_kernel() -> Kernel:
    def number_ints(ids: Ints, bits: int, table: NDArray[np.int32], distinct: Ints, labels: NDArray[np.int32]) -> int:
        """Fills `labels` and `distinct`, and returns how many are distinct. `table` is a hash table, at first of -1."""
        count = 0
        mask = len(table) - 1
        for at in range(len(ids)):
            mixed = ids[at] * _SCRAMBLE
            slot = ((mixed ^ (mixed >> 32)) * _SCRAMBLE >> (64 - bits)) & mask
            while table[slot] >= 0 and distinct[table[slot]] != ids[at]:
                slot = (slot + 1) & mask
            if table[slot] < 0:
                table[slot] = count
                distinct[count] = ids[at]
                count += 1
            labels[at] = table[slot]
        return count

    return compile_kernel(number_ints, "int[] int int32[]! int[]! int32[]!")


@cache
def _ends_kernel() -> Kernel:
    def find_ends(order: Ints, bounds: Ints, since: Ints, until: Ints) -> None:
        """Fills `until`, from each row's newest version back."""
        for row in range(len(bounds) - 1):
            earliest = FOREVER
            for at in range(bounds[row + 1] - 1, bounds[row] - 1, -1):
                until[order[at]] = earliest
                earliest = min(earliest, since[order[at]])

    return compile_kernel(find_ends, "int[] int[] int[] int[]!")


@cache
def _regions_kernel() -> Kernel:
    def find_regions(
        order: Ints, bounds: Ints, changed: Ints, arrived: Ints,
        versions: Ints, since: Ints, until: Ints, successors: Ints, stack: Ints,
    ) -> int:  # fmt: skip
        """Writes each rectangle's version, its times, and the version whose arrival ends it or -1. Returns how many.

        It goes through a row's versions in order. `stack` has the rectangles that are still open, by their arrival.
        A version closes those that arrived no sooner than it did. Below them, the top one goes on up to its arrival.
        """
        count = 0
        for row in range(len(bounds) - 1):
            depth = 0
            for version in order[bounds[row] : bounds[row + 1]]:
                while depth and arrived[versions[stack[depth - 1]]] >= arrived[version]:
                    depth -= 1
                    until[stack[depth]] = changed[version]
                if depth:
                    until[stack[depth - 1]] = changed[version]
                    versions[count] = versions[stack[depth - 1]]
                    since[count] = changed[version]
                    until[count] = FOREVER
                    successors[count] = version
                    stack[depth - 1] = count
                    count += 1
                versions[count] = version
                since[count] = changed[version]
                until[count] = FOREVER
                successors[count] = -1
                stack[depth] = count
                depth += 1
                count += 1
        return count

    return compile_kernel(find_regions, "int[] int[] int[] int[]  int[]! int[]! int[]! int[]! int[]!")
