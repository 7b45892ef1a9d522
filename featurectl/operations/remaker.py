"""Makes stale rows again from the log, to be written in place."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import View
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.reader import Range, SourceReader
from featurectl.offline.stale import Patch, Stale
from featurectl.offline.tiles import tiles_of
from featurectl.online.coverage import Coverage
from featurectl.online.keys import combine, key_values, row_keys
from featurectl.online.rows import RowFormat, newest_of
from featurectl.online.stores.base import NEVER
from featurectl.operations.row_packer import RowPacker
from featurectl.platform.telemetry.repairs import note_repair

_ROWS_PER_BATCH = 10_000


class Batch(NamedTuple):
    """Some keys in the store, and their rows. An empty row is that of an entity with no events."""

    keys: Sequence[bytes]
    rows: Sequence[bytes]


class Remaker:
    """Makes rows of one generation again."""

    def __init__(self, duck: Duck, log: SourceReader, view: View, coverage: Coverage) -> None:
        self._duck = duck
        self._log = log
        self._view = view
        self._coverage = coverage
        self._format = RowFormat(view.name, layout_of(view))

    def rows(self, stale: Stale) -> Iterator[Batch]:
        """Yields those entities' rows as a new build would have them, some at a time."""
        if stale.patched:
            yield from self._patched(stale.patched)
        if stale.remade:
            yield from self._made_from(*stale.remade)

    def _patched(self, patch: Patch) -> Iterator[Batch]:
        """Merges new tiles into the stored rows. A row that is unfit for that is made whole instead."""
        unfit: set[bytes] = set()
        for keys, incoming in self._made_from(patch.entities.keys, patch.within):
            stored, lacking = self._coverage.read([], keys)
            is_fit = ~self._format.damaged(stored)
            note_repair(self._view.name, "damaged", len(keys) - int(is_fit.sum()))
            if patch.dropped:  # Each of these entities still has events, though perhaps none in the span.
                is_fit &= np.fromiter(map(bool, stored), np.bool_, len(stored))
            if not is_fit.all():
                stored = [row if fits else b"" for row, fits in zip(stored, is_fit, strict=True)]
            merged = self._format.merge(stored, incoming, times.now(), patch.dropped)

            # A row that has expired or been evicted may have had tiles that count beside the new ones.
            for place in np.flatnonzero(is_fit & (np.array(lacking) != NEVER)):
                [newest] = newest_of([merged[place]])
                is_fit[place] = lacking[place] < self._coverage.first_needed(int(newest))
            unfit.update(compress(keys, ~is_fit))
            yield Batch(list(compress(keys, is_fit)), list(compress(merged, is_fit)))

        if unfit:
            is_unfit = [key in unfit for key in self._stored_keys(patch.entities.keys)]
            yield from self._made_from([key.filter(is_unfit) for key in patch.entities.keys], patch.entities.within)

    def _made_from(self, keys: Sequence[pa.Array], within: Range) -> Iterator[Batch]:
        """Yields a row for each entity, made from these of its events."""
        packer = RowPacker(self._view, self._coverage)
        made: list[bytes] = []
        for tiles in tiles_of(self._duck, self._log, self._view, keys, within, times.now()):
            packed = packer.pack(tiles)
            made += packed.keys
            yield from _batches(packed.keys, packed.values)
        if len(made) < len(keys[0]):
            eventless = list(set(self._stored_keys(keys)).difference(made))
            yield from _batches(eventless, [b""] * len(eventless))

    def _stored_keys(self, keys: Sequence[pa.Array]) -> list[bytes]:
        return row_keys(self._coverage.prefix, combine(list(map(key_values, keys))))


def _batches(keys: Sequence[bytes], rows: Sequence[bytes]) -> Iterator[Batch]:
    for start in range(0, len(keys), _ROWS_PER_BATCH):
        yield Batch(keys[start : start + _ROWS_PER_BATCH], rows[start : start + _ROWS_PER_BATCH])
