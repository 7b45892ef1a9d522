"""Adds an entry to a table, and merges two. A table is `size` entries in an array of slots, from the place `at`."""

from featurectl.compiler.aggregates.contract import Rule
from featurectl.kernels.columns import LENGTH_BITS, MAX_BLOB, Bytes, Ints
from featurectl.kernels.jit import load, move, store

Options = tuple[int, ...]
CAP, WIDTH, RULE, SIGN, DISTINCT, SPILLS, HAS_TEXT = range(7)
LIKE_OPTIONS = (0,) * 7
_SUM, _BYTE_MAX, _ORDER = map(int, (Rule.SUM, Rule.BYTE_MAX, Rule.ORDER))


def compare_text(left: int, right: int, heap: Bytes) -> int:
    a, b = left >> LENGTH_BITS, right >> LENGTH_BITS
    for index in range(min(left & MAX_BLOB, right & MAX_BLOB)):
        if heap[a + index] != heap[b + index]:
            return 1 if heap[a + index] > heap[b + index] else -1
    return (left & MAX_BLOB) - (right & MAX_BLOB)


def compare(a: Ints, i: int, b: Ints, j: int, options: Options, heap: Bytes) -> int:
    """Below 0 if the first entry comes first."""
    left, right = a[i], b[j]
    if left == right and options[RULE] == _ORDER:
        left, right = a[i + 1], b[j + 1]
    elif left == right and options[HAS_TEXT]:
        left, right = compare_text(a[i + 2], b[j + 2], heap), 0
    return 0 if left == right else options[SIGN] if left > right else -options[SIGN]


def combine(into: Ints, i: int, other: Ints, j: int, options: Options) -> None:
    if options[RULE] == _SUM:
        into[i + 1] += other[j + 1]
        for slot in range(2, 2 if options[HAS_TEXT] else options[WIDTH]):
            store(into, i + slot, (load(into, i + slot, (0.0,))[0] + load(other, j + slot, (0.0,))[0],))
    elif options[RULE] == _BYTE_MAX:
        larger = 0
        for shift in range(0, 64, 8):
            larger |= max(into[i + 1] & 127 << shift, other[j + 1] & 127 << shift)
        into[i + 1] = larger


def add(table: Ints, at: int, size: int, entries: Ints, j: int, options: Options, heap: Bytes) -> int:
    """Returns the new size. The table needs room for one entry over its cap."""
    width = options[WIDTH]
    for i in range(at, at + size * width * options[DISTINCT], width):
        if not (
            compare_text(table[i + 2], entries[j + 2], heap) if options[HAS_TEXT] else table[i + 2] != entries[j + 2]
        ):
            if compare(entries, j, table, i, options, heap) >= 0:
                return size
            size -= 1
            move(table, i, table, i + width, 8 * (at + size * width - i))
            break
    low, high = 0, size
    while low < high:
        middle = (low + high) >> 1
        order = compare(table, at + middle * width, entries, j, options, heap)
        if order == 0:
            combine(table, at + middle * width, entries, j, options)
            return size
        low, high = (middle + 1, high) if order < 0 else (low, middle)
    move(table, at + (low + 1) * width, table, at + low * width, 8 * (size - low) * width)
    move(table, at + low * width, entries, j, 8 * width)
    if size < options[CAP]:
        return size + 1
    if options[SPILLS]:
        table[at + (size - 1) * width + 1] += table[at + size * width + 1]
    return size


def merge(work: Ints, at: int, a: int, a_size: int, b: int, b_size: int, options: Options, heap: Bytes) -> int:
    """Of the tables at `a` and `b`, into a third place. Returns its size."""
    width, size = options[WIDTH], 0
    a_end, b_end = a + a_size * width, b + b_size * width
    if options[DISTINCT] or 8 * b_size <= a_size:
        move(work, at, work, a, 8 * a_size * width)
        for j in range(b, b_end, width):
            a_size = add(work, at, a_size, work, j, options, heap)
        return a_size
    while a < a_end or b < b_end:
        order = 1 if a == a_end else -1 if b == b_end else compare(work, a, work, b, options, heap)
        first = a if order <= 0 else b
        if size < options[CAP]:
            for slot in range(width):
                work[at + size * width + slot] = work[first + slot]
            size += 1
        elif options[SPILLS]:
            combine(work, at + (size - 1) * width, work, first, options)
        else:
            break
        if order == 0:
            combine(work, at + (size - 1) * width, work, b, options)
        a, b = a + width * (order <= 0), b + width * (order >= 0)
    return size


ADDING = compare_text, compare, combine, add
MERGING = (*ADDING, merge)
