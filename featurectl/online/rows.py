"""The row format, and the one rule for merging rows.

A row is little-endian 64-bit slots: the format, the time of its newest event, each series' number of tiles, the
tiles of each series, oldest first, and then the bytes of any strings and vectors, padded to a whole slot.
A reference to such bytes counts from the start of the row.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from featurectl.compiler.layout import FORMAT_SLOT, NEWEST_SLOT, ROW_HEADER, SLOT_BYTES, START, Layout
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import LENGTH_BITS, MAX_BLOB, Bools, Bytes, Ints
from featurectl.kernels.jit import Kernel, compile_kernel
from featurectl.kernels.tiles import Tiles, oldest_live
from featurectl.online.keys import Key
from featurectl.platform.errors import StoreError

FORMAT = 1


class DamagedRowError(StoreError):
    """A row cannot be read. Only those who ask for that row need fail."""

    def __init__(self, message: str, hint: str = "", view: str = "", keys: Sequence[Key] = ()) -> None:
        super().__init__(message, hint)
        self.view = view
        self.keys = list(keys)
        """The entities whose rows are to be made again, as `keys.combine` spells them. A lookup always names them."""


def damaged(view: str, keys: Sequence[Key] = ()) -> DamagedRowError:
    """Returns the error for these entities' rows of a view, which cannot be read."""
    return DamagedRowError(
        f"a row of view `{view}` in the online store is damaged, or in a newer format",
        "run `featurectl materialize` to write it again from the log",
        view,
        keys,
    )


def newest_of(rows: Sequence[bytes]) -> Ints:
    """Returns the time of the newest event of each row. None of them may be empty."""
    start = NEWEST_SLOT * SLOT_BYTES
    return np.frombuffer(b"".join([row[start : start + SLOT_BYTES] for row in rows]), np.int64)


