"""Finds the bytes behind a path that a user names: a file, a pipe, standard input, or the parts of a folder.

A folder's parts come in the order of their paths. `.crc` files and names that start with `.` or `_`, such as `_SUCCESS`
and `_temporary/`, are passed over. The folder of a Delta, Iceberg, Hudi or DuckLake table, or of a Spark stream, is
refused, because its files may hold deleted or unfinished rows. So is one that still has files which Databricks lists as
removed.

A subfolder such as `country=de/` is a partition, which gives its parts that column unless they have it themselves.
`%2F` and the like are decoded, and `__HIVE_DEFAULT_PARTITION__` is null. A file or a folder that is named inside such
subfolders gets their columns too, if they are declared.
"""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from featurectl.platform.errors import InputError

STANDARD_INPUT = Path("-")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
# Markers, checksums, unfinished work, and what an operating system or a spreadsheet leaves beside a file.
NOT_DATA = re.compile(r"\..*|_[^=]*|~\$.*|.*\.crc|.*\._COPYING_|Thumbs\.db|desktop\.ini", re.DOTALL)
# In each of these, only the table's own log says which files, and which rows of them, count.
TABLE_MARKS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "metadata/*.metadata.json*": "an Iceberg table",
    "ducklake-*.parquet": "a DuckLake table",
    "_spark_metadata": "the output of a Spark stream",
}

Partition = dict[str, str | int | None]


@dataclass(frozen=True)
class Input:
    """One file to read."""

    path: Path
    """What messages call it."""
    file: Path
    """Where its bytes are."""
    partition: Partition = field(default_factory=dict)
    """The columns that folders such as `country=de` give, inside the folder that the user named."""
    outer_partition: Partition = field(default_factory=dict)
    """The columns that the named folder and those above it give. Each counts only if it is asked for by name."""
    copy: IO[bytes] | None = None
    """The temporary copy of a pipe, which is deleted when nothing refers to this any more."""


def file_input(path: Path) -> Input:
    """Returns the Input for a file, a pipe or standard input.

    A pipe is copied to a temporary file, because a reader goes through its input more than once.
    """
    try:
        if path == STANDARD_INPUT:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("nothing is piped to standard input", "pipe a file in, or name one in place of `-`")
            return _copied(sys.stdin.buffer, Path("standard input"))
        if path.is_fifo():
            with path.open("rb") as pipe:
                return _copied(pipe, path)
        if not path.is_file():
            cause = "is not a regular file" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}", "name a CSV, Parquet, JSON or xlsx file, or a folder of them")
    except OSError as error:
        shown = "standard input" if path == STANDARD_INPUT else path
        hint = "check that it is readable. A pipe also needs room for a copy, in the folder that TMPDIR names"
        raise InputError(f"{shown} cannot be read: {error.strerror}", hint) from None
    return Input(path, path, outer_partition=_partition_of(_partition_folders(path.parent)))


def _copied(pipe: IO[bytes], shown: Path) -> Input:
    copy = tempfile.NamedTemporaryFile(prefix="featurectl-")  # noqa: SIM115 - the input holds it
    shutil.copyfileobj(pipe, copy)
    copy.flush()
    return Input(shown, Path(copy.name), copy=copy)


def folder_inputs(folder: Path) -> list[Input]:
    """Lists the files of a data set in the order of their paths, in which `part-2` comes before `part-10`."""
    above = _partition_folders(folder)
    try:
        _refuse_inside_table(folder, above)
        files = list(_files_in(folder, set()))
    except OSError as error:
        hint = "make it readable, or move it out of the folder"
        raise InputError(f"{error.filename or folder} cannot be read: {error.strerror}", hint) from None
    subfolders = [list(reversed(file.relative_to(folder).parents)) for file in files]
    partitions = _with_whole_numbers([_partition_of(folders) for folders in subfolders])
    outer = _partition_of(above)
    return [Input(file, file, partition, outer) for file, partition in zip(files, partitions, strict=True)]


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields the data files under the folder. One that links lead to twice is yielded once."""
    _refuse_table(folder, folder)
    _refuse_replaced_files(folder)
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=_natural_order):
        if NOT_DATA.fullmatch(path.name):
            continue
        path.stat()  # A broken link may be a missing part.
        if path.is_dir():
            if path.resolve() not in seen:
                yield from _files_in(path, seen)
        elif path.is_file() and path.resolve() not in seen:
            seen.add(path.resolve())
            yield path


def _natural_order(path: Path) -> tuple[bool, str, str]:
    """Returns a key that sorts numbers by size. Links come last, so that a linked file is known by its own path."""
    padded = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.name)
    return path.is_symlink(), padded, path.name


def _refuse_inside_table(folder: Path, above: list[Path]) -> None:
    """Refuses a folder that is a partition of a table, or Iceberg's folder of data."""
    root = above[0].parent if above else folder.resolve()
    if above:
        _refuse_table(folder, root)
    if root.name == "data" and any(root.parent.glob("metadata/*.metadata.json*")):
        _refuse_table(folder, root.parent)


def _refuse_table(shown: Path, root: Path) -> None:
    for mark, kind in TABLE_MARKS.items():
        if any(root.glob(mark)):
            hint = "export its rows to plain Parquet with the program that wrote it, and name that folder"
            if "Iceberg" in kind:
                hint = f"declare it as an `iceberg` source, or {hint}"
            elif "Delta" in kind:
                hint = f'declare its source `from delta "PATH"`, or {hint}'
            raise InputError(f"{shown} holds the files of {kind}, which may have deleted or unfinished rows", hint)


def _refuse_replaced_files(folder: Path) -> None:
    """Refuses files that Databricks has overwritten. It lists them as removed, and deletes them only later."""
    for record in folder.glob("_committed_*"):
        try:
            removed = set(json.loads(record.read_bytes())["removed"])
        except (ValueError, LookupError, TypeError):
            continue
        left = sorted(path for path in folder.iterdir() if path.name in removed)
        if left:
            hint = "run VACUUM on the folder, or write the rows to a new one"
            raise InputError(f"{left[0]} has been replaced, as {record.name} says, but is still there", hint)


def _partition_folders(folder: Path) -> list[Path]:
    """Returns the folder and those above it, the outermost first, for as long as they are named like partitions."""
    found: list[Path] = []
    folder = folder.resolve()
    while _PARTITION.fullmatch(folder.name):
        found.insert(0, folder)
        folder = folder.parent
    return found


def _partition_of(folders: list[Path]) -> Partition:
    partition: Partition = {}
    for folder in folders:
        if found := _PARTITION.fullmatch(folder.name):
            try:
                name, value = (unquote(text.encode(), errors="strict") for text in found.groups())
            except UnicodeError:
                raise InputError(f"the partition {folder.name!a} is not named in UTF-8", "rename the folder") from None
            partition[name] = None if value == _HIVE_NULL else value
    return partition


def _with_whole_numbers(partitions: list[Partition]) -> list[Partition]:
    """Makes ints of each column whose values are all plain whole numbers. `007` keeps its whole column as text."""
    texts = {
        name
        for partition in partitions
        for name, value in partition.items()
        if value is not None and not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(value))
    }
    return [
        {name: value if value is None or name in texts else int(value) for name, value in partition.items()}
        for partition in partitions
    ]
