"""Says where each feature of a view lives in its tiles.

A row has a `Series` of tiles for each step that the view's windows use. A tile is a fixed number of 64-bit slots: a
header, a `Part` for each state, and its revision. Features that need the same state share a part. A row is stored in
far fewer bytes than its slots have, as `kernels/packing/` describes.
"""

import json
from dataclasses import dataclass
from functools import cached_property

from featurectl.compiler.aggregates import form_of
from featurectl.compiler.aggregates.contract import State, Table
from featurectl.compiler.plan import Expr, Feature, View, Window, canonical
from featurectl.compiler.slots import INTEGER, NUMBER_OF_EVENTS, TILE_START, Slot, slots_of, with_twins
from featurectl.compiler.times import EARLIEST, HOUR, MAX_AHEAD, format_duration
from featurectl.compiler.types import INT, INT_MAX

# Every tile opens with two slots: the time at which it starts, and its number of events.
START = 0
EVENTS = 1
TILE_HEADER = 2
SLOT_BYTES = 8
# Beside its tiles, a stored row has a header and a checksum, and each series' number of tiles.
_ROW_BYTES = 18
_SERIES_BYTES = 2


@dataclass(frozen=True)
class Part:
    """One state within a tile, starting at slot `offset`."""

    state: State | Table
    argument: Expr | None
    where: Expr | None
    offset: int

    @property
    def identity(self) -> str:
        """A text that is the same for parts that hold the same state. Parts are laid out in its order."""
        return json.dumps([self.state.identity, canonical(self.argument), canonical(self.where)])

    @property
    def blob_slot(self) -> int | None:
        """The slot of the tile that refers to this part's bytes in the heap, or None if it has none."""
        if isinstance(self.state, Table):
            return self.offset
        if self.state.value_slot is None or self.argument is None or not self.argument.type.is_blob:
            return None
        return self.offset + self.state.value_slot

    def table_bytes(self, events: int) -> int:
        """Returns the size of its table, if it has one, in a tile with that many events that all differ.

        Strings come on top.
        """
        if not isinstance(self.state, Table):
            return 0
        return SLOT_BYTES * (1 + min(events, self.state.cap) * self.state.width)


@dataclass(frozen=True)
class Series:
    """The tiles of one step. `window` is the longest that reads them; without one, a single tile holds all history."""

    window: Window | None
    width: int
    """The number of slots in a tile."""
    parts: tuple[Part, ...]
    offsets: dict[str, int]
    """The first slot of each feature's state."""

    @property
    def revision_slot(self) -> int:
        """The slot that has the tile's revision, which is its last. Of two copies of a tile, the higher wins."""
        return self.width - 1

    @property
    def most_tiles(self) -> int:
        """How many of the tiles a window can cover."""
        return self.window.steps + 1 if self.window else 1

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """What is expected of each slot of a tile. The revision is expected to be the number of events."""
        start = Slot(TILE_START if self.window else INTEGER)
        states = [slot for part in self.parts for slot in slots_of(part.state, part.argument, part.where)]
        return with_twins([start, NUMBER_OF_EVENTS, *states, NUMBER_OF_EVENTS])

    def tile_bytes(self, events: int) -> int:
        """Returns the memory that a tile with that many events takes while it is unpacked."""
        return self.width * SLOT_BYTES + sum(part.table_bytes(events) for part in self.parts)

    def stored_bytes(self, events: int, part: Part | None = None) -> int:
        """Returns the most that a tile with that many events, or one part of it, adds to a stored row.

        Strings, and the vector of `first` or `last`, come on top.
        """
        if part:
            slots = self.slots[part.offset : part.offset + len(part.state.empty)]
            return sum(slot.stored_bytes(events) for slot in slots) + part.table_bytes(events)
        own = self.slots[START].stored_bytes(events) if self.window else 0
        own += 2 * NUMBER_OF_EVENTS.stored_bytes(events)
        own += (self.width + 7) // 8  # Each slot may need a bit, to say whether it is as expected.
        return own + sum(self.stored_bytes(events, part) for part in self.parts)


@dataclass(frozen=True)
class Layout:
    """The series of a view's rows, in the order of their steps."""

    series: tuple[Series, ...]

    @cached_property
    def expiry(self) -> int | None:
        """How long after its last write a row can still matter, or None if it holds all history."""
        windows = [series.window for series in self.series if series.window]
        if len(windows) < len(self.series):
            return None
        return max(window.length + window.step for window in windows) + MAX_AHEAD + HOUR

    def first_counted(self, at: int) -> int:
        """Returns the time of the earliest event that a lookup at `at` may count."""
        return min(series.window.start(at) if series.window else EARLIEST for series in self.series)

    def row_bytes(self, full: bool, events: int = INT_MAX) -> int:
        """Returns a stored row's most bytes, with that many events a tile and one tile a series, or all if `full`."""
        total = _ROW_BYTES
        for series in self.series:
            tiles = series.most_tiles if full else 1
            total += _SERIES_BYTES + series.width + tiles * series.stored_bytes(events)
        return total


def layout_of(view: View) -> Layout:
    """Returns a view's layout. It depends only on what `view.version` hashes, so rows outlive edits that keep that."""
    by_step: dict[int, list[Feature]] = {}
    for feature in view.features:
        by_step.setdefault(tile_step(feature), []).append(feature)
    return Layout(tuple(_series(step, by_step[step]) for step in sorted(by_step)))


def tile_step(feature: Feature) -> int:
    """Returns the length of a feature's tiles, or 0 if a single tile serves it."""
    if feature.window and form_of(feature).state.time_slot is None:
        return feature.window.step
    return 0


def counters(view: View) -> tuple[Feature, ...]:
    """Returns, for each series, a feature that counts the events in its window. They take no room in a tile."""
    features = []
    for series in layout_of(view).series:
        name = f"__{format_duration(series.window.step)}" if series.window else "__all"
        features.append(Feature(name, INT, "count", None, None, series.window, view.inclusive))
    return tuple(features)


def _series(step: int, features: list[Feature]) -> Series:
    parts: dict[str, Part] = {}
    offsets = {}
    width = TILE_HEADER
    for feature in sorted(features, key=_identity):
        if feature.aggregate == "count" and feature.argument is None and feature.where is None:
            offsets[feature.name] = EVENTS
            continue
        identity = _identity(feature)
        if identity not in parts:
            state = form_of(feature).state
            parts[identity] = Part(state, feature.argument, feature.where, width)
            width += len(state.empty)
        offsets[feature.name] = parts[identity].offset
    window = None
    if step:
        window = Window(max(feature.window.length for feature in features if feature.window), step)
    return Series(window, width + 1, tuple(parts.values()), offsets)


def _identity(feature: Feature) -> str:
    return Part(form_of(feature).state, feature.argument, feature.where, 0).identity
