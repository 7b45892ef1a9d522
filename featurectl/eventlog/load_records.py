"""The stored record of a log's loads.

Iceberg writes all of a table's properties again with every commit, so the records are in files of their own, which one
property names. Each such *segment* is a JSON list that never changes, and of two records with one id the later counts.
A new segment takes in those before it that are no longer than itself. So n loads are in about log n segments, and a
commit that is no load writes none.

A log of format 1 has a property for each file instead. Those are read as records, and go with the first segment.
"""

import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from typing import NamedTuple

from cachetools import LRUCache, cached
from pydantic import TypeAdapter, ValidationError

from featurectl.compiler import times
from featurectl.platform.errors import StoreError
from featurectl.platform.storage import Storage

SEGMENTS = "featurectl.loads"
"""The property that names the segments, oldest first."""
_OLD_FILE = "featurectl.file."
_UNNAMED = "(name not recorded)"


@dataclass(frozen=True)
class LoadedFile:
    """One file of a load. Its events have positions in `start <= position < stop`, and times from oldest to newest."""

    name: str
    digests: tuple[str, ...]
    """What the log knows it by: first its own digest, and then those for the flags that it was read with."""
    start: int
    stop: int
    oldest: int = times.EARLIEST
    newest: int = times.LATEST
    is_released: bool = False
    """Whether a correction has removed events that it gave, so that it no longer counts as ingested."""


class Repeat(NamedTuple):
    """So many rows of a load were dropped as duplicates of the events of the loads with ids from first to last."""

    first: int
    last: int
    rows: int


@dataclass(frozen=True)
class LoadRecord:
    """One load, whose events are those with `start <= position < stop`."""

    id: int
    files: tuple[LoadedFile, ...]
    start: int
    stop: int
    time: int | None = None
    events: int | None = None
    """How many events it added. Format 1 recorded neither this nor the `time`."""
    snapshot_at: int | None = None
    replaces: tuple[int, int] | None = None
    """The span of time whose earlier events it removed."""
    replaced: int = 0
    """How many events that removed, and how many stayed out in its favour when another load was reverted."""
    kept: tuple[str, ...] | None = ()
    """The locations of the files that keep those events for a revert, or None once they have been given up."""
    repeats: tuple[Repeat, ...] = ()
    repeated: int = 0
    """How many pushed events have been dropped as duplicates of its own."""
    is_reverted: bool = False


class LoadRecords:
    """The records of one log, as of one commit. No segment is read until a record is wanted."""

    def __init__(self, storage: Storage, folder: str, properties: Mapping[str, str], end: int) -> None:
        self._storage = storage
        self._folder = f"{folder}/metadata"
        self._properties = properties
        self._end = end
        self._segments = properties.get(SEGMENTS, "").split()

    @cached_property
    def by_id(self) -> dict[int, LoadRecord]:
        """Every load that there has been, oldest first."""
        if not self._segments:
            return {record.id: record for record in _from_format_1(self._properties, self._end)}
        return {record.id: record for name in self._segments for record in self._read(name)}

    @cached_property
    def standing(self) -> list[LoadRecord]:
        """The loads that have not been reverted, oldest first."""
        return [record for record in self.by_id.values() if not record.is_reverted]

    @cached_property
    def digests(self) -> set[str]:
        """The digests of the files that count as ingested."""
        files = (file for record in self.standing for file in record.files)
        return {digest for file in files if not file.is_released for digest in file.digests}

    def having(self, digest: str) -> int | None:
        """Returns the id of the latest load whose file with this digest counts as ingested, or None."""
        for record in reversed(self.standing):
            if any(digest in file.digests and not file.is_released for file in record.files):
                return record.id
        return None

    @property
    def next_id(self) -> int:
        return len(self.by_id) + 1

    @property
    def paths(self) -> list[str]:
        """The paths of the segments."""
        return [self._path(name) for name in self._segments]

    @property
    def old_properties(self) -> list[str]:
        """The names of the properties of format 1, which a commit that names segments must remove."""
        return [name for name in self._properties if name.startswith(_OLD_FILE)]

    def write(self, changed: Sequence[LoadRecord], *, whole: bool) -> str:
        """Writes a segment with these new or changed records, and returns the value for `SEGMENTS` to be committed.

        With `whole` it takes in every other, so that no earlier state of a record is in use any more.
        """
        records = {record.id: record for record in changed}
        segments = list(self._segments)
        if whole or not segments:
            records = self.by_id | records
            segments = []
        while segments and len(self._read(segments[-1])) <= len(records):
            records = {record.id: record for record in self._read(segments.pop())} | records
        name = secrets.token_hex(8)
        in_order = [records[id_] for id_ in sorted(records)]
        self._storage.write(self._path(name), _format().dump_json(in_order, exclude_defaults=True))
        return " ".join([*segments, name])

    def _path(self, segment: str) -> str:
        return f"{self._folder}/loads-{segment}.json"

    def _read(self, segment: str) -> list[LoadRecord]:
        return _read_segment(self._storage, self._path(segment))


@cache
def _format() -> TypeAdapter[list[LoadRecord]]:
    return TypeAdapter(list[LoadRecord])


@cached(LRUCache(100_000, getsizeof=lambda records: 100 + len(records)), lambda _, path: path, threading.Lock())
def _read_segment(storage: Storage, path: str) -> list[LoadRecord]:
    try:
        return _format().validate_json(storage.read(path))
    except ValidationError:
        raise StoreError(f"the log's file {path} is missing or damaged", "restore the file") from None


def _from_format_1(properties: Mapping[str, str], end: int) -> Iterable[LoadRecord]:
    """Yields a load for each run of files that were recorded with one span of positions. Properties keep their order.

    A load of nothing but duplicates was recorded with a span that it never used, and which later events then did.
    """
    spans = []
    for span, names in groupby((name for name in properties if name.startswith(_OLD_FILE)), properties.__getitem__):
        by_file: dict[str, list[str]] = {}
        for name in names:
            digest = name.removeprefix(_OLD_FILE)
            file, _, _ = digest.partition(".")
            by_file.setdefault(file, []).append(digest)
        start, stop = map(int, span.split())
        spans.append((start, stop, by_file))
    spans.sort(key=lambda span: span[0])
    next_starts = [*(start for start, _, _ in spans[1:]), end]
    for index, (start, stop, by_file) in enumerate(spans):
        used_stop = stop if stop <= next_starts[index] else start
        files = (LoadedFile(_UNNAMED, tuple(sorted(one)), start, used_stop) for one in by_file.values())
        yield LoadRecord(index + 1, tuple(files), start, used_stop)
