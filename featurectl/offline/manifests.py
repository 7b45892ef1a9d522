"""Lists a log's data files with their bounds.

PyIceberg's own scan planning spends about half a millisecond on each file, on every call. Manifests never change,
so each is decoded once, and the bounds in it are compared directly.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

from cachetools import LRUCache, cached
from pyiceberg.io import FileIO
from pyiceberg.manifest import ManifestFile

from featurectl.compiler.types import INT_MAX, INT_MIN


@dataclass(frozen=True)
class BoundedFile:
    location: str
    events: int
    lower: Mapping[int, bytes]
    upper: Mapping[int, bytes]

    def least(self, field: int) -> int:
        return _decode(self.lower.get(field), INT_MIN)

    def may_hold(self, field: int, operator: str, bound: int) -> bool:
        """Whether some value of a 64-bit field may be `>=` or `<` the bound."""
        return _decode(self.upper.get(field), INT_MAX) >= bound if operator == ">=" else self.least(field) < bound


def _decode(bound: bytes | None, unknown: int) -> int:
    return unknown if bound is None else int.from_bytes(bound, "little", signed=True)


@cached(LRUCache(256), key=lambda _, manifest: manifest.manifest_path, lock=threading.Lock())
def data_files(io: FileIO, manifest: ManifestFile) -> list[BoundedFile]:
    files = (entry.data_file for entry in manifest.fetch_manifest_entry(io, discard_deleted=True))
    return [
        BoundedFile(file.file_path, file.record_count, file.lower_bounds or {}, file.upper_bounds or {})
        for file in files
    ]
