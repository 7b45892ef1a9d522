"""Lists the data files of a user's Iceberg table in the order of its events, with when each became visible."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache, cached
from pyiceberg.manifest import ManifestContent, ManifestEntry, ManifestFile
from pyiceberg.table import FileScanTask, Table

from featurectl.compiler.types import INT_MIN
from featurectl.eventlog.external.history import MILLISECOND, History, history_of, only_adds
from featurectl.eventlog.manifests import detached
from featurectl.eventlog.reader import EventFile


class ListedFile(NamedTuple):
    """What the table's metadata says of one data file."""

    task: FileScanTask
    """The file, with the delete files that apply to it."""
    committed: int
    """When it became visible. If that is not after the start of the table's history, it is only a guess."""
    is_rewritten: bool
    """Whether it is known to have come with a commit that also took rows away."""


class Bounds(NamedTuple):
    least: int
    most: int


@dataclass(frozen=True)
class ExternalFile(EventFile):
    """A listed file, with its place among one source's events."""

    listed: ListedFile
    bounds: dict[int, Bounds]
    """The bounds of the time, of the position and of any `CHANGED`, by the reader's ids for them."""

    @property
    def rows(self) -> int:
        return int(self.listed.task.file.record_count)

    @property
    def path(self) -> str:
        return str(self.listed.task.file.file_path)

    def least(self, field: int) -> int:
        return self.bounds[field].least

    def most(self, field: int) -> int:
        return self.bounds[field].most


@cached(LRUCache(16), key=lambda table: table.metadata_location, lock=threading.Lock())
def list_files(table: Table) -> tuple[History, list[ListedFile]]:
    """Returns the table's history, and its files in the order of their commits and then of their names."""
    snapshot = table.current_snapshot()
    if snapshot is None:
        return History(INT_MIN, {}), []
    history = history_of(table.metadata)
    committed: dict[int | None, int] = {}
    rewrites = set()
    for one in table.snapshots():
        guess = min(one.timestamp_ms * MILLISECOND, history.since)
        committed[one.snapshot_id] = history.published.get(one.snapshot_id, guess)
        if one.summary and not only_adds(one):
            rewrites.add(one.snapshot_id)

    manifests = snapshot.manifests(table.io)
    planned = {}
    # PyIceberg's planning is slow, so it is asked only which delete files apply, and only if there are any.
    if any(manifest.content == ManifestContent.DELETES for manifest in manifests):
        planned = {task.file.file_path: task for task in detached(table).scan().plan_files()}

    listed = []
    for entry in _entries_in_order(table, manifests):
        task = planned.get(entry.data_file.file_path) or FileScanTask(entry.data_file)
        listed.append(ListedFile(task, committed.get(entry.snapshot_id, history.since), entry.snapshot_id in rewrites))
    return history, listed


def _entries_in_order(table: Table, manifests: list[ManifestFile]) -> list[ManifestEntry]:
    entries = []
    for manifest in manifests:
        if manifest.content == ManifestContent.DATA:
            entries += manifest.fetch_manifest_entry(table.io, discard_deleted=True)
    # Format 1 has no sequence numbers, but its writers list the newest commit's files first.
    commits = dict.fromkeys(entry.snapshot_id for entry in entries)
    ages = {commit: age for age, commit in enumerate(commits)}
    entries.sort(key=lambda entry: (entry.sequence_number or 0, -ages[entry.snapshot_id], entry.data_file.file_path))
    return entries
