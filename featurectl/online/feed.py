"""Merges a stream of tiles into one generation's rows.

How far each partition of the stream has got is kept in the online store, and changes in the same step as the rows.
So a store that comes back from a crash without its last writes also says where to resume. All of an entity's tiles
are in one partition, which makes that record a lock on its rows too.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import View
from featurectl.kernels.tiles import Tiles
from featurectl.online import changes
from featurectl.online.generations import Generations, fields_of, parse_roster, record
from featurectl.online.keys import Key, row_keys
from featurectl.online.rows import RowFormat
from featurectl.online.store import Writes


@dataclass(frozen=True)
class Progress:
    offset: int = 0
    written_at: int | None = None
    cursor: str = field(default="", compare=False)
    """Of this partition's lane in the change feed."""


class Feed:
    def __init__(self, generations: Generations, view: View, generation: str) -> None:
        layout = layout_of(view)
        self._generations, self._generation = generations, generation
        self._format, self._expiry = RowFormat(view.name, layout), layout.expiry

    def warm(self) -> None:
        """Compiles the kernels now, instead of holding up the first tile."""
        self._format.merge([b""], [b""], 0)

    def progress(self, partitions: Iterable[int]) -> dict[int, Progress] | None:
        """None if the generation has been retired, or the store has lost it."""
        return self._read(list(partitions), [])[0]

    def merge(self, keys: Sequence[Key], tiles: Tiles, start: Mapping[int, int], end: Mapping[int, int]) -> bool:
        """Takes each partition from offset `start` to `end`. Changes nothing, and is False, if one is elsewhere."""
        prefix = self._generations.row_prefix(self._generation)
        stored_keys = row_keys(prefix, keys)
        progress, guards, rows = self._read(list(end), stored_keys)
        if progress is None or any(progress[partition].offset != start[partition] for partition in end):
            return False
        clock, lane = times.now(), min(end)
        merged = Writes(stored_keys, self._format.merge(rows, self._format.pack(tiles), clock), self._expiry)
        cursors = {partition: made.cursor for partition, made in progress.items()}
        if not cursors[lane] and not self._open_lane(lane):
            return False
        lane_key = self._generations.progress_key(self._generation, lane)
        cursors[lane], entry = changes.next_entry(lane_key, cursors[lane], prefix, stored_keys)
        moved = Writes(list(guards)[1:], [record(asdict(Progress(end[p], clock, cursors[p]))) for p in end])
        return self._generations.store.swap(guards, [merged, entry, moved])

    def _open_lane(self, lane: int) -> bool:
        """Tells replicas of it, before its first entry. False if the generation has been retired."""
        store, keys = (
            self._generations.store,
            [self._generations.roster_key, self._generations.lanes_key(self._generation)],
        )
        while parse_roster((found := store.rewound(keys))[0]).get(self._generation):
            lanes = record({"lanes": sorted({lane, *fields_of(found[1]).get("lanes", ())})})
            if store.swap(dict(zip(keys, found, strict=True)), [Writes(keys[1:], [lanes])]):
                return True
        return False

    def _read(
        self, partitions: list[int], rows: list[bytes]
    ) -> tuple[dict[int, Progress] | None, dict[bytes, bytes], list[bytes]]:
        generations = self._generations
        keys = [generations.roster_key, *(generations.progress_key(self._generation, p) for p in partitions)]
        values = generations.store.read_rewound(keys, rows)
        progress = {p: Progress(**fields_of(value)) for p, value in zip(partitions, values[1:], strict=False)}
        enrolled = parse_roster(values[0]).get(self._generation)
        return progress if enrolled else None, dict(zip(keys, values, strict=False)), values[len(keys) :]
