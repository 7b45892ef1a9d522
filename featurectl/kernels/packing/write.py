"""Writes tiles as rows, in the bytes that `spelling.py` describes."""

from functools import cache
from itertools import pairwise

import numpy as np

from featurectl.compiler.slots import BLOB, FLOAT, TILE_START
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import LENGTH_BITS, MAX_BLOB, Bytes, Ints
from featurectl.kernels.jit import Kernel, compile_kernel, move
from featurectl.kernels.packing.described import KIND, NO_TWIN, TWIN, TWIN_EMPTY, USUAL, Packing
from featurectl.kernels.packing.spelling import (
    ALL,
    CHECKSUM_FUNCTIONS,
    CORRECTED_SHIFT,
    COUNT_SIZE_AT,
    COUNTS_AT,
    DENOMINATORS,
    FORMAT,
    FORMAT_AT,
    GIVEN_SHIFT,
    NEWEST_AT,
    NONE,
    SCALE_SHIFT,
    SOME,
    WORD,
    checksum,
)
from featurectl.kernels.packing.words import float_of, inlined, read_word, word_of, write_word
from featurectl.kernels.tiles import Tiles

_MOST_SCALED = 2.0**47
"""With its correction, a scaled float that is smaller than this takes fewer bytes than the float."""
_UNFIT = -1


def write_rows(packing: Packing, tiles: Tiles) -> list[bytes]:
    """Returns the bytes of each row. A row with no tiles and no newest time has none."""
    room = _room_kernel()(*packing, tiles.slots, tiles.first, tiles.count)
    out = np.empty(room, np.uint8)
    values, scaled = np.empty((2, tiles.count.max(initial=0)), np.int64)
    bounds = np.zeros(len(tiles.newest) + 1, np.int64)
    _write_kernel()(
        *packing, tiles.slots, tiles.first, tiles.count, tiles.newest, tiles.heap, values, scaled, out, bounds
    )
    data = out[: bounds[-1]].tobytes()
    return [data[start:stop] for start, stop in pairwise(bounds.tolist())]


