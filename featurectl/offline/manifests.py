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


@dataclass(frozen=True)
class BoundedFile:
    location: str
    lower: Mapping[int, bytes]
    upper: Mapping[int, bytes]

    def may_hold(self, field: int, operator: str, bound: int) -> bool:
        """Whether some value of a 64-bit field may be `>=` or `<` the bound."""
        extreme = (self.upper if operator == ">=" else self.lower).get(field)
        return extreme is None or (int.from_bytes(extreme, "little", signed=True) >= bound) == (operator == ">=")


@cached(LRUCache(256), key=lambda _, manifest: manifest.manifest_path, lock=threading.Lock())
def data_files(io: FileIO, manifest: ManifestFile) -> list[BoundedFile]:
    files = (entry.data_file for entry in manifest.fetch_manifest_entry(io, discard_deleted=True))
    return [BoundedFile(file.file_path, file.lower_bounds or {}, file.upper_bounds or {}) for file in files]
