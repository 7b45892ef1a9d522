"""Loads the files that a listing shows as new or changed, by what their content turns out to be.

| Its content | Is taken as |
|---|---|
| That of a known file which has changed or gone | That file, touched or renamed. Nothing is read. |
| That, and then more | That file, grown. Only its new rows are read. |
| That of a file whose load has been reverted | Still reverted |
| Other, under a known name | An error while the earlier load stands, unless its rows are versions with a `@changed` |
| Other | A new file |
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from featurectl.compiler.plan import Plan
from featurectl.eventlog.catalog import Logs
from featurectl.eventlog.file_events import NO_TIMES, FileEvents, FileOptions
from featurectl.eventlog.ingests import Ingested, ingest_events
from featurectl.eventlog.log import Log
from featurectl.formats.readers import open_file
from featurectl.formats.readers.base import FileReader
from featurectl.formats.readers.folders import FolderReader
from featurectl.formats.readers.inputs import Input
from featurectl.formats.readers.style import Style, flag
from featurectl.platform.errors import InputError
from featurectl.platform.workspace import Workspace
from featurectl.sync.files.grown import Tail
from featurectl.sync.origin import Cursor, Load
from featurectl.sync.places import Stat

_FLAG = re.compile("|".join(["--null", "--allow-repeats", *(flag(option.name) for option in fields(Style))]))
_NOT_EVENTS = "; if the file is not meant to be read, move it away or narrow the source's pattern"
_MOST_DIGESTS = 100


class Known(NamedTuple):
    """What the cursor remembers of a file."""

    size: int
    modified: int
    content: str
    """A hash of its bytes."""
    digests: list[str]
    """What the log knows it by. It has one more for each time that it has grown."""


class Arrival(NamedTuple):
    """A copy of a file that is new or has changed."""

    name: str
    stat: Stat
    input: Input


@dataclass
class FilesLoad(Load):
    """The arrivals of one round."""

    workspace: Workspace
    log: Log
    options: FileOptions
    arrivals: list[Arrival]
    known: dict[str, Known]
    """The files that stay in the cursor. The arrivals are added to them."""
    displaced: Mapping[str, Known]
    """The known files that have changed or gone."""
    is_from_start: bool
    is_last: bool
    warnings: list[str]
    cursor: Cursor = field(init=False)

    def ingest(self, logs: Logs, plan: Plan, skip_bad_rows: bool, cursor: Callable[[Log], str]) -> Ingested:
        source = self.log.source
        self.options = replace(self.options, skip_bad_rows=skip_bad_rows)
        self.cursor = {"files": self.known}
        had_files = bool(self.known or self.displaced)
        try:
            data_sets = self._data_sets(plan)
            # A file's own rows may be equal, so those that it has gained are no copy of its earlier ones.
            if all(isinstance(events, Tail) for parts in data_sets for events in parts):
                self.options = replace(self.options, allow_repeats=True)
            ingested = Ingested(source.name)
            if data_sets or cursor(self.log) != self.log.cursor:
                ingested = ingest_events(self.workspace, logs, source, data_sets, self.options, lambda *_: None, cursor)
        except InputError as error:
            hint = error.hint.replace(NO_TIMES, _NOT_EVENTS)
            raise InputError(error.message, hint + self._about_flags(str(error))) from None
        if had_files and not self.is_from_start:
            self.warnings += [f"{path} was already ingested, and is skipped" for path in ingested.already_ingested]
        ingested.warnings = [*self.warnings, *(text + self._about_flags(text) for text in ingested.warnings)]
        return ingested

    def _data_sets(self, plan: Plan) -> list[list[FileEvents]]:
        """Sorts the arrivals out, notes each in the cursor, and returns what there is to read."""
        data_sets: list[list[FileEvents]] = []
        new: list[Arrival] = []
        continued = set()
        for arrival in self.arrivals:
            name, tail = self._continuation(plan, arrival)
            if name is None:
                new.append(arrival)
                continue
            continued.add(name)
            if self.known.get(name) is self.displaced[name]:
                del self.known[name]
            digests = self.displaced[name].digests
            if tail:
                data_sets.append([tail])
                digests = [*digests[-_MOST_DIGESTS:], tail.digest(self.log)]
            self.known[arrival.name] = Known(*arrival.stat, _content(arrival.input.file), digests)

        lives_on = {known.content for name, known in self.known.items() if name not in self.displaced}
        gone = taken_back(self.log)
        readers = []
        for arrival in new:
            earlier = self.displaced.get(arrival.name)
            if earlier and arrival.name not in continued and earlier.content not in lives_on:
                self._refuse_rewriting(arrival, earlier)
            reader = self._open(arrival.input)
            digests = [FileEvents(reader, plan, self.log.source, self.options).digest(self.log)] if reader else []
            self.known[arrival.name] = Known(*arrival.stat, _content(arrival.input.file), digests)
            if reader and (digests[0] not in gone or self._comes_back(arrival)):
                readers.append(reader)
        # The files of one format are parts of one table, and so have one decimal mark and one order of dates.
        for _, parts in groupby(readers, lambda reader: (reader.format, reader.path.suffix)):
            folder = FolderReader(Path(self.log.source.origin.address), list(parts))
            data_sets.append(FileEvents.of_parts(folder, plan, self.log.source, self.options))
        return data_sets

    def _continuation(self, plan: Plan, arrival: Arrival) -> tuple[str | None, Tail | None]:
        """Returns the name of the known file that an arrival begins with, if any, and its new rows, if it has grown."""
        file = arrival.input.file
        hashes: dict[int, str] = {}
        for name, known in sorted(self.displaced.items(), key=lambda pair: -pair[1].size):
            if known.size > arrival.stat.size or _partitions(name) != _partitions(arrival.name):
                continue
            if known.size not in hashes:
                hashes[known.size] = _content(file, known.size)
            if hashes[known.size] != known.content:
                continue
            reader = self._open(arrival.input) if known.size < arrival.stat.size else None
            if reader is None:
                return name, None
            start = file.with_name(f".start-of-{hashes[known.size]}")
            shutil.copyfile(file, start)
            os.truncate(start, known.size)
            tail = Tail(reader, self._open(replace(arrival.input, file=start)), plan, self.log.source, self.options)
            if tail.goes_on():
                return name, tail
        return None, None

    def _refuse_rewriting(self, arrival: Arrival, earlier: Known) -> None:
        source = self.log.source
        loads = sorted({load for load in map(self.log.loads.having, earlier.digests) if load}, reverse=True)
        if not loads or source.changed:
            return
        reverts = ", ".join(f"`featurectl revert {source.name} {load}`" for load in loads)
        raise InputError(
            f"{arrival.input.path} has been rewritten since load {loads[0]} took it",
            f"if it corrects the earlier one, run {reverts}, and then `featurectl sync {source.name} --from-start`. "
            "If its rows are other events, give it a new name",
        )

    def _comes_back(self, arrival: Arrival) -> bool:
        """Returns whether a file that has been taken back is read again, and warns either way."""
        command = f"`featurectl sync {self.log.source.name} --from-start`"
        outcome = "and is read again" if self.is_from_start else f"and so is left out. To read it again, run {command}"
        self.warnings.append(f"{arrival.input.path} was in a load that has been taken back, {outcome}")
        return self.is_from_start

    def _open(self, input_: Input) -> FileReader | None:
        return open_file(input_, self.options.nulls, self.options.style)

    def _about_flags(self, text: str) -> str:
        """Returns what to add to a message that names a flag of `ingest`, which `sync` takes as an option."""
        found = _FLAG.search(text)
        if not found:
            return ""
        option = found[0].removeprefix("--").replace("-", "_")
        table = f"[sync_options.{self.log.source.name}]"
        return f". For `sync`, write such a flag in featurectl.toml, as `{option} = ...` under {table}"


def taken_back(log: Log) -> set[str]:
    """Returns the digests of the files whose events a correction has removed."""
    loads = log.loads
    return {digest for load in loads.by_id.values() for file in load.files for digest in file.digests} - loads.digests


def _partitions(name: str) -> list[str]:
    return [part for part in name.split("/")[:-1] if "=" in part]


def _content(file: Path, size: int | None = None) -> str:
    """Returns a hash of a file, or of so many of its first bytes."""
    digest = hashlib.sha256()
    left = file.stat().st_size if size is None else size
    with file.open("rb") as stream:
        while block := stream.read(min(left, 1 << 20)):
            digest.update(block)
            left -= len(block)
    return digest.hexdigest()[:16]
