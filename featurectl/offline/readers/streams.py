"""Opens a file as plain UTF-8 or binary data, whatever it is compressed or encoded with."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurectl.charsets import wide_encoding
from featurectl.errors import InputError

_ARROW_CODECS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
# A program that took the mark for text, in UTF-8 or in Windows-1252, has saved it as such.
_BOM_AS_TEXT = re.compile("\ufeff|\xef\xbb\xbf".encode())
_BINARY = (b"PAR1", b"PK\x03\x04")


@dataclass(frozen=True)
class Stream:
    data: io.BufferedReader
    """With no byte order mark."""
    file: io.BufferedReader
    """The file on disk, whose position shows the progress."""
    is_declared: bool
    """Whether its encoding is known, from the user or from its first bytes."""


@contextmanager
def open_stream(path: Path, encoding: str | None = None) -> Iterator[Stream]:
    """A byte order mark overrules `encoding`."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            data = io.BufferedReader(_decompressed(path, file, stack), 1 << 20)
            start = data.peek(6)[:6]
            encoding = wide_encoding(start) or encoding
            if start.startswith(codecs.BOM_UTF8):
                encoding = "utf-8"
                data.read(3)
            if again := _BOM_AS_TEXT.match(data.peek(6)):
                data.read(again.end())
            if encoding and codecs.lookup(encoding).name != "utf-8" and not start.startswith(_BINARY):
                data = io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(data, "r"), encoding, "utf-8"))
            yield Stream(data, file, bool(encoding))
    except UnicodeError as error:
        hint = "check that the file is complete, or name its encoding with `--encoding`"
        raise InputError(f"{path} is not {encoding} text: {getattr(error, 'reason', error)}", hint) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}", "check that the file is readable and complete") from None


def pieces_of(stream: Stream, size: int) -> Iterator[bytes]:
    """Of about that size. Each ends with a line if it can, and never inside a character or a CRLF."""
    rest = b""
    while more := stream.data.read(size):
        data = rest + more
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        if not end:
            starts = [at for at in range(max(len(data) - 4, 0), len(data)) if data[at] & 0xC0 != 0x80]
            end = starts[-1] if starts else len(data)
        yield data[:end]
        rest = data[end:]
    if rest:
        yield rest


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
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):  # A workbook, or another office file.
            file.seek(0)
            return file
        if len(members) != 1 or members[0].flag_bits & 1:
            raise InputError(f"{path} does not hold exactly one unencrypted file", "unpack it, and name its files")
        return archive.open(members[0])
    return file


@contextmanager
def open_seekable(path: Path) -> Iterator[Any]:
    """For a format that is read from its end. A file that is compressed as a whole is unpacked first."""
    with ExitStack() as stack:
        with open_stream(path) as stream:
            if stream.data.raw is stream.file:
                file = stack.enter_context(pa.OSFile(str(path)))
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream.data, file)
        yield file