@cache
def _room_kernel() -> Kernel:
    def room(widths: Ints, steps: Ints, described: Ints, seed: int, slots: Ints, first: Ints, count: Ints) -> int:
        """Returns the most bytes that the rows can take."""
        rows = count.shape[1]
        total: int = rows * (COUNTS_AT + WORD * len(widths) + WORD)
        line = 0
        for series in range(len(widths)):
            for row in range(rows):
                tiles = count[series, row]
                total += widths[series] * (2 + tiles // 8 + WORD * tiles)
            for slot in range(widths[series]):
                if described[line + slot, KIND] == BLOB:
                    for row in range(rows):
                        for tile in range(count[series, row]):
                            total += slots[first[series, row] + tile * widths[series] + slot] & MAX_BLOB
            line += widths[series]
        return total

    return compile_kernel(room, "int[] int[] int[][] int int[] int[][] int[][]")


@cache
def _write_kernel() -> Kernel:
    def write(
        widths: Ints, steps: Ints, described: Ints, seed: int, slots: Ints, first: Ints, count: Ints, newest: Ints,
        heap: Bytes, values: Ints, scaled: Ints, out: Bytes, bounds: Ints,
    ) -> None:  # fmt: skip
        """Writes the rows end to end in `out`, and where each ends in `bounds`, from its second item on.

        `values` and `scaled` have room for a run. Whole words are written, of which the next overwrites the excess.
        """
        at = 0
        for row in range(len(newest)):
            most_tiles = 0
            for series in range(len(widths)):
                most_tiles = max(most_tiles, count[series, row])
            if most_tiles == 0 and newest[row] == INT_MIN:
                bounds[row + 1] = at
                continue

            start = at
            count_size = _size_for(most_tiles)
            out[start + FORMAT_AT] = FORMAT
            out[start + COUNT_SIZE_AT] = count_size
            write_word(out, start + NEWEST_AT, newest[row])
            at = start + COUNTS_AT
            for series in range(len(widths)):
                write_word(out, at, count[series, row])
                at += count_size

            line = 0
            for series in range(len(widths)):
                width = widths[series]
                tiles = count[series, row]
                for slot in range(width if tiles else 0):
                    header = at
                    given = _choose(slots, first[series, row], tiles, width, slot, described, line, values, out, at + 1)
                    whose = NONE if given == 0 else ALL if given == tiles else SOME
                    out[header] = whose << GIVEN_SHIFT
                    at += 1 + ((tiles + 7) // 8 if whose == SOME else 0)
                    if given == 0:
                        continue
                    kind = described[line + slot, KIND]
                    if kind == BLOB:
                        at = _write_blobs(values, given, heap, out, header, at)
                    else:
                        at = _write_numbers(values, given, kind, newest[row], steps[series], scaled, out, header, at)
                line += width

            write_word(out, at, checksum(out, start, at, seed))
            at += WORD
            bounds[row + 1] = at

    params = "int[] int[] int[][] int int[] int[][] int[][] int[] byte[] int[]! int[]! byte[]! int[]!"
    return compile_kernel(write, params, *CHECKSUM_FUNCTIONS)


@inlined
def _choose(
    slots: Ints, first: int, tiles: int, width: int, slot: int, described: Ints, line: int, values: Ints,
    out: Bytes, at: int,
) -> int:  # fmt: skip
    """Copies a slot's unexpected values to `values`, writes a bit for each tile at `at`, and returns how many."""
    twin = described[line + slot, TWIN]
    twin_empty = described[line + slot, TWIN_EMPTY]
    usual = described[line + slot, USUAL]
    compared = MAX_BLOB if described[line + slot, KIND] == BLOB else -1  # A blob with no length is as good as none.
    given = 0
    for batch in range(0, tiles, 64):
        bits = 0
        place = first + batch * width
        for bit in range(min(64, tiles - batch)):
            value = read_word(slots, place + slot)
            expected = usual
            if twin != NO_TWIN:
                of_twin = read_word(slots, place + twin)
                expected = usual if of_twin == twin_empty else of_twin
            differs = int(value & compared != expected)
            write_word(values, given, value)  # It is overwritten unless it differs, which saves a branch.
            given += differs
            bits |= differs << bit
            place += width
        write_word(out, at + batch // 8, bits)
    return given


@inlined
def _write_blobs(references: Ints, given: int, heap: Bytes, out: Bytes, header: int, at: int) -> int:
    """Writes the lengths and bytes that the references refer to, completes the run's header, and returns its end."""
    longest = 0
    for index in range(given):
        longest = max(longest, references[index] & MAX_BLOB)
    size = _size_for(longest)
    out[header] |= size - 1
    for index in range(given):
        length = references[index] & MAX_BLOB
        write_word(out, at, length)
        move(out, at + size, heap, references[index] >> LENGTH_BITS, length)
        at += size + length
    return at


@inlined
def _write_numbers(
    values: Ints, given: int, kind: int, newest: int, step: int, scaled: Ints, out: Bytes, header: int, at: int
) -> int:
    """Writes the values, scaled if they can be. It completes the run's header, and returns the run's end."""
    scale = 0
    dropped_bits = 0
    if kind == TILE_START and _scale_starts(values, given, newest // step, step, scaled):
        scale = 1
    elif kind == FLOAT:
        for tried in range(1, len(DENOMINATORS)):
            corrections = _scale_floats(values, given, DENOMINATORS[tried], scaled)
            if corrections != _UNFIT:
                scale = tried
                dropped_bits = 0 if corrections else 8
                out[header] |= min(corrections, 1) << CORRECTED_SHIFT
                break

    numbers = scaled if scale else values
    magnitudes = 0
    for index in range(given):
        number = read_word(numbers, index)
        magnitudes |= number ^ (number >> 63)
    size = _size_for(magnitudes >> dropped_bits)
    out[header] |= (size - 1) | scale << SCALE_SHIFT
    for index in range(given):
        write_word(out, at, read_word(numbers, index) >> dropped_bits)
        at += size
    return at


@inlined
def _scale_starts(starts: Ints, given: int, newest_step: int, step: int, scaled: Ints) -> bool:
    """Writes each start's number of steps before the newest. Returns False unless all are at the start of a step."""
    per_step = 1 / step  # A division for each tile would take several times as long.
    remainders = 0
    for index in range(given):
        start = read_word(starts, index)
        number = int(np.rint(start * per_step))
        remainders |= (number * step) ^ start
        write_word(scaled, index, newest_step - number)
    return remainders == 0


@inlined
def _scale_floats(words: Ints, given: int, denominator: float, scaled: Ints) -> int:
    """Writes each float as a numerator and a byte of correction. Returns how many need one, or else `_UNFIT`."""
    corrections = 0
    for index in range(given):
        word = read_word(words, index)
        rounded = np.rint(float_of(word) * denominator)
        if not abs(rounded) < _MOST_SCALED:  # Nor is NaN.
            return _UNFIT
        numerator = int(rounded)
        correction = word - word_of(numerator / denominator)
        if not -128 <= correction < 128:
            return _UNFIT
        write_word(scaled, index, (numerator << 8) + correction)
        corrections += correction != 0
    return corrections


@inlined
def _size_for(magnitude: int) -> int:
    """Returns the bytes that a signed number needs if it is from `-magnitude - 1` to `magnitude`."""
    size = 1
    for bits in range(7, 63, 8):
        size += magnitude >> bits != 0
    return size
