"""Finds the folder that an origin names, on a disk or in a bucket."""

from collections.abc import Iterator
from typing import NamedTuple

from pyarrow.fs import FileSelector

from featurectl.compiler.plan import Source
from featurectl.platform.errors import InputError
from featurectl.platform.settings import path_in
from featurectl.platform.storage import S3, Bucket, Disk, Storage
from featurectl.platform.workspace import Workspace
from featurectl.sync.options import SourceOptions


class Stat(NamedTuple):
    """What a listing tells of a file. If either changes, so may its content have."""

    size: int
    modified: int
    """In nanoseconds."""


class OriginBucket(Bucket):
    """A bucket of the user's, which is only read."""

    _NOUN = "bucket"
    _SETTINGS = "its options, which are in `sync_options` or else `warehouse_options`"

    def stats(self, folder: str) -> Iterator[tuple[str, Stat]]:
        """Yields every file under a folder, by its path from there."""
        base = folder.removeprefix(S3).rstrip("/")
        with self._filesystem() as filesystem:
            found = filesystem.get_file_info(FileSelector(base, allow_not_found=True, recursive=True))
        for info in found:
            if info.is_file:
                yield info.path.removeprefix(f"{base}/"), Stat(info.size, info.mtime_ns or 0)


def located(workspace: Workspace, source: Source, written: str) -> tuple[Storage, str]:
    """Returns the storage of a path as the user wrote it, and the full path. A relative one counts from the project."""
    path = written.removeprefix("file://")
    if path.startswith(S3):
        bucket, _, _ = path.removeprefix(S3).partition("/")
        return OriginBucket(bucket, SourceOptions(workspace.settings, source).bucket()), path.rstrip("/")
    if "://" in path:
        raise InputError(f"{path} is in no known storage", "give a path on this machine, or s3://BUCKET/FOLDER")
    return Disk(), str(path_in(workspace.root, path))
