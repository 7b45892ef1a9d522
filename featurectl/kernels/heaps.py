"""Copies out the bytes that slots refer to. It is apart from `columns.py`, which a client loads without Numba."""

from functools import cache

import numpy as np

from featurectl.kernels.columns import LENGTH_BITS, MAX_BLOB, Bytes, Ints
from featurectl.kernels.jit import Kernel, compile_kernel, move


def referred(references: Ints, heap: Bytes) -> Bytes:
    """The bytes of each, end to end. Arrow can flatten views too, but takes a microsecond for each."""
    starts, lengths = references >> LENGTH_BITS, references & MAX_BLOB
    if len(references) and (starts.min() < 0 or (starts + lengths).max() > len(heap)):
        raise ValueError("a reference reaches outside its heap")
    out = np.empty(lengths.sum(), np.uint8)
    copier()(starts, lengths, heap, out)
    return out


@cache
def copier() -> Kernel:
    def copy_all(starts: Ints, lengths: Ints, heap: Bytes, out: Bytes) -> None:
        used = 0
        for index in range(len(starts)):
            move(out, used, heap, starts[index], lengths[index])
            used += lengths[index]

    return compile_kernel(copy_all, "int[] int[] byte[] byte[]!")
