"""The removal with which `ingest --replace` starts. The load keeps what it removes for a while, for a revert."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from featurectl.compiler import times
from featurectl.eventlog.corrections import Draft, integers
from featurectl.eventlog.load_records import LoadedFile, LoadRecord
from featurectl.eventlog.log import Log
from featurectl.eventlog.manifests import LogFile
from featurectl.eventlog.reader import POSITION, Range
from featurectl.kernels.columns import Bools, Ints

Span = tuple[int, int]
"""The times from the first, and before the second."""
KEPT_FOR = 30 * times.DAY
"""How long `compact` leaves the events that a load has replaced."""


class Replacement:
    """The removal of a span's events. Make it within `Logs.commit`, and commit it by an `append` to its `log`."""

    def __init__(self, log: Log, span: Span) -> None:
        self.span = span
        self.draft = Draft(log)
        self.draft.remove_between(log.source.time, *span)
        self.log = self.draft.corrected()
        """The log without those events."""
        self.events = sum(file.rows for file in self.draft.removed)

    @cached_property
    def _released(self) -> set[LoadedFile]:
        """The ingested files that have no event left."""
        since, until = self.span
        files = [file for load in self.log.loads.standing for file in load.files if not file.is_released]
        released = {file for file in files if since <= file.oldest and file.newest < until}
        partly = [file for file in files if file not in released and file.oldest < until and since <= file.newest]
        has_lost = have_events(self.log, self.draft.removed, partly)
        touched = [file for file, lost in zip(partly, has_lost, strict=True) if lost]
        has_left = have_events(self.log, self.log.files(Range()), touched)
        return released | {file for file, left in zip(touched, has_left, strict=True) if not left}

    def leaves_events_of(self, digest: str) -> bool:
        """Returns whether the file with this digest still counts as ingested after the removal."""
        files = (file for load in self.log.loads.standing for file in load.files if digest in file.digests)
        return any(not file.is_released and file not in self._released for file in files)

    def records(self, load: LoadRecord) -> list[LoadRecord]:
        """Returns the records of the loads whose files can now be ingested again, and that of the new load."""
        earlier = [one for one in self.log.loads.standing if not self._released.isdisjoint(one.files)]
        kept = tuple(file.data.file_path for file in self.draft.removed)
        return [
            *(with_released(one, self._released, is_released=True) for one in earlier),
            replace(load, replaces=self.span, replaced=self.events, kept=kept),
        ]


def with_released(load: LoadRecord, files: Iterable[LoadedFile], *, is_released: bool) -> LoadRecord:
    """Returns the record with those of these files that it has marked as released, or as ingested once more."""
    marked = set(load.files).intersection(files)
    changed = (replace(file, is_released=is_released) if file in marked else file for file in load.files)
    return replace(load, files=tuple(changed))


def have_events(log: Log, stored: Sequence[LogFile], loaded: Sequence[LoadedFile]) -> Bools:
    """Returns which of the loaded files have an event in these files of the log. It reads as few as it can."""
    starts = np.array([file.start for file in loaded], np.int64)
    stops = np.array([file.stop for file in loaded], np.int64)
    found = np.zeros(len(loaded), np.bool_)
    field = log.field_ids[POSITION]
    for file in stored:
        if (~found & (starts <= file.most(field)) & (file.least(field) < stops)).any():
            positions: Ints = np.sort(integers(log.read(file, [POSITION]), POSITION))
            found |= np.searchsorted(positions, starts) < np.searchsorted(positions, stops)
    return found


def give_up_old_events(log: Log) -> None:
    """Stops keeping the events that were replaced over `KEPT_FOR` ago. Call it within `Logs.commit`."""
    due = times.now() - KEPT_FOR
    old = [load for load in log.loads.standing if load.kept and load.time is not None and load.time < due]
    log.append([], log.end, lambda *_: [replace(load, kept=None) for load in old])
