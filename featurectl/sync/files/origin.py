"""Follows a folder. The cursor has each file's size and time of change, so a known file is listed and not read."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from featurectl.compiler.plan import Source
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.file_events import FileOptions
from featurectl.eventlog.log import Log
from featurectl.formats.readers.inputs import folder_inputs
from featurectl.formats.readers.style import Style
from featurectl.platform.errors import InputError
from featurectl.platform.workspace import Workspace
from featurectl.sync import cursors
from featurectl.sync.files.listing import Folder
from featurectl.sync.files.load import Arrival, FilesLoad, Known, taken_back
from featurectl.sync.options import SourceOptions
from featurectl.sync.origin import Cursor, Lag, Load, SyncedOrigin
from featurectl.sync.places import Stat

_SETTLING_SECONDS = 1.0
"""How long a file on a disk must have been left alone to be taken as whole."""
_LOAD_BYTES = 4 << 30
_REST = 3
"""How many times as long as a listing has taken the folder is then left alone."""


class FilesOrigin(SyncedOrigin):
    """The files that a folder or a pattern names."""

    def __init__(self, workspace: Workspace, source: Source, namespace: str) -> None:
        super().__init__(workspace, source, namespace)
        self._options = _file_options(SourceOptions(workspace.settings, source))
        self._goes_on_from_start = False
        """Whether `--from-start` has more files to read than its last load took."""
        self._next_read = 0.0

    def read(self, duck: Duck, log: Log, cursor: Cursor | None) -> Load | None:
        scratch = duck.scratch / "files"
        shutil.rmtree(scratch, ignore_errors=True)
        folder = Folder(self.workspace, self.source)
        known = _standing(log) if self.is_from_start else _known(cursor)
        started = time.monotonic()
        listed = folder.files()
        self._next_read = time.monotonic() + _REST * (time.monotonic() - started)
        unread = _unread(listed, known)
        if cursor is not None and not unread and known.keys() <= listed.keys():
            return None

        taken = _first_to_arrive(unread)
        arrivals = _copied(folder, taken, folder.mirror_in(scratch))
        unsettled = sorted(taken.keys() - {arrival.name for arrival in arrivals})
        warnings = [f"{folder.shown(name)} is still being written, and waits for the next sync" for name in unsettled]
        if not listed and cursor is None:
            warnings.append(f"source `{self.source.name}`: no file matches {self.source.origin.address} yet")
        displaced = {name: one for name, one in known.items() if name in unread or name not in listed}
        # A file that has gone may have a new name among those that are left for later.
        if len(arrivals) == len(unread):
            known = {name: one for name, one in known.items() if name in listed}
        is_from_start = self.is_from_start or self._goes_on_from_start
        is_last = len(taken) == len(unread) or not arrivals
        self._goes_on_from_start = is_from_start and not is_last
        return FilesLoad(
            self.workspace, log, self._options, arrivals, known, displaced, is_from_start, is_last, warnings
        )

    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        return time.monotonic() >= self._next_read

    def lag(self, cursor: Cursor | None) -> Lag:
        unread = _unread(Folder(self.workspace, self.source).files(), _known(cursor))
        ages = (time.time() - stat.modified / 1e9 for stat in unread.values())
        return Lag(len(unread), "file", max([0, *ages]))


def _known(cursor: Cursor | None) -> dict[str, Known]:
    return {name: Known(*values) for name, values in cursor["files"].items()} if cursor else {}


def _standing(log: Log) -> dict[str, Known]:
    """Returns the known files that no correction has taken back.

    They stay known under `--from-start`, or else one that has grown or been rewritten would count twice.
    """
    gone = taken_back(log)
    known = _known(cursors.load(log.source, log.cursor).cursor)
    return {name: one for name, one in known.items() if gone.isdisjoint(one.digests)}


def _unread(listed: Mapping[str, Stat], known: Mapping[str, Known]) -> dict[str, Stat]:
    """Returns the files that are new or have changed. An empty one has only just been opened, or has nothing."""
    return {name: stat for name, stat in listed.items() if stat.size and (name not in known or known[name][:2] != stat)}


def _first_to_arrive(files: Mapping[str, Stat]) -> dict[str, Stat]:
    """Returns as many files as make one load."""
    names = sorted(files, key=lambda name: (files[name].modified, name))
    before = accumulate((files[name].size for name in names), initial=0)
    return {name: files[name] for name, size in zip(names, before, strict=False) if size < _LOAD_BYTES}


def _copied(folder: Folder, files: Mapping[str, Stat], mirror: Path) -> list[Arrival]:
    """Copies the files, and returns those that have stayed as they were listed, in the order of their names."""
    if not files:
        return []
    if folder.is_local:
        age = time.time() - max(stat.modified for stat in files.values()) / 1e9
        time.sleep(min(max(_SETTLING_SECONDS - age, 0), _SETTLING_SECONDS))
    for name in files:
        folder.copy(name, mirror)
    listed = folder.files()
    arrivals = []
    for input_ in folder_inputs(mirror):
        name = input_.file.relative_to(mirror).as_posix()
        if listed.get(name) == files[name] and input_.file.stat().st_size == files[name].size:
            arrivals.append(Arrival(name, files[name], replace(input_, path=folder.shown(name))))
    return arrivals


def _file_options(options: SourceOptions) -> FileOptions:
    """Returns the source's options as the flags of `ingest`."""
    names = [field.name for field in fields(Style)]
    options.refuse_all_but([*names, "null", "allow_repeats"])
    style: dict[str, Any] = {name: options.text(name) for name in names} | {"as_is": options.is_on("as_is") or None}
    try:
        return FileOptions(
            nulls=options.texts("null"), style=Style(**style), allow_repeats=options.is_on("allow_repeats")
        )
    except InputError as error:
        raise InputError(f"in {options.table}, {error.message}", error.hint) from None
