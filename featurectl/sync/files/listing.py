"""Lists the files that a folder or a pattern names, and copies them to where they cannot change while they are read."""

import glob
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PosixPath

from fsspec.utils import glob_translate

from featurectl.compiler.plan import Source
from featurectl.formats.readers.inputs import NOT_DATA, TABLE_MARKS
from featurectl.platform.errors import InputError
from featurectl.platform.workspace import Workspace
from featurectl.sync.places import OriginBucket, Stat, located

_UNFINISHED = re.compile(r"(?is).*(\.(tmp|temp|part|partial|filepart|crdownload|inprogress)|~)")
"""The names under which programs write a file until it is whole."""
_TABLE_MARKS = [
    (re.compile("(?s)((?:.*/)?)" + re.escape(mark).replace(r"\*", "[^/]*") + "(/|$)"), kind)
    for mark, kind in TABLE_MARKS.items()
]
"""For each kind of table, a pattern for a name that gives it away, whose first group is the table's folder."""


class _Url(PosixPath):
    """A file in a bucket, for messages. A Path would drop one of the slashes after the scheme."""

    def __str__(self) -> str:
        return re.sub(r"^s3:/+", "s3://", super().__str__())


class Folder:
    """The folder before the first wildcard of a source's address. A file's *name* is its path from there."""

    def __init__(self, workspace: Workspace, source: Source) -> None:
        written = source.origin.address
        self._storage, path = located(workspace, source, written)
        self.is_local = self._storage.is_local
        parts = written.rstrip("/").split("/")
        if self.is_local and Path(path).is_dir():
            self._pattern = []
        elif self.is_local and Path(path).is_file():
            self._pattern = [glob.escape(parts[-1])]
        else:
            self._pattern = parts[len(list(takewhile(lambda part: not glob.has_magic(part), parts))) :]
        self._written = "/".join([*parts[: len(parts) - len(self._pattern)], ""])
        _, self._path = located(workspace, source, self._written or ".")
        self._matches = re.compile(glob_translate("/".join(self._pattern) or "**")).match

    def files(self) -> dict[str, Stat]:
        """Returns the files of data, by name. One that the pattern matches may be a folder, whose files then count."""
        if isinstance(self._storage, OriginBucket):
            found = dict(self._storage.stats(self._path))
        elif Path(self._path).is_dir():
            found = dict(self._walk(Path(self._path), (), set()))
        else:
            hint = "make the folder, or correct the path. A relative one counts from the project's folder"
            raise InputError(f"{self._path} is not a folder", hint)
        wanted = {name: stat for name, stat in found.items() if self._is_wanted(name.split("/"))}
        self._refuse_tables(found, wanted)
        return wanted

    def shown(self, name: str) -> Path:
        """Returns what messages and `loads` call a file."""
        return (Path if self.is_local else _Url)(self._written + name)

    def mirror_in(self, scratch: Path) -> Path:
        """Returns a folder for copies. It ends in the same partitions, such as `day=1`, as this one."""
        partitions = takewhile(lambda part: "=" in part, reversed(self._path.split("/")))
        return scratch.joinpath(*reversed(list(partitions)))

    def copy(self, name: str, mirror: Path) -> None:
        """Copies a file into a mirror, unless it has gone."""
        target = mirror / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._storage.open(f"{self._path}/{name}") as original, target.open("wb") as copy:
                shutil.copyfileobj(original, copy, 8 << 20)
        except FileNotFoundError:
            target.unlink(missing_ok=True)

    def _walk(self, folder: Path, above: tuple[str, ...], seen: set[tuple[int, int]]) -> Iterator[tuple[str, Stat]]:
        """Yields the files, and the folders that it passes over for their names. A link is followed once."""
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
        for entry in entries:
            parts = (*above, entry.name)
            try:
                stat = entry.stat()
            except FileNotFoundError:
                continue
            if entry.is_file() or NOT_DATA.fullmatch(entry.name):
                yield "/".join(parts), Stat(stat.st_size, stat.st_mtime_ns)
            elif entry.is_dir() and self._may_lead_on(parts) and (stat.st_dev, stat.st_ino) not in seen:
                seen.add((stat.st_dev, stat.st_ino))
                yield from self._walk(Path(entry.path), parts, seen)

    def _may_lead_on(self, parts: tuple[str, ...]) -> bool:
        fixed = takewhile(lambda part: part != "**", self._pattern)
        return all(map(fnmatchcase, parts, fixed))

    def _is_wanted(self, parts: list[str]) -> bool:
        # In a bucket, a name may be `..`, or empty.
        if any(not part or NOT_DATA.fullmatch(part) or _UNFINISHED.fullmatch(part) for part in parts):
            return False
        return any(self._matches("/".join(parts[:depth])) for depth in range(len(parts), 0, -1))

    def _refuse_tables(self, found: Iterable[str], wanted: Collection[str]) -> None:
        """Refuses files that are a table's, as only its own log says which of their rows count."""
        for name in found:
            for mark, kind in _TABLE_MARKS:
                root = mark.match(name)
                if root and any(one.startswith(root[1]) for one in wanted):
                    hint = "declare the source `from delta` or `from iceberg`, or export its rows to plain files"
                    raise InputError(f"{self.shown(root[1])} holds the files of {kind}", hint)