class RowFormat:
    """Packs, unpacks and merges the rows of one view. An empty string of bytes is a row with no events."""

    def __init__(self, view: str, layout: Layout) -> None:
        self._view = view
        self._widths = np.array([series.width for series in layout.series])
        """The number of slots in a tile of each series."""
        windows = [series.window for series in layout.series]
        self._windows = np.array([[window.length, window.step] if window else [0, 0] for window in windows])
        """The length and the step of each series' window, or zeros if it has none."""
        blobs = []
        for index, series in enumerate(layout.series):
            blobs += [[index, part.blob_slot] for part in series.parts if part.blob_slot]
        self._blobs = np.array(blobs, np.int64).reshape(-1, 2)
        """The series, and the slot within its tiles, of each reference to bytes."""
        self._locate = _locator()

    def pack(self, tiles: Tiles) -> list[bytes]:
        """Returns the bytes of each row."""
        sizes = ROW_HEADER + len(self._widths) + self._widths @ tiles.count
        if len(self._blobs):
            _blob_sizer()(tiles.slots, tiles.first, tiles.count, self._widths, self._blobs, sizes)
        bounds = np.concatenate(([0], np.cumsum(sizes)))
        out = np.zeros(bounds[-1], np.int64)
        _packer()(
            tiles.slots, tiles.first, tiles.count, tiles.newest, tiles.heap, self._widths, self._blobs,
            bounds, out, out.view(np.uint8),
        )  # fmt: skip
        data = out.view(np.uint8).data
        return [data[start:stop].tobytes() for start, stop in pairwise((bounds * SLOT_BYTES).tolist())]

    def unpack(self, rows: Sequence[bytes]) -> Tiles:
        """Returns the rows' tiles, or raises DamagedRowError.

        It checks every count and reference, so that no kernel can be led out of bounds by a damaged row.
        """
        data = bytearray().join(rows)
        slots = np.frombuffer(data, np.int64, len(data) // SLOT_BYTES)
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        shape = (len(self._widths), len(rows))
        first = np.empty(shape, np.int64)
        count = np.empty(shape, np.int64)
        newest = np.empty(len(rows), np.int64)
        if not self._locate(slots, sizes, self._widths, self._blobs, first, count, newest):
            raise damaged(self._view)
        return Tiles(slots, first, count, newest, slots.view(np.uint8))

    def damaged(self, rows: Sequence[bytes]) -> Bools:
        """Returns, for each row, whether `unpack` would refuse it."""
        found = np.zeros(len(rows), np.bool_)
        for index, row in enumerate(rows):
            try:
                self.unpack([row])
            except DamagedRowError:
                found[index] = True
        return found

    def merge(
        self, stored: Sequence[bytes], incoming: Sequence[bytes], clock: int, stale: tuple[int, int] | None = None
    ) -> list[bytes]:
        """Returns each stored row merged with its incoming one, less the tiles that have left every window.

        For each tile, the copy with the higher revision wins. So order and repeats make no difference.
        `stale` is `(since, until)`: stored tiles that start at or after the first and before the second are dropped,
        whatever their revision. A series with no window has one tile for all time, which any such span makes stale.
        """
        since, until = stale or (0, 0)
        both = self.unpack([*stored, *incoming])
        size = len(stored)
        first, count = np.empty((2, len(self._widths), size), np.int64)
        newest = np.maximum(both.newest[:size], both.newest[size:])
        merged = Tiles(np.empty_like(both.slots), first, count, newest, both.heap)
        _merger()(
            both.slots, both.first, both.count, newest, self._widths, self._windows, clock, since, until,
            merged.slots, first, count,
        )  # fmt: skip
        return self.pack(merged)


@cache
def _blob_sizer() -> Kernel:
    def add_blob_sizes(slots: Ints, first: Ints, count: Ints, widths: Ints, blobs: Ints, sizes: Ints) -> None:
        """Adds to each row's size the slots that its strings and vectors fill."""
        for row in range(len(sizes)):
            length = 0
            for blob in range(len(blobs)):
                series = blobs[blob, 0]
                for tile in range(count[series, row]):
                    length += slots[first[series, row] + tile * widths[series] + blobs[blob, 1]] & MAX_BLOB
            sizes[row] += (length + SLOT_BYTES - 1) // SLOT_BYTES

    return compile_kernel(add_blob_sizes, "int[] int[][] int[][] int[] int[][] int[]!")


@cache
def _packer() -> Kernel:
    def pack(
        slots: Ints, first: Ints, count: Ints, newest: Ints, heap: Bytes, widths: Ints, blobs: Ints,
        bounds: Ints, out: Ints, out_bytes: Bytes,
    ) -> None:  # fmt: skip
        """Writes each row to `out` from its bound on. `out_bytes` is the same memory."""
        for row in range(len(newest)):
            base = bounds[row]
            out[base + FORMAT_SLOT] = FORMAT
            out[base + NEWEST_SLOT] = newest[row]
            at = base + ROW_HEADER + len(widths)
            tail = at  # It becomes the place, in bytes, of the next string or vector.
            for series in range(len(widths)):
                out[base + ROW_HEADER + series] = count[series, row]
                tail += count[series, row] * widths[series]
            tail *= SLOT_BYTES
            for series in range(len(widths)):
                size = count[series, row] * widths[series]
                source = slots[first[series, row] :]
                target = out[at:]
                for slot in range(size):
                    target[slot] = source[slot]
                for blob in range(len(blobs)):
                    if blobs[blob, 0] == series:
                        for slot in range(at + blobs[blob, 1], at + size, widths[series]):
                            start = out[slot] >> LENGTH_BITS
                            length = out[slot] & MAX_BLOB
                            for byte in range(length):
                                out_bytes[tail + byte] = heap[start + byte]
                            out[slot] = (tail - base * SLOT_BYTES) << LENGTH_BITS | length
                            tail += length
                at += size

    return compile_kernel(pack, "int[] int[][] int[][] int[] byte[] int[] int[][] int[] int[]! byte[]!")


@cache
def _locator() -> Kernel:
    def locate(slots: Ints, sizes: Ints, widths: Ints, blobs: Ints, first: Ints, count: Ints, newest: Ints) -> bool:
        """Fills `first`, `count` and `newest` from rows that lie end to end. Returns False if one is damaged.

        It also makes each reference count from the start of `slots`.
        """
        end = 0
        for row in range(len(sizes)):
            base = end
            size = sizes[row]
            end = base + size // SLOT_BYTES
            at = base + ROW_HEADER + len(widths)
            if size and (size % SLOT_BYTES or at > end or slots[base + FORMAT_SLOT] != FORMAT):
                return False
            newest[row] = slots[base + NEWEST_SLOT] if size else INT_MIN
            for series in range(len(widths)):
                tiles = slots[base + ROW_HEADER + series] if size else 0
                if tiles < 0 or tiles > size or (size and at + tiles * widths[series] > end):
                    return False
                first[series, row] = at
                count[series, row] = tiles
                at += tiles * widths[series]
            used = at * SLOT_BYTES
            for blob in range(len(blobs)):
                series = blobs[blob, 0]
                for tile in range(count[series, row]):
                    slot = first[series, row] + tile * widths[series] + blobs[blob, 1]
                    start = slots[slot] >> LENGTH_BITS
                    length = slots[slot] & MAX_BLOB
                    if start < 0 or start + length > size:
                        return False
                    slots[slot] += (base * SLOT_BYTES) << LENGTH_BITS
                    used += length
            if size and (used + SLOT_BYTES - 1) // SLOT_BYTES != end:
                return False
        return True

    return compile_kernel(locate, "int[]! int[] int[] int[][] int[][]! int[][]! int[]!")


@cache
def _merger() -> Kernel:
    def merge(
        slots: Ints, first: Ints, count: Ints, newest: Ints, widths: Ints, windows: Ints, clock: int,
        stale_since: int, stale_until: int, out: Ints, out_first: Ints, out_count: Ints,
    ) -> None:  # fmt: skip
        """Merges each row of the first half with its fellow in the second. `old` and `new` walk over their tiles."""
        rows = len(newest)
        at = 0
        for row in range(rows):
            for series in range(len(widths)):
                width = widths[series]
                oldest = oldest_live(newest[row], clock, windows[series, 0], windows[series, 1])
                old = first[series, row]
                old_end = old + count[series, row] * width
                new = first[series, rows + row]
                new_end = new + count[series, rows + row] * width
                out_first[series, row] = at
                is_all_stale = windows[series, 1] == 0 and stale_since < stale_until
                while old < old_end or new < new_end:
                    if old < old_end and (is_all_stale or stale_since <= slots[old + START] < stale_until):
                        old += width
                        continue
                    if new == new_end or (old < old_end and slots[old + START] < slots[new + START]):
                        winner = old
                        old += width
                    elif old == old_end or slots[new + START] < slots[old + START]:
                        winner = new
                        new += width
                    else:
                        winner = new if slots[new + width - 1] > slots[old + width - 1] else old
                        old += width
                        new += width
                    if slots[winner + START] >= oldest:
                        for slot in range(width):
                            out[at + slot] = slots[winner + slot]
                        at += width
                out_count[series, row] = (at - out_first[series, row]) // width

    params = "int[] int[][] int[][] int[] int[] int[][] int int int int[]! int[][]! int[][]!"
    return compile_kernel(merge, params, oldest_live)
