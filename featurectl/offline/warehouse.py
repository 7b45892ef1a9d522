"""Iceberg's file access for a warehouse on a local disk."""

import io
import os
from pathlib import Path

from pyiceberg.io import FileIO, InputFile, InputStream, OutputFile, OutputStream

from featurectl.errors import StoreError

FOLDER_PROPERTY = "featurectl.folder"


class WarehouseIO(FileIO):
    """Differs from PyIceberg's own in two ways.

    A file is on disk when it is closed, so a commit never names files that a power cut can take away. And Iceberg
    records absolute paths, which are read here as relative to the project's folder in the warehouse as it is now,
    so a project that was moved or copied uses its own files.
    """

    def path(self, location: str) -> Path:
        folder = Path(self.properties[FOLDER_PROPERTY])
        _, found, inside = location.rpartition(f"/{folder.name}/")
        return folder / inside if found else Path(location.removeprefix("file://"))

    def new_input(self, location: str) -> InputFile:
        return _File(location, self.path(location))

    def new_output(self, location: str) -> OutputFile:
        return _File(location, self.path(location))

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self.path(location if isinstance(location, str) else location.location).unlink(missing_ok=True)


class _File(InputFile, OutputFile):
    def __init__(self, location: str, path: Path) -> None:
        super().__init__(location)
        self._path = path

    def __len__(self) -> int:
        return self._path.stat().st_size

    def exists(self) -> bool:
        return self._path.exists()

    def open(self, seekable: bool = True) -> InputStream:
        try:
            return self._path.open("rb")
        except FileNotFoundError:
            hint = "check the setting `warehouse`, or restore the file"
            raise StoreError(f"a file of the log is missing: {self._path}", hint) from None

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> OutputStream:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return _Durable(io.FileIO(self._path, "wb" if overwrite else "xb"))


class _Durable(io.BufferedWriter):
    def close(self) -> None:
        if not self.closed:
            self.flush()
            os.fsync(self.fileno())
            if os.name == "posix":
                folder = os.open(Path(self.name).parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
        super().close()
