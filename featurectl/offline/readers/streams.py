"""Opens a file as plain UTF-8 or binary data, whatever it is compressed or encoded with."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurectl.errors import InputError

_ARROW_CODECS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}


@dataclass(frozen=True)
class Stream:
    data: io.BufferedReader
    file: io.BufferedReader
    """The file on disk, whose position shows the progress."""


@contextmanager
def open_stream(path: Path) -> Iterator[Stream]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            data = io.BufferedReader(_decompressed(path, file, stack), 1 << 20)
            if data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                data = io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(data, "r"), "utf-16", "utf-8"))
            yield Stream(data, file)
    except (OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}", "check that the file is readable and complete") from None


def _decompressed(path: Path, file: io.BufferedReader, stack: ExitStack) -> Any:
    magic = file.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"BZh") and magic[4:7] in (b"1AY", b"\x17rE"):
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    if magic[:4] in _ARROW_CODECS:
        return pa.CompressedInputStream(pa.PythonFile(file, "r"), _ARROW_CODECS[magic[:4]])
    if magic.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        members = [
            item for item in archive.infolist() if not item.is_dir() and not item.filename.startswith("__MACOSX")
        ]
        if "[Content_Types].xml" in archive.namelist():
            raise InputError(f"{path} is a spreadsheet or another Office file", "save it as CSV")
        if len(members) != 1 or members[0].flag_bits & 1:
            raise InputError(f"{path} does not hold exactly one unencrypted file", "unpack it, and name its files")
        return archive.open(members[0])
    return file
