"""Reads features from a replica's rows: from their finished values where those hold, and otherwise from their tiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler.layout import counters, layout_of
from featurectl.compiler.plan import Feature, View
from featurectl.compiler.types import BOOL
from featurectl.kernels.columns import Bools, Ints, arrow_type, bitmap, from_slots, known_in, to_slots
from featurectl.kernels.finished import drifts
from featurectl.kernels.fold import TileReader
from featurectl.kernels.tiles import Tiles
from featurectl.online.replica.key_index import Objects
from featurectl.online.rows import RowFormat, damaged


class Picked(NamedTuple):
    """Some rows of a replica as they were at one moment, with all that one `FeatureReader` needs of them."""

    time: int
    """The time that the features are wanted for."""
    newest: Ints
    """The time of each row's newest event."""
    slots: Ints
    """The finished values, with a line for each of the reader's `columns`."""
    known: Bools
    """Which of those values are not null."""
    outdated: Ints
    """The places of the rows whose finished values do not hold at that time."""
    packed: Objects
    """The bytes of every row if the reader needs tiles, and otherwise only of the outdated rows."""
    has_damage: bool
    """Whether any of the rows is damaged, so that they cannot be read."""


def column_names(view: View) -> list[str]:
    """Returns the features that have columns of finished values, in their order. The event counters are among them."""
    return sorted(feature.name for feature in view.features + counters(view) if _has_column(feature))


def _has_column(feature: Feature) -> bool:
    return not (feature.type.is_blob or feature.type.item or drifts(feature))


class FeatureReader:
    """Reads some of a view's features from any replica's table of that version of the view."""

    def __init__(self, view: View, names: Sequence[str]) -> None:
        with_counters = replace(view, features=view.features + counters(view))
        layout = layout_of(with_counters)
        features = [with_counters.feature(name) for name in dict.fromkeys(names)]
        self._view_name = view.name
        self.format = RowFormat(view.name, layout)

        self._with_column = [feature for feature in features if _has_column(feature)]
        self._column_reader = TileReader(layout, self._with_column)
        all_columns = column_names(view)
        self.columns = np.array([all_columns.index(feature.name) for feature in self._with_column], np.int64)
        """The places of the columns that it reads, among the table's."""

        without_column = [feature for feature in features if not _has_column(feature)]
        self._tile_features = [feature.name for feature in without_column]
        self._tile_reader = TileReader(layout, without_column)
        self.needs_tiles = bool(without_column)

        # All of the slots are wrapped once for each Arrow type, and each feature is a slice of that. Bools need bits.
        types = [None if feature.type == BOOL else arrow_type(feature.type) for feature in self._with_column]
        self._types = list({type_ for type_ in types if type_ is not None})
        self._type_places = [None if type_ is None else self._types.index(type_) for type_ in types]

    def finish(self, tiles: Tiles, time: int) -> tuple[Ints, Bools]:
        """Returns the rows' finished values at that time, and which are not null, with a line for each of `columns`."""
        shape = (len(self._with_column), len(tiles.newest))
        slots = np.empty(shape, np.int64)
        known = np.empty(shape, np.bool_)
        for line, array in enumerate(self._fold(self._column_reader, tiles, time)):
            slots[line], _ = to_slots(array, self._with_column[line].type)
            known[line] = known_in(array)
        return slots, known

    def read(self, picked: Picked) -> dict[str, pa.Array]:
        """Returns each feature's values for the picked rows, by name. It overwrites the outdated values in `picked`."""
        time, newest, slots, known, outdated, packed, _ = picked
        arrays: dict[str, pa.Array] = {}
        if self.needs_tiles or len(outdated):
            tiles = self.format.unpack(packed.tolist())
            arrays.update(zip(self._tile_features, self._fold(self._tile_reader, tiles, time), strict=True))
            if len(outdated):
                if self.needs_tiles:
                    tiles = _only_rows(tiles, outdated)
                slots[:, outdated], known[:, outdated] = self.finish(tiles, time)

        size = len(newest)
        buffers = [bitmap(known.reshape(-1)), pa.py_buffer(slots.reshape(-1))]
        wrapped = [pa.Array.from_buffers(type_, slots.size, buffers) for type_ in self._types]
        for line, (feature, type_place) in enumerate(zip(self._with_column, self._type_places, strict=True)):
            if type_place is None:
                arrays[feature.name] = from_slots(slots[line], known[line], BOOL)
            else:
                arrays[feature.name] = wrapped[type_place].slice(line * size, size)
        return arrays

    def _fold(self, reader: TileReader, tiles: Tiles, time: int) -> list[pa.Array]:
        try:
            return reader.read(tiles, np.arange(len(tiles.newest)), time)
        except ValueError:  # A string that is not UTF-8, or a vector of the wrong size.
            raise damaged(self._view_name) from None


def _only_rows(tiles: Tiles, rows: Ints) -> Tiles:
    return replace(tiles, first=tiles.first.take(rows, 1), count=tiles.count.take(rows, 1), newest=tiles.newest[rows])
