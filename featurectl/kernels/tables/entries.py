"""Lifts events to a table's entries. `Functions.java` makes the same ranks and hashes."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.aggregates.contract import Table
from featurectl.compiler.plan import Expr
from featurectl.compiler.types import INT_MAX, INT_MIN, STRING
from featurectl.kernels.columns import LENGTH_BITS, MAX_BLOB, NO_HEAP, Bytes, Ints, matrix_of, raw_values, to_slots
from featurectl.kernels.events import Bucket, marked
from featurectl.kernels.jit import Kernel, compile_kernel

_FNV_BASIS = 0xCBF2_9CE4_8422_2325 - 2**64


class Entries(NamedTuple):
    """One for each event, of which those whose mark is SKIP do not count."""

    slots: Ints
    marks: Bytes
    options: Ints
    heap: Bytes


def entries_of(
    bucket: Bucket, table: Table, argument: Expr | None, where: Expr | None, first_order: int | None = None
) -> Entries:
    """Events with one time are ordered by a number, which counts up from `first_order`."""
    assert argument
    array, marks = marked(bucket, table, argument, where)
    slots, heap = np.empty((len(marks), table.width), np.int64), NO_HEAP
    if argument.type.size:
        ranks = bucket.times
        with np.errstate(invalid="ignore"):  # Whatever stands under a null.
            held = matrix_of(array).astype(np.float64).view(np.int64)
    elif argument.type == STRING:
        if table.holds and (pc.max(pc.binary_length(array)).as_py() or 0) > table.characters:
            array = pc.utf8_slice_codeunits(array, 0, table.characters)
        (held, heap), ranks = to_slots(array, STRING), np.empty(len(marks), np.int64)
        _text_reader()(held, heap, table.hashes, ranks)
    else:
        held = ranks = _ranks(array)
    if table.holds:
        slots[:, 2:] = held.reshape(len(marks), table.width - 2)
    # Below every place in the log's topic, because these may be a Flink job's seeds.
    first_order = -len(marks) if first_order is None else first_order
    _lifter(table.lift)(_mixed(ranks) if table.hashes else ranks, bucket.times, first_order, table.cap, slots)
    return Entries(slots.reshape(-1), marks, np.array(table.options), heap)


def hashes_of(columns: Sequence[pa.Array]) -> Ints:
    """One for each row, the same in every process. No value may be null."""
    hashes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if column.type == pa.string():
            _text_reader()(*to_slots(column, STRING), True, ranks := np.empty_like(hashes))
        else:
            ranks = _ranks(column)
        hashes = _mixed(hashes ^ ranks)
    return hashes


def _ranks(array: pa.Array) -> Ints:
    slots = raw_values(array.cast(pa.int64()) if array.type == pa.bool_() else array, np.int64)
    return np.where(slots < 0, -(slots & INT_MAX), slots) if array.type == pa.float64() else slots


def float_bits(ranks: Ints) -> Ints:
    """The reverse, for floats."""
    return np.where(ranks < 0, -ranks | INT_MIN, ranks)


def _mixed(values: Ints) -> Ints:
    """SplitMix64's output function, which maps no two ints to one."""
    mixed = values.view(np.uint64) + 0x9E37_79B9_7F4A_7C15
    mixed = (mixed ^ mixed >> 30) * 0xBF58_476D_1CE4_E5B9
    mixed = (mixed ^ mixed >> 27) * 0x94D0_49BB_1331_11EB
    return (mixed ^ mixed >> 31).view(np.int64)


@cache
def _text_reader() -> Kernel:
    def read_texts(references: Ints, heap: Bytes, hashes: bool, out: Ints) -> None:
        for row in range(len(out)):
            start, length = references[row] >> LENGTH_BITS, references[row] & MAX_BLOB
            if hashes:  # FNV-1a
                value = _FNV_BASIS
                for at in range(start, start + length):
                    value = (value ^ heap[at]) * 0x100_0000_01B3
            else:
                value = INT_MIN
                for index in range(min(8, length)):
                    value ^= np.int64(heap[start + index]) << 56 - 8 * index  # type: ignore[assignment]
            out[row] = value

    return compile_kernel(read_texts, "int[] byte[] bool int[]!")


@cache
def _lifter(lift: Kernel) -> Kernel:
    def lift_all(values: Ints, times: Ints, first_order: int, cap: int, out: Ints) -> None:
        for event in range(len(out)):
            out[event, 0], weight = lift(values[event], times[event], first_order + event, cap)
            if out.shape[1] > 1:
                out[event, 1] = weight

    return compile_kernel(lift_all, "int[] int[] int int int[][]!", lift)
